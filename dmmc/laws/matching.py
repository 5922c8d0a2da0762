"""The points at which a rule compares a declaration with the form whose law it knows."""

from __future__ import annotations

import numpy as np

from dmmc.language.probing import PROBES, Points, probe_points
from dmmc.language.spaces import Continuous

_COUNT, _FAR = 512, 128


def matching_points(space: Continuous, end_time: float) -> Points:
    """Some are far out, since a term may leave the form only there: at a wall near 255, say, for pixels."""
    points = {symbol: values[:: PROBES // _COUNT].copy() for symbol, values in probe_points(space, end_time).items()}
    random = np.random.default_rng(0)
    for x in () if space.is_bounded or space.period else space.xs:
        points[x][-_FAR:] = np.sign(points[x][-_FAR:]) * random.permutation(np.geomspace(1e2, 1e5, _FAR))
    return points
