"""Turns what users write (floats, lists, arrays, sympy objects) into exact sympy expressions."""

from __future__ import annotations

import math
import numbers
from fractions import Fraction
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error

MAX_NODES = 5000
# Past this many coordinates, a site's matrices stay arrays of numbers.
MAX_WRITTEN_OUT = 16
_BOUND = sp.Dummy("r", positive=True)


def rational(value: float) -> sp.Rational:
    """The simplest fraction that a float stands for: 0.1 is 1/10, and `1 / 3` is 1/3."""
    if not math.isfinite(value):
        raise Error(f"{value} is not finite; write a finite number.")
    for largest_denominator in (1000, 100_000):
        simple = Fraction(value).limit_denominator(largest_denominator)
        if abs(simple - value) <= 4 * math.ulp(value) and (simple or not value):
            return sp.Rational(simple.numerator, simple.denominator)
    # Arithmetic on decimals leaves noise in the last digits, which would hide cancellations.
    short = f"{value:.12g}"
    return sp.Rational(short if abs(float(short) - value) <= 4 * math.ulp(value) else repr(value))


def expression(value: Any, name: str) -> sp.Expr:
    """A scalar expression with its floats made exact. `name` is the argument, for messages."""
    if isinstance(value, np.ndarray | np.generic) or str(type(value).__module__).startswith("torch"):
        value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real) and not isinstance(value, sp.Basic):
        value = sp.sympify(int(value) if isinstance(value, bool) else value, strict=True)
    if isinstance(value, str):
        raise Error(f"{name} is the string {value!r}; strings are never evaluated. Write a sympy expression.")
    if callable(value) and not isinstance(value, sp.Expr):
        raise Error(
            f"{name} is a function; it must be a sympy expression. Write it with E.x, dmmc.t and "
            "sympy's functions (sympy.exp, not numpy.exp or torch.exp)."
        )
    if not isinstance(value, sp.Expr) or value.is_Matrix:
        raise Error(f"{name} must be a number or a scalar sympy expression, not {type(value).__name__}.")
    for count, _ in enumerate(sp.preorder_traversal(value)):
        if count >= MAX_NODES:
            raise Error(f"{name} is past the size limit of {MAX_NODES} nodes; put numbers in a dmmc.Table.")
    if value.has(sp.nan, sp.zoo, sp.I) or (value.has(sp.oo, -sp.oo) and not value.has(sp.Integral)):
        raise Error(f"{name} = {value} is not real and finite.")
    value = value.xreplace({number: rational(float(number)) for number in value.atoms(sp.Float)})
    return value.replace(sp.Integral, _with_own_variable) if value.has(sp.Integral) else value


def _with_own_variable(integrand: sp.Expr, *limits: sp.Tuple) -> sp.Expr:
    """In ∫₀ᵗ β(t) dt, a value put for t must reach the limit alone."""
    if len(limits) == 1 and len(limits[0]) == 3 and not integrand.has(_BOUND):
        variable, low, high = limits[0]
        if variable in low.free_symbols | high.free_symbols:
            return sp.Integral(integrand.xreplace({variable: _BOUND}), (_BOUND, low, high))
    return sp.Integral(integrand, *limits)


def expressions(value: Any, name: str) -> sp.Expr | sp.ImmutableMatrix:
    """As `expression`, but a matrix, list or array becomes a matrix. A flat list is a column."""
    if hasattr(value, "scaled"):
        value = value.scaled().as_explicit()
    if isinstance(value, sp.MatrixExpr):
        value = value.as_explicit()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return expression(value, name)
    rows = [row if isinstance(row, list | tuple) else [row] for row in value]
    if len({len(row) for row in rows}) != 1:
        raise Error(f"{name} must be a vector or a matrix, but its rows are missing or of unequal length.")
    return sp.ImmutableMatrix([[expression(entry, name) for entry in row] for row in rows])
