"""A tabulated flow as IR. Sizes and values are all read from tables, so the code depends on neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Matrix, Vector
from dmmc.ir.nodes import POLYNOMIAL_TERMS, Node, lift, named, table
from dmmc.laws.tabulation import MAX_PANELS, Tabulation, power_coefficients


class Instant(NamedTuple):
    """The flow at one time: Φ, m and Σ, then the rates A, c and D."""

    signal: Matrix
    shift: Vector
    covariance: Matrix
    slope: Matrix
    forcing: Vector
    noise: Matrix


def instant_of(parts: list[list[list[Any]]], entry: Callable[..., Node]) -> Instant:
    def matrix(rows: list[list[Any]]) -> Matrix:
        return Matrix(len(rows), lambda i, j: entry(rows[i][j]))

    signal, covariance, slope, noise = (matrix(parts[k]) for k in (0, 2, 3, 5))
    shift, forcing = (tuple(entry(row[0]) for row in parts[k]) for k in (1, 4))
    return Instant(signal, shift, covariance, slope, forcing, noise)


class Tables:
    """Finds the time's panel by bisection, then evaluates that panel's polynomials. `case` indexes the `cases`."""

    def __init__(self, cases: list[Tabulation], case: Node) -> None:
        self.size, self.coupled = cases[0].flow.size, cases[0].flow.is_coupled
        counts = np.array([len(numbers.local) for numbers in cases])
        layout = table("layout", np.stack([counts, counts.cumsum() - counts, (counts**2).cumsum() - counts**2], axis=1))
        self.panels, self.first_panel, self.first_pair = (fn.truncate(layout[3 * case + k]) for k in range(3))
        padded = [np.pad(n.knots, (0, MAX_PANELS - len(n.knots)), constant_values=np.inf) for n in cases]
        knots = table("knots", np.array(padded))
        self.knot: Callable[[Node], Node] = lambda index: knots[MAX_PANELS * case + index]
        self._polynomials: dict[bytes, int] = {}
        self.parts = [
            [[self._register(f[..., i, j]) for j in range(f.shape[-1])] for i in range(self.size)]
            for f in map(np.concatenate, zip(*map(self._functions, cases), strict=True))
        ]
        by_function = [np.frombuffer(data).reshape(-1, POLYNOMIAL_TERMS) for data in self._polynomials]
        self.coefficients = table("polynomials", np.stack(by_function, axis=1) if by_function else [])
        if self.coupled:
            pairs = np.concatenate([numbers.pairs().reshape(-1, self.size, self.size) for numbers in cases])
            self.linked, self.pairs = pairs.any(axis=0), table("propagators", pairs)

    def _functions(self, numbers: Tabulation) -> tuple[np.ndarray, ...]:
        propagator = numbers.local if self.coupled else numbers.exponent[..., None] * np.eye(self.size)
        return propagator, numbers.shift, numbers.covariance, numbers.slope, numbers.forcing, numbers.noise

    def _register(self, values: np.ndarray) -> tuple[int, bool] | None:
        """The number of a function's polynomials in the table, and whether it is constant. Zero has none."""
        if not values.any():
            return None
        is_constant = bool((values == values[:, :1]).all())
        coefficients = values if is_constant else power_coefficients(values)
        return self._polynomials.setdefault(coefficients.tobytes(), len(self._polynomials)), is_constant

    def _locate(self, time: Node) -> tuple[Node, Instant]:
        """The panel, and the tabulated functions. In place of Φ stands the panel's own propagator, or log Φ."""
        knot = self.knot
        time = fn.minimum(fn.maximum(time, knot(lift(0))), knot(self.panels))
        panel = named("panel", fn.minimum(fn.last_true(lambda i: knot(i) <= time, MAX_PANELS), self.panels - 1))
        position = named("position", 2 * (time - knot(panel)) / (knot(panel + 1) - knot(panel)) - 1)
        first = POLYNOMIAL_TERMS * len(self._polynomials) * (self.first_panel + panel)

        def entry(function: tuple[int, bool] | None) -> Node:
            if function is None:
                return lift(0.0)
            start = first + POLYNOMIAL_TERMS * function[0]
            return self.coefficients[start] if function[1] else self.coefficients.polynomial(start, position)

        return panel, instant_of(self.parts, entry)

    def _pair(self, to: Node, start: Node) -> Matrix:
        first = self.size**2 * (self.first_pair + to * self.panels + start)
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
