"""What the compiler hands to the runtime: kernels and plain data, with no sympy in them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from dmmc.ir.kernel import Kernel


@dataclass(frozen=True)
class Site:
    """The layout of one site: a state of a finite space if `states` is set, else a float or `d` floats."""

    space: str
    d: int | None = None
    lower: float = -math.inf
    states: int = 0
    reserved: tuple[int, ...] = ()


@dataclass(frozen=True)
class Pace:
    """The default time grid: steps are evenly spaced in `progress`, a rising function of `times`.

    The last time is the start of sampling. If the first is not 0, one more step decodes from there.
    """

    times: tuple[float, ...]
    progress: tuple[float, ...]
    steps: int = 256


@dataclass(frozen=True, eq=False)
class Program:
    """`memory[i]` bounds, in total variation, how much of its start a site keeps at `pace.times[i]`."""

    site: Site
    predict: str
    horizon: float
    t_min: float
    kernels: dict[str, Kernel]
    pace: Pace
    memory: tuple[float, ...]

    def __deepcopy__(self, memo: Any) -> Program:
        return self
