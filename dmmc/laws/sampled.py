"""What the laws that are known by their samples alone have in common. They train with a density-free loss."""

from __future__ import annotations

import functools

import sympy as sp

from dmmc.jumps.measure import JumpMeasure
from dmmc.jumps.probes import Unsupported
from dmmc.language.generator import Generator
from dmmc.language.spaces import Continuous
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.stationary import Stationary, stationary_law


@functools.lru_cache(maxsize=8)  # one rule after another asks
def _jumps_of(generator: Generator) -> JumpMeasure:
    return JumpMeasure(generator)


class SampledLaw(Transition):
    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator.space, Continuous):
            raise NoMatch("")
        self.generator, self.space = generator, generator.space
        try:
            self.jumps = _jumps_of(generator)
        except Unsupported as reason:
            raise NoMatch(str(reason)) from None

    @functools.cached_property
    def stationary(self) -> Stationary | None:
        return stationary_law(self.generator, self.jumps)

    def samplers(self) -> str:
        """A sentence on how the jumps are drawn."""
        kinds = {f"{c.shape.name} ({'exactly' if c.is_exact else 'by rejection'})": 0 for c in self.jumps.components}
        return f" Jumps are drawn from laws of these kinds: {', '.join(kinds)}." * bool(kinds)

    def total_rate(self) -> list[Formula]:
        """Of the finitely many jumps, where it has a closed form."""
        finite = [component for component in self.jumps.components if component.singular is None]
        known = finite and all(component.is_exact for component in finite)
        return [Formula("R", "R", sp.Add(*(component.rate for component in finite)))] * bool(known)

    def reference(self) -> Reference:
        calibrated = (
            "The forward process, run to the horizon from a mixture fitted to the data. Before any data is seen, "
        )
        proviso = ", which serves only if the process has forgotten its start."
        definition = Statement(
            r"q_0(x) = \int p_T(x \mid x_0)\, \hat p_0(x_0)\, dx_0", "q_0(x) = ∫ p_T(x | x_0) p̂_0(x_0) dx_0"
        )
        law = self.stationary
        if law is None:
            return Reference(f"{calibrated}{self._from_neutral()}{proviso}", definition)
        if law.is_uniform:
            return Reference(f"{calibrated}the uniform law, stationary since {law.reason}{proviso}", definition)
        score = law.score[0] if self.space.d is None else law.score
        formula = (
            Formula(r"\nabla \log \pi", "∇log π", score)
            if law.log_density is None
            else Formula(r"\log \pi + \mathrm{const}", "log π + const", law.log_density)
        )
        rule = f"{calibrated}the law π, which is stationary since {law.reason}{proviso}"
        return Reference(rule, definition, formulas=[formula])

    def _from_neutral(self) -> str:
        return f"its law at the horizon from x = {self.space.neutral}"
