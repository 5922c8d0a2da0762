"""Counter-based random numbers for Numba, a chunk of rows at a time."""

from __future__ import annotations

import math
from typing import Any

from numba import int32, int64, uint32, uint64

from dmmc.runtime.support import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from dmmc.runtime.support.numba_intrinsics import from_bits, horner, where
from dmmc.runtime.support.numba_math import inline, log_of_normal, per_precision, trigonometric_series


@inline
def philox(seed: int, stream: int, index: int) -> tuple[Any, ...]:
    # The words stay in 64-bit lanes with stale upper halves, which the widening multiply ignores.
    w0, w1, w2, w3 = uint64(index), uint64(index >> 32), uint64(stream), uint64(0)
    key0, key1 = uint64(seed), uint64(seed >> 32)
    for _ in range(PHILOX_ROUNDS):
        first = uint64(uint32(w0)) * uint64(PHILOX_MULTIPLIERS[0])
        second = uint64(uint32(w2)) * uint64(PHILOX_MULTIPLIERS[1])
        w0, w1, w2, w3 = (second >> uint64(32)) ^ w1 ^ key0, second, (first >> uint64(32)) ^ w3 ^ key1, first
        key0 += uint64(PHILOX_KEY_STEPS[0])
        key1 += uint64(PHILOX_KEY_STEPS[1])
    return uint32(w0), uint32(w1), uint32(w2), uint32(w3)


@per_precision
def normal_pair(first: Any, second: Any, like: Any) -> Any:
    """Box–Muller on two words, in the precision of the pointer `like`."""
    real = like.dtype
    sine_series, cosine_series = trigonometric_series(real)

    def body(first: Any, second: Any, like: Any) -> Any:
        u = (real(first) + real(0.5)) * real(2.0**-32)
        radius = math.sqrt(real(-2) * log_of_normal(u, u - real(1)))
        # Splitting off the quarter turns leaves an angle small enough for a short series.
        turned = int32(int32(second) + (1 << 29))
        angle = real(int32((turned & ((1 << 30) - 1)) - (1 << 29))) * real(2 * math.pi * 2.0**-32)
        sine, cosine = angle * horner(angle * angle, sine_series), horner(angle * angle, cosine_series)
        odd = int32(turned << 1) < 0
        radius = where(turned < 0, -radius, radius)
        return radius * where(odd, -sine, cosine), radius * where(odd, cosine, sine)

    return body


@inline
def fill_normal(draws: Any, seed: int, stream: int, start: int, stop: int) -> None:
    """One draw for each row from `start`, a multiple of 4, up to `stop` rounded up to one."""
    for i in range((stop - start + 3) >> 2):
        w0, w1, w2, w3 = philox(seed, stream, (start >> 2) + i)
        draws[4 * i], draws[4 * i + 1] = normal_pair(w0, w1, draws)
        draws[4 * i + 2], draws[4 * i + 3] = normal_pair(w2, w3, draws)


@inline
def _fraction(high: Any, low: Any) -> float:
    """53 bits over 2⁵³. Each half is laid in a float's mantissa, since few CPUs convert vectors of long integers."""
    upper = from_bits(int64(high) | 0x4130000000000000) - 2.0**20
    return upper + (from_bits((int64(low) >> 11) | 0x3FE0000000000000) - 0.5)


@inline
def fill_uniform(draws: Any, seed: int, stream: int, start: int, stop: int) -> None:
    for i in range((stop - start + 1) >> 1):
        w0, w1, w2, w3 = philox(seed, stream, (start >> 1) + i)
        draws[2 * i], draws[2 * i + 1] = _fraction(w0, w1), _fraction(w2, w3)
