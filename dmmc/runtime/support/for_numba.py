"""What generated Numba code calls."""

from __future__ import annotations

import math
from typing import Any

from numba import int8, int16, int32, uint8, uint16, uint32
from numba import uint8 as bool

from dmmc.runtime.support.numba_intrinsics import (
    accumulate,
    claim,
    floor,
    from_bits,
    from_float16,
    from_order_key,
    gather,
    on_heap,
    on_stack,
    order_key,
    pointer,
    prefetch,
    put,
    release,
    to_bits,
    to_float16,
    where,
)
from dmmc.runtime.support.numba_math import cos, exp, expm1, expm1mx, inline, log, log1p, sin, sinpi
from dmmc.runtime.support.numba_random import fill_normal, fill_uniform

__all__ = [
    "accumulate", "bool", "claim", "cos", "exp", "expm1", "expm1mx", "fill_normal", "fill_uniform", "floor",
    "from_bfloat16", "from_bits", "from_float16", "from_order_key", "gather", "int8", "int16", "log", "log1p",
    "on_heap", "on_stack", "order_key", "pointer", "polynomial", "prefetch", "put", "release", "search", "sin",
    "sinpi", "to_bfloat16", "to_float16", "uint8", "uint16", "where",
]  # fmt: skip


@inline
def from_bfloat16(bits: Any) -> Any:
    return from_bits(int32(int32(bits) << 16))


@inline
def to_bfloat16(value: Any) -> Any:
    """Rounds to nearest, ties to even."""
    bits = uint32(to_bits(value))
    rounded = uint16(uint32(bits + uint32(0x7FFF) + ((bits >> 16) & uint32(1))) >> 16)
    return where(value == value, rounded, uint16(0x7FC0))


@inline
def polynomial(coefficients: Any, start: int, x: float, terms: int) -> float:
    result = 0.0
    for k in range(terms):
        result = result * x + gather(coefficients, start + k)
    return result


@inline
def search(weights: Any, count: int, fraction: float) -> tuple[int, float]:
    """The slot where the running sum passes `fraction` of the total, and how far into it; −1 if none can."""
    total = 0.0
    for slot in range(count):
        total = accumulate(total, weights[slot])
    found, share, excess = -1, 0.0, fraction * total
    if 0 < total < math.inf:
        for slot in range(count):
            if weights[slot] > 0:
                found, share = slot, excess
                excess -= weights[slot]
                if excess < 0:
                    break
    return found, share / weights[max(found, 0)]
