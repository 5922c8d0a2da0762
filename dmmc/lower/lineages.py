"""Draws the state M at time τ of the death process that comes down from infinity at the rates m(m − 1 + θ)/2.

M ≤ m exactly if the time T_m to reach m is at most τ. So one normal number picks the same quantile of every T_m, and
bisection finds M. Past the table M is normal, which changes the variance of a Wright–Fisher state by O(1/M²).
"""

from __future__ import annotations

import functools

import numpy as np

from dmmc.ir import functions as fn
from dmmc.ir.nodes import POLYNOMIAL_TERMS, Buffer, Dice, Node, named, table

_TABULATED, _GRID, _FREQUENCIES = 256, 2048, 512
_REACH = 5.5  # of the normal number, in the fit


def lineages(theta: float, tau: Node, dice: Dice) -> Node:
    numbers, z = _quantiles(theta), dice.normal()
    rate = numbers[_TABULATED * POLYNOMIAL_TERMS]
    position, log_tau = fn.minimum(fn.maximum(z * (1 / _REACH), -1.0), 1.0), fn.log(tau)

    def log_time(index: Node) -> Node:
        """Of T_m, for m = index + 1."""
        return numbers.polynomial(POLYNOMIAL_TERMS * index, position)

    index = fn.last_true(lambda i: log_time(i - 1) > log_tau, _TABULATED)
    # The last death can be far slower than the others, so it has a draw of its own.
    extinct = fn.exp(log_time(0 * index)) - fn.log(dice.uniform()) / rate <= tau
    few = fn.where(extinct, 0.0, index + 1.0)

    mean = 2 * rate / fn.expm1(rate * tau)
    kept = fn.exp(-rate * tau)
    # Griffiths's variance, in a form that keeps its digits for a small θτ.
    share = fn.where(
        rate * tau < 1e-3, 1 / 3, (1 - kept * kept - 2 * rate * tau * kept) / (1 - kept) / (1 - kept) / (1 - kept)
    )
    many = fn.floor(mean + 5 / 6 + z * fn.sqrt(mean * share))
    return named("lineages", fn.where(index < _TABULATED - 1, few, fn.maximum(many, float(_TABULATED))))


@functools.lru_cache(maxsize=32)
def _quantiles(theta: float) -> Buffer:
    """For each m from 1, log T_m as a polynomial in its normal score, highest power first; then θ/2.

    T_m is a sum of exponentials, so its characteristic function is a ratio of gamma functions.
    """
    from scipy.special import loggamma, ndtri  # slow to import

    m, k = np.arange(1.0, _TABULATED + 1)[:, None], np.arange(2.0, 2**17)
    waits = 2 / (k * (k - 1 + theta))
    mean, variance = (np.cumsum(part[::-1])[::-1][:_TABULATED, None] for part in (waits, waits**2))
    start, width = np.maximum(mean - 10 * np.sqrt(variance), 0), 40 * np.sqrt(variance)
    omega = 2 * np.pi * np.arange(1, _FREQUENCIES) / width
    root, middle = np.sqrt((theta - 1) ** 2 / 4 + 2j * omega), m + (theta + 1) / 2
    logs = loggamma(middle - root) + loggamma(middle + root) - loggamma(m + 1) - loggamma(m + theta)
    spectrum = np.pad(np.conj(np.exp(logs - 1j * omega * start)) / (1j * omega * width), ((0, 0), (1, 0)))
    waves, even = _GRID * np.fft.irfft(spectrum, _GRID), np.arange(_GRID) / _GRID
    rows = []
    for times, scores in zip(start + width * even, ndtri(even + waves - waves[:, :1]), strict=True):
        kept = np.abs(scores) < _REACH
        # An error in the quantile matters in proportion to the density there.
        weights = np.exp(-(scores[kept] ** 2) / 8)
        rows.append(np.polyfit(scores[kept] / _REACH, np.log(times[kept]), POLYNOMIAL_TERMS - 1, w=weights))
    return table("lineages", np.append(rows, theta / 2))
