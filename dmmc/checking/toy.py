"""A small data law for any space: a few points, in two clusters of unequal weight away from the centre."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dmmc.ir.program import Site


class Toy(NamedTuple):
    """`points` is [count] or [count, d], in the data's own layout."""

    points: Tensor
    weights: Tensor

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self.points[torch.multinomial(self.weights, count, replacement=True, generator=generator)]


def toy_law(site: Site) -> Toy:
    weights = torch.tensor([0.1, 0.2, 0.45, 0.25], dtype=torch.float64)
    if site.states:
        states = np.setdiff1d(np.arange(24 if site.moves else site.states), site.reserved)
        chosen = np.unique(states[(len(states) * np.array([0.1, 0.15, 0.6, 0.8])).astype(int)])
        return Toy(torch.tensor(chosen), weights[: len(chosen)] / weights[: len(chosen)].sum())
    shares = torch.tensor([0.15, 0.3, 0.65, 0.85], dtype=torch.float64)
    if site.d:
        shares = torch.stack([shares.roll(axis) for axis in range(site.d)], dim=1)
    if site.simplex:
        return Toy(shares**2 / (shares**2).sum(1, keepdim=True), weights)
    if site.period or site.is_bounded:
        return Toy(shares * site.period if site.period else site.lower + shares * (site.upper - site.lower), weights)
    return Toy(max(site.lower, -1.2) + 3.5 * shares, weights)
