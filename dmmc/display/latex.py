"""Renders a document as LaTeX: a fragment for a paper, a complete file, or a notebook's output."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.printing.latex import LatexPrinter

from dmmc.display import spelling
from dmmc.display.document import Document, Equation, Paragraph, Section
from dmmc.display.layout import Layout
from dmmc.display.notation import Indicator
from dmmc.laws.base import Statement

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper, margin=25mm]{geometry}
\usepackage{amsmath, amssymb}
\setcounter{MaxMatrixCols}{16}
\raggedright
\allowdisplaybreaks
\begin{document}
"""
PAGE_WIDTH = 455  # in points, between the margins above
_TALL = re.compile(r"\\(frac|int|sum|begin|left|sqrt)")
_WITHOUT_WIDTH = re.compile(r"\\(left|right|mathrm|mathbf|operatorname|[Bb]igg?[lr]|begin{\w+}|end{\w+})|\\,| ")
_STACKED = re.compile(r"\\substack{(.*?) \\\\ .*?} }")


class _Printer(Layout, LatexPrinter):
    room, spread, thin = 74, (r"\biggl(", r"\biggr)"), r"\, "

    def pick(self, spelled: Statement) -> str:
        return spelled.latex

    def width(self, text: str) -> float:
        """An estimate, in letters."""
        flat = _WITHOUT_WIDTH.sub("", _STACKED.sub(r"\1", text).replace(r"\ ", "{}x"))
        flat = re.sub(r"\\(?!frac|sum|int|log|exp|a?(sin|cos|tan)|max|min)[a-zA-Z]+", "x", flat)
        flat = re.sub("[MW]|[A-Zm]{2}", lambda wide: wide[0] + "x", flat)
        flat = re.sub("[-+=<>]", "ooo", flat.replace(r"\frac", "\t").replace("\\", ""))
        while "{" in flat:
            reduced = re.sub(r"\t{([^{}]*)}{([^{}]*)}", lambda m: max(m[1], m[2], key=len) + "x", flat)
            reduced = re.sub(r"[_^]{([^{}]*)}", lambda m: "x" * round(0.6 * len(m[1])), reduced)
            reduced = re.sub(r"(?<![\t}_^]){([^{}]*)}", r"\1", reduced)
            flat = reduced if reduced != flat else re.sub(r"{([^{}]*)}|[{}]", r"\1", flat)
        return len(flat) - 0.3 * sum(map(flat.count, "(),|"))

    def brackets(self, text: str) -> str:
        return rf"\left({text}\right)" if _TALL.search(text) else f"({text})"

    def fraction(self, above: list[str], below: list[str]) -> str:
        return rf"\frac{{{self.product(above)}}}{{{self.product(below)}}}"

    def _fraction_side(self, factors: list[sp.Expr]) -> list[str]:
        return [self._print(factors[0])] if len(factors) == 1 else super()._fraction_side(factors)

    def product(self, factors: list[str]) -> str:
        dotted = [rf"\cdot {f}" if i and f[0].isdigit() else f for i, f in enumerate(factors)]
        return self.thin.join(dotted)

    def power(self, base: str, exponent: sp.Expr) -> str:
        return f"{base}^{{{self._print(exponent)}}}"

    def root(self, radicand: sp.Expr) -> str:
        return rf"\sqrt{{{self._print(radicand)}}}"

    def script(self, base: str, below: str, above: str = "") -> str:
        return base + f"_{{{below}}}" * bool(below) + f"^{{{above}}}" * bool(above)

    def _print_exp(self, expr: sp.exp, exp: Any = None) -> str:
        exponent = self._print(expr.exp)
        small = self.width(exponent) < 16 and not _TALL.search(exponent)
        return f"e^{{{exponent}}}" if small else rf"\exp{self.brackets(exponent)}"

    def _print_log(self, expr: sp.log, exp: Any = None) -> str:
        inside = self._print(expr.args[0])
        bare = isinstance(expr.args[0], AppliedUndef)  # log x (1 − x) would read as the logarithm of a product
        return rf"\log {inside}" if bare else rf"\log{self.brackets(inside)}"

    def _print_Indicator(self, expr: Indicator) -> str:
        return rf"\mathbf{{1}}\{{{self._print(expr.args[0])}\}}"

    def _print_MatrixBase(self, matrix: sp.MatrixBase) -> str:
        rows = (" & ".join(map(self._print, row)) for row in matrix.tolist())
        return r"\begin{pmatrix} " + r" \\[2pt] ".join(rows) + r" \end{pmatrix}"


def fragment(document: Document, width: float = PAGE_WIDTH) -> str:
    """Sections that need amsmath and amssymb, for lines of `width` points."""
    equations = "\\begin{align*}\n%s\n\\end{align*}"
    return _render(document, _paper_heading, equations, spelling.latex_text, width)


def standalone(document: Document) -> str:
    title = rf"\section*{{{spelling.latex_text(document.title)}}}"
    return f"{_PREAMBLE}{title}\n\n{fragment(document)}\\end{{document}}\n"


def notebook(document: Document) -> str:
    """A notebook typesets what stands between dollar signs, and shows the rest as it is."""
    equations = "$$\\begin{aligned}\n%s\n\\end{aligned}$$"
    return _render(document, _notebook_heading, equations, str, PAGE_WIDTH)


def spelled(side: Any) -> str:
    return str(_Printer().doprint(side))


def width(side: Any) -> float:
    """The share of a line that `side` takes."""
    printer = _Printer()
    return printer.width(printer.doprint(side)) / printer.room


def rows(equations: list[Equation], width: float = PAGE_WIDTH) -> list[tuple[str, str]]:
    """What stands to the left and to the right of the point where the lines are aligned."""
    printer = _Printer()
    margin = max(printer.width(printer.doprint(equation.sides[0])) for equation in equations)
    room = printer.room * width / PAGE_WIDTH - margin - 3
    found = []
    for left, *rights in (equation.sides for equation in equations):
        found += [(printer.doprint(left), "")] * (not rights)
        for i, right in enumerate(rights):
            first, *more = printer.lines(right, room)
            found += [("" if i else printer.doprint(left), f"= {first}"), *(("", rf"\qquad {line}") for line in more)]
    return found


def _paper_heading(section: Section) -> str:
    return rf"\subsection*{{{spelling.latex_text(section.heading)}}}"


def _notebook_heading(section: Section) -> str:
    # MathJax has no escapes in text mode, so a user's name is set as mathematics.
    part = "" if section.part is None else rf"{spelling.label(section.part).latex}\colon "
    return rf"$${part}\textbf{{{section.title}}}$$"


def _render(
    document: Document, heading: Callable[[Section], str], equations: str, prose: Callable[[str], str], width: float
) -> str:
    sections = []
    for section in document.sections:
        lines = [heading(section)]
        for run in section.runs():
            if isinstance(run, Paragraph):
                lines.append("".join(prose(p) if isinstance(p, str) else f"${p.latex}$" for p in run.parts))
            else:
                aligned = (f"{left} &{right}".lstrip() if right else left for left, right in rows(run, width))
                lines.append(equations % " \\\\\n".join(aligned))
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)
