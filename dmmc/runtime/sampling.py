"""The backward process: its time grid, the layout of its states, and the loop over steps."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from dmmc.errors import Error
from dmmc.ir.program import Program, Site
from dmmc.runtime import inputs
from dmmc.runtime.auxiliary import Auxiliary
from dmmc.runtime.network import Network
from dmmc.runtime.reference import Layout
from dmmc.runtime.solvers.base import Solver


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


def counted(steps: int, progress: bool) -> Iterable[int]:
    return tqdm(range(steps), desc="sampling") if progress else range(steps)


@dataclass
class Walk:
    """The backward process under way. `x` keeps float32 or better, since half precision would round steps away."""

    solver: Solver
    auxiliary: Auxiliary
    dtype: torch.dtype
    seeds: Sequence[Tensor]
    x: Tensor

    def advance(self, network: Network, step: int) -> None:
        self.x = self.solver.advance(network, self.x, step, self.seeds[step])

    def narrowed(self, x: Tensor) -> Tensor:
        """A state as the network takes it."""
        return inputs.narrowed(x, self.dtype, self.solver.stepper.launcher.program.site) if x.is_floating_point() else x

    def result(self) -> Tensor:
        site, mask = self.solver.stepper.launcher.program.site, self.solver.stepper.mask
        if (
            site.reserved
            and torch.isin(self.x if mask is None else self.x[mask], self.x.new_tensor(site.reserved)).any()
        ):
            raise Error("reference drew a reserved state that no jump leads to, so no step can leave it.")
        return self.auxiliary.data_of(inputs.narrowed(self.x, self.dtype, site))


def layout_of(site: Site, net: Any, shape: Any, known: Any, mask: Any, device: Any, dtype: Any) -> Layout:
    """The arguments of `Model.sample`, checked, with their defaults filled in."""
    try:
        shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise Error(f"shape must be a tuple of integers, such as (1000, 2), not {shape!r}.") from None
    if min(shape, default=0) < 0:
        raise Error(f"shape must not be negative, but is {shape}.")
    sites = inputs.site_shape(shape, site, "shape")
    if (known is None) != (mask is None):
        raise Error("known and mask go together: sites where mask is false take their values from known.")
    places: list[tuple[Any, Any]] = [(device, dtype), inputs.placement(net)]
    if known is not None:
        known = inputs.broadcast(inputs.states(known, site, "known", net), shape, "known")
        places.append((known.device, known.dtype))
    places.append((torch.get_default_device(), torch.get_default_dtype()))
    device, found = (next(choice for choice in choices if choice is not None) for choices in zip(*places, strict=True))
    if site.states:
        # A float dtype describes the network; tokens stay integers.
        found = dtype if dtype == torch.int32 else torch.int64
    elif found not in inputs.FLOATS:
        raise Error(f"dtype must be float32, float64, bfloat16 or float16 on {site.space}, not {found}.")
    device = torch.empty(0, device=device).device
    return Layout(shape, sites, device, found, known, inputs.site_mask(mask, sites, device))
