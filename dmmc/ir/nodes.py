"""Interned expression nodes over a grid of rows (sites) and columns (the states of a finite space).

Equal expressions are one object, and constructors fold what they can. A term that a declaration makes
zero therefore vanishes from the kernel, with all the work that fed it.
"""

from __future__ import annotations

import array
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from dmmc.ir.ops import OPS, Kind

REDUCTIONS = ("sum", "peak", "pick")
POLYNOMIAL_TERMS = 12


class Level(IntEnum):
    """What a value varies with. Each is computed in the outermost loop that its level allows."""

    CONSTANT = 0
    SAMPLE = 1
    ROW = 2
    COLUMN = 3


@dataclass(frozen=True)
class Buffer:
    """An array with `width` entries per sample, per row, or in all, according to `level`.

    A table carries its float64 `data`. An input with a `default` may be left out of a launch.
    """

    name: str
    kind: Kind
    level: Level
    width: int = 1
    default: float | None = None
    data: bytes | None = field(default=None, repr=False)

    def __getitem__(self, index: Value) -> Node:
        position = lift(index)
        return make("load", (position,), self, self.kind, max(self.level, position.level))

    def polynomial(self, start: Node, x: Node) -> Node:
        """The polynomial in `x` whose `POLYNOMIAL_TERMS` coefficients lie in this table, highest first."""
        return make("load", (start, x), self, self.kind, max(start.level, x.level))


class Node:
    """`op` is a key of `OPS`, a reduction, or one of literal, load, row, column, normal, uniform, carried, name."""

    __slots__ = ("__weakref__", "args", "data", "kind", "level", "op")
    __array_priority__ = 1  # NumPy scalars defer to the operators below
    op: str
    args: tuple[Node, ...]
    data: Any
    kind: Kind
    level: Level

    def apply(self, op: str, *others: Value) -> Node:
        return apply(op, self, *others)

    def equals(self, number: float) -> bool:
        """Whether this is known, at compile time, to be that number."""
        return self.op == "literal" and self.data == number

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value at compile time; use where().")

    def __add__(self, other: Value) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Value) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Value) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Value) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Value) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Value) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __and__(self, other: Value) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Value) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __lt__(self, other: Value) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Value) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Value) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Value) -> Node:
        return apply("le", other, self)


Value = Node | float
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make(op: str, args: tuple[Node, ...], data: Any, kind: Kind, level: Level) -> Node:
    """The one node with these parts, unfolded."""
    key = (op, tuple(map(id, args)), data, kind)
    node = _interned.get(key)
    if node is None:
        node = Node()
        node.op, node.args, node.data, node.kind, node.level = op, args, data, kind, level
        _interned[key] = node
    return node


def literal(number: Any, kind: Kind) -> Node:
    return make("literal", (), (bool, int, float)[kind.value](number + 0), kind, Level.CONSTANT)


def lift(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    return literal(value, {bool: Kind.BOOL, int: Kind.INT}.get(type(value), Kind.FLOAT))


ROW = make("row", (), None, Kind.INT, Level.ROW)
COLUMN = make("column", (), None, Kind.INT, Level.COLUMN)
SEED = Buffer("seed", Kind.INT, Level.CONSTANT)[0]


def apply(op: str, *values: Value) -> Node:
    args = tuple(map(lift, values))
    kind = OPS[op].kind or Kind(max(arg.kind.value for arg in args))
    if Kind.FLOAT in (kind, *(arg.kind for arg in args)):
        args = tuple(literal(a.data, Kind.FLOAT) if (a.op, a.kind) == ("literal", Kind.INT) else a for a in args)
    if all(arg.op == "literal" for arg in args):
        try:
            return literal(OPS[op].value(*(arg.data for arg in args)), kind)
        except (ArithmeticError, ValueError):
            # A pole or a value outside the domain, in a branch that a `where` may yet discard.
            return literal(-math.inf if op == "log" and args[0].equals(0) else math.nan, kind)
    folded = _fold(op, args, kind)
    if folded is not None and folded.op == "literal":
        return literal(folded.data, kind)
    if folded is not None and folded.kind == kind:
        return folded
    return make(op, args, None, kind, max(arg.level for arg in args))


def _fold(op: str, args: tuple[Node, ...], kind: Kind) -> Node | None:
    a, b = args[0], args[-1]
    if op == "where":
        if a.op == "literal" or args[1] is b:
            return args[1] if a.equals(True) else b
        return apply("where", a.args[0], b, args[1]) if a.op == "not" else None
    if op == "exp":
        base, exponent = _without_logarithm(a)
        return None if base is None else base * apply("exp", exponent)
    if op in ("neg", "not"):
        return a.args[0] if a.op == op else None
    if op in ("lt", "le", "eq"):
        return lift(op != "lt") if a is b and a.kind == Kind.INT else None
    if op in ("and", "or"):
        known, other = (a, b) if a.op == "literal" else (b, a)
        if known.op == "literal" or a is b:
            return other if known.equals(op == "and") else known
    if op == "add":
        return b if a.equals(0) else a if b.equals(0) else a - b.args[0] if b.op == "neg" else None
    if op == "sub":
        return a if b.equals(0) else -b if a.equals(0) else lift(0) if a is b else None
    if op == "div":
        return a if a.equals(0) or b.equals(1) else a * (1 / b) if b.level < a.level else None
    return _fold_product(a, b) if op == "mul" else None


def _without_logarithm(terms: Node) -> tuple[Node | None, Node]:
    """(a, b) for a sum that is log a + b. A step in log x then multiplies x, which is quicker and rounds less."""
    if terms.op == "log":
        return terms.args[0], lift(0.0)
    if terms.op in ("add", "sub"):
        for side in range(1 + (terms.op == "add")):
            base, rest = _without_logarithm(terms.args[side])
            if base is not None:
                return base, apply(terms.op, rest, terms.args[1 - side])
    return None, terms


def _fold_product(a: Node, b: Node) -> Node | None:
    """Keeps the slowest-varying factors together and in front, so that they leave the inner loop."""
    if (b.level, b.op != "literal") < (a.level, a.op != "literal"):
        return b * a
    if a.op == "literal" and a.data in (0, 1, -1):
        return a if a.data == 0 else b if a.data == 1 else -b
    if a.level < b.level and b.op == "neg":
        return (-a) * b.args[0]
    if a.level < b.level and b.op == "mul" and b.args[0].level < b.level:
        return (a * b.args[0]) * b.args[1]
    return None


def named(name: str, value: Value, comment: str = "") -> Node:
    """`value`, held in a variable of this name in the generated code."""
    node = lift(value)
    if node.op in ("literal", "name"):
        return node
    return make("name", (node,), (name, comment), node.kind, node.level)


def table(name: str, numbers: Iterable[float]) -> Buffer:
    data = numbers.astype("d").tobytes() if hasattr(numbers, "astype") else array.array("d", numbers).tobytes()
    return Buffer(name, Kind.FLOAT, Level.CONSTANT, len(data) // 8, data=data)


def normal(stream: int) -> Node:
    """A standard normal per row. Streams are independent of each other."""
    return make("normal", (SEED,), stream, Kind.FLOAT, Level.ROW)


def uniform(stream: int) -> Node:
    """A 53-bit uniform in [0, 1) per row."""
    return make("uniform", (SEED,), stream, Kind.FLOAT, Level.ROW)


class Dice:
    """Hands out independent random numbers, each on a stream of its own."""

    def __init__(self) -> None:
        self._streams = itertools.count()

    def normal(self) -> Node:
        return normal(next(self._streams))

    def uniform(self) -> Node:
        """Strictly between 0 and 1 in either precision. It has its finest detail near 0, so map that end to tails."""
        draw = uniform(next(self._streams))
        return apply("where", draw < 1, draw + 2.0**-54, 1 - 2.0**-24)


def column_sum(body: Node) -> Node:
    return body if body.equals(0) else make("sum", (body,), None, Kind.FLOAT, Level.ROW)


def column_peak(body: Node) -> Node:
    """The row's largest value, as a shift that cancels: no gradient flows through it."""
    return make("peak", (body,), None, Kind.FLOAT, Level.ROW)


def column_pick(weights: Node, fraction: Node) -> Node:
    """The column at which the running sum of `weights` passes `fraction` of their total.

    A column of zero weight is never picked. The result is −1 if the total is not positive and finite.
    """
    return make("pick", (weights, fraction), None, Kind.INT, Level.ROW)


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under `roots`, arguments first, leaving out and not descending past those that `stop`."""
    result: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            result.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return result


def operands(nodes: Iterable[Node], results: Iterable[Node]) -> list[Node]:
    """What a block that computes `nodes` and yields `results` refers to, each once."""
    return list(dict.fromkeys([*results, *(arg for node in nodes for arg in node.args)]))


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """`node` over other arguments, folded anew."""
    if node.op in OPS:
        return apply(node.op, *args)
    if node.op == "load":
        return node.data[args[0]] if len(args) == 1 else node.data.polynomial(*args)
    if node.op == "name":
        return named(node.data[0], args[0], node.data[1])
    if node.op == "sum":
        return column_sum(args[0])
    return make(node.op, args, node.data, node.kind, node.level)


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> Mapping[Node, Node]:
    """Maps each node under `roots` to its image when `rule` is applied from the leaves up."""
    image: dict[Node, Node] = {}
    for node in ordered(roots):
        image[node] = rule(rebuild(node, tuple(image[arg] for arg in node.args)))
    return image
