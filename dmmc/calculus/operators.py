"""L, L*, Γ*, the time reversal and the Doob transform, each as a local part plus a jump integral."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy as sp

from dmmc.calculus.discrete_kernel import DiscreteKernel
from dmmc.calculus.jump_integral import merged
from dmmc.calculus.kernel import ContinuousKernel, Kernel, NoJumps
from dmmc.calculus.rewrites import log_derivative, replaced, tidy, where
from dmmc.language.generator import Generator
from dmmc.language.spaces import Continuous, Discrete, Simplex

Vector = Sequence[sp.Expr]


class Triplet(NamedTuple):
    """A generator's terms: scalars on a scalar space; a column, a matrix and a scalar on a vector one."""

    drift: Any
    diffusion: Any
    jump: sp.Expr


class Operators:
    """The calculus of one generator. Arguments are exact scalar expressions in its coordinates and time."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.kernel = _kernel(generator)
        # A discrete space has no direction to differentiate in, so its local parts are empty sums.
        self.xs = generator.space.free_xs if isinstance(generator.space, Continuous) else ()
        self.axes = range(len(self.xs))
        self.drift, self.diffusion = map(generator.space.in_free_coordinates, (generator.drift, generator.diffusion))

    def forward(self, f: sp.Expr) -> sp.Expr:
        """L f = b·∇f + ½ D:∇²f + ∫ (f(y) − f(x) − χ (y−x)·∇f) k(x→y) dy, the transform by h = 1."""
        return self.doob(sp.S.One, f)

    def doob(self, h: sp.Expr, f: sp.Expr, rate: sp.Expr | None = None) -> sp.Expr:
        """L(hf)/h − rate·f. With the default rate Lh/h, b gains D∇log h and k the factor h(y)/h(x)."""
        gradient = self.gradient(f)
        drift = [tidy(self.drift[i]) + self.times_diffusion(self.score(h), i) for i in self.axes]
        local = dot(drift, gradient) + self.contract(f.diff, sp.S.Half)
        jumps = self.kernel.integral(outgoing=self.change(f) * self.ratio(h) - self._small_step(gradient))
        return local + jumps + (0 if rate is None else (self.forward(h) / h - rate) * f)

    def adjoint(self, g: sp.Expr) -> sp.Expr:
        """L* g = −∇·(b̃ g) + ½ ∇²:(D g) + ∫ (k(y→x) g(y) − k(x→y) g(x)) dy."""
        local = self.contract(g.diff, sp.S.Half) + dot(self._reversed_drift, self.gradient(g))
        return local + self._local_gain * g + self._jump_adjoint(g)

    def carre_du_champ(self, u: sp.Expr, f: sp.Expr) -> sp.Expr:
        """Γ*(u, f) = ∇u·D∇f + ∫ (u(y) − u(x)) (f(y) − f(x)) k(y→x) dy − (L*1) u f."""
        jumps = self.jumps_and_gain(-u * f, incoming=self.change(u) * self.change(f))
        return self.bilinear(self.gradient(u), self.gradient(f)) + jumps

    def backward(self, phi: sp.Expr) -> Triplet:
        """The terms of K f = L* f + Γ*(φ, f)/φ, compensated if the forward generator is."""
        space, score, ratio = self.generator.space, self.score(phi), self.ratio(phi)
        drift = sp.zeros(len(space.xs), 1)
        for i in self.axes:
            step = self._small_step([sp.Integer(i == j) for j in self.axes])
            compensation = self.kernel.integral(outgoing=step, incoming=step * ratio)
            drift[i] = self._reversed_drift[i] + self.times_diffusion(score, i) + compensation
        if isinstance(space, Simplex):
            drift[-1] = -sp.Add(*drift)
        jump = replaced(self.kernel.incoming_rate * ratio, dict(zip(self.kernel.ys, space.ys, strict=True)))
        if space.d is None:
            return Triplet(drift[0], self.diffusion[0], jump)
        return Triplet(sp.ImmutableMatrix(drift), self.generator.diffusion, jump)

    def gap(self, phi: sp.Expr, p: sp.Expr, f: sp.Expr) -> sp.Expr:
        """K f − L̃ f = Γ̃(η, f)/η with η = φ/p. Γ̃ belongs to the reversal L̃, and is not Γ*."""
        jumps = self.kernel.integral(incoming=(self.ratio(phi) - self.ratio(p)) * self.change(f))
        return self.bilinear(self.score_error(phi, p), self.gradient(f)) + jumps

    def gradient(self, f: sp.Expr) -> Vector:
        return [f.diff(x) for x in self.xs]

    def score(self, phi: sp.Expr) -> Vector:
        return [log_derivative(phi, x) for x in self.xs]

    def score_error(self, phi: sp.Expr, p: sp.Expr) -> Vector:
        return [model - true for model, true in zip(self.score(phi), self.score(p), strict=True)]

    def change(self, f: sp.Expr) -> sp.Expr:
        return self.kernel.at_target(f) - f

    def ratio(self, phi: sp.Expr) -> sp.Expr:
        return self.kernel.at_target(phi) / phi

    def times_diffusion(self, v: Vector, row: int) -> sp.Expr:
        return dot(self._row(row), v)

    def bilinear(self, u: Vector, v: Vector) -> sp.Expr:
        """u·Dv."""
        return sp.Add(*(entry * (u[i] * v[j] + int(i != j) * u[j] * v[i]) for i, j, entry in self._entries))

    def contract(self, matrix: Callable[[sp.Symbol, sp.Symbol], sp.Expr], scale: Any = 1) -> sp.Expr:
        """scale · D:M, for a symmetric M given by its entry for a pair of coordinates."""
        return sp.Add(
            *(scale * (1 + (i != j)) * entry * matrix(self.xs[i], self.xs[j]) for i, j, entry in self._entries)
        )

    @functools.cached_property
    def divergence(self) -> Vector:
        """(∇·D)_i = Σ_j ∂_j D_ij."""
        return [tidy(self._divergence_of(self._row(i))) for i in self.axes]

    def jumps_and_gain(self, factor: sp.Expr, outgoing: sp.Expr = sp.S.Zero, incoming: sp.Expr = sp.S.Zero) -> sp.Expr:
        """The kernel's integral of these weights, plus factor · L*1."""
        if not self._jump_gain.has(sp.Integral):
            gain = tidy(self._local_gain + self._jump_gain)
            return self.kernel.integral(outgoing, incoming) + gain * factor
        # L*1 is infinite if jumps arrive from everywhere, as in a reset; under one integral that cancels.
        jumps = self.kernel.integral(outgoing - factor, incoming + factor)
        return merged(jumps + self._compensation(sp.S.One, factor)) + self._local_gain * factor

    @functools.cached_property
    def _entries(self) -> list[tuple[int, int, sp.Expr]]:
        upper = ((i, j, self.diffusion[i, j]) for i in self.axes for j in self.axes[i:])
        return [(i, j, tidy(entry)) for i, j, entry in upper if entry != 0]

    @functools.cached_property
    def _reversed_drift(self) -> Vector:
        return [tidy(self.divergence[i] - self.drift[i]) for i in self.axes]

    @functools.cached_property
    def _local_gain(self) -> sp.Expr:
        """What drift and diffusion contribute to L*1."""
        return tidy(self._divergence_of([self.divergence[i] / 2 - self.drift[i] for i in self.axes]))

    @functools.cached_property
    def _jump_gain(self) -> sp.Expr:
        return self._jump_adjoint(sp.S.One)

    def _row(self, i: int) -> Vector:
        return [self.diffusion[i, j] for j in self.axes]

    def _jump_adjoint(self, g: sp.Expr) -> sp.Expr:
        jumps = self.kernel.integral(outgoing=-g, incoming=self.kernel.at_target(g))
        return merged(jumps + self._compensation(g))

    def _compensation(self, g: sp.Expr, factor: sp.Expr = sp.S.One) -> sp.Expr:
        """factor · ∇·(g ∫ χ (y−x) k dy), with the factor under the integrals, so that they can merge."""
        if not self.generator.compensated:
            return sp.S.Zero
        constant = sp.Dummy()
        steps = [self._small_step([constant * g * int(i == j) for j in self.axes]) for i in self.axes]
        return replaced(self._divergence_of(map(self.kernel.integral, steps)), {constant: factor})

    def _small_step(self, v: Vector) -> sp.Expr:
        """χ (y−x)·v."""
        if not self.generator.compensated:
            return sp.S.Zero
        z = [y - x for x, y in zip(self.xs, self.kernel.ys, strict=True)]
        return where(sp.sqrt(dot(z, z)) < 1, sp.S.One) * dot(z, v)

    def _divergence_of(self, field: Iterable[sp.Expr]) -> sp.Expr:
        return sp.Add(*(entry.diff(x) for entry, x in zip(field, self.xs, strict=True) if entry.has(x)))


def dot(u: Iterable[sp.Expr], v: Iterable[sp.Expr]) -> sp.Expr:
    return sp.Add(*(a * b for a, b in zip(u, v, strict=True)))


def _kernel(generator: Generator) -> Kernel:
    space, jump = generator.space, generator.jump
    if jump == 0:
        return NoJumps(space, jump)
    if isinstance(space, Discrete):
        return DiscreteKernel(space, jump)
    assert isinstance(space, Continuous)
    return ContinuousKernel(space, jump)
