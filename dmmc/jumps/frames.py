"""Finds the centre and width that a density's one fixed profile follows, as the state and the time change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.jumps.probes import Probes
from dmmc.language.exact import rational
from dmmc.language.symbols import written_out

_MOST_GUESSES = 4
_LANDMARKS = (sp.Rational(3, 8), sp.Rational(-3, 8), sp.Rational(11, 8), sp.Rational(-11, 8))

Axes = tuple[sp.Symbol, ...]


class Frame(NamedTuple):
    """The density at z = `centre` + `width` · u is `height` times `profile` at u, which is written in z."""

    profile: sp.Expr
    centre: tuple[sp.Expr, ...]
    width: sp.Expr = sp.S.One
    height: sp.Expr = sp.S.One


def placed(density: sp.Expr, free: Axes, centre: tuple[sp.Expr, ...], width: sp.Expr = sp.S.One) -> sp.Expr:
    return density.xreplace({z: middle + width * z for z, middle in zip(free, centre, strict=True)})


def likely_centres(density: sp.Expr, free: Axes) -> list[tuple[sp.Expr, ...]]:
    """The displacements that the density's own formula suggests."""
    density = written_out(density)
    return list(itertools.islice(itertools.product(*(_centres(density, z, free) for z in free)), _MOST_GUESSES))


def moving_frame(density: sp.Expr, free: Axes, probes: Probes) -> Frame | None:
    """A frame whose profile is the same at every state and time, if the density's own formula suggests one."""
    density = written_out(density)
    if not density.has(*probes.states):
        return None
    anywhere = {symbol: rational(round(float(np.median(abs(at))), 6)) for symbol, at in probes.states.items()}
    for centre in likely_centres(density, free):
        widths = dict.fromkeys([sp.S.One, *_widths(placed(density, free, centre), free, probes)])
        for width in itertools.islice(widths, _MOST_GUESSES):
            standard = placed(density, free, centre, width)
            profile = standard.xreplace(anywhere)
            if profile.has(sp.nan, sp.zoo):
                continue
            for landmark in (dict.fromkeys(free, place) for place in _LANDMARKS):
                if (unit := profile.xreplace(landmark)).is_finite and probes.sign(unit) == 1:
                    height = sp.factor_terms(standard.xreplace(landmark)) / unit
                    if _agree(standard, height * profile, probes):
                        return Frame(profile, centre, width, sp.S.One if probes.equal(height, 1) else height)
                    break
    return None


def _agree(first: sp.Expr, second: sp.Expr, probes: Probes) -> bool:
    """At moderate states. Far out, rounding in the centre would hide a match."""
    a, b = (probes.values(expr)[probes.moderate] for expr in (first, second))
    known = np.isfinite(a) & np.isfinite(b)
    return bool((a[known] > 0).any() and np.isclose(a[known], b[known], rtol=1e-5, atol=1e-100).mean() > 0.999)


def _centres(density: sp.Expr, z: sp.Symbol, free: Axes) -> list[sp.Expr]:
    """Where each form that is linear in z alone vanishes, and 0."""
    sums = [form for form in sp.ordered(density.atoms(sp.Add)) if form.free_symbols & set(free) == {z}]
    lines = [form for form in sums if form.is_polynomial(z) and (slope := form.diff(z)) != 0 and not slope.has(z)]
    return list(dict.fromkeys([*(-form.xreplace({z: sp.S.Zero}) / form.diff(z) for form in lines), sp.S.Zero]))


def _widths(density: sp.Expr, free: Axes, probes: Probes) -> Iterator[sp.Expr]:
    """With g homogeneous in z: the size at which c · g(z) is 1, or at which the parts of c + g(z) are equal."""
    for form in sp.postorder_traversal(density):
        if isinstance(form, sp.core.relational.Relational):
            form = form.lhs - form.rhs
        if not (isinstance(form, sp.Add | sp.Mul) and form.has(*free) and form.has(*probes.states)):
            continue
        constant, varying = form.as_independent(*free, as_Add=form.is_Add)
        with np.errstate(all="ignore"):
            degrees = np.log2(probes.values(varying.xreplace({z: 2 * z for z in free})) / probes.values(varying))
        degrees = degrees[np.isfinite(degrees)]
        if constant != 0 and len(degrees) and np.ptp(degrees) < 1e-6 and degrees[0] > 0.01:
            unit = varying.xreplace(dict.fromkeys(free, sp.S.One))
            size = constant / unit if form.is_Add else 1 / (constant * unit)
            if size.has(*probes.states) and not size.has(sp.zoo, sp.nan):
                yield sp.Abs(size) ** (1 / rational(round(float(degrees[0]), 6)))
