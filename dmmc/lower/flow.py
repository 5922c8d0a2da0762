"""A `LinearFlow` as IR: its closed form where that is accurate, and its tabulation otherwise."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Matrix, Vector
from dmmc.ir.nodes import POLYNOMIAL_TERMS, ROW, Node, lift, named, rewrite, table
from dmmc.language.symbols import t
from dmmc.laws.flow import LinearFlow
from dmmc.laws.tabulation import Tabulation, power_coefficients
from dmmc.lower.expressions import NotLowerable, lower, parameter_nodes

_BEFORE_THE_END = 1 - 2.0**-30


class Instant(NamedTuple):
    """The flow at one time: Φ, m and Σ, then the rates A, c and D."""

    signal: Matrix
    shift: Vector
    covariance: Matrix
    slope: Matrix
    forcing: Vector
    noise: Matrix


class LoweredFlow:
    """`at(time)` gives an `Instant`, and `between(later, earlier)` the propagators Φ_{t|s} and Φ_{s|t}.

    Where rates blow up at the horizon, `last_time` is just before it, and stands for the limit from the left.
    """

    def __init__(self, flow: LinearFlow, parameters: Mapping[sp.Symbol, Node] | None = None) -> None:
        flow = flow.written_out()
        self.numbers = Tabulation(flow)
        self.size, self.end_time = flow.size, flow.end_time
        self.last_time = flow.end_time * (_BEFORE_THE_END if self.numbers.singular else 1)
        rates = (flow.slope, flow.forcing, flow.noise)
        parameters = parameters or parameter_nodes(rates)
        self._tables: _Tables | None = None
        moments = flow.closed_form()

        def closed_form(time: Node) -> Instant:
            assert moments is not None
            return _instant([m.tolist() for m in (*moments, *rates)], lambda e: lower(e, t, time, parameters))

        self._at: Callable[[Node], Instant] = closed_form
        if moments is None or not self._is_accurate(closed_form):
            self._tables = _Tables(self.numbers)
            self._at = self._tables.at

    def at(self, time: Node) -> Instant:
        return self._at(time)

    def between(self, later: Node, earlier: Node) -> tuple[Matrix, Matrix]:
        if self._tables is not None:
            return self._tables.between(later, earlier)
        pairs = list(zip(self.at(later).signal.pivots(), self.at(earlier).signal.pivots(), strict=True))
        return Matrix.diagonal([a / b for a, b in pairs]), Matrix.diagonal([b / a for a, b in pairs])

    def _is_accurate(self, closed_form: Callable[[Node], Instant]) -> bool:
        """Runs the lowered closed form, rounding errors and all, against the independent numerical solution."""
        try:
            instant = closed_form(ROW + 0.5)
        except NotLowerable:
            return False
        fractions = [0, 1e-7, 1e-5, 1e-3, 0.03, 0.21, 0.52, 0.83, 0.999, self.last_time / self.end_time, 1]
        times = self.end_time * np.array(fractions)
        entries = [*instant.signal.entries(), *instant.shift, *instant.covariance.entries()]
        found = np.array([_values(entries, ROW + 0.5, time) for time in times])
        signal, shift, covariance = (
            self.numbers.at(values, times)
            for values in (self.numbers.signal, self.numbers.shift, self.numbers.covariance)
        )
        spread = np.sqrt(np.abs(np.einsum("tii->ti", covariance)))
        scales = [
            signal,
            np.maximum.accumulate(np.abs(shift[..., 0])) + spread,
            spread[:, None] * spread[..., None],
        ]
        expected, scale = (
            np.hstack([part.reshape(len(times), -1) for part in parts])
            for parts in ([signal, shift, covariance], scales)
        )
        # Near a singular end the times themselves are rounded, and at both ends the tables stop short.
        tolerance = np.array([0] + [1e-8] * (len(times) - 3) + [1e-4, 0])[:, None] * np.abs(scale)
        tolerance[0], tolerance[-1] = 1e-9 * np.abs(expected).max(axis=0), np.inf
        diagonal = found[:-1, : self.size**2 : self.size + 1]
        return bool(np.isfinite(found).all() and (np.abs(found - expected) <= tolerance).all() and (diagonal > 0).all())


def _values(nodes: list[Node], time: Node, number: float) -> list[float]:
    """Evaluates nodes by constant folding."""

    def rule(node: Node) -> Node:
        if node.op == "load":
            return lift(struct.unpack_from("d", node.data.data, 8 * node.args[0].data)[0])
        return lift(float(number)) if node is time else node

    image = rewrite(nodes, rule)
    return [image[node].data for node in nodes]


def _instant(parts: list[list[list[Any]]], entry: Callable[..., Node]) -> Instant:
    def matrix(rows: list[list[Any]]) -> Matrix:
        return Matrix(len(rows), lambda i, j: entry(rows[i][j]))

    signal, covariance, slope, noise = (matrix(parts[k]) for k in (0, 2, 3, 5))
    shift, forcing = (tuple(entry(row[0]) for row in parts[k]) for k in (1, 4))
    return Instant(signal, shift, covariance, slope, forcing, noise)


class _Tables:
    """Finds the time's panel by bisection, then evaluates that panel's polynomials."""

    def __init__(self, numbers: Tabulation) -> None:
        self.numbers, self.size, self.panels = numbers, numbers.flow.size, len(numbers.local)
        self.knots = table("knots", numbers.knots)
        self.coupled = numbers.flow.is_coupled
        propagator = numbers.local if self.coupled else numbers.exponent[..., None] * np.eye(self.size)
        functions = (
            propagator,
            numbers.shift,
            numbers.covariance,
            numbers.slope,
            numbers.forcing,
            numbers.noise,
        )
        self.polynomials: dict[bytes, int] = {}
        self.parts = [
            [[self._register(f[..., i, j]) for j in range(f.shape[-1])] for i in range(self.size)] for f in functions
        ]
        self.coefficients = table("polynomials", np.frombuffer(b"".join(self.polynomials)))
        if self.coupled:
            pairs = numbers.pairs()
            self.linked = (pairs != 0).any(axis=(0, 1))
            self.pairs = table("propagators", pairs.ravel())

    def _register(self, values: np.ndarray) -> float | int:
        """A constant function's value, or else the number of its polynomials in the table."""
        if (values == values[0, 0]).all():
            return float(values[0, 0])
        return self.polynomials.setdefault(power_coefficients(values).tobytes(), len(self.polynomials))

    def _locate(self, time: Node) -> tuple[Node, Instant]:
        """The panel, and the tabulated functions. In place of Φ stands the panel's own propagator, or log Φ."""
        time = fn.minimum(fn.maximum(time, self.numbers.knots[0]), self.numbers.knots[-1])
        panel = named("panel", fn.last_true(lambda index: self.knots[index] <= time, self.panels))
        position = named("position", 2 * (time - self.knots[panel]) / (self.knots[panel + 1] - self.knots[panel]) - 1)

        def entry(function: float | int) -> Node:
            if isinstance(function, float):
                return lift(function)
            return self.coefficients.polynomial(POLYNOMIAL_TERMS * (panel + function * self.panels), position)

        return panel, _instant(self.parts, entry)

    def _pair(self, to: Node, start: Node) -> Matrix:
        first = self.size**2 * (to * self.panels + start)
        return Matrix(self.size, lambda i, j: self.pairs[first + (i * self.size + j)] if self.linked[i, j] else 0.0)

    def at(self, time: Node) -> Instant:
        panel, raw = self._locate(time)
        if self.coupled:
            signal = raw.signal @ self._pair(panel, lift(0))
        else:
            signal = Matrix.diagonal([fn.exp(exponent) for exponent in raw.signal.pivots()])

        def from_zero(value: Node) -> Node:
            return fn.where(time > 0, value, 0.0)

        return raw._replace(
            signal=signal, shift=tuple(map(from_zero, raw.shift)), covariance=raw.covariance.map(from_zero)
        )

    def between(self, later: Node, earlier: Node) -> tuple[Matrix, Matrix]:
        (a, first), (b, second) = self._locate(later), self._locate(earlier)
        if self.coupled:
            return (
                first.signal @ self._pair(a, b) @ second.signal.inverse(),
                second.signal @ self._pair(b, a) @ first.signal.inverse(),
            )
        gaps = (first.signal - second.signal).pivots()
        return Matrix.diagonal([fn.exp(gap) for gap in gaps]), Matrix.diagonal([fn.exp(-gap) for gap in gaps])
