"""Terms with infinitely many small jumps: a pure power of the distance above `CUTOFF`, and moments below it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from dmmc.jumps.probes import CUTOFF, Dice, Probes, Unsupported
from dmmc.jumps.shapes import Shape, along_random_ray, norm, sphere_area
from dmmc.jumps.terms import Term, is_condition, product
from dmmc.language.exact import rational
from dmmc.language.symbols import Parameter

# A base needs a positive index to have a finite mass, which a gamma process's own does not give.
_LEAST_INDEX = sp.Rational(1, 4)
_AT_ZERO = sp.Rational(1, 10**9)
_SMOOTH_BELOW = sp.Rational(1, 20)


@dataclass(frozen=True)
class Singular:
    """The density `strength` · |z|^(−d − `index`) · `rest`, where the rest stays finite as z → 0."""

    term: Term
    strength: sp.Expr
    index: sp.Expr
    rest: sp.Expr
    base_index: sp.Expr

    @property
    def size(self) -> int:
        return len(self.term.free)

    def shape(self, index: sp.Expr | None = None) -> Shape:
        """The jumps above the cutoff, drawn from a Pareto law of the kernel's own index or of another."""
        index, dice, radius = self.base_index if index is None else index, Dice(), norm(self.term.free)
        return Shape(
            "power-law",
            self.strength * sphere_area(self.size) * CUTOFF**-index / index,
            along_random_ray(self.term.free, CUTOFF * dice.uniform() ** (-1 / index), dice),
            product([self.strength * radius ** (-self.size - index), radius > CUTOFF]),
            self.rest * radius ** (index - self.index),
        )

    def small_covariance(self) -> sp.Matrix:
        """∫ z zᵀ k over the jumps below the cutoff."""
        if self.rest == 1:
            slopes = sp.Matrix(self.term.displacement).jacobian(self.term.free)
            return self._second_moment * slopes * slopes.T / self.size
        rays = self._rays(self._typical_small)
        return self._second_moment * sum((rest * step * step.T for rest, step in rays), sp.zeros(len(rays[0][1])))

    def small_drift(self, compensated: bool, probes: Probes) -> sp.Matrix:
        """The drift between the jumps above the cutoff, less the declared one."""
        anywhere = sp.Abs(probes.zs[0])
        if self.rest == 1 or all(np.abs(probes.values(entry)).max() < 1e-12 for entry in self._odd(anywhere)):
            return sp.zeros(len(probes.zs), 1)
        scale = self.strength * sphere_area(self.size)
        if compensated:
            return -scale * self._odd_integral(probes)
        # Where the first part diverges it cancels against other terms', so its finite part is what counts.
        near_one = sp.Abs(self.index - 1) < _AT_ZERO
        first = sp.Piecewise((sp.log(CUTOFF), near_one), (CUTOFF ** (1 - self.index) / (1 - self.index), True))
        slope = (self._odd(self._typical_small) - self._odd(_AT_ZERO)) / self._typical_small
        return scale * first * self._odd(_AT_ZERO) + self._second_moment * slope

    def lopsidedness(self) -> sp.Matrix:
        """Unless this sums to zero over the terms, the uncompensated small jumps add up to an infinite drift."""
        return product([self.strength, self.index >= 1]) * self._odd(_AT_ZERO)

    @property
    def _second_moment(self) -> sp.Expr:
        return self.strength * sphere_area(self.size) * CUTOFF ** (2 - self.index) / (2 - self.index)

    @property
    def _typical_small(self) -> sp.Expr:
        """The mean size under z²k, at which one value of the rest is right to second order."""
        return CUTOFF * (2 - self.index) / (3 - self.index)

    def _rays(self, radius: sp.Expr) -> list[tuple[sp.Expr, sp.Matrix]]:
        """The weighted rest, and the displacement per unit of radius, on a rule of degree 5 for the sphere."""
        size, axes = self.size, sp.eye(self.size)
        rule = [(sp.Rational(4 - size, 2 * size * (size + 2)), s * axes[:, i]) for i in range(size) for s in (1, -1)]
        rule += [
            (sp.Rational(1, size * (size + 2)), (a * axes[:, i] + b * axes[:, j]) / sp.sqrt(2))
            for i, j in itertools.combinations(range(size), 2)
            for a, b in itertools.product((1, -1), repeat=2)
        ]
        return [
            (
                weight * self.rest.subs(dict(zip(self.term.free, radius * ray, strict=True)), simultaneous=True),
                sp.Matrix(self.term.displacement).xreplace(dict(zip(self.term.free, ray, strict=True))),
            )
            for weight, ray in rule
        ]

    def _odd(self, radius: sp.Expr) -> sp.Matrix:
        placeholder = sp.Dummy(positive=True)
        rays = self._rays(placeholder)
        total = sum((rest * step for rest, step in rays), sp.zeros(len(rays[0][1]), 1))
        return total.xreplace({placeholder: radius})

    def _odd_integral(self, probes: Probes) -> sp.Matrix:
        """∫ r^−α odd(r) dr from the cutoff to 1. What can be is summed finely here, since it may have edges."""
        radius = sp.Dummy(positive=True)
        integrand = radius ** (1 - self.index) * self._odd(radius)
        top, total = sp.S.One, sp.zeros(len(probes.zs), 1)
        if not integrand.has(*probes.states):
            top, logs = _SMOOTH_BELOW, math.log(_SMOOTH_BELOW) * (np.arange(2**18) + 0.5) / 2**18
            means = [probes.values(entry, {radius: np.exp(logs)}).mean() for entry in integrand]
            total = -sp.log(top) * sp.Matrix([Parameter("compensation", float(mean)) for mean in means])
        for node, weight in zip(*np.polynomial.legendre.leggauss(6), strict=True):
            value = integrand.xreplace({radius: CUTOFF * (top / CUTOFF) ** sp.Float((node + 1) / 2)})
            total += sp.Float(weight / 2) * sp.log(top / CUTOFF) * value
        return total


def singular(term: Term, probes: Probes) -> Singular | None:
    """None if the term has finitely many small jumps."""
    found = _index(term.density, term.free, probes) if term.free else np.array([])
    if not (found > -0.01).any():
        return None
    strength, rest, exponent = [], [], sp.S.Zero
    radius, on_axis = norm(term.free), dict.fromkeys(term.free, sp.S.Zero) | {term.free[0]: sp.S.One}
    for factor in term.factors:
        if not factor.has(*term.free):
            strength.append(factor)
        elif degree := _degree(factor, term.free, probes):
            base, power = factor.as_base_exp()
            exponent += degree * power
            if probes.equal(base, base.xreplace(on_axis) * radius**degree):
                strength.append(factor.xreplace(on_axis))
            else:
                rest.append((base / radius**degree) ** power)
        else:
            rest.append(factor)
    index = -exponent - len(term.free)
    if len(left := _index(product(rest), term.free, probes) + len(term.free)) and np.abs(left).max() > 1e-3:
        extra = rational(round(float(left.max()), 3))
        index, rest = index + extra, [*rest, radius**extra]
    values = probes.values(index)
    if values.max() >= 2:
        raise Unsupported("the kernel has too many small jumps: it must grow slower than |y−x|^(−d−2) near x")
    if product(rest) == 1 and values.min() <= 0:
        raise Unsupported("the kernel has too many large jumps: it must decay faster than |y−x|^−d far from x")
    base_index = index if product(rest) == 1 or values.min() > 0 else sp.Max(index, _LEAST_INDEX)
    return Singular(term, product(strength), index, product(rest), base_index)


def _index(density: sp.Expr, free: tuple[sp.Symbol, ...], probes: Probes) -> np.ndarray:
    """The α in |z|^(−d−α) as z → 0, on each probed ray along which the density is positive."""
    radius = probes.values(norm(free))
    near, nearer = (probes.values(density, {z: probes.points[z] / radius * r for z in free}) for r in (1e-7, 1e-9))
    near, nearer = (np.broadcast_to(values, radius.shape)[probes.moderate] for values in (near, nearer))
    known = (near > 0) & (nearer > 0) & np.isfinite(nearer)
    return np.log10(nearer[known] / near[known]) / 2 - len(free)


def _degree(factor: Any, free: tuple[sp.Symbol, ...], probes: Probes) -> int:
    """1 or 2 for a power of a form in z of that degree, and else 0."""
    if is_condition(factor) or factor.as_base_exp()[1].has(*free):
        return 0
    base = factor.as_base_exp()[0]
    doubled = base.xreplace({z: 2 * z for z in free})
    return next((degree for degree in (1, 2) if probes.equal(doubled, 2**degree * base)), 0)
