"""The state of a vector site, as a column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import MAX_WRITTEN_OUT, expressions
from dmmc.language.symbols import Table


class State(sp.ImmutableDenseMatrix):
    """The column `E.x` of a wide site. A matrix of numbers multiplies it as a `Table` would."""

    _op_priority, _class_priority = 10.5, 9

    def __rmul__(self, other: Any) -> Any:
        if getattr(other, "shape", None) == (self.rows, self.rows) and self.cols == 1:
            numbers = numbers_of(other)
            if numbers is not None:
                return Table("A", numbers) * self
        return super().__rmul__(other)

    __rmatmul__ = __rmul__


class _Diagonal(sp.ImmutableSparseMatrix):
    def __mul__(self, other: Any) -> Any:
        numbers = numbers_of(other) if self.rows > MAX_WRITTEN_OUT and getattr(other, "shape", (1,))[-1] > 1 else None
        return super().__mul__(other if numbers is None else Table("S", numbers))

    __matmul__ = __mul__


def diag(entries: Any) -> sp.ImmutableSparseMatrix:
    """The diagonal matrix of a column, as in `dmmc.diag(E.x) * sigma`. At d = 1,024 `sympy.diag` takes seconds."""
    column = entries if isinstance(entries, sp.MatrixBase) else expressions(entries, "The argument of diag")
    if not column.is_Matrix or 1 not in column.shape:
        raise Error("diag takes a column, such as E.x on a vector space.")
    return _Diagonal(len(column), len(column), {(i, i): entry for i, entry in enumerate(column.flat())})


def column(symbols: Sequence[sp.Symbol]) -> sp.ImmutableMatrix:
    return (State if len(symbols) > MAX_WRITTEN_OUT else sp.ImmutableMatrix)(symbols)


def numbers_of(value: Any) -> np.ndarray | None:
    """A matrix as an array, if it holds nothing but numbers."""
    if isinstance(value, sp.MatrixBase):
        entries = value.todok()
        if not all(entry.is_Number for entry in entries.values()):
            return None
        array = np.zeros(value.shape)
        for place, entry in entries.items():
            array[place] = float(entry)
        return array
    try:
        array = np.asarray(value.tolist() if hasattr(value, "detach") else value)
    except ValueError:
        return None
    return array.astype(float) if array.dtype.kind in "biuf" and array.ndim == 2 else None
