"""Chains on tokens and on counts. The default number of tokens is GPT-2's vocabulary."""

from __future__ import annotations

import sympy as sp

from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.spaces import Counts, Finite
from dmmc.language.symbols import Parameter, t


def masking(n: int = 50257, mask: int | None = None, schedule: str = "linear") -> Generator:
    """Each token is masked at a random time (MDLM, SEDD). By default the mask is the last state.

    The share left unmasked is 1 − t for "linear", 1 − 0.999t for "log_linear", and cos(πt/2) for "cosine".
    """
    rates = {"linear": 1 / (1 - t), "log_linear": 0.999 / (1 - 0.999 * t), "cosine": sp.pi / 2 * sp.tan(sp.pi * t / 2)}
    if schedule not in rates:
        raise Error(f"schedule must be one of {', '.join(map(repr, rates))}, not {schedule!r}.")
    mask = n - 1 if mask is None else mask
    E = Finite(n, reserved=[mask])
    return Generator(E, jump=sp.KroneckerDelta(E.y, mask) * rates[schedule])


def uniform(n: int = 50257, sigma_min: float = 1e-4, sigma_max: float = 20) -> Generator:
    """Tokens are replaced by uniform ones, with a total noise that grows geometrically (SEDD)."""
    E = Finite(n)
    low, high = Parameter("sigma_min", sigma_min), Parameter("sigma_max", sigma_max)
    return Generator(E, jump=Parameter("sigma", low * (high / low) ** t).diff(t) / n)


def gidd(n: int = 50257, mask: int | None = None, p_uniform: float = 0.2) -> Generator:
    """Masking mixed with uniform noise, whose share peaks at `p_uniform` halfway (von Rütte et al.)."""
    mask = n - 1 if mask is None else mask
    E = Finite(n, reserved=[mask])
    p = Parameter("p_u", p_uniform)
    c = Parameter("c", 2 * p / (1 - p) * sp.sqrt(t * (1 - t)))
    to_mask, to_other = 1 / ((1 - t) * (1 + c)), c / (2 * t * (1 - t) * (1 + c) * (n - 1))
    return Generator(E, jump=sp.Piecewise((to_mask, sp.Eq(E.y, mask)), (to_other, True)))


def ordinal(n: int = 256, width: float = 6, deviation: float = 512) -> Generator:
    """Jumps to nearby levels, accepted by Metropolis's rule for a wide Gaussian about the middle (Campbell et al.)."""
    E = Finite(n)
    w, s, middle = Parameter("w", width), Parameter("s", deviation), (n - 1) // 2
    beta = Parameter("beta", 3 * sp.log(100) * 100**t)
    nearby = sp.exp(-((abs(E.x - E.y) - 1) ** 2) / w**2)
    accepted = sp.Min(1, sp.exp(((E.x - middle) ** 2 - (E.y - middle) ** 2) / (2 * s**2)))
    return Generator(E, jump=beta * nearby * accepted)


def blackout(horizon: float = 15) -> Generator:
    """Each unit of a count dies at rate 1, so an image fades to black (Santos et al.)."""
    E = Counts()
    return Generator(E, jump=E.x * sp.KroneckerDelta(E.y, E.x - 1), horizon=horizon)
