"""The log densities of normal laws, and of their mixtures."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from dmmc.runtime.sketch import Mixture

_NUMBERS_PER_PART = 2**18


def normal_log_density(gaps: Tensor, covariance: Tensor) -> Tensor:
    """For `gaps` [..., count, size] from the mean, and a `covariance` [..., size, size]."""
    whiten, log_peak = _whitening(covariance)
    return log_peak - 0.5 * (whiten @ gaps.mT).square().sum(-2)


def log_cells(mixture: Mixture, points: Tensor) -> Tensor:
    """[cells, count]: the log of each cell's weight times its density, at `points` [count, size]."""
    weights, means, covariances = (p.to(points) for p in (mixture.weights, mixture.means, mixture.covariances))
    whiten, log_peak = _whitening(covariances)
    # One product serves all the cells.
    seen = torch.addmm(-(whiten @ means[..., None]).flatten(0, 1), whiten.flatten(0, 1), points.T)
    squares = seen.square().view(*means.shape, -1)
    return torch.add(weights.log()[:, None] + log_peak, functools.reduce(torch.add, squares.unbind(1)), alpha=-0.5)


def log_mixture(mixture: Mixture, points: Tensor) -> Tensor:
    """The log density at `points` [count, size], a part at a time so that the cells' values stay in the cache."""
    parts = points.split(max(1, _NUMBERS_PER_PART // mixture.means.numel()))
    return torch.cat([log_cells(mixture, part).logsumexp(0) for part in parts])


def _whitening(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of the Cholesky factor, and the log of the normal density at its mean."""
    root, identity = torch.linalg.cholesky(covariance), torch.eye(covariance.shape[-1]).to(covariance)
    log_volume = root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    log_peak = -log_volume - 0.5 * len(identity) * math.log(2 * math.pi)
    return torch.linalg.solve_triangular(root, identity, upper=False), log_peak
