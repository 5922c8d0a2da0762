"""Functions of nodes, for writing formulas."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable

from dmmc.ir.nodes import Node, Value, apply, lift

exp = functools.partial(apply, "exp")
expm1 = functools.partial(apply, "expm1")
expm1mx = functools.partial(apply, "expm1mx")
log = functools.partial(apply, "log")
log1p = functools.partial(apply, "log1p")
sqrt = functools.partial(apply, "sqrt")
sin = functools.partial(apply, "sin")
cos = functools.partial(apply, "cos")
sinpi = functools.partial(apply, "sinpi")
floor = functools.partial(apply, "floor")
truncate = functools.partial(apply, "truncate")
equal = functools.partial(apply, "eq")
where = functools.partial(apply, "where")


def maximum(value: Value, lowest: Value) -> Node:
    """A NaN in `value` comes through."""
    return where(lift(value) < lowest, lowest, value)


def minimum(value: Value, highest: Value) -> Node:
    """A NaN in `value` comes through."""
    return where(lift(value) > highest, highest, value)


def finite(value: Node) -> Node:
    return abs(value) < math.inf


def total(terms: Iterable[Value]) -> Node:
    """A sum that adds the slowest-varying terms first, so that their part leaves the inner loop."""
    return functools.reduce(operator.add, sorted(map(lift, terms), key=lambda term: term.level), lift(0.0))


def every(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, sorted(conditions, key=lambda term: term.level), lift(True))


def some(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.or_, conditions, lift(False))


def last_true(holds: Callable[[Node], Node], count: int) -> Node:
    """By bisection, the last index below `count` at which `holds`, which is true up to a point; else 0."""
    index = lift(0)
    while count > 1:
        probe = index + count // 2
        index = where(holds(probe), probe, index)
        count -= count // 2
    return index
