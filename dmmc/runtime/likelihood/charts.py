"""Coordinates in which a continuous site has no walls."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dmmc.ir.program import Site

# A state on a wall counts as this share of the width from it.
_LEAST_GAP = 1e-12
# A flow slows down within this share of the width from a wall, so that no network can carry it through.
_BRAKING_GAP = 1e-6


@dataclass(frozen=True)
class Chart:
    """Logits between walls, log ratios to the last entry on a simplex, log x on an orthant, and else asinh x.

    States are [..., d], even on a scalar space. A torus keeps its own coordinate.
    """

    site: Site

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates u, and log |du/dx| per site."""
        site = self.site
        if site.simplex:
            logs = x.clamp(min=_LEAST_GAP).log()
            return logs[..., :-1] - logs[..., -1:], -logs.sum(-1)
        if site.is_bounded:
            below, above = (gap.clamp(min=_LEAST_GAP).log() for gap in self._gaps(x))
            return below - above, -(below + above + math.log(site.upper - site.lower)).sum(-1)
        if site.period:
            return x, x.new_zeros(x.shape[:-1])
        if site.is_orthant:
            return x.log(), -x.log().sum(-1)
        return x.asinh(), -0.5 * x.square().log1p().sum(-1)

    def inverse(self, u: Tensor) -> Tensor:
        site = self.site
        if site.simplex:
            return F.pad(u, (0, 1)).softmax(-1)
        if site.is_bounded:
            return site.lower + (site.upper - site.lower) * u.sigmoid()
        return u % site.period if site.period else u.exp() if site.is_orthant else u.sinh()

    def velocity(self, x: Tensor, v: Tensor) -> Tensor:
        """du/dt, where dx/dt is `v`."""
        site = self.site
        if site.simplex:
            rates = v / (x + _BRAKING_GAP)
            return rates[..., :-1] - rates[..., -1:]
        if site.is_bounded:
            below, above = self._gaps(x)
            return v / (site.upper - site.lower) / (below * above + _BRAKING_GAP)
        return v if site.period else v / x if site.is_orthant else v / (1 + x.square()).sqrt()

    def _gaps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        width = self.site.upper - self.site.lower
        return (x - self.site.lower) / width, (self.site.upper - x) / width
