"""Lets a kernel tell which check failed, since on a GPU its inputs may be gone by the time that the host asks.

The record of a failure is a row of int64 words: the launch's ticket, the rule's number, the row, and then the values
that messages quote, as the bits of float64.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel, needs_columns
from dmmc.ir.nodes import Buffer, Level, Node, lift, named
from dmmc.ir.ops import Kind

RECORD_WORDS = 64
_HEADER_WORDS = 3
_MOST_QUOTED = 8


class Rule(NamedTuple):
    """A check's message, whose value is the `width` numbers from this `word` of the record on."""

    message: str
    word: int = 0
    width: int = 0
    dtype: str = "float64"


class RankedChecks:
    """`kernel` has at most two checks, one for before its column loops and one for after: that a rank is 0.

    A row's rank is that of its first failed check, and the earlier a check the higher its rank. `ranks` gives the
    rank that each of the two conditions tests.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.quoted: dict[Buffer, int] = {}
        self._inputs = {buffer.name: buffer for buffer in kernel.buffers() if buffer.data is None}
        self.rules = tuple(map(self._rule, kernel.checks))
        ranked = [(len(kernel.checks) - number, check.holds) for number, check in enumerate(kernel.checks)]
        ranks = [_highest([pair for pair in ranked if needs_columns(pair[1]) == late]) for late in (False, True)]
        self.ranks = {fn.equal(rank, 0): rank for rank in ranks}
        self.kernel = replace(kernel, checks=tuple(Check(holds, "", "") for holds in self.ranks))

    def _rule(self, check: Check) -> Rule:
        buffer = self._inputs.get(check.subject)
        word = _HEADER_WORDS + sum(other.width for other in self.quoted)
        if buffer is None or "{value}" not in check.message or buffer.width > min(_MOST_QUOTED, RECORD_WORDS - word):
            return Rule(check.message)
        dtype = "float64" if buffer.kind == Kind.FLOAT else "int64"
        return Rule(check.message, self.quoted.setdefault(buffer, word), buffer.width, dtype)


def _highest(ranked: list[tuple[int, Node]]) -> Node:
    """Checks on time alone are ranked apart, so that they take one coefficient between them."""
    of_time = of_row = lift(0)
    for rank, holds in reversed(ranked):
        if holds.level < Level.ROW:
            of_time = fn.where(holds, of_time, rank)
        else:
            of_row = fn.where(holds, of_row, rank)
    if of_time.equals(0) or of_row.equals(0):
        return named("fault", of_row if of_time.equals(0) else of_time)
    return named("fault", fn.maximum(of_row, of_time))
