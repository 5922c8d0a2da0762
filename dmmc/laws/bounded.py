"""What the rules for diffusions with walls share: reading coefficients off the terms, and testing a form."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import shortest, with_stand_ins
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.probing import Points
from dmmc.language.symbols import t
from dmmc.laws.base import Formula, NoMatch
from dmmc.laws.flow import LinearFlow
from dmmc.laws.matching import matching_points
from dmmc.laws.sampled import SampledLaw


class BoundedLaw(SampledLaw):
    """A rule proposes a generator whose law it knows, and requires the declared terms to equal that one's."""

    flow: LinearFlow

    def __init__(self, generator: Generator) -> None:
        if generator.jump != 0:
            raise NoMatch("")
        super().__init__(generator)

    def of_one_coordinate(self) -> BoundedLaw | None:
        """The law on a scalar space, if each coordinate of a vector follows that same one independently."""
        generator, scalar = self.generator, self.space.scalar()
        if self.space.d is None or not generator.diffusion.is_diagonal():
            return None
        terms = {
            sp.Tuple(generator.drift[i], generator.diffusion[i, i]).xreplace({x: scalar.x})
            for i, x in enumerate(self.space.xs)
        }
        if len(terms) > 1 or (shared := terms.pop()).has(*self.space.xs):
            return None
        return type(self)(Generator(scalar, shared[0], shared[1], horizon=generator.horizon))

    @functools.cached_property
    def _points(self) -> Points:
        return matching_points(self.space, self.generator.end_time)

    def values(self, expr: sp.Expr) -> np.ndarray:
        return evaluate(with_stand_ins(sp.S(expr)), {s: v for s, v in self._points.items() if s == t or expr.has(s)})

    def require(self, declared: Sequence[sp.Expr], form: Sequence[sp.Expr], reason: str) -> None:
        for first, second in zip(declared, form, strict=True):
            if first != second:
                a, b = self.values(first), self.values(sp.S(second))
                if not np.allclose(a, b, rtol=1e-9, atol=1e-11 * np.median(np.abs(b))):
                    raise NoMatch(reason)

    def at(self, expr: sp.Expr, state: Sequence[sp.Expr] | None = None) -> sp.Expr:
        """`expr` at a state, by default the neutral one."""
        state = state or [self.space.neutral] * len(self.space.xs)
        return shortest(expr.xreplace(dict(zip(self.space.xs, state, strict=True))))

    def shape(self, inflow: sp.Expr, noise: sp.Expr) -> sp.Expr:
        """Twice the drift off a wall over the slope of D there. The laws need it constant and positive."""
        ratio = shortest(2 * inflow / noise)
        if ratio.has(t):
            loudest = self._points[t][np.nan_to_num(self.values(noise)).argsort()[-8]]
            ratio = ratio.subs(t, sp.Rational(loudest))
        if not (self.values(ratio) > 1e-9).all():
            raise NoMatch("the drift does not lift the process off a wall")
        return ratio

    def diagonal_flow(
        self, slopes: Sequence[sp.Expr], forcing: Sequence[sp.Expr], noise: Sequence[sp.Expr]
    ) -> LinearFlow:
        parts = sp.diag(*slopes), sp.Matrix(forcing), sp.diag(*noise)
        slope, column, spread = map(sp.ImmutableMatrix, parts)
        return LinearFlow(slope, column, spread, self.generator.end_time)

    def per_coordinate(self, latex: str, text: str, entries: Sequence[sp.Expr]) -> Formula:
        return Formula(latex, text, entries[0] if len(set(entries)) == 1 else sp.ImmutableMatrix(entries))
