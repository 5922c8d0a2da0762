"""Every function that a declaration may use, built from the IR's few ops and so alike on all back ends."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
import sympy as sp
from numpy.polynomial import Chebyshev, Polynomial

from dmmc.ir import functions as fn
from dmmc.ir.nodes import Node, lift, table

# B₂ₖ/(2k(2k − 1)), the coefficients of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _series(x: Node, coefficients: Iterable[float]) -> Node:
    return functools.reduce(lambda total, term: total * x + float(term), reversed(list(coefficients)), lift(0.0))


def interpolated(x: Node, knots: np.ndarray, values: np.ndarray) -> Node:
    """The piecewise linear function through points whose `knots` never fall."""
    slopes = np.diff(values) / np.where(np.diff(knots) > 0, np.diff(knots), np.inf)
    starts = table("knots", knots)
    index = fn.last_true(lambda i: starts[i] <= x, len(slopes))
    return table("values", values)[index] + table("slopes", slopes)[index] * (x - starts[index])


def _odd(x: Node, magnitude: Node) -> Node:
    return fn.where(x < 0, -magnitude, magnitude)


def _sinh(x: Node) -> Node:
    return 0.5 * (fn.expm1(x) - fn.expm1(-x))


def _cosh(x: Node) -> Node:
    return 0.5 * (fn.exp(x) + fn.exp(-x))


def _tanh(x: Node) -> Node:
    decay = fn.expm1(-2 * abs(x))
    return _odd(x, -decay / (2 + decay))


def _asinh(x: Node) -> Node:
    size = abs(x)
    return _odd(x, fn.log1p(size + size * fn.where(size < 1e18, size / (1 + fn.sqrt(1 + x * x)), 1.0)))


def _atan(x: Node) -> Node:
    size = abs(x)
    ratio = fn.where(size > 1, 1 / size, size)
    for _ in range(2):  # each halves the angle
        ratio = ratio / (1 + fn.sqrt(1 + ratio * ratio))
    angle = 4 * ratio * _series(ratio * ratio, ((-1) ** k / (2 * k + 1) for k in range(11)))
    return _odd(x, fn.where(size > 1, math.pi / 2 - angle, angle))


@functools.cache
def _scaled_erfc_series() -> np.ndarray:
    """log(erfc(x) exp(x²)/w) as a polynomial in 2w − 1, where w = 2/(2 + x)."""
    from scipy.special import erfcx

    fitted = Chebyshev.interpolate(lambda u: np.log(erfcx(4 / (u + 1) - 2) * 2 / (u + 1)), 24)
    return fitted.convert(kind=Polynomial).coef


def _erfc(x: Node) -> Node:
    w = 2 / (2 + abs(x))
    tail = w * fn.exp(_series(2 * w - 1, _scaled_erfc_series()) - x * x)
    return fn.where(x < 0, 2 - tail, tail)


def _erf(x: Node) -> Node:
    terms = (2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12))
    return fn.where(abs(x) < 0.5, x * _series(x * x, terms), 1 - _erfc(x))


def log_gamma(x: Node) -> Node:
    """For x > 0, by Stirling's series; a small x is first raised by 8."""
    small = x < 8
    raised = fn.where(small, x + 8, x)
    rise = functools.reduce(operator.mul, (fn.where(small, x, 1.0) + k for k in range(8)))
    series = _series(1 / (raised * raised), _STIRLING) / raised + 0.5 * math.log(2 * math.pi)
    return (raised - 0.5) * fn.log(raised) - raised + series - fn.where(small, fn.log(rise), 0.0)


def _gamma(x: Node) -> Node:
    magnitude = fn.exp(log_gamma(fn.where(x > 0, x, 1 - x)))
    return fn.where(x > 0, magnitude, math.pi / (fn.sin(math.pi * x) * magnitude))


FUNCTIONS: dict[type, Callable[..., Node]] = {
    sp.exp: fn.exp,
    sp.log: fn.log,
    sp.sin: fn.sin,
    sp.cos: fn.cos,
    sp.tan: lambda x: fn.sin(x) / fn.cos(x),
    sp.cot: lambda x: fn.cos(x) / fn.sin(x),
    sp.sec: lambda x: 1 / fn.cos(x),
    sp.csc: lambda x: 1 / fn.sin(x),
    sp.asin: lambda x: _atan(x / fn.sqrt((1 - x) * (1 + x))),
    sp.acos: lambda x: 2 * _atan(fn.sqrt((1 - x) / (1 + x))),
    sp.atan: _atan,
    sp.sinh: _sinh,
    sp.cosh: _cosh,
    sp.tanh: _tanh,
    sp.coth: lambda x: 1 / _tanh(x),
    sp.sech: lambda x: 1 / _cosh(x),
    sp.asinh: _asinh,
    sp.acosh: lambda x: _asinh(fn.sqrt((x - 1) * (x + 1))),
    sp.atanh: lambda x: 0.5 * (fn.log1p(x) - fn.log1p(-x)),
    sp.erf: _erf,
    sp.erfc: _erfc,
    sp.gamma: _gamma,
    sp.loggamma: log_gamma,
    sp.factorial: lambda x: fn.exp(log_gamma(x + 1.0)),
    sp.Abs: abs,
    sp.sign: lambda x: fn.where(x < 0, -1.0, fn.where(x > 0, 1.0, 0.0)),
    sp.floor: fn.floor,
    sp.ceiling: lambda x: -fn.floor(-x),
    sp.Mod: lambda x, period: x - period * fn.floor(x / period),
    sp.Min: lambda *values: functools.reduce(fn.minimum, values),
    sp.Max: lambda *values: functools.reduce(fn.maximum, values),
    sp.Heaviside: lambda x, middle: fn.where(x < 0, 0.0, fn.where(x > 0, 1.0, middle)),
    # The derivative of a kink, away from the kink.
    sp.DiracDelta: lambda *_: lift(0.0),
    sp.KroneckerDelta: lambda a, b: fn.where(fn.equal(a, b), 1.0, 0.0),
    sp.Eq: fn.equal,
    sp.Ne: lambda a, b: ~fn.equal(a, b),
    sp.Lt: operator.lt,
    sp.Le: operator.le,
    sp.Gt: operator.gt,
    sp.Ge: operator.ge,
    sp.And: lambda *conditions: fn.every(conditions),
    sp.Or: lambda *conditions: fn.some(conditions),
    sp.Not: operator.invert,
    sp.ITE: lambda test, first, second: (test & first) | (~test & second),
}
