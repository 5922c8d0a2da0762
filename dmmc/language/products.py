"""Products with a matrix of numbers, kept whole: sympy would spend a minute on the entries of a large one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import MAX_WRITTEN_OUT, expression


class Dot(sp.Expr):
    """`Dot(table, i, column)` is entry i of the table's product with the column."""

    is_commutative = True
    is_real = True

    def doit(self, **hints: Any) -> sp.Expr:
        table, row, column = self.args
        return sp.Add(*(table[row, j] * entry for j, entry in enumerate(column))).doit(**hints)

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        table, row, column = self.args
        return sp.Add(*(table[row, j] * entry.diff(symbol) for j, entry in enumerate(column) if entry.has(symbol)))

    def _sympystr(self, printer: Any) -> str:
        return f"({self.args[0].name} x)[{self.args[1]}]"


class Multiplies:
    """Matrix products for a table, and for a table between diagonal matrices."""

    __slots__ = ()
    _op_priority = 20.0
    __array_ufunc__ = None

    def scaled(self) -> Scaled:
        raise NotImplementedError

    def __rmul__(self, other: Any) -> Scaled:
        own = self.scaled()
        return replace(own, left=_times_diagonal(own.left, other))

    def __mul__(self, other: Any) -> Any:
        own = self.scaled()
        if not (isinstance(other, sp.MatrixBase) and other.shape == (len(own.right), 1)):
            return replace(own, right=_times_diagonal(own.right, other))
        if len(own.right) <= MAX_WRITTEN_OUT:
            return own.as_explicit() * other
        column = sp.Tuple(*(a * b for a, b in zip(own.right, other.flat(), strict=True)))
        return other._new([factor * Dot(own.table, i, column) for i, factor in enumerate(own.left)])

    def __neg__(self) -> Scaled:
        return -1 * self

    def __truediv__(self, other: Any) -> Scaled:
        return 1 / expression(other, "The divisor of a Table") * self  # type: ignore[no-any-return]

    __matmul__, __rmatmul__ = __mul__, __rmul__


@dataclass(frozen=True)
class Scaled(Multiplies):
    """diag(`left`) · `table` · diag(`right`)."""

    left: tuple[sp.Expr, ...]
    table: Any
    right: tuple[sp.Expr, ...]

    def scaled(self) -> Scaled:
        return self

    def as_explicit(self) -> sp.ImmutableMatrix:
        shape = len(self.left), len(self.right)
        return sp.ImmutableMatrix(*shape, lambda i, j: self.left[i] * self.table[i, j] * self.right[j])


def _times_diagonal(factors: tuple[sp.Expr, ...], other: Any) -> tuple[sp.Expr, ...]:
    if not isinstance(other, sp.MatrixBase):
        scalar = expression(other, "A factor of a Table")
        return tuple(scalar * factor for factor in factors)
    entries = other.todok()
    if other.shape != (len(factors),) * 2 or any(i != j for i, j in entries):
        raise Error(
            f"A Table multiplies a scalar, a diagonal matrix or a column of {len(factors)} entries, not this matrix "
            f"of shape {other.shape}. Multiply arrays of numbers in NumPy first."
        )
    return tuple(entries.get((i, i), 0) * factor for i, factor in enumerate(factors))
