"""Turns sympy expressions into IR nodes, in forms that keep their digits near zero."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.nodes import Buffer, Level, Node, lift, named, table
from dmmc.ir.ops import Kind
from dmmc.language.symbols import Entry, Parameter, Slot, t
from dmmc.lower.functions import FUNCTIONS

_NOT_SMOOTH = (sp.Piecewise, sp.Min, sp.Max, sp.Heaviside, sp.Mod, Entry)


class NotLowerable(Exception):
    """Kernels have no op for this expression."""


def parameter_nodes(expressions: Iterable[sp.Basic]) -> dict[sp.Symbol, Node]:
    """Parameters are read from a table, so their values are no part of the generated code.

    One that varies by site is an input: a launch presents the sites that share its value as a sample of their own.
    """
    parameters = sorted({p for expr in expressions for p in expr.atoms(Parameter)}, key=lambda p: p.name)
    values = table("parameters", (float(parameter.value) for parameter in parameters))
    loads = {p: values[i] if p.array is None else site_input(p.name)[0] for i, p in enumerate(parameters)}
    return {p: named("parameter", load, ascii(p.name)) for p, load in loads.items()}


def site_input(name: str) -> Buffer:
    """The input for a parameter that varies by site. Its name in code must be an identifier."""
    spelled = "".join(c if c.isascii() and c.isalnum() else f"_{ord(c):x}_" for c in name)
    return Buffer(f"site_{spelled}", Kind.FLOAT, Level.SAMPLE)


def lower(expr: sp.Expr, variable: sp.Symbol, value: Node, parameters: Mapping[sp.Symbol, Node]) -> Node:
    """A function of one `variable`, evaluated at `value`."""
    return Lowering({variable: value, **parameters}, variable).value(expr)


class Lowering:
    """Expressions at the values in `bindings`. Functions of `variable` alone keep their digits near its zero."""

    def __init__(self, bindings: Mapping[sp.Symbol, Node], variable: sp.Symbol = t) -> None:
        self.variable, self.known = variable, dict(bindings)

    def at_zero(self, expr: sp.Expr) -> sp.Expr:
        """NaN unless `expr` is a smooth function of the variable alone."""
        alone = all(symbol == self.variable or isinstance(symbol, Parameter) for symbol in expr.free_symbols)
        return expr.xreplace({self.variable: sp.S.Zero}) if alone and not expr.has(*_NOT_SMOOTH) else sp.nan

    def value(self, expr: Any) -> Node:
        expr = sp.S(expr)
        if expr not in self.known:
            self.known[expr] = self._lowered(expr)
        return self.known[expr]

    def _lowered(self, expr: Any) -> Node:
        if expr in (sp.true, sp.false):
            return lift(bool(expr))
        if isinstance(expr, Entry):
            flat = table("table", expr.table.array.ravel())
            index = lift(0)
            for position, size in zip(expr.indices, expr.table.array.shape, strict=True):
                # Whatever an idle or a faulty row holds, it must not read outside the table.
                number = self.value(position)
                inside = (number >= 0) & (number < size)
                number = fn.where(inside, number, 0)
                index = index * size + (number if number.kind == Kind.INT else fn.truncate(number))
            return flat[index]
        if isinstance(expr, Slot):
            edges, value = table("edges", expr.args[0].array), self.value(expr.args[1])
            return fn.last_true(lambda index: edges[index] <= value, edges.width)
        if isinstance(expr, sp.Piecewise):
            result = lift(0.0)
            for branch, condition in reversed(expr.args):
                result = fn.where(self.value(condition), self.value(branch), result)
            return result
        if expr in (sp.oo, -sp.oo):
            return lift(float(expr))
        if isinstance(expr, sp.Expr) and expr.is_number and not expr.has(sp.Integral):
            if not expr.is_real and not expr.evalf().is_real:
                raise NotLowerable(expr)
            return lift(float(expr))
        if expr.is_Add:
            if self.at_zero(expr) == 0 and not expr.is_polynomial(self.variable):
                return self.increment(expr)
            constant, rest = expr.as_coeff_Add()
            if constant != 0 and isinstance(growth := -rest / constant, sp.exp):
                return -float(constant) * fn.expm1(self.value(growth.exp))
            return fn.total(map(self.value, expr.args))
        if expr.is_Mul:
            below = [1 / factor for factor in expr.args if factor.is_Pow and factor.exp.is_negative]
            above = [factor for factor in expr.args if not (factor.is_Pow and factor.exp.is_negative)]
            product = _product(map(self.value, above)) / _product(map(self.value, below))
            # A factor that switches the product off does so even where the others are undefined.
            for switch in (factor for factor in above if isinstance(factor, sp.Piecewise | sp.Heaviside)):
                product = fn.where(fn.equal(self.value(switch), 0.0), 0.0, product)
            return product
        if expr.is_Pow:
            return self.power(*expr.args)
        if isinstance(expr, sp.log) and expr.has(self.variable) and self.at_zero(expr.args[0]) == 1:
            # log1p keeps the digits of a small increment, and log those of a small argument.
            growth = self.increment(expr.args[0])
            return fn.where(growth > -0.5, fn.log1p(growth), fn.log(self.value(expr.args[0])))
        if isinstance(expr, sp.log) and expr.args[0].as_coeff_Add()[0] == 1:
            return fn.log1p(self.value(expr.args[0] - 1))
        if type(expr) not in FUNCTIONS:
            raise NotLowerable(expr)
        return FUNCTIONS[type(expr)](*map(self.value, expr.args))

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
