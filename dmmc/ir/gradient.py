"""Reverse-mode differentiation, from IR to IR."""

from __future__ import annotations

from collections import defaultdict

from dmmc.ir.functions import equal, total, where
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, column_sum, lift, ordered
from dmmc.ir.ops import OPS, Kind

Adjoints = defaultdict[Node, list[Node]]


def gradient(value: Node, upstream: Node, buffer: Buffer, entries: tuple[Node, ...]) -> tuple[Node, ...]:
    """`upstream` times the derivative of a row's `value` in `buffer[i]`, for each i of `entries`."""
    varying: set[Node] = set()
    for node in ordered([value]):
        is_source = node.op == "load" and node.data == buffer
        if node.kind == Kind.FLOAT and node.op != "peak" and (is_source or varying.intersection(node.args)):
            varying.add(node)

    adjoints: Adjoints = defaultdict(list, {value: [upstream]})
    loads: Adjoints = defaultdict(list)
    for node in reversed(ordered([value], stop=lambda node: node not in varying)):
        if node.level == Level.COLUMN or not adjoints[node]:
            continue
        adjoint = total(adjoints[node])
        if node.op == "load":
            loads[node.args[0]].append(adjoint)
        elif node.op == "sum":
            # The adjoint multiplies from outside, so that the new sums share this one's loop.
            for leaf, partial in _body_partials(node.args[0], varying).items():
                if leaf.level == Level.COLUMN:
                    loads[COLUMN].append(adjoint * partial)
                else:
                    adjoints[leaf].append(adjoint * _sum_of(partial))
        else:
            _pass_down(node, adjoint, adjoints, varying)
    return tuple(
        total(where(equal(entry, index), total(terms), 0.0) for index, terms in loads.items()) for entry in entries
    )


def _body_partials(body: Node, varying: set[Node]) -> dict[Node, Node]:
    """The derivatives of a column's term in the entry it loads and in the row's values that it uses."""
    adjoints: Adjoints = defaultdict(list, {body: [lift(1.0)]})
    for node in reversed(ordered([body], stop=lambda node: node.level < Level.COLUMN or node not in varying)):
        if node.op != "load":
            _pass_down(node, total(adjoints.pop(node, [])), adjoints, varying)
    return {leaf: total(terms) for leaf, terms in adjoints.items()}


def _sum_of(body: Node) -> Node:
    if body.op == "mul" and body.args[0].level < Level.COLUMN:
        return body.args[0] * column_sum(body.args[1])
    return column_sum(body)


def _pass_down(node: Node, adjoint: Node, adjoints: Adjoints, varying: set[Node]) -> None:
    if node.op == "name":
        shares = [adjoint]
    elif node.op == "where":
        shares = [lift(0.0), where(node.args[0], adjoint, 0.0), where(node.args[0], 0.0, adjoint)]
    else:
        partials = OPS[node.op].partials
        shares = [adjoint * partial for partial in partials(node, *node.args)] if partials else []
    for arg, share in zip(node.args, shares, strict=False):
        if arg in varying:
            adjoints[arg].append(share)
