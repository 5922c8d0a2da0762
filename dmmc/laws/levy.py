"""Rule: affine drift, state-free diffusion, and jumps that are the same from every state.

Then x_t is a Gaussian, plus finitely many jumps that the drift carries along, plus α-stable parts.
"""

from __future__ import annotations

from typing import NamedTuple

import sympy as sp

from dmmc.jumps.probes import CUTOFF, dice_in
from dmmc.jumps.singular import Singular
from dmmc.language.generator import Generator
from dmmc.language.symbols import t
from dmmc.laws.base import Formula, NoMatch, Statement
from dmmc.laws.flow import LinearFlow
from dmmc.laws.gaussian import GaussianLaw
from dmmc.laws.sampled import SampledLaw


class StablePart(NamedTuple):
    """Isotropic on its `axes`, with the characteristic function exp(−S |ξ|^α). S is the shift of `flow`."""

    axes: tuple[int, ...]
    index: sp.Expr
    flow: LinearFlow


class LevyLaw(SampledLaw):
    def __init__(self, generator: Generator) -> None:
        super().__init__(generator)
        jumps, space = self.jumps, self.space
        if not jumps.is_invariant:
            raise NoMatch("the jumps depend on the state")
        if generator.jump == 0 and not space.period:
            raise NoMatch("")
        if any(part.rest != 1 or part.index.has(t) for part in jumps.singulars):
            raise NoMatch("the small jumps are not those of a symmetric stable law")
        if dice_in(jumps.drift):
            raise NoMatch("the compensator has no closed form")
        self.motion = GaussianLaw(generator.without_jumps(jumps.drift.subs(CUTOFF, 0)))
        charts = [jumps.chart.gap(sp.Integer(jumps.chart.logarithmic), x) for x in space.xs]
        if [change.forward for change in self.motion.changes] != charts:
            raise NoMatch("the jumps and the motion between them are not linear in the same coordinate")
        self.stable = [self._stable(part) for part in jumps.singulars]
        self.finite = [component for component in jumps.components if component.singular is None]
        self.rule = (
            "The drift is affine, and neither diffusion nor jumps depend on the state, so the forward process is "
            f"drawn exactly. Training uses a density-free loss.{self.samplers()}"
        )

    def _stable(self, part: Singular) -> StablePart:
        slope, zs, index, size = self.motion.flow.slope, self.jumps.zs, part.index, part.size
        axes = tuple(map(zs.index, part.term.free))
        decay = slope[axes[0], axes[0]]
        straight = all(
            entry == (z if z in part.term.free else 0) for entry, z in zip(part.term.displacement, zs, strict=True)
        )
        if not straight or any(slope[:, j] != decay * sp.eye(len(zs))[:, j] for j in axes):
            raise NoMatch("the drift distorts the stable jumps")
        unit = (
            index * 2 ** (index - 1) * sp.gamma((size + index) / 2) / sp.gamma(1 - index / 2) / sp.sqrt(sp.pi) ** size
        )
        rates = (sp.ImmutableMatrix([entry]) for entry in (index * decay, part.strength / unit, 0))
        return StablePart(axes, index, LinearFlow(next(rates), next(rates), next(rates), self.generator.end_time))

    def statements(self) -> list[Statement]:
        z, flow = "z" if self.motion.is_image else "x", self.motion.flow
        parts = [(rf"\alpha_t {z}_0", f"α_t {z}_0")]
        parts += [("m_t", "m_t")] * any(entry != 0 for entry in flow.forcing)
        parts += [(r"\sigma_t \varepsilon", "σ_t ε")] * any(entry != 0 for entry in flow.noise)
        parts += [(r"\sum_{\tau_i \le t} \alpha_t \alpha_{\tau_i}^{-1} \Delta_i", "Σ α_t α_τᵢ⁻¹ Δᵢ")] * bool(
            self.finite
        )
        parts += [(rf"\zeta_{{{i + 1}}}", f"ζ_{i + 1}") for i in range(len(self.stable))]
        latex, text = (" + ".join(side) for side in zip(*parts, strict=True))
        wrapped = bool(self.space.period)
        statements = [
            Statement(
                f"{z}_t = {latex}" + r", \quad \text{wrapped}" * wrapped, f"{z}_t = {text}" + ",  wrapped" * wrapped
            )
        ]
        if self.finite:
            statements.append(
                Statement(
                    r"(\tau_i, \Delta_i) \text{ a Poisson process of intensity } k",
                    "(τᵢ, Δᵢ) a Poisson process of intensity k",
                )
            )
        if self.stable:
            statements.append(
                Statement(
                    r"\mathbb{E}\, e^{i \omega \cdot \zeta_j} = e^{-S_j |\omega|^{a_j}}",
                    "E exp(i ω·ζ_j) = exp(−S_j |ω|^a_j)",
                )
            )
        return statements + self.motion.statements()[1:]

    def formulas(self) -> list[Formula]:
        formulas = self.motion.formulas() + self.total_rate()
        for j, part in enumerate(self.stable, start=1):
            moments = part.flow.closed_form()
            assert moments is not None
            formulas += [Formula(f"a_{{{j}}}", f"a_{j}", part.index), Formula(f"S_{{{j}}}", f"S_{j}", moments.shift[0])]
        return formulas

    def _from_neutral(self) -> str:
        return super()._from_neutral() + " (a stable law)" * bool(self.stable and not self.finite)
