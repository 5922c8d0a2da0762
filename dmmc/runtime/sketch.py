"""Summaries of the data from which the reference law starts: q₀ is a sketch, noised to the horizon.

A sketch covers a unit of `positions` sites: a whole sample where samples are small, and else one site.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MOST_VALUES = 1024
_MOST_CELLS = 32
# No cell stands for fewer points than this, so that a checkpoint holds no single record.
_LEAST_PER_CELL = 16
# A known value is trusted up to this share of the data's variance, since a cell may be flat in its direction.
_BLUR = 0.01


@dataclass
class Mixture:
    """Gaussian cells in the natural coordinate: `weights` [cells], `means` [cells, size], `covariances`."""

    positions: int
    weights: Tensor
    means: Tensor
    covariances: Tensor

    @staticmethod
    def fit(units: Tensor) -> Mixture:
        """From [count, positions, d], by halving the most scattered cell across its principal axis."""
        points = units.flatten(1)
        whole: list[Tensor] = []
        cells = [points]
        while cells and len(cells) + len(whole) < min(_MOST_CELLS, 512 // points.shape[1]):
            cells.sort(key=lambda cell: float(cell.var(0, correction=0).sum()) * len(cell))
            cell = cells.pop()
            side = (cell - cell.mean(0)) @ torch.linalg.eigh(_covariance(cell))[1][:, -1] > 0
            if _LEAST_PER_CELL <= int(side.sum()) <= len(cell) - _LEAST_PER_CELL:
                cells += [cell[side], cell[~side]]
            else:
                whole.append(cell)
        cells += whole
        return Mixture(
            units.shape[1],
            points.new_tensor([len(cell) / len(points) for cell in cells]),
            torch.stack([cell.mean(0) for cell in cells]),
            torch.stack([_covariance(cell) for cell in cells]),
        )

    @staticmethod
    def from_numbers(positions: int, d: int, numbers: Tensor) -> Mixture:
        size = positions * d
        weights, means, covariances = numbers.view(-1, 1 + size + size**2).split([1, size, size**2], dim=1)
        return Mixture(positions, weights[:, 0], means, covariances.unflatten(1, (size, size)))

    def numbers(self) -> Tensor:
        return torch.cat([self.weights[:, None], self.means, self.covariances.flatten(1)], dim=1).flatten()

    def variances(self) -> Tensor:
        """Of each coordinate."""
        gaps = self.means - self.weights @ self.means
        return self.weights @ (self.covariances.diagonal(dim1=1, dim2=2) + gaps**2)

    def deviation(self) -> float:
        return float(self.variances().max().sqrt())

    def pooled(self) -> Mixture:
        """The law of a site at a random position."""
        count, d = self.positions, self.means.shape[1] // self.positions
        blocks = torch.einsum("kpipj->kpij", self.covariances.reshape(-1, count, d, count, d))
        return Mixture(
            1, self.weights.repeat_interleave(count) / count, self.means.reshape(-1, d), blocks.flatten(0, 1)
        )

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self._draw_within(_categorical(self.weights[None], count, generator)[0], generator)

    def draw_given(self, known: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        """A draw for each row of `known` [count, size], given its values where `mask` [count, positions] is false."""
        blurred = self.covariances + torch.diag(_BLUR * self.variances() + 1e-30)
        draws = torch.empty_like(known)
        patterns, groups = (
            (~mask).repeat_interleave(known.shape[1] // self.positions, 1).unique(dim=0, return_inverse=True)
        )
        for group, seen in enumerate(patterns):
            rows = groups == group
            values, covariances = known[rows][:, seen], blurred[:, seen][:, :, seen]
            precisions, gaps = covariances.inverse(), values - self.means[:, None, seen]
            fit = ((gaps @ precisions) * gaps).sum(-1).T + covariances.logdet()
            cell = _categorical((self.weights.log() - fit / 2).softmax(1), 1, generator)[:, 0]
            free = self._draw_within(cell, generator)
            # Regressing away a free draw's misfit at the known places leaves a conditional draw.
            moves = (values - free[:, seen]) @ precisions @ self.covariances[:, seen]
            draws[rows] = free + moves[cell, torch.arange(len(cell), device=cell.device)]
        return draws

    def _draw_within(self, cell: Tensor, generator: torch.Generator) -> Tensor:
        values, axes = torch.linalg.eigh(self.covariances)
        roots = axes * values.clamp(min=0).sqrt()[:, None]
        noise = torch.randn(len(cell), self.means.shape[1], generator=generator, device=self.means.device)
        draws = self.means[cell]
        for axis in range(noise.shape[1]):
            draws.addcmul_(roots[:, :, axis][cell], noise[:, axis, None])
        return draws


@dataclass
class Histogram:
    """The frequency of each state at each position: [positions, states]. On Counts, `values` says which those are."""

    positions: int
    frequencies: Tensor
    values: Tensor | None = None

    @staticmethod
    def fit_counts(units: Tensor) -> Histogram:
        """Too many distinct counts are each moved to the middle one of their run, among runs of equal length."""
        values, ranks = units.unique(return_inverse=True)
        run = -(-len(values) // MOST_VALUES)
        middles = values[
            (torch.arange(0, len(values), run, device=values.device) + run // 2).clamp(max=len(values) - 1)
        ]
        return Histogram(units.shape[1], Histogram.fit(ranks // run, len(middles)).frequencies, middles)

    @staticmethod
    def from_numbers(positions: int, numbers: Tensor, of_counts: bool) -> Histogram:
        rows = numbers.view(positions + of_counts, -1)
        return Histogram(positions, rows[:positions], rows[-1].long() if of_counts else None)

    @staticmethod
    def fit(units: Tensor, states: int) -> Histogram:
        counts = torch.stack([torch.bincount(column, minlength=states) for column in units[..., 0].T])
        return Histogram(units.shape[1], counts.double() / len(units))

    def numbers(self) -> Tensor:
        return torch.cat([self.frequencies.flatten(), *([] if self.values is None else [self.values.double()])])

    def pooled(self) -> Histogram:
        return Histogram(1, self.frequencies.mean(0, keepdim=True), self.values)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        drawn = _categorical(self.frequencies, count, generator).T
        return drawn if self.values is None else self.values[drawn]


def _covariance(points: Tensor) -> Tensor:
    centred = points - points.mean(0)
    return centred.T @ centred / len(points)


def _categorical(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` draws from each row. A state of zero weight is never drawn."""
    running = weights.cumsum(1)
    fractions = torch.rand(len(weights), count, generator=generator, dtype=torch.float64, device=weights.device)
    return torch.searchsorted(running, fractions * running[:, -1:], right=True)
