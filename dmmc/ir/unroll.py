"""Writes out the column loops of a kernel with few columns, so that vectors can run across its rows instead."""

from __future__ import annotations

import functools
from dataclasses import replace

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel, Output, needs_columns
from dmmc.ir.nodes import COLUMN, REDUCTIONS, Level, Node, lift, ordered, rebuild


def unrolled(kernel: Kernel) -> Kernel:
    images: dict[Node, list[Node]] = {}  # one image per column, all the same below the column level
    count = kernel.columns
    for node in ordered(kernel.roots()):
        args = [images[arg] for arg in node.args]
        if node is COLUMN:
            images[node] = [lift(column) for column in range(count)]
        elif node.level == Level.COLUMN:
            images[node] = [rebuild(node, column) for column in zip(*args, strict=True)]
        else:
            images[node] = [_row_value(node, args)] * count

    def entries(values: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(images[values[0]]) if values[0].level == Level.COLUMN else tuple(images[v][0] for v in values)

    flat = kernel.mapped(lambda node: images[node][0])
    return replace(
        flat,
        outputs=tuple(
            Output(old.buffer, entries(old.values), new.idle)
            for old, new in zip(kernel.outputs, flat.outputs, strict=True)
        ),
        checks=tuple(
            replace(new, holds=~flat.active | new.holds) if needs_columns(old.holds) else new
            for old, new in zip(kernel.checks, flat.checks, strict=True)
        ),
        columns=0,
    )


def _row_value(node: Node, args: list[list[Node]]) -> Node:
    if node.op == "load" and node.data.level == Level.ROW and node.args[0].op != "literal":
        # Choosing among entries that are loaded anyway is cheaper than a gather.
        value = node.data[0]
        for entry in range(1, node.data.width):
            value = fn.where(fn.equal(args[0][0], entry), node.data[entry], value)
        return value
    if node.op not in REDUCTIONS:
        return rebuild(node, tuple(arg[0] for arg in args))
    if node.op == "peak":
        return functools.reduce(fn.maximum, args[0])
    whole = fn.total(args[0])
    if node.op == "sum":
        return whole
    picked, start, threshold = lift(-1), lift(0.0), args[1][0] * whole
    for column, weight in enumerate(args[0]):
        picked, start = fn.where((weight > 0) & (start <= threshold), column, picked), start + weight
    return fn.where(fn.finite(whole), picked, -1)
