"""The modified Bessel function of a fixed order, as a table of polynomials that `ir.gradient` can differentiate."""

from __future__ import annotations

import functools

import numpy as np
from numpy.polynomial import chebyshev

from dmmc.ir import functions as fn
from dmmc.ir.nodes import Buffer, Node, table

_PANELS, _PER_UNIT, _TERMS = 320, 10, 10


def log_bessel(order: float, z: Node) -> Node:
    """log(I(z) exp(−z)/(z/2)^order), for order > −1 and z ≥ 0. It is smooth in log(1 + z), and linear in the end."""
    size = fn.log1p(z)
    place = fn.where(size * _PER_UNIT < _PANELS - 0.5, size * _PER_UNIT, _PANELS - 0.5)
    panel = fn.floor(fn.maximum(place, 0.0))
    start, position, coefficients = _TERMS * fn.truncate(panel), 2 * (place - panel) - 1, _table(order)
    level = functools.reduce(
        lambda total, k: total * position + coefficients[start + k], range(1, _TERMS), coefficients[start]
    )
    return level - coefficients[_PANELS * _TERMS] * size


@functools.lru_cache(maxsize=32)
def _table(order: float) -> Buffer:
    """Each panel's coefficients, highest first, and then the slope that was taken out."""
    nodes = chebyshev.chebpts1(_TERMS)
    size = (np.arange(_PANELS)[:, None] + (nodes + 1) / 2) / _PER_UNIT
    levels = _exact(order, np.expm1(size)) + (order + 0.5) * size
    return table("bessel", np.append(np.linalg.solve(np.vander(nodes), levels.T).T, order + 0.5))


def _exact(order: float, z: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln, ive, logsumexp  # slow to import

    with np.errstate(all="ignore"):
        hankel = -0.5 * np.log(2 * np.pi * z) - (4 * order**2 - 1) / (8 * z) * (1 + 0.5 / z)
        logs = np.where(z < 1e8, np.log(ive(order, z)), hankel)
    values = logs - order * np.log(z / 2)
    # At a large order the function underflows, and its power series takes over.
    small, k = ~(logs > -600), np.arange(int(order) + 64)
    terms = 2 * k * np.log(z[small, None] / 2) - gammaln(k + 1) - gammaln(k + order + 1)
    values[small] = logsumexp(terms, axis=1) - z[small]
    return values
