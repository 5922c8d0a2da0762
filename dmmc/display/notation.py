"""Rewrites an expression into the notation of a paper. The result is for printing, not for computing."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.budget import within_budget
from dmmc.calculus.integrals import is_tame
from dmmc.calculus.jump_integral import JumpIntegral
from dmmc.calculus.rewrites import constant_and_rest
from dmmc.calculus.state_sum import StateSum
from dmmc.language.spaces import Space
from dmmc.language.symbols import Coordinate, Entry, Schedule, t
from dmmc.laws.base import Formula, Statement


class Indicator(sp.Expr):
    """1 where its condition holds, and 0 elsewhere."""

    is_commutative = True


class Over(sp.Expr):
    """A sum or an integral: (sign, what stands below it, what stands above it, body, variables).

    What stands below may be a condition, and is empty for the whole space, as is what stands above.
    """

    is_commutative = True

    def __new__(cls, sign: str, below: Any, above: Any, body: sp.Expr, variables: Any = ()) -> Any:
        symbol = sp.Symbol(str(sign))
        return sp.Expr.__new__(cls, symbol, sp.Tuple(*below), sp.Tuple(*above), body, sp.Tuple(*variables))


class Notation:
    """`in_targets` writes a jump integral over the target y, and not over the displacement z."""

    def __init__(self, space: Space, in_targets: bool) -> None:
        self.space, self.in_targets = space, in_targets

    def __call__(self, node: Any) -> Any:
        if isinstance(node, sp.MatrixBase):
            return sp.ImmutableMatrix(node.rows, node.cols, [self(entry) for entry in node])
        if isinstance(node, Statement | tuple | Schedule | Entry) or not node.args:
            return node
        if isinstance(node, sp.Derivative):
            return sp.Expr.__new__(sp.Derivative, self(node.expr), *node.args[1:])
        if isinstance(node, JumpIntegral):
            return self._jump_integral(node)
        if isinstance(node, StateSum):
            return self._state_sum(node)
        if isinstance(node, sp.Integral | sp.Sum) and len(node.limits) == 1:
            return self._with_limits(node)
        if isinstance(node, sp.Heaviside):
            return Indicator(self(node.args[0]) > 0)
        if (guarded := _guarded(node)) is not None:
            return Indicator(self(guarded[0])) * self(guarded[1])
        if node.is_Add:
            known, unknown = node.as_independent(AppliedUndef, as_Add=True)
            if (plain := _without_false_poles(known)) is not None:
                return self(plain + unknown)
        args = [self(arg) for arg in node.args]
        if isinstance(node, AppliedUndef) and not node.has(t) and (vector := self.vector(args)) is not None:
            return node.func(vector)
        if node.is_Add and self.space.d:
            return sp.Add(*self._with_norms(args))
        return node if args == list(node.args) else node.func(*args)

    def _jump_integral(self, integral: JumpIntegral) -> sp.Expr:
        body, variables = integral.function, list(integral.variables)
        if self.in_targets:
            starts = {x.name.replace("x", "z"): x for x in self.space.xs}
            targets = [sp.Dummy(z.name.replace("z", "y"), real=True) for z in variables]
            body = body.xreplace({z: y - starts[z.name] for z, y in zip(variables, targets, strict=True)})
            variables = targets
        scale, body = constant_and_rest(body, *variables)
        vector = self.vector(variables)
        return self(scale) * Over("∫", (), (), self(body), variables if vector is None else [vector])

    def _state_sum(self, total: StateSum) -> sp.Expr:
        (y,), guarded = total.variables, _guarded(total.function)
        if guarded is not None and guarded[0] in (sp.Ne(y, self.space.x), sp.Ne(self.space.x, y)):
            return Over("∑", [sp.Ne(y, self.space.x)], (), self(guarded[1]))
        return Over("∑", [y], (), self(total.function))

    def _with_limits(self, node: sp.Integral | sp.Sum) -> sp.Expr:
        variable, *ends = node.limits[0]
        if isinstance(node, sp.Sum):
            return Over("∑", [sp.Eq(variable, ends[0], evaluate=False)], ends[1:], self(node.function))
        return Over("∫", ends[:1], ends[1:], self(node.function), [variable])

    def vector(self, components: list[sp.Expr], suffix: str = "") -> sp.Expr | None:
        """x + z, if the components are x_1 + z_1, …, x_d + z_d; or x_i + z_i, with the suffix _i."""
        if len(components) != self.space.d:
            return None
        wholes = {_without_index(component, i + 1, suffix) for i, component in enumerate(components)}
        return wholes.pop() if len(wholes) == 1 else None

    def _with_norms(self, terms: list[sp.Expr]) -> list[sp.Expr]:
        """c z_1² + … + c z_d² becomes c |z|²."""
        squares: dict[tuple[sp.Expr, sp.Expr], list[sp.Expr]] = defaultdict(list)
        for term in terms:
            for factor in sp.Mul.make_args(term):
                indices = {_index(symbol) for symbol in factor.free_symbols} - {None}
                if factor.is_Pow and factor.exp == 2 and len(indices) == 1:
                    squares[term / factor, _without_index(factor.base, indices.pop())].append(term)
        for (scale, whole), group in squares.items():
            if 1 < len(group) == self.space.d and whole is not None and set(group) <= set(terms):
                terms = [term for term in terms if term not in group] + [scale * sp.Abs(whole, evaluate=False) ** 2]
        return terms


def without_nesting(formulas: list[Formula]) -> list[Formula]:
    """Where one integral stands inside another, the signal α_t = exp ∫ … is called by its name."""
    signal = next((f.value for f in formulas if f.text == "α_t" and isinstance(f.value, sp.exp)), None)
    if signal is None or not signal.has(sp.Integral):
        return formulas

    def named(power: sp.exp) -> sp.Expr:
        scale, integral = power.exp.as_independent(sp.Integral, as_Add=False)
        own_scale, own = signal.exp.as_independent(sp.Integral, as_Add=False)
        if not (isinstance(integral, sp.Integral) and isinstance(own, sp.Integral)):
            return power
        (variable, _, end), (own_variable, _, _) = integral.limits[0], own.limits[0]
        if integral.function.xreplace({variable: own_variable}) != own.function:
            return power
        return sp.Symbol(f"alpha_{end.name}", positive=True) ** (scale / own_scale)

    def is_nested(value: sp.Basic) -> bool:
        return any(integral.function.has(sp.Integral) for integral in value.atoms(sp.Integral))

    return [
        f._replace(value=f.value.xreplace({power: named(power) for power in f.value.atoms(sp.exp)}))
        if is_nested(f.value)
        else f
        for f in formulas
    ]


def by_indicators(cases: sp.Piecewise) -> sp.Expr:
    """The same as a sum, which can be broken over lines."""
    terms, earlier = [], sp.false
    for value, condition in cases.args:
        terms.append(Indicator(condition & ~earlier) * value)
        earlier |= condition
    return sp.Add(*terms)


@functools.lru_cache(maxsize=256)
def _without_false_poles(total: sp.Expr) -> sp.Expr | None:
    """The sum with no denominators, if they all cancel. Differentiating a logarithm leaves such terms."""
    # By name, since one schedule may be there in several forms.
    opaque = sp.ordered(total.atoms(sp.Function, Schedule, Entry, sp.Integral))
    dummies: dict[str, sp.Dummy] = defaultdict(sp.Dummy)
    masks = {node: dummies[str(node)] for node in opaque}
    masked = total.xreplace(masks)
    has_pole = any(power.base.is_Add and power.exp.is_negative for power in masked.atoms(sp.Pow))
    if not (has_pole and masked.is_rational_function() and is_tame(masked)):
        return None

    def cancelled() -> sp.Expr | None:
        above, below = sp.fraction(sp.cancel(masked))
        return sp.collect(above / below, list(dummies.values()), sp.factor) if below.is_Number else None

    plain = within_budget(cancelled, 150_000)
    return None if plain is None else plain.xreplace({mask: node for node, mask in masks.items()})


def _without_index(component: sp.Expr, index: int | None, suffix: str = "") -> sp.Expr | None:
    indexed = [symbol for symbol in component.free_symbols if _index(symbol) is not None]
    if any(_index(symbol) != index for symbol in indexed) or component.has(sp.Derivative):
        return None
    return component.xreplace({s: sp.Symbol(s.name.rpartition("_")[0] + suffix) for s in indexed})


def _index(symbol: sp.Symbol) -> int | None:
    """2, for the coordinates x_2, y_2 and z_2."""
    _, underscore, suffix = symbol.name.rpartition("_")
    owned = isinstance(symbol, Coordinate | sp.Dummy)
    return int(suffix) if owned and underscore and suffix.isdecimal() else None


def _guarded(node: sp.Basic) -> tuple[Any, sp.Expr] | None:
    """(condition, value), for a Piecewise that is otherwise zero."""
    if not isinstance(node, sp.Piecewise) or len(node.args) != 2 or node.args[1].cond != sp.true:
        return None
    (first, condition), (second, _) = node.args
    return (condition, first) if second == 0 else (~condition, second) if first == 0 else None
