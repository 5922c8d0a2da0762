"""Decides questions about a jump kernel by its values on a fixed cloud of states, times and random draws."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import with_stand_ins
from dmmc.language.exact import rational
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_points
from dmmc.language.spaces import Continuous
from dmmc.language.symbols import Coordinate, t, with_values

CUTOFF = Coordinate("ε", positive=True)
DRAWS = 32
_STATES = 1024
_FAR_SIZES = [sp.S(10) ** power for power in (-9, -4, 3, 5, 10)]
_HOPS = (sp.Rational(3, 8), sp.Rational(-1, 64))


class Unsupported(Exception):
    """The kernel cannot be sampled. The message completes the sentence "No transition law is known: …"."""


class Die(Coordinate):
    """A random number in a formula: uniform in (0, 1) if it is positive, and else standard normal."""

    __slots__ = ()


class Dice:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def uniform(self) -> Die:
        return Die(f"u_{next(self._numbers)}", positive=True)

    def normal(self) -> Die:
        return Die(f"n_{next(self._numbers)}", real=True)


def dice_in(*expressions: Any) -> list[Die]:
    return sorted(sp.Tuple(*expressions).atoms(Die), key=str)


def thrown(dice: list[Die], quantiles: np.ndarray) -> dict[sp.Symbol, np.ndarray]:
    """Each die at its own of the `quantiles`, whose first axis runs over the dice."""
    from scipy.special import ndtri  # slow to import

    return {die: q if die.is_positive else ndtri(q) for die, q in zip(dice, quantiles, strict=False)}


class Probes:
    """Values have shape [states, draws]. The first half of the states is of moderate size, the rest of every scale."""

    def __init__(self, space: Continuous, end_time: float) -> None:
        self.space, self.end_time = space, end_time
        self.zs = tuple(Coordinate(y.name.replace("y", "z"), real=True) for y in space.ys)
        cloud, random = probe_points(space, end_time), np.random.default_rng(1)
        self.states = {s: cloud[s][:: len(cloud[s]) // _STATES, None] for s in (t, *space.xs)}
        size = 10 ** random.uniform(-4, 3, (_STATES, DRAWS))
        self.points = self.states | {z: size * random.normal(size=size.shape) for z in self.zs}
        self.points[CUTOFF] = np.array(0.05)
        self.moderate = slice(_STATES // 2)

    def values(self, expr: Any, given: Mapping[sp.Symbol, Any] | None = None) -> np.ndarray:
        """`given` replaces the cloud's own values, and may have any shape if it replaces all that `expr` holds."""
        expr, points = with_stand_ins(sp.S(expr)), {**self.points, **(given or {})}
        found = evaluate(expr, {symbol: points[symbol] for symbol in points if expr.has(symbol)})
        return found if given else np.broadcast_to(found, (_STATES, DRAWS))

    def sign(self, expr: sp.Expr) -> int | None:
        """1, −1 or 0 if `expr` is nowhere negative, nowhere positive or both; else None."""
        values = self.values(expr)
        above, below = bool((values > 0).any()), bool((values < 0).any())
        return None if above and below else above - below

    def equal(self, first: Any, second: Any) -> bool:
        a, b = self.values(first), self.values(second)
        known = np.isfinite(a) & np.isfinite(b)
        return bool(known.any() and np.allclose(a[known], b[known], rtol=1e-6, atol=1e-280))

    def equal_far_out(self, first: sp.Expr, second: sp.Expr) -> bool:
        """At states past the cloud's sizes, in exact arithmetic: floats would not let large terms cancel there."""
        space, forms = self.space, with_values(with_stand_ins(sp.Tuple(first, second)))
        signs = () if space.is_bounded or space.period else (1,) if space.is_orthant else (1, -1)
        for sign, size, hop in itertools.product(signs, _FAR_SIZES, _HOPS):
            point = dict.fromkeys(self.zs, hop) | {t: rational(self.end_time) * 3 / 5}
            point |= {x: sign * size * (1 + sp.Rational(i, 7)) for i, x in enumerate(space.xs)}
            a, b = (form.xreplace(point).evalf() for form in forms)
            if a.is_Number and b.is_Number and not math.isclose(a, b, rel_tol=1e-6):
                return False
        return True

    def draws(self, draw: Mapping[sp.Symbol, sp.Expr]) -> dict[sp.Symbol, np.ndarray]:
        """Stratified draws of the displacement at each state."""
        dice, random = dice_in(*draw.values()), np.random.default_rng(2)
        strata = random.permuted(np.broadcast_to(np.arange(DRAWS), (len(dice), _STATES, DRAWS)), axis=-1)
        given = thrown(dice, (strata + random.uniform(size=strata.shape)) / DRAWS)
        return {z: np.broadcast_to(self.values(value, given), (_STATES, DRAWS)) for z, value in draw.items()}
