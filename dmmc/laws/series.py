"""The moments of a wide linear process as power series in its drift matrix, which need not be diagonalisable.

Time is cut into stretches over which ‖A‖ ∫|a| ≤ 1. Within one, with τ = ∫a and L(X) = AX + XAᵀ, the propagator is
Σ_k A^k τ^k/k!, and the covariance gained is Σ_k L^k(N) w_k, where w_0′ = n and w_k′ = a w_{k−1}. The shift is alike.
Only these scalar weights depend on time, and they are tabulated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from dmmc.errors import Error
from dmmc.ir.coupling import Series
from dmmc.laws.tabulation import Tabulation, panel_integrals, power_coefficients
from dmmc.laws.wide import WideGaussianLaw

_MOST_STORED = 2**26


class SeriesFlow:
    """Independent coordinates have their matrices stored as diagonals."""

    def __init__(self, law: WideGaussianLaw) -> None:
        norm = _spectral_norm(law.slope)
        self.numbers = numbers = Tabulation(law.schedules(-norm), rates_only=True)
        self.is_diagonal = law.is_independent
        slope, noise = (m.diagonal().copy() if self.is_diagonal else m for m in (law.slope / norm, law.noise))
        times = np.multiply if self.is_diagonal else np.matmul
        rate, widths = -numbers.slope[..., 0, 0], np.diff(numbers.knots)
        lengths = panel_integrals(widths, np.abs(rate))[:, -1]
        stretch = _stretches(lengths)
        if (count := stretch[-1] + 1) * slope.size > _MOST_STORED:
            raise Error(
                f"The drift matrix is too stiff: its norm integrates to {lengths.sum():.3g} over time, past the limit "
                f"of about {0.75 * _MOST_STORED / slope.size:.0f} at this dimension. Lower its rates or the horizon."
            )
        reach = 2 * np.bincount(stretch, lengths).max()
        terms = next(k for k in itertools.count(8) if reach**k / math.factorial(k + 1) < 1e-13)

        def integral(values: np.ndarray, groups: np.ndarray = stretch) -> np.ndarray:
            """From the start of each panel's group."""
            own = panel_integrals(widths, values)
            for panel in np.flatnonzero(groups[1:] == groups[:-1]):
                own[panel + 1] += own[panel, -1]
            return own

        def iterated(first: np.ndarray, step: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return np.array(list(itertools.accumulate(range(terms - 1), lambda last, _: step(last), initial=first)))

        def lyapunov(matrix: np.ndarray) -> np.ndarray:
            half = times(slope, matrix)
            return half + half.T  # type: ignore[no-any-return]

        pushes = np.moveaxis(numbers.forcing[..., 0], -1, 0)
        sources = [np.ones_like(rate), *map(integral, (numbers.noise[..., 0, 0], *pushes))]
        self.weights = np.moveaxis([iterated(s, lambda w: integral(rate * w)) for s in sources], (0, 1), (2, 3))
        identity = np.ones_like(slope) if self.is_diagonal else np.eye(len(slope))
        self.powers, self.spreads = iterated(identity, lambda m: times(slope, m)), iterated(noise, lyapunov)
        vectors = list(law.forcing.values()) or [np.zeros(len(slope))]
        self.pushes = np.concatenate([iterated(v, lambda m: times(slope, m)) for v in vectors])
        self.stretch, self._times = stretch, times
        self.starts = [(identity, np.zeros(len(slope)), 0 * noise)]
        for last in np.searchsorted(stretch, np.arange(1, count)) - 1:
            self.starts.append(self._advanced(stretch[last], self.weights[last, -1]))
        rates = np.stack([integral(rate, 0 * stretch), rate, numbers.noise[..., 0, 0], *pushes], axis=-1)
        self._functions = np.concatenate([rates, self.weights.reshape(*rate.shape, -1)], axis=-1)

    def at(self, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Φ, m and Σ."""
        panel = np.clip(np.searchsorted(self.numbers.knots, time, side="right") - 1, 0, len(self.stretch) - 1)
        return self._advanced(self.stretch[panel], self.numbers.at(self.weights, np.array([time]))[0])

    def series(self) -> Series:
        values = np.moveaxis(self._functions, -1, 1)
        coefficients = power_coefficients(values.reshape(-1, values.shape[-1])).reshape(values.shape).copy()
        starts = map(np.array, zip(*self.starts, strict=True))
        return Series(self.numbers.knots, coefficients, self.stretch, self.powers, self.spreads, self.pushes, *starts)

    def _advanced(self, stretch: int, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (signal, shift, covariance), times = self.starts[stretch], self._times
        local, gained = np.tensordot(weights[0], self.powers, 1), np.tensordot(weights[1], self.spreads, 1)
        pushed = weights[2:].ravel() @ self.pushes
        if not stretch:
            return local, pushed, gained
        with np.errstate(all="ignore"):
            covariance = times(times(local, covariance), local.T) + gained
        if not np.isfinite(covariance).all():
            raise Error("The process grows past the range of float64 before the horizon. Shorten the horizon.")
        return times(local, signal), times(local, shift) + pushed, covariance


def _stretches(lengths: np.ndarray) -> np.ndarray:
    """Numbers runs of panels whose lengths add up to at most 1."""
    numbers, number, filled = [], 0, 0.0
    for length in lengths:
        number, filled = (number + 1, length) if filled + length > 1 else (number, filled + length)
        numbers.append(number)
    return np.array(numbers)


def _spectral_norm(matrix: np.ndarray) -> float:
    """By power iteration, which falls a little short."""
    vector = np.random.default_rng(0).normal(size=len(matrix))
    for _ in range(40):
        vector = matrix.T @ (matrix @ vector)
        vector /= np.linalg.norm(vector)
    return 1.05 * float(np.linalg.norm(matrix @ vector))
