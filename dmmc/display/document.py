"""The document that every renderer is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import sympy as sp

from dmmc.laws.base import Statement

# A line may break between the statements of a tuple.
Side: TypeAlias = Statement | tuple[Statement, ...] | sp.Basic


class Paragraph(NamedTuple):
    """Plain sentences, between which stand pieces of mathematics."""

    parts: tuple[str | Statement, ...]


class Equation(NamedTuple):
    """Sides that equal each other. A single side is shown as it is."""

    sides: tuple[Side, ...]


Block = Paragraph | Equation


class Section(NamedTuple):
    """`part` names the part of a product that it is about."""

    title: str
    blocks: list[Block]
    part: str | None = None

    @property
    def heading(self) -> str:
        return self.title if self.part is None else f"{self.part}: {self.title}"

    def runs(self) -> Iterator[Paragraph | list[Equation]]:
        """The blocks, with consecutive equations gathered to be aligned."""
        for are_equations, run in itertools.groupby(self.blocks, _is_aligned):
            if are_equations:
                yield [block for block in run if isinstance(block, Equation)]
            else:
                yield from (block if isinstance(block, Paragraph) else [block] for block in run)


class Document(NamedTuple):
    title: str
    sections: list[Section]


def _is_aligned(block: Block) -> bool:
    return isinstance(block, Equation) and len(block.sides) > 1
