"""Tests a rejection sampler at states of every size, since it was fitted at moderate ones.

Draws from the sampler cannot show mass that it misses, so the kernel's mass is found apart from it: by climbing to
the density's peaks, and sending rays of every length from each.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.jumps.frames import likely_centres
from dmmc.jumps.probes import Probes, Unsupported, dice_in, thrown
from dmmc.jumps.shapes import Shape, sphere_area
from dmmc.jumps.terms import Chart, Term, is_condition, product
from dmmc.language.probing import probe_times
from dmmc.language.symbols import Table, t

MOST_LOST = 1e-3
# States are grouped by their largest coordinate, in octaves from 2^_LOWEST up to 2^_HIGHEST.
_LOWEST, _HIGHEST, _PER_OCTAVE, _IN_ALL = -16, 24, 12, 128
# A path only passes by the tiniest states, so it can afford many more rejections there.
_MOST_MARGIN, _MOST_MARGIN_NEAR_ZERO = 2.0**8, 2.0**20
_CLIMBS, _TRIES, _RAYS, _DRAWS = 24, 12, 128, 64
_NEVER = 1e-13

States = dict[sp.Symbol, np.ndarray]


class Assurance(NamedTuple):
    """At states that are `covered`, the bound times `margin` loses under `MOST_LOST` of the rate.

    A candidate whose acceptance is past `ceiling` shows that its state is unlike any that was tested.
    """

    margin: sp.Expr = sp.S.One
    covered: sp.Basic = sp.true
    ceiling: float = math.inf


def audit(term: Term, shape: Shape, bound: sp.Expr, chart: Chart, probes: Probes) -> Assurance:
    """`term` has the density that `shape` draws with this `bound` on its rest."""
    space = probes.space
    by_size = sp.Tuple(term.density, shape.base).has(*space.xs) and not (space.is_bounded or space.period)
    states = _by_octave(probes) if by_size else _moderate(probes)
    with np.errstate(all="ignore"):
        needed, largest = _Audit(term, chart, probes, states).of(shape, bound)
    groups = _HIGHEST - _LOWEST if by_size else 1
    needed, largest = (values.reshape(groups, -1).max(axis=1) for values in (needed, largest))
    margins, unit = np.where(needed > 1, 2 * needed, 1), -_LOWEST if by_size else 0
    failed = np.flatnonzero(margins > np.where(np.arange(groups) < unit - 2, _MOST_MARGIN_NEAR_ZERO, _MOST_MARGIN))
    first, stop = max(failed[failed < unit] + 1, default=0), min(failed[failed >= unit], default=groups)
    if stop == unit or first > max(unit - 2, 0):
        raise Unsupported(
            f"the jump density {term.density}, in z = y − x, changes its shape too much for one envelope to cover it. "
            "Write it as a sum of terms that each keep their shape, times bounded factors"
        )
    margins[:first] = margins[stop:] = 1
    ceiling = 4 * max(1.0, float((largest / margins)[first:stop].max()))
    if not by_size:
        return Assurance(sp.S.One if margins[0] == 1 else sp.Float(margins[0]), sp.true, ceiling)
    size = sp.Max(*map(sp.Abs, space.xs))
    octave = sp.Min(sp.Max(sp.log(size) / math.log(2) - _LOWEST, 0), groups - 1)
    margin = Table("margins", margins)[sp.floor(octave, evaluate=False)] if (margins > 1).any() else sp.S.One
    ends = [size >= sp.S(2) ** (_LOWEST + first)] * bool(first) + [size < sp.S(2) ** (_LOWEST + stop)] * bool(
        stop < groups
    )
    return Assurance(margin, sp.And(*ends), ceiling)


def _by_octave(probes: Probes) -> States:
    """Each octave has both of its ends, with either sign."""
    space, random = probes.space, np.random.default_rng(4)
    powers = np.add.outer(np.arange(_LOWEST, _HIGHEST), np.linspace(0, 1, _PER_OCTAVE // 2).repeat(2)).ravel()
    directions = random.normal(size=(len(space.xs), len(powers)))
    directions[0] = np.abs(directions[0]) * np.resize([1, -1], len(powers))
    places = 2**powers * directions / np.abs(directions).max(axis=0)
    times = np.resize(probe_times(probes.end_time, _PER_OCTAVE), len(powers))
    return {t: times, **dict(zip(space.xs, np.abs(places) if space.is_orthant else places, strict=True))}


def _moderate(probes: Probes) -> States:
    times = np.resize(probe_times(probes.end_time, _PER_OCTAVE), _IN_ALL)
    return {symbol: values[:_IN_ALL, 0] for symbol, values in probes.states.items()} | {t: times}


class _Audit:
    """Displacements have the shape [coordinates, states, centres, points]."""

    def __init__(self, term: Term, chart: Chart, probes: Probes, states: States) -> None:
        self.term, self.chart, self.probes, self.random = term, chart, probes, np.random.default_rng(5)
        self.states = {symbol: values[:, None, None] for symbol, values in states.items()}
        sizes = np.max([np.abs(self.states[x]) for x in probes.space.xs], axis=0)
        self.sizes = np.ones_like(sizes) if chart.logarithmic else sizes

    def of(self, shape: Shape, bound: sp.Expr) -> tuple[np.ndarray, np.ndarray]:
        """Per state: the factor that the bound falls short by, and the largest acceptance that a draw may meet."""
        z, volumes = self._rays(self._peaks())
        density, base, level, mass = (self._values(e, z) for e in (self.term.density, shape.base, bound, shape.mass))
        acceptance = np.where(density > 0, density / (level * base), 0).reshape(len(density), -1)
        weights, chances = ((values * volumes).reshape(acceptance.shape) for values in (density, base / mass))
        # Rays may miss a thin ridge that the sampler follows, and would then overrate the mass around it.
        total = np.maximum(weights.sum(axis=1), self._accepted_rate(shape, bound))
        allowed = MOST_LOST * np.maximum(total, 1e-3 / self.probes.end_time)
        needed = np.full(len(total), np.inf)
        for factor in 2.0 ** np.arange(math.log2(_MOST_MARGIN_NEAR_ZERO), -1, -1):
            needed[(weights * np.maximum(1 - factor / acceptance, 0)).sum(axis=1) <= allowed] = factor
        return needed, np.where(chances > _NEVER, acceptance, 0).max(axis=1)

    def _values(self, expr: sp.Expr, z: np.ndarray) -> np.ndarray:
        """Far out in a tail a formula may come to ∞/∞ or 0 · ∞, which stands for 0."""
        return np.nan_to_num(self._raw(expr, z), posinf=0, neginf=0)

    def _raw(self, expr: sp.Expr, z: np.ndarray) -> np.ndarray:
        given = self.states | dict(zip(self.term.free, z, strict=True))
        return np.broadcast_to(self.probes.values(expr, given), z.shape[1:])

    def _height(self, z: np.ndarray) -> np.ndarray:
        """The log density, factor by factor, so that it still has a slope where the density underflows."""
        powers = ((product([f]), 1) if is_condition(f) else f.as_base_exp() for f in self.term.factors)
        total = sum(self._raw(power, z) * np.log(np.abs(self._raw(base, z))) for base, power in powers)
        return np.where(np.isnan(total), -np.inf, total)

    def _directions(self, shape: tuple[int, ...]) -> np.ndarray:
        normals = self.random.normal(size=(len(self.term.free), *shape))
        return normals / np.linalg.norm(normals, axis=0)

    def _peaks(self) -> np.ndarray:
        """The state itself, and where a random search gets to from there, the origin, its mirror image and more."""
        term, space = self.term, self.probes.space
        xs = [space.xs[self.probes.zs.index(z)] for z in term.free]
        home = [self.chart.gap(x, space.neutral) for x in xs]
        centres = dict.fromkeys([*likely_centres(term.density, term.free), tuple(home), tuple(2 * gap for gap in home)])
        nowhere = np.zeros((len(xs), *self.sizes.shape))
        best = np.concatenate([[self._values(entry, nowhere) for entry in centre] for centre in centres], axis=2)
        strides = np.broadcast_to(np.maximum(self.sizes, 1), best.shape[1:])
        for _ in range(_CLIMBS):
            lengths = strides * np.exp(self.random.uniform(-4, 2, (*strides.shape[:2], _TRIES)))
            lengths[..., 0] = 0
            tries = best + lengths * self._directions(lengths.shape)
            winner = self._height(tries).argmax(axis=-1)[..., None]
            best, stride = np.take_along_axis(tries, winner[None], -1), np.take_along_axis(lengths, winner, -1)
            strides = np.where(stride > 0, stride, strides / 4)
        return np.concatenate([nowhere, best], axis=2)

    def _rays(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points whose distance from a centre is uniform in its logarithm, and the volume that each stands for."""
        size, low, high = len(centres), 1e-6 * np.minimum(self.sizes, 1), 1e6 * np.maximum(self.sizes, 1)
        span, shape = np.log(high / low), (*centres.shape[1:3], _RAYS)
        shares = (np.arange(_RAYS) + self.random.uniform(size=shape)) / _RAYS
        z = centres + low * np.exp(span * shares) * self._directions(shape)
        crowding = 0
        for centre in np.moveaxis(centres, 2, 0):
            radius = np.linalg.norm(z - centre[:, :, None], axis=0)
            crowding += np.maximum(radius, low) ** -size
        return z, float(sphere_area(size)) * span / (_RAYS * crowding)

    def _accepted_rate(self, shape: Shape, bound: sp.Expr) -> np.ndarray:
        dice = dice_in(*shape.draw.values())
        given = self.states | thrown(dice, self.random.uniform(size=(len(dice), *self.sizes.shape[:2], _DRAWS)))
        z = np.array(np.broadcast_arrays(*(self.probes.values(shape.draw[z], given) for z in self.term.free)))
        rest, level, mass = (self._values(expr, z) for expr in (shape.rest, bound, shape.mass))
        return (mass * np.minimum(rest, level)).mean(axis=(1, 2))
