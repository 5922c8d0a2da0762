"""Elementary functions as inline polynomials, good to a few units in the last place.

A loop that calls the C library's `exp` or `log` does not vectorise; one that calls these does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, njit
from numba.extending import overload

from dmmc.runtime.support.numba_intrinsics import floor, from_bits, horner, to_bits, where

# Full fastmath would drop NaN and infinity, and undo the range reductions below.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
_INLINE: dict[str, Any] = OPTIONS | {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
inline = njit(**_INLINE)

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.42860682030941723212e-6


def per_precision(build: Callable[..., Any]) -> Any:
    """A function whose body `build` makes from the Numba types of its arguments."""

    def function(*arguments: Any) -> Any:
        raise NotImplementedError("Only compiled code can call this.")

    function.__name__ = function.__qualname__ = build.__name__
    overload(function, jit_options=_INLINE, strict=False)(build)
    return function


def _layout(real: Any) -> tuple[Any, Any, int, int]:
    """NumPy's type, the integer of equal width, the mantissa's bits and the exponent's bias."""
    return (np.float64, int64, 52, 1023) if real == float64 else (np.float32, int32, 23, 127)


def series(real: Any, coefficient: Callable[[int], float], single: int, double: int) -> tuple[Any, ...]:
    """The leading coefficients of a power series, highest first, as many as the precision needs."""
    count = single if real == float32 else double
    return tuple(_layout(real)[0](coefficient(k)) for k in reversed(range(count)))


def trigonometric_series(real: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Those of sin(x)/x and cos(x) in x², for |x| ≤ π/4."""
    sine = series(real, lambda k: (-1) ** k / math.factorial(2 * k + 1), 5, 9)
    return sine, series(real, lambda k: (-1) ** k / math.factorial(2 * k), 5, 9)


@per_precision
def _exp_parts(x: Any) -> Any:
    """With x = k ln 2 + f: eˣ, whether k is 0, and e^f − 1 − f."""
    real, integer, mantissa, bias = _layout(x)
    tail_series = series(x, lambda k: 1 / math.factorial(k + 2), 6, 12)
    # At these ends 2ᵏ comes out as zero and as infinity.
    lowest, highest = real(-bias * math.log(2)), real((bias + 1) * math.log(2))
    rounder, per_ln2 = real(1.5 * 2**mantissa + bias), real(1 / math.log(2))

    def body(x: Any) -> Any:
        x = where(x < lowest, lowest, x)
        x = where(x > highest, highest, x)
        shifted = x * per_ln2 + rounder
        k = shifted - rounder
        f = x - k * real(_LN2_HIGH) - k * real(_LN2_LOW)
        tail = f * f * horner(f, tail_series)
        power = from_bits(integer(to_bits(shifted) << mantissa))
        return (real(1) + (f + tail)) * power, k == real(0), tail

    return body


@inline
def exp(x: Any) -> Any:
    return _exp_parts(x)[0]


@per_precision
def expm1(x: Any) -> Any:
    one = _layout(x)[0](1)

    def body(x: Any) -> Any:
        whole, near_zero, tail = _exp_parts(x)
        return where(near_zero, x + tail, whole - one)

    return body


@per_precision
def expm1mx(x: Any) -> Any:
    one = _layout(x)[0](1)

    def body(x: Any) -> Any:
        whole, near_zero, tail = _exp_parts(x)
        return where(near_zero, tail, whole - one - x)

    return body


@per_precision
def log_of_normal(x: Any, less_one: Any) -> Any:
    """log x for a positive normal number. `less_one` is x − 1, which the caller may know more exactly."""
    real, integer, mantissa, _ = _layout(x)
    atanh_series = series(x, lambda k: 2 / (2 * k + 1), 5, 11)
    root_half = real(math.sqrt(0.5))

    def body(x: Any, less_one: Any) -> Any:
        exponent = integer(integer(to_bits(x) - to_bits(root_half)) >> mantissa)
        fraction = from_bits(integer(to_bits(x) - (exponent << mantissa)))
        excess = where(exponent == 0, less_one, fraction - real(1))
        s = excess / (real(2) + excess)
        return real(int32(exponent)) * real(math.log(2)) + s * horner(s * s, atanh_series)

    return body


@per_precision
def _log_edges(x: Any, value: Any) -> Any:
    real = _layout(x)[0]

    def body(x: Any, value: Any) -> Any:
        value = where(x < real(math.inf), value, x)
        return where(x > real(0), value, where(x == real(0), real(-math.inf), real(math.nan)))

    return body


@per_precision
def log(x: Any) -> Any:
    real = _layout(x)[0]
    tiny = np.finfo(real).smallest_normal

    def body(x: Any) -> Any:
        subnormal = x < tiny
        scaled = where(subnormal, x * real(2.0**64), x)
        shift = where(subnormal, real(64 * math.log(2)), real(0))
        return _log_edges(x, log_of_normal(scaled, scaled - real(1)) - shift)

    return body


@per_precision
def log1p(x: Any) -> Any:
    one = _layout(x)[0](1)
    return lambda x: _log_edges(one + x, log_of_normal(one + x, x))


@per_precision
def _turned_sine(x: Any, quarters: Any) -> Any:
    """sin(x + quarters·π/2)."""
    real = _layout(x)[0]
    sine_series, cosine_series = trigonometric_series(x)
    # π/2 in three parts, of which the first two are short enough for exact products.
    bits = 12 if x == float32 else 26
    high = math.floor(math.pi / 2 * 2 ** (bits - 1)) / 2 ** (bits - 1)
    middle = math.floor((math.pi / 2 - high) * 2 ** (2 * bits - 1)) / 2 ** (2 * bits - 1)
    low = math.pi / 2 - high - middle + math.cos(math.pi / 2)

    def body(x: Any, quarters: Any) -> Any:
        k = floor(x * real(2 / math.pi) + real(0.5))
        angle = x - k * real(high) - k * real(middle) - k * real(low)
        # An argument too large to have a phase must still give a value in [−1, 1].
        angle = where(abs(angle) > real(1), real(0), angle)
        turns = (k + real(quarters)) * real(0.25)
        turns -= floor(turns)
        odd = (turns == real(0.25)) | (turns == real(0.75))
        value = where(odd, horner(angle * angle, cosine_series), angle * horner(angle * angle, sine_series))
        return where(turns >= real(0.5), -value, value)

    return body


@inline
def sin(x: Any) -> Any:
    return _turned_sine(x, 0)


@inline
def cos(x: Any) -> Any:
    return _turned_sine(x, 1)


@per_precision
def sinpi(x: Any) -> Any:
    terms = series(x, lambda k: (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1), 6, 11)
    return lambda x: x * horner(x * x, terms)
