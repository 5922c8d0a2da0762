"""A generator on a continuous space as kernels see it: a motion between jumps, and jumps that can be drawn.

Jumps below a cutoff are replaced by their mean and covariance. The cutoff never depends on the state, so what
results is again a generator, whose reversal is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Matrix, Vector
from dmmc.ir.nodes import Dice, Node, lift, named
from dmmc.ir.program import Site
from dmmc.jumps.measure import Component
from dmmc.jumps.probes import CUTOFF, dice_in
from dmmc.jumps.shapes import sphere_area
from dmmc.language.probing import Terms
from dmmc.language.symbols import t, written_out
from dmmc.language.walls import walls_of
from dmmc.laws.sampled import SampledLaw
from dmmc.lower.expressions import Lowering, parameter_nodes
from dmmc.schemes.common import Clock
from dmmc.schemes.sites import Sites

_BEFORE_THE_END = 1 - 2.0**-14
_FINE_CUTOFF = 0.1


class Values(Lowering):
    """Takes formulas as the derivation shows them, with their schedules named, and throws the dice in them."""

    def __init__(self, bindings: Mapping[sp.Symbol, Node], dice: Dice | None) -> None:
        super().__init__(bindings)
        self._bindings, self._dice = dict(bindings), dice

    def with_values(self, more: Mapping[sp.Symbol, Node]) -> Values:
        return Values(self._bindings | dict(more), self._dice)

    def __call__(self, expr: Any) -> Node:
        expr = written_out(sp.S(expr))
        for die in dice_in(expr):
            assert self._dice is not None
            if die not in self.known:
                self.known[die] = self._dice.uniform() if die.is_positive else self._dice.normal()
        for parameter, node in parameter_nodes([expr]).items():
            self.known.setdefault(parameter, node)
        return self.value(expr)

    def each(self, entries: Any) -> Vector:
        return tuple(map(self, entries))


class Dynamics:
    def __init__(self, law: SampledLaw, site: Site) -> None:
        generator, self.jumps, self.sites = law.generator, law.jumps, Sites(site)
        self.space, self.xs, self.size, self.probes = law.space, law.space.xs, len(law.space.xs), law.jumps.probes
        self.drift = written_out(generator.drift + self.jumps.drift)
        self.diffusion = written_out(generator.diffusion + self.jumps.diffusion)
        self.declared = generator
        self.has_diffusion = any(entry != 0 for entry in self.diffusion)
        self.moves = self.has_diffusion or any(entry != 0 for entry in self.drift)
        self.parameters = parameter_nodes([written_out(sp.Tuple(self.drift, self.diffusion, generator.jump))])
        self.end_time = generator.end_time
        near, nearer, last = (self._activity(self.end_time * (1 - gap)) for gap in (1e-9, 1e-12, 0))
        self.singular = not (np.isfinite(last) and nearer <= 1.2 * near + 1e-3)
        terms = Terms(
            self.space, written_out(generator.drift), written_out(generator.diffusion), generator.jump, self.end_time
        )
        self.walls = walls_of(terms, self.space)
        # Small jumps that stand in as a diffusion meet the walls too.
        noisy = (wall for wall in self.walls if wall.reflects or self.jumps.singulars)
        self.reflecting = list(noisy) if site.is_bounded else []
        self.clock = Clock(self.end_time, self.end_time * (_BEFORE_THE_END if self.singular else 1))
        # Powers of a tiny cutoff, and rates near a pole, are past float32.
        self.wide = bool(self.jumps.singulars) or self.singular

    @functools.cached_property
    def typical_states(self) -> dict[sp.Symbol, np.ndarray]:
        """States of about unit size, at which choices of pace are made."""
        random, count = np.random.default_rng(0), 24
        sizes = np.resize([0.5, -0.5, 1, -1, 1.5, -1.5], count)
        if self.space.period:
            sizes = float(self.space.period) * (np.arange(count) + 0.5) / count
        if (site := self.sites.site).is_bounded:
            sizes = site.lower + (site.upper - site.lower) * (np.arange(count) + 0.5) / count
        states = np.array([random.permutation(np.abs(sizes) if site.is_orthant else sizes) for _ in self.xs])
        return dict(zip(self.xs, states / states.sum(axis=0) if site.simplex else states, strict=True))

    def typical(self, expr: sp.Expr, times: Any) -> np.ndarray:
        """The mean of |`expr`| over the typical states, at each of `times`."""
        times = np.atleast_1d(times)
        given = self.typical_states | {t: times[:, None], CUTOFF: 1.0} | dict.fromkeys(dice_in(expr), 0.5)
        values = np.abs(self.probes.values(expr, given))
        return np.broadcast_to(values, (len(times), len(self.typical_states[self.xs[0]]))).mean(axis=1)

    def _activity(self, time: float) -> float:
        rates = [*self.drift, *self.diffusion, *(component.rate for component in self.jumps.components)]
        return float(sum(self.typical(rate, time)[0] for rate in rates))

    @functools.cached_property
    def logarithmic(self) -> tuple[bool, ...]:
        """Whether each coordinate moves in log x: it does if its drift and noise vanish like x at the wall."""
        if not self.space.is_orthant:
            return (False,) * self.size

        def bounded(ratio: sp.Expr, x: sp.Symbol) -> bool:
            near, nearer = (
                self.typical(ratio.xreplace({x: sp.Float(gap)}), self.end_time / 2) for gap in (1e-9, 1e-18)
            )
            return bool(nearer <= 8 * near + 1e-6)

        return tuple(
            bounded(self.drift[i] / x, x) and bounded(self.diffusion[i, i] / x**2, x) for i, x in enumerate(self.xs)
        )

    @property
    def stretches(self) -> list[sp.Expr]:
        return [x if logarithmic else sp.S.One for x, logarithmic in zip(self.xs, self.logarithmic, strict=True)]

    @functools.cached_property
    def noise(self) -> sp.Matrix:
        """D in the coordinates that steps are taken in."""
        stretches = self.stretches
        return sp.Matrix(
            self.size, self.size, lambda i, j: sp.factor_terms(self.diffusion[i, j] / stretches[i] / stretches[j])
        )

    def noise_at(self, values: Values) -> Matrix:
        return Matrix(self.size, lambda i, j: values(self.noise[i, j]))

    @functools.cached_property
    def flow_drift(self) -> list[sp.Expr]:
        """b − ½∇·D, the part of the probability flow that needs no score."""
        return [drift - self.divergence(self.diffusion.row(i)) / 2 for i, drift in enumerate(self.drift)]

    def in_step_coordinates(self, drift: Sequence[sp.Expr]) -> list[sp.Expr]:
        """By Itô's formula."""
        return [
            sp.Add(*(term / x for term in sp.Add.make_args(entry))) - self.noise[i, i] / 2
            if self.logarithmic[i]
            else entry
            for i, (x, entry) in enumerate(zip(self.xs, drift, strict=True))
        ]

    def divergence(self, field: Sequence[sp.Expr]) -> sp.Expr:
        """On a simplex it is taken in the free coordinates, each of which moves against the last."""
        along = [entry.diff(x) for entry, x in zip(field, self.xs, strict=True)]
        return sp.Add(*along, *(-entry.diff(self.xs[-1]) for entry in field if self.sites.site.simplex))

    @functools.cached_property
    def stiffness(self) -> sp.Expr:
        """The rate at which the drift changes the drift."""
        drift, stretches = self.in_step_coordinates(list(self.drift)), self.stretches
        rows = [
            sp.Add(
                *(
                    sp.Abs(entry.diff(x) * s, evaluate=False)
                    for x, s in zip(self.xs, stretches, strict=True)
                    if entry.has(x)
                )
            )
            for entry in drift
        ]
        return sp.Max(*rows, evaluate=False).replace(sp.DiracDelta, lambda *_: sp.S.Zero)

    @functools.cached_property
    def is_superlinear(self) -> bool:
        near, far = (
            self.typical(self.stiffness.xreplace({x: sp.Float(scale) * x for x in self.xs}), self.end_time / 2)
            for scale in (10, 1000)
        )
        return not self.space.is_bounded and not far <= 4 * near + 1e-6

    def stepped(self, x: Vector, increments: Vector, noise: Matrix) -> Vector:
        """Moves by `increments` in the step coordinates. A step through a wall is mirrored back.

        It comes back along D·normal, the one direction with no flux along the wall, which the reversal shares.
        """
        moved = []
        for value, increment, logarithmic in zip(x, increments, self.logarithmic, strict=True):
            new = value * fn.exp(increment) if logarithmic else value + increment
            moved.append(
                new if logarithmic or not self.space.is_orthant else fn.where(fn.equal(new, 0.0), value, abs(new))
            )
        for wall in self.reflecting if not noise.is_diagonal() else ():
            i, beyond = wall.axis, moved[wall.axis] - float(wall.place)
            push = fn.where((wall.inward * beyond < 0) & (noise[i, i] > 0), 2 * beyond / noise[i, i], 0.0)
            moved = [value - push * noise[j, i] for j, value in enumerate(moved)]
        return self.sites.wrapped(tuple(moved))

    def jumped(self, x: Vector, z: Vector) -> Vector:
        pairs = zip(x, z, strict=True)
        y = tuple(a * fn.exp(b) if self.jumps.chart.logarithmic else a + b for a, b in pairs)
        # A jump past a wall has the rate 0, so it must not be mirrored into one that has a rate.
        return self.sites.wrapped(y) if self.space.period else y

    def at(self, x: Vector, time: Node, cutoff: Node | None = None, dice: Dice | None = None) -> Values:
        bindings = {**dict(zip(self.xs, x, strict=False)), t: time, **self.parameters}
        return Values(bindings | ({} if cutoff is None else {CUTOFF: cutoff}), dice)

    def cutoff(self, duration: Node, time: Node, fewest: float, most: float) -> Node:
        """A size above which a typical site makes `fewest` jumps in `duration`, or up to `most` if that is coarse."""
        size = lift(1e-30)
        for part in self.jumps.singulars:
            points = [tuple(lift(float(values[i])) for values in self.typical_states.values()) for i in range(4)]
            states, latest = ([self.at(point, when) for point in points] for when in (time, self.clock.t))
            scale = part.strength * sphere_area(part.size) / part.base_index
            strength = fn.total(values(scale) for values in states) / 4
            if scale.has(t):
                # A schedule may be silent at `time` and not at others, and no cutoff of 0 would serve those.
                strength = fn.maximum(strength, fn.total(values(scale) for values in latest) / 32)
                usual = float(self.typical(scale, self.end_time * (np.arange(16) + 0.5) / 16).mean())
                strength = fn.where(strength > 0, strength, usual)
            index = fn.total(values(part.base_index) for values in states) / 4
            coarse, fine = (fn.exp(fn.log(duration * strength / count) / index) for count in (fewest, most))
            own = fn.minimum(coarse, _FINE_CUTOFF * float(self.space.period or 1))
            # A kernel that is barely infinite has far fewer jumps than its base, so it can afford a fine cutoff.
            size = fn.maximum(size, fn.maximum(own, fine) if part.base_index == part.index else own)
        return named("cutoff", size, "smaller jumps count as drift and diffusion")

    def throw(self, component: Component, values: Values) -> tuple[Vector, Node]:
        """A candidate's displacement, and the chance that it is taken."""
        drawn = values.with_values(
            dict(zip(component.shape.draw, values.each(component.shape.draw.values()), strict=True))
        )
        return drawn.each(component.term.displacement), drawn(component.acceptance)


def chosen(weights: Sequence[Node], dice: Dice) -> list[Node]:
    """Flags of which exactly one is true, each with a chance in proportion to its weight."""
    if len(weights) == 1:
        return [lift(True)]
    threshold, start, passed = dice.uniform() * fn.total(weights), lift(0.0), [lift(True)]
    for weight in weights[:-1]:
        start = start + weight
        passed.append(start < threshold)
    return [here & ~after for here, after in zip(passed, [*passed[1:], lift(False)], strict=True)]


def select(condition: Node, first: Vector, second: Vector) -> Vector:
    return tuple(fn.where(condition, a, b) for a, b in zip(first, second, strict=True))
