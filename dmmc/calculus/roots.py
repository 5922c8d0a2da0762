"""Where the argument of a δ vanishes."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy as sp

from dmmc.calculus.budget import within_budget


class Root(NamedTuple):
    value: sp.Expr
    exists: Any  # a condition on the other symbols


def roots(expr: sp.Expr, unknown: sp.Symbol) -> list[Root] | None:
    """Every real zero of `expr`, each once, or None if they have no closed form."""
    if not expr.has(unknown):
        return None
    for kink in sp.ordered(expr.atoms(sp.Abs)):
        if kink.has(unknown):
            return _on_both_sides(expr, kink, unknown)
    slope = expr.diff(unknown)
    if slope == 0:
        return None
    if not slope.has(unknown):
        linear = not any(piece.has(unknown) for piece in expr.atoms(sp.Piecewise))
        return [Root(sp.expand_mul(-expr.xreplace({unknown: 0}) / slope), sp.true)] if linear else None
    solutions = within_budget(lambda: sp.solveset(expr, unknown, sp.S.Reals))
    if isinstance(solutions, sp.Intersection) and len(solutions.args) == 2:
        solutions = next((part for part in solutions.args if part != sp.S.Reals), None)
    if not isinstance(solutions, sp.FiniteSet):
        return None
    return [Root(value, sp.Eq(sp.im(value), 0)) for value in solutions]


def _on_both_sides(expr: sp.Expr, kink: sp.Abs, unknown: sp.Symbol) -> list[Root] | None:
    inside = kink.args[0]
    found = []
    for branch, side in ((inside, inside >= 0), (-inside, inside < 0)):
        candidates = roots(expr.xreplace({kink: branch}), unknown)
        if candidates is None or any(root.exists != sp.true and not root.value.is_real for root in candidates):
            return None
        found += [Root(value, exists & side.subs(unknown, value)) for value, exists in candidates]
    return [root for root in found if root.exists != sp.false]
