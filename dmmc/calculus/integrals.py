"""Antiderivatives in bounded time. Each is checked by differentiating it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.budget import within_budget
from dmmc.errors import Error
from dmmc.language.exact import rational
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.symbols import Schedule, t, with_values, written_out

KINKS = (sp.Piecewise, sp.Abs, sp.Min, sp.Max, sp.sign, sp.Heaviside, sp.floor, sp.ceiling, sp.Mod)
_EARLIER_TIMES = tuple(sp.Dummy(name, positive=True) for name in "suvw")
_LARGEST_POWER = 64


def is_tame(expr: sp.Basic) -> bool:
    """Whether sympy can take `expr` as a polynomial without arithmetic on huge numbers, which no budget stops."""
    exponents = [power.exp for power in expr.atoms(sp.Pow)] + [power.args[0] for power in expr.atoms(sp.exp)]
    numbers = sp.Tuple(*exponents).atoms(sp.Rational)
    return all(max(abs(number.p), number.q) <= _LARGEST_POWER for number in numbers)


def shortest(expr: sp.Expr) -> sp.Expr:
    """The shortest of a few cheap rewritings of `expr`."""
    rewritings = [lambda: sp.factor_terms(expr), lambda: sp.powsimp(sp.expand(expr, log=False))]
    if is_tame(expr) and not expr.has(sp.Integral, *KINKS):
        rewritings.append(lambda: sp.factor(expr))
    forms = [] if expr.is_Atom else [within_budget(rewriting, 60_000) for rewriting in rewritings]
    return min([expr, *(form for form in forms if form is not None)], key=sp.count_ops)


def agree(first: sp.Expr, second: sp.Expr, points: Mapping[sp.Symbol, Any]) -> bool:
    """Whether two expressions have the same values, to rounding, wherever the second is finite."""
    try:
        a, b = (evaluate(with_stand_ins(expr), points) for expr in (first, second))
    except Error:
        return False
    known = np.isfinite(b)
    return bool(known.any() and np.allclose(a[known], b[known], rtol=1e-7, atol=1e-11 * np.median(abs(b[known]))))


def with_stand_ins(expr: Any) -> Any:
    """`expr` with an arbitrary function in place of each unspecified schedule, so that it has values."""
    names = {function: sum(map(ord, function.name)) for function in expr.atoms(AppliedUndef)}
    stand_ins = {function: 2 + sp.sin(t + number) for function, number in names.items()}
    return expr.subs(stand_ins).doit() if names else expr


def antiderivative(integrand: sp.Expr, x: sp.Symbol, points: Mapping[sp.Symbol, Any]) -> sp.Expr | None:
    """A real antiderivative that is right at `points`, or None if none is found quickly."""
    if integrand.has(*KINKS):
        return None
    found = None
    for terms in _splittings(integrand, x):
        parts = [_by_inspection(term, x) for term in terms]
        if None not in parts:
            found = sp.Add(*parts)
            break
    if found is None and is_tame(integrand):
        found = within_budget(lambda: sp.integrate(integrand, x, heurisch=False, meijerg=False, conds="none"))
    if found is None or found.has(sp.Integral, sp.I, sp.RootSum, sp.Piecewise):
        return None

    def real_logarithm(argument: sp.Expr) -> sp.Expr:
        return sp.log(-argument if np.all(evaluate(argument, points) < 0) else argument)

    try:
        found = found.replace(sp.log, real_logarithm)
    except Error:
        return None
    return found if agree(found.diff(x), integrand, points) else None


def _splittings(integrand: sp.Expr, x: sp.Symbol) -> Iterator[tuple[sp.Expr, ...]]:
    """The integrand as a sum of terms, in coarse ways first."""
    if not integrand.is_polynomial(x):
        yield (integrand,)
        for factor in sp.Mul.make_args(integrand):
            if factor.is_Add and not factor.is_polynomial(x):
                yield tuple(integrand / factor * term for term in factor.args)
    if expanded := within_budget(lambda: sp.expand_mul(sp.expand_multinomial(integrand)), 60_000):
        yield sp.Add.make_args(expanded)


def _by_inspection(integrand: sp.Expr, x: sp.Symbol) -> sp.Expr | None:
    """Integrands of the form c u′ g(u), for g an exponential, a power or a tangent."""
    constant, rest = integrand.as_independent(x, as_Add=False)
    if not integrand.has(x):
        return integrand * x
    factors = sp.Mul.make_args(sp.powsimp(rest, combine="exp").replace(sp.exp, lambda u: sp.exp(sp.expand_mul(u))))
    for factor in factors:
        base, exponent = factor.as_base_exp()
        if isinstance(factor, sp.tan):
            inner, outer = factor.args[0], -sp.log(sp.cos(factor.args[0]))
        elif not base.has(x):
            inner, outer = exponent, factor / sp.log(base)
        elif not exponent.has(x):
            inner, outer = base, sp.log(base) if exponent == -1 else base ** (exponent + 1) / (exponent + 1)
        else:
            continue
        ratio = sp.factor_terms(sp.Mul(*factors) / factor / inner.diff(x))
        if not ratio.has(x):
            return _with_decimals_merged(constant * ratio * outer)
    return None


def _with_decimals_merged(product: sp.Expr) -> sp.Expr:
    """One number for the constant factors, if one of them came from a rounded float and so cannot cancel."""
    constant = sp.Mul(*(factor for factor in sp.Mul.make_args(product) if factor.is_number))
    if all(max(abs(number.p), number.q) < 10**12 for number in constant.atoms(sp.Rational)):
        return product
    return rational(float(constant)) * sp.Mul(*(f for f in sp.Mul.make_args(product) if not f.is_number))


def time_integral(integrand: sp.Expr, end_time: float) -> sp.Expr:
    """∫₀ᵗ `integrand`. It stays an integral if it holds a named schedule, or has no quick closed form."""
    if not integrand.has(Schedule, AppliedUndef, sp.Integral):
        primitive = antiderivative(integrand, t, {t: probe_times(end_time, 16)})
        if primitive is not None:
            # log(u/u(0)) vanishes at the start by itself, with no constant to cancel against.
            scaled = primitive.replace(sp.log, lambda u: sp.log(u / u.subs(t, 0) if u.has(t) else u))
            for form in (scaled, primitive):
                if not (start := form.subs(t, 0)).has(sp.nan, sp.zoo, sp.oo, -sp.oo):
                    return form - start
    constant, rest = sp.factor_terms(integrand).as_independent(t, as_Add=False)
    if isinstance(rest, Schedule) and rest.order and rest.time == t:
        named = rest.func(*rest.args[:3], rest.order - 1)
        start = named.written_out().subs(t, 0)
        # Across a jump, a schedule is not the integral of its derivative.
        if not written_out(named).has(*KINKS) and with_values(start).is_finite:
            return constant * (named - start)
    earlier = next(symbol for symbol in _EARLIER_TIMES if not rest.has(symbol))
    return constant * sp.Integral(rest.xreplace({t: earlier}), (earlier, 0, t))
