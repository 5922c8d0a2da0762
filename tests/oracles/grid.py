"""The forward equation of a scalar jump diffusion, solved on a grid: its marginals, and the exact network."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, stats
from scipy.interpolate import CubicSpline

MODES = ((0.35, -0.6, 0.25), (0.65, 1.4, 0.35))


def bimodal(x, modes=MODES):
    return sum(weight * stats.norm.pdf(x, mean, width) for weight, mean, width in modes)


@dataclass
class Grid:
    """`jump(x, y)` is the density of the rate, and `atoms` lists (size, rate)."""

    drift: Callable = lambda x: 0 * x
    diffusion: Callable = lambda x: 0 * x
    jump: Callable = lambda x, y: 0 * x * y
    atoms: tuple = ()
    horizon: float = 1.0
    data: Callable = bimodal
    low: float = -12.0
    high: float = 12.0
    size: int = 600
    periodic: bool = False

    def __post_init__(self):
        self.h = (self.high - self.low) / self.size
        self.x = self.low + self.h * (np.arange(self.size) + 0.5)
        # Steps that double in length every eight, so that early times are resolved.
        self.steps = self.horizon / 2**17 * 2.0 ** np.repeat(range(14), [16] + [8] * 13)
        self.times = np.append(0, self.steps.cumsum())
        self._log_spline = functools.lru_cache(maxsize=2)(self._log_spline)

    @functools.cached_property
    def _in_time(self):
        start = self.data(self.x) / self.data(self.x).sum() / self.h
        return CubicSpline(self.times, np.array(list(self.solution(start))))

    def solution(self, density):
        x, h = self.x, self.h
        windings = (self.high - self.low) * np.arange(-2, 3) if self.periodic else [0]
        # Each cell's rate is averaged over a few points, for the sake of kernels with edges.
        with np.errstate(all="ignore"):
            rates = sum(
                self.jump(x[:, None], x + w + h * part) for w in windings for part in (-0.375, -0.125, 0.125, 0.375)
            )
        rates = h / 4 * rates + sum(rate * np.eye(self.size, k=round(size / h)) for size, rate in self.atoms)
        shift = [np.roll(np.eye(self.size), k, 1) if self.periodic else np.eye(self.size, k=k) for k in range(-2, 3)]
        first = (shift[0] - 8 * shift[1] + 8 * shift[3] - shift[4]) / (12 * h)
        second = (-shift[0] + 16 * shift[1] - 30 * shift[2] + 16 * shift[3] - shift[4]) / (12 * h * h)
        adjoint = rates.T - np.diag(rates.sum(1)) - first * self.drift(x) + second * self.diffusion(x) / 2
        step, propagator = self.steps[0], linalg.expm(adjoint * self.steps[0])
        yield density
        for length in self.steps:
            step, propagator = length, propagator @ propagator if length > step else propagator
            yield (density := propagator @ density)

    def density(self, t):
        return np.maximum(self._in_time(t), 0)

    def cdf(self, t=0.0):
        shares = np.append(0, self.density(t).cumsum())
        return lambda x: np.interp(x, np.append(self.low, self.x + self.h / 2), shares / shares[-1])

    def distance(self, samples, t=0.0):
        return stats.kstest(samples.flatten().double().cpu().numpy(), self.cdf(t)).statistic

    def draw(self, count, seed=0):
        edges = np.append(self.low, self.x + self.h / 2)
        return torch.tensor(
            np.interp(np.random.default_rng(seed).uniform(size=count), self.cdf()(edges), edges)
        ).float()

    def _log_spline(self, t):
        return torch.tensor(CubicSpline(self.x, np.log(self.density(t) + 1e-7)).c)

    def potential(self, x, t):
        """The exact log density of independent sites, by cubic splines. All of `t` must be alike."""
        inside = x.double().clamp(self.x[0], self.x[-1])
        cell = ((inside.detach() - self.x[0]) / self.h).long().clamp(max=self.size - 2)
        a, b, c, d = (row.take(cell) for row in self._log_spline(float(t[0])).to(x.device))
        gap = inside - (self.x[0] + self.h * cell.double())
        beyond = 0 if self.periodic else 5 * (x - inside).abs()
        return (((a * gap + b) * gap + c) * gap + d - beyond).reshape(len(x), -1).sum(1)


@dataclass
class Fourier(Grid):
    """dx = −`decay` x dt + dL from the bimodal data, where E exp(iξ L_t) = exp(t `exponent`(ξ))."""

    exponent: Callable = None
    decay: float = 0.0
    low: float = -80.0
    high: float = 80.0
    size: int = 4096

    def solution(self, density):
        xi = 2 * np.pi * np.fft.fftfreq(self.size, self.h)
        nodes, weights = np.polynomial.legendre.leggauss(12)
        for t in self.times:
            seen = xi * np.exp(-self.decay * t)
            start = sum(w * np.exp(1j * m * seen - (s * seen) ** 2 / 2) for w, m, s in MODES)
            noise = t / 2 * weights @ self.exponent(np.exp(-self.decay * t * (nodes[:, None] + 1) / 2) * xi)
            yield np.fft.fft(start * np.exp(noise - 1j * xi * self.x[0])).real / (self.high - self.low)
