"""The declaration of a wide site, in matrix notation."""

from __future__ import annotations

import sympy as sp

from dmmc.display import latex, terminal
from dmmc.display.document import Block, Equation, Paragraph
from dmmc.language.generator import Generator
from dmmc.language.spaces import Space
from dmmc.language.wide import WideTerms
from dmmc.laws.base import NoMatch, Statement
from dmmc.laws.wide import WideGaussianLaw

_MOST_LISTED = 8


def terms_of(generator: Generator) -> WideTerms | None:
    """The terms as matrices of numbers, unless the site is small enough to list them or they have no such form."""
    if generator.wide is not None or len(generator.space.xs) <= _MOST_LISTED:
        return generator.wide
    try:
        return WideGaussianLaw(generator).terms
    except NoMatch:
        return None


def declaration(terms: WideTerms, space: Space) -> list[Block]:
    size = len(space.xs)

    def factor(expr: sp.Expr, diagonal: bool = False) -> list[Statement]:
        shown = expr.xreplace({space.xs[0]: sp.Symbol("x")})
        wrap = (r"\operatorname{diag}(%s)", "diag(%s)") if diagonal else ("(%s)" if expr.is_Add else "%s",) * 2
        return [Statement(wrap[0] % latex.spelled(shown), wrap[1] % terminal.spelled(shown))] * (expr != 1)

    def product(*factors: Statement, sign: str = "") -> Statement:
        return Statement(sign + r"\, ".join(f.latex for f in factors), sign + " ".join(f.text for f in factors))

    drift = []
    for k, (rate, own, other, numbers) in enumerate(terms.drift, start=1):
        letter = "M" if numbers.ndim == 2 else "v"
        name = Statement(f"{letter}_{{{k}}}", f"{letter}_{k}")
        drift.append(product(*factor(rate), *factor(own, True), name, *factor(other), sign="+ " * (k > 1)))
    scaling, noise = factor(sp.sqrt(terms.profile), True), Statement("N", "N")
    blocks: list[Block] = [Equation((Statement("b", "b"), tuple(drift)))] * bool(drift)
    note = f"Each capital on the right is a constant matrix of {size} × {size} numbers"
    note += ", and each v a constant vector" * any(piece.numbers.ndim == 1 for piece in terms.drift)
    return [
        *blocks,
        Equation((Statement("D", "D"), product(*factor(terms.rate), *scaling, noise, *scaling))),
        Paragraph((f"{note}. Functions of the state act on each coordinate. The horizon is",)),
    ]
