"""Renders a document as Unicode text, one formula to a line where it fits."""

from __future__ import annotations

import itertools
import re
import textwrap
import unicodedata
from typing import Any

import sympy as sp
from sympy.printing.str import StrPrinter

from dmmc.display import spelling
from dmmc.display.document import Document, Equation, Paragraph
from dmmc.display.layout import Layout
from dmmc.display.notation import Indicator
from dmmc.laws.base import Statement

_RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
_INDENT = "    "
_NO_BREAK = "\N{NO-BREAK SPACE}"


class _Printer(Layout, StrPrinter):
    room, spread, thin = 100, ("[", "]"), " "

    def pick(self, spelled: Statement) -> str:
        return spelled.text

    def width(self, text: str) -> int:
        return sum(not unicodedata.combining(character) for character in text)

    def brackets(self, text: str) -> str:
        return f"({text})"

    def fraction(self, above: list[str], below: list[str]) -> str:
        return f"{self.product(above)}/{below[0] if len(below) == 1 else self.brackets(self.product(below))}"

    def product(self, factors: list[str]) -> str:
        """A dot marks the end of a denominator, and keeps numbers apart."""
        text = factors[0]
        for before, factor in itertools.pairwise(factors):
            text += (" · " if "/" in _outside_brackets(before) or factor[0].isdigit() else " ") + factor
        return text

    def power(self, base: str, exponent: sp.Expr) -> str:
        if exponent.is_Integer:
            return base + str(exponent).translate(_RAISED)
        return self.script(base, "", self._print(exponent))

    def root(self, radicand: sp.Expr) -> str:
        return "√" + _grouped(self._print(radicand))

    def script(self, base: str, below: str, above: str = "") -> str:
        return base + f"_{_grouped(below)}" * bool(below) + f"^{_grouped(above)}" * bool(above)

    def _print_Pi(self, expr: sp.Expr) -> str:
        return "π"

    def _print_Exp1(self, expr: sp.Expr) -> str:
        return "e"

    def _print_Infinity(self, expr: sp.Expr) -> str:
        return "∞"

    def _print_Abs(self, expr: sp.Abs) -> str:
        return f"|{self._print(expr.args[0])}|"

    def _print_gamma(self, expr: sp.gamma) -> str:
        return self._call("Γ", expr.args)

    def _print_Indicator(self, expr: Indicator) -> str:
        return f"1{{{self._print(expr.args[0])}}}"

    def _print_And(self, expr: sp.And) -> str:
        return " and ".join(map(self._condition, expr.args))

    def _print_Or(self, expr: sp.Or) -> str:
        return " or ".join(map(self._condition, expr.args))

    def _condition(self, expr: Any) -> str:
        return self.brackets(self._print(expr)) if isinstance(expr, sp.And | sp.Or) else self._print(expr)

    def _print_Piecewise(self, expr: sp.Piecewise) -> str:
        cases = (
            self._print(value) + (" otherwise" if holds == sp.true else f" if {self._print(holds)}")
            for value, holds in expr.args
        )
        return f"{{{'; '.join(cases)}}}"

    def _print_MatrixBase(self, matrix: sp.MatrixBase) -> str:
        cells = [[self._print(entry) for entry in row] for row in matrix.tolist()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join(f"[ {'   '.join(map(str.ljust, row, widths))} ]" for row in cells)


def render(document: Document) -> str:
    parts = [f"{document.title}\n{'=' * len(document.title)}"]
    for section in document.sections:
        title = spelling.printable(section.heading)
        parts.append(f"{title}\n{'-' * len(title)}")
        parts += [_paragraph(run) if isinstance(run, Paragraph) else _equations(run) for run in section.runs()]
    return "\n\n".join(parts)


def spelled(side: Any) -> str:
    return str(_Printer().doprint(side))


def width(side: Any) -> float:
    """The share of a line that `side` takes."""
    printer = _Printer()
    return max(map(printer.width, printer.doprint(side).splitlines())) / printer.room


def _paragraph(paragraph: Paragraph) -> str:
    parts = (spelling.printable(p) if isinstance(p, str) else p.text.replace(" ", _NO_BREAK) for p in paragraph.parts)
    return textwrap.fill("".join(parts), _Printer.room, break_on_hyphens=False).replace(_NO_BREAK, " ")


def _equations(equations: list[Equation]) -> str:
    printer = _Printer()
    column = max(printer.width(printer.doprint(equation.sides[0])) for equation in equations)
    rows = []
    for left, *rights in (equation.sides for equation in equations):
        margin = printer.doprint(left)
        margin = " " * (column - printer.width(margin)) + margin
        rows += [margin] * (not rights)
        for right in rights:
            first, *more = printer.lines(right, printer.room - len(_INDENT) - column - 3)
            rows.append(f"{margin} = " + first.replace("\n", "\n" + " " * (column + 3)))
            margin = " " * column
            rows += [f"{margin}     {line}" for line in more]
    return textwrap.indent("\n".join(rows), _INDENT)


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"[\w.]*", text) else f"({text})"


def _outside_brackets(text: str) -> str:
    while (outer := re.sub(r"\([^()]*\)", "", text)) != text:
        text = outer
    return text
