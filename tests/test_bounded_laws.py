"""The exact laws of bounded diffusions, against textbook densities and moments."""

import numpy as np
import pytest
import sympy as sp
import torch
from oracles import bounded
from oracles.checks import assert_close, ks_limit, seeded, value_and_gradient
from scipy import special, stats

import dmmc
from dmmc import processes, t


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def conditional_score(model, xt, x0, time, diffusion):
    """At a zero output the integrand's gradient is −D times the score that it aims at."""
    return -value_and_gradient(lambda out: model.integrand(out, x0, xt, time), 0 * xt)[1] / diffusion


def scheduled_jacobi(a, c):
    """On [−1, 3], with the clock τ = t²."""
    E = dmmc.Interval(-1, 3)
    return dmmc.Generator(E, t * (3 * a - c - (a + c) * E.x), 2 * t * (3 + 2 * E.x - E.x**2), horizon=3)


@pytest.mark.parametrize("reflect", [False, True])
@pytest.mark.parametrize("variance", [1e-9, 0.05, 0.89, 0.91, 3.59, 3.61, 500])
def test_images_match_their_whole_sum(reflect, variance):
    lo, hi = (-1, 2) if reflect else (0, 3)
    space = dmmc.Interval(lo, hi, 2) if reflect else dmmc.Torus(2, period=3)
    model = dmmc.compile(dmmc.Generator(space, diffusion=sp.diag(2 * t, 4 * t), horizon=30), backend="torch")
    time, variances = variance**0.5, (variance, 2 * variance)
    x0 = lo + doubles([[0, 2.9]]).expand(4000, 2)

    def law(x):
        return [bounded.images(x[:, i], x0[0, i].item(), variances[i], lo, hi, reflect) for i in (0, 1)]

    grid = torch.linspace(lo + 0.01, hi - 0.02, 23, dtype=torch.float64)[:, None].expand(-1, 2)
    assert_close(model.log_transition(grid, x0[:23], time), sum(law(grid.numpy())), 1e-9)
    slopes = (np.array(law(grid.numpy() + 1e-5)) - law(grid.numpy() - 1e-5)).T / 2e-5
    found = conditional_score(model, grid, x0[:23], time, doubles([2 * time, 4 * time]))
    assert np.allclose(found, slopes, rtol=1e-6, atol=1e-8)

    frequency = (1 if reflect else 2) * np.pi / 3
    waves = torch.cos(frequency * (model.corrupt(x0, time, generator=seeded()) - lo)).mean(0)
    expected = torch.cos(frequency * (x0[0] - lo)) * torch.exp(-(frequency**2) * doubles(variances) / 2)
    assert (waves - expected).abs().max() < 0.05


@pytest.mark.parametrize(("kappa", "theta", "sigma"), [(6, 1, 2), (1, 0.05, 1), (-1, -2, 0.2)])
@pytest.mark.parametrize(("time", "start"), [(1e-3, 2.0), (0.05, 1e-3), (1, 2.0)])
def test_square_root_law_is_noncentral_chi_square(kappa, theta, sigma, time, start):
    E = dmmc.Positive()
    generator = dmmc.Generator(E, 2 * t * kappa * (theta - E.x), volatility=sigma * sp.sqrt(2 * t * E.x))
    model, law = dmmc.compile(generator, backend="torch"), bounded.square_root(start, time**2, kappa, theta, sigma)
    x0 = torch.full((5000,), start, dtype=torch.float64)
    xt = model.corrupt(x0, time, generator=seeded())
    levels = np.linspace(0.02, 0.98, 25)
    assert np.abs(law.cdf(np.quantile(xt, levels)) - levels).max() < ks_limit(len(x0))
    xt, x0 = xt[:50], x0[:50]
    values, slopes = value_and_gradient(lambda x: model.log_transition(x, x0, time), xt)
    assert np.allclose(values, np.log(law.pdf(xt)), atol=1e-7)
    assert_close(conditional_score(model, xt, x0, time, 2 * time * sigma**2 * xt), slopes, 1e-6)


@pytest.mark.parametrize(("a", "c"), [(1, 1), (0.3, 2.5)])
@pytest.mark.parametrize(
    ("tau", "start", "ends"), [(3e-3, 0, [1e-4, 0.01]), (0.03, 0.3, [0.01, 0.4, 0.99]), (5, 1, [1e-6, 0.6])]
)
def test_jacobi_density_matches_its_whole_series(a, c, tau, start, ends):
    model, time = dmmc.compile(scheduled_jacobi(a, c), backend="torch"), tau**0.5
    values, slopes = np.array([bounded.jacobi(end, start, tau, a, c, digits=30) for end in ends]).T
    xt = 4 * doubles(ends) - 1
    x0 = torch.full_like(xt, 4 * start - 1)
    assert np.allclose(model.log_transition(xt, x0, time), values - np.log(4), atol=2e-4)
    assert np.allclose(conditional_score(model, xt, x0, time, 2 * time * (xt + 1) * (3 - xt)), slopes / 4, rtol=1e-4)


def assert_jacobi_moments(shares, start, tau, a, c):
    powers = (shares.numpy()[:, None] - start) ** np.arange(1, 5)
    error = powers.mean(0) - bounded.jacobi_moments(start, tau, a, c)
    assert (np.abs(error) < 4.5 * powers.std(0) / len(powers) ** 0.5).all()


@pytest.mark.parametrize("tau", [1e-10, 0.007, 0.009, 0.3, 9])
@pytest.mark.parametrize("start", [0, 0.3])
def test_jacobi_draws_have_the_exact_moments(tau, start):
    model = dmmc.compile(scheduled_jacobi(0.6, 2.5))
    xt = model.corrupt(torch.full((50_000,), 4 * start - 1, dtype=torch.float64), tau**0.5, generator=seeded())
    assert_jacobi_moments((xt + 1) / 4, start, tau, 0.6, 2.5)


@pytest.mark.parametrize("tau", [1e-6, 0.1, 2])
def test_each_sum_of_wright_fisher_shares_is_a_jacobi_process(tau):
    E, weights, start = dmmc.Simplex(4), np.array([0.5, 1, 2, 3]), doubles([0.2, 0, 0.5, 0.3])
    drift = (sp.Matrix(weights) - weights.sum() * E.x) / 2
    model = dmmc.compile(dmmc.Generator(E, drift, sp.diag(*E.x) - E.x * E.x.T, horizon=2), backend="torch")
    xt = model.corrupt(start.expand(8000, 4), tau, generator=seeded())
    assert (xt > 0).all()
    assert (xt.sum(1) - 1).abs().max() < 1e-14
    for part in ([0], [1], [2], [3], [0, 2]):
        own = weights[part].sum()
        assert_jacobi_moments(xt[:, part].sum(1), start[part].sum().item(), tau, own, weights.sum() - own)


def test_logit_normal_is_found_on_any_interval():
    E = dmmc.Interval(2, 5)
    slope = (E.x - 2) * (5 - E.x) / 3
    model = dmmc.compile(dmmc.Generator(E, slope * slope.diff(E.x) / 2, volatility=slope), backend="torch")
    xt = model.corrupt(torch.full((5000,), 4.0), 0.64, generator=seeded())
    assert model.predict == "noise"
    assert stats.kstest(special.logit((xt.numpy() - 2) / 3), "norm", (np.log(2), 0.8)).statistic < ks_limit(5000)
    with pytest.raises(dmmc.Error, match="off the walls"):
        model.corrupt(torch.tensor([5.0]), 0.5)


def test_like_coordinates_add_up_and_respect_the_mask():
    E = dmmc.Positive(3)
    vector = dmmc.compile(dmmc.Generator(E, 6 * (sp.ones(3, 1) - E.x), 4 * sp.diag(*E.x)), backend="torch")
    scalar = dmmc.compile(processes.cox_ingersoll_ross(), backend="torch")
    (x0, xt, out), time, mask = torch.rand(3, 2, 4, 3) + 0.1, torch.tensor([0.1, 0.2]), torch.rand(2, 4) < 0.5
    assert_close(vector.log_transition(xt, x0, time), scalar.log_transition(xt, x0, time).sum(-1), 1e-6)
    found, expected = (
        value_and_gradient(function, out, torch.arange(8).view(2, 4))
        for function in (
            lambda o: vector.loss(lambda x, t: o, x0, t=time, xt=xt, mask=mask, reduction="none"),
            lambda o: scalar.integrand(o, x0, xt, time).sum(-1) * mask,
        )
    )
    for part in (0, 1):
        assert_close(found[part], expected[part], 1e-5)
    assert torch.equal(vector.corrupt(x0, time, mask=mask) == x0, ~mask[..., None].expand_as(x0))


@pytest.mark.parametrize("declare", [processes.cox_ingersoll_ross, processes.jacobi, processes.reflected])
def test_values_of_parameters_are_no_part_of_the_code(declare):
    assert dmmc.compile(declare(0.5, 4)).source("numba") == dmmc.compile(declare(0.7, 7)).source("numba")
