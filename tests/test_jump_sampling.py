"""With the exact potential, the sampler of a process with no transition density returns the data law."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import ks_limit, seeded
from oracles.grid import Grid
from oracles.jumps import NAMES, R, bell, both, x, z
from scipy import stats

import dmmc
from dmmc import Generator

COUNT = 8000


def assert_tail(samples, radius, share):
    assert stats.binomtest(int((samples.abs() > radius).sum()), samples.numel(), share).pvalue > 1e-4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thinned
def test_the_exact_potential_returns_the_data(name):
    generator, grid = both(name)
    model = dmmc.compile(generator, "potential", backend="numba").calibrate(grid.draw(50_000))
    samples = model.sample(grid.potential, (COUNT,), steps=len(model.times()) // 2)
    assert grid.distance(samples) < ks_limit(COUNT)
    assert (samples.abs() > 3.5).float().mean() < 2e-3


def cauchy_mixture(x, t, centres=(-2.0, 3.0), scales=(0.3, 0.5), weights=(0.35, 0.65)):
    widths = torch.tensor(scales) + t.view(-1, *[1] * x.ndim)
    densities = torch.tensor(weights) * widths / (widths**2 + (x[..., None] - torch.tensor(centres)) ** 2)
    return densities.sum(-1).log().view(len(x), -1).sum(1)


def test_a_cauchy_process_returns_its_data_far_into_the_tails():
    laws = stats.cauchy(-2, 0.3), stats.cauchy(3, 0.5)
    data = np.concatenate([law.rvs(count, random_state=0) for law, count in zip(laws, (35_000, 65_000), strict=True)])
    model = dmmc.compile(Generator(R, jump=1 / (sp.pi * z**2), horizon=2)).calibrate(data)
    samples = model.sample(cauchy_mixture, (40_000,))

    def cdf(x):
        return 0.35 * laws[0].cdf(x) + 0.65 * laws[1].cdf(x)

    assert stats.kstest(samples, cdf).statistic < ks_limit(len(samples))
    for radius in (10, 30, 300):
        assert_tail(samples, radius, 1 - cdf(radius) + cdf(-radius))


def test_isotropic_stable_vectors_need_no_data():
    def potential(x, t):
        signal = torch.exp(-0.1 * t - 9.95 * t**2)[:, None]
        width = 1 - 0.8 * signal
        return -1.5 * (width**2 + (x - 2 * signal).square().sum(1, keepdim=True)).log()[:, 0]

    samples = dmmc.compile(dmmc.processes.alpha_stable(1, d=2)).sample(potential, (COUNT, 2)) - 2
    # A Cauchy vector of scale s lies beyond r with the chance s/√(s² + r²).
    assert stats.kstest(samples.norm(dim=1), lambda r: 1 - 0.2 / np.hypot(0.2, r)).statistic < ks_limit(COUNT)


def test_the_torus_needs_no_data():
    def potential(x, t):
        wave = torch.exp(16 * t * math.expm1(-((2 * math.pi * 0.15) ** 2))) * (2 * math.pi * x.sum(1)).cos()
        return (1 + 0.95 * wave).log()

    samples = dmmc.compile(dmmc.processes.torus_jumps()).sample(potential, (COUNT, 2))
    assert samples.min() >= 0 and samples.max() < 1
    phases = samples.sum(1) % 1
    assert stats.kstest(phases, lambda u: u + 0.95 * np.sin(2 * np.pi * u) / (2 * np.pi)).statistic < ks_limit(COUNT)


def test_jumps_in_proportion_stay_positive():
    P = dmmc.Positive()
    merton = Generator(P, 0, P.x**2 / 4, 2 * bell(sp.log(P.y / P.x), -0.2, 0.4) / P.y)
    logs = Grid(lambda x: 0 * x - 1 / 8, lambda x: 0 * x + 1 / 4, lambda x, y: 2 * stats.norm.pdf(y - x, -0.2, 0.4))
    model = dmmc.compile(merton).calibrate(logs.draw(50_000).exp())
    samples = model.sample(lambda x, t: logs.potential(x.log(), t) - x.log(), (COUNT,))
    assert logs.distance(samples.log()) < ks_limit(COUNT)


def test_a_state_dependent_fixed_jump_keeps_its_stationary_law():
    """x → x/2 at rate 2, and unit diffusion: the stationary law is an alternating series of Laplace densities."""
    terms = np.arange(8)
    weights, rates = np.cumprod(np.append(1, 2 / (1 - 4.0 ** terms[1:]))), 2 * 2.0**terms

    def potential(x, t):
        return (torch.exp(-x.double().abs()[:, None] * torch.tensor(rates)) @ torch.tensor(weights)).log()

    def cdf(x):
        tail = np.exp(-np.abs(x)[:, None] * rates) @ (weights / rates) / (2 * (weights / rates).sum())
        return np.where(x < 0, tail, 1 - tail)

    model = dmmc.compile(Generator(R, 0, 1, 2 * sp.DiracDelta(R.y - x / 2), horizon=5))
    assert stats.kstest(model.sample(potential, (COUNT,)), cdf).statistic < ks_limit(COUNT)


def test_many_sites_with_some_known():
    generator, grid = both("state_dependent")
    model = dmmc.compile(generator, backend="numba").calibrate(grid.draw(50_000))
    mask, known = torch.tensor([True, False, True, True]), torch.full((4,), 0.25)
    samples = model.sample(grid.potential, (COUNT // 3, 4), known=known, mask=mask)
    assert (samples[:, 1] == 0.25).all()
    assert grid.distance(samples[:, mask]) < ks_limit(COUNT)


def test_a_score_network_and_the_derived_stationary_law():
    """The quartic well forgets its start, so sampling begins from the law that the derivation found."""
    grid = Grid(lambda x: -2 * x**3 - x, lambda x: 0 * x + 2, horizon=3, low=-3.5, high=3.5, size=300)

    def score(x, t):
        return (grid.potential(x + 1e-3, t) - grid.potential(x - 1e-3, t)) / 2e-3

    model = dmmc.compile(Generator(R, -2 * x**3 - x, 2, horizon=3))
    assert (model.predict, model.objective) == ("score", "density_free")
    assert grid.distance(model.sample(score, (COUNT,))) < ks_limit(COUNT)


@pytest.mark.parametrize("name", ["double_well", "stable"])
def test_no_reference_is_assumed_for_a_process_that_remembers(name):
    generator, grid = both(name)
    with pytest.raises(dmmc.Error, match=r"calibrate.*horizon.*reference"):
        dmmc.compile(generator, "potential", backend="numba").sample(grid.potential, (4,))


def test_a_sample_depends_on_its_own_generator_alone():
    model = dmmc.compile(dmmc.processes.alpha_stable(1), backend="torch").calibrate(torch.randn(500, 2))
    together = model.sample(cauchy_mixture, (3, 2), steps=12, generator=[seeded(i) for i in range(3)])
    with torch.inference_mode():
        apart = [model.sample(cauchy_mixture, (1, 2), steps=12, generator=[seeded(i)]) for i in range(3)]
    torch.testing.assert_close(together, torch.cat(apart))


def test_a_bad_potential_is_reported():
    model, xt = dmmc.compile(dmmc.processes.torus_jumps(), backend="torch"), torch.rand(5, 2)
    for out, message in [
        (torch.zeros(5), "pass the network itself"),
        (lambda x, t: x, r"must have shape \[\d+\]"),
        (lambda x, t: x[:, 0] * torch.nan, "NaN"),
    ]:
        with pytest.raises(dmmc.Error, match=message):
            model.step(out, xt, 0.5, 0.4)
    with pytest.raises(dmmc.Error, match="transition density"):
        model.log_transition(xt, xt, 0.5)
