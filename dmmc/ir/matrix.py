"""Small matrices of nodes, unrolled. Entries known to be zero fold away, so a diagonal one costs its diagonal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dmmc.ir.functions import sqrt, total, where
from dmmc.ir.nodes import Node, Value, lift, named

Vector = tuple[Node, ...]


class Matrix:
    def __init__(self, size: int, entry: Callable[[int, int], Value]) -> None:
        self.size = size
        self.rows = [[lift(entry(i, j)) for j in range(size)] for i in range(size)]

    @staticmethod
    def diagonal(entries: Sequence[Value]) -> Matrix:
        return Matrix(len(entries), lambda i, j: entries[i] if i == j else 0.0)

    @staticmethod
    def identity(size: int) -> Matrix:
        return Matrix.diagonal([1.0] * size)

    def __getitem__(self, index: tuple[int, int]) -> Node:
        return self.rows[index[0]][index[1]]

    def __add__(self, other: Matrix) -> Matrix:
        return Matrix(self.size, lambda i, j: self[i, j] + other[i, j])

    def __sub__(self, other: Matrix) -> Matrix:
        return Matrix(self.size, lambda i, j: self[i, j] - other[i, j])

    def __neg__(self) -> Matrix:
        return self.map(lambda entry: -entry)

    def __matmul__(self, other: Matrix) -> Matrix:
        return Matrix(self.size, lambda i, j: total(self[i, k] * other[k, j] for k in range(self.size)))

    def __call__(self, vector: Vector) -> Vector:
        return tuple(total(a * x for a, x in zip(row, vector, strict=True)) for row in self.rows)

    @property
    def T(self) -> Matrix:
        return Matrix(self.size, lambda i, j: self[j, i])

    def map(self, function: Callable[[Node], Value]) -> Matrix:
        return Matrix(self.size, lambda i, j: function(self[i, j]))

    def named(self, name: str, comment: str = "") -> Matrix:
        return Matrix(self.size, lambda i, j: named(name, self[i, j], comment))

    def entries(self) -> Vector:
        return tuple(entry for row in self.rows for entry in row)

    def pivots(self) -> Vector:
        return tuple(self[i, i] for i in range(self.size))

    def is_diagonal(self) -> bool:
        return all(self[i, j].equals(0) for i in range(self.size) for j in range(self.size) if i != j)

    def cholesky(self) -> Matrix:
        """The lower factor of a semi-definite matrix. A direction with no variance gets a zero column."""
        factor = Matrix(self.size, lambda i, j: 0.0)
        for j in range(self.size):
            left = [self[i, j] - total(factor[i, k] * factor[j, k] for k in range(j)) for i in range(self.size)]
            # What is left of the variance below this share is rounding error.
            positive = left[j] > (0.0 if left[j] is self[j, j] else 1e-13 * abs(self[j, j]))
            factor.rows[j][j] = sqrt(where(positive, left[j], 0.0))
            for i in range(j + 1, self.size):
                factor.rows[i][j] = left[i] * where(positive, 1 / factor[j, j], 0.0)
        return factor

    def inverse(self) -> Matrix:
        """By elimination without pivoting: for triangular matrices, and those with M + Mᵀ positive definite."""
        rows = [row[:] for row in self.rows]
        for k in range(self.size):
            scale, rows[k][k] = 1 / rows[k][k], lift(1.0)
            rows[k] = [entry * scale for entry in rows[k]]
            for i in set(range(self.size)) - {k}:
                multiple, rows[i][k] = rows[i][k], lift(0.0)
                rows[i] = [entry - multiple * above for entry, above in zip(rows[i], rows[k], strict=True)]
        return Matrix(self.size, lambda i, j: rows[i][j])


def plus(*vectors: Iterable[Node]) -> Vector:
    return tuple(map(total, zip(*vectors, strict=True)))


def minus(first: Vector, second: Vector) -> Vector:
    return tuple(a - b for a, b in zip(first, second, strict=True))


def half_square(vector: Vector) -> Node:
    return 0.5 * total(entry * entry for entry in vector)
