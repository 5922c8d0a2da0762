"""Processes with coordinates that the data lacks."""

from __future__ import annotations

import math

import sympy as sp

from dmmc.language.generator import Generator
from dmmc.language.spaces import Real
from dmmc.language.symbols import Parameter


def damped_langevin(beta: float = 4, mass: float = 0.25, gamma: float = 0.04) -> Generator:
    """Critically damped Langevin dynamics (Dockhorn et al.). The data is the position; the velocity starts small."""
    from torch.distributions import Normal

    E, b, M = Real(2), Parameter("beta", beta), Parameter("M", mass)
    x, v = E.x
    friction = 2 * sp.sqrt(M)
    drift, diffusion = [b * v / M, -b * x - b * friction * v / M], sp.diag(0, 2 * b * friction)
    return Generator(E, drift, diffusion, auxiliary={v: Normal(0.0, math.sqrt(gamma * mass))})
