"""Solves v′ = v Q(t) by Taylor series, on panels where Q is a polynomial in time.

The series is that of v exp(λt), with λ above every rate of leaving. Its leading terms are then all positive, so
small entries keep their digits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from dmmc.ir.rates import RATE_TERMS

_MOST_ORDERS = 400
_CHUNK_ENTRIES = 2**22
_MOST_STORED = 2**26


class VaryingChain:
    """`rates` maps times to [times, k], the factors of `matrices`, or without those to [times, n, n]."""

    def __init__(self, n: int, knots: Tensor, matrices: Tensor | None, rates: Callable[[Tensor], Tensor]) -> None:
        self.n, self._knots, self._rates = n, knots, rates
        self._generators = None if matrices is None else _with_diagonal(matrices)
        self._stored: Tensor | None = None
        orders = torch.arange(RATE_TERMS, dtype=torch.float64, device=knots.device)
        angles = math.pi * (orders + 0.5) / RATE_TERMS
        self._nodes = (1 - angles.cos()) / 2
        # By way of Chebyshev's polynomials in 1 − 2u, whose whole coefficients are exact: an inverse would not be.
        self._to_chebyshev = (orders[:, None] * angles).cos() * (2 - (orders == 0).double())[:, None] / RATE_TERMS
        powers = [(orders == 0).double(), (orders == 0).double() - 2 * (orders == 1).double()]
        while len(powers) < RATE_TERMS:
            powers.append(2 * powers[-1] - 4 * powers[-1].roll(1) - powers[-2])
        self._to_powers = torch.stack(powers, dim=1)

    def apply(self, v: Tensor, start: Tensor, stop: Tensor, transposed: bool) -> Tensor:
        """v P, or v Pᵀ, for v [batch, rows, n] and the law P from `start` to `stop`, per sample."""
        knots = self._knots
        start, stop = start.clamp(max=knots[-1]), stop.clamp(max=knots[-1])
        if not start.any() and (stored := self._from_zero(v.shape[0] * v.shape[1])) is not None:
            panels = torch.searchsorted(knots, stop, right=True) - 1
            if transposed:
                v = self._within(v, knots[panels], stop, True)
            for panel in panels.unique().tolist():
                (chosen,) = (panels == panel).nonzero(as_tuple=True)
                v = v.index_copy(0, chosen, v[chosen] @ (stored[panel].T if transposed else stored[panel]))
            return v if transposed else self._within(v, knots[panels], stop, False)
        first, last = (int(torch.searchsorted(knots, time, right=True)) for time in (start.min(), stop.max()))
        spans = list(itertools.pairwise(knots[first - 1 : last + 1]))
        for lower, upper in reversed(spans) if transposed else spans:
            v = self._within(v, start.clamp(lower, upper), stop.clamp(lower, upper), transposed)
        return v

    def _from_zero(self, rows: int) -> Tensor | None:
        """The law at each knot. It is worked out once a call has so many rows that this costs little more."""
        if self._stored is None and self.n <= max(64, 2 * rows) and len(self._knots) * self.n**2 <= _MOST_STORED:
            with torch.inference_mode(False):  # it outlives this call, and may later meet autograd
                laws = [torch.eye(self.n, dtype=torch.float64, device=self._knots.device)[None]]
                for lower, upper in itertools.pairwise(self._knots[:, None]):
                    laws.append(self._within(laws[-1], lower, upper, False))
                self._stored = torch.cat(laws)
        return self._stored

    def _within(self, v: Tensor, start: Tensor, stop: Tensor, transposed: bool) -> Tensor:
        size = RATE_TERMS * self.n * (v.shape[1] + self.n * (self._generators is None))
        (moving,) = (stop > start).nonzero(as_tuple=True)
        if not len(moving):
            return v
        parts = moving.split(max(1, _CHUNK_ENTRIES // size))
        return v.index_copy(0, moving, torch.cat([self._series(v[p], start[p], stop[p], transposed) for p in parts]))

    def _series(self, v: Tensor, start: Tensor, stop: Tensor, transposed: bool) -> Tensor:
        """In u from 0 to 1, which runs backward in time for Pᵀ."""
        width = (stop - start)[:, None]
        times = start[:, None] + width * (1 - self._nodes if transposed else self._nodes)
        values = width[..., None] * self._rates(times.flatten()).view(*times.shape, -1)
        shared = self._generators
        if shared is None:
            values = _with_diagonal(values.unflatten(-1, (self.n, self.n))).flatten(-2)
            exits = -values[..., :: self.n + 1]
        else:
            exits = -values @ shared.diagonal(dim1=1, dim2=2)
        shift = exits.amax((1, 2))[:, None, None]
        series = self._to_chebyshev @ values
        # What is left of a polynomial's higher orders is rounding error, which would only delay the end of the sum.
        series = series * (series.abs() > 4e-15 * values.abs().amax(1, keepdim=True))
        degree = max(1, int(series.any(2).any(0).cumsum(0).argmax()) + 1)
        powers = (self._to_powers @ series)[:, :degree]

        def product(recent: Tensor) -> Tensor:
            """Σ_j recent_j A_j, where A_j is Q's coefficient of uʲ."""
            if shared is None:
                matrices = powers[:, : recent.shape[1]].unflatten(-1, (self.n, self.n))
                return (recent @ (matrices.mT if transposed else matrices)).sum(1)
            mixed = (powers[:, : recent.shape[1]].mT @ recent.flatten(2)).unflatten(2, v.shape[1:])
            parts = [mixed[:, k] @ (matrix.T if transposed else matrix) for k, matrix in enumerate(shared)]
            return sum(parts[1:], parts[0])

        terms, total, quiet = [v], v, 0
        for order in range(1, _MOST_ORDERS + 2 * int(shift.max())):
            term = (product(torch.stack(terms, dim=1)) + shift * terms[0]) / order
            terms, total = [term, *terms[: degree - 1]], total + term
            quiet = 0 if (term.abs() > 1e-13 * total.abs() + 1e-290).any() else quiet + 1
            if quiet >= 3 and order >= degree:
                break
        return total * (-shift).exp()


def _with_diagonal(rates: Tensor) -> Tensor:
    return rates.diagonal_scatter(-rates.sum(-1), dim1=-2, dim2=-1)
