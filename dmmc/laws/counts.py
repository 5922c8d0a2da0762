"""Rule: counts whose units each die at a rate μ(t), and arrive at a rate ν(t).

The survivors are binomial and the arrivals Poisson, with α′ = −μα and m′ = ν − μm.
"""

from __future__ import annotations

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import with_stand_ins
from dmmc.language.chain_checks import count_pairs
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.spaces import Counts
from dmmc.language.symbols import t
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.flow import LinearFlow


class CountsLaw(Transition):
    """The flow's entries are m and 1 − α. `moves` are the backward process's values of y − x."""

    rule = "Each unit dies independently, and new ones arrive at a rate that ignores the count."

    def __init__(self, generator: Generator) -> None:
        space, jump = generator.space, generator.jump
        if not isinstance(space, Counts):
            raise NoMatch("")
        self.death, self.birth = (jump.subs({space.x: x, space.y: 1 - x}) for x in (1, 0))
        x, y = count_pairs(jump)
        points = {t: probe_times(generator.end_time, 32 if jump.has(t) else 1)[:, None], space.x: x, space.y: y}
        rate, death, birth = (evaluate(e, points) for e in with_stand_ins(sp.Tuple(jump, self.death, self.birth)))
        if not np.allclose(rate, x * death * (y == x - 1) + birth * (y == x + 1), rtol=1e-11, atol=0):
            raise NoMatch(
                "on Counts the rate must be μ(t)·x to x − 1 plus ν(t) to x + 1. For any other, bound the count and "
                "declare it on dmmc.Finite(n)"
            )
        self.moves = (-1,) * (self.birth != 0) + (1,) * (self.death != 0)
        self.flow = LinearFlow(
            sp.ImmutableMatrix(sp.diag(-self.death, -self.death)),
            sp.ImmutableMatrix([self.birth, self.death]),
            sp.ImmutableMatrix.zeros(2),
            generator.end_time,
        )

    def statements(self) -> list[Statement]:
        latex, text = r"x_t = \mathrm{Binomial}(x_0, \alpha_t)", "x_t = Binomial(x_0, α_t)"
        if self.birth == 0:
            return [Statement(latex, text)]
        return [Statement(rf"{latex} + \mathrm{{Poisson}}(m_t)", f"{text} + Poisson(m_t)")]

    def formulas(self) -> list[Formula]:
        moments = self.flow.closed_form()
        assert moments is not None
        arrivals = [Formula("m_t", "m_t", moments.shift[0])] * (self.birth != 0)
        return [Formula(r"\alpha_t", "α_t", moments.signal[0, 0]), *arrivals]

    def reference(self) -> Reference:
        return Reference(
            "Sampling starts from the data's frequencies, noised to the horizon. Before any data is seen it starts "
            "from the law of a count that began at 0, which serves only if nearly every first unit has died."
        )
