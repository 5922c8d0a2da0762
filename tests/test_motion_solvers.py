"""The orders of the solvers for diffusions whose laws are not Gaussian."""

import functools

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.waves import backward_law, errors
from scipy import stats

import dmmc

TAU = 2 * np.pi


def scalar(sin, x):
    return [sin(x) / 4], [[(1.2 + sin(x)) / 20]]


def coupled(sin, x, y):
    """Its noises do not commute."""
    shared = sin(x + y) / 50
    return [sin(y) / 4, sin(x) / 5], [[(1.5 + sin(y)) / 20, shared], [shared, (1.5 + sin(x)) / 20]]


@pytest.mark.parametrize(("terms", "d"), [(scalar, None), (coupled, 2)])
def test_the_splitting_has_weak_order_two_where_noise_depends_on_the_state(terms, d):
    def potential(x, t):
        return (2 - t) * (TAU * x.view(len(x), -1).sum(1)).cos()

    def score(x, t):
        return -(2 - t[0]) * TAU * (TAU * (x.sum(1, keepdim=True) if d else x)).sin().expand(x.shape)

    space, numeric = dmmc.Torus(d), functools.partial(terms, lambda u: np.sin(TAU * u))
    drift, diffusion = map(sp.Matrix, terms(lambda u: sp.sin(sp.expand(2 * sp.pi * u)), *space.xs))
    generator = dmmc.Generator(space, *((drift, diffusion) if d else (drift[0], diffusion[0])), horizon=2)
    law = backward_law(d or 1, potential, lambda *x: numeric(*x)[0], lambda *x: numeric(*x)[1])
    model, shape = dmmc.compile(generator, backend="numba"), (2**19, d) if d else (2**19,)
    found, first = (errors(model, score, shape, law, solver, (8, 16)) for solver in ("multistep", "euler"))
    assert np.log2(found[0] / found[1]) > 1.7
    assert found[1] < first[1] / 2


@functools.cache
def jacobi():
    return dmmc.compile(dmmc.processes.jacobi(), backend="torch")


@pytest.mark.parametrize(("solver", "order"), [("ode1", 1), ("ode2", 2), ("ode", 3)])
def test_the_flow_keeps_quantiles_to_its_order(solver, order):
    """Under the Jacobi process a density's linear part decays at the rate 1."""

    def score(x, t):
        return 1.8 / (t.exp() + 0.9 * (2 * x - 1))

    def share_below(x, t):
        return x + 0.9 * np.exp(-t) * x * (x - 1)

    start = torch.linspace(0.05, 0.95, 10, dtype=torch.float64)
    options = {"solver": solver, "start": start, "start_time": 2, "dtype": torch.float64}
    ends = (jacobi().sample(score, (10,), steps=steps, **options) for steps in (32, 64))
    coarse, fine = ((share_below(end, 0) - share_below(start, 2)).abs().max().item() for end in ends)
    assert order - 0.3 < np.log2(coarse / fine) < order + 0.7


def test_few_steps_do_not_overshoot_narrow_modes():
    centres, width = torch.tensor([0.3, 0.7]), 0.01

    def score(x, t):
        gaps = torch.cat([centres, -centres, 2 - centres]) - x[:, None]
        variance = width**2 + t[0] / 10
        return ((-(gaps**2) / (2 * variance)).softmax(1) * gaps).sum(1) / variance

    def cdf(x):
        return stats.norm.cdf(x[:, None], centres, width).mean(1)

    model = dmmc.compile(dmmc.Generator(dmmc.Interval(0, 1), 0, 0.1), backend="torch")
    start = model.corrupt(centres.repeat(10_000) + width * torch.randn(20_000), 1.0)
    for steps in (8, 10, 12):
        found, first = (
            stats.kstest(model.sample(score, start.shape, steps=steps, solver=name, start=start, start_time=1), cdf)
            for name in ("multistep", "euler")
        )
        assert found.statistic < first.statistic
