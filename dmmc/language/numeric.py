"""Evaluates declared expressions on NumPy arrays. Its table is also the list of accepted functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.symbols import Entry, Parameter, Schedule, Slot

_GAUSS = np.polynomial.legendre.leggauss(8)
_MOST_HALVINGS = 60


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


def _special(name: str) -> Callable[..., Any]:
    def call(value: Any) -> Any:
        import scipy.special  # slow to import, and seldom needed

        return getattr(scipy.special, name)(value)

    return call


FUNCTIONS: dict[type, Callable[..., Any]] = {
    sp.Add: _folded(np.add),
    sp.Mul: _folded(np.multiply),
    sp.Pow: np.power,
    sp.exp: np.exp,
    sp.log: np.log,
    sp.sin: np.sin,
    sp.cos: np.cos,
    sp.tan: np.tan,
    sp.cot: lambda value: 1 / np.tan(value),
    sp.sec: lambda value: 1 / np.cos(value),
    sp.csc: lambda value: 1 / np.sin(value),
    sp.asin: np.arcsin,
    sp.acos: np.arccos,
    sp.atan: np.arctan,
    sp.sinh: np.sinh,
    sp.cosh: np.cosh,
    sp.tanh: np.tanh,
    sp.coth: lambda value: 1 / np.tanh(value),
    sp.sech: lambda value: 1 / np.cosh(value),
    sp.asinh: np.arcsinh,
    sp.acosh: np.arccosh,
    sp.atanh: np.arctanh,
    sp.erf: _special("erf"),
    sp.erfc: _special("erfc"),
    sp.gamma: _special("gamma"),
    sp.loggamma: _special("gammaln"),
    sp.factorial: _special("factorial"),
    sp.Abs: np.abs,
    sp.sign: np.sign,
    sp.floor: np.floor,
    sp.ceiling: np.ceil,
    sp.Mod: np.mod,
    sp.Min: _folded(np.minimum),
    sp.Max: _folded(np.maximum),
    sp.Heaviside: np.heaviside,
    # The density of everything but the atom.
    sp.DiracDelta: lambda value: np.where(value == 0, np.inf, 0.0),
    sp.KroneckerDelta: lambda a, b: np.equal(a, b).astype(float),
    sp.Eq: np.equal,
    sp.Ne: np.not_equal,
    sp.Lt: np.less,
    sp.Le: np.less_equal,
    sp.Gt: np.greater,
    sp.Ge: np.greater_equal,
    sp.And: _folded(np.logical_and),
    sp.Or: _folded(np.logical_or),
    sp.Not: np.logical_not,
    sp.ITE: np.where,
}


def evaluate(expr: sp.Basic, values: Mapping[sp.Symbol, Any]) -> np.ndarray:
    """`expr` in float64, broadcast to the common shape of `values`. An undefined value is NaN."""

    @functools.cache
    def visit(node: sp.Basic) -> Any:
        if node in values:
            return np.asarray(values[node], dtype=float)
        if isinstance(node, Parameter):
            return visit(node.value)
        if isinstance(node, Schedule):
            return visit(node.written_out())
        if node.is_Number or node.is_NumberSymbol:
            return np.float64(node)
        if node in (sp.true, sp.false):
            return np.bool_(bool(node))
        if isinstance(node, Entry):
            return _look_up(node, [visit(index) for index in node.indices])
        if isinstance(node, Slot):
            return np.maximum(np.searchsorted(node.args[0].array, visit(node.args[1]), side="right") - 1.0, 0)
        if isinstance(node, sp.Integral):
            (variable, *ends), *outer = node.limits
            if outer or len(ends) != 2 or (node.function.free_symbols - {variable}) & values.keys():
                raise Error(
                    f"{node} cannot be compiled. Write sympy.Integral(f, (s, 0, dmmc.t)), with f a function of s alone."
                )
            return _integral(lambda at: evaluate(node.function, {variable: at}), *map(visit, ends))
        if isinstance(node, sp.Piecewise):
            conditions = [np.asarray(visit(piece.cond), dtype=bool) for piece in node.args]
            return np.select(conditions, [visit(piece.expr) for piece in node.args], np.nan)
        if type(node) not in FUNCTIONS:
            names = sorted(f.__name__ for f in FUNCTIONS if issubclass(f, sp.core.function.Application))
            raise Error(
                f"{node} cannot be compiled: {type(node).__name__} is not an accepted function. Use "
                f"arithmetic, Piecewise, a dmmc.Table, or {', '.join(names)}."
            )
        return FUNCTIONS[type(node)](*map(visit, node.args))

    with np.errstate(all="ignore"):
        return np.broadcast_to(visit(expr), np.broadcast_shapes(*map(np.shape, values.values())))


def evaluate_matrix(matrix: sp.MatrixBase, values: Mapping[sp.Symbol, Any]) -> np.ndarray:
    """As `evaluate`, with the matrix's two axes last."""
    entries = np.stack([evaluate(entry, values) for entry in matrix], axis=-1)
    return entries.reshape(*entries.shape[:-1], *matrix.shape)


def _integral(function: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Adaptive quadrature between neighbouring limits. Sums run outward from `low`, so short integrals keep their digits."""
    ends, places = np.unique(np.stack(np.broadcast_arrays(low, high)), return_inverse=True)

    def rule(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        half = (stops - starts) / 2
        return function(starts[:, None] + half[:, None] * (1 + _GAUSS[0])) @ _GAUSS[1] * half  # type: ignore[no-any-return]

    starts, stops, owners, parts = ends[:-1], ends[1:], np.arange(len(ends) - 1), np.zeros(len(ends) - 1)
    for depth in range(_MOST_HALVINGS + 1):
        # A cut off the middle sees a step that two symmetric rules would both misplace.
        cuts = starts + 0.47 * (stops - starts)
        finer = rule(starts, cuts) + rule(cuts, stops)
        rough = np.abs(finer - rule(starts, stops)) > 1e-14 * (np.abs(finer) + np.abs(parts[owners]))
        rough &= depth < _MOST_HALVINGS and len(owners) < 4 * len(ends) + 4096
        np.add.at(parts, owners[~rough], finer[~rough])
        if not rough.any():
            break
        starts, stops = np.append(starts[rough], cuts[rough]), np.append(cuts[rough], stops[rough])
        owners = np.tile(owners[rough], 2)
    first, last = places.reshape(2, *np.broadcast_shapes(np.shape(low), np.shape(high)))
    base = int(first.min())
    running = np.concatenate([-np.cumsum(parts[:base][::-1])[::-1], [0], np.cumsum(parts[base:])])
    return running[last] - running[first]  # type: ignore[no-any-return]


def _look_up(entry: Entry, indices: list[np.ndarray]) -> np.ndarray:
    array = entry.table.array
    valid = np.True_
    for index, size in zip(indices, array.shape, strict=True):
        valid = valid & (index >= 0) & (index < size) & (index == np.floor(index))
    return np.where(valid, array[tuple(np.where(valid, index, 0).astype(int) for index in indices)], np.nan)
