"""Finite chains whose rate depends on the source, against a general ODE solver and closed forms."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.chain import Chain, Joint
from scipy import stats

import dmmc
from dmmc import processes, t

RANDOM = np.random.default_rng(0).uniform(0.1, 1, (6, 6))
X, Y = np.indices((6, 6))


@dataclass(eq=False)
class Dense(Chain):
    """`rates(t)` is the whole matrix."""

    def transition(self, t):
        return super().transition(t) * torch.tensor(np.linalg.matrix_power(np.eye(6) + (self.rates(0.4) > 0), 6) > 0)


def chain(jump, rates, reserved=None, **options):
    def generator():
        E = dmmc.Finite(6, reserved)
        return dmmc.Generator(E, jump=jump(E.x, E.y))

    return Dense(generator, rates, reserved=tuple(reserved or ()), **options)


CHAINS = {
    "irreversible": chain(lambda x, y: (1 + 2 * t) * dmmc.Table("Q", RANDOM)[x, y], lambda t: (1 + 2 * t) * RANDOM),
    "jordan_block": chain(
        lambda x, y: sp.Piecewise((2 / (1 - t), sp.Eq(y, x + 1)), (0, True)),
        lambda t: 2 / (1 - t) * (Y == X + 1),
        reserved=[4, 5],
        singular=True,
    ),
    "two_terms": chain(
        lambda x, y: 3 * sp.sqrt(t) * sp.KroneckerDelta(y, sp.Mod(x + 1, 6)) + (1 - t) * sp.KroneckerDelta(y, x - 1),
        lambda t: 3 * t**0.5 * (Y == (X + 1) % 6) + (1 - t) * (Y == X - 1),
    ),
    "inseparable": chain(
        lambda x, y: 2 * sp.exp(-((x - y - t) ** 2) / (3 + 4 * t)),
        lambda t: 2 * np.exp(-((X - Y - t) ** 2) / (3 + 4 * t)),
    ),
}
each_chain = pytest.mark.parametrize("process", CHAINS.values(), ids=CHAINS)
each_prediction = pytest.mark.parametrize("predict", ["data", "log_ratio"])


@each_chain
def test_law(process):
    model, times = process.compile(), torch.tensor([0.01, 0.3, 0.9], dtype=torch.float64)
    x0, xt = (torch.tensor(grid[process.is_data]).expand(3, -1, -1) for grid in (X, Y))
    expected = process.transition(times)[:, process.is_data]
    torch.testing.assert_close(model.log_transition(xt, x0, times).exp(), expected, rtol=1e-7, atol=1e-11)
    drawn = model.corrupt(torch.ones(3, 20000, dtype=torch.int64), times)
    assert (torch.nn.functional.one_hot(drawn, 6).double().mean(1) - expected[:, 1]).abs().max() < 0.015


@each_chain
@each_prediction
@pytest.mark.parametrize("sites", [1, 7])
def test_integrand_and_its_gradient(process, predict, sites):
    times = torch.tensor([0.2, 0.5, 0.8], dtype=torch.float64)
    out, x0, xt = process.example(predict, (3, sites), times)
    out.requires_grad_()
    found = process.compile(predict).integrand(out, x0, xt, times)
    expected = process.integrand(predict, out, x0, xt, times)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9)
    slopes = [
        torch.autograd.grad(value, out, torch.arange(3.0)[:, None].expand_as(x0))[0] for value in (found, expected)
    ]
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=1e-9)


@each_chain
@each_prediction
def test_the_exact_network_recovers_the_data(process, predict):
    data = Joint(process)
    model = process.compile(predict).calibrate(data.draw(50000))
    samples = model.sample(data.network(predict), (6000, 1), steps=3 if predict == "data" else 64)
    assert data.distance(samples) < 0.03


def test_back_ends_agree(target):
    process, times = CHAINS["inseparable"], torch.tensor([0.2, 0.8])
    out, x0, xt = process.example("data", (2, 3), times)
    found = process.compile(backend=target.backend).integrand(*(v.to(target.device) for v in (out, x0, xt, times)))
    torch.testing.assert_close(found.cpu(), process.integrand("data", out, x0, xt, times), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("n", "time"), [(40, 1e-6), (200, 1.0), (900, 1.0), (900, 1e-3)])
def test_small_entries_keep_their_digits(n, time):
    """Steps to the right are Poisson in number, until the last state."""
    E = dmmc.Finite(n, reserved=[])
    model = dmmc.compile(dmmc.Generator(E, jump=100 * t * sp.KroneckerDelta(E.y, E.x + 1)), backend="torch")
    xt = torch.arange(n - 1)[None]
    expected = torch.tensor(stats.poisson.logpmf(xt, 50 * time**2))
    found = model.log_transition(xt, 0 * xt, torch.tensor([time], dtype=torch.float64))
    assert (found - expected)[expected > -600].abs().max() < 1e-9


def test_small_entries_keep_their_digits_under_two_schedules():
    """Steps of 1 and of 2 are independent Poisson numbers."""
    E, time = dmmc.Finite(30, reserved=[]), torch.tensor([1e-5, 1.0], dtype=torch.float64)
    jump = sp.KroneckerDelta(E.y, E.x + 1) / sp.sqrt(t) + 2 * t * sp.KroneckerDelta(E.y, E.x + 2)
    xt, twos = torch.arange(28).expand(2, -1), np.arange(14)[:, None, None]
    found = dmmc.compile(dmmc.Generator(E, jump=jump), backend="torch").log_transition(xt, 0 * xt, time)
    s = time.numpy()[:, None]
    expected = (stats.poisson.pmf(twos, s**2) * stats.poisson.pmf(xt.numpy() - 2 * twos, 2 * s**0.5)).sum(0)
    assert np.abs(found.numpy() - np.log(expected)).max() < 1e-5


def test_a_term_of_the_target_alone_beside_a_transposed_table():
    process = chain(lambda x, y: dmmc.Table("Q", RANDOM.T)[x, y] + t * y, lambda t: RANDOM.T + t * Y)
    time = torch.tensor([0.4], dtype=torch.float64)
    found = process.compile().log_transition(Y[None], X[None], time).exp()
    torch.testing.assert_close(found, process.transition(time), rtol=1e-7, atol=0)


def test_a_long_time_gives_the_stationary_law():
    E, weights = dmmc.Finite(5), torch.logspace(0, -40, 5, dtype=torch.float64)
    pi = dmmc.Table("pi", weights)
    model = dmmc.compile(dmmc.Generator(E, jump=sp.Min(1, pi[E.y] / pi[E.x]), horizon=1e9), backend="torch")
    found = model.log_transition(torch.arange(5)[None], [[4] * 5], torch.tensor([1e9], dtype=torch.float64))
    torch.testing.assert_close(found[0], (weights / weights.sum()).log(), rtol=0, atol=1e-9)


@each_prediction
def test_sites_outside_the_mask_are_left_alone(predict):
    model = copy.deepcopy(CHAINS["irreversible"].compile(predict))
    x0, mask = torch.tensor([[-100, 2, 3]]), torch.tensor([[False, True, True]])
    out = torch.randn(1, 3, 6).masked_fill(~mask[..., None], math.nan).requires_grad_()
    model.loss(lambda x, t: out, x0, mask=mask).backward()
    assert out.grad.isfinite().all() and not out.grad[0, 0].any()
    assert model.sample(lambda x, t: out, (1, 3), known=x0, mask=mask, steps=2)[0, 0] == -100


def test_a_potential_has_the_loss_of_its_ratios():
    process, logs = CHAINS["irreversible"], torch.randn(6)
    x0, xt = torch.zeros(20000, 1, dtype=torch.int64), torch.ones(20000, 1, dtype=torch.int64)
    found = process.compile("potential").loss(lambda x, t: logs[x[:, 0]], x0, t=0.1, xt=xt)
    expected = process.integrand("log_ratio", (logs - logs[1])[None, None], x0[:1], xt[:1], torch.tensor([0.1]))
    assert float(found) == pytest.approx(float(expected), rel=0.03)


def test_only_a_chain_that_forgets_samples_without_data():
    def flat(x, t):
        return torch.zeros(*x.shape, 6)

    assert CHAINS["irreversible"].compile().sample(flat, (500,), steps=2).unique().tolist() == list(range(6))
    with pytest.raises(dmmc.Error, match="still remembers"):
        CHAINS["two_terms"].compile().sample(flat, (5,))


def test_refusals():
    E = dmmc.Finite(4)
    with pytest.raises(dmmc.Error, match="State 0 is absorbing"):
        dmmc.compile(dmmc.Generator(E, jump=sp.KroneckerDelta(E.y, E.x - 1)))
    with pytest.raises(dmmc.Error, match="forgets its start at once"):
        dmmc.compile(dmmc.Generator(E, jump=E.x / t + E.y))
    model = CHAINS["jordan_block"].compile()
    with pytest.raises(dmmc.Error, match=r"x0 is 6 at index \[0, 1\]"):
        model.corrupt([[0, 6]], 0.5)
    with pytest.raises(dmmc.Error, match="reserved"):
        model.corrupt([[0, 4]], 0.5)
    with pytest.raises(dmmc.Error, match="not usable"):
        model.step(torch.full((1, 6), math.nan), [3], 0.5, 0.4)


def test_structure_picks_the_rule():
    E, rows = dmmc.Finite(6), np.tile(RANDOM[0], (6, 1))
    np.fill_diagonal(rows, -3)

    def rule(jump):
        return dmmc.derive(dmmc.Generator(E, jump=jump)).transition.rule

    assert "target only" in rule(t * dmmc.Table("Q", rows)[E.x, E.y])
    assert "matrix exponential" in rule(sp.exp(t - abs(E.x - E.y)) + 2 * E.x * sp.exp(t))
    assert "matrix exponential" in rule(E.x * t + E.x + t * E.y + E.y)
    assert r"\exp(\tau_t Q)" in dmmc.derive(processes.ordinal()).latex()


def test_gidd_has_its_published_marginal():
    time, c = 0.3, 0.5 * math.sqrt(0.3 * 0.7)
    found = dmmc.compile(processes.gidd(5), backend="torch").log_transition([[0, 1, 4]], [[0] * 3], time)
    torch.testing.assert_close(found.exp(), torch.tensor([[1 - time + c / 4, c / 4, time]]) / (1 + c))


@pytest.mark.parametrize(("schedule", "kept"), [("linear", 0.5), ("log_linear", 0.5005), ("cosine", 0.5**0.5)])
def test_masking_schedules(schedule, kept):
    model = dmmc.compile(processes.masking(3, schedule=schedule), backend="torch")
    assert float(model.log_transition([0], [0], 0.5).exp()) == pytest.approx(kept)


def test_a_potential_recovers_the_data():
    process = CHAINS["two_terms"]
    data = Joint(process)
    model = process.compile("potential").calibrate(data.draw(50000))
    samples = model.sample(lambda x, t: (data.law @ process.transition(t)[0]).log()[x[:, 0]], (4000, 1), steps=48)
    assert data.distance(samples) < 0.03
