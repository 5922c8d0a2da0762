"""The laws of a displacement that can be drawn exactly: Gaussian, exponential, uniform and power-law ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy as sp

from dmmc.jumps.lines import Line, line
from dmmc.jumps.probes import Dice, Probes
from dmmc.jumps.terms import Term, is_condition, product

_MAX_CORRELATED = 4
_RADIUS = sp.Dummy("r", positive=True)


class Shape(NamedTuple):
    """A term's density is `base` · `rest`. The base has the integral `mass`, and `draw` follows it, normalised.

    `spread` is the base's covariance, where it is Gaussian in every free coordinate.
    """

    name: str
    mass: sp.Expr
    draw: dict[sp.Symbol, sp.Expr]
    base: sp.Expr
    rest: sp.Expr = sp.S.One
    spread: sp.ImmutableMatrix | None = None


def norm(vector: Sequence[sp.Expr]) -> sp.Expr:
    return sp.sqrt(sp.Add(*(entry**2 for entry in vector)))


def sphere_area(size: int) -> sp.Expr:
    return 2 * sp.pi ** sp.Rational(size, 2) / sp.gamma(sp.Rational(size, 2))


def along_random_ray(free: Sequence[sp.Symbol], radius: sp.Expr, dice: Dice) -> dict[sp.Symbol, sp.Expr]:
    if len(free) == 1:
        return {free[0]: radius * sp.Piecewise((1, dice.uniform() < sp.S.Half), (-1, True))}
    normals = [dice.normal() for _ in free]
    return {z: radius * normal / norm(normals) for z, normal in zip(free, normals, strict=True)}


def exact_shapes(term: Term, probes: Probes) -> Iterator[Shape]:
    """Bases that are made of some of the term's own factors. If one has them all, its `rest` is 1."""
    if not term.free:
        yield Shape("fixed-size", term.density, {}, term.density)
        return
    constants = [factor for factor in term.factors if not factor.has(*term.free)]
    factors = [part for factor in term.factors if factor.has(*term.free) for part in _by_axis(factor, term.free)]
    for find in (_by_coordinates, _by_radius) if len(term.free) > 1 else (_by_coordinates,):
        if (shape := find(factors, term.free, probes)) is not None:
            yield shape._replace(mass=product([*constants, shape.mass]), base=product([*constants, shape.base]))


def _by_axis(factor: Any, free: Sequence[sp.Symbol]) -> list[Any]:
    """An exponential of a sum, as one factor per term. What is free of z stays with a linear term, which it offsets."""
    if is_condition(factor) or factor.as_base_exp()[0].has(*free):
        return [factor]
    base, exponent = factor.as_base_exp()
    offset, varying = sp.expand_mul(exponent).as_independent(*free, as_Add=True)
    parts = list(sp.Add.make_args(varying))
    linear = [part for part in parts if part.as_independent(*free, as_Add=False)[1] in free]
    parts = [part for part in parts if part not in linear]
    by_axis = [sp.Add(*(part for part in linear if part.has(z))) for z in free]
    first, *others = [part for part in by_axis if part != 0] or [sp.S.Zero]
    return [sp.exp(part * sp.log(base)) for part in (*parts, first + offset, *others) if part != 0]


def _by_coordinates(factors: list[Any], free: Sequence[sp.Symbol], probes: Probes) -> Shape | None:
    dice = Dice()
    bells = [f for f in factors if isinstance(f, sp.exp) and _is_quadratic(f.exp, free)]
    axes = [z for z in free if any(sp.expand(bell.exp).diff(z, 2) != 0 for bell in bells if bell.has(z))]
    bells = [bell for bell in bells if not bell.has(*set(free) - set(axes))] if axes else []
    parts = [_gaussian(sp.Add(*(bell.exp for bell in bells)), axes, dice, probes)] if axes else []
    rest = [factor for factor in factors if factor not in bells]
    for z in (z for z in free if z not in axes):
        found = line([f for f in rest if not f.has(*set(free) - {z}) and f.has(z)], z, -sp.oo, dice, probes)
        if found is None:
            return None
        parts.append(Shape(found.name, found.mass, {z: found.draw}, product(found.factors)))
        rest = [factor for factor in rest if factor not in found.factors]
    shapes = [part for part in parts if part is not None]
    if len(shapes) < len(parts):
        return None
    constants = [factor for factor in rest if not factor.has(*free)]
    return Shape(
        " and ".join(dict.fromkeys(shape.name for shape in shapes)),
        sp.Mul(*constants, *(shape.mass for shape in shapes)),
        {z: value for shape in shapes for z, value in shape.draw.items()},
        sp.Mul(*constants, *(shape.base for shape in shapes)),
        product(factor for factor in rest if factor not in constants),
        shapes[0].spread if len(axes) == len(free) else None,
    )


def _is_quadratic(exponent: sp.Expr, free: Sequence[sp.Symbol]) -> bool:
    return bool(exponent.is_polynomial(*free)) and all(
        exponent.diff(*zs) == 0 for zs in itertools.combinations_with_replacement(exponent.free_symbols & set(free), 3)
    )


def _gaussian(exponent: sp.Expr, axes: list[sp.Symbol], dice: Dice, probes: Probes) -> Shape | None:
    origin = dict.fromkeys(axes, sp.S.Zero)
    precision = (-sp.hessian(exponent, axes)).applyfunc(sp.factor_terms)
    slope = sp.Matrix([exponent.diff(z).xreplace(origin) for z in axes])
    if not precision.is_diagonal() and precision.free_symbols and len(axes) > _MAX_CORRELATED:
        return None
    unit, pivots = precision.LDLdecomposition(hermitian=False)
    if any(probes.sign(pivot) != 1 for pivot in pivots.diagonal()):
        return None
    root = unit.T.upper_triangular_solve(sp.diag(*(1 / sp.sqrt(pivot) for pivot in pivots.diagonal())))
    mean = (root * root.T * slope).applyfunc(sp.factor_terms)
    # At its centre the exponent has no large terms that would have to cancel.
    top = sp.exp(sp.factor_terms(exponent.xreplace(dict(zip(axes, mean, strict=True)))))
    mass = top * sp.Mul(*(sp.sqrt(2 * sp.pi) * width for width in root.diagonal()))
    draw = mean + root * sp.Matrix([dice.normal() for _ in axes])
    spread = sp.ImmutableMatrix(root * root.T)
    return Shape("Gaussian", mass, dict(zip(axes, draw, strict=True)), sp.exp(exponent), spread=spread)


def _by_radius(factors: list[Any], free: Sequence[sp.Symbol], probes: Probes) -> Shape | None:
    on_axis = dict.fromkeys(free, sp.S.Zero) | {free[0]: _RADIUS}
    radial = {}
    for factor in factors:
        profile = factor.xreplace(on_axis)
        if not profile.has(sp.nan, sp.zoo) and probes.equal(
            product([factor]), product([profile.xreplace({_RADIUS: norm(free)})])
        ):
            radial[factor] = profile
    dice, shell = Dice(), _RADIUS ** (len(free) - 1)
    found: Line | None = line([shell, *radial.values()], _RADIUS, sp.S.Zero, dice, probes)
    if found is None or shell not in found.factors:
        return None
    used = [factor for factor, profile in radial.items() if profile in found.factors]
    return Shape(
        f"radial {found.name}",
        sphere_area(len(free)) * found.mass,
        along_random_ray(free, found.draw, dice),
        product(used),
        product(factor for factor in factors if factor not in used),
    )
