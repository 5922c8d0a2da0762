"""Checks the functions that a user applies an operator to."""

from __future__ import annotations

from typing import Any

import sympy as sp

from dmmc.calculus.rewrites import without_floats
from dmmc.errors import Error
from dmmc.language.exact import expression
from dmmc.language.spaces import Space
from dmmc.language.symbols import Coordinate, Parameter, t


def function(value: Any, name: str, space: Space) -> sp.Expr:
    """`value` as an exact expression; if it is None, the undefined function `name` of the state."""
    if value is None:
        return sp.Function(name)(*space.free_xs)
    if isinstance(value, sp.MatrixBase) and value.shape == (1, 1):
        value = value[0]
    # An operator's result may pass the size limit of a declaration, and must still be an argument.
    well_formed = isinstance(value, sp.Expr) and not value.is_Matrix and not value.has(sp.nan, sp.zoo)
    expr = without_floats(value) if well_formed else expression(value, name)
    own = {t, *space.xs, *space.ys, *space.x0s}
    state_names = {"x", *(x.name for x in space.xs)}
    for symbol in sorted(expr.free_symbols - own, key=str):
        if isinstance(symbol, Coordinate):
            raise Error(f"{name} holds {symbol} of another space. Use E.x, where E is this {space}.")
        if not isinstance(symbol, Parameter) and str(symbol) in ("t", *state_names):
            fix = "dmmc.t for time" if str(symbol) == "t" else f"E.x for the state, where E is this {space}"
            raise Error(f"{name} holds your own Symbol({symbol.name!r}), which would be a constant. Use {fix}.")
    return space.in_free_coordinates(expr)


def density(value: Any, name: str, space: Space) -> sp.Expr:
    """As `function`, for one that is divided by. Left out, it depends on time too."""
    if value is None:
        return sp.Function(name)(*space.free_xs, t)
    expr = function(value, name, space)
    if expr.is_nonpositive:
        raise Error(f"{name} = {expr} is nowhere positive. It is a density, though it need not be normalised.")
    return expr
