"""Small rewrites with a bounded cost, in place of `simplify`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.budget import within_budget
from dmmc.language.exact import rational

_TIDY_CALLS = 60_000


def replaced(expr: sp.Expr, values: Mapping[sp.Symbol, Any]) -> sp.Expr:
    """`expr.subs(values)`, by the far quicker `xreplace` where that means the same."""
    careful = expr.has(sp.Derivative, sp.Integral, sp.Sum, sp.Piecewise)
    return expr.subs(values) if careful else expr.xreplace(values)


def without_floats(expr: sp.Expr) -> sp.Expr:
    return expr.xreplace({number: rational(float(number)) for number in expr.atoms(sp.Float)})


def is_undefined(expr: sp.Expr) -> bool:
    """Whether a substitution has hit a singularity."""
    return bool(expr.has(sp.nan, sp.zoo)) or any(
        factor in (sp.oo, -sp.oo) for term in sp.Add.make_args(expr) for factor in sp.Mul.make_args(term)
    )


def where(condition: Any, value: sp.Expr) -> sp.Expr:
    """`value` or else 0. Unlike a product with an indicator, it is 0 where `value` is undefined."""
    return sp.Piecewise((value, condition), (0, True))


def tidy(expr: sp.Expr) -> sp.Expr:
    """`expr` with like terms cancelled and common factors taken out, if that makes it shorter.

    Only sums and products are rearranged: 1/(1 − t), schedules and integrals stay as they were written.
    """
    if not expr.has(sp.Add):
        return expr
    masks: dict[sp.Expr, sp.Dummy] = {}

    def masked(node: sp.Expr) -> sp.Expr:
        if node.is_Add or node.is_Mul:
            return node.func(*map(masked, node.args))
        if node.is_Rational:
            return node
        base, exponent = node.args if node.is_Pow and node.exp.is_Integer else (node, 1)
        return masks.setdefault(base, sp.Dummy()) ** exponent

    before = masked(expr)
    after = within_budget(lambda: sp.factor_terms(sp.expand_mul(before), fraction=False), _TIDY_CALLS)
    # Repeating a coefficient costs a reader little; repeating a sum or a function's value costs much.
    costs = {mask: 10 if node.has(AppliedUndef, sp.Sum) else 1 for node, mask in masks.items()}

    def length(form: sp.Expr) -> int:
        return sum(costs.get(node, 0) for node in sp.preorder_traversal(form))

    if after is None or length(after) >= length(before):
        return expr
    return after.xreplace({mask: node for node, mask in masks.items()})


def constant_and_rest(body: sp.Expr, *variables: sp.Symbol) -> tuple[sp.Expr, sp.Expr]:
    """What can stand before a sum over `variables`, and what stays under it. h(y)/h(x) stays whole."""
    terms = sp.Add.make_args(body)
    shared = set.intersection(*(set(sp.Mul.make_args(term)) for term in terms))
    ratios = {f for f in shared if f.is_Pow and isinstance(f.base, AppliedUndef) and body.has(*variables)}
    constants = {factor for factor in shared - ratios if not factor.has(*variables)}
    # Dividing would leave 2ᵃ⁻¹ · 2¹⁻ᵃ uncancelled.
    return sp.Mul(*constants), sp.Add(*(sp.Mul(*set(sp.Mul.make_args(term)) - constants) for term in terms))


def log_derivative(positive: sp.Expr, *coordinates: sp.Symbol) -> sp.Expr:
    """∂ log `positive`, factor by factor so that normalisers drop out. An unknown score stays ∂ log φ."""
    if not all(positive.has(x) for x in coordinates):
        return sp.S.Zero
    if isinstance(positive, AppliedUndef):
        return sp.Derivative(sp.log(positive), *coordinates)
    if positive.is_Mul:
        return sp.Add(*(log_derivative(factor, *coordinates) for factor in positive.args))
    if positive.is_Pow and not positive.exp.has(*coordinates):
        return positive.exp * log_derivative(positive.base, *coordinates)
    return sp.log(positive).diff(*coordinates)
