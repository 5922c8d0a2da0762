"""The forward equation of a scalar jump diffusion, solved on a grid: its marginals, and the exact network."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, stats
from scipy.interpolate import CubicSpline


def bimodal(x, centres=(-0.6, 1.4), widths=(0.25, 0.35)):
    return 0.35 * stats.norm.pdf(x, centres[0], widths[0]) + 0.65 * stats.norm.pdf(x, centres[1], widths[1])


@dataclass
class Grid:
    """`jump(x, y)` is the density of the rate, and `atoms` lists (size, rate). `clock(t)` is a change of time."""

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
        self.h = h = (self.high - self.low) / self.size
        self.x = x = self.low + h * (np.arange(self.size) + 0.5)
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
        # Steps that double in length every eight, so that early times are resolved.
        step, self.times, densities = self.horizon / (8 * 2**14), [0.0], [self.data(x) / self.data(x).sum() / h]
        propagator = linalg.expm(adjoint * step)
        for count in [16] + [8] * 13:
            for _ in range(count):
                self.times.append(self.times[-1] + step)
                densities.append(propagator @ densities[-1])
            step, propagator = 2 * step, propagator @ propagator
        self._in_time = CubicSpline(self.times, np.array(densities))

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

    def potential(self, x, t):
        """The exact log density of independent sites, by cubic splines. All of `t` must be alike."""
        spline = CubicSpline(self.x, np.log(self.density(float(t[0])) + 1e-7))
        inside = x.double().clamp(self.x[0], self.x[-1])
        cell = ((inside.detach() - self.x[0]) / self.h).long().clamp(max=self.size - 2)
        a, b, c, d = torch.tensor(spline.c, device=x.device)[:, cell]
        gap = inside - (self.x[0] + self.h * cell.double())
        beyond = 0 if self.periodic else 5 * (x - inside).abs()
        return (((a * gap + b) * gap + c) * gap + d - beyond).reshape(len(x), -1).sum(1)
