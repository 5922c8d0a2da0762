"""The checks on a generator of a discrete space."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.numeric import evaluate
from dmmc.language.probing import PROBES, Terms, check_rates, probe_times
from dmmc.language.spaces import MAX_COUNT, Discrete, Finite
from dmmc.language.symbols import Entry, t, with_values

_MAX_GRID = 2**22


def check_chain(terms: Terms, space: Discrete) -> bool:
    kind = "finite" if isinstance(space, Finite) else "discrete"
    for name, term in (("drift", terms.drift), ("diffusion", terms.diffusion)):
        if any(entry != 0 for entry in term):
            raise Error(f"A {kind} space has no {name}: its process moves by jumps alone. Use jump=.")
    jump, n = terms.jump, space.n
    if jump.has(sp.DiracDelta):
        raise Error(f"jump uses DiracDelta on a {kind} space. Use sympy.KroneckerDelta.")
    if not isinstance(space, Finite):
        return _check_counts(terms)
    for entry in jump.atoms(Entry):
        for index, size in zip(entry.indices, entry.table.array.shape, strict=True):
            if index in (space.x, space.y) and size != n:
                raise Error(f"Table {entry.table.name!r} has shape {entry.table.array.shape}, for {n} states.")
    named_states = {0, 1, n - 1}
    for test in jump.atoms(sp.KroneckerDelta, sp.Eq):
        for state in (arg for arg in test.args if arg.is_Integer and {space.x, space.y} & set(test.args)):
            if not 0 <= state < n:
                raise Error(f"jump names the state {state}, which is outside {space}: states are 0 to {n - 1}.")
            named_states.add(int(state))

    def some_states(most: int) -> np.ndarray:
        return np.union1d(np.linspace(0, n - 1, min(n, most)).round(), list(named_states))

    # A source is paired with every target where that is affordable, and always with its neighbours.
    sources = some_states(256 if jump.has(t) else 2048) if jump.has(space.x) else np.array([0.0, 1.0])
    targets = some_states(_MAX_GRID // len(sources) // 4) if jump.has(space.y) else np.array([0.0, 1.0])
    count = int(np.clip(_MAX_GRID // 4 // (len(sources) * len(targets)), 4, PROBES)) if jump.has(t) else 1
    noisy = False
    for x, y in ((sources[:, None], targets), (sources[:, None], (sources[:, None] + [-1, 1]) % n)):
        points = {t: probe_times(terms.end_time, count)[:, None, None], space.x: x, space.y: y}
        rates = np.where(x == y, 0, evaluate(jump, points))
        check_rates(rates, ~np.isfinite(rates), jump, points)
        noisy |= bool(rates.any())
    return noisy


def count_pairs(jump: sp.Expr, most: int = MAX_COUNT) -> tuple[np.ndarray, np.ndarray]:
    """Sources and targets to probe: small and large counts, those near a number in `jump`, and moves of those sizes."""
    named = sorted({int(abs(number)) for number in with_values(jump).atoms(sp.Rational) if abs(number) < most})[-16:]
    sizes = np.unique(np.add.outer([*range(4), *named], [-1, 0, 1]))
    x = np.union1d([*range(40), *sizes], np.geomspace(40, most, 40).round())[:, None]
    y = np.hstack([x + sizes, x - sizes, 0 * x + sizes, 2 * x, x // 2])
    kept = (x >= 0) & (y >= 0) & (x != y)
    return np.broadcast_to(x, y.shape)[kept], y[kept]


def _check_counts(terms: Terms) -> bool:
    space, jump = terms.space, terms.jump
    # Further out a fine rate, such as a Poisson law's, may overflow on the way to its value.
    x, y = count_pairs(jump, most=64)
    points = {t: probe_times(terms.end_time, 256 if jump.has(t) else 1)[:, None], space.x: x, space.y: y}
    rates = evaluate(jump, points)
    check_rates(rates, ~np.isfinite(rates), jump, points)
    return bool(
        rates.any() or evaluate(jump, points | dict(zip((space.x, space.y), count_pairs(jump), strict=True))).any()
    )
