"""Writes a rate ρ(t, y) as a short sum Σ_k f_k(t) w_k(y), or a rate k(t, x, y) as Σ_k f_k(t) Q_k(x, y)."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import with_stand_ins
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.symbols import Schedule, Table, t
from dmmc.laws.base import NoMatch

MAX_TERMS = 16
_MAX_SAMPLES = 2**25


class Term(NamedTuple):
    rate: sp.Expr
    profile: sp.Expr


def separate(rate: sp.Expr, y: sp.Symbol, states: np.ndarray, n: int, end_time: float) -> list[Term]:
    """Terms whose sum is `rate` at each of `states`."""
    for form in (rate, sp.expand_mul(sp.expand_power_exp(rate))):
        rates: defaultdict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
        for term in sp.Add.make_args(form):
            factor, profile = term.as_independent(y, as_Add=False)
            rates[profile if term.has(y) else sp.S.One] += factor
        profiles: defaultdict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
        for profile, factor in rates.items():
            constant, schedule = factor.as_independent(t, as_Add=False) if len(rates) > 1 else (1, factor)
            profiles[schedule] += constant * profile
        if len(profiles) <= MAX_TERMS and not any(profile.has(t) for profile in profiles.values()):
            return [
                Term(schedule, profile) if profile.has(y) else Term(schedule * profile, sp.S.One)
                for schedule, profile in profiles.items()
                if schedule * profile != 0
            ]
    return _interpolate(rate, y, states, n, end_time)


def products(rate: sp.Expr, states: tuple[sp.Symbol, ...]) -> list[Term]:
    """Terms whose sum is `rate`, each a function of time times one of `states`. None are found if there are many."""
    try:
        terms = _products(rate, states)
    except NoMatch:
        return []
    by_schedule: defaultdict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    for schedule, profile in terms:
        constant, rest = sp.factor_terms(schedule).as_independent(t, as_Add=False)
        by_schedule[rest] += constant * profile
    by_profile: defaultdict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    for schedule, profile in by_schedule.items():
        constant, rest = sp.factor_terms(profile).as_independent(*states, as_Add=False)
        by_profile[rest] += constant * schedule
    found = [Term(schedule, profile) for profile, schedule in by_profile.items() if schedule * profile != 0]
    return found if len(found) <= MAX_TERMS else []


def _products(rate: sp.Expr, states: tuple[sp.Symbol, ...]) -> list[Term]:
    if not rate.has(t):
        return [Term(sp.S.One, rate)]
    if isinstance(rate, Schedule) or not rate.has(*states):
        return [Term(rate, sp.S.One)]
    if rate.is_Add:
        return [term for part in rate.args for term in _products(part, states)]
    if rate.is_Mul:
        terms = [Term(sp.S.One, sp.S.One)]
        for factor in rate.args:
            terms = [Term(a * f, b * g) for f, g in _products(factor, states) for a, b in terms]
            if len(terms) > MAX_TERMS**2:
                raise NoMatch("")
        return terms
    if isinstance(rate, sp.Piecewise):
        return _branches(rate, states)
    if isinstance(rate, sp.exp):
        fixed, moving = sp.expand_mul(rate.exp).as_independent(t, as_Add=True)
        if not moving.has(*states):
            return [Term(sp.exp(moving), sp.exp(fixed))]
    if rate.is_Pow and rate.exp.is_Integer and len(inner := _products(sp.factor_terms(rate.base), states)) == 1:
        return [Term(inner[0].rate ** rate.exp, inner[0].profile ** rate.exp)]
    raise NoMatch("")


def _branches(rate: sp.Piecewise, states: tuple[sp.Symbol, ...]) -> list[Term]:
    """Conditions on time alone switch the schedules, and those on states alone the profiles."""
    conditions = sp.Tuple(*(piece.cond for piece in rate.args))
    if conditions.has(t) and conditions.has(*states):
        raise NoMatch("")

    def only(value: sp.Expr, branch: int) -> sp.Expr:
        return sp.Piecewise(*((value if i == branch else 0, test) for i, test in enumerate(conditions)))

    return [
        Term(only(f, i), g) if conditions.has(t) else Term(f, only(g, i))
        for i, piece in enumerate(rate.args)
        for f, g in _products(piece.expr, states)
    ]


def _interpolate(rate: sp.Expr, y: sp.Symbol, states: np.ndarray, n: int, end_time: float) -> list[Term]:
    """Takes as f_k the rates of a few states, chosen greedily, that span the rates of all the others."""
    times = probe_times(end_time, int(np.clip(_MAX_SAMPLES // len(states), 2 * MAX_TERMS, 512)))
    samples = evaluate(with_stand_ins(rate), {t: times[:, None], y: states})
    samples = samples / np.maximum(samples.max(axis=1, keepdims=True), 1e-300)
    scales = np.maximum(np.linalg.norm(samples, axis=0), 1e-300)
    residual = samples / scales
    chosen: list[int] = []
    while (errors := np.linalg.norm(residual, axis=0)).max() > 1e-10:
        if len(chosen) == MAX_TERMS:
            raise NoMatch(f"the rate is not a sum of at most {MAX_TERMS} schedules, each with its own targets")
        chosen.append(int(errors.argmax()))
        direction = residual[:, chosen[-1]] / errors.max()
        residual -= np.outer(direction, direction @ residual)
    basis, triangle = np.linalg.qr(samples[:, chosen] / scales[chosen])
    shares = np.linalg.solve(triangle, basis.T @ (samples / scales))
    weights = np.zeros((len(chosen), n))
    weights[:, states] = np.where(np.abs(shares) > 1e-13, shares, 0) * scales / scales[chosen, None]
    return [
        Term(rate.subs(y, int(states[index])), Table(f"w_{k + 1}", weights[k])[y]) for k, index in enumerate(chosen)
    ]
