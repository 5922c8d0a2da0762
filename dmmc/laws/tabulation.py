"""Solves a `LinearFlow` numerically, as polynomials on adaptive panels, to about 1e-10.

The solution serves schedules and matrices with no closed form, and checks the closed forms of the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import sympy as sp
from numpy.polynomial import chebyshev

from dmmc.errors import Error
from dmmc.ir.nodes import POLYNOMIAL_TERMS as TERMS
from dmmc.language.numeric import evaluate_matrix
from dmmc.language.symbols import t, with_values
from dmmc.laws.flow import LinearFlow

MAX_PANELS = 4096
_MAX_PAIR_ENTRIES = 2**24
_TOLERANCE = 1e-11
# Once log Φ is below this, panels need only follow the slow drift of the moments, however fast they relax.
_FORGOTTEN = -60.0

# Both ends are nodes, so that a jump in a rate cannot hide between two panels.
_NODES = -np.cos(np.pi * np.arange(TERMS) / (TERMS - 1))
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NODES, TERMS - 1))
_INTEGRATE = chebyshev.chebvander(_NODES, TERMS) @ chebyshev.chebint(_TO_CHEBYSHEV, lbnd=-1)
_INTEGRATE[0] = 0
_INTEGRATE_LATER = chebyshev.chebvander(_NODES[1:], TERMS - 1) @ chebyshev.chebint(
    np.linalg.inv(chebyshev.chebvander(_NODES[1:], TERMS - 2)), lbnd=-1
)
_TO_POWERS = np.array([np.pad(chebyshev.cheb2poly(row), (0, TERMS - 1 - k)) for k, row in enumerate(np.eye(TERMS))])


def power_coefficients(values: np.ndarray) -> np.ndarray:
    """From values at the nodes, [panels, TERMS], to coefficients in the panel's own [−1, 1], highest first."""
    return (values @ _TO_CHEBYSHEV.T @ _TO_POWERS)[:, ::-1]


def panel_integrals(widths: np.ndarray, values: np.ndarray) -> np.ndarray:
    """From each panel's start to each of its nodes."""
    return np.einsum("p,ab,pb...->pa...", widths / 2, _INTEGRATE, values)  # type: ignore[no-any-return]


def _responses(half: np.ndarray, rates: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Entry by entry, the y with y′ = rate·y + source and y(0) = 0.

    Collocation at every node but a panel's first damps what the panel cannot resolve, so it may be long.
    """
    result, active = np.zeros_like(sources), sources.any(axis=(0, 1))
    rate, source = (np.moveaxis(half[:, None, None] * f[:, 1:, active], 1, -1) for f in (rates, sources))
    system = np.eye(TERMS - 1) - _INTEGRATE_LATER * rate[..., None, :]
    kept, gained = np.moveaxis(
        np.linalg.solve(system, np.stack([1 + 0 * rate, source @ _INTEGRATE_LATER.T], -1)), -1, 0
    )
    values, start = np.zeros((*rate.shape[:2], TERMS)), np.zeros(rate.shape[1])
    for panel, own in enumerate(values):
        own[:, 0], own[:, 1:] = start, kept[panel] * start[:, None] + gained[panel]
        start = own[:, -1]
    result[:, :, active] = np.moveaxis(values, -1, 1)
    return result


class Tabulation:
    """Values at each panel's nodes, with shape [panels, TERMS, …].

    `local` is the propagator from the panel's start; `exponent` is ∫₀ᵗ of A's diagonal. A flow is
    `singular` if a rate blows up at the horizon, and is then solved up to just before it. With `rates_only` the
    solution may overflow, and every panel is short against the slope.
    """

    def __init__(self, flow: LinearFlow, rates_only: bool = False) -> None:
        self.flow, self._rates_only = flow, rates_only
        end = flow.end_time
        near, nearer, last = np.abs(self._flat_rates(end * (1 - np.array([1e-9, 1e-12, 0.0]))))
        self.singular = bool(((nearer > 1.2 * near + 1e-3) | ~np.isfinite(last)).any())
        self._check_start()
        self.knots = self._first_knots()
        while (rough := self._solve()).any():
            middles = (self.knots[:-1] + self.knots[1:])[rough] / 2
            self.knots = np.union1d(self.knots, middles)
            if len(self.knots) > MAX_PANELS:
                raise Error(
                    f"The schedule is too rough or too stiff near t = {np.median(middles):.6g}: its law needs "
                    f"more than the limit of {MAX_PANELS} time panels. Smooth it, or lower its rates."
                )
        if not (rates_only or (np.isfinite(self.shift).all() and np.isfinite(self.covariance).all())):
            raise Error("The process grows past the range of float64 before the horizon. Shorten the horizon.")

    def _rates(self, times: np.ndarray) -> list[np.ndarray]:
        flow = self.flow
        return [evaluate_matrix(matrix, {t: times}) for matrix in (flow.slope, flow.forcing, flow.noise)]

    def _flat_rates(self, times: np.ndarray) -> np.ndarray:
        return np.concatenate([rate.reshape(len(times), -1) for rate in self._rates(times)], axis=1)

    def _check_start(self) -> None:
        times = self.flow.end_time * np.array([2.0**-20, 2.0**-80])
        early, earliest = np.abs(self._flat_rates(times)) * times[:, None]
        if (earliest > 1e-3 * early + 1e-12).any():
            raise Error(
                "A rate blows up so fast at t = 0 that the process forgets its start at once. Time runs "
                "from data at 0 to noise at the horizon: did you mean 1 − t?"
            )

    def _first_knots(self) -> np.ndarray:
        end = self.flow.end_time
        knots = [*(end * 4.0 ** -np.arange(3, 41)), *(end * np.arange(1, 32) / 32)]
        knots += list(end * (1 - 2.0 ** -np.arange(6, 41))) if self.singular else [end]
        everything = with_values(sp.Tuple(self.flow.slope, self.flow.forcing, self.flow.noise))
        switches = [test.lhs - test.rhs for test in everything.atoms(sp.Rel)]
        for switch in switches + [step.args[0] for step in everything.atoms(sp.Heaviside, sp.Abs, sp.sign)]:
            if (slope := switch.diff(t)).is_number and slope != 0:
                knots.append(float(-switch.subs(t, 0) / slope))
        return np.unique([knot for knot in knots if 0 < knot <= end * (1 - self.singular * 2.0**-40)])

    def _solve(self) -> np.ndarray:
        """Solves on the present panels, and tells which of them to split."""
        size, starts, stops = self.flow.size, self.knots[:-1, None], self.knots[1:, None]
        half = (stops - starts) / 2
        # A step inward takes each rate from this panel's side of a jump.
        self.times = np.clip(starts + half * (1 + _NODES), starts * (1 + 4e-16), stops * (1 - 4e-16))
        self.slope, self.forcing, self.noise = rates = self._rates(self.times)
        if not all(np.isfinite(rate).all() for rate in rates):
            bad = ~np.isfinite(self._flat_rates(self.times.ravel())).all(axis=1)
            raise Error(f"A rate is not finite at t = {self.times.ravel()[bad][0]:.6g}, before the horizon.")
        integral = functools.partial(panel_integrals, 2 * half[:, 0])
        diagonal = np.einsum("pnii->pni", self.slope)
        exponent = integral(diagonal)
        self.exponent = exponent + np.cumsum(np.insert(exponent[:-1, -1], 0, 0, axis=0), axis=0)[:, None]
        # Short panels keep their own propagators near I, where no pivoting is needed to invert them.
        long = np.abs(self.slope).sum(axis=-1).max(axis=1) * half > 0.4
        settled = (self.exponent[:, 0] < _FORGOTTEN) & (diagonal <= 0).all(axis=1)
        stiff = (long & ~(settled & (not self.flow.is_coupled and not self._rates_only))).any(axis=1)
        if stiff.any():
            return stiff  # type: ignore[no-any-return]
        with np.errstate(all="ignore"):
            if self.flow.is_coupled:
                self._solve_coupled(half[:, 0], integral)
                return self._rough_panels([*rates, self.local, self.shift, self.covariance])
            self.local, self.signal = (np.exp(logs)[..., None] * np.eye(size) for logs in (exponent, self.exponent))
            self.shift = _responses(half[:, 0], diagonal[..., None], self.forcing)
            self.covariance = _responses(half[:, 0], diagonal[..., None] + diagonal[..., None, :], self.noise)
            return self._rough_panels([*rates, self.shift, self.covariance])

    def _solve_coupled(self, half: np.ndarray, integral: Callable[[np.ndarray], np.ndarray]) -> None:
        size = self.flow.size
        coupling = np.einsum("p,ab,pbij->paibj", half, _INTEGRATE, self.slope)
        system = np.eye(TERMS * size) - coupling.reshape(len(half), TERMS * size, -1)
        self.local = np.linalg.solve(system, np.tile(np.eye(size), (TERMS, 1))[None]).reshape(self.slope.shape)
        back = np.linalg.inv(self.local)
        shift = integral(back @ self.forcing)
        covariance = integral(back @ self.noise @ back.swapaxes(-1, -2))
        self.signal = self.local.copy()
        for panel, local in enumerate(self.local):
            if panel:
                self.signal[panel] = local @ self.signal[panel - 1, -1]
                shift[panel] += shift[panel - 1, -1]
                covariance[panel] += covariance[panel - 1, -1]
            shift[panel] = local @ shift[panel]
            covariance[panel] = local @ covariance[panel] @ local.swapaxes(-1, -2)
        self.shift, self.covariance = shift, covariance

    def _rough_panels(self, functions: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate([f.reshape(*self.times.shape, -1) for f in functions], axis=-1)
        tail = np.abs(np.einsum("ab,pbf->paf", _TO_CHEBYSHEV[-2:], values)).max(axis=1)
        stops, widths = self.knots[1:, None], np.diff(self.knots)[:, None]
        scale = np.abs(values).max(axis=1)
        # Times are rounded, and a rate such as 1 − exp(−t) is itself rounded near its zero: neither is roughness.
        typical = np.abs(values[np.searchsorted(self.knots, self.flow.end_time / 4) :][:16]).max(axis=(0, 1))
        allowed = scale * (_TOLERANCE + 2e-15 * stops / widths) + 1e-15 * typical
        return (tail > allowed).any(axis=1) & (widths > 1e-13 * stops)[:, 0]

    def at(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """One of the tabulated functions at `times`."""
        if values is self.signal and not self.flow.is_coupled:
            return np.exp(self.at(self.exponent, times))[..., None] * np.eye(self.flow.size)  # type: ignore[no-any-return]
        times = np.clip(times, self.knots[0], self.knots[-1])
        panel = np.clip(np.searchsorted(self.knots, times, side="right") - 1, 0, len(self.knots) - 2)
        position = 2 * (times - self.knots[panel]) / np.diff(self.knots)[panel] - 1
        return np.einsum("tn,tn...->t...", chebyshev.chebvander(position, TERMS - 1) @ _TO_CHEBYSHEV, values[panel])

    def pairs(self) -> np.ndarray:
        """[a, b] is the propagator from panel b's start to panel a's.

        Each is a product of steps: Φ_a Φ_b⁻¹ would lose a fast mode that has decayed under a slow one.
        """
        count, size = len(self.local), self.flow.size
        if (count * size) ** 2 > _MAX_PAIR_ENTRIES:
            raise Error(
                f"The drift matrix is too stiff: it needs {count} time panels, past the limit of "
                f"{int(_MAX_PAIR_ENTRIES**0.5) // size} at this dimension. Lower its rates or the horizon."
            )
        pairs = np.tile(np.eye(size), (count, count, 1, 1))
        with np.errstate(all="ignore"):
            for a, step in enumerate(self.local[:-1, -1], start=1):
                pairs[a, :a] = step @ pairs[a - 1, :a]
                pairs[:a, a] = pairs[:a, a - 1] @ np.linalg.inv(step)
        return pairs
