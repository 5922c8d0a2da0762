"""What a network may predict for a Gaussian law z_t = Φ z₀ + m + L ε.

Every choice is linear in (z₀, ε), and with y = z_t − m it determines both. Each is written so that it needs no
inverse that its meaning does not need: Φ vanishes at the horizon of many schedules.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Matrix
from dmmc.lower.flow import Instant


class Linear(NamedTuple):
    """The map (a, b) ↦ `first` a + `second` b."""

    first: Matrix
    second: Matrix


class Prediction(NamedTuple):
    """`target` maps (z₀, ε) to the ideal output; `noise` and `data` map (y, output) to ε and z₀.

    Without `data`, z₀ follows from Φ z₀ = y − L ε.
    """

    target: Linear
    noise: Linear
    data: Linear | None = None


def _noise(now: Instant, factor: Matrix) -> Prediction:
    identity = Matrix.identity(factor.size)
    return Prediction(Linear(identity - identity, identity), Linear(identity - identity, identity))


def _score(now: Instant, factor: Matrix) -> Prediction:
    zero = factor - factor
    return Prediction(Linear(zero, -factor.inverse().T), Linear(zero, -factor.T))


def _data(now: Instant, factor: Matrix) -> Prediction:
    identity, zero, whiten = Matrix.identity(factor.size), factor - factor, factor.inverse()
    return Prediction(Linear(identity, zero), Linear(whiten, -whiten @ now.signal), Linear(zero, identity))


def _velocity(now: Instant, factor: Matrix) -> Prediction:
    """(αε − σz₀)/√(α² + σ²), coordinate by coordinate."""
    lengths = (now.signal @ now.signal + now.covariance).pivots()
    unit = Matrix.diagonal([1 / fn.sqrt(length) for length in lengths])
    cosine, sine = now.signal @ unit, factor @ unit
    return Prediction(Linear(-sine, cosine), Linear(sine @ unit, cosine), Linear(cosine @ unit, -sine))


def mixing(now: Instant, factor: Matrix) -> Matrix:
    """The M in L′ = AL + LM. Differentiating a covariance LLᵀ, with L′ lower triangular, gives it."""
    whiten = factor.inverse()
    drift, noise = whiten @ now.slope @ factor, whiten @ now.noise @ whiten.T
    return Matrix(
        factor.size,
        lambda i, j: 0.5 * noise[i, i] if i == j else -drift[i, j] if i < j else noise[i, j] + drift[j, i],
    )


def _flow(now: Instant, factor: Matrix) -> Prediction:
    """Φ′z₀ + L′ε = Ay + LMε."""
    mix = mixing(now, factor)
    unmix = mix.inverse() @ factor.inverse()
    return Prediction(
        Linear(now.slope @ now.signal, now.slope @ factor + factor @ mix),
        Linear(-unmix @ now.slope, unmix),
    )


PREDICTIONS: dict[str, Callable[[Instant, Matrix], Prediction]] = {
    "noise": _noise,
    "score": _score,
    "data": _data,
    "velocity": _velocity,
    "flow": _flow,
}
