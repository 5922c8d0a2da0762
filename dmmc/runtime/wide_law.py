"""The law of a wide Gaussian site at given times: z_t = Φ z₀ + m + C L ε.

C is a constant lower triangular matrix that commutes with Φ, so C L is the Cholesky factor of the covariance. Where
Φ is a scalar, C holds all the coupling and L is a scalar too. Otherwise C is the identity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.coupling import Coupling, Series
from dmmc.ir.program import LEAST_SIGNAL_KEPT
from dmmc.runtime import faults
from dmmc.runtime.operators import Dense, Diagonal

Operator = Any  # a `Dense` or a `Diagonal`, the same throughout one law
_CACHED_ENTRIES = 2**22


def as_float64(value: Tensor | float, device: torch.device) -> Tensor:
    """A number is filled in on the device, since a copy from the host would wait for it."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)


@dataclass
class Moments:
    """`covariance` is LLᵀ, and `noise` is C⁻¹ D C⁻ᵀ. `elapsed` is ∫a, for a series."""

    time: Tensor
    signal: Operator
    shift: Tensor | None
    covariance: Operator
    slope: Operator
    forcing: Tensor
    noise_rate: Tensor
    noise: Operator
    elapsed: Any = None

    @functools.cached_property
    def factor(self) -> Operator:
        return self.covariance.cholesky()

    @functools.cached_property
    def whiten(self) -> Operator:
        flat = ~(self.factor.pivots() > 0).flatten(1).all(1)
        if faults.is_late(flat.device):
            faults.require(~flat, "At this t the noise has not reached every direction. Use a later time.")
        elif flat.any():
            time = float(self.time[flat][0])
            raise Error(f"At t = {time} the noise has not reached every direction. Use a later time.")
        return self.factor.inverse(lower=True)

    @functools.cached_property
    def mixing(self) -> Operator:
        """The M in Φ′z₀ + L′ε = A(Φz₀ + Lε) + L M ε. It follows from Σ′, since L′ is lower triangular."""
        drift = self.whiten @ self.slope @ self.factor
        return (drift + drift.T + self.whiten @ self.noise @ self.whiten.T).lower_half() + drift * -1

    def centred(self, z: Tensor) -> Tensor:
        return z if self.shift is None else z - self.shift.to(z.dtype)

    def shifted(self, y: Tensor) -> Tensor:
        return y if self.shift is None else y + self.shift.to(y.dtype)


class Basis:
    """C, as a map of rows. It keeps a copy of its matrix for each dtype."""

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries
        self._copies = {dtype: entries.to(dtype) for dtype in (torch.float32, torch.float64)}
        self._is_identity = entries.ndim == 1 and bool((entries == 1).all())

    def __call__(self, rows: Tensor, transposed: bool = False) -> Tensor:
        matrix = self._copies[rows.dtype]
        if matrix.ndim == 1:
            return rows if self._is_identity else rows * matrix
        return rows @ (matrix if transposed else matrix.T)

    def log_determinant(self) -> Tensor:
        return (self.entries if self.entries.ndim == 1 else self.entries.diagonal()).log().sum()


class WideLaw:
    """On one device. `scalars(times, width)` launches the kernel "moments"."""

    def __init__(self, coupling: Coupling, device: torch.device, scalars: Callable[[Tensor, int], Tensor]) -> None:
        def placed(array: np.ndarray) -> Tensor:
            return (torch.from_numpy(array) if array.flags.writeable else torch.tensor(array, device="cpu")).to(device)

        self._coupling, self._scalars, self._device = coupling, scalars, device
        self._forcing, self.noise = placed(coupling.forcing), placed(coupling.noise)
        self._series = coupling.series and Series(*map(placed, coupling.series))
        self.is_dense = self._series is not None and self._series.powers.ndim == 3
        basis = self.noise.diagonal().sqrt() if self._series is None else torch.ones_like(self.noise[0])
        inverse = 1 / basis
        if self._series is None and self.noise.count_nonzero() > len(basis):
            factor = Dense(self.noise[None]).cholesky()
            basis, inverse = factor.entries[0], factor.inverse(lower=True).entries[0]
        self.mix, self.unmix = Basis(basis), Basis(inverse)
        self._recent: dict[bytes, Moments] = {}

    def at(self, time: Tensor | float, latest: float = math.inf) -> Moments:
        """A training step or a backward step asks for the same times again, so the last few are kept."""
        if self.is_dense and faults.is_capturing(self._device):
            raise Error(
                "A dense drift's matrices are chosen on the host, which a CUDA graph cannot. Call it outside one."
            )
        times = as_float64(time, self._device).reshape(-1).clamp(max=latest)
        compute = self._from_scalars if self._series is None else self._from_series
        if times.requires_grad or times.is_inference() or not (self.is_dense or times.is_cpu):
            return compute(times)
        key = times.cpu().numpy().tobytes()
        moments = self._recent[key] = self._recent.pop(key) if key in self._recent else compute(times)
        while len(self._recent) > max(2, min(16, _CACHED_ENTRIES // (len(times) * self.noise.numel()))):
            del self._recent[next(iter(self._recent))]
        return moments

    def between(self, later: Moments, earlier: Moments) -> tuple[Operator, Operator]:
        """Φ_{t|s} and Φ_{s|t}. With no signal left at t the latter is zero: the neutral start stands in for z₀."""
        if self._series is None:
            forward = later.signal @ earlier.signal.inverse()
        elif self.is_dense:
            forward = self._exponential(later.elapsed - earlier.elapsed)
        else:
            forward = Diagonal(((later.elapsed - earlier.elapsed) * self._series.powers[1]).exp())
        informed = (later.time < self._coupling.last_time)[:, None, None] | (not self._coupling.is_singular)
        if not self.is_dense and self._coupling.output != "flow":
            informed = informed & (forward.entries > LEAST_SIGNAL_KEPT)
        back = forward.inverse().entries
        return forward, type(forward)(back if self._coupling.output == "flow" else back.where(informed, 0))

    def _exponential(self, elapsed: Tensor) -> Dense:
        """By scaling and squaring: the stored powers of A serve as far as one stretch reaches."""
        assert self._series is not None
        powers = self._series.powers
        reach = (1e-15 * math.factorial(len(powers))) ** (1 / len(powers))
        halvings = max(0, math.ceil(math.log2(float(elapsed.detach().abs().max()) / reach + 1e-300)))
        steps = elapsed.view(-1, 1) / 2**halvings / torch.arange(1, len(powers), device=self._device)
        result = Dense(torch.tensordot(steps.cumprod(1), powers[1:], 1)).plus_identity()
        for _ in range(halvings):
            result = result @ result
        return result

    def _from_scalars(self, times: Tensor) -> Moments:
        count = len(self._forcing)
        values = self._scalars(times, 4 + 2 * max(1, count))[:, None]
        signal, variance, slope, noise = map(Diagonal, values[..., :4].split(1, dim=-1))
        responses, rates = (part[..., :count] for part in values[..., 4:].chunk(2, dim=-1))
        shift = responses @ self._forcing if count else None
        return Moments(times, signal, shift, variance, slope, rates, noise.entries, noise)

    def pushes(self, moments: Moments) -> Tensor:
        """c(t)."""
        return moments.forcing @ self._forcing

    def _from_series(self, times: Tensor) -> Moments:
        series, count = self._series, len(self._forcing)
        assert series is not None
        knots, terms = series.knots, len(series.powers)
        inside = times.clamp(knots[0], knots[-1])
        panel = (torch.searchsorted(knots, inside.detach(), right=True) - 1).clamp(max=len(knots) - 2)
        position = 2 * (inside - knots[panel]) / (knots[panel + 1] - knots[panel]) - 1
        monomials = torch.linalg.vander(position, N=series.polynomials.shape[-1]).flip(1)
        values = (series.polynomials[panel] @ monomials[..., None])[..., 0]
        sizes = [1, 1, 1, max(1, count), terms, terms, len(series.pushes)]
        elapsed, rate, noise_rate, forcing, *weights = values[:, None].split(sizes, dim=-1)
        stretch, started = series.stretches[panel], (times > 0)[:, None, None]

        def operator(entries: Tensor) -> Operator:
            return Dense(entries) if self.is_dense else Diagonal(entries[:, None])

        signal = local = operator(torch.tensordot(weights[0][:, 0], series.powers, 1))
        covariance = operator(torch.tensordot(weights[1][:, 0], series.spreads, 1)) * started
        shift = (weights[2] @ series.pushes) * started + local(series.shifts[stretch][:, None]) if count else None
        if faults.is_late(self._device) or stretch.any():
            signal = local @ operator(series.signals[stretch])
            covariance = covariance + local @ operator(series.covariances[stretch]) @ local.T
        slope, noise = operator(series.powers[1:2]) * rate, operator(series.spreads[:1]) * noise_rate
        return Moments(times, signal, shift, covariance, slope, forcing[..., :count], noise_rate, noise, elapsed)
