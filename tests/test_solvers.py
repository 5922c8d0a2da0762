"""The solvers of Gaussian laws: their orders of convergence, their grids, and what is refused."""

import functools

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import ks_limit, seeded
from oracles.diffusion import Mixture
from oracles.processes import CHAINS, DIFFUSIONS
from scipy import integrate, optimize, stats

import dmmc

LEVELS = (np.arange(40) + 0.5) / 40


@functools.cache
def compiled(name, predict="noise", backend="torch"):
    return DIFFUSIONS[name].compile(predict, backend)


def order(errors):
    """From errors at numbers of steps that double."""
    return -np.polyfit(np.arange(len(errors)), np.log2(np.abs(errors)), 1)[0]


def quantiles(data, time):
    """On a line the probability flow takes each quantile to the same quantile."""
    signal, shift, factor = (float(part) for part in data.process.moments(time)) if time else (1, 0, 0)
    means, deviations = (
        signal * data.means.flatten().numpy() + shift,
        np.hypot(signal * data.deviations.numpy(), factor),
    )

    def excess(z, level):
        return stats.norm.cdf(z, means, deviations) @ data.weights.numpy() - level

    return torch.tensor([optimize.brentq(excess, -1e3, 1e3, (level,), 1e-13) for level in LEVELS], dtype=torch.float64)


def flow_error(name, predict, solver, steps, backend="torch", device="cpu"):
    data, model = Mixture(DIFFUSIONS[name]), compiled(name, predict, backend)
    change, first = data.process.change, model.times(steps, 1)[0]
    options = {"start": change.to_x(quantiles(data, first)), "start_time": first, "dtype": torch.float64}
    found = model.sample(data.network(predict), len(LEVELS), steps=steps, solver=solver, device=device, **options)
    return float((change.to_z(found.cpu()) - quantiles(data, 0)).abs().mean())


@pytest.mark.parametrize(("solver", "expected"), [("ode1", 1), ("ode2", 2), ("ode", 3)])
@pytest.mark.parametrize(
    ("name", "predict"), [("vp", "noise"), ("rectified_flow", "flow"), ("vp_cosine", "velocity"), ("gbm", "score")]
)
def test_the_order_of_the_probability_flow(name, predict, solver, expected):
    assert order([flow_error(name, predict, solver, steps) for steps in (16, 32, 64)]) > expected - 0.3


def test_every_back_end_follows_the_flow_and_the_bridge_alike(target):
    expected = flow_error("vp", "noise", "ode", 5)
    assert flow_error("vp", "noise", "ode", 5, *target) == pytest.approx(expected, rel=1e-6)
    net = Mixture(DIFFUSIONS["vp"]).network("noise")
    found, expected = (
        compiled("vp", "noise", backend).sample(net, 16, steps=4, generator=seeded(), device=device).cpu()
        for backend, device in (target, ("torch", "cpu"))
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["rotation", "damped_langevin", "gbm_correlated", "two_speeds"])
def test_coupled_coordinates_follow_the_probability_flow_itself(name):
    process, model = DIFFUSIONS[name], compiled(name)
    data = Mixture(process, deviations=(0.5, 0.6))
    net, end = data.network("noise"), 1e-3
    start = process.noised(data.draw(6), process.horizon, torch.randn(6, 2, dtype=torch.float64))

    def velocity(time, z):
        z, (slope, forcing, noise) = torch.tensor(z).view(-1, 2), process.rates_at(time)
        score = -net(process.change.to_x(z), time) @ process.moments(time)[2][0].inverse()
        return (z @ slope[0].T + forcing[0] - score @ noise[0] / 2).flatten().numpy()

    z = process.change.to_z(start).flatten().numpy()
    expected = integrate.solve_ivp(velocity, (process.horizon, end), z, "DOP853", rtol=1e-6, atol=1e-6).y[:, -1]
    times = [time for time in model.times(120, (1, 2)) if time > 2 * end] + [end]
    options = {"steps": times, "start": start, "start_time": times[0], "dtype": torch.float64}
    states = dict(model.trajectory(net, start.shape, solver="ode", **options))
    np.testing.assert_allclose(process.change.to_z(states[end]).flatten(), expected, atol=3e-3)


def one_gaussian(deviation):
    """The exact network for N(1, deviation²) under "vp", and a draw of its law at the horizon."""

    def net(x, t):
        signal, _, factor = map(float, DIFFUSIONS["vp"].moments(t[:1]))
        return (x - signal) * (factor / ((signal * deviation) ** 2 + factor**2))

    signal, _, factor = map(float, DIFFUSIONS["vp"].moments(1.0))
    return net, lambda count: signal + np.hypot(signal * deviation, factor) * torch.randn(count)


@pytest.mark.parametrize(
    ("solver", "counts", "least"),
    [
        ("euler", (12, 24, 48), 0.75),
        ("multistep", (4, 8, 16), 1.8),
        ("multistep3", (12, 24, 48), 1.8),
        ("trapezoidal", (4, 8, 16), 1.8),
    ],
)
def test_the_weak_order_of_the_stochastic_solvers(solver, counts, least):
    (net, start), model = one_gaussian(0.5), compiled("vp", "noise", "numba")
    options = {"solver": solver, "start": start(2**21), "start_time": 1.0}
    errors = [float(model.sample(net, 2**21, steps=steps, **options).var()) / 0.25 - 1 for steps in counts]
    assert order(errors) > least, errors


@pytest.mark.parametrize(("solver", "expected"), [("euler", 1), ("multistep", 2), ("multistep3", 3)])
def test_the_order_of_the_bridges_in_their_drift(solver, expected):
    """With the same noise, two starts differ by what the backward drift leaves of their gap.

    Every bridge has the exact mean under an exact network, so this one is arbitrary.
    """

    def net(x, t):
        return x * (1 + (5 * t).sin())

    def growth(t):
        return (0.1 + 19.9 * t) * (0.5 - (1 + np.sin(5 * t)) / float(DIFFUSIONS["vp"].moments(t)[2]))

    model, times = compiled("vp"), (0.4, 0.2)
    kept = np.exp(integrate.quad(growth, *times[::-1])[0])
    errors = []
    for steps in (8, 16, 32):
        grid = np.linspace(*times, steps + 1).tolist()
        options = {"solver": solver, "steps": grid, "start_time": grid[0], "dtype": torch.float64}
        ends = [dict(model.trajectory(net, 1, start=[x], generator=seeded(), **options))[grid[-1]] for x in (0.0, 1.0)]
        errors.append(float(ends[1] - ends[0]) - kept)
    assert order(errors) == pytest.approx(expected, abs=0.35), errors


@pytest.mark.parametrize("name", ["vp", "edm", "gbm_correlated", "two_speeds", "non_commuting"])
def test_the_default_solver_needs_a_quarter_of_the_calls(name):
    data = Mixture(DIFFUSIONS[name])
    model, net = DIFFUSIONS[name].compile().calibrate(data.draw(50_000)), data.network("noise")
    assert model.solvers[0] == "multistep"
    assert data.distances(model.sample(net, (10_000, *data.shape), steps=24)).max() < ks_limit(10_000)


@pytest.mark.parametrize("predict", ["noise", "data"])
def test_the_flow_may_start_where_no_signal_is_left(predict):
    data, times = Mixture(DIFFUSIONS["vp_cosine"]), np.linspace(1, 0, 41) ** 1.5
    samples = compiled("vp_cosine", predict).sample(data.network(predict), 4000, steps=times, solver="ode")
    assert data.distances(samples).max() < ks_limit(4000)


@pytest.mark.parametrize("solver", ["ode", "multistep"])
def test_a_horizon_far_past_the_last_signal(solver):
    def net(x, t):
        signal = (-0.05 * t - 24.975 * t**2).exp()
        return (x - signal) * (1 - signal**2).sqrt() / (1 - 0.91 * signal**2)

    model = dmmc.compile(dmmc.processes.variance_preserving(0.1, 100), backend="torch")
    samples = model.sample(net, 10_000, steps=24, solver=solver)
    assert stats.kstest(samples, "norm", (1, 0.3)).statistic < ks_limit(10_000)


@pytest.mark.parametrize("solver", ["euler", "multistep", "ode"])
def test_noise_that_sets_in_late(solver):
    def net(x, t):
        signal = (-10 * (t.double() - 0.3)).exp()
        return ((x - signal) * (1 - signal**2).sqrt() / (1 - 0.99 * signal**2)).float()

    space, beta = dmmc.Real(), sp.Piecewise((0, dmmc.t < 0.3), (20, True))
    model = dmmc.compile(dmmc.Generator(space, -beta * space.x / 2, beta), backend="torch")
    samples = model.sample(net, 4000, steps=128 if solver == "euler" else 32, solver=solver)
    assert stats.kstest(samples, "norm", (1, 0.1)).statistic < ks_limit(4000)


@pytest.mark.parametrize("steps", [8, 16])
def test_few_steps_do_not_throw_narrow_data_off(steps):
    data = Mixture(DIFFUSIONS["damped_langevin"], centres=(0.3,), deviations=(0.01,), weights=(1.0,))
    samples = compiled("damped_langevin").sample(data.network("noise"), (2000, 2), steps=steps)
    assert (samples - 0.3).square().mean().sqrt() < 0.015


def test_calibration_tells_the_grid_of_large_data():
    data = Mixture(DIFFUSIONS["vp"], centres=(0.0,), deviations=(100.0,), weights=(1.0,))
    samples = DIFFUSIONS["vp"].compile().calibrate(data.draw(20_000)).sample(data.network("noise"), 4000, steps=24)
    assert data.distances(samples).max() < ks_limit(4000)


@pytest.mark.parametrize(("predict", "solver"), [("noise", None), ("data", "ode"), ("score", None), ("flow", "ode")])
def test_a_wide_site_is_solved_and_guided_as_its_coordinates_are(predict, solver):
    process, space, beta = DIFFUSIONS["vp"], dmmc.Real(20), 0.1 + 19.9 * dmmc.t
    model = dmmc.compile(dmmc.Generator(space, -beta * space.x / 2, beta), predict, backend="torch")
    net = Mixture(process, 1, (0.0,), (0.5,), (1.0,)).network(predict)

    def potential(x, t):
        """E[exp(2 x₀) | x_t], which moves the mean by 0.5."""
        signal, _, factor = map(float, process.moments(t[:1]))
        return (0.5 * signal * x / (0.25 * signal**2 + factor**2)).sum(1)

    options = {"steps": 24, "solver": solver, "potential": potential}
    samples = model.sample(lambda x, t: net(x.flatten(), t[:1]).view(x.shape), (400, 20), **options)
    assert stats.kstest(samples.flatten(), "norm", (0.5, 0.5)).statistic < ks_limit(8000)


def test_a_large_sample_gets_steps_where_its_shared_part_is_decided():
    """All 4,096 pixels share one Gaussian colour, which is 64 times as loud as a pixel."""
    process, model = DIFFUSIONS["vp"], compiled("vp")

    def variances(time):
        signal, _, factor = map(float, process.moments(time)) if time else (1, 0, 0)
        return factor, signal**2 * (0.04 + 0.16 * 4096) + factor**2, signal**2 * 0.04 + factor**2

    def net(x, t):
        (factor, shared, own), mean = variances(float(t[0])), x.mean(1, keepdim=True)
        return factor * (mean / shared + (x - mean) / own)

    start = torch.randn(4, 4096)
    found = model.sample(net, start.shape, steps=10, solver="ode", start=start, start_time=1.0).mean(1)
    torch.testing.assert_close(found, start.mean(1) * (variances(0)[1] / variances(1.0)[1]) ** 0.5, rtol=0.1, atol=0)


def test_a_fitted_grid_lands_nearer_the_converged_flow():
    data, model = Mixture(DIFFUSIONS["vp"]), compiled("vp", "noise", "numba")
    times = dmmc.fit_times(model, data.network("noise"), 256, 6, solver="ode", generator=seeded())
    assert len(times) == 7
    assert flow_error("vp", "noise", "ode", times) < 0.7 * flow_error("vp", "noise", "ode", 6)


def test_a_fitted_grid_finds_the_scale_of_the_data():
    data = Mixture(DIFFUSIONS["vp"], centres=(-0.04, 0.06), deviations=(0.01, 0.02))
    model, net = compiled("vp", "noise", "numba"), data.network("noise")
    times = dmmc.fit_times(model, net, 512, 12, generator=seeded())
    fitted, plain = (data.distances(model.sample(net, 20_000, steps=steps)).max() for steps in (times, 12))
    assert len(times) == 13
    assert fitted < 0.7 * plain


@pytest.mark.parametrize(
    ("process", "solver", "cause"),
    [
        (CHAINS["uniform"], "ode", "this process jumps"),
        (CHAINS["uniform"], "first_hitting", "needs masking"),
        (DIFFUSIONS["vp"], "leap", "chain"),
        (DIFFUSIONS["rotation"], "multistep3", "Gaussian law"),
        (DIFFUSIONS["vp"], ["ode"], "none of that name"),
    ],
)
def test_a_solver_that_would_give_the_wrong_law_is_refused(process, solver, cause):
    with pytest.raises(dmmc.Error, match=cause):
        process.compile().sample(lambda x, t: x, process.shape(2), solver=solver)
