"""Diffusions."""

from __future__ import annotations

from typing import Any

import sympy as sp

from dmmc.errors import Error
from dmmc.language.columns import diag
from dmmc.language.exact import MAX_WRITTEN_OUT, expressions
from dmmc.language.generator import Generator
from dmmc.language.spaces import Positive, Real
from dmmc.language.symbols import Parameter, Table, t


def _linear(beta_min: Any, beta_max: Any) -> sp.Expr:
    return Parameter("beta", Parameter("beta_min", beta_min) * (1 - t) + Parameter("beta_max", beta_max) * t)


def variance_preserving(
    beta_min: Any = 0.1, beta_max: Any = 20, *, schedule: str = "linear", offset: Any = 0.008
) -> Generator:
    """The Ornstein–Uhlenbeck process (Song et al.). With `schedule="cosine"`, the signal falls as a cosine."""
    if schedule not in ("linear", "cosine"):
        raise Error(f"schedule must be 'linear' or 'cosine', not {schedule!r}.")
    E, s = Real(), Parameter("s", offset)
    signal = sp.cos(sp.pi / 2 * (t + s) / (1 + s))
    beta = _linear(beta_min, beta_max) if schedule == "linear" else Parameter("beta", -2 * sp.log(signal).diff(t))
    return Generator(E, drift=-beta * E.x / 2, diffusion=beta)


def sub_variance_preserving(beta_min: Any = 0.1, beta_max: Any = 20) -> Generator:
    """The drift of `variance_preserving`, with less noise at early times (Song et al.)."""
    E, beta = Real(), _linear(beta_min, beta_max)
    return Generator(E, drift=-beta * E.x / 2, diffusion=beta * (1 - sp.exp(-2 * sp.Integral(beta, (t, 0, t)))))


def variance_exploding(sigma_min: Any = 0.01, sigma_max: Any = 50) -> Generator:
    """Brownian motion whose scale grows geometrically (Song et al.)."""
    low, high = Parameter("sigma_min", sigma_min), Parameter("sigma_max", sigma_max)
    sigma = Parameter("sigma", low * (high / low) ** t)
    return Generator(Real(), diffusion=(sigma**2).diff(t))


def edm(sigma_max: Any = 80) -> Generator:
    """Brownian motion whose scale is the time itself (Karras et al.)."""
    sigma = t
    return Generator(Real(), diffusion=(sigma**2).diff(t), horizon=Parameter("sigma_max", sigma_max))


def rectified_flow() -> Generator:
    """The diffusion whose marginals lie on the straight path from data to noise. It pairs with `predict="flow"`."""
    E = Real()
    return Generator(E, drift=-E.x / (1 - t), diffusion=2 * t / (1 - t))


def geometric_brownian(sigma: Any = ((2, 0), (1, 2))) -> Generator:
    """Correlated geometric Brownian motion (Ren et al.); a number for `sigma` gives scalar sites."""
    rows = (getattr(sigma, "shape", None) or [len(sigma) if isinstance(sigma, list | tuple) else 0])[0]
    sigma = Table("Sigma", sigma) if rows > MAX_WRITTEN_OUT else expressions(sigma, "sigma")
    E = Positive(rows or None)
    return Generator(E, volatility=diag(E.x) * sigma if rows else sigma * E.x)
