"""The solvers of chains: Euler's step on the rates, and two of second order on top of the exact-law step.

That step errs only because what the other sites say of a site changes while it lasts. The next output shows by how
much, and the next step makes up for it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dmmc.ir.program import Pace, Program
from dmmc.runtime.logits import buffer_of, own_copy
from dmmc.runtime.network import Network
from dmmc.runtime.solvers.base import Solver
from dmmc.runtime.stepping import Stepper

_SECOND_ORDER = ("multistep", "trapezoidal")
# Between steps of very different widths the rules ask for more, which would magnify the network's errors.
_MOST_LEAD = 2.0


class Leap(Solver):
    """Rates may be unbounded at either end of time, so the first and the last step take the exact law."""

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name == "leap" and bool(program.site.states)

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s = self.grid[step : step + 2]
        kernel = "leap" if step and s else "step"
        return self.stepper.jumped(kernel, self.stepper.output(network, x, t), x, t, s, seed)["xs"]


class _Extrapolating(Solver):
    """Steps by μ + lead · (μ − μ′), cut off at zero, where μ′ is what the last output implies by now.

    "multistep" does so at every step, and the θ-trapezoidal rule at every second one, for both. Widths are measured
    in the `pace`, in which the default grid is even.
    """

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        self._widths: list[float] = (-np.diff(np.interp(grid, pace.times, pace.progress))).tolist()

    def lead(self, step: int) -> float:
        if not 0 < step < len(self._widths) or not min(self._widths[step - 1 : step + 1]):
            return 0.0
        ratio = self._widths[step - 1] / self._widths[step]
        if self.name == "multistep":
            return min(ratio / 2, _MOST_LEAD)
        # 1/(2θ(1 − θ)) − 1, where θ is the first stage's share of the two.
        return min((ratio + 1 / ratio) / 2, _MOST_LEAD) if step % 2 else 0.0


class _Step(NamedTuple):
    """A step from `start` to `end`, by an output that was made at the state `seen`."""

    out: Any
    seen: Tensor
    start: Tensor
    end: Tensor


class FiniteMultistep(_Extrapolating):
    """Two jumps that were made at once may not go together, and only a negative rate would make up for that.

    "multistep" stays of second order by taking back one of the two instead, with the chance that was cut off.
    """

    _last: _Step | None = None
    _written: tuple[Tensor, int | None] | None = None
    _overwrites = False

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        is_finite = bool(program.site.states) and not program.site.moves
        return name in _SECOND_ORDER and is_finite and "multistep" in program.kernels

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s = self.grid[step : step + 2]
        out = self._lasting(self.stepper.output(network, x, t))
        last, start = self._last, x
        if last is None:
            xs = self.stepper.jumped("step", out, x, t, s, seed)["xs"]
        else:
            history = {"seen": x, "previous": last.out, "previous_seen": last.seen, "lead": self.lead(step)}
            if self.name == "multistep" and "retract" in self.stepper.launcher.program.kernels and x.numel():
                retracting = replace(self.stepper, mask=self._doubtful(x, last, seed ^ 1), guide=None)
                start = retracting.jumped("retract", out, last.start, self.grid[step - 1], t, seed ^ 2, history)["xs"]
            given = history | {"earlier": self.grid[step - 1]}
            xs = self.stepper.jumped("multistep", out, start, t, s, seed, given)["xs"]
        self._last = _Step(out, x, start, xs) if self.lead(step + 1) else None
        return xs

    def _lasting(self, out: Any) -> Any:
        """Logits are large, so they are copied only once the network is seen to write over its last output."""
        buffer = buffer_of(out)
        # A replayed CUDA graph and inference mode both write without counting.
        version = buffer._version if buffer.is_cpu and not buffer.is_inference() else None
        if self._written and not self._overwrites and self._written[0].data_ptr() == buffer.data_ptr():
            self._overwrites = version is None or version != self._written[1]
            self._last = None if self._overwrites else self._last
        self._written = buffer, version
        return own_copy(out) if self._overwrites else out

    def _doubtful(self, x: Tensor, last: _Step, seed: Tensor) -> Tensor:
        """Every second site that has jumped, from a random first, in the samples where several have.

        A lone jump is left alone. An inexact network may well disagree with itself about it, however short the step.
        """
        jumped, batch = (last.end != last.start).reshape(len(x), -1), (len(x),)
        counts = jumped.cumsum(1, dtype=torch.int32)
        coins = self.stepper.launcher("uniforms", batch, x.device, {"seed": seed}, {"values": (batch, torch.float32)})
        chosen = jumped & (counts[:, -1:] > 1) & ((counts & 1).bool() ^ (coins["values"][:, None] < 0.5))
        # A site that a corrector has moved since is no longer where the step left it.
        return chosen.view(x.shape) & (x == last.end)


class CountsMultistep(_Extrapolating):
    """A count's outputs say nothing of its other states, so each step writes down what it expects of the next."""

    _history: dict[str, Tensor] | None = None

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name in _SECOND_ORDER and bool(program.site.moves)

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s = self.grid[step : step + 2]
        out = self.stepper.output(network, x, t)
        real = torch.promote_types(out.dtype, torch.float32)
        history = self._history or {"expected": x.new_zeros(out.shape, dtype=real), "seen": x}
        given, layouts = {"lead": self.lead(step), **history}, {"carried": (out.shape, real)}
        found = self.stepper.jumped("multistep", out, x, t, s, seed, given, layouts)
        self._history = {"expected": found["carried"], "seen": found["xs"]}
        return found["xs"]
