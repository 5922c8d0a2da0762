"""Rejection sampling, for densities with no closed form: a tabulated base, and a bound on what a base leaves over."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import sympy as sp

from dmmc.jumps.frames import Frame, likely_centres, moving_frame, placed
from dmmc.jumps.probes import CUTOFF, Dice, Probes, dice_in, thrown
from dmmc.jumps.shapes import Shape, along_random_ray, norm, sphere_area
from dmmc.jumps.terms import Chart, Term, product
from dmmc.language.symbols import Slot, Table

# Shells of equal width in log r, from the outside in: the tail then takes the finely resolved small uniforms.
_OUTERMOST, _WIDTH, _SHELLS, _PER_SHELL = 41, sp.Rational(1, 16), 1024, 4
_RAYS = 128
_QUANTILES = (0.5, 0.16, 0.84, 0.023, 0.977, 5e-4, 1 - 5e-4)
_MOST_PROBES = 15
_CUTOFFS = np.geomspace(1e-6, 1e-2, 5)
_LEAST_ACCEPTED = 0.05
LOST_SHARE = 1e-4


def tabulated_shapes(term: Term, chart: Chart, probes: Probes) -> Iterator[Shape]:
    """Step functions that follow the density: one per coordinate if it is such a product, and one of the distance."""
    groups = [tuple(factor for factor in term.factors if factor.has(z)) for z in term.free]
    constants = [factor for factor in term.factors if not factor.has(*term.free)]
    if len(groups) > 1 and all(groups) and sum(map(len, groups)) + len(constants) == len(term.factors):
        dice = Dice()
        lines = [term._replace(factors=group, free=(z,)) for z, group in zip(term.free, groups, strict=True)]
        parts = [shape for line in lines for shape in itertools.islice(_radial(line, chart, probes, dice), 1)]
        if len(parts) == len(lines):
            yield Shape(
                "tabulated",
                product([*constants, *(part.mass for part in parts)]),
                {z: value for part in parts for z, value in part.draw.items()},
                product([*constants, *(part.base for part in parts)]),
                product(part.rest for part in parts),
            )
    yield from _radial(term, chart, probes, Dice())


def _radial(term: Term, chart: Chart, probes: Probes, dice: Dice) -> Iterator[Shape]:
    constants = [factor for factor in term.factors if not factor.has(*term.free)]
    factors, size = [factor for factor in term.factors if factor not in constants], len(term.free)
    for profile, centre, width, tallness in _frames(factors, term.free, chart, probes):
        if (heights := _heights(profile, term.free, probes)) is None:
            continue
        radius = norm([z - middle for z, middle in zip(term.free, centre, strict=True)]) / width
        shell = Slot(Table("shares", np.append(0, heights.cumsum()[:-1]) / heights.sum()), dice.uniform())
        draw = along_random_ray(term.free, width * sp.exp(_OUTERMOST - _WIDTH * (shell + dice.uniform())), dice)
        place = (_OUTERMOST - sp.log(radius)) / _WIDTH
        height = tallness * Table("heights", heights / heights.sum())[sp.floor(place, evaluate=False)]
        inverse = radius**size * sphere_area(size) * _WIDTH
        yield Shape(
            "tabulated",
            product([*constants, tallness, width**size]),
            {z: middle + draw[z] for z, middle in zip(term.free, centre, strict=True)},
            product([*constants, height / inverse, place > 0, place < _SHELLS]),
            product(factors) * inverse / height,
        )


def _frames(factors: list[Any], free: tuple[sp.Symbol, ...], chart: Chart, probes: Probes) -> Iterator[Frame]:
    """One that moves with the density, or with a factor of it, serves at any state. Else only a centre moves."""
    density = product(factors)
    for part in dict.fromkeys([density, *(product([factor]) for factor in factors)]):
        if (frame := moving_frame(part, free, probes)) is not None:
            yield frame
    states = [probes.space.xs[probes.zs.index(z)] for z in free]
    centres = [centre for centre in likely_centres(density, free) if sp.Tuple(*centre).has(*probes.states)]
    centres += [(sp.S.Zero,) * len(states)]
    centres += [tuple(chart.gap(x, sp.Integer(chart.logarithmic)) for x in states)] * density.has(*states)
    yield from (Frame(placed(density, free, centre), centre) for centre in dict.fromkeys(centres))


def _heights(profile: sp.Expr, free: tuple[sp.Symbol, ...], probes: Probes) -> np.ndarray | None:
    """The mass per shell, on average over rays and moderate states. None if it does not die away at both ends."""
    radii = np.exp(_OUTERMOST - float(_WIDTH) * (np.arange(_SHELLS * _PER_SHELL) + 0.5) / _PER_SHELL)
    rays = np.random.default_rng(3).normal(size=(len(free), _RAYS // 2, 1))
    rays = np.concatenate([rays, -rays], axis=1) / np.tile(np.linalg.norm(rays, axis=0), (2, 1))
    given = {symbol: np.tile(values[: _RAYS // 2], (2, 1)) for symbol, values in probes.states.items()}
    values = probes.values(profile, given | dict(zip(free, rays * radii, strict=True)))
    with np.errstate(all="ignore"):
        masses = np.nan_to_num(values * radii ** len(free), nan=0, posinf=0).reshape(2, _RAYS // 2, -1).sum(axis=0)
    heights = (masses / np.maximum(masses.sum(axis=1, keepdims=True), 1e-300)).mean(axis=0)
    heights = np.pad(heights.reshape(_SHELLS, _PER_SHELL).max(axis=1), 1)
    # An edge of the support may lie between two of the radii that were tried.
    heights = np.maximum(heights[1:-1], np.maximum(heights[:-2], heights[2:]))
    ends = max(heights[0], heights[-1])
    return np.where(heights > 1e-30, heights, 0) if 0 < heights.sum() and ends < 1e-6 * heights.sum() else None


def bound(shape: Shape, probes: Probes) -> tuple[sp.Expr, float]:
    """What `shape.rest` stays below at a state, and the share of draws that are then accepted.

    A constant serves if it wastes little. Otherwise each state takes the largest rest at a few quantiles of the
    base, times a margin that leaves less than `LOST_SHARE` of the rate above it.
    """
    if shape.rest == 1:
        return sp.S.One, 1.0
    rests = np.nan_to_num(probes.values(shape.rest, probes.draws(shape.draw)), posinf=1e300)
    dice = dice_in(*shape.draw.values())
    extremes = [_rest_at(shape, thrown(dice, q), probes) for q in _quantiles(len(dice), (1e-12, 1 - 1e-12))]
    largest = max(rests.max(), *(values.max() for values in extremes))
    # Far out, a large mass and a small rest may cancel, and a constant would then waste nearly every draw.
    lopsided = shape.mass.has(*probes.space.xs) and np.quantile(rests.mean(axis=1), 0.02) < 1e-3 * largest
    rests = rests[probes.moderate]
    if not (mean := rests.mean(axis=1)).any():
        return sp.S.One, 0.0
    constant = 1 if np.isin(rests, (0, 1)).all() else _just_above(largest)
    accepted = np.median(mean[mean > 0]) / constant
    if sp.Tuple(*shape.draw.values()).has(CUTOFF):
        # Kernels choose their own cutoff, and the rest may be larger at the jumps that a fine one lets in.
        nearest = [thrown(dice, q) | {CUTOFF: size} for q in _quantiles(len(dice), (1 - 1e-12,)) for size in _CUTOFFS]
        if (finest := max(_rest_at(shape, throw, probes).max() for throw in nearest)) > constant:
            constant = _just_above(finest)
    if (accepted > _LEAST_ACCEPTED and not lopsided) or not shape.rest.has(*probes.states):
        return sp.Float(constant), accepted
    throws = [thrown(dice, q) for q in _quantiles(len(dice), _QUANTILES)[:_MOST_PROBES]]
    local = np.maximum.reduce([_rest_at(shape, throw, probes) for throw in throws])[probes.moderate]
    for margin in 1.25 * 2 ** np.arange(7):
        if (np.maximum(rests - margin * local, 0).mean(axis=1) / np.maximum(mean, 1e-300)).mean() < LOST_SHARE:
            points = [{z: value.xreplace(_exact(throw)) for z, value in shape.draw.items()} for throw in throws]
            peak = sp.Max(*dict.fromkeys(shape.rest.xreplace(point) for point in points), evaluate=False)
            share = np.median(mean / np.maximum(margin * local[:, 0], 1e-300))
            if share > min(accepted, _LEAST_ACCEPTED):
                return sp.Float(margin) * peak, share
    return sp.Float(constant), accepted


def _just_above(value: float) -> float:
    return float(2 ** (math.ceil(4 * math.log2(1.02 * value)) / 4))


def _quantiles(count: int, levels: tuple[float, ...]) -> list[np.ndarray]:
    """Throws with one die at each level and the others near their middles, on either side."""
    throws = [
        tuple(np.where(np.arange(count) == die, level, others))
        for level in levels
        for others in (0.45, 0.55)
        for die in range(count)
    ]
    return [np.array(throw) for throw in dict.fromkeys(throws)]


def _exact(throw: dict[sp.Symbol, np.ndarray]) -> dict[sp.Symbol, sp.Expr]:
    return {die: sp.Float(value) for die, value in throw.items()}


def _rest_at(shape: Shape, throw: dict[sp.Symbol, np.ndarray], probes: Probes) -> np.ndarray:
    values = probes.values(shape.rest, {z: probes.values(value, throw) for z, value in shape.draw.items()})
    states = len(next(iter(probes.states.values())))
    return np.broadcast_to(np.nan_to_num(values, posinf=1e300), (states, 1))
