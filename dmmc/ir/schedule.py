"""Decides in which loop each node is computed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dmmc.ir.functions import every, where
from dmmc.ir.kernel import Kernel, Output, needs_columns
from dmmc.ir.nodes import REDUCTIONS, Level, Node, operands, ordered
from dmmc.ir.ops import OPS


@dataclass
class Loop:
    """One pass over a row's columns, and the row's values that become known after it."""

    reductions: list[Node] = field(default_factory=list)
    stores: list[Output] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)

    def roots(self) -> list[Node]:
        return [node.args[0] for node in self.reductions] + [store.values[0] for store in self.stores]


@dataclass
class Schedule:
    """In order: `constant` once, `sample` per sample, any rounds, `row`, and on active rows `setup` and `loops`.

    A schedule without loops is flat: its outputs' values already account for rows that are not active.
    `valid` is checked on every row, and `valid_after` once a row's loops are done.
    """

    kernel: Kernel
    constant: list[Node]
    sample: list[Node]
    row: list[Node]
    setup: list[Node]
    loops: list[Loop]
    outputs: list[Output]
    valid: Node
    valid_after: Node

    def roots(self) -> list[Node]:
        return self.final_roots() + self.kernel.round_roots()

    def final_roots(self) -> list[Node]:
        values = [value for output in self.outputs for value in output.values + output.idle]
        return [self.valid, self.valid_after, *values, *[self.kernel.active] * bool(self.loops)]

    def row_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.values[0].level < Level.COLUMN]


def schedule(kernel: Kernel) -> Schedule:
    valid = every(check.holds for check in kernel.checks if not needs_columns(check.holds))
    valid_after = every(check.holds for check in kernel.checks if needs_columns(check.holds))
    outputs = list(kernel.outputs)
    if any(map(needs_columns, kernel.roots())):
        first = [valid, kernel.active, *(value for output in outputs for value in output.idle)]
    else:
        outputs = [_merged(output, kernel.active) for output in outputs]
        first = [valid, *(value for output in outputs for value in output.values)]
    early = set(ordered(first))
    nodes = ordered([*first, valid_after, *(value for output in outputs for value in output.values)])

    # Reductions of equal depth share a loop, and a store joins the first loop that has all that it needs.
    depth: dict[Node, int] = {}
    for node in nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
    stores = [output for output in outputs if output.values[0].level == Level.COLUMN]
    loops = [Loop() for _ in range(max([*depth.values(), *(depth[store.values[0]] + 1 for store in stores)]))]
    for store in stores:
        loops[depth[store.values[0]]].stores.append(store)
    rows = [node for node in nodes if node.level == Level.ROW]
    for node in rows:
        if depth[node]:
            loop = loops[depth[node] - 1]
            (loop.reductions if node.op in REDUCTIONS else loop.after).append(node)
    everything = ordered([*kernel.round_roots(), *nodes])
    return Schedule(
        kernel,
        constant=[node for node in everything if node.level == Level.CONSTANT and node.op != "literal"],
        sample=[node for node in everything if node.level == Level.SAMPLE],
        row=[node for node in rows if node in early],
        setup=[node for node in rows if node not in early and not depth[node]],
        loops=loops,
        outputs=outputs,
        valid=valid,
        valid_after=valid_after,
    )


def _merged(output: Output, active: Node) -> Output:
    pairs = zip(output.values, output.idle_values, strict=True)
    return Output(output.buffer, tuple(where(active, value, idle) for value, idle in pairs))


def at_level(roots: Iterable[Node], level: Level) -> list[Node]:
    return [node for node in ordered(roots) if node.level == level]


def column_nodes(roots: list[Node], known: frozenset[Node] = frozenset()) -> list[Node]:
    """What a loop must compute per column to get `roots`, given the `known` column values."""
    return ordered(roots, stop=lambda node: node.level < Level.COLUMN or node in known)


def worth_keeping(loops: list[Loop]) -> list[Node]:
    """The costly column values that a later loop would otherwise compute again."""
    kept: dict[Node, None] = {}
    costly: frozenset[Node] = frozenset()
    for loop in loops:
        fresh = column_nodes(loop.roots(), costly)
        kept |= dict.fromkeys(node for node in operands(fresh, loop.roots()) if node in costly)
        costly |= {node for node in fresh if node.op in OPS and OPS[node.op].costly}
    return list(kept)
