"""The solvers of masking, which choose the sites to reveal themselves, and draw their tokens from the network."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.ir.program import Pace, Program
from dmmc.runtime.inputs import Time
from dmmc.runtime.network import Network
from dmmc.runtime.selection import launch_rows
from dmmc.runtime.solvers.base import Solver
from dmmc.runtime.stepping import Stepper


class _Revealing(Solver):
    """`_shares` is the share of sites that are masked at each of `_times`."""

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        program = stepper.launcher.program
        self._times, self._shares = np.array(program.pace.times), 1 - np.array(program.memory)

    def _share(self, time: float) -> float:
        return float(np.interp(time, self._times, self._shares))

    def _run(self, kernel: str, x: Tensor, dtype: torch.dtype, **given: Any) -> Tensor:
        """A value per site, as [batch, sites]."""
        stepper, given = self.stepper, given | {"xt": x, "mask": self.stepper.mask}
        values = launch_rows(stepper.launcher, kernel, stepper.sites, x.device, given, {"values": (x.shape, dtype)})
        return values["values"].view(len(x), x.shape[1:].numel())

    def _masked(self, x: Tensor) -> Tensor:
        return self._run("movable", x, torch.int64) > 0

    def _tilt(self, x: Tensor, time: Time, sites: Tensor) -> dict[str, Any]:
        doob = replace(self.stepper, mask=sites.view(x.shape)).doob
        return doob.tilt(x, time) if doob else {}

    def _revealed(self, out: Any, x: Tensor, sites: Tensor, seed: Tensor, tilt: dict[str, Any]) -> Tensor:
        """A step to 0 draws a token at each masked site that it is let see, whatever time it starts from."""
        stepper = replace(self.stepper, mask=sites.view(x.shape), guide=None)
        return stepper.jumped("step", out, x, self.grid[0], 0.0, seed, tilt)["xs"]


class FirstHitting(_Revealing):
    """Exact: each call reveals one site of each sample, at its own time. Only the grid's first time is used.

    Those times do not depend on the network, and are all drawn in the first step.
    """

    follows_grid = False
    _order: Tensor
    _hits: Tensor

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name == "first_hitting" and is_masking(program)

    def count(self, x: Tensor) -> int:
        self._count = int(self._masked(x).sum(1).max()) if x.numel() else 0
        return self._count

    def time(self, step: int) -> float | Tensor:
        if step >= self._count:
            return 0.0
        return self._hits[step - 1] if step else self.grid[0]

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        if not step:
            self._draw_times(x, seed ^ 1)
        # In a sample that has finished, the site is not masked, and stays as it is.
        sites = torch.zeros_like(self._order, dtype=torch.bool).scatter_(1, self._order[:, step, None], True)
        sites = sites if self.stepper.mask is None else sites & self.stepper.mask.view(sites.shape)
        time = self._hits[step]
        return self._revealed(network.output(x, time), x, sites, seed, self._tilt(x, time, sites))

    def _draw_times(self, x: Tensor, seed: Tensor) -> None:
        """Each site was masked at an independent time, at which the masked share is uniform."""
        launcher, masked = self.stepper.launcher, self._masked(x)
        layouts = {"values": (masked.shape, torch.float64)}
        levels = launcher("uniforms", masked.shape, x.device, {"seed": seed}, layouts)["values"].cpu()
        levels, order = levels.where(masked.cpu(), 0).sort(dim=1, descending=True)
        times = np.interp(levels.T.numpy() * self._share(self.grid[0]), self._shares, self._times)
        # The network has not been trained before t_min.
        self._hits = torch.from_numpy(times).clamp(min=launcher.program.t_min).float().to(x.device)
        self._order = order.to(x.device)


class Confidence(_Revealing):
    """Reveals as many sites as the schedule does, those whose likeliest token is likeliest first.

    That changes the law: the sites of one step are drawn independently, and are no longer a random choice.
    """

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name == "confidence" and is_masking(program)

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s = self.grid[step : step + 2]
        out, masked = network.output(x, t), self._masked(x)
        if not step:
            self._at_first = masked.sum(1)
        tilt = self._tilt(x, t, masked)
        confidence = self._run("confidence", x, torch.promote_types(out.dtype, torch.float32), out=out, **tilt)
        ranks = confidence.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        remaining = (self._at_first * (self._share(s) / self._share(self.grid[0]) if self._share(s) else 0.0)).round()
        return self._revealed(out, x, masked & (ranks < (masked.sum(1) - remaining)[:, None]), seed, tilt)


def is_masking(program: Program) -> bool:
    """The compiler derives this kernel where all jumps lead to one reserved state, and the network predicts data."""
    return "confidence" in program.kernels
