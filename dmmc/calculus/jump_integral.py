"""`JumpIntegral`: an integral over a jump's displacement, and the collapse of δs under it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.binder import Binder
from dmmc.calculus.budget import within_budget
from dmmc.calculus.quadrature import NoValue, Quadrature
from dmmc.calculus.rewrites import is_undefined, replaced, where
from dmmc.calculus.roots import roots
from dmmc.language.symbols import with_values

Limits = tuple[tuple[sp.Symbol, sp.Expr, sp.Expr], ...]

_INTEGRATE_CALLS = 1_500_000


class JumpIntegral(Binder, sp.Integral):
    """An `Integral` over z = y − x, read as a principal value.

    `doit` closes it where it splits into moments of the kernel. `evalf` is good to about ten digits, and
    leaves a divergent integral as it is.
    """

    def doit(self, **hints: Any) -> sp.Expr:
        body = self.function.doit(**hints) if hints.get("deep", True) else self.function
        closed = None if body.atoms(AppliedUndef) else _by_moments(body, self.limits)
        return self.func(body, *self.limits) if closed is None else closed

    def _eval_evalf(self, prec: int) -> sp.Expr | None:
        value = _number(self)
        return None if value is None else sp.Float(value)

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        """Leibniz's rule, with a term for each wall and each edge of a Piecewise that moves."""
        body, limits = self.function, tuple(map(tuple, self.limits))
        slope = body.diff(symbol)
        for edge in body.atoms(sp.Lt, sp.Le, sp.Gt, sp.Ge):
            gap = edge.gts - edge.lts
            if gap.has(*self.variables) and gap.free_symbols <= body.free_symbols:
                step = body.xreplace({edge: sp.true}) - body.xreplace({edge: sp.false})
                slope += sp.DiracDelta(gap) * gap.diff(symbol) * step
        total = integral([(slope, sp.S.One)], limits)
        for z, lower, upper in limits:
            others = tuple(limit for limit in limits if limit[0] != z)
            for wall, inward in ((lower, 1), (upper, -1)):
                if wall.has(symbol):
                    total -= integral([(inward * wall.diff(symbol), _at_wall(body, z, wall, inward))], others)
        return total


def integral(products: Iterable[tuple[sp.Expr, sp.Expr]], limits: Limits) -> sp.Expr:
    """∫ Σ rate · weight dz, for pairs (rate, weight). Each δ in a rate removes one integration."""
    weights: dict[Limits, dict[sp.Expr, sp.Expr]] = defaultdict(lambda: defaultdict(int))
    for product in products:
        for rate, weight, remaining in _collapsed(*product, limits):
            weights[remaining][rate] += weight
    bodies = {over: sp.Add(*(rate * weight for rate, weight in by.items())) for over, by in weights.items()}
    return sp.Add(*(_unless_odd(body, over) for over, body in bodies.items()))


def merged(expr: sp.Expr) -> sp.Expr:
    """`expr` with its integrals over one region joined, since apart they may diverge."""
    regions: dict[tuple[Any, ...], tuple[Limits, sp.Expr]] = {}
    rest = []
    for term in sp.Add.make_args(expr):
        factor, part = term.as_coeff_Mul()
        if not isinstance(part, JumpIntegral):
            rest.append(term)
            continue
        region = tuple((z.name, lower, upper) for z, lower, upper in part.limits)
        limits, body = regions.get(region, (part.limits, sp.S.Zero))
        renamed = part.function.xreplace({z: own[0] for z, own in zip(part.variables, limits, strict=True)})
        regions[region] = limits, body + factor * renamed
    return sp.Add(*rest, *(_unless_odd(body, limits) for limits, body in regions.values()))


def _collapsed(rate: sp.Expr, weight: sp.Expr, limits: Limits) -> Iterator[tuple[sp.Expr, sp.Expr, Limits]]:
    if rate == 0 or weight == 0:
        return
    deltas = [delta for delta in sp.ordered(rate.atoms(sp.DiracDelta)) if len(delta.args) == 1]
    for delta in deltas:
        for z, lower, upper in limits:
            landings = roots(delta.args[0], z)
            if landings is None:
                continue
            yield from _collapsed(rate.xreplace({delta: sp.S.Zero}), weight, limits)
            marker = sp.Dummy()
            mass = rate.xreplace({delta: marker}).diff(marker) / sp.Abs(delta.args[0].diff(z))
            others = tuple(limit for limit in limits if limit[0] != z)
            for landing, exists in landings:
                mass_there, weight_there = (replaced(part, {z: landing}) for part in (mass, weight))
                inside = exists & _between(lower, landing, upper)
                yield from _collapsed(mass_there, where(inside, weight_there), others)
            return
    yield rate, weight, limits


def _between(lower: sp.Expr, value: sp.Expr, upper: sp.Expr) -> Any:
    gaps = [value - lower] * (lower != -sp.oo) + [upper - value] * (upper != sp.oo)
    return sp.And(*(gap > 0 for gap in gaps))


def _unless_odd(body: sp.Expr, limits: Limits) -> sp.Expr:
    if not limits:
        return body
    symmetric = all(lower == -upper for _, lower, upper in limits)
    if symmetric and body + replaced(body, {z: -z for z, _, _ in limits}) == 0:
        return sp.S.Zero
    return JumpIntegral(body, *limits)


def _at_wall(body: sp.Expr, z: sp.Symbol, wall: sp.Expr, inward: int) -> sp.Expr:
    value = replaced(body, {z: wall})
    if not is_undefined(value):
        return value
    gap = sp.Dummy("gap", positive=True)
    limit = sp.Limit(replaced(body, {z: wall + inward * gap}), gap, 0)
    closed = within_budget(lambda: limit.doit(deep=False), _INTEGRATE_CALLS)
    return limit if closed is None else closed


@functools.lru_cache(maxsize=256)  # sympy evaluates a number to print it or to learn its sign
def _number(integral: JumpIntegral) -> float | None:
    valued = with_values(integral)
    if not isinstance(valued, JumpIntegral):
        return float(valued)
    if valued.free_symbols:
        return None
    # A derivative is left pending when a function is substituted for an undefined one.
    pending = {part: part.doit() for part in valued.function.atoms(sp.Derivative, sp.Subs)}
    try:
        return Quadrature(sp.Expr.__new__(JumpIntegral, valued.function.xreplace(pending), *valued.limits))()
    except NoValue:
        return None


def _by_moments(body: sp.Expr, limits: Limits) -> sp.Expr | None:
    """The integral in closed form, if each term is a product of constant one-dimensional integrals."""
    expanded = within_budget(lambda: sp.expand(body, trig=True, log=False))
    if expanded is None:
        return None
    total = sp.S.Zero
    for term in sp.Add.make_args(expanded):
        for limit in limits:
            term, factor = term.as_independent(limit[0], as_Add=False)
            moment = _moment(JumpIntegral(factor, limit))
            if moment is None:
                return None
            term *= moment
        total += term
    return total


@functools.lru_cache(maxsize=256)
def _moment(integral: JumpIntegral) -> sp.Expr | None:
    """sympy's closed form, provided that quadrature agrees with it."""
    number = _number(integral)
    if number is None:
        return None
    body, (z, lower, upper) = integral.function, integral.limits[0]
    if (lower, upper) != (-sp.oo, sp.oo):
        return None
    r = sp.Dummy("r", positive=True)
    folded = replaced(body, {z: r}) + replaced(body, {z: -r})
    # Folding removes |z|, but it would split a shifted Gaussian into two error functions.
    problem = (folded, (r, 0, sp.oo)) if folded == 0 or body.has(sp.Abs, sp.Heaviside) else (body, (z, lower, upper))
    closed = within_budget(lambda: sp.integrate(*problem, heurisch=False), _INTEGRATE_CALLS)
    if closed is None or closed.has(sp.Integral, sp.Piecewise, sp.meijerg):
        return None
    value = with_values(closed).evalf()
    return closed if value.is_Number and math.isclose(value, number, rel_tol=1e-7, abs_tol=1e-12) else None
