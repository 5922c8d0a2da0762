"""Where the GPU benchmark runs and at what size, and the parts that its cases share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import Case, Peer, Work, eager_and_compiled


@dataclass(frozen=True)
class Bench:
    """`calls` are queued back to back, as in a training loop, before the host waits for the device."""

    device: str = "cuda"
    tokens: tuple[int, int] = (16, 1024)
    states: int = 50257
    width: int = 768
    images: tuple[int, ...] = (1024, 4, 64, 64)
    calls: int = 10

    @property
    def is_real(self) -> bool:
        return self.device == "cuda"

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def case(self, name: str, ours: Work, *peers: Peer) -> Case:
        queued = [
            Peer(p.name, {way: self._queued(w) for way, w in p.ways.items()}, p.target, self.calls) for p in peers
        ]
        return Case(name, self._queued(ours), queued, self.calls)

    def ways(self, function: Callable[..., Any], run: Callable[[Callable[..., Any]], object]) -> dict[str, Work]:
        return eager_and_compiled(function, run) if self.is_real else {"eager": lambda: run(function)}

    def copy(self, moved: float) -> Peer:
        """A copy that reads and writes so many bytes in all, which is the least that the work must."""
        source, target = torch.zeros(2, int(moved) // 32 * 4, device=self.device)
        return Peer("a copy of as many bytes", {"eager": lambda: target.copy_(source)}, 0.8)

    def _queued(self, work: Work) -> Work:
        def calls() -> None:
            for _ in range(self.calls):
                work()
            if self.is_real:
                torch.cuda.synchronize()

        return calls


TINY = Bench("cpu", tokens=(2, 8), states=17, width=8, images=(2, 1, 4, 4), calls=1)
