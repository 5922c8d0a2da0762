"""Cuts time into panels on which a dense chain's rates are polynomials, and few jumps happen."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from dmmc.errors import Error
from dmmc.ir.rates import RATE_TERMS
from dmmc.laws.tabulation import MAX_PANELS

_MOST_JUMPS = 8
_TOLERANCE = 1e-10
_SHORTEST = 2.0**-64
# Both ends are all but nodes, so that a step in a rate cannot hide between two panels.
_NODES = -np.cos(np.pi * np.arange(RATE_TERMS + 1) / RATE_TERMS) * (1 - 1e-12)
_TO_TAIL = np.linalg.inv(chebyshev.chebvander(_NODES, RATE_TERMS))[-2:]

OfTime = Callable[[np.ndarray], np.ndarray]


def panel_knots(rates: OfTime, fastest: OfTime, end_time: float, last_time: float, negligible: float) -> np.ndarray:
    """From 0 to `last_time`. `rates` maps times to [..., rates], and `fastest` to the largest rate of leaving.

    An error below the share `negligible` of the largest of `rates` is let pass.
    """
    knots = np.linspace(0, last_time, 5)
    starts, stops = knots[:-1], knots[1:]
    typical = np.abs(rates(np.linspace(0.1, 0.9, 9) * last_time)).max(axis=0)
    while len(starts):
        widths = stops - starts
        times = starts[:, None] + widths[:, None] * (1 + _NODES) / 2
        values, jumps = rates(times), fastest(times).max(axis=1) * widths
        if not (finite := np.isfinite(values).all(axis=-1)).all():
            raise Error(f"A rate is not finite at t = {times[~finite][0]:.6g}, before the horizon.")
        # An error counts by what it adds to a rate's integral, which at a singular end builds up anew in each octave.
        reach = np.minimum(stops, end_time - starts) if last_time < end_time else stops
        share = (_TOLERANCE * reach + 2e-15 * stops) / widths
        allowed = np.abs(values).max(axis=1) * share[:, None] + 1e-15 * typical + negligible * typical.max()
        rough = (np.abs(_TO_TAIL @ values).max(axis=1) > allowed).any(axis=1) | (jumps > _MOST_JUMPS)
        split = rough & (widths > np.maximum(_SHORTEST * end_time, 1e-14 * stops))
        middles = (starts + stops)[split] / 2
        knots = np.union1d(knots, middles)
        if len(knots) > MAX_PANELS:
            raise Error(
                f"The rates are too rough or too fast near t = {np.median(middles):.6g}: the law needs more than the "
                f"limit of {MAX_PANELS} time panels. Lower them, or write them as one schedule times a fixed rate."
            )
        starts, stops = np.append(starts[split], middles), np.append(middles, stops[split])
    if knots[1] < 2 * _SHORTEST * end_time and fastest(knots[1:2])[0] * knots[1] > 1e-4:
        raise Error(
            "A rate blows up so fast at t = 0 that the chain forgets its start at once. Time runs from data at 0 to "
            "noise at the horizon: did you mean 1 − t?"
        )
    return knots
