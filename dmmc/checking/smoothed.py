"""A nearly exact potential for a process with no transition density: smoothed histograms of its own noised data."""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from dmmc.checking.toy import Toy
from dmmc.runtime.model import Model

MAX_DIMENSION = 2
_DRAWS, _LEVELS = 200_000, 33
_BINS = {1: 256, 2: 80}


class Smoothed:
    """The toy's points are blurred into `data`. Bins are even in asinh x or a logarithm, to reach tails and corners."""

    def __init__(self, model: Model, toy: Toy, generator: torch.Generator) -> None:
        self._site, size = model.site, (model.site.d or 1) - model.site.simplex
        centres = self._flat(toy.draw(_DRAWS, generator))
        blurred = centres + 0.08 * (centres.max() - centres.min()) * torch.randn(centres.shape, generator=generator)
        self.data = self._states(blurred).view(_DRAWS, *toy.points.shape[1:]).float()
        self._last, self._grids = model.program.pace.times[-1], []
        for level in np.linspace(0, 1, _LEVELS):
            cloud = self._flat(model.corrupt(self.data, self._last * level**2, generator=generator)).numpy()
            low, high = np.quantile(cloud, [1e-5, 1 - 1e-5]) + np.array([-0.2, 0.2])
            low, high = (0, self._site.period) if self._site.period else (low, high)
            counts = np.histogramdd(cloud, _BINS[size], [(low, high)] * size)[0]
            mode = "wrap" if self._site.period else "constant"
            # A little of a wider blur keeps the logarithm sloping inward where no draw fell.
            density = sum(
                share * ndimage.gaussian_filter(counts, width, mode=mode, truncate=12)
                for share, width in ((1, 1), (1e-3, 6))
            )
            self._grids.append((low, high, torch.from_numpy(np.log(density / (high - low) ** size + 1e-40))))

    def _flat(self, x: Tensor) -> Tensor:
        x, site = x.reshape(len(x), -1).double(), self._site
        if site.period or site.is_bounded:
            return (x[:, :-1] / x[:, -1:]).log() if site.simplex else x
        return x.log() if site.lower == 0 else x.asinh()

    def _states(self, u: Tensor) -> Tensor:
        site = self._site
        if site.simplex:
            return torch.nn.functional.pad(u, (0, 1)).softmax(1)
        if site.period or site.is_bounded:
            return (
                u % site.period
                if site.period
                else site.upper - (site.upper - site.lower - (u - site.lower).abs()).abs()
            )
        return u.exp() if site.lower == 0 else u.sinh()

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        place = (_LEVELS - 1) * min(float(t[0]) / self._last, 1) ** 0.5
        below, u, site = min(int(place), _LEVELS - 2), self._flat(x), self._site
        share = place**2 - below**2
        shares = np.log(np.array([2 * below + 1 - share, share]) + 1e-12)
        logs = torch.stack([self._look_up(u, *self._grids[below + i]) + shares[i] for i in range(2)]).logsumexp(0)
        if site.period or site.is_bounded:
            return logs - x.log().sum(1) if site.simplex else logs
        return logs - (u if site.lower == 0 else u.cosh().log()).sum(1)

    def _look_up(self, u: Tensor, low: float, high: float, logs: Tensor) -> Tensor:
        """Linear between the bins' centres, and falling away outside the grid."""
        bins, period = len(logs), self._site.period
        place = (u - low) / (high - low) * bins - 0.5
        inside = place if period else place.clamp(0, bins - 1.001)
        first, total = inside.detach().floor(), -(place - inside).abs().sum(1) / 4
        for corner in np.ndindex(*[2] * u.shape[1]):
            index = first + u.new_tensor(corner)
            weight = torch.where(index > first, inside - first, 1 + first - inside).prod(1)
            total = total + weight * logs[(index.long() % bins).unbind(1)]
        return total
