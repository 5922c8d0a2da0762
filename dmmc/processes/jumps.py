"""Processes that jump on a continuous space."""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Real, Space, Torus
from dmmc.language.symbols import Parameter, t


def _squared_distance(E: Space) -> sp.Expr:
    return sp.Add(*((y - x) ** 2 for x, y in zip(E.xs, E.ys, strict=True)))


def torus_jumps(d: int | None = 2, rate: float = 16, width: float = 0.15) -> Generator:
    """Gaussian jumps on the torus, with no drift and no diffusion (Ren et al.)."""
    E, R, s = Torus(d), Parameter("R", rate), Parameter("s", width)
    bell = sp.exp(-_squared_distance(E) / (2 * s**2)) / (sp.sqrt(2 * sp.pi) * s) ** len(E.xs)
    return Generator(E, jump=R * bell)


def jump_diffusion(theta: float = 5, sigma: float = 2, rate: float = 5, width: float = 1) -> Generator:
    """The Ornstein–Uhlenbeck process with compound Poisson jumps of Gaussian size."""
    E, R, s = Real(), Parameter("R", rate), Parameter("s", width)
    bell = sp.exp(-_squared_distance(E) / (2 * s**2)) / (sp.sqrt(2 * sp.pi) * s)
    return Generator(E, drift=-Parameter("theta", theta) * E.x, volatility=Parameter("sigma", sigma), jump=R * bell)


def alpha_stable(alpha: float = 1.8, d: int | None = None, beta_min: float = 0.1, beta_max: float = 20) -> Generator:
    """The α-stable analogue of the variance-preserving process (Yoon et al.); with `d`, isotropic."""
    E, a, size = Real(d), Parameter("a", alpha), d or 1
    beta = Parameter("beta", Parameter("beta_min", beta_min) * (1 - t) + Parameter("beta_max", beta_max) * t)
    unit = a * 2 ** (a - 1) * sp.gamma((size + a) / 2) / (sp.sqrt(sp.pi) ** size * sp.gamma(1 - a / 2))
    return Generator(E, drift=-beta * E.x / a, jump=beta * unit * sp.sqrt(_squared_distance(E)) ** (-size - a))
