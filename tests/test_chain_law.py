"""Chains whose rate depends on the target only, against their dense forward equations."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import assert_close, assert_frequencies
from oracles.processes import CHAINS, PI, STATES, chain, delta, gidd, masking, random_chain, uniform
from scipy import linalg

import dmmc
from dmmc import t

FRACTIONS = torch.tensor([1e-9, 1e-5, 1e-3, 0.04, 0.39, 0.41, 0.62, 0.9, 0.999, 1], dtype=torch.float64)
LARGE = 256_000


def transition_matrices(process, times):
    """The model's p(y | x₀) as [time, x₀, y], for the x₀ that can be data."""
    pairs = torch.meshgrid(process.is_data.nonzero()[:, 0], torch.arange(process.n), indexing="ij")
    x0, xt = (states.expand(len(times), -1, -1) for states in pairs)
    return process.compile().log_transition(xt, x0, times).exp()


def check_log_transition(process):
    times = process.horizon * FRACTIONS[: -1 if process.singular else None]
    assert_close(transition_matrices(process, times), process.transition(times)[:, process.is_data], 1e-7)


@pytest.mark.parametrize("name", CHAINS)
def test_log_transition(name):
    check_log_transition(CHAINS[name])


@pytest.mark.parametrize("seed", range(4, 12))
@pytest.mark.thinned
def test_log_transition_of_random_generators(seed):
    check_log_transition(random_chain(seed))


RATES = {
    "range": (lambda y: sp.Piecewise((2, y < 3), (t, True)), lambda s: np.where(STATES < 3, 2, s)),
    "equality": (lambda y: sp.Piecewise((3, sp.Eq(y, 2)), (t, True)), lambda s: np.where(STATES == 2, 3, s)),
    "all_but_one": (lambda y: 1 - delta(y, 4), lambda s: STATES != 4),
    "zipf": (lambda y: 4 / (1 + y), lambda s: 4 / (1 + STATES)),
    "parity": (lambda y: 1 + t * sp.Mod(y, 2), lambda s: 1 + s * (STATES % 2)),
    "crossfade": (
        lambda y: (1 - t) * dmmc.Table("pi", PI)[y] + t * (1 - dmmc.Table("pi", PI)[y]),
        lambda s: (1 - s) * PI + s * (1 - PI),
    ),
    "powers_of_time": (lambda y: t**y, lambda s: s**STATES),
    "every_state_named": (lambda y: sum((i + t) * delta(y, i) for i in range(6)), lambda s: STATES + s),
    "named_state": (lambda y: 1 + delta(y, dmmc.Parameter("m", 3)), lambda s: 1 + (STATES == 3)),
}


@pytest.mark.parametrize("name", RATES)
def test_any_way_to_write_a_rate(name):
    check_log_transition(chain(*RATES[name]))


def test_the_rate_at_the_source_is_ignored():
    space = dmmc.Finite(6)
    written = [0.2 * (1 - delta(space.x, space.y)), 0.2 - 1.2 * delta(space.y, space.x)]
    _, x0, xt = CHAINS["uniform_slow"].example("data", (4, 9), 0.5)
    for jump in written:
        found = dmmc.compile(dmmc.Generator(space, jump=jump), backend="torch").log_transition(xt, x0, 0.5)
        assert_close(found, CHAINS["uniform_slow"].log_transition(xt, x0, 0.5), 1e-6)


def test_a_table_against_the_matrix_exponential():
    expected = linalg.expm((np.tile(PI, (6, 1)) - np.eye(6)) * 5 * (0.3 + 0.3**2 / 2))
    found = transition_matrices(CHAINS["table"], torch.tensor([0.3], dtype=torch.float64))
    assert_close(found[0], expected, 1e-10, 1e-15)


@pytest.mark.parametrize("name", CHAINS)
def test_corrupt_draws_from_the_transition_law(name):
    process = CHAINS[name]
    times, starts = process.horizon * FRACTIONS[[3, 6, 8]], process.is_data.nonzero()[[0, 1, -1]]
    xt = process.compile().corrupt(starts.expand(3, -1, 20_000), times)
    for drawn, law in zip(xt.flatten(0, 1), process.transition(times)[:, starts[:, 0]].flatten(0, 1), strict=True):
        assert_frequencies(drawn, law)


@pytest.mark.parametrize("name", CHAINS)
def test_time_zero_keeps_the_data(name):
    model, x0 = CHAINS[name].compile(), CHAINS[name].example("data", (4, 500), 0.5)[1]
    assert torch.equal(model.corrupt(x0, 0), x0)
    assert (model.log_transition(x0, x0, 0) == 0).all()


@pytest.mark.parametrize(("name", "mask"), [("masking", 5), ("masking_cosine", 2), ("gidd", 5)])
def test_everything_is_masked_at_a_singular_horizon(name, mask):
    model, x0 = CHAINS[name].compile(), CHAINS[name].example("data", (4, 20_000), 0.5)[1]
    xt = model.corrupt(x0, 1)
    assert (xt == mask).all()
    assert model.log_transition(xt, x0, 1).abs().max() < 1e-5


def large_chain(name, time):
    """A generator, its α and its m, in closed form."""
    states = np.arange(LARGE)
    if name == "masking":
        return masking(n=LARGE, mask=103).generator(), 1 - time, time * (states == 103)
    if name == "uniform":
        alpha = math.exp(1e-4 - 1e-4 * 2e5**time)
        return uniform(LARGE).generator(), alpha, np.full(LARGE, (1 - alpha) / LARGE)
    if name == "gidd":
        c = math.sqrt(time * (1 - time)) / 2
        mass = np.where(states == LARGE - 1, time, c / (LARGE - 1))
        return gidd(LARGE).generator(), (1 - time) / (1 + c), mass / (1 + c)
    weights, space = (states % 3 > 0) / (1 + states), dmmc.Finite(LARGE)
    alpha = math.exp(-time * weights.sum() / 10)
    generator = dmmc.Generator(space, jump=dmmc.Table("pi", weights)[space.y] / 10)
    return generator, alpha, (1 - alpha) * weights / weights.sum()


@pytest.mark.parametrize("name", ["masking", "uniform", "gidd", "zipf"])
def test_a_large_vocabulary(name):
    generator, alpha, mass = large_chain(name, 0.7)
    model, x0 = dmmc.compile(generator, backend="torch"), torch.full((1, LARGE), 7)
    law = torch.tensor(mass + alpha * (np.arange(LARGE) == 7))
    assert_close(model.log_transition(torch.arange(LARGE)[None], x0, 0.7)[0], law.log(), 1e-6)
    xt = model.corrupt(x0, 0.7)
    assert (law[xt] > 0).all()
    assert_frequencies(xt // 1000, law.view(-1, 1000).sum(1))
    assert_frequencies(xt % 1000, law.view(-1, 1000).sum(0))


def test_ready_processes_are_the_published_ones():
    for name, generator in [("masking", dmmc.processes.masking(6)), ("uniform", dmmc.processes.uniform(6))]:
        _, x0, xt = CHAINS[name].example("data", (3, 9), 0.7)
        found = dmmc.compile(generator, backend="torch").log_transition(xt, x0, 0.7)
        assert_close(found, CHAINS[name].log_transition(xt, x0, 0.7), 1e-6)


def test_a_test_on_the_source_that_only_spares_the_mask():
    E = dmmc.Finite(6, reserved=[5])
    rate = sp.Piecewise((1 / (1 - t), sp.Eq(E.y, 5) & (E.x < 5)), (0, True))
    logs = dmmc.compile(dmmc.Generator(E, jump=rate), backend="torch").log_transition([2, 5, 3], [2, 2, 2], 0.25)
    assert logs.exp().tolist() == pytest.approx([0.75, 0.25, 0])
