"""Prints sums, products and operators as a person would, and breaks long formulas over lines.

This is the part of printing that LaTeX and the terminal share. Each supplies the few glyphs that differ.
"""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.printing.printer import Printer

from dmmc.display import ordering, spelling
from dmmc.display.notation import Indicator, Over, by_indicators
from dmmc.display.ordering import is_negative
from dmmc.language.symbols import Coordinate, Entry, Schedule
from dmmc.laws.base import Statement

_INDENT = 4
_LEAST_ROOM = 24  # however deep a term stands, one this short is not broken
_RELATIONS = {"==": "=", "!=": "≠", "<": "<", "<=": "≤", ">": ">", ">=": "≥"}


class Chunk(NamedTuple):
    """Text before which a line may break."""

    text: str
    is_factor: bool = False
    opens_line: bool = False


class Layout(Printer, abc.ABC):
    room: int  # the width of a line
    spread: tuple[str, str]  # brackets that may open on one line and close on another
    thin: str  # the space between factors

    @abc.abstractmethod
    def pick(self, spelled: Statement) -> str: ...
    @abc.abstractmethod
    def width(self, text: str) -> float: ...
    @abc.abstractmethod
    def brackets(self, text: str) -> str: ...
    @abc.abstractmethod
    def fraction(self, above: list[str], below: list[str]) -> str: ...
    @abc.abstractmethod
    def power(self, base: str, exponent: sp.Expr) -> str: ...
    @abc.abstractmethod
    def root(self, radicand: sp.Expr) -> str: ...
    @abc.abstractmethod
    def script(self, base: str, below: str, above: str = "") -> str: ...

    def product(self, factors: list[str]) -> str:
        return self.thin.join(factors)

    def sign(self, source: str) -> str:
        return self.pick(spelling.written(source))

    def lines(self, expr: Any, room: float) -> list[str]:
        """`expr` in lines no wider than `room`, where it can be broken."""
        lines: list[str] = []
        for text, is_factor, opens_line in self._chunks(expr, room - _INDENT - 2):
            joined = (self.product if is_factor else " ".join)([*lines[-1:], text])
            if lines and (opens_line or self.width(joined) > room - _INDENT * (len(lines) > 1)):
                lines.append(f"{self.sign('×')} {text}" if is_factor else text)
            else:
                lines[-1:] = [joined]
        return lines

    def _chunks(self, expr: Any, room: float) -> list[Chunk]:
        if isinstance(expr, tuple):
            return [Chunk(self.pick(term)) for term in expr]
        whole = self._print(expr)
        if isinstance(expr, Statement) or expr.is_Matrix or self.width(whole) <= max(room, _LEAST_ROOM):
            return [Chunk(whole)]
        chunks: list[Chunk] = []
        if expr.is_Add or (isinstance(expr, sp.Expr) and is_negative(expr)):
            for sign, term in self._signed_terms(expr):
                first, *rest = self._factor_chunks(term, room) if term.is_Add else self._chunks(term, room)
                chunks += [Chunk(sign + first.text, opens_line=bool(chunks and rest)), *rest]
            return chunks
        if expr.is_Mul:
            factors = _breakable_factors(expr)
            for factor in factors if len(factors) > 1 else expr.args:
                first, *rest = self._factor_chunks(factor, room)
                chunks += [Chunk(first.text, is_factor=bool(chunks)), *rest]
            return chunks
        opening, closing = self.spread
        if isinstance(expr, Over):
            head, tail = self._head_and_tail(expr)
            return _wrapped(head, self._factor_chunks(expr.args[3], room), tail)
        if expr.is_Pow and not expr.base.is_Atom:
            return _wrapped(opening, self._chunks(expr.base, room), self.power(closing, expr.exp))
        if isinstance(expr, sp.Piecewise):
            return _wrapped(opening, self._chunks(by_indicators(expr), room - 2), closing)
        if isinstance(expr, Indicator):
            return _wrapped(self.sign("1") + opening, self._chunks(expr.args[0], room), closing)
        if isinstance(expr, sp.And | sp.Or):
            word = self.sign("∧" if isinstance(expr, sp.And) else "∨")
            return _listed([_wrapped("(", self._chunks(arg, room - 4), ")") for arg in expr.args], f" {word}")
        if isinstance(expr, sp.core.relational.Relational):
            sides = [self._chunks(side, room - 4) for side in expr.args]
            return _listed(sides, f" {self.sign(_RELATIONS[expr.rel_op])}")
        if isinstance(expr, sp.Function | sp.Max | sp.Min | Entry):
            arguments = expr.indices if isinstance(expr, Entry) else expr.args
            arguments = arguments[:1] if isinstance(expr, sp.DiracDelta) else arguments  # the rest is in its name
            listed = _listed([self._chunks(argument, room - 6) for argument in arguments], ",")
            return _wrapped(self._function_name(expr) + opening, listed, closing)
        if expr.is_Pow and not expr.exp.is_Atom:
            return self._chunks(sp.exp(sp.log(expr.base) * expr.exp, evaluate=False), room)
        return [Chunk(whole)]

    def _function_name(self, call: sp.Expr) -> str:
        if isinstance(call, Entry | AppliedUndef):
            return self._named(call.table.name if isinstance(call, Entry) else call.name)
        if isinstance(call, sp.DiracDelta):
            return self.sign("δ" + "′" * int(sum(call.args[1:])))
        name = type(call).__name__
        return self.pick(spelling.operator({"KroneckerDelta": "δ", "gamma": "Γ"}.get(name, name.lower())))

    def _factor_chunks(self, factor: sp.Expr, room: float) -> list[Chunk]:
        chunks = self._chunks(factor, room - 2)
        if len(chunks) == 1:
            return [Chunk(self._factor(factor))]
        return _wrapped(self.spread[0], chunks, self.spread[1]) if factor.is_Add else chunks

    def _print(self, expr: Any, **options: Any) -> str:
        if isinstance(expr, Statement):
            return self.pick(expr)
        if isinstance(expr, Schedule):
            return self._call(self._named(expr.name) + self.sign("′") * expr.order, [expr.time])
        if isinstance(expr, Entry):
            return self._call(self._named(expr.table.name), expr.indices)
        if isinstance(expr, AppliedUndef):
            return self._call(self._named(expr.name), expr.args)
        if isinstance(expr, sp.Symbol):
            return self._named(expr.name)
        if isinstance(expr, sp.Rational):
            return self._number(expr)
        if isinstance(expr, sp.core.relational.Relational):
            return f"{self._print(expr.lhs)} {self.sign(_RELATIONS[expr.rel_op])} {self._print(expr.rhs)}"
        return super()._print(expr, **options)

    def _named(self, name: str) -> str:
        return self.pick(spelling.name(name))

    def _call(self, name: str, args: Any) -> str:
        return name + self.brackets(", ".join(map(self._print, args)))

    def _number(self, number: sp.Rational) -> str:
        if number < 0:
            return self.sign("−") + self._number(-number)
        if (decimal := spelling.decimal(number)) is not None:
            return self.pick(decimal)
        return str(number.p) if number.q == 1 else self.fraction([str(number.p)], [str(number.q)])

    def _signed_terms(self, expr: sp.Expr) -> list[tuple[str, sp.Expr]]:
        return [
            (self.sign("−") + " " * (i > 0), -term) if is_negative(term) else ("+ " * (i > 0), term)
            for i, term in enumerate(ordering.terms(expr))
        ]

    def _print_Add(self, expr: sp.Expr, order: Any = None) -> str:
        return " ".join(sign + self._factor(term, among=False) for sign, term in self._signed_terms(expr))

    def _print_Mul(self, expr: sp.Expr) -> str:
        if is_negative(expr):
            return self.sign("−") + self._factor(-expr, among=False)
        coefficient, weights, ratio, operands = ordering.factors(expr)
        above, below = ordering.above_and_below(coefficient)
        others = [*weights, *operands]
        if not (above or coefficient.is_Number) and ratio == 1 and len(others) == 1 and _is_flat(others[0]):
            return self._quotient(others, below)  # (f(m) − f(x))/(1 − t)
        first = [self._quotient(above, below)] if above or below else []
        values = [self._quotient(*ordering.above_and_below(ratio))] if ratio != 1 else []
        return self.product([*first, *map(self._factor, weights), *values, *map(self._factor, operands)])

    def _quotient(self, above: list[sp.Expr], below: list[sp.Expr]) -> str:
        if not below:
            return self.product([self._factor(factor) for factor in above])
        return self.fraction(*(self._fraction_side(side) for side in (above, below)))

    def _fraction_side(self, factors: list[sp.Expr]) -> list[str]:
        return [self._factor(factor) for factor in factors] or ["1"]

    def _factor(self, expr: sp.Expr, among: bool = True) -> str:
        """`expr` with the brackets that it needs among other factors, or else after a sign."""
        loose = expr.is_Add or (among and is_negative(expr))
        return self.brackets(self._print(expr)) if loose else self._print(expr)

    def _print_Pow(self, expr: sp.Expr, **options: Any) -> str:
        base, exponent = expr.args
        if exponent.is_Rational and exponent < 0:
            return self._quotient([], [sp.Pow(base, -exponent)])
        if exponent == sp.S.Half:
            return self.root(base)
        tight = base.is_Symbol or base.is_NumberSymbol or isinstance(base, Schedule | Entry | AppliedUndef | sp.Abs)
        tight = tight or (base.is_Integer and 0 <= base < 10**7)
        return self.power(self._print(base) if tight else self.brackets(self._print(base)), exponent)

    def _print_Derivative(self, expr: sp.Derivative) -> str:
        """∂_x f and ∂_1 ∂_2 log φ: the point is understood."""
        signs = []
        for variable, count in expr.variable_count:
            name = variable.name.removeprefix("x_") if isinstance(variable, Coordinate) else variable.name
            sign = self.script(self.sign("∂"), self._named(name))
            signs.append(sign if count == 1 else self.power(sign, count))
        function = expr.expr
        if isinstance(function, sp.log):
            signs, function = [*signs, self.sign("log")], function.args[0]
        understood = isinstance(function, AppliedUndef) and ordering.is_unknown(function)
        return " ".join([*signs, self._named(function.name) if understood else self._factor(function)])

    def _print_Over(self, expr: Over) -> str:
        head, tail = self._head_and_tail(expr)
        return head + self._factor(expr.args[3]) + tail

    def _head_and_tail(self, expr: Over) -> tuple[str, str]:
        sign, below, above, _, variables = expr.args
        ends = (", ".join(map(self._print, end)) for end in (below, above))
        head = self.script(self.sign(sign.name), *ends) + " "
        return head, "".join(f"{self.thin}d{self._print(variable)}" for variable in variables)

    def _print_KroneckerDelta(self, expr: sp.KroneckerDelta) -> str:
        return self._call(self.sign("δ"), sorted(expr.args, key=lambda arg: not isinstance(arg, Coordinate)))

    def _print_DiracDelta(self, expr: sp.DiracDelta) -> str:
        return self._call(self._function_name(expr), expr.args[:1])


def _wrapped(before: str, chunks: list[Chunk], after: str) -> list[Chunk]:
    chunks = [Chunk(before + chunks[0].text), *chunks[1:]]
    return [*chunks[:-1], chunks[-1]._replace(text=chunks[-1].text + after)]


def _listed(items: list[list[Chunk]], separator: str) -> list[Chunk]:
    return [chunk for item in items[:-1] for chunk in _wrapped("", item, separator)] + items[-1]


def _is_flat(expr: sp.Expr) -> bool:
    whole_numbers = all(number.is_Integer for number in expr.atoms(sp.Number))
    return whole_numbers and not expr.has(Over, sp.Derivative, sp.Pow, sp.exp)


def _breakable_factors(product: sp.Expr) -> list[sp.Expr]:
    coefficient, weights, ratio, operands = ordering.factors(product)
    sums = [factor for factor in sp.Mul.make_args(coefficient) if factor.as_base_exp()[0].is_Add]
    plain = sp.Mul(*(factor for factor in sp.Mul.make_args(coefficient) if factor not in sums))
    return [factor for factor in (plain, *sums, *weights, ratio, *operands) if factor != 1]
