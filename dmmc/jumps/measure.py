"""`JumpMeasure`: a declared jump density as components that can each be drawn."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import sympy as sp

from dmmc.calculus.roots import roots
from dmmc.jumps.audit import Assurance, audit
from dmmc.jumps.envelope import bound, tabulated_shapes
from dmmc.jumps.probes import CUTOFF, Probes, Unsupported, dice_in, thrown
from dmmc.jumps.shapes import Shape, exact_shapes, norm
from dmmc.jumps.singular import Singular, singular
from dmmc.jumps.terms import Chart, Term, product, split
from dmmc.language.generator import Generator
from dmmc.language.spaces import Continuous
from dmmc.language.symbols import Parameter

_GOOD_ENOUGH, _HOPELESS = 0.2, 1e-3


@dataclass(frozen=True)
class Component:
    """Candidates come at `rate`, with the displacement `draw`, and are taken with the chance `acceptance` of it.

    If the component is `singular`, that covers the jumps above `CUTOFF`.
    """

    term: Term
    shape: Shape
    bound: sp.Expr
    efficiency: float
    singular: Singular | None = None
    assurance: Assurance = field(default_factory=Assurance)

    @property
    def rate(self) -> sp.Expr:
        return self.shape.mass * self.bound * self.assurance.margin

    @property
    def acceptance(self) -> sp.Expr:
        return self.shape.rest / (self.bound * self.assurance.margin)

    @property
    def drawn(self) -> Term:
        """The part of the term that candidates stand for."""
        large = [norm(self.term.free) > CUTOFF] if self.singular else []
        return self.term._replace(factors=(*self.term.factors, *large))

    @property
    def density(self) -> sp.Expr:
        return self.drawn.density

    @property
    def is_exact(self) -> bool:
        return bool(self.shape.rest == 1)


class JumpMeasure:
    """The jumps of a generator on a continuous space, in whichever chart suits them. It may have no component."""

    def __init__(self, generator: Generator) -> None:
        assert isinstance(generator.space, Continuous)
        self.space, self.compensated = generator.space, generator.compensated
        self.probes = Probes(generator.space, generator.end_time)
        self.zs = self.probes.zs
        options: list[tuple[Chart, list[Component]]] = []
        failure = None
        for chart in [Chart()] + [Chart(logarithmic=True)] * self.space.is_orthant:
            try:
                terms = split(generator.jump, chart, self.probes)
                options.append((chart, [self._component(term, chart, tabulate=not options) for term in terms]))
            except Unsupported as error:
                failure = failure or error
        if not options:
            raise failure or AssertionError
        self.chart, components = min(options, key=lambda option: self._awkwardness(*option))
        self.components = [component if component.is_exact else self._audited(component) for component in components]
        self.singulars = [c.singular for c in self.components if c.singular is not None]
        self._check_small_jumps_add_up()

    def depends_on_state(self, *expressions: sp.Basic) -> bool:
        return bool(sp.Tuple(*expressions).has(*self.space.xs))

    @property
    def is_invariant(self) -> bool:
        """Whether every state has the same jumps."""
        return not any(self.depends_on_state(c.term.density, *c.term.displacement) for c in self.components)

    def way_back(self, term: Term, chart: Chart) -> tuple[tuple[sp.Expr, ...], sp.Expr]:
        """For a jump of a fixed size that depends on the state: z to the y that it comes from, and |dy/dx|."""
        sources = []
        for x, y, z in zip(self.space.xs, self.space.ys, term.displacement, strict=True):
            alone = not term.free and not z.has(*set(self.space.xs) - {x})
            found = roots(chart.moved(y, z.xreplace({x: y})) - x, y) if alone else None
            if found is None or len(found) != 1:
                raise Unsupported(
                    "a DiracDelta whose jump depends on the state must move each coordinate by an invertible map of "
                    "its own. A reset to one point leaves x_t with no density; give it a small width"
                )
            if self.space.period and not self.probes.equal(found[0].value.diff(x) ** 2, 1):
                raise Unsupported(
                    "on a torus a DiracDelta must shift or mirror each coordinate, since a map that stretches it is "
                    "not one-to-one after wrapping. Give it a small width"
                )
            sources.append(found[0].value)
        pairs = list(zip(self.space.xs, sources, strict=True))
        return tuple(chart.gap(x, y) for x, y in pairs), sp.Abs(sp.Mul(*(y.diff(x) for x, y in pairs)))

    @functools.cached_property
    def drift(self) -> sp.Matrix:
        """What to add to the declared drift, once jumps are uncompensated and the small ones are left out.

        Where its integral has no cheaper form, it holds dice and is right on average.
        """
        drift = sp.zeros(len(self.zs), 1)
        for component in self.components:
            if (part := component.singular) is not None:
                curvature = part.small_covariance().diagonal().T * int(self.chart.logarithmic) / 2
                drift += self._stretch * (part.small_drift(self.compensated, self.probes) + curvature)
            elif self.compensated:
                drift -= self._compensation(component)
        return drift

    @functools.cached_property
    def diffusion(self) -> sp.Matrix:
        """What stands in for the jumps below the cutoff."""
        small = sum((part.small_covariance() for part in self.singulars), sp.zeros(len(self.zs)))
        return self._stretch * small * self._stretch

    @property
    def _stretch(self) -> sp.Matrix:
        return sp.diag(*map(self.chart.stretch, self.space.xs))

    def _component(self, term: Term, chart: Chart, tabulate: bool) -> Component:
        if self.depends_on_state(*term.displacement):
            self.way_back(term, chart)
        if (part := singular(term, self.probes)) is not None:
            if chart.logarithmic and self.compensated:
                raise Unsupported("small jumps are compensated in x, not in log x")
            shapes = iter([part.shape()])
        else:
            exact = sorted(exact_shapes(term, self.probes), key=lambda shape: shape.rest != 1)
            # Tables are slow to fit, so log x gets them only if that frees the kernel of the state, or x has failed.
            worthwhile = tabulate or not self.depends_on_state(term.density)
            shapes = itertools.chain(exact, tabulated_shapes(term, chart, self.probes) if worthwhile else ())
        best = None
        for shape in shapes:
            found = Component(term, shape, *bound(shape, self.probes), part)
            best = found if best is None or found.is_exact or found.efficiency > best.efficiency else best
            if best.is_exact or best.efficiency > _GOOD_ENOUGH:
                break
        if best is None or best.efficiency < _HOPELESS:
            raise Unsupported(
                f"the jump density {term.density}, in z = y − x, cannot be drawn: it has no finite mass, or rejection "
                f"would keep under {_HOPELESS:g} of its draws. Write it as a Gaussian, Laplace, uniform or "
                "power-law density of the right place and size, times a bounded factor"
            )
        return best

    def _audited(self, component: Component) -> Component:
        assurance = audit(component.drawn, component.shape, component.bound, self.chart, self.probes)
        return replace(component, assurance=assurance)

    def _awkwardness(self, chart: Chart, components: list[Component]) -> tuple[float, ...]:
        """Without jumps, the logarithm wins: it is the chart that an exact law needs."""
        return (
            sum(self.depends_on_state(*c.term.displacement) for c in components),
            sum(not c.is_exact for c in components),
            sum(self.depends_on_state(*c.shape.draw.values()) for c in components),
            -sum(c.efficiency for c in components),
            not chart.logarithmic,
        )

    def _check_small_jumps_add_up(self) -> None:
        parts = [part.lopsidedness() for part in self.singulars if part.rest != 1]
        for entries in zip(*parts, strict=True) if not self.compensated else ():
            values = np.array([self.probes.values(entry)[self.probes.moderate] for entry in entries])
            if (np.abs(values.sum(axis=0)) > 1e-5 * (1 + np.abs(values).sum(axis=0))).any():
                raise Unsupported(
                    "the small jumps lean to one side, and add up to an infinite drift. Pass compensated=True"
                )

    def _compensation(self, component: Component) -> sp.Matrix:
        """∫ χ (y − x) k dy."""
        term, shape, probes = component.term, component.shape, self.probes
        step = [self.chart.moved(x, z) - x for x, z in zip(self.space.xs, term.displacement, strict=True)]
        parts = sp.Matrix([product([entry, shape.rest, norm(step) < 1]) for entry in step])
        if not term.free:
            return shape.mass * parts
        mirror = {z: -z for z in term.free}
        if probes.equal(term.density, term.density.xreplace(mirror)) and all(e == -e.xreplace(mirror) for e in step):
            return 0 * parts
        if sp.Tuple(parts, *shape.draw.values()).has(*probes.states):
            return shape.mass * parts.xreplace(shape.draw)
        from scipy.stats import qmc  # slow to import

        dice = dice_in(*shape.draw.values())
        throws = thrown(dice, qmc.Sobol(len(dice), seed=0).random_base2(19).T + 2.0**-31)
        drawn = {z: probes.values(value, throws) for z, value in shape.draw.items()}
        return shape.mass * sp.Matrix([Parameter("compensation", float(probes.values(e, drawn).mean())) for e in parts])
