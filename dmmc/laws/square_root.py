"""Rule: affine drift and D ∝ x, in each coordinate by itself."""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Positive
from dmmc.laws.base import Formula, NoMatch, Statement
from dmmc.laws.bounded import BoundedLaw

MAX_SHAPE = 2000


class SquareRootLaw(BoundedLaw):
    """b = aσ²/2 + kx and D = σ²x, for a constant a in `shapes`. The flow's shift S solves S′ = kS + σ²/2."""

    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator.space, Positive):
            raise NoMatch("")
        super().__init__(generator)
        xs, size = self.space.xs, len(self.space.xs)
        noise = [self.at(entry) for entry in generator.diffusion.diagonal()]
        form = sp.diag(*(rate * x for rate, x in zip(noise, xs, strict=True)))
        self.require(generator.diffusion, form, "the diffusion is not in proportion to x")
        doubled = [entry.xreplace({x: 2 * x}) for entry, x in zip(generator.drift, xs, strict=True)]
        slopes = [self.at(far - near) for near, far in zip(generator.drift, doubled, strict=True)]
        self.shapes = [self.shape(self.at(generator.drift[i]) - slopes[i], noise[i]) for i in range(size)]
        drift = [self.shapes[i] * noise[i] / 2 + slopes[i] * xs[i] for i in range(size)]
        self.require(generator.drift, drift, "the drift is not affine, with its value at 0 in a fixed ratio to D/x")
        if max(self.values(shape).max() for shape in self.shapes) > MAX_SHAPE:
            raise NoMatch(f"2x·b/D at the wall is past the limit of {MAX_SHAPE}")
        self.flow = self.diagonal_flow(slopes, [rate / 2 for rate in noise], [0] * size)
        self.rule = (
            "The drift is affine and the diffusion is in proportion to x, so the law is a scaled non-central χ²."
        )

    def statements(self) -> list[Statement]:
        return [
            Statement(
                r"x_t = \tfrac{1}{2} S_t\, \chi^2_{2a}\big(2 \alpha_t x_0/S_t\big)", "x_t = ½ S_t χ²_2a(2 α_t x_0/S_t)"
            )
        ]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        return [
            self.per_coordinate("a", "a", self.shapes),
            self.per_coordinate(r"\alpha_t", "α_t", list(moments.signal.diagonal())),
            self.per_coordinate("S_t", "S_t", list(moments.shift)),
        ]
