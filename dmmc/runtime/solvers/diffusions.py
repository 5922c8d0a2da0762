"""Multistep solvers for diffusions: the probability flow, exponential bridges, and a splitting for the rest."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from dmmc.ir.program import MOST_PAST_CALLS, TYPICAL_SCALE, Pace, Program
from dmmc.runtime.network import Network
from dmmc.runtime.solvers.adams import Adams, delayed, mending
from dmmc.runtime.solvers.base import Solver
from dmmc.runtime.stepping import Stepper

# Over a step that shrinks the noise by more than this, an explicit flow would throw narrow data far off.
_MOST_SHARPENING = 2.0


def _named(name: str, weights: np.ndarray) -> list[dict[str, float]]:
    return [{f"{name}_{age}": weight for age, weight in enumerate(row)} for row in weights.tolist()]


class _Multistep(Solver):
    orders: ClassVar[dict[str, int]]
    kernel: ClassVar[str]

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        dial = stepper.launcher.program.dial
        assert dial is not None
        self.dial, self.adams = dial, Adams(dial, pace, grid, self.orders[name])
        self.starts: list[float] = self.adams.starts.tolist()
        self._past: list[Tensor] = []

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name in cls.orders and program.dial is not None and cls.kernel in program.kernels

    def launch(self, x: Tensor, step: int, given: dict[str, Any], depth: int = MOST_PAST_CALLS) -> Tensor:
        """Steps with the last `depth` calls, and remembers this one if it read an output."""
        past = self._past + [self._past[-1] if self._past else x] * depth  # those that are missing have no weight
        given = given | {f"past_{age + 1}": past[age] for age in range(depth)}
        results = self.stepper.launch(
            self.kernel, x, self.starts[step], self.grid[step + 1], given, ("xs", "latest")[: 1 + ("out" in given)]
        )
        if "out" in given:
            self._past = [results["latest"], *self._past[: depth - 1]]
        return results["xs"]

    def is_plain(self, step: int) -> bool:
        """Whether a stochastic step is the first-order one: it decodes, or its call is not trusted."""
        return not (self.adams.trusted[step] and self.grid[step + 1] > 0)


class Flow(_Multistep):
    """The probability-flow equation, by Adams's predictor and corrector."""

    orders: ClassVar = {"ode": 3, "ode2": 2, "ode1": 1}
    kernel = "flow"

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        adams = self.adams
        # Kernels give slopes in time, and the weights are for slopes on the clock.
        rates = np.stack([delayed(adams.rates, age) for age in range(MOST_PAST_CALLS + 1)], axis=1)
        ahead = -adams.lengths[:, None] * adams.ahead(adams.readings) / rates
        behind = -delayed(adams.lengths)[:, None] * adams.behind(adams.readings) / rates
        # Without trust, a step is Euler's in time, or past the dial's end none at all.
        ahead[~adams.trusted, 0] = (np.diff(grid) * (adams.starts <= self.dial.times[-1]))[~adams.trusted]
        mended = adams.trusted[:, None] & (name != "ode1")
        self._weights = _named("weight", ahead + mended * mending(ahead, behind))

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        return self.launch(x, step, {"out": self.stepper.output(network, x, self.grid[step])} | self._weights[step])


class Exponential(_Multistep):
    """Ancestral steps toward a polynomial through the last predictions of the data."""

    orders: ClassVar = {"multistep": 2, "multistep3": 3}
    kernel = "multistep"

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        # A bridge weighs by the information gained. Short of third order, even weights overshoot less on long steps.
        ahead = self.adams.ahead()
        behind = self.adams.behind(-np.array(self.dial.information) if name == "multistep3" else None)
        self._weights = _named("weight", ahead[:, :-1])
        self._corrections = _named("correction", mending(ahead, behind) * delayed(self.adams.trusted)[:, None])

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        if self.is_plain(step):
            return self.stepper.with_network(network, x, self.grid[step], self.grid[step + 1], seed)
        earlier = self.starts[step - 1 if self._past else step]
        given = {"out": self.stepper.output(network, x, self.grid[step]), "earlier": earlier, "seed": seed}
        return self.launch(x, step, given | self._weights[step] | self._corrections[step])


class Splitting(_Multistep):
    """The backward generator is the forward one plus twice the reversed flow, so a step is: flow, forward, flow.

    The first flow is Euler's explicit step and the second his implicit one, which the next call completes. Their
    errors cancel, which gives weak second order. The forward step is exact wherever the transition law is known.
    """

    orders: ClassVar = {"multistep": 2, "trapezoidal": 2}
    kernel = "flow"

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        super().__init__(name, stepper, grid, pace)
        self._explicit, self._implicit, self._damping = self.adams.halves()
        ratios = np.interp(grid, pace.times, pace.ratios) if pace.ratios else np.zeros(len(grid))
        sharpness = np.hypot(1, TYPICAL_SCALE * ratios)
        self._is_long = (sharpness[1:] > _MOST_SHARPENING * sharpness[:-1]).tolist()

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        t, s = self.grid[step], self.grid[step + 1]
        if self.is_plain(step) or self._is_long[step]:
            self._past = []
            return self.stepper.with_network(network, x, t, s, seed)
        newest, last = self._explicit[step], 0.0
        if self._past:
            # The slope is that before the correction, so this step's explicit flow does not shrink it.
            share = self._damping[step - 1] * self._damping[step]
            newest, last = newest + share * self._implicit[step], -share * self._explicit[step - 1]
        given = {"out": self.stepper.output(network, x, t), "weight_0": newest, "weight_1": last}
        x = self.stepper.forward(self.launch(x, step, given, depth=1), self.starts[step], s, seed)
        return self.launch(x, step, {"weight_1": self._explicit[step]}, depth=1)
