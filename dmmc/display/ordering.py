"""The order in which a person writes terms and factors."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.display import spelling
from dmmc.display.notation import Indicator, Over
from dmmc.language.symbols import Coordinate, t

_WEIGHTS = (Indicator, sp.KroneckerDelta, sp.DiracDelta, sp.exp)


class Factors(NamedTuple):
    """A product, from left to right."""

    coefficient: sp.Expr
    weights: list[sp.Expr]  # indicators and exponentials, which stay out of the coefficient's fraction
    ratio: sp.Expr  # values of unknown functions, such as φ(y)/φ(x)
    operands: list[sp.Expr]  # brackets, logarithms, derivatives and integrals of unknown functions


def is_negative(expr: sp.Expr) -> bool:
    return bool(expr.as_coeff_Mul()[0].is_negative)


def is_unknown(node: sp.Basic) -> bool:
    """Whether `node` holds a function that an operator is applied to, as opposed to a schedule."""
    return any(function.args != (t,) for function in node.atoms(AppliedUndef))


def terms(total: sp.Expr) -> list[sp.Expr]:
    """Derivatives by order, values, and then integrals. Where it can, a sum opens without a minus sign."""
    ordered = sorted(total.as_ordered_terms(), key=_term_rank)
    if not is_negative(ordered[0]):
        return ordered
    # Moved to the front, Σ g(y) would seem to reach over the terms after it.
    in_any_order = not total.has(sp.Derivative, Over) or not is_unknown(total)
    peers = [term for term in ordered if in_any_order or _term_rank(term) == _term_rank(ordered[0])]
    leaders = [term for term in peers if not is_negative(term)]
    return leaders[:1] + [term for term in ordered if term not in leaders[:1]]


def factors(product: sp.Expr) -> Factors:
    coefficient, weights, ratio, operands = [], [], [], []
    for factor in sorted(sp.Mul.make_args(product), key=_operand_rank):
        if isinstance(factor, _WEIGHTS):
            weights.append(factor)
        elif is_unknown(factor) and isinstance(factor.as_base_exp()[0], AppliedUndef):
            ratio.append(factor)
        elif is_unknown(factor) or factor.has(Over):
            operands.append(factor)
        else:
            coefficient.append(factor)
    return Factors(sp.Mul(*coefficient, evaluate=False), weights, sp.Mul(*ratio), operands)


def above_and_below(product: sp.Expr) -> tuple[list[sp.Expr], list[sp.Expr]]:
    """The factors of the numerator and of the denominator."""
    above, below = [], []
    parts = list(sp.Mul.make_args(product))
    if sp.sqrt(2) in parts and 1 / sp.sqrt(sp.pi) in parts:  # sympy writes 1/√(2π) as √2/(2√π)
        parts = list(sp.Mul.make_args(sp.Mul(*parts) * sp.sqrt(2 * sp.pi)))
        below.append(sp.Pow(2 * sp.pi, sp.S.Half, evaluate=False))
    for factor in parts:
        if factor.is_Rational and spelling.decimal(factor) is None:
            above += [sp.Integer(factor.p)] * (factor.p != 1)
            below += [sp.Integer(factor.q)] * (factor.q != 1)
        elif factor.is_Pow and factor.exp.is_Rational and factor.exp < 0:
            below.append(sp.Pow(factor.base, -factor.exp))
        else:
            above.append(factor)
    return sorted(above, key=_coefficient_rank), sorted(below, key=_coefficient_rank)


def _term_rank(term: sp.Expr) -> tuple[Any, ...]:
    orders = [sum(count for _, count in part.variable_count) for part in term.atoms(sp.Derivative)]
    order = max(orders, default=3 if is_unknown(term) else 0)
    compensates = bool(orders) and term.has(Indicator)
    return term.is_Number, term.has(Over), compensates, order, term.has(sp.log)


def _operand_rank(factor: sp.Expr) -> tuple[Any, ...]:
    late = (isinstance(factor, kind) for kind in (Over, sp.Derivative, sp.log))
    return *late, sp.default_sort_key(factor)


def _coefficient_rank(factor: sp.Expr) -> tuple[Any, ...]:
    """Numbers, parameters, functions of time, and then functions of the state."""
    moving = {symbol for symbol in factor.free_symbols if isinstance(symbol, Coordinate | sp.Dummy)}
    stage = bool(factor.free_symbols) + bool(moving) + bool(moving - {t})
    return not factor.is_Number, stage, factor.is_Add, sp.default_sort_key(factor)
