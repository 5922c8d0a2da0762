"""Diffusions."""

from __future__ import annotations

from typing import Any

import sympy as sp

from dmmc.language.exact import expressions
from dmmc.language.generator import Generator
from dmmc.language.spaces import Positive, Real
from dmmc.language.symbols import Parameter, t


def variance_preserving(beta_min: float = 0.1, beta_max: float = 20) -> Generator:
    """The Ornstein–Uhlenbeck process with a linear schedule (Song et al.)."""
    E = Real()
    beta = Parameter("beta", Parameter("beta_min", beta_min) * (1 - t) + Parameter("beta_max", beta_max) * t)
    return Generator(E, drift=-beta * E.x / 2, diffusion=beta)


def geometric_brownian(sigma: Any = ((2, 0), (1, 2))) -> Generator:
    """Correlated geometric Brownian motion (Ren et al.); a number for `sigma` gives scalar sites."""
    sigma = expressions(sigma, "sigma")
    E = Positive(sigma.rows if sigma.is_Matrix else None)
    return Generator(E, volatility=sp.diag(*E.x) * sigma if sigma.is_Matrix else sigma * E.x)
