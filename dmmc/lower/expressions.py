"""Turns sympy expressions into IR nodes, in forms that keep their digits near zero."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.nodes import Node, lift, named, table
from dmmc.language.symbols import Parameter


class NotLowerable(Exception):
    """Kernels have no op for this expression."""


def _sinh(x: Node) -> Node:
    return 0.5 * (fn.expm1(x) - fn.expm1(-x))


def _asinh(x: Node) -> Node:
    size = abs(x)
    magnitude = fn.log1p(size + size * (size / (1 + fn.sqrt(1 + x * x))))
    return fn.where(x < 0, -magnitude, magnitude)


def _tanh(x: Node) -> Node:
    decay = fn.expm1(-2 * abs(x))
    return fn.where(x < 0, decay, -decay) / (2 + decay)


_FUNCTIONS: dict[type, Callable[[Node], Node]] = {
    sp.exp: fn.exp,
    sp.log: fn.log,
    sp.sin: fn.sin,
    sp.cos: fn.cos,
    sp.tan: lambda x: fn.sin(x) / fn.cos(x),
    sp.sinh: _sinh,
    sp.cosh: lambda x: 0.5 * (fn.exp(x) + fn.exp(-x)),
    sp.tanh: _tanh,
    sp.asinh: _asinh,
    sp.Abs: abs,
}


def parameter_nodes(expressions: Iterable[sp.Basic]) -> dict[sp.Symbol, Node]:
    """Parameters are read from a table, so their values are no part of the generated code."""
    parameters = sorted({p for expr in expressions for p in expr.atoms(Parameter)}, key=lambda p: p.name)
    values = table("parameters", (float(parameter.value) for parameter in parameters))
    return {p: named("parameter", values[i], ascii(p.name)) for i, p in enumerate(parameters)}


def lower(expr: sp.Expr, variable: sp.Symbol, value: Node, parameters: Mapping[sp.Symbol, Node]) -> Node:
    """A function of one `variable`, evaluated at `value`."""
    return _Lowering(variable, {variable: value, **parameters}).value(expr)


class _Lowering:
    def __init__(self, variable: sp.Symbol, bindings: dict[sp.Symbol, Node]) -> None:
        self.variable, self.bindings = variable, bindings

    def at_zero(self, expr: sp.Expr) -> sp.Expr:
        return expr.xreplace({self.variable: sp.S.Zero})

    def value(self, expr: sp.Expr) -> Node:
        if expr in self.bindings:
            return self.bindings[expr]
        if expr.is_number and not expr.has(sp.Integral):
            if not expr.is_real and not expr.evalf().is_real:
                raise NotLowerable(expr)
            return lift(float(expr))
        if expr.is_Add:
            if self.at_zero(expr) == 0 and not expr.is_polynomial(self.variable):
                return self.increment(expr)
            return fn.total(map(self.value, expr.args))
        if expr.is_Mul:
            below = [1 / factor for factor in expr.args if factor.is_Pow and factor.exp.is_negative]
            above = [factor for factor in expr.args if not (factor.is_Pow and factor.exp.is_negative)]
            return _product(map(self.value, above)) / _product(map(self.value, below))
        if expr.is_Pow:
            return self.power(*expr.args)
        if isinstance(expr, sp.log) and expr.has(self.variable) and self.at_zero(expr.args[0]) == 1:
            # log1p keeps the digits of a small increment, and log those of a small argument.
            growth = self.increment(expr.args[0])
            return fn.where(growth > -0.5, fn.log1p(growth), fn.log(self.value(expr.args[0])))
        if isinstance(expr, sp.log) and expr.args[0].as_coeff_Add()[0] == 1:
            return fn.log1p(self.value(expr.args[0] - 1))
        if type(expr) not in _FUNCTIONS:
            raise NotLowerable(expr)
        return _FUNCTIONS[type(expr)](self.value(expr.args[0]))

    def power(self, base: sp.Expr, exponent: sp.Expr) -> Node:
        if not ((2 * exponent).is_Integer and abs(exponent) <= 64):
            return fn.exp(self.value(exponent) * self.value(sp.log(base)))
        if exponent < 0:
            return 1 / self.power(base, -exponent)
        if exponent <= 1:
            return self.value(base) if exponent == 1 else fn.sqrt(self.value(base))
        half = sp.floor((exponent + sp.S.Half) / 2)
        return self.power(base, half) * self.power(base, exponent - half)

    def increment(self, expr: sp.Expr) -> Node:
        """`expr` less its value at zero, with no cancellation: 1 − exp(−u) becomes −expm1(−u), and so on."""
        if not expr.has(self.variable):
            return lift(0.0)
        if expr.is_Add:
            return fn.total(map(self.increment, expr.args))
        start = self.at_zero(expr)
        if start == 0:
            return self.value(expr)
        if expr.is_Mul:
            first, rest = expr.as_two_terms()
            return self.increment(first) * self.value(rest) + self.value(self.at_zero(first)) * self.increment(rest)
        base, exponent = expr.as_base_exp()
        if not base.has(self.variable):
            return self.value(start) * fn.expm1(self.value(sp.log(base)) * self.increment(exponent))
        if exponent == 2:
            return self.increment(base) * (self.value(base) + self.value(self.at_zero(base)))
        if exponent != 1 and not exponent.has(self.variable):
            growth = self.increment(base) / self.value(self.at_zero(base))
            return self.value(start) * fn.expm1(self.value(exponent) * fn.log1p(growth))
        if isinstance(expr, sp.log):
            return fn.log1p(self.increment(expr.args[0]) / self.value(self.at_zero(expr.args[0])))
        if isinstance(expr, sp.sin | sp.cos):
            half = 0.5 * self.increment(expr.args[0])
            middle = self.value(self.at_zero(expr.args[0])) + half
            return 2 * fn.sin(half) * (fn.cos(middle) if isinstance(expr, sp.sin) else -fn.sin(middle))
        return self.value(expr) - self.value(start)


def _product(factors: Iterable[Node]) -> Node:
    return functools.reduce(operator.mul, factors, lift(1.0))
