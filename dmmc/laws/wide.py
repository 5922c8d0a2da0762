"""Rule: a Gaussian law or its image, whose many coordinates are coupled by constant matrices."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import rational
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.spaces import Continuous
from dmmc.language.symbols import t
from dmmc.language.wide import RULE, NotSeparable, Piece, WideTerms, one_schedule
from dmmc.language.wide_reader import wide_terms
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.change_of_variable import Z, natural_coordinate
from dmmc.laws.flow import LinearFlow
from dmmc.laws.gaussian import mixture_reference

# Below it, unrolled matrices compile quickly and run faster.
LEAST_DIMENSION = 5
_POINTS = np.linspace(-5, 5, 24)


def is_diagonal(matrix: np.ndarray) -> bool:
    return bool(np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()))


class WideGaussianLaw(Transition):
    """z = g(x) follows dz = (a(t) A z + Σ_k c_k(t) v_k) dt + √(n(t) N) dW, with g the same in each coordinate.

    `rate` is a and `slope` is A; `noise_rate` is n and `noise` is N; `forcing` maps each c_k to v_k. If the law
    `is_isotropic`, A is the identity.
    """

    def __init__(self, generator: Generator) -> None:
        space, self.end_time, is_wide = generator.space, generator.end_time, generator.wide is not None
        if not isinstance(space, Continuous) or len(space.xs) < LEAST_DIMENSION or generator.jump != 0:
            raise NoMatch("")
        try:
            terms = generator.wide or wide_terms(space, generator.drift, generator.diffusion, None, self.end_time)
            self.change = natural_coordinate(terms.profile, space.xs[0], space)
            self.terms, self.noise_rate, self.noise = terms, terms.rate, terms.noise
            self._read_drift(terms)
        except (NotSeparable, NoMatch, Error) as reason:
            # A narrow site has other rules to try.
            raise NoMatch(f"{str(reason).rstrip('.')}. {RULE}" * is_wide) from None
        self.is_independent = is_diagonal(self.slope) and is_diagonal(self.noise)
        if self.is_independent and not is_wide:
            raise NoMatch("")
        self.is_image = self.change.forward != self.change.x
        self.rule = (
            f"{'After a change of variable the' if self.is_image else 'The'} drift is affine and the diffusion is "
            f"free of the state, so the law is {'the image of a ' * self.is_image}Gaussian. Constant matrices, "
            "kept as numbers, couple the coordinates."
        )

    def _read_drift(self, terms: WideTerms) -> None:
        """Itô's formula, piece by piece. What each has beyond an affine function of z must cancel in their sum."""
        x, size = self.change.x, len(self.noise)
        slope = self.change.forward.diff(x)
        points = {x: evaluate(self.change.inverse, {Z: _POINTS})}
        correction = Piece(terms.rate, slope.diff(x) * terms.profile / slope / 2, sp.S.One, self.noise.diagonal())
        # The change of variable leaves constant factors out, and they belong to the noise.
        self.noise = self.noise * float(evaluate(slope**2 * terms.profile, points)[len(_POINTS) // 2])
        slopes: dict[sp.Expr, Any] = defaultdict(lambda: np.zeros((size, size)))
        forcing: dict[sp.Expr, Any] = defaultdict(lambda: np.zeros(size))
        times, rests = {t: probe_times(self.end_time, 16)}, []
        for rate, own, other, numbers in [*terms.drift, correction]:
            gain, level, rest = _affine_fit(evaluate(own * slope, points))
            if numbers.ndim == 1:
                slopes[rate] += np.diag(gain * numbers)
                forcing[rate] += level * numbers
                rests.append(evaluate(rate, times)[:, None, None] * np.outer(rest, numbers))
                continue
            other_gain, other_level, other_rest = _affine_fit(evaluate(other, points))
            if gain or rest.any() or other_rest.any():
                raise NotSeparable(f"the drift is not affine in z = {self.change.forward}")
            slopes[rate] += level * other_gain * numbers
            forcing[rate] += level * other_level * numbers.sum(axis=1)
        if not (np.abs(sum(rests)) <= 1e-9 * sum(map(np.abs, rests))).all():
            raise NotSeparable(f"the drift is not affine in z = {self.change.forward}")
        self.forcing = {rate: vector for rate, vector in forcing.items() if vector.any()}
        parts = [(rate, matrix) for rate, matrix in slopes.items() if matrix.any()] or [(sp.S.Zero, np.eye(size))]
        self.rate, self.slope = one_schedule(parts, self.end_time, "drift")
        first = float(self.slope[0, 0])
        self.is_isotropic = bool(np.abs(self.slope - first * np.eye(size)).max() <= 1e-13 * abs(first))
        if self.is_isotropic:
            self.rate, self.slope = self.rate * _exact(first), np.eye(size)

    def schedules(self, scale: float = 1.0) -> LinearFlow:
        """Scalar flows side by side, each with the slope `scale` · a: one per c_k, of which the first has n."""
        forcing = list(self.forcing) or [sp.S.Zero]
        size = len(forcing)
        return LinearFlow(
            sp.ImmutableMatrix(_exact(scale) * self.rate * sp.eye(size)),
            sp.ImmutableMatrix(forcing),
            sp.ImmutableMatrix(sp.diag(self.noise_rate, sp.zeros(size - 1))),
            self.end_time,
        )

    def statements(self) -> list[Statement]:
        z, shifted = "z" if self.is_image else "x", bool(self.forcing)
        law = Statement(
            rf"{z}_t = \alpha_t {z}_0 {'+ m_t ' * shifted}+ \sigma_t \varepsilon, \quad "
            r"\varepsilon \sim \mathcal{N}(0, I)",
            f"{z}_t = α_t {z}_0 {'+ m_t ' * shifted}+ σ_t ε,  ε ~ N(0, I)",
        )
        motion = Statement(
            rf"d{z} = (a_t A {z}{' + c_t' * shifted})\, dt + \sqrt{{n_t N}}\, dW"
            + r", \quad A = I" * self.is_isotropic,
            f"d{z} = (a_t A {z}{' + c_t' * shifted}) dt + √(n_t N) dW{',  A = I' * self.is_isotropic}",
        )
        moments = Statement(
            r"\alpha_t = e^{A \int_0^t a}, \quad "
            + r"m_t = \int_0^t \alpha_t \alpha_s^{-1} c_s\, ds, \quad " * shifted
            + r"\sigma_t \sigma_t^\top = \int_0^t n_s\, \alpha_t \alpha_s^{-1} N (\alpha_t \alpha_s^{-1})^\top ds",
            f"α_t = exp(A ∫a),  {'m_t = ∫ α_t α_s⁻¹ c_s ds,  ' * shifted}σ_t σ_tᵀ = ∫ n_s α_t α_s⁻¹ N (α_t α_s⁻¹)ᵀ ds",
        )
        return [law, motion, moments]

    def formulas(self) -> list[Formula]:
        change = [Formula("z_i", "z_i", self.change.forward.subs(self.change.x, sp.Symbol("x_i")))] * self.is_image
        formulas = [*change, Formula("a_t", "a_t", self.rate), Formula("n_t", "n_t", self.noise_rate)]
        if self.is_isotropic and (moments := self.schedules().closed_form()) is not None:
            variance = moments.covariance[0] * sp.Symbol("N")
            formulas += [
                Formula(r"\alpha_t", "α_t", moments.signal[0]),
                Formula(r"\sigma_t \sigma_t^\top", "σ_t σ_tᵀ", variance),
            ]
        return formulas

    def reference(self) -> Reference:
        return mixture_reference(self.is_image, bool(self.forcing))


def _affine_fit(values: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Values at `_POINTS` as gain · z + level + rest. Parts that are only rounding error are zero."""
    if not np.isfinite(values).all():
        raise NotSeparable("the drift is not finite on the whole space")
    gain, level = np.polyfit(_POINTS, values, 1)
    parts = gain, level, values - gain * _POINTS - level
    gain, level, rest = (part * (np.abs(part).max() > 1e-12 * np.abs(values).max()) for part in parts)
    return float(f"{gain:.14g}"), float(f"{level:.14g}"), rest


def _exact(number: float) -> sp.Rational:
    return rational(float(f"{number:.15g}"))
