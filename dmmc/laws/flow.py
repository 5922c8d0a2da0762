"""The moment equations of a linear process, which Gaussian laws and target-only chains share.

Φ′ = AΦ,  Φ₀ = I        m′ = Am + c,  m₀ = 0        Σ′ = AΣ + ΣAᵀ + D,  Σ₀ = 0
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import sympy as sp

from dmmc.calculus.budget import within_budget
from dmmc.calculus.integrals import shortest, time_integral
from dmmc.language.symbols import t, written_out


class Moments(NamedTuple):
    signal: sp.ImmutableMatrix
    shift: sp.ImmutableMatrix
    covariance: sp.ImmutableMatrix


@dataclass(frozen=True)
class LinearFlow:
    """`slope` is A, `forcing` is c and `noise` is D: matrices of expressions in time alone."""

    slope: sp.ImmutableMatrix
    forcing: sp.ImmutableMatrix
    noise: sp.ImmutableMatrix
    end_time: float

    @property
    def size(self) -> int:
        return int(self.slope.rows)

    @property
    def is_coupled(self) -> bool:
        return any(self.slope[i, j] != 0 for i in range(self.size) for j in range(self.size) if i != j)

    def mapped(self, image: Callable[[sp.ImmutableMatrix], sp.ImmutableMatrix]) -> LinearFlow:
        return LinearFlow(image(self.slope), image(self.forcing), image(self.noise), self.end_time)

    def written_out(self) -> LinearFlow:
        return self.mapped(written_out)

    def closed_form(self) -> Moments | None:
        """The solution for a diagonal A, with integrals left where they have no closed form."""
        if self.is_coupled:
            return None
        rates = [self.slope[i, i] for i in range(self.size)]
        signals = [sp.exp(_exponent(rate, self.end_time)) for rate in rates]

        def covariance(i: int, j: int) -> sp.Expr:
            return _response(rates[i] + rates[j], signals[i] * signals[j], self.noise[i, j], self.end_time)

        return Moments(
            sp.ImmutableMatrix(sp.diag(*signals)),
            sp.ImmutableMatrix(
                [_response(*parts, self.end_time) for parts in zip(rates, signals, self.forcing, strict=True)]
            ),
            sp.ImmutableMatrix(self.size, self.size, covariance),
        )


@functools.lru_cache(maxsize=256)
def _exponent(rate: sp.Expr, end_time: float) -> sp.Expr:
    """Many entries share a rate, and an integral that is not found uses up its whole budget."""
    return time_integral(rate, end_time)


@functools.lru_cache(maxsize=1024)
def _response(rate: sp.Expr, decay: sp.Expr, source: sp.Expr, end_time: float) -> sp.Expr:
    """The y with y′ = rate·y + source and y(0) = 0, given decay = exp ∫ rate."""
    if source == 0 or rate == 0:
        return time_integral(source, end_time)
    level = shortest(-source / rate)
    if not level.has(t):
        return level * (1 - decay)
    if (solved := within_budget(lambda: _in_powers_of_decay(level, _exponent(rate, end_time)))) is not None:
        return solved
    integral = time_integral(shortest(source / decay), end_time)
    if integral.has(sp.Integral):
        return decay * integral
    # Multiplying through cancels the growing exponentials, which would overflow.
    return shortest(sp.Add(*(sp.powsimp(decay * term) for term in sp.Add.make_args(integral))))


def _in_powers_of_decay(level: sp.Expr, exponent: sp.Expr) -> sp.Expr | None:
    """y, if it relaxes to a polynomial in u = exp(`exponent`). It is factored, since its terms cancel near 0."""
    u = sp.Dummy(positive=True)

    def alike(expr: sp.Expr) -> sp.Expr:
        return expr.xreplace({integral: integral.as_dummy() for integral in expr.atoms(sp.Integral)})

    orders = {power: sp.cancel(alike(power.exp) / alike(exponent)) for power in level.atoms(sp.exp)}
    level = level.xreplace({power: u**order for power, order in orders.items() if order.is_Integer and abs(order) < 9})
    if level.has(t) or not level.is_polynomial(u):
        return None
    terms = sp.Poly(level, u).terms()
    solved = sp.factor(sp.Add(*(-c * u * sp.log(u) if k == 1 else c * (u - u**k) / (k - 1) for (k,), c in terms)))
    return solved.xreplace({sp.log(u): exponent, u: sp.exp(exponent)})
