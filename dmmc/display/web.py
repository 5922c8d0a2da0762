"""Renders a document as HTML, with formulas in MathML, which browsers typeset by themselves."""

from __future__ import annotations

import html
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from dmmc.display import latex, spelling
from dmmc.display.document import Document, Equation, Paragraph, Section

# As TeX sets them. A browser pads any operator that it does not know as it would a relation.
_SPACES = {"∂": ("0.1em", "0"), "∇": ("0", "0"), "/": ("0", "0"), "∞": ("0", "0"), "log": ("0.17em", "0.17em")}


def render(document: Document) -> str:
    return "\n".join(map(_section, document.sections))


def _section(section: Section) -> str:
    runs = (_paragraph(run) if isinstance(run, Paragraph) else _equations(run) for run in section.runs())
    return "\n".join([f"<h2>{html.escape(spelling.printable(section.heading))}</h2>", *runs])


def _paragraph(paragraph: Paragraph) -> str:
    return f"<p>{''.join(html.escape(p) if isinstance(p, str) else _mathml(p.latex) for p in paragraph.parts)}</p>"


def _equations(equations: list[Equation]) -> str:
    # A grid, since not every browser aligns the columns of a MathML table.
    cells = (f"<span>{_mathml(cell, displayed=True)}</span>" for row in latex.rows(equations) for cell in row)
    return f'<div class="equations">{"".join(cells)}</div>'


def _mathml(source: str, displayed: bool = False) -> str:
    if not source:
        return ""
    formula = convert_to_element(spelling.with_unicode(source).replace(r"\\[2pt]", r"\\"))
    formula.attrib = {"displaystyle": "true"} if displayed else {}
    for element in formula.iter():
        # The converter leaves character references in its text. Resolved here, all text is escaped once, on output.
        element.text = element.text and html.unescape(element.text)
        if element.tag == "mover":
            element.set("accent", "true")
        if element.text in _SPACES:
            element.tag = "mo"
            element.attrib = dict(zip(("lspace", "rspace"), _SPACES[element.text], strict=True))
    return ElementTree.tostring(formula, encoding="unicode", short_empty_elements=False)
