"""The times at which sampling calls the network."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dmmc.errors import Error
from dmmc.ir.program import Pace
from dmmc.runtime import inputs

# Where the shape is not told, a sample is taken to be about a small picture.
USUAL_SITES = 1024
_ROUNDING = 1 + 2.0**-23


def widened(pace: Pace, parts: Sequence[tuple[Pace, float]]) -> Pace:
    """`pace`, for processes with these paces, whose samples can be so many times as loud as one site of unit size.

    What N sites share, such as a picture's colour, is √N times as loud as one of them. It is decided while the noise is
    that much stronger, so large samples need steps there.
    """
    progress = np.array(pace.progress)
    span = (progress[-1] - progress[0]) / len(parts)
    for own, loudness in parts:
        if own.ratios and loudness > 1:
            ratios = np.interp(pace.times, own.times, own.ratios)
            extra = np.log1p(ratios) - np.log1p(loudness * ratios)
            progress = progress + np.maximum.accumulate(extra) * span / (own.progress[-1] - own.progress[0])
    return replace(pace, progress=tuple(progress.tolist()))


def time_grid(pace: Pace, horizon: float, steps: Any, start: float | None = None) -> list[float]:
    """Falling times that end at 0, from `start` if that is given. The network is called at each but the last."""
    if start is not None and not 0 < start <= horizon * _ROUNDING:
        raise Error(f"start_time = {start} is outside the time range (0, {horizon:g}].")
    steps = pace.steps if steps is None else steps
    if isinstance(steps, numbers.Integral) and not isinstance(steps, bool) and int(steps) >= 1:
        top = pace.progress[-1] if start is None else np.interp(start, pace.times, pace.progress)
        levels = np.linspace(top, pace.progress[0], int(steps) + (not pace.decodes_from_first))
        times = np.interp(levels, pace.progress, pace.times)[: int(steps)].tolist()
        return [*times, 0.0] if start is None else [start, *(time for time in times[1:] if time < start), 0.0]
    given = inputs.tensor(steps, "steps", torch.float64)
    if given.ndim != 1 or not len(given):
        raise Error(f"steps must be a count of at least 1, or a decreasing list of times, not {steps!r}.")
    times = given.double().tolist()
    times += [0.0] * (times[-1] != 0)
    if not (len(times) > 1 and all(a > b for a, b in itertools.pairwise(times))):
        raise Error("steps must list times that strictly decrease, from the horizon toward 0.")
    if times[0] > horizon * _ROUNDING:
        raise Error(f"steps starts at {times[0]}, outside the time range [0, {horizon:g}].")
    if start is not None and not 1 / _ROUNDING <= times[0] / start <= _ROUNDING:
        raise Error(f"steps starts at {times[0]}, but start_time is {start}. Make them agree.")
    return times
