"""Adams weights on any grid. Outputs are interpolated in the grid's own progress, and integrated over a clock.

Each call first mends the step that led to it, as a corrector that costs no call, and then takes the next step.
Arrays have a row per step, and a column per call: the newest, then those before it.
"""

from __future__ import annotations

import numpy as np

from dmmc.ir.program import Dial, Pace

# Calls that lie closer together than this share of a step count as that far apart, or their errors would be magnified.
_LEAST_GAP = 1 / 8
_POINTS, _SHARES = np.polynomial.legendre.leggauss(8)
_POINTS, _SHARES = (_POINTS + 1) / 2, _SHARES / 2


def delayed(values: np.ndarray, steps: int = 1) -> np.ndarray:
    """Each step's row is that of an earlier step. The first ones keep the first row."""
    return values[np.maximum(np.arange(len(values)) - steps, 0)]


class Adams:
    """The clock has these `readings` at the dial's times, `lengths` of steps, and `rates` at their `starts`.

    A call is `trusted` if its output tells of the data. Only those are extrapolated from.
    """

    def __init__(self, dial: Dial, pace: Pace, grid: list[float], order: int) -> None:
        times, rates, edges = np.array(dial.times), np.array(dial.rates), np.array(grid)
        self._times, self._edges = times, np.clip(edges, times[0], times[-1])
        self._progress = np.interp(times, pace.times, pace.progress)
        self._nodes = np.interp(self._edges, times, self._progress)
        self._strides = np.maximum(-np.diff(self._nodes), 1e-12)
        self.readings = np.append(0, np.cumsum(np.diff(times) * (rates[1:] + rates[:-1]) / 2))
        cell = np.clip(np.searchsorted(times, self._edges) - 1, 0, len(times) - 2)
        speeds = np.interp(self._edges, times, rates)
        levels = self.readings[cell] + (self._edges - times[cell]) * (rates[cell] + speeds) / 2
        self.lengths, self.rates = -np.diff(levels), speeds[:-1]
        self.trusted = (edges[:-1] <= dial.informed) & (edges[1:] < times[-1])
        self.starts = np.where(self.trusted, np.minimum(edges, times[-1])[:-1], edges[:-1])
        self._orders = np.minimum(np.cumsum(self.trusted), order)

    def _points(self, measure: np.ndarray | None) -> np.ndarray:
        """Gauss's points as shares of each step's progress, under a `measure` that is given at the dial's times."""
        if measure is None:
            return np.tile(_POINTS, (len(self._strides), 1))
        ends = np.interp(self._edges, self._times, measure)
        reached = np.interp(ends[:-1, None] + _POINTS * np.diff(ends)[:, None], measure, self._progress)
        return np.clip((self._nodes[:-1, None] - reached) / self._strides[:, None], 0, 1)

    def ahead(self, measure: np.ndarray | None = None) -> np.ndarray:
        """The weights of the mean over each step.

        They are of second order at most, which is far steadier with a trained network and costs a mended step no order.
        """
        near = delayed(self._strides) / self._strides
        return _interpolating(self._points(measure), near, near, np.minimum(self._orders, 2))

    def behind(self, measure: np.ndarray | None = None) -> np.ndarray:
        """The weights of the mean over the step before, as the new call tells it."""
        far = delayed(self._strides, 2) / delayed(self._strides)
        return _interpolating(delayed(self._points(measure)) - 1, np.ones_like(far), far, self._orders)

    def halves(self) -> tuple[list[float], list[float], list[float]]:
        """A call's weights in the explicit flow after it and the implicit one before it, and each step's damping.

        For data at a point, a step that is κ times as long as what is left shrinks a displacement by 1/(1 + κ), and a
        correction overshoots unless it shrinks too. Short steps are stable, so there the damping fades as κ².
        """
        left = np.append(np.cumsum(self.lengths[:0:-1])[::-1], 0)
        ratios = self.lengths / np.maximum(left, 1e-100)
        explicit, implicit = -self.lengths / self.rates, -delayed(self.lengths) / self.rates
        return explicit.tolist(), implicit.tolist(), (1 / (1 + ratios * np.minimum(ratios, 1))).tolist()


def _interpolating(points: np.ndarray, near: np.ndarray, far: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """The mean at `points` of the polynomial through calls at 0, −near and −near − far, in Newton's form."""
    near, far = np.maximum(near, _LEAST_GAP), np.maximum(far, _LEAST_GAP)
    first, second = points @ _SHARES, points**2 @ _SHARES
    slope = (orders >= 2) * first / near
    curve = (orders >= 3) * (second + near * first) / (near + far)
    return np.stack([1 + slope + curve / near, -slope - curve / near - curve / far, curve / far], axis=1)


def mending(ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
    """What each call changes in the step before it: the weights `behind`, less those that the step was taken with."""
    change = behind - np.roll(delayed(ahead), 1, axis=1)
    change[0] = 0
    return change
