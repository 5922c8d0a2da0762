"""How a process behaves at the walls of its space, read off its terms very near them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.language.numeric import evaluate
from dmmc.language.probing import Points, Terms, probe_points, refuse_where
from dmmc.language.spaces import Continuous, Simplex
from dmmc.language.symbols import with_values

_NEAR, _NEARER = 1e-7, 1e-9


class Wall(NamedTuple):
    """Where coordinate `axis` equals `place`. `inward` is 1 at a lower wall and −1 at an upper one.

    At each of `points` on it, D ∝ gap^`order`, and the density that has no flux ∝ gap^`power`.
    """

    axis: int
    place: sp.Expr
    inward: int
    points: Points
    order: np.ndarray
    power: np.ndarray
    pushed_out: np.ndarray

    @property
    def reflects(self) -> bool:
        """Whether the noise is still there at the wall, or fades too slowly to turn the process back."""
        return bool((self.order < 0.9).any())

    @property
    def absorbs(self) -> np.ndarray:
        return (self.order < 1.9) & (self.power < -1 + 1e-4)


def walls_of(terms: Terms, space: Continuous) -> list[Wall]:
    ends = [(space.lower, 1), (space.upper, -1)][: 1 if isinstance(space, Simplex) else 2]
    cloud = {symbol: values[:64] for symbol, values in probe_points(space, terms.end_time).items()}
    return [_wall(terms, space, cloud, i, *end) for i in range(len(space.xs)) for end in ends if end[0].is_finite]


def _wall(terms: Terms, space: Continuous, cloud: Points, axis: int, place: sp.Expr, inward: int) -> Wall:
    x, width = space.xs[axis], float(space.upper - space.lower) if space.is_bounded else 1.0

    def at(share: float) -> Points:
        rest = {other: cloud[other] * (1 - share) / (1 - cloud[x]) for other in space.xs}
        return (
            cloud | (rest if isinstance(space, Simplex) else {}) | {x: np.array(float(place) + inward * share * width)}
        )

    drift, variance = (
        [evaluate(term, at(share)) for share in (_NEAR, _NEARER)]
        for term in (inward * terms.drift[axis], terms.diffusion[axis, axis])
    )
    with np.errstate(all="ignore"):
        order = np.nan_to_num(np.log(variance[0] / variance[1]) / np.log(_NEAR / _NEARER), nan=np.inf)
        power = 2 * _NEARER * width * drift[1] / variance[1] - order
    return Wall(axis, place, inward, at(0), order, power, -drift[1] > 0.5 * np.abs(drift[0]))


def check_walls(terms: Terms, space: Continuous) -> None:
    """Only noise can lift the process off a wall that the drift pushes it against."""
    for wall in walls_of(terms, space):
        refuse_where(
            wall.pushed_out & (wall.order > 0.9),
            f"The process sticks to a wall of {space}: its drift points outward and its diffusion vanishes{{at}}. "
            "Make the drift point inward there, or keep some diffusion.",
            sp.Tuple(space.xs[wall.axis], with_values(terms.drift[wall.axis])),
            wall.points,
        )
