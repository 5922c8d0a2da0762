"""Scalar processes with no transition density. Each is written twice: in the DSL, and as numbers for a grid."""

import functools

import numpy as np
import sympy as sp
from scipy.special import gamma
from scipy.stats import norm

import dmmc
from dmmc import Generator
from oracles.grid import Fourier, Grid, bimodal

R, T = dmmc.Real(), dmmc.Torus()
x, y, z = R.x, R.y, R.y - R.x


def bell(value, mean=0, width=1):
    return sp.exp(-((value - mean) ** 2) / (2 * width**2)) / (width * sp.sqrt(2 * sp.pi))


def constant(value):
    return lambda x: value + 0 * x


def skewed_exponent(xi, right=0.5, left=0.1, index=1.5):
    """That of right·z^(−1−α) and its mirror, compensated on |z| < 1."""
    one_sided = gamma(-index) * (right * (-1j * xi) ** index + left * (1j * xi) ** index)
    return one_sided + 1j * xi * (right - left) / (index - 1)


ON_CIRCLE = {"low": 0, "high": 1, "size": 200, "periodic": True}
ON_CIRCLE["data"] = lambda x: bimodal(x, ((0.35, 0.25, 0.04), (0.65, 0.7, 0.05)))

_BOTH = {
    "jump_diffusion": lambda: (
        Generator(R, -2 * x, 1, 3 * bell(z), horizon=2),
        Grid(lambda x: -2 * x, constant(1), lambda x, y: 3 * norm.pdf(y - x), horizon=2),
    ),
    "asymmetric": lambda: (
        Generator(R, -x, jump=sp.Piecewise((2 * sp.exp(-z), z > 0), (3 * sp.exp(3 * z), True))),
        Grid(lambda x: -x, jump=lambda x, y: np.where(y > x, 2 * np.exp(x - y), 3 * np.exp(3 * (y - x)))),
    ),
    "one_sided": lambda: (
        Generator(R, -x, jump=4 * sp.Heaviside(z) * sp.exp(-2 * z)),
        Grid(lambda x: -x, jump=lambda x, y: np.where(y > x, 4 * np.exp(2 * (x - y)), 0)),
    ),
    "compensated": lambda: (
        Generator(R, -x, 0.5, 4 * bell(z, 0.5, 0.5), compensated=True),
        Grid(
            lambda x: -x - 4 * norm(0.5, 0.5).expect(lb=-1, ub=1),
            constant(0.5),
            lambda x, y: 4 * norm.pdf(y - x, 0.5, 0.5),
        ),
    ),
    "compensated_by_state": lambda: (
        Generator(R, 0, 0.5, 3 * bell(y, x / 2, 0.5), compensated=True),
        Grid(
            lambda x: -3 * (z_ := np.linspace(-1, 1, 2001)) @ norm.pdf(z_[:, None], -x / 2, 0.5) / 1000,
            constant(0.5),
            lambda x, y: 3 * norm.pdf(y, x / 2, 0.5),
        ),
    ),
    "fixed_sizes": lambda: (
        Generator(R, -x, 0.3, 2 * sp.DiracDelta(z - 1) + sp.DiracDelta(z + 1) + bell(z)),
        Grid(lambda x: -x, constant(0.3), lambda x, y: norm.pdf(y - x), ((1, 2), (-1, 1))),
    ),
    "state_dependent": lambda: (
        Generator(R, jump=4 * (1 + sp.tanh(x) ** 2) * bell(y, x / 2, 0.7)),
        Grid(jump=lambda x, y: 4 * (1 + np.tanh(x) ** 2) * norm.pdf(y, x / 2, 0.7)),
    ),
    "varying_support": lambda: (
        Generator(R, -x, jump=sp.Piecewise((3, abs(z) < 1 + sp.sin(x) / 2), (0, True))),
        Grid(lambda x: -x, jump=lambda x, y: 3.0 * (abs(y - x) < 1 + np.sin(x) / 2)),
    ),
    "metropolis": lambda: (
        Generator(R, jump=10 * bell(z) * sp.Min(1, sp.exp((x**2 - y**2) / 2))),
        Grid(jump=lambda x, y: 10 * norm.pdf(y - x) * np.minimum(1, np.exp((x**2 - y**2) / 2))),
    ),
    "unbounded_factor": lambda: (
        Generator(R, jump=5 * bell(z, 0, 0.7) * sp.exp((sp.sqrt(1 + x**2) - sp.sqrt(1 + y**2)) / 2)),
        Grid(jump=lambda x, y: 5 * norm.pdf(y - x, 0, 0.7) * np.exp((np.hypot(1, x) - np.hypot(1, y)) / 2)),
    ),
    "reset": lambda: (Generator(R, jump=3 * sp.exp(-(y**4))), Grid(jump=lambda x, y: 3 * np.exp(-(y**4)) + 0 * x)),
    "double_well": lambda: (
        Generator(R, 4 * x * (1 - x**2), 2, horizon=2),
        Grid(lambda x: 4 * x * (1 - x**2), constant(2), horizon=2, low=-3.5, high=3.5, size=300),
    ),
    "multiplicative": lambda: (
        Generator(R, -2 * x, 1 + x**2 / 2, horizon=2),
        Grid(lambda x: -2 * x, lambda x: 1 + x**2 / 2, horizon=2),
    ),
    "circle": lambda: (
        Generator(T, sp.sin(2 * sp.pi * T.x) / 2, 0.1, 4 * bell(T.y - T.x, 0.1, 0.2)),
        Grid(
            lambda x: np.sin(2 * np.pi * x) / 2, constant(0.1), lambda x, y: 4 * norm.pdf(y - x, 0.1, 0.2), **ON_CIRCLE
        ),
    ),
    "stable": lambda: (
        Generator(R, -2 * x, jump=0.4 * abs(z) ** -2.5),
        Fourier(exponent=lambda xi: skewed_exponent(xi, 0.4, 0.4), decay=2),
    ),
    "skewed_stable": lambda: (
        Generator(R, -x, jump=sp.Piecewise((0.5 * z**-2.5, z > 0), (0.1 * (-z) ** -2.5, True)), compensated=True),
        Fourier(exponent=skewed_exponent, decay=1),
    ),
    "tempered": lambda: (
        Generator(R, -x, jump=sp.exp(-abs(z)) * abs(z) ** -2.2),
        Fourier(exponent=lambda xi: gamma(-1.2) * ((1 - 1j * xi) ** 1.2 + (1 + 1j * xi) ** 1.2 - 2), decay=1),
    ),
    "gamma_process": lambda: (
        Generator(R, -x, jump=3 * sp.Heaviside(z) * sp.exp(-2 * z) / z),
        Fourier(exponent=lambda xi: -3 * np.log(1 - 0.5j * xi), decay=1),
    ),
}
NAMES = list(_BOTH)


@functools.cache
def both(name):
    """The generator, and its solution from the bimodal data."""
    return _BOTH[name]()
