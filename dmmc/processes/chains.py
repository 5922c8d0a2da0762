"""Chains on tokens. The default size is GPT-2's vocabulary."""

from __future__ import annotations

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Finite
from dmmc.language.symbols import Parameter, t


def masking(n: int = 50257, mask: int | None = None) -> Generator:
    """Each token is masked at a uniform time (MDLM, SEDD). By default the mask is the last state."""
    mask = n - 1 if mask is None else mask
    E = Finite(n, reserved=[mask])
    return Generator(E, jump=sp.KroneckerDelta(E.y, mask) / (1 - t))


def uniform(n: int = 50257, sigma_min: float = 1e-4, sigma_max: float = 20) -> Generator:
    """Tokens are replaced by uniform ones, with a total noise that grows geometrically (SEDD)."""
    E = Finite(n)
    low, high = Parameter("sigma_min", sigma_min), Parameter("sigma_max", sigma_max)
    return Generator(E, jump=Parameter("sigma", low * (high / low) ** t).diff(t) / n)
