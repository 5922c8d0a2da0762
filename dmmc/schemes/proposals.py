"""Proposed jumps y from a state x, with weights that turn sums over them into integrals against the kernel:

    E Σ outgoing · f(y) = ∫ f(y) k(x→y) dy        E Σ incoming · f(y) = ∫ f(y) k(y→x) dy

A row makes the pair x ± z. The first-order parts of its two terms then cancel in the loss, which small jumps need.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Buffer, Dice, Level, Node, lift, named
from dmmc.ir.ops import Kind
from dmmc.jumps import probes as cloud
from dmmc.jumps.measure import Component
from dmmc.jumps.shapes import Shape, norm
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.dynamics import Dynamics, Values, chosen, select

# Training looks farther out than a stable kernel jumps, or the network would never see its tails.
_FAR_INDEX = sp.Rational(3, 5)
# Below this Bhattacharyya overlap of a kernel's two directions, the logistic loss takes their mean for both.
_LEAST_OVERLAP = 0.05
_BULK_SHARE, _NEARBY_SHARE = 0.35, 0.15

Pins = tuple[sp.Expr, ...]


class Source(NamedTuple):
    """One part of the mixture that z is drawn from. `pins` is z in terms of its free coordinates."""

    pins: Pins
    shape: Shape
    share: Node


class Proposals:
    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics, self.jumps, self.probes = dynamics, dynamics.jumps, dynamics.probes
        self.groups: dict[Pins, list[Component]] = {}
        for component in self.jumps.components:
            self.groups.setdefault(component.term.displacement, []).append(component)
        self.centre, self.spread = (
            [sp.Symbol(f"{name}_{i}", real=True) for i in range(dynamics.size)] for name in ("centre", "spread")
        )

    def kernel(self, name: str, time: Node, cutoff: Node, *, training: bool, logistic: bool) -> Kernel:
        dynamics, dice = self.dynamics, Dice()
        x = dynamics.sites.load("xt")
        bulk = {s: Buffer(s.name, Kind.FLOAT, Level.CONSTANT)[0] for s in self.centre + self.spread}
        here = dynamics.at(x, time, cutoff, dice).with_values(bulk)
        sources = self._sources(here, training)
        picks = chosen([source.share for source in sources], dice)
        z: Vector = ()
        for source, pick in zip(sources, picks, strict=True):
            own = here.each(entry.xreplace(source.shape.draw) for entry in source.pins)
            z = select(pick, own, z) if z else own
        z = tuple(named("z", entry) for entry in z)
        flags = {
            pins: fn.some(p for s, p in zip(sources, picks, strict=True) if s.pins == pins) for pins in self.groups
        }
        flags = dict.fromkeys(flags, lift(True)) if len(flags) == 1 else flags

        back = tuple(-entry for entry in z)
        for pins, members in self.groups.items():
            if self.jumps.depends_on_state(*pins):
                back = select(flags[pins], here.each(self.jumps.way_back(members[0].term, self.jumps.chart)[0]), back)
        targets = [dynamics.jumped(x, z), dynamics.jumped(x, back)]
        given = dict(zip(self.jumps.zs, z, strict=True))
        views = [here.with_values(given), *(dynamics.at(y, time, cutoff).with_values(given) for y in targets)]

        weights: Vector = (lift(0.0),) * 4
        for pins in self.groups:
            own = self._weights(pins, sources, *views)
            if logistic and self._overlap(pins) < _LEAST_OVERLAP:
                own = (0.5 * (own[0] + own[2]), 0.5 * (own[1] + own[3])) * 2
            weights = select(flags[pins], own, weights)
        return self._assembled(name, x, targets, list(weights), wide=dynamics.wide or not self._is_plain(sources))

    def _assembled(self, name: str, x: Vector, targets: list[Vector], weights: list[Node], wide: bool) -> Kernel:
        sites, clock = self.dynamics.sites, self.dynamics.clock
        for side, y in enumerate(targets if not sites.site.period else ()):
            # A target outside the space, or past what any dtype of a network can hold, stands for nothing.
            usable = sites.contains(y) & fn.every((abs(v) < 1e36) & ((v > 1e-36) | (sites.site.lower != 0)) for v in y)
            targets[side] = select(usable, y, x)
            for index in (side, 2 + side):
                weights[index] = fn.where(usable, weights[index], 0.0)
        outputs = (
            row_output("targets", (*targets[0], *targets[1]), x + x),
            row_output("outgoing", tuple(weights[:2])),
            row_output("incoming", tuple(weights[2:])),
        )
        checks = (*(clock.after_zero if name == "propose" else clock.backward), sites.inside("xt"))
        return Kernel(name, "A pair of proposed jumps, and their weights.", outputs, checks, MASK, wide_rows=wide)

    def _mirrored(self, pins: Pins) -> Pins:
        return tuple(-self._flipped(entry) for entry in pins)

    def _flipped(self, expr: sp.Expr) -> sp.Expr:
        return expr.xreplace({z: -z for z in self.jumps.zs})

    def _density(self, pins: Pins) -> sp.Expr:
        return sp.Add(*(component.density for component in self.groups.get(pins, ())))

    def _is_plain(self, sources: Sequence[Source]) -> bool:
        """One exact, even law that every state shares: each weight is then half of its rate."""
        component = self.jumps.components[0]
        if len(sources) > 1 or not (component.is_exact and self.jumps.is_invariant) or self.jumps.chart.logarithmic:
            return False
        pins = component.term.displacement
        return pins == self._mirrored(pins) and self.probes.equal(component.density, self._flipped(component.density))

    def _weights(self, pins: Pins, sources: Sequence[Source], here: Values, ahead: Values, behind: Values) -> Vector:
        """Outgoing at x + z and x − z, then incoming at both, given that z is one of these `pins`."""
        if self._is_plain(sources):
            return (0.5 * here(self.jumps.components[0].rate),) * 4
        mirrored, along = self._mirrored(pins), self._density(pins)
        if self.jumps.depends_on_state(*pins):
            share = fn.total(source.share for source in sources if source.pins == pins)
            volume = self.jumps.way_back(self.groups[pins][0].term, self.jumps.chart)[1]
            return here(along) / share, lift(0.0), lift(0.0), behind(along) * here(volume) / share
        against = self._flipped(self._density(mirrored))
        chance = lift(0.0)
        for source in sources:
            density = source.shape.base / source.shape.mass
            for matches, seen in ((source.pins == pins, density), (source.pins == mirrored, self._flipped(density))):
                if matches:
                    value = here(seen)
                    chance += source.share * fn.where(value > 0, value, 0.0)
        scale = fn.where(chance > 0, 1 / named("chance", chance, "of drawing this pair"), 0.0)
        growth = here(sp.exp(sp.Add(*self.groups[pins][0].term.displacement))) if self.jumps.chart.logarithmic else 1.0
        densities = (here(along), here(against), ahead(against) * growth, behind(along) / growth)
        # Far out in its tail a density may come to ∞/∞ or 0 · ∞, as the logistic one does.
        return tuple(fn.where(density * scale < math.inf, density * scale, 0.0) for density in densities)

    def _sources(self, here: Values, training: bool) -> list[Source]:
        """The kernel's own parts, each with a share by rate and an equal one, then what they would miss."""
        components = self.jumps.components
        rates = [fn.maximum(here(component.shape.mass), 0.0) + 1e-30 for component in components]
        sources = []
        for component, rate in zip(components, rates, strict=True):
            pins, shape, part = component.term.displacement, component.shape, component.singular
            share = 0.5 * (rate / fn.total(rates) + 1 / len(components)) if len(components) > 1 else lift(1.0)
            sources.append(Source(pins, _unscaled(shape), share))
            if part is not None and training and self.probes.sign(part.index - _FAR_INDEX) == 1:
                sources.append(Source(pins, _unscaled(part.shape(_FAR_INDEX)), share))
            if not component.term.free:
                continue
            size = self.probes.values(norm(component.term.free), self.probes.draws(shape.draw))[self.probes.moderate]
            typical = float(np.nanmedian(size))
            # Jumps may arrive from where none leave to, and far out in a tail those from the bulk matter most.
            varies = self.jumps.depends_on_state(*shape.draw.values()) or shape.name == "tabulated"
            if varies and not self.jumps.is_invariant:
                scale = [sp.Float(2 ** round(np.log2(2 * typical)))] * len(component.term.free)
                sources.append(
                    Source(pins, _cauchy(component.term.free, [0] * len(scale), scale), _NEARBY_SHARE * share)
                )
            heavy = part is not None or np.mean(size > 30 * typical) > 2e-4
            if (heavy or (varies and not self.jumps.is_invariant)) and not self.dynamics.space.period:
                sources.append(Source(pins, self._toward_bulk(component), _BULK_SHARE * share))
        whole = fn.total(source.share for source in sources)
        return [source._replace(share=source.share / whole) for source in sources]

    def _toward_bulk(self, component: Component) -> Shape:
        axes, chart = [self.jumps.zs.index(z) for z in component.term.free], self.jumps.chart
        xs, centres = self.dynamics.xs, self.centre
        scales = [self.spread[i] / chart.stretch(centres[i]) for i in axes]
        return _cauchy(component.term.free, [chart.gap(xs[i], centres[i]) for i in axes], scales)

    def _overlap(self, pins: Pins) -> float:
        if self.jumps.depends_on_state(*pins):
            return 0.0
        chart, probes = self.jumps.chart, self.probes
        moved = {x: chart.moved(x, z) for x, z in zip(self.dynamics.xs, pins, strict=True)}
        reverse = self._flipped(self._density(self._mirrored(pins))).xreplace(moved)
        shared = whole = 0.0
        for component in self.groups[pins]:
            drawn = probes.draws(component.shape.draw) or None
            forth, back, weight = (
                np.broadcast_to(probes.values(expr, drawn), probes.points[self.jumps.zs[0]].shape)[probes.moderate]
                for expr in (self._density(pins), reverse, component.shape.mass * component.shape.rest)
            )
            with np.errstate(all="ignore"):
                shared += np.nansum(np.where(forth > 0, weight * np.sqrt(np.minimum(back / forth, 1e6)), 0))
            whole += np.nansum(weight)
        return shared / whole if whole else 0.0


def _unscaled(shape: Shape) -> Shape:
    """Without the factors common to base and mass, so that it is a law even at a state whose own rate is zero."""
    base, mass = (form.args[0].expr if _is_guarded(form) else form for form in (shape.base, shape.mass))
    common = set(sp.Mul.make_args(base)) & set(sp.Mul.make_args(mass))
    base, mass = (sp.Mul(*(f for f in sp.Mul.make_args(form) if f not in common)) for form in (base, mass))
    if _is_guarded(shape.base):
        tests = [test for test in sp.And.make_args(shape.base.args[0].cond) if test.has(*shape.draw)]
        base = sp.Piecewise((base, sp.And(*tests)), (0, True))
    return shape._replace(base=base, mass=mass)


def _is_guarded(expr: sp.Expr) -> bool:
    return isinstance(expr, sp.Piecewise) and len(expr.args) == 2 and expr.args[1].expr == 0


def _cauchy(free: Sequence[sp.Symbol], centre: Sequence[sp.Expr], scale: Sequence[sp.Expr]) -> Shape:
    dice, size = cloud.Dice(), len(free)
    divisor = sp.Abs(dice.normal()) + sp.Float(1e-30)
    axes = list(zip(free, centre, scale, strict=True))
    base = (1 + sp.Add(*(((z - middle) / width) ** 2 for z, middle, width in axes))) ** sp.Rational(-size - 1, 2)
    mass = sp.Mul(*scale) * sp.pi ** sp.Rational(size + 1, 2) / sp.gamma(sp.Rational(size + 1, 2))
    return Shape("Cauchy", mass, {z: middle + width * dice.normal() / divisor for z, middle, width in axes}, base)
