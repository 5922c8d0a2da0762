"""Numerical integration over a jump's displacement z, ray by ray.

Each ray is folded onto its opposite, g(rθ) + g(−rθ), which takes the principal value at z = 0 and at
infinity. It is cut wherever the integrand has a kink or a peak.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.language.symbols import Entry

MAX_DIMENSION = 3

_NEAR = 1e-2  # within this radius f(x+z) + f(x−z) − 2f(x) cancels, so float64 will not do
_DECADES = tuple(10.0**power for power in range(-2, 5))
_SCAN = tuple(10.0 ** (power / 2) for power in range(-12, 13))
_NEGLIGIBLE = 1e-13
_UNDEFINED = (ArithmeticError, ValueError, TypeError, NameError)


class NoValue(Exception):
    """The integral diverges, or is beyond this quadrature."""


class Quadrature:
    """`integral` as a numerical function of `parameters`, which are all of its free symbols."""

    def __init__(self, integral: sp.Integral, parameters: Sequence[sp.Symbol] = ()) -> None:
        body, zs = integral.function, integral.variables
        if len(zs) > MAX_DIMENSION or body.has(sp.DiracDelta, sp.Derivative) or body.atoms(AppliedUndef):
            raise NoValue
        self.dimension = len(zs)
        symbols = (*parameters, *zs)
        body, calls = _opaque_parts_as_calls(body, symbols)
        self._fast = sp.lambdify(symbols, body, [calls | {"exp": _normal_exp}, "math"])
        self._precise = sp.lambdify(symbols, body, [calls, "mpmath"])
        walls = [
            gap for z, lower, upper in integral.limits for gap in (z - lower, upper - z) if not gap.has(sp.oo, -sp.oo)
        ]
        self._walls = sp.lambdify(symbols, walls, "math")
        self._switches = [sp.lambdify(symbols, s, [calls, "math"]) for s in walls + _switches(body, zs)]

    def __call__(self, *parameters: Any) -> float:
        values = tuple(map(float, parameters))

        def over_angles(direction: tuple[float, ...], length: float) -> float:
            """The half sphere, one angle at a time. `length` is what the remaining coordinates share."""
            left = self.dimension - len(direction) - 1
            if not left:
                return self._along(values, (*direction, length))

            def slice_at(angle: float) -> float:
                cos, sin = math.cos(angle), math.sin(angle)
                return sin ** (left - 1) * over_angles((*direction, length * cos), length * sin)

            value, error = _quad(slice_at, 0, math.pi, tolerance=1e-9, pieces=50)
            return _accepted(value, error, abs(value))

        return over_angles((), 1.0)

    def _along(self, parameters: tuple[float, ...], direction: tuple[float, ...]) -> float:
        def folded(radius: float) -> float:
            return self._folded(parameters, direction, radius) * radius ** (self.dimension - 1)

        cuts = [cut for sign in (1, -1) for cut in self._cuts(parameters, [sign * c for c in direction])]
        total = error = size = 0.0
        for start, end in itertools.pairwise(sorted({0.0, *_DECADES, *cuts, math.inf})):
            piece, piece_error = _quad(folded, start, end, tolerance=1e-11, pieces=1000 // self.dimension**2)
            total, error, size = total + piece, error + piece_error, size + abs(piece)
            if start >= max([1.0, *cuts]) and end >= 2 * start and abs(piece) < _NEGLIGIBLE * size:
                break
        return _accepted(total, error, size)

    def _folded(self, parameters: tuple[float, ...], direction: tuple[float, ...], radius: float) -> float:
        both = [(*parameters, *(sign * radius * c for c in direction)) for sign in (1, -1)]
        points = [point for point in both if all(gap > 0 for gap in self._walls(*point))]
        if radius > _NEAR:
            with contextlib.suppress(*_UNDEFINED):  # such as the log of a density that has underflowed
                value = sum(self._fast(*point) for point in points)
                if math.isfinite(value):
                    return value
        with mpmath.workdps(20 + 2 * max(0, -int(math.log10(radius)))):
            try:
                return float(sum(self._precise(*map(mpmath.mpf, point)) for point in points))
            except _UNDEFINED:
                raise NoValue from None

    def _cuts(self, parameters: tuple[float, ...], direction: list[float]) -> list[float]:
        """The radii at which a switch changes sign. Those of |z − 5| help to find those of |z − 5| < ε."""
        from scipy.optimize import brentq  # slow to import, and seldom needed

        cuts: list[float] = []
        for switch in self._switches:

            def on_ray(radius: float, switch: Callable[..., Any] = switch) -> float:
                try:
                    return float(switch(*parameters, *(radius * c for c in direction)))
                except _UNDEFINED:
                    return math.nan

            scan = [(radius, on_ray(radius)) for radius in sorted({*_SCAN, *cuts})]
            for (start, before), (end, after) in itertools.pairwise(scan):
                if before * after <= 0 and before != 0:
                    with contextlib.suppress(ValueError, RuntimeError):
                        cut = brentq(on_ray, start, end, xtol=1e-300)
                        cuts += [cut] * all(abs(cut - other) > 1e-12 * cut for other in cuts)
        return cuts


def _switches(body: sp.Expr, zs: Sequence[sp.Symbol]) -> list[sp.Expr]:
    """Expressions whose sign changes at a kink or a peak of `body`, innermost first."""
    found = []
    for node in sp.postorder_traversal(body):
        if isinstance(node, sp.Abs | sp.sign | sp.Heaviside):
            found.append(node.args[0])
        elif isinstance(node, sp.Min | sp.Max | sp.core.relational.Relational):
            found += [a - b for a, b in itertools.combinations(node.args, 2)]
        elif isinstance(node, sp.exp):
            found.append(sum(z * node.exp.diff(z) for z in zs))
    return [s for s in dict.fromkeys(found) if s.has(*zs) and not s.has(sp.Derivative, sp.DiracDelta)]


def _opaque_parts_as_calls(body: sp.Expr, symbols: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, dict[str, Any]]:
    """Inner integrals and table entries, which `lambdify` cannot print, become calls."""
    calls: dict[str, Any] = {}
    stand_ins = {}
    walk = sp.preorder_traversal(body)
    for node in walk:
        if isinstance(node, sp.Integral | Entry) and node not in stand_ins:
            used = [symbol for symbol in symbols if symbol in node.free_symbols]
            call = Quadrature(node, used) if isinstance(node, sp.Integral) else _look_up(node, used)
            name = f"opaque{len(calls)}"
            calls[name] = call
            stand_ins[node] = sp.Function(name)(*used) if used else sp.Float(call())
        if node in stand_ins:
            walk.skip()
    return body.xreplace(stand_ins), calls


def _look_up(entry: Entry, symbols: list[sp.Symbol]) -> Callable[..., float]:
    return lambda *values: float(entry.xreplace(dict(zip(symbols, map(sp.Float, values), strict=True))))


def _normal_exp(exponent: float) -> float:
    """A subnormal number has few digits; zero sends its logarithm to mpmath."""
    return math.exp(exponent) if exponent > -700 else 0.0


def _quad(
    function: Callable[[float], float], start: float, end: float, *, tolerance: float, pieces: int
) -> tuple[float, float]:
    """The integral and a bound on its error."""
    from scipy.integrate import quad

    if end == math.inf:  # QUADPACK's own map of the half line assumes a scale of 1
        return _quad(lambda u: function(start / u) * start / u**2, 0, 1, tolerance=tolerance, pieces=pieces)
    value, error, _, *message = quad(
        function, start, end, epsabs=1e-3 * tolerance, epsrel=tolerance, limit=pieces, full_output=True
    )
    # Extrapolation gives ∫₀¹ r⁻² dr the value −1, with a small error and only this warning.
    return value, max(error, abs(value)) if message and "divergent" in message[0] else error


def _accepted(value: float, error: float, size: float) -> float:
    if not (math.isfinite(value) and error <= 1e-4 * size + 1e-10):
        raise NoValue
    return value
