"""Densities on a line that are, between their kinks, constants, exponentials or powers: mass and inverse CDF."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.relational import Relational

from dmmc.jumps.probes import Dice, Probes
from dmmc.jumps.terms import is_condition

_MAX_PIECES = 16
_MAX_ERLANG = 16
_SWITCHES = (sp.Abs, sp.sign, sp.Heaviside, Relational)


class Line(NamedTuple):
    """The law whose density is the product of `factors`."""

    name: str
    mass: sp.Expr
    draw: sp.Expr
    factors: list[Any]


class _Piece(NamedTuple):
    """`scale` · exp(`offset` + `slope` z) · `base`^`power` between `low` and `high`, where `base` is linear in z."""

    low: sp.Expr
    high: sp.Expr
    scale: sp.Expr
    offset: sp.Expr
    slope: sp.Expr
    base: sp.Expr
    power: sp.Expr


def line(factors: list[Any], z: sp.Symbol, low: sp.Expr, dice: Dice, probes: Probes) -> Line | None:
    """The law from as many of `factors` as have a closed form together, and a finite mass above `low`."""
    usable = [factor for factor in factors if _pieces([factor], z, low, probes) is not None]
    exponentials = [factor for factor in usable if isinstance(factor, sp.exp)]
    conditions = list(filter(is_condition, usable))
    others = [factor for factor in usable if factor not in exponentials]
    choice, fraction = dice.uniform(), dice.uniform()
    for chosen in (usable, conditions + exponentials, others, conditions):
        laws = [_law(piece, z, fraction, dice, probes) for piece in _pieces(chosen, z, low, probes) or ()]
        known = [law for law in laws if law is not None]
        if laws and len(known) == len(laws):
            names, masses, draws = zip(*known, strict=True)
            *starts, mass = itertools.accumulate(masses)
            tests = [choice * mass < start for start in starts] + [True]
            name = " and ".join(dict.fromkeys(names))
            return Line(name, mass, sp.Piecewise(*zip(draws, tests, strict=True), evaluate=len(laws) == 1), chosen)
    return None


def _pieces(factors: list[Any], z: sp.Symbol, low: sp.Expr, probes: Probes) -> list[_Piece] | None:
    stretches = list(itertools.islice(_smooth(sp.Tuple(*factors), z, low, sp.oo, probes), _MAX_PIECES + 1))
    pieces = []
    for start, end, smooth in stretches:
        if any(is_condition(factor) and factor != sp.true for factor in smooth):
            return None
        scale, offset, slope, base, power = sp.S.One, sp.S.Zero, sp.S.Zero, z, sp.S.Zero
        for factor in sp.Mul.make_args(sp.Mul(*(factor for factor in smooth if factor != sp.true))):
            inner, exponent = factor.as_base_exp()
            if not factor.has(z):
                scale *= factor
            elif isinstance(factor, sp.exp) and _is_linear(exponent, z):
                offset, slope = offset + exponent.subs(z, 0), slope + exponent.diff(z)
            elif power == 0 and _is_linear(inner, z) and not exponent.has(z):
                base, power = inner, exponent
            else:
                return None
        if slope == 0:
            scale, offset = scale * sp.exp(offset), sp.S.Zero
        pieces.append(_Piece(start, end, scale, offset, slope, base, power))
    return pieces if len(pieces) <= _MAX_PIECES else None


def _is_linear(expr: sp.Expr, z: sp.Symbol) -> bool:
    return bool(expr.is_polynomial(z)) and not expr.diff(z).has(z)


def _smooth(
    factors: sp.Tuple, z: sp.Symbol, low: sp.Expr, high: sp.Expr, probes: Probes
) -> Iterator[tuple[sp.Expr, sp.Expr, sp.Tuple]]:
    """The stretches between kinks on which the product is not zero, and what its factors are there."""
    if any(factor in (sp.false, 0) for factor in factors):
        return
    for switch in sp.postorder_traversal(factors):
        if not (isinstance(switch, _SWITCHES) and switch.has(z)):
            continue
        gap = switch.lhs - switch.rhs if isinstance(switch, Relational) else switch.args[0]
        if (crossings := _crossings(gap, z, probes)) is None:
            continue
        cuts, sign = crossings
        for start, end in itertools.pairwise([-sp.oo, *cuts, sp.oo]):
            start, end = _larger(low, start, probes), -_larger(-high, -end, probes)
            if start != (end := _larger(start, end, probes)):
                yield from _smooth(factors.xreplace({switch: _settled(switch, sign)}), z, start, end, probes)
            sign = -sign
        return
    yield low, high, factors


def _crossings(gap: sp.Expr, z: sp.Symbol, probes: Probes) -> tuple[list[sp.Expr], int] | None:
    """Where a linear or quadratic `gap` changes sign, and its sign to the left of that."""
    if not gap.is_polynomial(z) or gap.diff(z, 3) != 0:
        return None
    c, b, a = (sp.factor_terms(gap.diff(z, order).subs(z, 0)) for order in range(3))
    if a == 0:
        return ([-c / b], -sign) if (sign := probes.sign(b)) else None
    if not (sign := probes.sign(a)) or probes.sign(b * b - 2 * a * c) != 1:
        return None
    half = sp.sqrt(sp.factor_terms(b * b - 2 * a * c)) / (sign * a)
    return [-b / a - half, -b / a + half], sign


def _settled(switch: Any, sign: int) -> Any:
    if isinstance(switch, Relational):
        return switch.func(sign, 0)
    return sign * switch.args[0] if isinstance(switch, sp.Abs) else switch.func(sign)


def _larger(first: sp.Expr, second: sp.Expr, probes: Probes) -> sp.Expr:
    if first == -sp.oo or second == sp.oo:
        return second
    if first == sp.oo or second == -sp.oo:
        return first
    sign = probes.sign(first - second)
    return sp.Max(first, second) if sign is None else first if sign >= 0 else second


def _law(piece: _Piece, z: sp.Symbol, u: sp.Expr, dice: Dice, probes: Probes) -> tuple[str, sp.Expr, sp.Expr] | None:
    """The name, the mass and a draw. Small values of the uniform `u` give the tail."""
    low, high, scale, offset, slope, base, power = piece
    if power == 0 and slope == 0:
        return None if (high - low).has(sp.oo) else ("uniform", scale * (high - low), low + u * (high - low))
    if power != 0 and slope == 0:
        return _power_law(piece, z, u, probes)
    sign = probes.sign(slope)
    if not sign or (near := high if sign > 0 else low).has(sp.oo, -sp.oo):
        return None
    # Far from z = 0 the two parts of the exponent cancel, and either alone would overflow.
    top = offset + slope * near
    mass = scale * sp.exp(0 if sp.expand(top) == 0 else top) / (sign * slope)
    if power == 0:
        beyond = sp.S.Zero if (high - low).has(sp.oo) else sp.exp(-sign * slope * (high - low))
        return "exponential", mass * (1 - beyond), near + sp.log(beyond + u * (1 - beyond)) / slope
    if not (power.is_Integer and 0 < power <= _MAX_ERLANG and base.subs(z, near) == 0 and (high - low).has(sp.oo)):
        return None
    waits = sp.Add(sp.log(u), *(sp.log(dice.uniform()) for _ in range(power)))
    return "gamma", mass * sp.factorial(power) * (-base.diff(z) / slope) ** power, near + waits / slope


def _power_law(piece: _Piece, z: sp.Symbol, u: sp.Expr, probes: Probes) -> tuple[str, sp.Expr, sp.Expr] | None:
    low, high, scale, _, _, base, power = piece
    inside = (low + high) / 2 if not (high - low).has(sp.oo) else low + 1 if low != -sp.oo else high - 1
    if inside.has(sp.oo):
        return None
    if probes.sign(base.subs(z, inside)) == -1:
        base, scale = -base, scale * (-1) ** power
    rising, order = probes.sign(base.diff(z)), power + 1
    if not rising:
        return None
    near, far = (sp.oo if end.has(sp.oo, -sp.oo) else base.subs(z, end) for end in (low, high)[::rising])
    if near == sp.oo or probes.sign(near) not in (0, 1):
        return None
    if (far == sp.oo and probes.sign(order) != -1) or (probes.sign(near) == 0 and probes.sign(order) != 1):
        return None
    if probes.sign(order) == 0:
        size, value = sp.log(far / near), far * (near / far) ** u
    else:
        first, last = (sp.S.Zero if end in (0, sp.oo) else end**order for end in (near, far))
        size, value = (last - first) / order, (last + u * (first - last)) ** (1 / order)
    return "power-law", scale * size / (rising * base.diff(z)), (value - base.subs(z, 0)) / base.diff(z)
