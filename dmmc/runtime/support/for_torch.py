"""What generated PyTorch code calls."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dmmc.runtime.support import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_WORD = 0xFFFFFFFF
_CHUNK_ENTRIES = 2**18


@dataclass(frozen=True)
class Grid:
    """The rows of one launch, as [batch, sites]. A `chunk` is a pair of index vectors into those."""

    batch: int
    sites: int
    device: torch.device

    def constant(self, number: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), number, dtype=dtype, device=self.device)

    def row(self) -> Tensor:
        return torch.arange(self.batch * self.sites, device=self.device).view(self.batch, self.sites, 1)

    def column(self, columns: int) -> Tensor:
        return torch.arange(columns, dtype=torch.int32, device=self.device)

    def spread(self, value: Tensor) -> Tensor:
        return value.expand(self.batch, self.sites, value.shape[-1] if value.ndim else 1)

    def gather(self, source: Tensor, index: Tensor) -> Tensor:
        return source.gather(-1, self.spread(index))

    def result(self, entries: list[Tensor], width: int, dtype: torch.dtype) -> Tensor:
        joined = torch.cat([self.spread(entry.to(dtype)) for entry in entries], dim=-1)
        return joined.expand(self.batch, self.sites, width).contiguous()

    def chunks(self, active: Tensor, columns: int) -> list[tuple[Tensor, ...]]:
        rows = self.spread(active)[..., 0].nonzero()
        # Each chunk's backward pass fills a whole gradient, so a differentiable run takes one chunk.
        size = len(rows) if torch.is_grad_enabled() else _CHUNK_ENTRIES // columns
        return [part.unbind(1) for part in rows.split(max(1, size)) if len(part)]

    def select(self, value: Tensor, chunk: tuple[Tensor, ...]) -> Tensor:
        return self.spread(value)[chunk]

    def put(self, target: Tensor, chunk: tuple[Tensor, ...], value: Tensor) -> None:
        target[chunk] = value.to(target.dtype)


def expm1mx(x: Tensor) -> Tensor:
    """eˣ − 1 − x."""
    near_zero = x.abs() < (0.01 if x.dtype == torch.float64 else 0.25)
    small = torch.where(near_zero, x, 0)
    series = torch.zeros_like(x)
    for order in range(7, 1, -1):
        series = series * small + 1 / math.factorial(order)
    return torch.where(near_zero, series * small * small, torch.expm1(x) - x)


def sinpi(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x)


def polynomial(coefficients: Tensor, start: Tensor, x: Tensor, terms: int) -> Tensor:
    order = torch.arange(terms, device=x.device)
    return (coefficients[start[..., None] + order] * x[..., None] ** order.flip(0)).sum(-1)


def row_sum(terms: Tensor, dtype: torch.dtype) -> Tensor:
    return terms.sum(-1, keepdim=True).to(dtype)


def row_peak(terms: Tensor, dtype: torch.dtype) -> Tensor:
    return terms.detach().amax(-1, keepdim=True).to(dtype)


def pick(weights: Tensor, fraction: Tensor) -> Tensor:
    running = weights.cumsum(-1, dtype=torch.float64)
    total = running[..., -1:]
    passed = (running > fraction * total) & (weights > 0)
    found = passed.to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where((total > 0) & total.isfinite(), found, -1)


def philox(seed: Tensor, stream: int, index: Tensor) -> list[Tensor]:
    """Four 32-bit words per index, held in int64, whose products wrap as unsigned ones would."""
    words = [index & _WORD, index >> 32, torch.full_like(index, stream), torch.zeros_like(index)]
    keys = [seed & _WORD, (seed >> 32) & _WORD]
    for _ in range(PHILOX_ROUNDS):
        first, second = words[0] * PHILOX_MULTIPLIERS[0], words[2] * PHILOX_MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first]
        words = [word & _WORD for word in words]
        keys = [key + step for key, step in zip(keys, PHILOX_KEY_STEPS, strict=True)]
    return words


def _word_pairs(seed: Tensor, stream: int, grid: Grid, rows_per_counter: int) -> tuple[Tensor, Tensor]:
    counters = torch.arange(-(-grid.batch * grid.sites // rows_per_counter), device=grid.device)
    first, second = torch.stack(philox(seed, stream, counters), dim=-1).view(-1, 2).unbind(-1)
    return first, second


def normal_pair(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    radius = torch.sqrt(-2 * torch.log((first.to(dtype) + 0.5) * 2.0**-32))
    angle = second.to(torch.int32).to(dtype) * (2 * math.pi * 2.0**-32)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1)


def normal(seed: Tensor, stream: int, grid: Grid, dtype: torch.dtype) -> Tensor:
    draws = normal_pair(*_word_pairs(seed, stream, grid, 4), dtype)
    return draws.view(-1)[: grid.batch * grid.sites].view(grid.batch, grid.sites, 1)


def uniform(seed: Tensor, stream: int, grid: Grid, dtype: torch.dtype) -> Tensor:
    first, second = _word_pairs(seed, stream, grid, 2)
    draws = ((first << 21) | (second >> 11)).to(dtype) * 2.0**-53
    return draws[: grid.batch * grid.sites].view(grid.batch, grid.sites, 1)
