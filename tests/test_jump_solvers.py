"""The second-order solver for jumps on a continuous space: its order, and what it must keep to."""

import functools

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import ks_limit, seeded
from oracles.jumps import both
from oracles.waves import SIZE, backward_law, errors

import dmmc

T, TAU = dmmc.Torus(), 2 * np.pi
THIRD = sp.DiracDelta(T.y - T.x - sp.Rational(1, 3))


def assert_second_order(model, net, shape, law, steps):
    found, first = (errors(model, net, shape, law, solver, (steps, 2 * steps)) for solver in ("trapezoidal", "euler"))
    assert np.log2(found[0] / found[1]) > 1.7
    assert np.log2(first[0] / first[1]) < 1.4
    assert found[1] < first[1] / 2


@functools.cache
def hopping():
    return dmmc.compile(dmmc.Generator(T, jump=1.5 * THIRD, horizon=2), proposals=2, backend="numba")


def test_the_order_is_two_for_sites_that_depend_on_each_other():
    def potential(x, t):
        return (2 - t) * 0.6 * (TAU * (x[:, 0] - x[:, 1])).cos() + 0.3 * (TAU * x[:, 0]).sin()

    jumps = [(axis, SIZE // 3, lambda *x: 1.5) for axis in range(2)]
    law = backward_law(2, potential, lambda *x: [0, 0], lambda *x: [[0, 0], [0, 0]], jumps)
    assert_second_order(hopping(), potential, (2**19, 2), law, steps=8)


def test_the_order_is_two_with_drift_and_diffusion_between_jumps():
    def potential(x, t):
        return (2 - t) * 0.8 * (TAU * x.flatten()).cos()

    wave = sp.sin(2 * sp.pi * T.x)
    generator = dmmc.Generator(T, wave / 4, (2 + wave) / 40, sp.exp(wave / 2) * THIRD, horizon=2)
    jumps = [(0, SIZE // 3, lambda x: np.exp(np.sin(TAU * x) / 2))]
    law = backward_law(1, potential, lambda x: [np.sin(TAU * x) / 4], lambda x: [[(2 + np.sin(TAU * x)) / 40]], jumps)
    assert_second_order(dmmc.compile(generator, proposals=2, backend="numba"), potential, (2**19,), law, steps=8)


def test_sites_that_share_a_turn_jump_apart_and_known_ones_stay():
    mask, known = torch.arange(19) % 5 > 0, torch.full((19,), 0.5)
    options = {"start": known, "start_time": 1, "known": known, "mask": mask, "generator": seeded()}
    samples = hopping().sample(lambda x, t: 0 * t, (4000, 19), steps=np.linspace(1, 0, 17), **options)
    assert (samples[:, ~mask] == 0.5).all()
    stayed = ((samples[:, mask] - 0.5).abs() < 1e-3).double()
    # The chance that a Poisson count is a multiple of 3.
    assert (stayed.mean(0) - (1 + 2 * np.exp(-2.25) * np.cos(0.75 * 3**0.5)) / 3).abs().max() < 0.035
    assert (stayed.T.corrcoef() - torch.eye(15)).abs().max() < 0.075


def test_small_jumps_keep_one_cutoff_on_a_ragged_grid():
    generator, grid = both("stable")
    model = dmmc.compile(generator, "potential", backend="numba").calibrate(grid.draw(50_000))
    times = [time for index, time in enumerate(model.times(96)) if index % 5 < 2]
    assert grid.distance(model.sample(grid.potential, (10_000,), steps=times)) < ks_limit(10_000)


def test_a_process_that_jumps_has_no_flow():
    generator, grid = both("jump_diffusion")
    model = dmmc.compile(generator, "potential", backend="numba")
    assert model.solvers == ["trapezoidal", "euler", "multistep"]
    with pytest.raises(dmmc.Error, match="this process jumps"):
        model.sample(grid.potential, (4,), solver="ode")
