"""A transition density that the user declares. It is believed only once it solves the forward equation."""

from __future__ import annotations

import math

import numpy as np
import sympy as sp

from dmmc.calculus.operators import Operators
from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.probing import probe_points
from dmmc.language.spaces import Continuous
from dmmc.language.symbols import t, with_values

_POINTS, _TOLERANCE = 6, 1e-5
_FEW_STATES = 8

Point = dict[sp.Symbol, sp.Expr]


def verify(generator: Generator) -> None:
    """Checks ∂p/∂t = L*p at a few points, then that p starts at x₀ and has mass 1."""
    density, space = with_values(generator.transition), generator.space
    change, flow = density.diff(t), with_values(Operators(generator).adjoint(density))
    points = _points(generator)
    for point in points:
        value, left, right = (_value(side, point) for side in (density, change, flow))
        if not value >= 0:
            raise Error(f"transition is {value:.6g} at {_shown(point)}. It must be a density: real, and not negative.")
        if not abs(left - right) <= _TOLERANCE * (abs(left) + abs(right) + value / generator.end_time) + 1e-250:
            raise Error(
                f"transition fails the forward equation at {_shown(point)}: ∂p/∂t is {left:.6g}, but L*p is "
                f"{right:.6g}. Correct it, or leave it out and the law is derived."
            )
    for point in points[:2]:
        start = point | {t: sp.Float(1e-7 * generator.end_time)}
        mass = _mass_near_start(density, start, generator)
        if mass is not None and not abs(mass - 1) < 0.02:
            shown = _shown({symbol: start[symbol] for symbol in (t, *space.x0s)})
            raise Error(f"transition must start as a unit mass at E.x0, but at {shown} it has {mass:.3g} near there.")


def _points(generator: Generator) -> list[Point]:
    space, random = generator.space, np.random.default_rng(0)
    times = generator.end_time * np.geomspace(0.05, 0.9, _POINTS)
    if isinstance(space, Continuous):
        cloud = probe_points(space, generator.end_time)
        states = np.array([cloud[x][: 2 * _POINTS] for x in space.xs]).T.round(3)
        pairs = [(sp.Float(v) for v in (*here, *(here + start) / 2)) for here, start in states.reshape(_POINTS, 2, -1)]
    else:
        size = getattr(space, "n", _FEW_STATES)
        named = [int(a) for test in generator.jump.atoms(sp.KroneckerDelta, sp.Eq) for a in test.args if a.is_Integer]
        data = [state for state in range(min(size, 64)) if state not in (getattr(space, "reserved", None) or ())]
        starts = random.choice(data, _POINTS)
        pairs = [map(sp.Integer, (x, x0)) for x0 in starts for x in {x0, random.integers(size), *named[:2]}]  # type: ignore[misc]
    return [
        dict(zip((*space.xs, *space.x0s), pair, strict=True)) | {t: sp.Float(round(times[i % _POINTS], 6))}
        for i, pair in enumerate(pairs)
    ]


def _value(expr: sp.Expr, point: Point) -> float:
    number = expr.subs(point).evalf()
    number = number if number.is_Number else number.doit().evalf(chop=True)
    return float(number) if number.is_real else math.nan


def _mass_near_start(density: sp.Expr, point: Point, generator: Generator) -> float | None:
    """On a vector space it is left unchecked: no cheap rule integrates a spike there."""
    space = generator.space
    if not isinstance(space, Continuous):
        return _value(density, point | {space.x: point[space.x0]})
    if len(space.xs) > 1:
        return None
    (x,), (x0,) = space.xs, space.x0s
    profile = sp.lambdify(x, density.subs({t: point[t], x0: point[x0]}), "mpmath")
    gaps = 0.05 * np.exp(-0.25 * np.arange(96))
    return 0.25 * sum(gap * float(abs(profile(point[x0] + side * gap))) for gap in gaps for side in (1, -1))


def _shown(point: Point) -> str:
    return ", ".join(f"{symbol} = {float(value):.6g}" for symbol, value in point.items())
