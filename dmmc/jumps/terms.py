"""Splits a declared jump density into non-negative terms in the displacement z."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy as sp
from sympy.logic.boolalg import Boolean

from dmmc.calculus.roots import roots
from dmmc.jumps.probes import Probes, Unsupported

MAX_TERMS = 32


class Chart(NamedTuple):
    """The coordinate in which displacements are measured: x, or log x."""

    logarithmic: bool = False

    def moved(self, x: sp.Expr, z: sp.Expr) -> sp.Expr:
        return x * sp.exp(z) if self.logarithmic else x + z

    def gap(self, x: sp.Expr, y: sp.Expr) -> sp.Expr:
        return sp.expand_log(sp.log(y / x)) if self.logarithmic else y - x

    def stretch(self, x: sp.Expr) -> sp.Expr:
        """dx/dz."""
        return x if self.logarithmic else sp.S.One


class Term(NamedTuple):
    """A density over the `free` coordinates of z. In `displacement` each other one has the value that a δ gives it.

    The density is the product of `factors`, of which a condition counts as 1 where it holds and as 0 elsewhere.
    """

    factors: tuple[Any, ...]
    free: tuple[sp.Symbol, ...]
    displacement: tuple[sp.Expr, ...]

    @property
    def density(self) -> sp.Expr:
        return product(self.factors)


def is_condition(factor: Any) -> bool:
    return isinstance(factor, Boolean) and not isinstance(factor, sp.Expr)


def product(factors: Iterable[Any]) -> sp.Expr:
    listed = list(factors)
    value = sp.Mul(*(factor for factor in listed if not is_condition(factor)))
    return sp.Piecewise((value, sp.And(*filter(is_condition, listed))), (0, True))


def split(jump: sp.Expr, chart: Chart, probes: Probes) -> list[Term]:
    space, terms = probes.space, []
    for rate, landings in _without_atoms(jump, space.ys, {}):
        axes = list(zip(space.xs, space.ys, probes.zs, strict=True))
        targets = {y: chart.moved(x, z) for x, y, z in axes if y not in landings}
        ends = [landings.get(y, y).xreplace(targets) for y in space.ys]
        displacement = tuple(sp.expand(chart.gap(x, end)) for x, end in zip(space.xs, ends, strict=True))
        density = rate.xreplace(targets) * sp.Mul(*map(chart.stretch, targets.values()))
        inside = [end > space.lower for end in ends if space.lower.is_finite]
        inside += [end < space.upper for end in ends if space.is_bounded]
        free = tuple(z for _, y, z in axes if y not in landings)
        for factors in _products(density, free, probes):
            factors = [_plainest(f, chart, probes) for f in factors] + [test for test in inside if test != sp.true]
            term = Term(_without_idle_state(factors, probes), free, displacement)
            terms += [term] * (term.density != 0)
        if len(terms) > MAX_TERMS:
            raise Unsupported(f"the jump kernel is a sum of more than the limit of {MAX_TERMS} terms")
    return _with_halves_joined(terms, probes)


def _with_halves_joined(terms: list[Term], probes: Probes) -> list[Term]:
    """A power of |z| that was written for z > 0 and for z < 0 apart is one term, and perhaps a stable one."""
    for first, second in itertools.permutations(terms, 2):
        if len(first.free) != 1 or first.displacement != second.displacement:
            continue
        (z,) = first.free
        varying = [factor for factor in first.factors if factor.has(z) and not is_condition(factor)]
        if len(varying) != 1 or varying[0].as_base_exp()[0] not in (z, sp.Abs(z)):
            continue
        tests = [f for f in first.factors + second.factors if f.has(z) and is_condition(f)]
        if not all(test.is_Relational and set(test.args) == {z, sp.S.Zero} for test in tests):
            continue
        whole = first._replace(factors=tuple(f.xreplace({z: sp.Abs(z)}) for f in first.factors if f not in tests))
        if probes.equal(whole.density, first.density + second.density):
            others = list(terms)
            others[terms.index(first)] = whole
            others.remove(second)
            return _with_halves_joined(others, probes)
    return terms


def _without_atoms(
    rate: sp.Expr, ys: tuple[sp.Symbol, ...], landings: dict[sp.Symbol, sp.Expr]
) -> Iterator[tuple[sp.Expr, dict[sp.Symbol, sp.Expr]]]:
    """Each δ fixes one coordinate of the target."""
    delta = next(iter(sp.ordered(rate.atoms(sp.DiracDelta))), None)
    if delta is None:
        yield from [(rate, landings)] * (rate != 0)
        return
    yield from _without_atoms(rate.xreplace({delta: sp.S.Zero}), ys, landings)
    y = next((y for y in reversed(ys) if delta.has(y)), None)
    found = None if y is None or len(delta.args) > 1 else roots(delta.args[0], y)
    if found is None:
        raise Unsupported(f"{delta} cannot be solved for the target E.y")
    if any(root.exists.has(*ys) and root.exists.has(sp.atan2, sp.im) for root in found):
        raise Unsupported(f"{delta} puts jumps on a curved surface. Give it a small width, as a narrow Gaussian")
    marker = sp.Dummy()
    mass = rate.xreplace({delta: marker}).diff(marker) / sp.Abs(delta.args[0].diff(y))
    for value, exists in found:
        fixed = {other: end.subs(y, value) for other, end in landings.items()} | {y: value}
        yield from _without_atoms(product([mass.subs(y, value), exists]), ys, fixed)


def _products(density: sp.Expr, free: tuple[sp.Symbol, ...], probes: Probes) -> list[list[Any]]:
    """Multiplies out sums and cases in z, as far as every part stays non-negative."""
    if density.is_Add and density.has(*free) and all(probes.sign(term) in (0, 1) for term in density.args):
        return [factors for term in density.args for factors in _products(term, free, probes)]
    if isinstance(density, sp.Heaviside):
        return [_tests(density.args[0] > 0, free)]
    if isinstance(density, sp.Max) and density.has(*free) and len(density.args) == 2 and 0 in density.args:
        value = sp.Add(*density.args)
        return [[*_tests(value > 0, free), value]]
    if isinstance(density, sp.Piecewise):
        cases, earlier = [], sp.true
        for value, condition in density.args:
            tests = _tests(sp.to_nnf(earlier & condition, False), free)
            cases += [tests + factors for factors in _products(value, free, probes)] if value != 0 else []
            earlier &= ~condition
        return cases
    if not density.is_Mul:
        return [[density]]
    products: list[list[Any]] = [[]]
    for factor in density.args:
        parts = _products(factor, free, probes)
        parts = parts if len(parts) * len(products) <= MAX_TERMS else [[factor]]
        products = [first + second for first in products for second in parts]
    return products


def _tests(condition: Any, free: tuple[sp.Symbol, ...]) -> list[Any]:
    """The parts of a conjunction. A bound on the largest coordinate is one on each."""
    if isinstance(condition, sp.And):
        return [test for part in condition.args for test in _tests(part, free)]
    if isinstance(condition, sp.Lt | sp.Le | sp.Gt | sp.Ge):
        gap = condition.gts - condition.lts
        for largest in sp.ordered(gap.atoms(sp.Max)):
            if largest.has(*free) and not (gap + largest).has(*free):
                return [entry < gap + largest for entry in largest.args]
    return [condition] * (condition != sp.true)


def _plainest(factor: Any, chart: Chart, probes: Probes) -> Any:
    factor = sp.expand_log(factor) if chart.logarithmic and not is_condition(factor) else factor
    (factor,) = _without_idle_state([factor], probes)
    return factor


def _without_idle_state(factors: list[Any], probes: Probes) -> tuple[Any, ...]:
    """x² − 2xy + y² still mentions x once y is x + z, though it does not depend on it."""
    xs = probes.space.xs
    if not any(factor.has(*xs) for factor in factors):
        return tuple(factors)
    fixed = [factor.xreplace(dict.fromkeys(xs, probes.space.neutral)) for factor in factors]
    defined = not any(factor.has(sp.nan, sp.zoo) for factor in fixed)
    forms = product(factors), product(fixed)
    return tuple(fixed if defined and probes.equal(*forms) and probes.equal_far_out(*forms) else factors)
