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
_LEAST_STRIDE = 1e-4  # of progress, which stands still before t_min
_FLOW, _FORWARD = "flow_between_jumps", "forward_between_jumps"


class JumpSplitting(Solver):
    """Strang's splitting. At each time of the grid come the jumps from half a step before it to half a step after.

    From one time to the next comes the motion, as `Splitting` takes it: flow, forward, flow.
    """

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        self._program = program = stepper.launcher.program
        assert program.dial is not None
        self._explicit, self._implicit, self._damping = Adams(program.dial, pace, grid, order=2).halves()
        # Each call's jumps start this long before it. These are Adams and Bashforth's weights, unless a step grows.
        lengths = -np.diff(grid)
        self._leads = [0.0, *(np.minimum(lengths[1:], lengths[:-1]) ** 2 / (2 * lengths[:-1])).tolist(), 0.0]
        times = np.array(grid)
        self._spans, self._middle_spans = (_spans(pace, grid, at) for at in (times, times[1:] + lengths / 2))
        self._slope: Tensor | None = None
        self._hastes: dict[int, Tensor] = {}  # of each turn's sites

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name in ("trapezoidal", "multistep") and "multistep_pick" in program.kernels

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        if not x.numel():
            return x
        if _FLOW not in self._program.kernels:
            return self._jumped(network, x, step, seed)
        x = self._corrected(network, x, step, seed) if step else x
        return self._moved(network, self._jumped(network, x, step, seed), step, seed)

    def _score(self, network: Network, x: Tensor, t: float) -> Tensor | None:
        return self.stepper.output(network, x, t) if self._program.reads(_FLOW, "out") else None

    def _flow(self, x: Tensor, step: int, seed: Tensor, given: dict[str, Any], *more: str) -> dict[str, Tensor]:
        # A drift that compensates jumps may be estimated by a draw, which needs a key of its own.
        given = given | {"span": self._spans[step], "seed": seed ^ 2**62}
        return self.stepper.launch(_FLOW, x, self.grid[step], self.grid[step + 1], given, ("xs", *more))

    def _corrected(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        """The flow that ended the last step is implicit, and was only predicted."""
        t, share = self.grid[step], self._damping[step - 1]
        weights = {"weight_0": share * self._implicit[step], "weight_1": -share * self._explicit[step - 1]}
        return self._flow(x, step, seed, {"out": self._score(network, x, t), "past_1": self._slope} | weights)["xs"]

    def _moved(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s, launch, weight = self.grid[step], self.grid[step + 1], self.stepper.launch, self._explicit[step]
        out, given = self._score(network, x, t), {"seed": seed, "span": self._middle_spans[step]}
        if s == 0:
            return launch("step", x, t, s, given | {"out": out})["xs"]
        flowed = self._flow(x, step, seed, {"out": out, "weight_0": weight}, "latest")
        self._slope, x = flowed["latest"], launch(_FORWARD, flowed["xs"], t, s, given)["xs"]
        return self._flow(x, step, seed, {"past_1": self._slope, "weight_1": weight})["xs"]

    def _jumped(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        """The order of turns reverses at each step, which cancels the first-order error of taking turns."""
        stepper, time, lead = self.stepper, self.grid[step], self._leads[step + 1]
        stretch = {"t": time + self._leads[step], "s": self.grid[step + 1] + lead, "lead": lead}
        batch, sites, count = len(x), math.prod(stepper.sites[1:]), self._program.proposals
        # With no length of time to average over, the proposals have the rates of this very instant.
        drawn = stepper.candidates(x, time, math.nextafter(time, 0), seed, self._spans[step])
        x = x.clone(memory_format=torch.contiguous_format)
        of_sites = drawn | {"xt": x} | ({} if stepper.mask is None else {"mask": stepper.mask})
        each = math.ceil(sites / _MOST_TURNS)
        for first in range(0, sites, each)[:: -1 if step % 2 else 1]:
            own = {name: value.reshape(batch, sites, -1)[:, first : first + each] for name, value in of_sites.items()}
            state, rows = own["xt"], own["xt"].shape[:2]
            places = torch.arange(first, first + rows[1], device=x.device).repeat_interleave(count).expand(batch, -1)
            there = network.at_targets(
                x, time, places if sites > 1 else None, own["targets"].reshape(*places.shape, -1)
            )
            given = {"out": there, "here": network.potential(x, time), "haste": self._hastes.get(first)}
            layouts = {"xs": (state.shape, x.dtype), "next_haste": (rows, inputs.working_type(x))}
            picked = stepper.launcher(
                "multistep_pick", rows, x.device, own | given | stretch | {"seed": seed ^ (2 + first)}, layouts
            )
            state.copy_(picked["xs"])  # a view of x, which the next turn sees
            self._hastes[first] = picked["next_haste"]
        return x


def _spans(pace: Pace, grid: list[float], times: np.ndarray) -> list[float]:
    """The usual step at these times, which sets the cutoff. Jumps and motion then agree on it, on any grid."""
    covered = np.interp(grid[0], pace.times, pace.progress) - pace.progress[0]
    stride, levels = max(covered / (len(grid) - 1), _LEAST_STRIDE), np.interp(times, pace.times, pace.progress)
    later, earlier = (np.interp(levels + side * stride / 2, pace.progress, pace.times) for side in (1, -1))
    return (later - earlier).tolist()
