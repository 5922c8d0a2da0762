"""Matrices that differ by sample, in float64, and act on the sites of each. One may also serve a whole batch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Diagonal:
    """`entries` broadcast against rows of shape [batch, sites, d]."""

    entries: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return rows * self.entries.to(rows.dtype)

    def __matmul__(self, other: Diagonal) -> Diagonal:
        return Diagonal(self.entries * other.entries)

    def __add__(self, other: Diagonal) -> Diagonal:
        return Diagonal(self.entries + other.entries)

    def __mul__(self, factor: Tensor | float) -> Diagonal:
        return Diagonal(self.entries * factor)

    @property
    def T(self) -> Diagonal:
        return self

    def plus_identity(self) -> Diagonal:
        return Diagonal(1 + self.entries)

    def pivots(self) -> Tensor:
        return self.entries

    def cholesky(self) -> Diagonal:
        return Diagonal(self.entries.clamp(min=0).sqrt())

    root = cholesky

    def inverse(self, lower: bool = False) -> Diagonal:
        return Diagonal(1 / self.entries)

    def lower_half(self) -> Diagonal:
        return self * 0.5


@dataclass(frozen=True)
class Dense:
    """`entries` has shape [batch or 1, d, d]."""

    entries: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return rows @ (self.entries[0].T if len(self.entries) == 1 else self.entries.mT).to(rows.dtype)

    def __matmul__(self, other: Dense) -> Dense:
        return Dense(self.entries @ other.entries)

    def __add__(self, other: Dense) -> Dense:
        return Dense(self.entries + other.entries)

    def __mul__(self, factor: Tensor | float) -> Dense:
        return Dense(self.entries * factor)

    @property
    def T(self) -> Dense:
        return Dense(self.entries.mT)

    def plus_identity(self) -> Dense:
        return Dense(self.entries + self._identity())

    def pivots(self) -> Tensor:
        return self.entries.diagonal(dim1=1, dim2=2)[:, None]

    def cholesky(self) -> Dense:
        """The lower factor, or zero for a matrix that is not positive definite."""
        factor, failed = torch.linalg.cholesky_ex(self.entries)
        return Dense(factor.masked_fill(failed[:, None, None] != 0, 0) if failed.any() else factor)

    def root(self) -> Dense:
        """Some R with RRᵀ equal to a semi-definite matrix."""
        factor, failed = torch.linalg.cholesky_ex(self.entries)
        if failed.any():
            values, axes = torch.linalg.eigh(self.entries[failed != 0])
            factor = factor.index_put((failed != 0,), axes * values.clamp(min=0).sqrt()[:, None])
        return Dense(factor)

    def inverse(self, lower: bool = False) -> Dense:
        if lower:
            return Dense(torch.linalg.solve_triangular(self.entries, self._identity(), upper=False))
        return Dense(torch.linalg.inv_ex(self.entries)[0])

    def lower_half(self) -> Dense:
        """The lower triangular M with M + Mᵀ equal to a symmetric matrix."""
        return Dense(self.entries.tril() - 0.5 * self.entries * self._identity())

    def _identity(self) -> Tensor:
        return torch.eye(self.entries.shape[-1], dtype=self.entries.dtype, device=self.entries.device)
