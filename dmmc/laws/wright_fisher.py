"""Rules: Wright–Fisher noise with an affine drift, on a simplex and (Jacobi) on an interval.

On the clock τ, the flow's shift, shares w follow b = (θ − w Σθ)/2 and D = diag w − wwᵀ.
An interval is a simplex of two.
"""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Interval, Simplex
from dmmc.laws.base import Formula, NoMatch, Reference, Statement
from dmmc.laws.bounded import BoundedLaw

MAX_JACOBI_WEIGHT = 100
MAX_WEIGHT = 1000
_DRIFT = "the drift is not that of mutation toward one point, in a fixed ratio to the diffusion"


class WrightFisherLaw(BoundedLaw):
    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator.space, Simplex):
            raise NoMatch("")
        super().__init__(generator)
        x, size = self.space.x, len(self.space.xs)
        form = sp.diag(*x) - x * x.T
        rate = self.at(generator.diffusion[0, 0] / form[0, 0])
        self.require(generator.diffusion, rate * form, "the diffusion is not in proportion to diag(x) − xxᵀ")
        faces = [[sp.Rational(int(i != j), size - 1) for j in range(size)] for i in range(size)]
        self.weights = [self.shape(self.at(b, face), rate) for b, face in zip(generator.drift, faces, strict=True)]
        self.require(generator.drift, rate * (sp.Matrix(self.weights) - sp.Add(*self.weights) * x) / 2, _DRIFT)
        if self.values(sp.Add(*self.weights)).max() > MAX_WEIGHT:
            raise NoMatch(f"the stationary law's weights add up to more than the limit of {MAX_WEIGHT}")
        self.flow = self.diagonal_flow([0], [rate], [0])
        self.rule = (
            "The diffusion is in proportion to diag(x) − xxᵀ and the drift is affine, so the law is a mixture of "
            "Dirichlet laws, and is drawn exactly. Training uses a density-free loss."
        )

    def statements(self) -> list[Statement]:
        return [
            Statement(
                r"x_t \sim \mathrm{Dirichlet}(\theta + N), \quad N \sim \mathrm{Multinomial}(M_{\tau_t}, x_0)",
                "x_t ~ Dirichlet(θ + N),  N ~ Multinomial(M_τ, x_0)",
            ),
            Statement(
                r"M_0 = \infty, \quad m \to m - 1 \text{ at the rate } m \big(m - 1 + \textstyle\sum_i \theta_i\big)/2",
                "M_0 = ∞,  m → m − 1 at the rate m(m − 1 + Σθ)/2",
            ),
        ]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        return [self.per_coordinate(r"\theta", "θ", self.weights), Formula(r"\tau_t", "τ_t", moments.shift[0])]

    def reference(self) -> Reference:
        general = super().reference()
        return Reference(f"{general.rule} The stationary law is Dirichlet(θ).", *general.statements())


class JacobiLaw(BoundedLaw):
    """Each coordinate has its own clock, and its own pair of `weights`: those of the lower wall and the upper."""

    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator.space, Interval):
            raise NoMatch("")
        super().__init__(generator)
        xs, lo, hi, size = self.space.xs, self.space.lower, self.space.upper, len(self.space.xs)
        profiles = [(x - lo) * (hi - x) for x in xs]
        rates = [self.at(generator.diffusion[i, i] / profiles[i]) for i in range(size)]
        form = sp.diag(*(rate * profile for rate, profile in zip(rates, profiles, strict=True)))
        self.require(generator.diffusion, form, "the diffusion is not in proportion to (x − lo)(hi − x)")
        self.weights = []
        for x, drift, rate in zip(xs, generator.drift, rates, strict=True):
            a, c = (
                self.shape(self.at(drift, [end] * size), rate * (other - end)) for end, other in ((lo, hi), (hi, lo))
            )
            self.require([drift], [rate * (a * (hi - x) - c * (x - lo)) / 2], _DRIFT)
            if self.values(a + c).max() > MAX_JACOBI_WEIGHT:
                raise NoMatch(f"the stationary law's weights add up to more than the limit of {MAX_JACOBI_WEIGHT}")
            self.weights.append((a, c))
        self.flow = self.diagonal_flow([0] * size, rates, [0] * size)
        self.rule = (
            "The drift is affine and the diffusion is in proportion to (x − lo)(hi − x), so the law is a series in "
            "the Jacobi polynomials Pₙ, orthonormal under the stationary law π. It is drawn as a mixture of beta laws."
        )

    def statements(self) -> list[Statement]:
        return [
            Statement(
                r"p_t(x \mid x_0) = \pi(x) \sum_{n \ge 0} "
                r"e^{-n (n - 1 + \theta_1 + \theta_2) \tau_t/2} P_n(x) P_n(x_0)",
                "p_t(x | x_0) = π(x) Σ_n exp(−n(n − 1 + θ_1 + θ_2) τ_t/2) P_n(x) P_n(x_0)",
            ),
            Statement(
                r"\pi = \mathrm{Beta}(\theta_1, \theta_2) \text{ on the interval}", "π = Beta(θ_1, θ_2) on the interval"
            ),
        ]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        weights = [self.per_coordinate(rf"\theta_{k + 1}", f"θ_{k + 1}", [w[k] for w in self.weights]) for k in (0, 1)]
        return [*weights, self.per_coordinate(r"\tau_t", "τ_t", list(moments.shift))]
