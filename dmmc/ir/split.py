"""Splits a kernel in two, so that its costly inputs need exist only at the rows that read them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from dmmc.ir.functions import truncate, where
from dmmc.ir.kernel import Check, Kernel, Output
from dmmc.ir.nodes import ROW, Buffer, Level, Node, lift, named, ordered, rewrite
from dmmc.ir.ops import Kind

SELECTED, CARRIED = "selected", "carried"
# Uniforms travel as the integers that they were made from. A float64 input would widen the column loops.
_UNIFORM_STEPS = 2.0**53


class Split(NamedTuple):
    """`survey` runs on all rows, without the costly inputs. `rest` runs on the `SELECTED` ones, in any grouping.

    The survey writes the outputs' idle values, and `carried` integers per row that stand for what depends on the
    row's position. So a row gets the random numbers that the whole kernel would give it. `rest` cannot tell where
    a row came from, and so reports the `late` checks in its output `FAULT`.
    """

    survey: Kernel
    rest: Kernel
    carried: int
    late: tuple[Check, ...]


def can_split(kernel: Kernel) -> bool:
    return bool(kernel.columns) and not any(node.op == "normal" for node in ordered(kernel.roots()))


def split(kernel: Kernel, costly: Collection[str]) -> Split:
    def is_late(*values: Node) -> bool:
        return any(n.level == Level.COLUMN or (n.op == "load" and n.data.name in costly) for n in ordered(values))

    late = tuple(check for check in kernel.checks if is_late(check.holds))
    rest = replace(kernel, name=f"{kernel.name}_rest", checks=())
    if late:
        rest = replace(rest, outputs=rest.outputs + replace(kernel, checks=late).diagnosis().outputs)

    placed = [node for node in ordered(rest.roots()) if node is ROW or node.op == "uniform"]
    carried = Buffer(CARRIED, Kind.INT, Level.ROW, len(placed))
    stand_ins = {
        node: carried[entry] if node is ROW else named("draw", carried[entry] * (1 / _UNIFORM_STEPS))
        for entry, node in enumerate(placed)
    }
    rest = rest.mapped(rewrite(rest.roots(), lambda node: stand_ins.get(node, node)).__getitem__)

    idle = [Output(output.buffer, output.idle) for output in kernel.outputs if output.idle]
    selected = kernel.active
    if is_late(selected, *(value for output in idle for value in output.values)):
        selected, idle = lift(True), []
    outputs = [*idle, Output(Buffer(SELECTED, Kind.INT, Level.ROW), (where(selected, 1, 0),))]
    if placed:
        outputs.append(Output(carried, tuple(n if n is ROW else truncate(n * _UNIFORM_STEPS) for n in placed)))
    early = tuple(check for check in kernel.checks if check not in late)
    summary = f"Which rows of {kernel.name} have work to do."
    survey = Kernel(f"{kernel.name}_survey", summary, tuple(outputs), early, wide_rows=kernel.wide_rows)
    return Split(survey, rest, len(placed), late)
