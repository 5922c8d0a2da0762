"""A normalised density fitted to draws, for a law at the horizon that has no formula."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dmmc.ir.program import Site
from dmmc.runtime.likelihood.charts import Chart
from dmmc.runtime.likelihood.normals import log_cells, log_mixture
from dmmc.runtime.sketch import Mixture

MOST_JOINT_NUMBERS = 64
_ROUNDS = 20
_MOST_POINTS = 2**15
# One light, wide cell keeps a state beyond all the draws from getting next to no density.
_WIDE_SHARE, _WIDE_SCALE = 1e-4, 25.0


@dataclass
class Fitted:
    """A Gaussian mixture in the coordinates of `chart`. Without one, it is the uniform law."""

    chart: Chart
    mixture: Mixture | None

    def log_density(self, x: Tensor) -> Tensor:
        """For [batch, sites, d], as [batch, sites]. A mixture over whole samples spreads its value over their sites."""
        site, mixture = self.chart.site, self.mixture
        if mixture is None:
            d = x.shape[-1]
            uniform = math.lgamma(d) if site.simplex else -d * math.log(site.upper - site.lower)
            return x.new_full(x.shape[:2], uniform)
        u, log_slope = self.chart.forward(x)
        values = log_mixture(mixture, u.reshape(-1, mixture.means.shape[1]))
        return log_slope + values.view(len(x), -1) / mixture.positions


def fitted(site: Site, draws: Tensor, jointly: bool) -> Fitted:
    """The best for the last quarter of `draws` [count, sites, d], of a few laws fitted to the rest."""
    chart = Chart(replace(site, period=0.0, lower=0.0, upper=site.period) if site.period else site)
    known, held = draws.tensor_split([3 * len(draws) // 4])
    u = chart.forward(known)[0]
    candidates = [Fitted(chart, None)] if chart.site.is_bounded else []
    candidates.append(Fitted(chart, _mixture(u.flatten(0, 1)[:_MOST_POINTS, None])))
    if jointly and draws.shape[1] > 1:
        candidates.append(Fitted(chart, _mixture(u[:_MOST_POINTS])))
    return max(candidates, key=lambda law: float(law.log_density(held).sum()))


def _mixture(units: Tensor) -> Mixture:
    """By expectation and maximisation, from the cells of a sketch."""
    points, mixture = units.flatten(1), Mixture.fit(units)
    centre, size = points.mean(0), points.shape[1]
    scales = torch.diag(points.var(0, correction=0) + 1e-12)
    mixture.covariances = mixture.covariances + 1e-2 * scales
    for _ in range(_ROUNDS):
        shares = log_cells(mixture, points).softmax(0) + 1e-12
        totals = shares.sum(1)
        means = shares @ points / totals[:, None]
        gaps = points - means[:, None]
        # A few points' worth of the overall spread keeps a cell from shrinking onto a few draws.
        scatter = (gaps * shares[..., None]).mT @ gaps + 0.1 * size * scales
        mixture = Mixture(mixture.positions, totals / totals.sum(), means, scatter / totals.clamp(min=1)[:, None, None])
    return Mixture(
        mixture.positions,
        torch.cat([(1 - _WIDE_SHARE) * mixture.weights, points.new_tensor([_WIDE_SHARE])]),
        torch.cat([mixture.means, centre[None]]),
        torch.cat([mixture.covariances, _WIDE_SCALE * scales[None]]),
    )
