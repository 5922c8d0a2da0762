"""The checks on a generator of a continuous space."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.numeric import evaluate, evaluate_matrix
from dmmc.language.probing import PROBES, Points, Terms, check_rates, probe_points, refuse_where
from dmmc.language.spaces import Continuous, Positive, Simplex
from dmmc.language.symbols import t, with_values
from dmmc.language.walls import check_walls


def check_continuous(terms: Terms, space: Continuous) -> bool:
    """Returns whether the generator has any noise."""
    points = probe_points(space, terms.end_time)
    _finite_values(terms.drift, "drift", points)
    if isinstance(space, Simplex):
        _check_keeps_total(terms, points)
    noisy = _check_diffusion(terms, points) | _check_jump_density(terms, space, points)
    if isinstance(space, Positive):
        _check_stays_positive(terms, points)
    if space.is_bounded:
        check_walls(terms, space)
    if space.period:
        _check_periodic(terms, float(space.period), points)
    _check_no_steps(terms, points)
    return noisy


def _finite_values(matrix: Any, name: str, points: Points) -> np.ndarray:
    """The matrix at every point. Overflow far from the origin is not the declaration's fault."""
    values = evaluate_matrix(matrix, points)
    bad = ~np.isfinite(values).all(axis=(1, 2))
    bad[PROBES // 2 :] = False
    refuse_where(bad, name + " is not real and finite{at}. It must be, on the whole space.", matrix, points)
    return np.where(np.isfinite(values).all(axis=(1, 2), keepdims=True), values, 0)


def _check_diffusion(terms: Terms, points: Points) -> bool:
    values = _finite_values(terms.diffusion, "diffusion", points)
    # Scaling to a unit diagonal lets a small coordinate show a fault beside a large one.
    scale = np.sqrt(np.abs(np.einsum("pii->pi", values)))
    scale = np.where(scale > 0, scale, 1)
    scaled = values / scale[:, :, None] / scale[:, None, :]
    skew = np.abs(scaled - scaled.transpose(0, 2, 1)).max(axis=(1, 2)) > 1e-6
    refuse_where(skew, "diffusion is not symmetric{at}. For σ with D = σσᵀ, use volatility=.", terms.diffusion, points)
    refuse_where(
        np.linalg.eigvalsh(scaled)[:, 0] < -1e-9,
        "diffusion is not positive semi-definite: it has a negative eigenvalue{at}.",
        terms.diffusion,
        points,
        np.linalg.eigvalsh(values)[:, 0],
    )
    return bool(values.any())


def _check_jump_density(terms: Terms, space: Continuous, points: Points) -> bool:
    jump = terms.jump
    if jump == 0:
        return False
    if jump.has(sp.KroneckerDelta):
        raise Error("jump uses KroneckerDelta on a continuous space. Use sympy.DiracDelta.")
    atoms = jump.atoms(sp.DiracDelta)
    density = _switched(jump.xreplace(dict.fromkeys(atoms, sp.S.Zero)))
    # Near the state as well as far from it, so that a kernel of small support is seen.
    nearby = points | {
        y: points[x] * (1 + 1e-3 * points[y] * np.resize([1, -1], PROBES))
        for x, y in zip(space.xs, space.ys, strict=True)
    }
    noisy = bool(atoms)
    for cloud in (points, nearby):
        rates = evaluate(density, cloud)
        check_rates(rates, ~np.isfinite(rates) & (np.arange(PROBES) < PROBES // 2), jump, cloud)
        noisy |= bool(np.nan_to_num(rates).any())
    # The terms of one jump may have either sign, so long as their sum is a rate.
    terms_of = defaultdict(list)
    for term in sp.Add.make_args(sp.expand_mul(jump)) if atoms else ():
        terms_of[frozenset(term.atoms(sp.DiracDelta))].append(term)
    for deltas, own in terms_of.items():
        if deltas:
            _check_fixed_jump(sp.Add(*own), space, points)
    _check_levy_measure(density, space, terms.end_time)
    return noisy


def _switched(density: sp.Expr) -> sp.Expr:
    """Where a step function is zero, so is its product with something undefined, such as a root of y − x < 0."""

    def guarded(*factors: sp.Expr) -> sp.Expr:
        on = [f.args[0] >= 0 for f in factors if isinstance(f, sp.Heaviside)]
        return sp.Piecewise((sp.Mul(*factors), sp.And(*on)), (0, True))

    return density.replace(sp.Mul, guarded) if density.has(sp.Heaviside) else density


def _check_fixed_jump(term: sp.Expr, space: Continuous, points: Points) -> None:
    atoms = term.atoms(sp.DiracDelta)
    landed = dict(points)
    for atom in atoms:
        for y in space.ys:
            slope = atom.args[0].diff(y)
            if slope != 0 and not slope.has(*space.ys) and len(atom.free_symbols & set(space.ys)) == 1:
                landed[y] = evaluate(-atom.args[0].subs(y, 0) / slope, points)
    rates = np.nan_to_num(evaluate(term.xreplace(dict.fromkeys(atoms, sp.S.One)), landed))
    check_rates(rates, np.zeros(PROBES, bool), term, landed)
    for y in space.ys:
        outside = (rates > 0) & ((landed[y] <= float(space.lower)) | (landed[y] > float(space.upper)))
        refuse_where(outside, f"jump leaves {space}{{at}}. Make its rate zero there.", term, landed)


def _check_levy_measure(density: sp.Expr, space: Continuous, end_time: float) -> None:
    """∫ min(1, |z|²) k is finite only if its mass per decade of |z| dies away at both ends."""
    size, state = len(space.xs), float(0.7 * space.neutral + 0.3 * space.lower) if space.is_bounded else 0.7
    directions = np.random.default_rng(0).normal(size=(16, size))
    for radii, power, where in (([1e-5, 1e-8], size + 2, "small"), ([1e8, 1e12], size, "large")):
        radius = np.array(radii)[:, None]
        points: Points = {t: np.array(0.61 * end_time)} | dict.fromkeys(space.xs, np.array(state))
        points |= {y: state + radius * directions[:, i] for i, y in enumerate(space.ys)}
        inside = np.all(
            [(points[y] > float(space.lower)) & (points[y] < float(space.upper)) for y in space.ys], axis=(0, 1)
        )
        near, far = evaluate(density, points) * radius**power
        if (inside & (far > 0) & (far >= 0.999 * near)).any():
            raise Error(
                f"jump has too many {where} jumps: ∫ min(1, |y−x|²) k dy is infinite. The density must "
                f"grow slower than |y−x|^−{size + 2} near x, and decay faster than |y−x|^−{size} far away."
            )


def _check_stays_positive(terms: Terms, points: Points) -> None:
    """At a wall of the orthant the noise must vanish and the drift must not point outward."""
    for i, x in enumerate(terms.space.xs):
        moderate = {symbol: values[: PROBES // 2] for symbol, values in points.items()}
        near, nearer = (moderate | {x: np.array(distance)} for distance in (1e-30, 1e-60))
        drift, variance = with_values(terms.drift[i]), with_values(terms.diffusion[i, i])
        outward = np.maximum(-evaluate(drift, nearer), 0) > 0.5 * np.abs(evaluate(drift, near))
        spread = evaluate(variance, nearer)
        # A drift that blows up inward, as a Bessel process's does, holds the noise off the wall.
        held = 2e-60 * evaluate(drift, nearer) >= spread * (1 - 1e-9)
        noisy = (spread > 0.5 * evaluate(variance, near)) & ~held
        wall = moderate | {x: np.array(0.0)}
        for bad, cause in ((outward, "drift points outward"), (noisy, "diffusion does not vanish")):
            refuse_where(
                bad,
                f"The process leaves {terms.space}: its {cause} on the wall{{at}}. "
                "Scale the term by E.x, or use dmmc.Real.",
                sp.Tuple(x, drift, variance),
                wall,
            )


def _check_keeps_total(terms: Terms, points: Points) -> None:
    if terms.jump != 0:
        raise Error(f"jump is not supported on {terms.space}. Use drift and diffusion, or dmmc.Interval(0, 1, d).")
    for name, term, fix in (
        ("drift", terms.drift, "Make its entries add up to 0."),
        ("diffusion", terms.diffusion, "Make each row add up to 0, as in sympy.diag(*E.x) - E.x * E.x.T."),
    ):
        values = _finite_values(term, name, points)
        size = np.abs(values).sum(axis=1)
        off = (np.abs(values.sum(axis=1)) > 1e-6 * (size + np.median(size))).any(axis=1)
        refuse_where(off, f"{name} changes the total probability{{at}}. {fix}", term, points)


def _check_periodic(terms: Terms, period: float, points: Points) -> None:
    for name, term in (("drift", terms.drift), ("diffusion", terms.diffusion)):
        values = evaluate_matrix(term, points)
        for x in terms.space.xs:
            gap = np.abs(evaluate_matrix(term, points | {x: points[x] + period}) - values).max(axis=(1, 2))
            message = f"{name} is not periodic in {x}{{at}}. On {terms.space} write it with sin(2π x/period) or cos."
            refuse_where(gap > 1e-7 * np.abs(values).max(), message, term, points)


def _check_no_steps(terms: Terms, points: Points) -> None:
    """At a step in D the backward drift ∇·D is infinite. Bisection along random chords homes in on one."""
    steps = terms.diffusion.atoms(sp.Piecewise, sp.sign, sp.Heaviside, sp.floor, sp.ceiling, sp.Mod)
    if not any(step.has(*terms.space.xs) for step in steps):
        return

    def at(ends: np.ndarray) -> np.ndarray:
        return evaluate_matrix(terms.diffusion, points | dict(zip(terms.space.xs, ends, strict=True)))

    def gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(at(first) - at(second)).max(axis=(1, 2))

    low, high = (np.array([points[symbol] for symbol in symbols]) for symbols in (terms.space.xs, terms.space.ys))
    whole = gap(low, high)
    for _ in range(48):
        middle = (low + high) / 2
        left = gap(low, middle) > gap(middle, high)
        low, high = np.where(left, low, middle), np.where(left, middle, high)
    refuse_where(
        gap(low, high) > 1e-3 * whole + 1e-9 * np.abs(at(low)).max(axis=(1, 2)),
        "diffusion is discontinuous{at}, so the backward process has no drift there. Smooth the step, as with tanh.",
        terms.diffusion,
        points | dict(zip(terms.space.xs, low.round(9), strict=True)),
    )
