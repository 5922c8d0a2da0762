"""Runs a dense chain's kernels as any others are run, by first working out the parts of the law that they read."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime import faults
from dmmc.runtime.backends import Layouts
from dmmc.runtime.dense.law import Law
from dmmc.runtime.dense.passage import Passage
from dmmc.runtime.dense.steps import Steps
from dmmc.runtime.logits import Logits, window_of

_CPU = torch.device("cpu")
_CHUNK_ENTRIES = 2**21
_OF_SOLVERS = ("seen", "previous", "previous_seen", "tilt")
_STATES_READ = {
    "corrupt": ["x0"],
    "start": ["x0"],
    "log_transition": ["x0", "xt"],
    "loss": ["x0", "xt"],
    **{kernel: ["xt"] for kernel in ("step", "guided", "multistep", "retract", "leap", "forward")},
}


class DenseCalls:
    """Stands in for `launch`, which runs one kernel."""

    def __init__(self, program: Program, launch: Callable[..., dict[str, Tensor]]) -> None:
        self._program, self._launch = program, launch
        self._laws: dict[torch.device, Law] = {}

    def law(self, device: torch.device = _CPU) -> Law:
        if device not in self._laws:
            with torch.inference_mode(False):  # it outlives this call, and may later meet autograd
                self._laws[device] = Law(self._program, self._launch, device)
        return self._laws[device]

    def __call__(
        self,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Any],
        layouts: Layouts,
        backend: str | None = None,
    ) -> dict[str, Tensor]:
        """A few samples at a time, since each site needs several float64 numbers per state."""
        if kernel not in _STATES_READ:
            return self._launch(kernel, shape, device, given, layouts, backend)
        if faults.is_capturing(device):
            raise Error("A dense chain sums its law until it settles, which a CUDA graph cannot. Call it outside one.")
        law, batch, sites = self.law(device), shape[0], math.prod(shape[1:])
        values = self._checked(kernel, shape, device, given)
        shared = all(len(values[name]) == 1 for name in ("now", "then") if name in values)
        # The lines of n numbers that a sample needs: one per site, and with a time of its own, perhaps all of P.
        lines = sites * (kernel != "log_transition") + (0 if shared else min(law.n, 16 * sites))
        size = max(1, _CHUNK_ENTRIES // (sites + lines * law.n))
        results: dict[str, list[Tensor]] = {name: [] for name in layouts}
        passages: dict[str, Passage] = {}
        for first in range(0, batch, size):
            part = {k: v[first : first + size] if _is_batched(v, batch) else v for k, v in values.items()}
            if part.get("seed") is not None and not part["seed"].ndim:
                part["seed"] = part["seed"] ^ (first << 8)  # rows are numbered anew in each part
            rows = min(size, batch - first)
            for name in (name for name, value in values.items() if isinstance(value, Logits)):
                window = window_of(values[name], first * sites, (first + rows) * sites, values.get("mask"))
                part[name] = window.view(rows, sites, -1).to(device)
            wanted = {
                name: ((rows, sites, *dims[len(shape) :]) if dims else (), dtype)
                for name, (dims, dtype) in layouts.items()
            }
            call = Steps(self._program, self._launch, law, part, wanted, backend, passages if shared else {})
            for name, result in getattr(call, kernel)().items():
                results[name].append(result)
        return {
            name: torch.cat(results[name]).view(dims) if dims else torch.stack(results[name]).sum()
            for name, (dims, _) in layouts.items()
        }

    def _checked(self, kernel: str, shape: tuple[int, ...], device: torch.device, given: Any) -> dict[str, Any]:
        """The inputs as [batch, sites, ...], with states that are safe as indices, and times as float64 vectors."""
        values = {name: v.to(device) if isinstance(v, Tensor) else v for name, v in given.items()}
        if kernel == "start" and values["x0"] is None:
            values["x0"] = values["origin"]
        names = {"source" if name == "x0" else "target": (shape, torch.int64) for name in _STATES_READ[kernel]}
        checked = {name: values.get(name) for name in ("x0", "xt", "t", "s", "mask")}
        with torch.no_grad():
            values |= self._launch(f"before_{kernel}", shape, device, checked, names, "torch")
        for name in ("x0", "xt", "origin", "source", "target", "mask", "upstream", "out", *_OF_SOLVERS):
            if isinstance(values.get(name), Tensor):
                values[name] = values[name].reshape(shape[0], -1, *values[name].shape[len(shape) :])
        for name, role in (("t", "now"), ("s", "then"), ("earlier", "past")):
            if values.get(name) is not None:
                time = torch.as_tensor(values[name], dtype=torch.float64, device=device).detach().reshape(-1)
                values[role] = time[:1] if (time == time[0]).all() else time
        return values


def _is_batched(value: Any, batch: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (batch,)
