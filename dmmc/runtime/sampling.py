"""The backward process: its time grid, its start, and the loop over steps."""

from __future__ import annotations

import itertools
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from tqdm.auto import tqdm

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime import inputs, seeds
from dmmc.runtime.calibration import Calibration
from dmmc.runtime.launch import Launcher

SOLVERS = ("euler",)
_MOST_MEMORY = 0.02


def time_grid(program: Program, steps: Any) -> list[float]:
    """Falling times that end at 0. The network is called at each but the last."""
    pace = program.pace
    steps = pace.steps if steps is None else steps
    if isinstance(steps, numbers.Integral) and not isinstance(steps, bool) and int(steps) >= 1:
        levels = np.linspace(pace.progress[-1], pace.progress[0], int(steps) + (pace.times[0] == 0))
        return [*np.interp(levels, pace.progress, pace.times)[: int(steps)].tolist(), 0.0]
    given = inputs.tensor(steps, "steps", torch.float64)
    if given.ndim != 1 or not len(given):
        raise Error(f"steps must be a count of at least 1, or a decreasing list of times, not {steps!r}.")
    times = given.double().tolist()
    times += [0.0] * (times[-1] != 0)
    if not (len(times) > 1 and all(a > b for a, b in itertools.pairwise(times))):
        raise Error("steps must list times that strictly decrease, from the horizon toward 0.")
    if times[0] > program.horizon * (1 + 2.0**-23):
        raise Error(f"steps starts at {times[0]}, outside the time range [0, {program.horizon:g}].")
    return times


@dataclass
class Backward:
    """One run of the backward process, on data of `shape` whose sites have the shape `sites`.

    The network sees states of type `dtype`. Between steps a float state keeps float32 or better, since half
    precision would round small steps away.
    """

    launcher: Launcher
    shape: tuple[int, ...]
    sites: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    known: Tensor | None
    mask: Tensor | None

    def __post_init__(self) -> None:
        self.site = self.launcher.program.site
        self.state_type = torch.int64 if self.site.states else torch.promote_types(self.dtype, torch.float32)

    def start_from(self, reference: Distribution, seed: Tensor) -> Tensor:
        per_site = reference.batch_shape + reference.event_shape != ()
        x = seeds.sample_from(reference, self.sites if per_site else self.shape, seed).reshape(self.shape)
        inside = (x >= 0) & (x < self.site.states) & (x % 1 == 0) if self.site.states else x > self.site.lower
        if not inside.all():
            raise Error(f"reference drew {x[~inside][0].item()}, outside {self.site.space}. Give a law on that space.")
        x = x.to(self.state_type).to(self.device)
        if self.mask is None or self.known is None:
            return x
        return torch.where(self.mask if self.site.d is None else self.mask[..., None], x, self.known.to(x.dtype))

    def start(self, calibration: Calibration, time: float, sketch_seed: Tensor, seed: Tensor) -> Tensor:
        origin = calibration.draw(self.sites, sketch_seed)
        informed = origin is not None
        if origin is None:
            program = self.launcher.program
            memory = float(np.interp(time, program.pace.times, program.memory))
            if memory > _MOST_MEMORY:
                raise Error(
                    f"At t = {time:g} the process still remembers its start (by {memory:.2g} in total variation, over "
                    f"the limit of {_MOST_MEMORY}), so its reference law depends on the data. Call "
                    "model.calibrate(data), lengthen the horizon, or give the Generator a reference=."
                )
            origin = torch.zeros(self.shape, dtype=self.state_type, device=self.device)
        origin = origin.to(self.state_type).reshape(self.shape)
        given = {
            "origin": origin,
            "informed": float(informed),
            "x0": self.known,
            "mask": self.mask,
            "t": time,
            "seed": seed,
        }
        return self.launcher("start", self.sites, self.device, given, {"xt": (self.shape, self.state_type)})["xt"]

    def run(
        self,
        net: inputs.Network,
        x: Tensor,
        grid: list[float],
        step_seeds: Tensor,
        progress: bool,
        net_kwargs: dict[str, Any],
    ) -> Tensor:
        layouts = {"xs": (self.shape, self.state_type)}
        steps: Any = zip(grid, grid[1:], step_seeds.unbind(), strict=False)
        for t, s, seed in tqdm(steps, total=len(step_seeds), desc="sampling") if progress else steps:
            seen = x if self.site.states else self._narrowed(x)
            out = inputs.network_output(net(seen, inputs.network_time(t, seen), **net_kwargs), x, self.site)
            given = {"out": out, "xt": x, "mask": self.mask, "t": t, "s": s, "seed": seed}
            x = self.launcher("step", self.sites, self.device, given, layouts)["xs"]
        if self.site.reserved:
            modelled = x if self.mask is None else x[self.mask]
            if torch.isin(modelled, x.new_tensor(self.site.reserved)).any():
                raise Error("reference drew a reserved state that no jump leads to, so no step can leave it.")
        return self._narrowed(x)

    def _narrowed(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype else inputs.within_half_range(x.to(self.dtype), self.site, self.mask)
