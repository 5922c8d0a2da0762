"""The stationary law of a process on a continuous space, where symmetry or detailed balance gives it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import antiderivative, shortest
from dmmc.jumps.measure import JumpMeasure
from dmmc.language.generator import Generator
from dmmc.language.spaces import Simplex
from dmmc.language.symbols import t

_MAX_INVERTED = 3
_GRID = 2**15


class Stationary(NamedTuple):
    """`score` is ∇log π, and `log_density` is log π up to a constant where it has a closed form.

    On a scalar space `grid` holds states and `shares` the distribution function there.
    """

    reason: str
    score: sp.ImmutableMatrix
    log_density: sp.Expr | None
    grid: np.ndarray | None = None
    shares: np.ndarray | None = None

    @property
    def is_uniform(self) -> bool:
        return all(entry == 0 for entry in self.score)


def stationary_law(generator: Generator, jumps: JumpMeasure) -> Stationary | None:
    space, probes = jumps.space, jumps.probes
    if space.period and jumps.is_invariant and not jumps.depends_on_state(generator.drift, generator.diffusion):
        return Stationary("every point of the torus is alike", sp.ImmutableMatrix.zeros(len(space.xs), 1), sp.S.Zero)
    if isinstance(space, Simplex):
        return None
    moves = any(entry != 0 for entry in (*generator.drift, *generator.diffusion))
    found = [_balanced_motion(generator, jumps)] * moves + [_balanced_jumps(generator, jumps)] * (generator.jump != 0)
    laws = [law for law in found if law is not None]
    if len(laws) < len(found) or any(entry != 0 for entry in jumps.drift):
        return None
    if not all(_same(a, b, jumps) for a, b in zip(laws[0].score, laws[-1].score, strict=True)):
        return None
    law = laws[-1]
    if len(space.xs) == 1:
        return _tabulated(law, jumps)
    if law.log_density is None:
        return None
    if space.is_bounded:
        return law if law.is_uniform else None
    if space.period:
        shifted = (law.log_density.subs(x, x + space.period) for x in space.xs)
        return law if all(_same(law.log_density, other, jumps) for other in shifted) else None
    near, far = (probes.values(law.log_density.xreplace({x: scale * x for x in space.xs})) for scale in (1e3, 1e6))
    return law if not (far > near - 7 * len(space.xs)).any() else None


def _same(first: sp.Expr, second: sp.Expr, jumps: JumpMeasure) -> bool:
    a, b = (jumps.probes.values(side)[jumps.probes.moderate] for side in (first, second))
    return bool(np.allclose(a, b, rtol=1e-6, atol=1e-9))


def _timeless(expr: sp.Expr, jumps: JumpMeasure) -> sp.Expr | None:
    """`expr`, if all of its schedules cancel."""
    fixed = shortest(expr)
    fixed = fixed.subs(t, jumps.probes.end_time / 2) if fixed.has(t) else fixed
    return fixed if _same(expr, fixed, jumps) else None


def _balanced_motion(generator: Generator, jumps: JumpMeasure) -> Stationary | None:
    """No flux: D ∇log π = 2b − ∇·D, which has a solution if the right side over D is a gradient."""
    xs, diffusion, probes = jumps.space.xs, generator.diffusion, jumps.probes
    if not diffusion.is_diagonal() and len(xs) > _MAX_INVERTED:
        return None
    if probes.sign(determinant := diffusion.det(method="berkowitz")) != 1:
        return None
    flux = 2 * generator.drift - sp.Matrix(
        [sum(diffusion[i, j].diff(x) for j, x in enumerate(xs)) for i in range(len(xs))]
    )
    inverse = diffusion.inv() if diffusion.is_diagonal() else diffusion.adjugate() / determinant
    score = [entry for entry in (_timeless(entry, jumps) for entry in inverse * flux) if entry is not None]
    if len(score) < len(xs):
        return None
    if not all(_same(score[i].diff(xs[j]), score[j].diff(xs[i]), jumps) for i in range(len(xs)) for j in range(i)):
        return None
    # A line integral along the axes, each from the neutral state.
    neutral, points = jumps.space.neutral, {x: probes.states[x][:16, 0] for x in xs}
    log_density: sp.Expr | None = sp.S.Zero
    for i, x in enumerate(xs):
        leg = antiderivative(score[i].xreplace(dict.fromkeys(xs[i + 1 :], neutral)), x, points)
        if leg is None or log_density is None:
            log_density = None
        else:
            log_density += sp.expand_mul(leg - (leg.subs(x, neutral) if i else 0))
    return Stationary("its flux vanishes", sp.ImmutableMatrix(score), log_density)


def _balanced_jumps(generator: Generator, jumps: JumpMeasure) -> Stationary | None:
    """π(x) k(x→y) = π(y) k(y→x), which fixes π by the rates to and from one state."""
    space, probes, rate = jumps.space, jumps.probes, generator.jump
    if rate.has(sp.DiracDelta) or jumps.is_invariant:
        return None
    neutral = [space.neutral] * len(space.xs)

    def between(source: list[sp.Expr], target: list[sp.Expr]) -> sp.Expr:
        return rate.xreplace(dict(zip((*space.xs, *space.ys), (*source, *target), strict=True)))

    here, there = list(space.xs), [jumps.chart.moved(x, sp.tanh(z)) for x, z in zip(space.xs, jumps.zs, strict=True)]
    ratio = between(neutral, here) / between(here, neutral)
    density = None if ratio.has(sp.zoo, sp.nan) else _timeless(sp.powsimp(ratio), jumps)
    if density is None:
        return None
    flows = density * between(here, there), density.xreplace(dict(zip(here, there, strict=True))) * between(there, here)
    if not probes.equal(*flows):
        return None
    log_density = sp.expand_mul(sp.expand_log(sp.log(density)))
    score = sp.ImmutableMatrix([log_density.diff(x) for x in space.xs])
    return Stationary("its jumps are in detailed balance", score, log_density)


def _tabulated(law: Stationary, jumps: JumpMeasure) -> Stationary | None:
    """None if the law has no finite mass, or is not periodic on a torus."""
    space, (x,) = jumps.space, jumps.space.xs
    even = np.linspace(-1, 1, _GRID + 1)
    grid = float(space.period) * (even + 1) / 2 if space.period else np.sinh(24 * even) / 100
    grid = np.exp(60 * even) if space.is_orthant else grid
    if space.is_bounded:
        grid = float(space.lower) + float(space.upper - space.lower) / (1 + np.exp(-25 * even))
    middles, widths = (grid[1:] + grid[:-1]) / 2, np.diff(grid)
    with np.errstate(all="ignore"):
        rises = np.broadcast_to(jumps.probes.values(law.score[0], {x: middles}), middles.shape) * widths
        half = _GRID // 2
        logs = np.concatenate([-rises[:half][::-1].cumsum()[::-1], [0], rises[half:].cumsum()])
        if law.log_density is not None and law.log_density.has(x):
            logs = jumps.probes.values(law.log_density, {x: grid})
        logs = np.nan_to_num(logs, nan=-np.inf, neginf=-np.inf)
        masses = np.exp((logs[1:] + logs[:-1]) / 2 - logs.max()) * widths
    closes = (
        abs(logs[-1] - logs[0]) < 1e-4
        if space.period
        else masses[[0, -1]].sum() < (1e-6 if space.is_bounded else 1e-8) * masses.sum()
    )
    if not (closes and 0 < masses.sum() < np.inf):
        return None
    shares = np.append(0, masses.cumsum()) / masses.sum()
    kept = slice(max(0, int(np.searchsorted(shares, 1e-15)) - 1), int(np.searchsorted(shares, 1 - 1e-12)) + 1)
    return law._replace(grid=grid[kept], shares=shares[kept])
