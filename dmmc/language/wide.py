"""The terms of a wide site: a few arrays of numbers, each with a factor in time and one per coordinate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import MAX_WRITTEN_OUT, rational
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.spaces import Space
from dmmc.language.symbols import t

RULE = (
    f"A site of more than {MAX_WRITTEN_OUT} coordinates must be on Real or Positive, and follow a linear SDE or its image "
    "under one change of variable, with a constant matrix times a scalar schedule in the drift and another in the "
    "diffusion. For coordinates that move independently, use a scalar space"
)
MAX_BY_COORDINATES = 64


class NotSeparable(Exception):
    """The message says what keeps a term from being a constant matrix between simple factors."""


class Piece(NamedTuple):
    """`rate` · `own`(x_i) · Σ_j `numbers`[i, j] `other`(x_j), or with a vector, `rate` · `own`(x_i) · `numbers`[i].

    `own` and `other` are written in the first coordinate, and `rate` in time and parameters.
    """

    rate: sp.Expr
    own: sp.Expr
    other: sp.Expr
    numbers: np.ndarray


class WideTerms(NamedTuple):
    """The drift is the sum of its pieces, and D_ij = `rate` · h(x_i) `noise`[i, j] h(x_j), with h² = `profile`."""

    drift: list[Piece]
    rate: sp.Expr
    profile: sp.Expr
    noise: np.ndarray

    def factors(self) -> sp.Tuple:
        return sp.Tuple(self.rate, self.profile, *(factor for piece in self.drift for factor in piece[:3]))

    def drift_entries(self, space: Space) -> sp.ImmutableMatrix:
        drift = sp.zeros(len(space.xs), 1)
        for rate, own, other, numbers in self.drift:
            sums = _exact(numbers, space) * (_each(other, space) if numbers.ndim == 2 else 1)
            drift += rate * _each(own, space).multiply_elementwise(sums)
        return sp.ImmutableMatrix(drift)

    def diffusion_entries(self, space: Space) -> sp.ImmutableMatrix:
        noise, roots = _exact(self.noise, space), _each(sp.sqrt(self.profile), space)
        return sp.ImmutableMatrix(noise.multiply_elementwise(self.rate * roots * roots.T))


def _each(form: sp.Expr, space: Space) -> sp.Matrix:
    return sp.Matrix([form.xreplace({space.xs[0]: x}) for x in space.xs])


def _exact(numbers: np.ndarray, space: Space) -> sp.Matrix:
    if len(numbers) > MAX_BY_COORDINATES:
        raise Error(
            f"This call works coordinate by coordinate, and {space} is past its limit of {MAX_BY_COORDINATES}. "
            "dmmc.derive(generator).latex() shows the formulas in matrix notation."
        )
    return sp.Matrix(np.frompyfunc(lambda number: rational(float(number)), 1, 1)(numbers).tolist())


def one_schedule(terms: Sequence[tuple[sp.Expr, np.ndarray]], end_time: float, name: str) -> tuple[sp.Expr, np.ndarray]:
    """Σ rate · array, as one rate times one array."""
    if len(terms) == 1:
        return terms[0]
    rates = np.array([evaluate(rate, {t: probe_times(end_time, 64)}) for rate, _ in terms])
    flat = np.array([array.ravel() for _, array in terms])
    # In an orthonormal basis of the arrays, the sum must keep one direction at all times.
    triangle = np.linalg.qr(flat.T, mode="r")
    path = triangle @ rates
    direction = path[:, np.linalg.norm(path, axis=0).argmax()]
    if not direction.any():
        return sp.S.Zero, 0 * terms[0][1]
    shares = direction @ triangle / (direction @ direction)
    if (np.abs(path - np.outer(direction, shares @ rates)) > 1e-11 * (np.abs(triangle) @ np.abs(rates)).max(0)).any():
        raise NotSeparable(f"the entries of the {name} follow different schedules")
    scale = shares[np.abs(shares).argmax()]
    rate = sp.Add(*(rational(float(f"{c / scale:.15g}")) * term[0] for c, term in zip(shares, terms, strict=True)))
    sums = scale * np.linalg.lstsq(triangle, direction, rcond=1e-13)[0] @ flat
    return rate, sums.reshape(terms[0][1].shape)
