"""The op table: each op's value, derivative and spelling in every back end."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Kind(Enum):
    BOOL = 0
    INT = 1
    FLOAT = 2


@dataclass(frozen=True)
class Op:
    """`partials(result, *arguments)` gives one derivative per argument.

    `kind` is the result's kind, or None for the widest of the arguments'. `precedence` is set on
    operators, which are spelled alike everywhere. A `costly` op is worth storing rather than recomputing.
    """

    value: Callable[..., Any]
    partials: Callable[..., tuple[Any, ...]] | None
    kind: Kind | None
    torch: str
    triton: str
    numba: str
    precedence: int | None = None
    costly: bool = False


def _operator(spelling: str, precedence: int, value: Any, partials: Any = None, kind: Kind | None = None) -> Op:
    return Op(value, partials, kind, spelling, spelling, spelling, precedence, costly=value is operator.truediv)


def _function(value: Any, derivative: Callable[[Any, Any], Any], torch: str, triton: str, numba: str) -> Op:
    calls = (f"{name}({{0}})" for name in (torch, triton, numba))
    return Op(
        value,
        lambda y, x: (derivative(y, x),),
        Kind.FLOAT,
        next(calls),
        next(calls),
        next(calls),
        costly=True,
    )


OPS: dict[str, Op] = {
    "lt": _operator("{0} < {1}", 0, operator.lt, kind=Kind.BOOL),
    "le": _operator("{0} <= {1}", 0, operator.le, kind=Kind.BOOL),
    "eq": _operator("{0} == {1}", 0, operator.eq, kind=Kind.BOOL),
    "or": _operator("{0} | {1}", 1, operator.or_),
    "and": _operator("{0} & {1}", 2, operator.and_),
    "add": _operator("{0} + {1}", 3, operator.add, lambda y, a, b: (1, 1)),
    "sub": _operator("{0} - {1}", 3, operator.sub, lambda y, a, b: (1, -1)),
    "mul": _operator("{0} * {1}", 4, operator.mul, lambda y, a, b: (b, a)),
    "div": _operator("{0} / {1}", 4, operator.truediv, lambda y, a, b: (1 / b, -y / b), Kind.FLOAT),
    "neg": _operator("-{0}", 5, operator.neg, lambda y, a: (-1,)),
    "not": _operator("~{0}", 5, operator.not_),
    "exp": _function(math.exp, lambda y, x: y, "torch.exp", "tl.exp", "lib.exp"),
    "expm1": _function(math.expm1, lambda y, x: y + 1, "torch.expm1", "lib.expm1", "lib.expm1"),
    # eˣ − 1 − x, the Bregman divergence behind every jump loss, without its cancellation near 0.
    "expm1mx": _function(lambda x: math.expm1(x) - x, lambda y, x: y + x, "lib.expm1mx", "lib.expm1mx", "lib.expm1mx"),
    "log": _function(math.log, lambda y, x: 1 / x, "torch.log", "tl.log", "lib.log"),
    "log1p": _function(math.log1p, lambda y, x: 1 / (1 + x), "torch.log1p", "lib.log1p", "lib.log1p"),
    "sqrt": _function(math.sqrt, lambda y, x: 0.5 / y, "torch.sqrt", "tl.sqrt", "math.sqrt"),
    "sin": _function(math.sin, lambda y, x: x.apply("cos"), "torch.sin", "tl.sin", "lib.sin"),
    "cos": _function(math.cos, lambda y, x: -x.apply("sin"), "torch.cos", "tl.cos", "lib.cos"),
    # sin(πx) for |x| ≤ ½, which needs no reduction of its range.
    "sinpi": _function(
        lambda x: math.sin(math.pi * x),
        lambda y, x: math.pi * (math.pi * x).apply("cos"),
        "lib.sinpi",
        "lib.sinpi",
        "lib.sinpi",
    ),
    "abs": Op(abs, lambda y, x: ((x < 0).apply("where", -1.0, 1.0),), None, "abs({0})", "tl.abs({0})", "abs({0})"),
    "floor": Op(math.floor, None, Kind.FLOAT, "torch.floor({0})", "tl.floor({0})", "lib.floor({0})"),
    "truncate": Op(int, None, Kind.INT, "({0}).long()", "({0}).to(tl.int64)", "i64({0})"),
    # Its gradient selects too, where a product with 0 would let a NaN through; see `gradient`.
    "where": Op(
        lambda condition, a, b: a if condition else b,
        None,
        None,
        "torch.where({0}, {1}, {2})",
        "tl.where({0}, {1}, {2})",
        "lib.where({0}, {1}, {2})",
    ),
}
