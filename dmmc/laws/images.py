"""Rule: state-free, uncorrelated noise on a torus or between reflecting walls."""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Interval, Torus
from dmmc.laws.base import Formula, NoMatch, Statement
from dmmc.laws.bounded import BoundedLaw


class ImagesLaw(BoundedLaw):
    """A Gaussian, wrapped with this `period`. Walls add its mirror image; a torus allows a state-free drift."""

    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator.space, Torus | Interval):
            raise NoMatch("")
        super().__init__(generator)
        space, size = self.space, len(self.space.xs)
        noise = [self.at(entry) for entry in generator.diffusion.diagonal()]
        drift = [self.at(entry) if space.period else sp.S.Zero for entry in generator.drift]
        self.require(generator.diffusion, sp.diag(*noise), "the noise is correlated, or depends on the state")
        self.require(generator.drift, drift, "a drift bends the sum of images")
        if any(entry == 0 for entry in noise):
            raise NoMatch("a coordinate has no noise")
        self.flow = self.diagonal_flow([0] * size, drift, noise)
        self.period = space.period or 2 * (space.upper - space.lower)
        self.rule = (
            "The diffusion is free of the state, so the law is a Gaussian summed over its images. That sum serves "
            "for a small variance, and its Fourier series for a large one."
        )

    def statements(self) -> list[Statement]:
        shift = " - m_t" * any(entry != 0 for entry in self.flow.forcing)
        mirror = r" + g(x + x_0 - 2\ell)" * (not self.space.period)
        text = f"p_t(x | x_0) = g(x - x_0{shift}){mirror}".replace(r"\ell", "ℓ").replace("-", "−")
        return [
            Statement(rf"p_t(x \mid x_0) = g(x - x_0{shift}){mirror}", text),
            Statement(
                r"g(u) = \sum_{k \in \mathbb{Z}} \mathcal{N}(u + kP;\ 0, v_t) "
                r"= \frac{1}{P} \sum_{k \in \mathbb{Z}} e^{-2\pi^2 k^2 v_t/P^2} \cos\frac{2\pi k u}{P}",
                "g(u) = Σ_k N(u + kP; 0, v_t) = Σ_k exp(−2π²k² v_t/P²) cos(2πku/P)/P",
            ),
        ]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        formulas = [
            self.per_coordinate("v_t", "v_t", list(moments.covariance.diagonal())),
            Formula("P", "P", self.period),
        ]
        formulas += [self.per_coordinate("m_t", "m_t", list(moments.shift))] * any(
            entry != 0 for entry in moments.shift
        )
        return formulas + [Formula(r"\ell", "ℓ", self.space.lower)] * self.space.is_bounded
