"""The integrand of the path-space KL divergence, in three forms whose means differ by constants.

Below s = ∇log φ, e = s − ∇log p, ŝ = φ(y)/φ(x) and r = p(y)/p(x).
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.operators import Operators, Vector, dot
from dmmc.calculus.rewrites import log_derivative, where


def outgoing(operators: Operators, phi: sp.Expr, p: sp.Expr) -> sp.Expr:
    """η L(1/η) + L log η = ½ e·De + ∫ (r/ŝ − 1 − log(r/ŝ)) k(x→y) dy, with η = φ/p."""
    u = operators.ratio(p) / operators.ratio(phi)
    jumps = operators.kernel.integral(outgoing=u - 1 - _log(u))
    return _energy(operators, operators.score_error(phi, p)) + jumps


def incoming(operators: Operators, phi: sp.Expr, p: sp.Expr) -> sp.Expr:
    """½ e·De + ∫ (ŝ − r + r log(r/ŝ)) k(y→x) dy, which also holds where p has zeros."""
    model, true = operators.ratio(phi), operators.ratio(p)
    entropy = true * _log(true / model)
    if not isinstance(p, AppliedUndef):
        entropy = where(sp.Ne(operators.kernel.at_target(p), 0), entropy)  # 0 log 0 = 0
    jumps = operators.kernel.integral(incoming=model - true + entropy)
    return _energy(operators, operators.score_error(phi, p)) + jumps


def density_free(operators: Operators, phi: sp.Expr, p: sp.Expr) -> sp.Expr:
    """L*φ/φ + L log φ = ½ s·Ds + ∇·(Ds) + ∫ ((ŝ − 1) k(y→x) + log ŝ · k(x→y)) dy + L*1. It ignores p."""
    score, model = operators.score(phi), operators.ratio(phi)
    divergence = dot(operators.divergence, score) + operators.contract(functools.partial(log_derivative, phi))
    jumps = operators.jumps_and_gain(sp.S.One, outgoing=_log(model), incoming=model - 1)
    return _energy(operators, score) + divergence + jumps


FORMS: dict[str, Callable[[Operators, sp.Expr, sp.Expr], sp.Expr]] = {
    "outgoing": outgoing,
    "incoming": incoming,
    "density_free": density_free,
}


def _energy(operators: Operators, v: Vector) -> sp.Expr:
    """½ v·Dv."""
    along = dict(zip(operators.xs, v, strict=True))
    return operators.contract(lambda a, b: along[a] * along[b], sp.S.Half)


def _log(ratio: sp.Expr) -> sp.Expr:
    """The logarithm, with exponential factors brought down."""
    exponentials = [factor for factor in sp.Mul.make_args(ratio) if isinstance(factor, sp.exp)]
    return sp.Add(*(factor.exp for factor in exponentials)) + sp.log(ratio / sp.Mul(*exponentials))
