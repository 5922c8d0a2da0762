"""Gaussian laws and their images, against their moment equations solved numerically."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import assert_close, assert_standard_normal
from oracles.diffusion import Diffusion
from oracles.processes import DIFFUSIONS, R2, P, R, linear, random_diffusion
from scipy import integrate, linalg, stats

import dmmc
from dmmc import t

FRACTIONS = torch.tensor([1e-7, 1e-5, 1e-3, 0.04, 0.3, 0.31, 0.62, 0.9, 0.999, 1], dtype=torch.float64)


def check_log_transition(process):
    times = process.horizon * FRACTIONS[: -1 if process.singular else None]
    _, x0, xt = process.example("noise", (len(times), 5), times)
    found = process.compile().log_transition(xt, x0, times)
    # The oracle's signal is good to 1e-11, and the deviation it is measured against can be far smaller.
    deviation = process.moments(times)[2].diagonal(dim1=1, dim2=2).amin(1, keepdim=True)
    assert ((found - process.log_transition(xt, x0, times)).abs() < 1e-6 + 1e-10 / deviation).all()


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_log_transition(name):
    check_log_transition(DIFFUSIONS[name])


@pytest.mark.parametrize("seed", range(4, 12))
@pytest.mark.thinned
def test_log_transition_of_random_generators(seed):
    check_log_transition(random_diffusion(seed))


SCHEDULES = {
    "root": (1 / sp.sqrt(t), lambda s: s**-0.5),
    "cubic": (30 * t**3, lambda s: 30 * s**3),
    "sigmoid": (20 / (1 + sp.exp(6 - 12 * t)), lambda s: 20 / (1 + np.exp(6 - 12 * s))),
    "scaled_linear": ((0.92 + 2.54 * t) ** 2, lambda s: (0.92 + 2.54 * s) ** 2),
    "capped": (sp.Min(sp.pi * sp.tan(sp.pi * t / 2), 30), lambda s: min(np.pi * np.tan(np.pi * s / 2), 30)),
    "kink": (1 + 9 * sp.Abs(t - 0.45), lambda s: 1 + 9 * abs(s - 0.45)),
    "staircase": (1 + sp.floor(7.5 * t), lambda s: 1 + np.floor(7.5 * s)),
    "burst": (1 + 300 * sp.exp(-(((t - 0.5) / 0.02) ** 2)), lambda s: 1 + 300 * np.exp(-(((s - 0.5) / 0.02) ** 2))),
    "pause": (5 * (1 - sp.Heaviside(t - 0.2) + sp.Heaviside(t - 0.5)), lambda s: 5 * (not 0.2 < s < 0.5)),
    "logarithm": (9 * sp.log(1 + t), lambda s: 9 * np.log1p(s)),
    "tanh": (12 * sp.tanh(3 * t), lambda s: 12 * np.tanh(3 * s)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_any_schedule(name):
    declared, beta = SCHEDULES[name]
    check_log_transition(
        Diffusion(
            lambda: dmmc.Generator(R, declared * (1 - R.x) / 2, declared),
            lambda s: (-beta(s) / 2, beta(s) / 2, beta(s)),
        )
    )


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("horizon", [1e-3, 1000])
def test_units_do_not_matter(scale, horizon):
    model = dmmc.compile(dmmc.Generator(R, -R.x / horizon, scale / horizon, horizon=horizon), backend="torch")
    x = torch.tensor([0.3, -1.0], dtype=torch.float64) * scale**0.5
    expected = stats.norm.logpdf(x.flip(0), x * math.exp(-0.4), (-scale * math.expm1(-0.8) / 2) ** 0.5)
    assert_close(model.log_transition(x.flip(0), x, 0.4 * horizon), expected, 1e-9)


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_corrupt_draws_from_the_transition_law(name):
    process = DIFFUSIONS[name]
    times = process.horizon * FRACTIONS[[1, 4, 8]]
    x0 = process.example("noise", (3, 8000), times)[1]
    for noise in process.noise(process.compile().corrupt(x0, times), x0, times):
        assert_standard_normal(noise)


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_time_zero_keeps_the_data(name):
    x0 = DIFFUSIONS[name].example("noise", (4, 3), 0.5)[1]
    assert_close(DIFFUSIONS[name].compile().corrupt(x0, 0), x0, 1e-14)


@pytest.mark.parametrize("name", ["vp_cosine", "vp_offset_cosine", "rectified_flow"])
def test_no_signal_is_left_at_a_singular_horizon(name):
    model, x0 = DIFFUSIONS[name].compile(), torch.full((8000, 1), 50.0, dtype=torch.float64)
    xt = model.corrupt(x0, 1)
    assert_standard_normal(xt)
    assert_close(model.log_transition(xt, x0, 1), stats.norm.logpdf(xt), 1e-6)


@pytest.mark.parametrize("name", ["damped_langevin", "jordan_block", "rotation"])
def test_constant_matrices_against_the_matrix_exponential(name):
    process, time = DIFFUSIONS[name], 0.35
    slope, forcing, noise = map(np.array, process.rates(0))
    shift = integrate.quad_vec(lambda s: linalg.expm(slope * s) @ forcing, 0, time)[0]
    covariance = integrate.quad_vec(lambda s: linalg.expm(slope * s) @ noise @ linalg.expm(slope.T * s), 0, time)[0]
    x0, xt = np.array([[1.0, -2.0]]), np.random.default_rng(0).normal(size=(6, 2))
    expected = stats.multivariate_normal(linalg.expm(slope * time) @ x0[0] + shift, covariance).logpdf(xt)
    assert_close(process.compile().log_transition(xt, x0.repeat(6, 0), time), expected, 1e-8)


def test_damped_langevin_meets_its_published_moments():
    model, count = DIFFUSIONS["damped_langevin"].compile(), 400_000
    x0 = torch.randn(count, 2, dtype=torch.float64) * torch.tensor([0, 0.1])
    expected = [[2.566416e-10, 1.606015e-6], [1.606015e-6, 0.01007679]]
    assert_close(model.corrupt(x0, 1e-5).T.cov(), expected, 0.01)


def test_the_largest_coupled_site():
    d = 8
    slope = (np.eye(d, k=1) - np.eye(d, k=-1) - np.eye(d)).tolist()
    check_log_transition(linear(dmmc.Real(d), lambda s: (slope, [1] * d, (np.eye(d) + 0.5).tolist())))


@pytest.mark.parametrize("name", ["gbm", "asinh", "softplus"])
def test_an_image_solves_the_declared_forward_equation(name):
    """∂p/∂t = −(bp)′ + ½(Dp)″ by central differences, with b and D read from the declaration."""
    generator, model, step = DIFFUSIONS[name].generator(), DIFFUSIONS[name].compile(), 1e-4
    drift, diffusion = (sp.lambdify(generator.space.x, term[0]) for term in (generator.drift, generator.diffusion))
    x = np.linspace(0.3, 3, 12) + step * np.array([[-1], [0], [1]])

    def density(time):
        return model.log_transition(x, np.full_like(x, 1.2), time).exp().numpy()

    flux, spread = drift(x) * density(0.4), diffusion(x) * density(0.4)
    expected = (flux[0] - flux[2]) / (2 * step) + (spread[0] - 2 * spread[1] + spread[2]) / (2 * step**2)
    assert_close([(density(0.4 + step) - density(0.4 - step))[1].tolist()], 2 * step * expected[None], 0, 1e-5)


def test_each_coordinate_has_its_own_change_of_variable():
    _x, y = R2.x
    model = dmmc.compile(dmmc.Generator(R2, [0, y / 2], sp.diag(4, 1 + y**2)), backend="torch")
    x0, xt = np.random.default_rng(0).normal(size=(2, 7, 2))
    expected = stats.norm.logpdf(xt[:, 0], x0[:, 0], 1) - np.log1p(xt[:, 1] ** 2) / 2
    expected += stats.norm.logpdf(np.arcsinh(xt[:, 1]), np.arcsinh(x0[:, 1]), 0.5)
    assert_close(model.log_transition(xt, x0, 0.25), expected, 1e-10)


def test_parameters_of_the_same_name_keep_their_own_values(target):
    x = torch.ones(1, dtype=torch.float64, device=target.device)
    for value in (0.5, 3):
        generator = dmmc.Generator(P, volatility=dmmc.Parameter("sigma", value) * P.x)
        found = dmmc.compile(generator, backend=target.backend).log_transition(2 * x, x, 1)
        assert_close(found, [stats.lognorm.logpdf(2, value, scale=math.exp(-(value**2) / 2))], 1e-10)


@pytest.mark.parametrize(
    ("dtype", "time", "deviation"), [(torch.float32, 1e-5, 1.000994e-6**0.5), (torch.bfloat16, 1e-3, 0.0104854)]
)
def test_small_noise_keeps_its_digits(target, dtype, time, deviation):
    model = DIFFUSIONS["vp"].compile(backend=target.backend)
    x0, times = torch.zeros(2, 8192, dtype=dtype, device=target.device), torch.full((2,), time)
    peak = model.log_transition(x0, x0, times)[0, 0].item()
    assert math.exp(-peak) / math.sqrt(2 * math.pi) == pytest.approx(deviation, rel=1e-5)
    assert_standard_normal(model.corrupt(x0, times).reshape(-1, 1).double() / deviation)


def test_ready_processes_are_the_published_ones():
    for name, generator in [
        ("vp", dmmc.processes.variance_preserving()),
        ("gbm_correlated", dmmc.processes.geometric_brownian()),
    ]:
        _, x0, xt = DIFFUSIONS[name].example("noise", (3, 2), 0.4)
        found = dmmc.compile(generator, backend="torch").log_transition(xt, x0, 0.4)
        assert_close(found, DIFFUSIONS[name].log_transition(xt, x0, 0.4), 1e-8)


def test_noise_that_sets_in_late():
    generator = dmmc.Generator(dmmc.Real(), diffusion=sp.Piecewise((0, t < 0.2), (50, True)))
    model = dmmc.compile(generator, backend="torch")
    assert 0.2 < model.t_min < 0.21
    assert model.log_transition([0.0], [0.0], 0.3).item() == pytest.approx(-np.log(2 * np.pi * 5) / 2)
    with pytest.raises(dmmc.Error, match="Raise t_min"):
        dmmc.compile(generator, t_min=0.2)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: dmmc.Generator(R, -R.x - sp.exp(R.x - 255), 1),
        lambda: dmmc.Generator(P, P.x * sp.tanh(P.x - 255), P.x**2),
        lambda: dmmc.Generator(P, 1 - sp.Min(P.x, 1000), P.x),
    ],
)
def test_a_generator_that_leaves_a_known_form_only_far_out_is_simulated(declare):
    assert "simulated" in dmmc.derive(declare()).transition.rule
