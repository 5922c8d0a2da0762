"""The points at which a declaration is tested, and how a failure there is reported."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.spaces import Continuous, Simplex, Space
from dmmc.language.symbols import t

Points = dict[sp.Symbol, np.ndarray]

PROBES = 4096


class Terms(NamedTuple):
    space: Space
    drift: sp.ImmutableMatrix
    diffusion: sp.ImmutableMatrix
    jump: sp.Expr
    end_time: float


def probe_times(end_time: float, count: int) -> np.ndarray:
    """Times strictly inside (0, T), crowded toward both ends."""
    return end_time * np.sin(np.pi / 2 * (np.arange(count) + 0.5 + 1e-3 * np.e) / count) ** 2


def probe_points(space: Continuous, end_time: float) -> Points:
    """A fixed cloud of times, states and jump targets, of moderate size first and then of every scale."""
    random = np.random.default_rng(0)
    decades = np.where(np.arange(PROBES) < PROBES // 2, 0.5, 2.0)
    points = {t: random.permutation(probe_times(end_time, PROBES))}
    for symbol in space.xs + space.ys:
        signs = 1 if space.is_orthant else random.choice([-1, 1], PROBES)
        points[symbol] = signs * 10 ** (decades * random.uniform(-1, 1, PROBES))
        if space.period:
            points[symbol] = float(space.period) * random.uniform(0 if symbol in space.xs else -0.5, 1, PROBES)
        if space.is_bounded:
            odds = np.abs(points[symbol]) ** 2
            points[symbol] = float(space.lower) + float(space.upper - space.lower) * odds / (1 + odds)
    for symbols in (space.xs, space.ys) if isinstance(space, Simplex) else ():
        total = sum(points[symbol] for symbol in symbols)
        points |= {symbol: points[symbol] / total for symbol in symbols}
    return points


def refuse_where(bad: np.ndarray, message: str, expr: Any, points: Points, values: Any = None) -> None:
    if not bad.any():
        return
    index = tuple(np.argwhere(bad)[0])
    shown = [s for s in points if expr.has(s)] or [t]
    at = ", ".join(f"{s} = {np.broadcast_to(points[s], bad.shape)[index]:.6g}" for s in shown)
    value = "" if values is None else f" ({values[index]:.4g})"
    raise Error(message.format(at=f"{value} at {at}"))


def check_rates(rates: np.ndarray, undefined: np.ndarray, jump: sp.Expr, points: Points) -> None:
    refuse_where(undefined, "jump is not a real, finite rate{at}.", jump, points)
    negative = rates < -1e-13 * np.median(np.abs(rates[np.isfinite(rates)]))
    refuse_where(negative, "jump is negative{at}. A rate must be zero or positive.", jump, points, rates)
