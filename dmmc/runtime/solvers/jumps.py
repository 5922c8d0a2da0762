"""The second-order solver for processes that jump on a continuous space, with or without a motion between jumps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.ir.program import Pace, Program
from dmmc.runtime import inputs
from dmmc.runtime.network import Network
from dmmc.runtime.solvers.adams import Adams
from dmmc.runtime.solvers.base import Solver
from dmmc.runtime.stepping import Stepper

# Sites jump in turns, and each turn sees the jumps of those before it. With more sites than this, they share turns.
_MOST_TURNS = 8
# The cutoff of small jumps is that of an Euler step this much shorter, since a step may now hold several jumps.
_SPAN = 0.25
_FLOW, _FORWARD = "flow_between_jumps", "forward_between_jumps"


class JumpSplitting(Solver):
    """Strang's splitting. At each time of the grid come the jumps from half a step before it to half a step after.

    From one time to the next comes the motion, as `Splitting` takes it: flow, forward, flow.
    """

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        self._program = program = stepper.launcher.program
        assert program.dial is not None
        self._explicit, self._implicit, self._kept = Adams(program.dial, pace, grid, order=2).halves()
        # Each call's jumps start this long before it. These are Adams and Bashforth's weights, unless a step grows.
        steps = -np.diff(grid)
        self._leads = [0.0, *(np.minimum(steps[1:], steps[:-1]) ** 2 / (2 * steps[:-1])).tolist(), 0.0]
        self._slope: Tensor | None = None
        self._hastes: dict[int, Tensor] = {}

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name in ("trapezoidal", "multistep") and "multistep_pick" in program.kernels

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        if not x.numel():
            return x
        t, s = self.grid[step], self.grid[step + 1]
        if self._slope is not None:
            # The flow that ended the last step is implicit, and was only predicted.
            share = self._kept[step - 1]
            weights = {"weight_0": share * self._implicit[step], "weight_1": -share * self._explicit[step - 1]}
            given = {"out": self._score(network, x, t), "past_1": self._slope, "span": self._span(t)}
            x = self.stepper.launch(_FLOW, x, t, s, given | weights)["xs"]
        x = self._jump(network, x, step, seed)
        return self._move(network, x, step, seed) if _FLOW in self._program.kernels else x

    def _score(self, network: Network, x: Tensor, t: float) -> Tensor | None:
        return self.stepper.output(network, x, t) if self._program.reads(_FLOW, "out") else None

    def _span(self, t: float) -> float:
        """A smooth function of time alone, so that jumps and motion agree on the cutoff, on any grid."""
        times, progress = np.array(self.pace.times), np.array(self.pace.progress)
        stride = np.ptp(np.interp([0, self.grid[0]], times, progress)) / (len(self.grid) - 1)
        return _SPAN * stride * float(np.interp(t, times, np.gradient(times, progress)))

    def _move(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s, launch = self.grid[step], self.grid[step + 1], self.stepper.launch
        given: dict[str, Any] = {"out": self._score(network, x, t), "span": self._span(t)}
        if s == 0:
            return launch("step", x, t, s, given | {"seed": seed})["xs"]
        flowed = launch(_FLOW, x, t, s, given | {"weight_0": self._explicit[step]}, ("xs", "latest"))
        self._slope, span = flowed["latest"], self._span((t + s) / 2)
        x = launch(_FORWARD, flowed["xs"], t, s, {"seed": seed, "span": span})["xs"]
        return launch(_FLOW, x, t, s, {"past_1": self._slope, "weight_1": self._explicit[step], "span": span})["xs"]

    def _jump(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        """The order of turns reverses at each step, which cancels the first-order error of taking turns."""
        stepper, time, lead = self.stepper, self.grid[step], self._leads[step + 1]
        stretch = {"t": time + self._leads[step], "s": self.grid[step + 1] + lead, "lead": lead}
        batch, sites, count = len(x), math.prod(stepper.sites[1:]), self._program.proposals
        # With no length of time to average over, the proposals have the rates of this very instant.
        drawn = stepper.candidates(x, time, math.nextafter(time, 0), seed, self._span(time))
        x = x.clone(memory_format=torch.contiguous_format)
        by_site = {
            name: value.reshape(batch, sites, -1)
            for name, value in (drawn | {"xt": x, "mask": stepper.mask}).items()
            if value is not None
        }
        share = math.ceil(sites / _MOST_TURNS)
        for first in range(0, sites, share)[:: -1 if step % 2 else 1]:
            own = {name: value[:, first : first + share] for name, value in by_site.items()}
            state, rows = own["xt"], own["xt"].shape[:2]
            places = torch.arange(first, first + rows[1], device=x.device).repeat_interleave(count).expand(batch, -1)
            targets = own["targets"].reshape(*places.shape, -1)
            own["out"] = network.at_targets(x, time, places if sites > 1 else None, targets)
            own |= {"here": network.potential(x, time), "haste": self._hastes.get(first), "seed": seed ^ (2 + first)}
            layouts = {"xs": (state.shape, x.dtype), "next_haste": (rows, inputs.working_type(x))}
            picked = stepper.launcher("multistep_pick", rows, x.device, own | stretch, layouts)
            state.copy_(picked["xs"])
            self._hastes[first] = picked["next_haste"]
        return x
