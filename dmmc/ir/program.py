"""What the compiler hands to the runtime: kernels and plain data, with no sympy in them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dmmc.errors import Error
from dmmc.ir.coupling import Coupling
from dmmc.ir.kernel import Kernel
from dmmc.ir.rates import DenseRates

MOST_PAST_CALLS = 2
# Past this loss of signal in one step, rounding in a predicted noise would swamp the data that it implies.
LEAST_SIGNAL_KEPT = 1e-5
# The deviation of the Gaussian data that solvers and their grids are exact for. Other scales only take more steps.
TYPICAL_SCALE = 0.5


@dataclass(frozen=True)
class Site:
    """The layout of one site: an integer below `states` if that is set, else a float or `d` floats.

    A count has `moves`, the values of y − x that the network rates, in place of every state.
    """

    space: str
    d: int | None = None
    lower: float = -math.inf
    states: int = 0
    reserved: tuple[int, ...] = ()
    period: float = 0.0
    moves: tuple[int, ...] = ()
    upper: float = math.inf
    simplex: bool = False
    closed: bool = False  # whether data may lie on a wall

    @property
    def is_bounded(self) -> bool:
        return self.upper < math.inf

    @property
    def is_orthant(self) -> bool:
        return self.lower == 0 and not self.is_bounded


@dataclass(frozen=True)
class Choices:
    """What the user asked of `compile`. None leaves a choice to the compiler."""

    predict: str | None
    objective: str | None
    t_min: float | None
    proposals: int

    def settled(self, predictions: Sequence[str], objectives: Sequence[str], kind: str) -> tuple[str, str]:
        """The prediction and the objective, among those that apply to this `kind`. The first is the default."""
        for name, choice, options in (
            ("predict", self.predict, predictions),
            ("objective", self.objective, objectives),
        ):
            if choice is not None and choice not in options:
                raise Error(f"{name}={choice!r} does not apply to {kind}. Use {' or '.join(map(repr, options))}.")
        return self.predict or predictions[0], self.objective or objectives[0]


@dataclass(frozen=True)
class Pace:
    """The default time grid: steps are evenly spaced in `progress`, a rising function of `times`.

    The last time is the start of sampling. The last step goes to 0: from the first time if it `decodes_from_first`,
    or else from one spacing above it.
    """

    times: tuple[float, ...]
    progress: tuple[float, ...]
    steps: int = 256
    decodes_from_first: bool = False
    ratios: tuple[float, ...] = ()  # of a Gaussian law's signal to its noise


@dataclass(frozen=True)
class Dial:
    """A clock on which a diffusion's flow is smooth, for solvers to extrapolate on. `rates` are linear between `times`.

    An output from later than `informed` says too little about the data to extrapolate from. `information` is a
    Gaussian law's signal-to-noise ratio of variances.
    """

    times: tuple[float, ...]
    rates: tuple[float, ...]
    informed: float = math.inf
    information: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """`memory[i]` bounds, in total variation, how much of its start a site keeps at `pace.times[i]`.

    It is empty where that must be measured. A potential is rated at `proposals` jumps from a site. Where the drift
    `is_superlinear`, the backward process explodes unless the score holds it in. A dense chain has `rates`, a wide site
    a `coupling`, and `by_site` holds the array for each input that stands for a parameter that varies by site.
    """

    site: Site
    predict: str
    horizon: float
    t_min: float
    kernels: dict[str, Kernel]
    pace: Pace
    memory: tuple[float, ...]
    objective: str = "incoming"
    proposals: int = 0
    is_superlinear: bool = False
    rates: DenseRates | None = None
    coupling: Coupling | None = None
    by_site: dict[str, Any] = field(default_factory=dict)
    by_coordinate: tuple[str, ...] = ()  # the kernels whose row is one coordinate of a site
    solver: str = "euler"  # the best stochastic one
    dial: Dial | None = None  # on a continuous space

    def reads(self, kernel: str, name: str) -> bool:
        """Whether a kernel needs this input. One that a declaration makes irrelevant has been folded away."""
        return name in self._inputs[kernel] or (self.coupling is not None and name == "out")

    @functools.cached_property
    def _inputs(self) -> dict[str, set[str]]:
        return {name: {buffer.name for buffer in kernel.buffers()} for name, kernel in self.kernels.items()}

    def __deepcopy__(self, memo: Any) -> Program:
        return self
