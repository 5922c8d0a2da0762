"""`log_prob` gives the density, and its derivatives, where the score is exact."""

import functools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import assert_close, seeded
from oracles.likelihood import ripple, score_of
from torch.distributions import Dirichlet, MultivariateNormal, Normal

import dmmc
from dmmc import processes

compiled = functools.partial(dmmc.compile, backend="torch")


def vp_variance(t, start=0.25):
    return 1 + (start - 1) * (-0.1 * t - 9.95 * t**2).exp()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_density_keeps_its_gradient_in_the_data_and_in_the_network(dtype):
    model = compiled(processes.variance_preserving(), "score")
    x0, variance = torch.tensor([0.5], dtype=dtype, requires_grad=True), torch.tensor(0.25, requires_grad=True)
    value = model.log_prob(lambda x, t: -x / vp_variance(t, variance), x0)
    assert value.dtype == dtype and value.item() == pytest.approx(-0.72579, abs=1e-3)
    assert torch.autograd.grad(value, x0)[0].item() == pytest.approx(-2, abs=1e-3)
    value = model.log_prob(lambda x, t: -x / vp_variance(t, variance), torch.ones(1, dtype=dtype))
    assert torch.autograd.grad(value, variance)[0].item() == pytest.approx(6, abs=3e-3)


@pytest.mark.parametrize("predict", ["flow", "data", "potential"])
def test_two_modes_under_a_process_whose_rates_blow_up(predict):
    means, x0 = torch.tensor([-1.0, 1.5]).double(), torch.linspace(-1.5, 2, 8).double()

    def modes(x, t):
        variance = (0.4 * (1 - t)) ** 2 + t**2
        return Normal((1 - t)[:, None] * means, variance.sqrt()[:, None]).log_prob(x[:, None]) - math.log(2), variance

    def net(x, t):
        logs, variance = modes(x, t)
        mean = logs.softmax(1) @ means
        pull = (x - (1 - t) * mean) / variance
        data, noise = mean + 0.16 * (1 - t) * pull, t * pull
        return {"flow": noise - data, "data": data, "potential": logs.logsumexp(1)}[predict]

    with torch.no_grad():
        found = compiled(processes.rectified_flow(), predict).log_prob(net, x0)
    assert found.tolist() == pytest.approx(modes(x0, 0 * x0)[0].logsumexp(1).tolist(), abs=1e-3)


@pytest.mark.parametrize("d", [2, 20])
def test_a_change_of_variable_with_a_calibrated_reference(d):
    sigma = np.eye(d) + np.tril(np.random.default_rng(0).normal(size=(d, d)), -1) / 4
    noise, x0 = torch.tensor(sigma @ sigma.T), (0.5 * torch.randn(50000, d, dtype=torch.float64)).exp()

    def potential(x, t):
        law = MultivariateNormal(-t[:, None] * noise.diagonal() / 2, 0.25 * torch.eye(d) + t[:, None, None] * noise)
        return law.log_prob(x.log()) - x.log().sum(1)

    model = compiled(processes.geometric_brownian(sigma), "score").calibrate(x0)
    with torch.no_grad():
        found = model.log_prob(score_of(potential), x0[:3], tolerance=1e-4)
    assert found.tolist() == pytest.approx(potential(x0[:3], torch.zeros(3)).tolist(), abs=0.02 * d**0.5)


def test_diffusions_that_are_not_gaussian():
    circle, x0 = dmmc.Torus(), torch.tensor([0.02, 0.3, 0.5, 0.97])
    for space, x, decay in ((circle, x0, 2 * math.pi**2), (dmmc.Interval(0, 0.5), x0 / 2, 2 * math.pi**2)):
        potential, model = ripple(decay), compiled(dmmc.Generator(space, diffusion=1))
        with torch.inference_mode():
            found = model.log_prob(lambda x, t, decay=decay: ripple_score(x, t, decay), x)
        expected = potential(x, 0 * x) - math.log(1 if space is circle else 0.5)
        assert found.tolist() == pytest.approx(expected.tolist(), abs=2e-3)

    law = Dirichlet(torch.full((3,), 2.0))
    E = dmmc.Simplex(3)
    generator = dmmc.Generator(E, sp.ones(3, 1) - 3 * E.x, sp.diag(*E.x) - E.x * E.x.T, reference=law)
    x = law.sample((4,))
    assert_close(compiled(generator).log_prob(lambda x, t: 1 / x, x), law.log_prob(x), 1e-3, 1e-3)


def ripple_score(x, t, decay):
    height, angle = 0.8 * (-decay * t).exp(), 2 * math.pi * x
    return -2 * math.pi * height * angle.sin() / (1 + height * angle.cos())


def test_random_probes_are_unbiased_and_products_and_hidden_velocities_have_a_density():
    model, covariance = compiled(processes.variance_preserving(), "score"), 0.5 * torch.eye(80) + 0.1
    values, axes = torch.linalg.eigh(covariance)
    x0 = torch.full((200, 80), 0.3)
    with torch.no_grad():
        found = model.log_prob(lambda x, t: -(x @ axes / vp_variance(t[:, None], values)) @ axes.T, x0, tolerance=1e-4)
    error = found - MultivariateNormal(torch.zeros(80), covariance).log_prob(x0)
    assert error.std() > 0.01 and abs(error.mean()) < 4 * error.std() / 200**0.5

    E, x = dmmc.Real(2), torch.tensor([-1.0, 0.4])
    start = {E.x[1]: Normal(0.0, 1.0)}
    hidden = dmmc.Generator(E, [E.x[1], -E.x[0] - 2 * E.x[1]], sp.diag(0, 4), horizon=10, auxiliary=start)
    plain = dmmc.Generator(dmmc.Real(), -dmmc.Real().x, 2, horizon=10)
    model = compiled(dmmc.Product(a=hidden, b=plain), "score")
    found = model.log_prob(
        lambda x, t: {name: -own for name, own in x.items()}, {"a": x, "b": 2 * x}, generator=seeded()
    )
    assert found.tolist() == pytest.approx((-2.5 * x**2 - math.log(2 * math.pi)).tolist(), abs=5e-3)


def test_refusals_name_their_cause():
    model, x0 = compiled(processes.variance_preserving()), torch.randn(2, 2)
    for message, call in {
        "model.nll": lambda: compiled(processes.masking(5)).log_prob(lambda x, t: x, [[1]]),
        "dequantisation": lambda: model.log_prob(lambda x, t: x, [[1]]),
        "autograd finds no path": lambda: model.log_prob(lambda x, t: x.detach(), x0),
        "cannot be followed": lambda: model.log_prob(lambda x, t: x * math.nan, x0),
        "must be finite": lambda: model.log_prob(lambda x, t: x, x0 / 0),
        "tolerance must be": lambda: model.log_prob(lambda x, t: x, x0, tolerance=0),
    }.items():
        with pytest.raises(dmmc.Error, match=message):
            call()
