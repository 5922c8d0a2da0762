"""Processes on continuous spaces whose laws are not Gaussian, with exact networks for three multimodal laws each.

Marginals come from characteristic functions, or from the eigenfunctions of a finite-volume generator. Neither shares
code with the compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import integrate, linalg, stats
from torch import Tensor

import dmmc
from benchmarks.calls.chains import Case
from dmmc import processes

# Sampling noise is about 0.87/√count in the Kolmogorov–Smirnov distance. A jump's proposals make samples dear.
JUMP_SAMPLES, DIFFUSION_SAMPLES = 200_000, 400_000
# Gaussian mixtures within (0, 1): each mode's weight, mean and deviation.
LAWS = {
    "two modes": ((0.35, 0.25, 0.03), (0.65, 0.7, 0.04)),
    "three scales": ((0.3, 0.2, 0.01), (0.45, 0.5, 0.05), (0.25, 0.82, 0.02)),
    "five spikes": tuple((weight, 0.14 + 0.18 * i, 0.012) for i, weight in enumerate((0.1, 0.3, 0.15, 0.25, 0.2))),
}
_FLOOR = 1e-13  # of the peak; below it a density is rounding error

Field = Callable[[Any], Any]


@dataclass(frozen=True)
class Mixture:
    weights: np.ndarray
    means: np.ndarray
    widths: np.ndarray

    @classmethod
    def between(cls, modes: Any, low: float, high: float) -> Mixture:
        weights, means, widths = np.array(modes).T
        return cls(weights, low + (high - low) * means, (high - low) * widths)

    def density(self, x: np.ndarray) -> np.ndarray:
        return stats.norm.pdf(x[:, None], self.means, self.widths) @ self.weights

    def characteristic(self, xi: np.ndarray) -> np.ndarray:
        return np.exp(1j * xi[:, None] * self.means - (xi[:, None] * self.widths) ** 2 / 2) @ self.weights

    def draw(self, count: int) -> Tensor:
        random = np.random.default_rng(0)
        modes = random.choice(len(self.weights), count, p=self.weights)
        return torch.tensor(random.normal(self.means[modes], self.widths[modes])).float()

    def distance(self, samples: Tensor) -> float:
        """The Kolmogorov–Smirnov distance, taken at points far closer together than the narrowest mode."""
        points = np.linspace((self.means - 8 * self.widths).min(), (self.means + 8 * self.widths).max(), 8192)
        found = np.searchsorted(np.sort(samples.flatten().cpu().numpy()), points) / samples.numel()
        return float(np.abs(found - stats.norm.cdf(points[:, None], self.means, self.widths) @ self.weights).max())


class Marginals:
    """The law at each time, on evenly spaced `points`."""

    points: np.ndarray

    def log_density(self, t: float) -> np.ndarray:
        raise NotImplementedError

    def potential(self, x: Tensor, t: Tensor) -> Tensor:
        return self._read(self._table(float(t[0]), slopes=False), x)

    def score(self, x: Tensor, t: Tensor) -> Tensor:
        return self._read(self._table(float(t[0]), slopes=True), x)

    @functools.lru_cache(maxsize=2)  # noqa: B019
    def _table(self, t: float, slopes: bool) -> tuple[Tensor, Tensor]:
        values = np.gradient(self.log_density(t), self.points) if slopes else self.log_density(t)
        return torch.tensor(values).float(), torch.tensor(np.diff(values, append=values[-1])).float()

    def _read(self, table: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
        place = ((x - self.points[0]) / (self.points[1] - self.points[0])).clamp(0, len(self.points) - 1)
        cell = place.detach().int()
        values, rises = (column.index_select(0, cell) for column in table)
        return torch.addcmul(values, rises, place - cell)


class Affine(Marginals):
    """x_t = `signal`(t) x₀ + noise, where E exp(iξ noise) = exp `exponent`(ξ, t), wrapped round [low, high]."""

    def __init__(self, data: Mixture, signal: Field, exponent: Callable[..., Any], low: float, high: float, size: int):
        self._data, self._signal, self._exponent = data, signal, exponent
        self.points = np.linspace(low, high, size + 1)
        self._xi = 2 * np.pi * np.fft.rfftfreq(size, (high - low) / size)

    def log_density(self, t: float) -> np.ndarray:
        xi = self._xi
        waves = self._data.characteristic(self._signal(t) * xi) * np.exp(
            self._exponent(xi, t) - 1j * xi * self.points[0]
        )
        density = np.fft.irfft(waves.conj())
        return np.log(np.maximum(np.append(density, density[0]), _FLOOR * density.max()))


class Stable(Affine):
    """The marginals of `alpha_stable`. Far out they fall as a power, which no periodic grid holds."""

    ALPHA, REACH = 1.8, 32

    def __init__(self, data: Mixture) -> None:
        def kept(t: float) -> float:
            return np.exp(-0.1 * t - 9.95 * t**2)

        signal, exponent = lambda t: kept(t) ** (1 / self.ALPHA), lambda xi, t: (kept(t) - 1) * xi**self.ALPHA
        super().__init__(data, signal, exponent, -4 * self.REACH, 4 * self.REACH, 2**16)

    def potential(self, x: Tensor, t: Tensor) -> Tensor:
        beyond = (x.abs() / self.REACH).clamp(min=1)
        return super().potential(x / beyond, t) - (1 + self.ALPHA) * beyond.log()


class Reversible(Marginals):
    """A diffusion between walls, run on the clock `clock`(t). Its density has the power `pole` at a wall at 0."""

    def __init__(
        self, data: Mixture, drift: Field, noise: Field, low: float, high: float, clock: Field = float, pole: float = 0
    ) -> None:
        nodes = np.linspace(low, high, 4001)[1:-1]  # the centres of cells, and the faces between them
        self.points, self._clock, self._pole = nodes[::2], clock, pole
        powers = pole * np.log(nodes) if pole else 0
        slope = 2 * drift(nodes) / noise(nodes) - np.gradient(noise(nodes), nodes, edge_order=2) / noise(nodes)
        smooth = integrate.cumulative_trapezoid(slope - (pole / nodes if pole else 0), nodes, initial=0)
        stationary = np.exp(smooth + powers)
        mass, flux = stationary[::2], (stationary * noise(nodes))[1::2] / (2 * (nodes[2] - nodes[0]) ** 2)
        leaving = (np.append(flux, 0) + np.append(0, flux)) / mass
        self._rates, self._waves = linalg.eigh_tridiagonal(leaving, -flux / np.sqrt(mass[1:] * mass[:-1]))
        self._shares = (data.density(self.points) / np.sqrt(mass)) @ self._waves
        self._log_root = (smooth - powers)[::2] / 2

    def log_density(self, t: float) -> np.ndarray:
        """Without the pole."""
        values = self._waves @ (self._shares * np.exp(-self._rates * self._clock(t)))
        return np.log(np.maximum(values, _FLOOR * values.max())) + self._log_root

    def score(self, x: Tensor, t: Tensor) -> Tensor:
        return super().score(x, t) + (self._pole / x if self._pole else 0)


def _torus_jumps(data: Mixture) -> Marginals:
    return Affine(data, np.ones_like, lambda xi, t: 16 * t * np.expm1(-((0.15 * xi) ** 2) / 2), 0, 1, 4096)


def _jump_diffusion(data: Mixture) -> Marginals:
    nodes, weights = np.polynomial.legendre.leggauss(24)

    def exponent(xi: np.ndarray, t: float) -> np.ndarray:
        jumps = weights @ np.expm1(-np.exp(-5 * t * (nodes[:, None] + 1)) * xi**2 / 2)
        return 0.2 * np.expm1(-10 * t) * xi**2 + 5 * t / 2 * jumps

    return Affine(data, lambda t: np.exp(-5 * t), exponent, -12, 12, 8192)


def _variance(last: float) -> Field:
    return lambda t: 1e-4 * np.expm1(2 * t * np.log(last / 0.01))


def _well(x: Any) -> Any:
    return 4 * x * (1 - x**2)


def _well_noise(x: Any) -> Any:
    return 2 + x**2


_R = dmmc.Real()
# Each process, the range that its data is laid over, and its marginals from that data.
_PROCESSES: dict[str, tuple[Callable[[], dmmc.Generator], tuple[float, float], Callable[[Mixture], Marginals]]] = {
    "torus_jumps": (lambda: processes.torus_jumps(None), (0, 1), _torus_jumps),
    "jump_diffusion": (processes.jump_diffusion, (-2, 2), _jump_diffusion),
    "alpha_stable": (processes.alpha_stable, (-2, 2), Stable),
    "cox_ingersoll_ross": (
        processes.cox_ingersoll_ross,
        (0, 3),
        lambda data: Reversible(data, lambda x: 6 * (1 - x), lambda x: 4 * x, 0, 8, pole=2),
    ),
    "reflected": (
        processes.reflected,
        (0, 1),
        lambda data: Reversible(data, np.zeros_like, np.ones_like, 0, 1, _variance(5)),
    ),
    "torus_brownian": (
        lambda: processes.torus_brownian(None),
        (0, 1),
        lambda data: Affine(data, np.ones_like, lambda xi, t: -_variance(1)(t) * xi**2 / 2, 0, 1, 4096),
    ),
    "jacobi": (processes.jacobi, (0, 1), lambda data: Reversible(data, lambda x: 0.5 - x, lambda x: x * (1 - x), 0, 1)),
    "double_well": (
        lambda: dmmc.Generator(_R, _well(_R.x), _well_noise(_R.x), horizon=2),
        (-2, 2),
        lambda data: Reversible(data, _well, _well_noise, -4, 4),
    ),
}


def cases() -> Iterator[Case]:
    for name, (declare, ends, marginals) in _PROCESSES.items():
        for law, modes in LAWS.items():
            data = Mixture.between(modes, *ends)
            model, exact = dmmc.compile(declare()).calibrate(data.draw(200_000)), marginals(data)
            if model.predict == "potential":
                yield name, law, model, exact.potential, (JUMP_SAMPLES,), data.distance
            else:
                yield name, law, model, exact.score, (DIFFUSION_SAMPLES,), data.distance
