"""What the peer's formulas call: the counterpart of dmmc's support library, as a PyTorch user would write it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime.support import for_torch
from dmmc.runtime.support.for_torch import Grid

row_peak, row_sum, sinpi = for_torch.row_peak, for_torch.row_sum, for_torch.sinpi


def expm1mx(x: Tensor) -> Tensor:
    return torch.expm1(x) - x


def polynomial(coefficients: Tensor, start: Tensor, x: Tensor, terms: int) -> Tensor:
    start = torch.atleast_1d(start)
    value = coefficients[start].to(x.dtype)
    for order in range(1, terms):
        value = value * x + coefficients[start + order].to(x.dtype)
    return value


def pick(weights: Tensor, fraction: Tensor) -> Tensor:
    running = weights.cumsum(-1)
    found = torch.searchsorted(running, fraction.to(running.dtype) * running[..., -1:], right=True)
    return found.clamp(max=weights.shape[-1] - 1)


@functools.cache
def _constant(number: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(number, dtype=dtype)


class Eager(Grid):
    """Visits the active rows in chunks that stay in the processor's cache."""

    def constant(self, number: float, dtype: torch.dtype) -> Tensor:
        return _constant(number, dtype)


class EagerFlat(Eager):
    """Without a loop over rows nothing writes into a result, so it need not be a copy."""

    def result(self, entries: list[Tensor], width: int, dtype: torch.dtype) -> Tensor:
        if len(entries) > 1:
            return super().result(entries, width, dtype)
        return entries[0].to(dtype).expand(self.batch, self.sites, width).contiguous()


class ActiveRows(Grid):
    """Gathers the active rows at once, so that the graph has no loop."""

    def chunks(self, active: Tensor, columns: int) -> list[tuple[Tensor, ...]]:
        return [self.spread(active)[..., 0].nonzero().unbind(1)]


class AllRows(Grid):
    """Computes every row and keeps the active ones, which beats gathering where most are."""

    def chunks(self, active: Tensor, columns: int) -> list[Any]:
        return [active]

    def select(self, value: Tensor, chunk: Any) -> Tensor:
        return self.spread(value)

    def put(self, target: Tensor, chunk: Any, value: Tensor) -> None:
        target.copy_(torch.where(chunk, value.to(target.dtype), target))
