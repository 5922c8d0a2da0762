"""Rule: a finite chain whose rate depends on the target only, k(x→y) = ρ_t(y).

Each jump forgets the state, so p(y | x₀) = α δ(y, x₀) + m(y), with α′ = −Rα, m′ = ρ − Rm and R = Σ_y ρ(y).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import shortest, with_stand_ins
from dmmc.language.exact import rational
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.spaces import Finite
from dmmc.language.symbols import Entry, Table, t, with_values
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.flow import LinearFlow
from dmmc.laws.separation import separate

_MAX_SPECIAL_STATES = 8
_MAX_PROBES = 2**22
_TESTS = {sp.KroneckerDelta: sp.S.Zero, sp.Eq: sp.false, sp.Ne: sp.true}


class Share(NamedTuple):
    """One term f(t) w(y) of the rate, on the ordinary states. `weights` is None where w is 1."""

    profile: sp.Expr
    weights: np.ndarray | None
    total: sp.Expr


class TargetRateLaw(Transition):
    """States that the declaration singles out are `special`; the rest, ordinary, divide into `shares`.

    The flow's entries are m at each special state, then the time factor of each share's part of m.
    """

    rule = "The rate depends on the target only, so a site keeps its start until it jumps, and then forgets it."

    def __init__(self, generator: Generator) -> None:
        space = generator.space
        if not isinstance(space, Finite):
            raise NoMatch("")
        self.space, x, y = space, space.x, space.y
        rate = _assuming_unequal(_with_single_rows(generator.jump, space), x, y)
        self.special = _special_states(rate, space)
        settled = {test: with_values(test) for test in rate.atoms(*_TESTS) if test.has(y)}
        rates = [_assuming_unequal(rate.xreplace(settled).subs(y, state), x, state) for state in self.special]
        rates = [_without_source(*into, space, generator.end_time) for into in zip(rates, self.special, strict=True)]
        for state in self.special:
            rate = _assuming_unequal(rate, y, state)
        ordinary = np.setdiff1d(np.arange(space.n), self.special)
        if any(term.has(x) for term in rates + [rate] * bool(len(ordinary))):
            raise NoMatch("the rate depends on the source state as well as the target")

        self.shares: list[Share] = []
        for term in separate(rate, y, ordinary, space.n, generator.end_time) if len(ordinary) else ():
            rates.append(term.rate)
            if term.profile == 1:
                self.shares.append(Share(term.profile, None, sp.Integer(len(ordinary))))
                continue
            weights = np.zeros(space.n)
            weights[ordinary] = evaluate(term.profile, {y: ordinary})
            self.shares.append(Share(term.profile, weights, rational(float(weights.sum()))))
        totals = [1] * len(self.special) + [share.total for share in self.shares]
        self.total_rate = shortest(sp.Add(*(f * total for f, total in zip(rates, totals, strict=True))))
        size = len(rates)
        self.flow = LinearFlow(
            sp.ImmutableMatrix(sp.diag(*[-self.total_rate] * size)),
            sp.ImmutableMatrix(rates),
            sp.ImmutableMatrix.zeros(size),
            generator.end_time,
        )

    def statements(self) -> list[Statement]:
        return [
            Statement(
                r"p_t(y \mid x_0) = \alpha_t\, \delta(y, x_0) + m_t(y)",
                "p_t(y | x_0) = α_t δ(y, x_0) + m_t(y)",
            )
        ]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        count = len(self.special)
        rest = sp.Add(*(m * share.profile for m, share in zip(moments.shift[count:], self.shares, strict=True)))
        rest = sp.factor_terms(rest, sign=False)
        formulas = [Formula(r"\alpha_t", "α_t", moments.signal[0, 0])]
        formulas += [Formula(f"m_t({s})", f"m_t({s})", moments.shift[i]) for i, s in enumerate(self.special)]
        if count == self.space.n:
            return formulas
        listed = ", ".join(map(str, self.special))
        label = (rf"m_t(y \neq {listed})", f"m_t(y ≠ {listed})") if count else ("m_t(y)", "m_t(y)")
        return [*formulas, Formula(*label, rest)]

    def reference(self) -> Reference:
        return Reference(
            "Sampling starts from the data's frequencies, noised to the horizon. Before any data is seen it starts "
            "from the law of a site that has jumped, which serves only if nearly all have.",
            Statement(r"q_0(y) = \alpha_T\, p_0(y) + m_T(y)", "q_0(y) = α_T p_0(y) + m_T(y)"),
        )


def _difference(test: sp.Basic) -> sp.Expr:
    return with_values(test.args[0] - test.args[1])


def _assuming_unequal(rate: sp.Expr, first: sp.Expr, second: sp.Expr | int) -> sp.Expr:
    tests = [test for test in rate.atoms(*_TESTS) if _difference(test) in (first - second, second - first)]
    return rate.xreplace({test: _TESTS[type(test)] for test in tests})


def _with_single_rows(rate: sp.Expr, space: Finite) -> sp.Expr:
    """Replaces each matrix whose rows agree, off its diagonal, by that row."""
    rows = {}
    for entry in rate.atoms(Entry):
        if set(entry.indices) == {space.x, space.y}:
            matrix = entry.table.array if entry.indices[0] == space.x else entry.table.array.T
            row = np.append(matrix[1, 0], matrix[0, 1:])
            if ((matrix == row) | np.eye(space.n, dtype=bool)).all():
                rows[entry] = Table(entry.table.name, row)[space.y]
    return rate.xreplace(rows)


def _without_source(rate: sp.Expr, target: int, space: Finite, end_time: float) -> sp.Expr:
    """The rate into `target` with no x in it, if every other state has the same, as under a test like x < target."""
    if not rate.has(space.x):
        return rate
    sources = np.delete(np.arange(space.n), target)
    times = probe_times(end_time, int(np.clip(_MAX_PROBES // space.n, 2, 256)))
    values = evaluate(with_stand_ins(rate), {t: times[:, None], space.x: sources})
    return rate.subs(space.x, int(sources[0])) if (values == values[..., :1]).all() else rate


def _special_states(rate: sp.Expr, space: Finite) -> list[int]:
    offsets = [space.y - sign * _difference(test) for test in rate.atoms(*_TESTS) for sign in (1, -1)]
    states = sorted({int(state) for state in offsets if state.is_Integer and 0 <= state < space.n})
    return states if len(states) <= _MAX_SPECIAL_STATES else []
