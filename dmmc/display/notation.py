"""Rewrites an expression into the notation of a paper. The result is for printing, not for computing."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.jump_integral import JumpIntegral
from dmmc.calculus.rewrites import constant_and_rest
from dmmc.calculus.state_sum import StateSum
from dmmc.language.spaces import Space
from dmmc.language.symbols import Coordinate, Entry, Schedule, t
from dmmc.laws.base import Statement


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
