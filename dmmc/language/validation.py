"""Rejects ill-formed mathematics, and shows a point where it fails.

Signs and limits are probed numerically on a fixed grid: that is quick, and cannot hang as a proof can.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.errors import Error
from dmmc.language.numeric import evaluate, evaluate_matrix
from dmmc.language.spaces import Continuous, Finite, Positive, Space
from dmmc.language.symbols import Entry, Parameter, Schedule, Table, t, with_values

Points = dict[sp.Symbol, np.ndarray]

_PROBES = 4096
_MAX_GRID = 2**22


class Terms(NamedTuple):
    space: Space
    drift: sp.ImmutableMatrix
    diffusion: sp.ImmutableMatrix
    jump: sp.Expr
    end_time: float


def validate(terms: Terms) -> None:
    space = terms.space
    check_symbols(terms.drift, "drift", space, space.xs)
    check_symbols(terms.diffusion, "diffusion", space, space.xs)
    check_symbols(terms.jump, "jump", space, space.xs + space.ys)
    everything = sp.Tuple(terms.drift, terms.diffusion, terms.jump)
    _check_names(everything)
    if abstract := everything.atoms(AppliedUndef):
        # An unspecified schedule has a derivation, but no values to probe.
        for function in abstract:
            if function.args != (t,):
                raise Error(f"{function} is an undefined function, which cannot be compiled. Write it out.")
        return
    if isinstance(space, Finite):
        noisy = _check_chain(terms, space)
    else:
        assert isinstance(space, Continuous)
        points = probe_points(space, terms.end_time)
        _finite_values(terms.drift, "drift", points)
        noisy = _check_diffusion(terms, points) | _check_jump_density(terms, space, points)
        if isinstance(space, Positive):
            _check_stays_positive(terms, points)
        if space.period:
            _check_periodic(terms, float(space.period), points)
        _check_continuous(terms, points)
    if not noisy:
        raise Error("The generator has no noise: give a diffusion, a volatility or a jump rate that is not zero.")


def check_symbols(expr: Any, name: str, space: Space, allowed: tuple[sp.Symbol, ...]) -> None:
    """Refuses symbols other than `allowed`, `dmmc.t` and parameters."""
    for symbol in sorted(expr.free_symbols - {t, *allowed}, key=str):
        if isinstance(symbol, Parameter):
            continue
        if symbol in space.ys + space.x0s:
            raise Error(f"{name} depends on {symbol}: E.y belongs in jump alone, and E.x0 in no term. Use E.x.")
        if symbol.name == "t":
            fix = "Use dmmc.t for time."
        elif symbol.name[0] in "xy":
            fix = f"Use E.x for the state and E.y for a jump's target, where E is this {space}."
        else:
            fix = f"Give it a value with dmmc.Parameter({symbol.name!r}, value)."
        raise Error(f"{name} holds the stray symbol {symbol.name!r}. {fix}")


def probe_times(end_time: float, count: int) -> np.ndarray:
    """Times strictly inside (0, T), crowded toward both ends."""
    return end_time * np.sin(np.pi / 2 * (np.arange(count) + 0.5 + 1e-3 * np.e) / count) ** 2


def probe_points(space: Continuous, end_time: float) -> Points:
    """A fixed cloud of times, states and jump targets, of moderate size first and then of every scale."""
    random = np.random.default_rng(0)
    decades = np.where(np.arange(_PROBES) < _PROBES // 2, 0.5, 2.0)
    points = {t: random.permutation(probe_times(end_time, _PROBES))}
    for symbol in space.xs + space.ys:
        signs = 1 if isinstance(space, Positive) else random.choice([-1, 1], _PROBES)
        points[symbol] = signs * 10 ** (decades * random.uniform(-1, 1, _PROBES))
        if space.period:
            points[symbol] = float(space.period) * random.uniform(0 if symbol in space.xs else -0.5, 1, _PROBES)
    return points


def _refuse_where(bad: np.ndarray, message: str, expr: Any, points: Points, values: Any = None) -> None:
    if not bad.any():
        return
    index = tuple(np.argwhere(bad)[0])
    shown = [s for s in points if expr.has(s)] or [t]
    at = ", ".join(f"{s} = {np.broadcast_to(points[s], bad.shape)[index]:.6g}" for s in shown)
    value = "" if values is None else f" ({values[index]:.4g})"
    raise Error(message.format(at=f"{value} at {at}"))


def _finite_values(matrix: Any, name: str, points: Points) -> np.ndarray:
    """The matrix at every point. Overflow far from the origin is not the declaration's fault."""
    values = evaluate_matrix(matrix, points)
    bad = ~np.isfinite(values).all(axis=(1, 2))
    bad[_PROBES // 2 :] = False
    _refuse_where(bad, name + " is not real and finite{at}. It must be, on the whole space.", matrix, points)
    return np.where(np.isfinite(values).all(axis=(1, 2), keepdims=True), values, 0)


def _check_names(everything: sp.Tuple) -> None:
    named = everything.atoms(Parameter, Table) | {s.args[:2] for s in everything.atoms(Schedule)}
    names = Counter((item[0] if isinstance(item, tuple) else item).name for item in named)
    for name, count in sorted(names.items()):
        if count > 1:
            raise Error(f"The name {name!r} stands for {count} different values. Give each its own name.")


def _check_diffusion(terms: Terms, points: Points) -> bool:
    values = _finite_values(terms.diffusion, "diffusion", points)
    # Scaling to a unit diagonal lets a small coordinate show a fault beside a large one.
    scale = np.sqrt(np.abs(np.einsum("pii->pi", values)))
    scale = np.where(scale > 0, scale, 1)
    scaled = values / scale[:, :, None] / scale[:, None, :]
    skew = np.abs(scaled - scaled.transpose(0, 2, 1)).max(axis=(1, 2)) > 1e-6
    _refuse_where(skew, "diffusion is not symmetric{at}. For σ with D = σσᵀ, use volatility=.", terms.diffusion, points)
    _refuse_where(
        np.linalg.eigvalsh(scaled)[:, 0] < -1e-9,
        "diffusion is not positive semi-definite: it has a negative eigenvalue{at}.",
        terms.diffusion,
        points,
        np.linalg.eigvalsh(values)[:, 0],
    )
    return bool(values.any())


def _check_chain(terms: Terms, space: Finite) -> bool:
    for name, term in (("drift", terms.drift), ("diffusion", terms.diffusion)):
        if any(entry != 0 for entry in term):
            raise Error(f"A finite space has no {name}: its process moves by jumps alone. Use jump=.")
    jump, n = terms.jump, space.n
    if jump.has(sp.DiracDelta):
        raise Error("jump uses DiracDelta on a finite space. Use sympy.KroneckerDelta.")
    for entry in jump.atoms(Entry):
        for index, size in zip(entry.indices, entry.table.array.shape, strict=True):
            if index in (space.x, space.y) and size != n:
                raise Error(f"Table {entry.table.name!r} has shape {entry.table.array.shape}, for {n} states.")
    named_states = {0, 1, n - 1}
    for test in jump.atoms(sp.KroneckerDelta, sp.Eq):
        for state in (arg for arg in test.args if arg.is_Integer and {space.x, space.y} & set(test.args)):
            if not 0 <= state < n:
                raise Error(f"jump names the state {state}, which is outside {space}: states are 0 to {n - 1}.")
            named_states.add(int(state))

    def some_states(most: int) -> np.ndarray:
        return np.union1d(np.linspace(0, n - 1, min(n, most)).round(), list(named_states))

    # A source is paired with every target where that is affordable, and always with its neighbours.
    sources = some_states(256 if jump.has(t) else 2048) if jump.has(space.x) else np.array([0.0, 1.0])
    targets = some_states(_MAX_GRID // len(sources) // 4) if jump.has(space.y) else np.array([0.0, 1.0])
    count = int(np.clip(_MAX_GRID // 4 // (len(sources) * len(targets)), 4, _PROBES)) if jump.has(t) else 1
    noisy = False
    for x, y in ((sources[:, None], targets), (sources[:, None], (sources[:, None] + [-1, 1]) % n)):
        points = {t: probe_times(terms.end_time, count)[:, None, None], space.x: x, space.y: y}
        rates = np.where(x == y, 0, evaluate(jump, points))
        _check_rates(rates, ~np.isfinite(rates), jump, points)
        noisy |= bool(rates.any())
    return noisy


def _check_rates(rates: np.ndarray, undefined: np.ndarray, jump: sp.Expr, points: Points) -> None:
    _refuse_where(undefined, "jump is not a real, finite rate{at}.", jump, points)
    negative = rates < -1e-13 * np.median(np.abs(rates[np.isfinite(rates)]))
    _refuse_where(negative, "jump is negative{at}. A rate must be zero or positive.", jump, points, rates)


def _check_jump_density(terms: Terms, space: Continuous, points: Points) -> bool:
    jump = terms.jump
    if jump == 0:
        return False
    if jump.has(sp.KroneckerDelta):
        raise Error("jump uses KroneckerDelta on a continuous space. Use sympy.DiracDelta.")
    atoms = jump.atoms(sp.DiracDelta)
    density = jump.xreplace(dict.fromkeys(atoms, sp.S.Zero))
    # Near the state as well as far from it, so that a kernel of small support is seen.
    nearby = points | {
        y: points[x] * (1 + 1e-3 * points[y] * np.resize([1, -1], _PROBES))
        for x, y in zip(space.xs, space.ys, strict=True)
    }
    noisy = bool(atoms)
    for cloud in (points, nearby):
        rates = evaluate(density, cloud)
        _check_rates(rates, ~np.isfinite(rates) & (np.arange(_PROBES) < _PROBES // 2), jump, cloud)
        noisy |= bool(np.nan_to_num(rates).any())
    for term in sp.Add.make_args(sp.expand_mul(jump)) if atoms else ():
        if term.has(sp.DiracDelta):
            _check_fixed_jump(term, space, points)
    _check_levy_measure(density, space, terms.end_time)
    return noisy


def _check_fixed_jump(term: sp.Expr, space: Continuous, points: Points) -> None:
    atoms = term.atoms(sp.DiracDelta)
    landed = dict(points)
    for atom in atoms:
        for y in space.ys:
            slope = atom.args[0].diff(y)
            if slope != 0 and not slope.has(*space.ys) and len(atom.free_symbols & set(space.ys)) == 1:
                landed[y] = evaluate(-atom.args[0].subs(y, 0) / slope, points)
    rates = np.nan_to_num(evaluate(term.xreplace(dict.fromkeys(atoms, sp.S.One)), landed))
    _check_rates(rates, np.zeros(_PROBES, bool), term, landed)
    for y in space.ys:
        outside = (rates > 0) & (landed[y] <= float(space.lower))
        _refuse_where(outside, f"jump leaves {space}{{at}}. Make its rate zero there.", term, landed)


def _check_levy_measure(density: sp.Expr, space: Continuous, end_time: float) -> None:
    """∫ min(1, |z|²) k is finite only if its mass per decade of |z| dies away at both ends."""
    size = len(space.xs)
    directions = np.random.default_rng(0).normal(size=(16, size))
    for radii, power, where in (([1e-5, 1e-8], size + 2, "small"), ([1e8, 1e12], size, "large")):
        radius = np.array(radii)[:, None]
        points: Points = {t: np.array(0.61 * end_time)} | dict.fromkeys(space.xs, np.array(0.7))
        points |= {y: 0.7 + radius * directions[:, i] for i, y in enumerate(space.ys)}
        inside = np.all([points[y] > float(space.lower) for y in space.ys], axis=(0, 1))
        near, far = evaluate(density, points) * radius**power
        if (inside & (far > 0) & (far >= 0.999 * near)).any():
            raise Error(
                f"jump has too many {where} jumps: ∫ min(1, |y−x|²) k dy is infinite. The density must "
                f"grow slower than |y−x|^−{size + 2} near x, and decay faster than |y−x|^−{size} far away."
            )


def _check_stays_positive(terms: Terms, points: Points) -> None:
    """At a wall of the orthant the noise must vanish and the drift must not point outward."""
    for i, x in enumerate(terms.space.xs):
        moderate = {symbol: values[: _PROBES // 2] for symbol, values in points.items()}
        near, nearer = (moderate | {x: np.array(distance)} for distance in (1e-30, 1e-60))
        drift, variance = with_values(terms.drift[i]), with_values(terms.diffusion[i, i])
        outward = np.maximum(-evaluate(drift, nearer), 0) > 0.5 * np.abs(evaluate(drift, near))
        spread = evaluate(variance, nearer)
        # A drift that blows up inward, as a Bessel process's does, holds the noise off the wall.
        held = 2e-60 * evaluate(drift, nearer) >= spread * (1 - 1e-9)
        noisy = (spread > 0.5 * evaluate(variance, near)) & ~held
        wall = moderate | {x: np.array(0.0)}
        for bad, cause in ((outward, "drift points outward"), (noisy, "diffusion does not vanish")):
            _refuse_where(
                bad,
                f"The process leaves {terms.space}: its {cause} on the wall{{at}}. "
                "Scale the term by E.x, or use dmmc.Real.",
                sp.Tuple(x, drift, variance),
                wall,
            )


def _check_periodic(terms: Terms, period: float, points: Points) -> None:
    for name, term in (("drift", terms.drift), ("diffusion", terms.diffusion)):
        values = evaluate_matrix(term, points)
        for x in terms.space.xs:
            gap = np.abs(evaluate_matrix(term, points | {x: points[x] + period}) - values).max(axis=(1, 2))
            message = f"{name} is not periodic in {x}{{at}}. On {terms.space} write it with sin(2π x/period) or cos."
            _refuse_where(gap > 1e-7 * np.abs(values).max(), message, term, points)


def _check_continuous(terms: Terms, points: Points) -> None:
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
    _refuse_where(
        gap(low, high) > 1e-3 * whole + 1e-9 * np.abs(at(low)).max(axis=(1, 2)),
        "diffusion is discontinuous{at}, so the backward process has no drift there. Smooth the step, as with tanh.",
        terms.diffusion,
        points | dict(zip(terms.space.xs, low.round(9), strict=True)),
    )
