"""Diffusions that stay within walls, or on a torus."""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Interval, Positive, Simplex, Torus
from dmmc.language.symbols import Parameter, t


def cox_ingersoll_ross(kappa: float = 6, theta: float = 1, sigma: float = 2) -> Generator:
    """The square-root process, which relaxes at the rate `kappa` to a gamma law of mean `theta`."""
    E = Positive()
    speed, level, scale = Parameter("kappa", kappa), Parameter("theta", theta), Parameter("sigma", sigma)
    return Generator(E, drift=speed * (level - E.x), diffusion=scale**2 * E.x)


def reflected(sigma_min: float = 0.01, sigma_max: float = 5) -> Generator:
    """Brownian motion between reflecting walls, with a geometric schedule (Lou and Ermon)."""
    return Generator(Interval(0, 1), diffusion=_geometric_noise(sigma_min, sigma_max))


def torus_brownian(d: int | None = 2, sigma_min: float = 0.01, sigma_max: float = 1) -> Generator:
    """Brownian motion on the unit torus, with a geometric schedule."""
    return Generator(Torus(d), diffusion=_geometric_noise(sigma_min, sigma_max))


def jacobi(a: float = 1, c: float = 1) -> Generator:
    """The diffusion on [0, 1] whose stationary law is Beta(a, c) (Avdeyev et al.)."""
    E = Interval(0, 1)
    drift = (Parameter("a", a) * (1 - E.x) - Parameter("c", c) * E.x) / 2
    return Generator(E, drift=drift, diffusion=E.x * (1 - E.x), horizon=4)


def wright_fisher(d: int = 3, beta: float = 2) -> Generator:
    """Allele frequencies under mutation and genetic drift, which relax to Dirichlet(2, …, 2) (Benton et al.)."""
    E, rate = Simplex(d), Parameter("beta", beta)
    return Generator(E, drift=rate * (sp.ones(d, 1) - d * E.x), diffusion=rate * (sp.diag(*E.x) - E.x * E.x.T))


def _geometric_noise(sigma_min: float, sigma_max: float) -> sp.Expr:
    first, last = Parameter("sigma_min", sigma_min), Parameter("sigma_max", sigma_max)
    return sp.diff(Parameter("sigma", first * (last / first) ** t) ** 2, t)
