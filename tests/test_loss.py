"""`Model.loss`: what it estimates, how it reduces, and how it meets autograd."""

import math

import numpy as np
import pytest
import torch
from oracles.calculus import time_quadrature
from oracles.chain import Joint
from oracles.checks import assert_close, seeded, value_and_gradient
from oracles.diffusion import Mixture
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES, masking
from torch.distributions import Beta, Exponential, Uniform

COUNT = 60_000


def diffusion_problem(process, predict):
    """A network, one data point, and the expected integrand as a function of times."""
    # Gauss–Hermite nodes are exact here: the network is linear in ε, so the integrand is quadratic.
    nodes = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0]).double()] * process.size).reshape(-1, process.size)
    net = Mixture(process, centres=(0.3,), deviations=(0.7,), weights=(1.0,)).network(predict)
    start = process.change.to_x(torch.ones(process.shape(), dtype=torch.float64))

    def expected(times):
        x0 = start.expand(process.shape(len(times)))
        points = [process.noised(x0, times, noise.expand(len(times), -1)) for noise in nodes]
        return sum(process.integrand(predict, net(xt, times), x0, xt, times) for xt in points) / len(nodes)

    return net, start, lambda times: expected(times).detach()


def chain_problem(process, predict):
    logits, start = torch.randn(process.n, process.n, generator=seeded()).double(), torch.tensor(4)

    def net(x, t):
        # Like a trained network, it trusts a token more the earlier it is.
        trust = (x[..., None] == torch.arange(process.n)) * -(t.double()[:, None] / 2).log()
        return logits[x] + trust * (predict == "data")

    def expected(times):
        x0 = start.expand(len(times))
        law, states = process.law(x0, times), [torch.full_like(x0, state) for state in range(process.n)]
        values = torch.stack([process.integrand(predict, net(x, times), x0, x, times) for x in states], 1)
        return torch.where(law > 0, law * values, 0).sum(1)

    return net, start, expected


def estimate_and_truth(name, predict, t_min=None, count=COUNT, **options):
    """A loss per sample, and the time integral that each of them estimates."""
    process = PROCESSES[name]
    net, start, expected = (chain_problem if name in CHAINS else diffusion_problem)(process, predict)
    model = process.compile(predict, t_min=t_min).eval()
    times, weights = time_quadrature(model.t_min, process.horizon)
    weights = weights * options.get("weight", torch.ones_like)(times)
    values = model.loss(net, start.expand(count, *start.shape), reduction="none", **options)
    return values, float(weights @ expected(times))


def assert_unbiased(values, truth):
    error = float(values.std()) / len(values) ** 0.5
    assert error < 0.02 * truth
    assert abs(float(values.mean()) - truth) < 4 * error


@pytest.mark.parametrize(
    ("name", "predict"),
    [
        ("vp", "noise"),
        ("vp_cosine", "velocity"),
        ("vp_piecewise", "score"),
        ("edm", "data"),
        ("rectified_flow", "flow"),
        ("off_centre", "data"),
        ("damped_langevin", "noise"),
        ("gbm_correlated", "score"),
        ("masking", "data"),
        ("masking_short", "log_ratio"),
        ("masking_cosine", "data"),
        ("two_masks", "data"),
        ("uniform", "data"),
        ("uniform", "log_ratio"),
        ("gidd", "data"),
        ("table", "data"),
    ],
)
def test_loss_estimates_the_time_integral(name, predict):
    # The oracle evaluates rates one time at a time for a flow, so it gets fewer samples.
    assert_unbiased(*estimate_and_truth(name, predict, count=COUNT // 3 if predict == "flow" else COUNT))


@pytest.mark.parametrize("name", ["vp", "masking"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"times": Uniform(0, 1)},
        {"times": Uniform(0.1, 1)},
        {"times": Beta(0.7, 1)},
        {"times": Exponential(2)},
        {"weight": lambda t: t**2},
        {"times": Beta(2, 1), "weight": lambda t: 3 * t},
    ],
    ids=["plain", "wider", "exact", "no_quantiles", "unbounded", "weight", "both"],
)
def test_times_are_corrected_for_and_weights_are_not(name, options):
    assert_unbiased(*estimate_and_truth(name, "data", t_min=0.1, **options))


@pytest.mark.parametrize("name", ["vp", "edm", "gbm", "uniform_slow"])
def test_default_times_have_less_variance_than_uniform_ones(name):
    process = PROCESSES[name]
    t_min = 1e-3 * process.horizon
    default, _ = estimate_and_truth(name, "data", t_min)
    flat, _ = estimate_and_truth(name, "data", t_min, times=Uniform(t_min, process.horizon))
    assert default.var() < 0.7 * flat.var()


def seen_times(model, batch, seed):
    seen = []
    model.loss(lambda x, t: seen.append(t) or x, torch.zeros(batch), generator=seeded(seed))
    return seen[0]


def test_times_are_stratified_and_every_position_has_the_full_law():
    model = DIFFUSIONS["vp"].compile().eval()
    fine = seen_times(model, 4096, 0).sort().values
    assert model.t_min <= fine[0] < fine[-1] <= 1
    levels = torch.stack([torch.searchsorted(fine, seen_times(model, 8, seed)) / 4096 for seed in range(200)])
    assert (levels.sort(1).values.diff(dim=1) - 1 / 8).abs().max() < 0.002
    assert (levels.mean(0) - 0.5).abs().max() < 0.08


def test_flat_logits_cost_the_log_of_the_vocabulary_under_masking():
    model = masking(n=5, mask=4).compile(t_min=0)
    loss = model.loss(lambda x, t: torch.zeros(*x.shape, 5), torch.randint(4, (4096, 64)))
    assert loss.item() == pytest.approx(math.log(4), rel=0.01)


@pytest.mark.parametrize("name", ["vp", "uniform_slow"])
def test_the_mean_is_over_modelled_sites(name):
    process = PROCESSES[name]
    net, start, expected = (chain_problem if name in CHAINS else diffusion_problem)(process, "data")
    times, weights = time_quadrature(0.05, 1)
    mask = torch.rand(20_000, 3) < torch.tensor([0.1, 0.5, 0.9])

    def sitewise(x, t):
        return torch.stack([net(column, t) for column in x.T], 1)

    loss = process.compile("data", t_min=0.05).loss(sitewise, start.expand(mask.shape), mask=mask)
    assert loss.item() == pytest.approx(float(weights @ expected(times)), rel=0.05)


@pytest.mark.parametrize(
    ("name", "predict"),
    [("vp", "velocity"), ("gbm_correlated", "score"), ("non_commuting", "flow"), ("gidd", "data")],
)
def test_a_drawn_state_is_scored_as_a_given_one_would_be(name, predict):
    process, seen = PROCESSES[name], []
    times = torch.tensor([0.01, 0.5, 0.9], dtype=torch.float64)
    model, (out, x0, _) = process.compile(predict), process.example(predict, (3, 20), times)
    values = model.loss(lambda x, t: seen.append(x) or out, x0, t=times, reduction="none")
    assert_close(values, process.integrand(predict, out, x0, seen[0], times), 1e-6, 1e-8)


@pytest.mark.parametrize("name", ["gbm_correlated", "gidd"])
def test_reductions_agree(name):
    process = PROCESSES[name]
    model, (out, x0, _) = process.compile(), process.example("data", (4, 3, 5), 0.5)
    mask = torch.rand(4, 3, 5) < 0.6
    found = {
        reduction: value_and_gradient(
            lambda o, r=reduction: model(lambda x, t: o, x0, mask=mask, reduction=r, generator=seeded()), out
        )
        for reduction in ("none", "sum", "mean")
    }
    values, gradient = found["none"]
    assert values.shape == mask.shape
    assert (values[~mask] == 0).all()
    for reduction, count in (("sum", 1), ("mean", mask.sum())):
        assert_close(found[reduction][0], values.sum() / count, 1e-12)
        assert_close(found[reduction][1], gradient / count, 1e-12, 1e-14)


def test_prompt_and_padding_are_neither_noised_nor_scored(target):
    model, device = masking(n=5, mask=4).compile(backend=target.backend), target.device
    x0, xt = (torch.tensor([row], device=device) for row in ([0, 1, 2, 3, -100, 4], [0, 1, 4, 4, -100, 4]))
    mask, out = torch.tensor([[0, 0, 1, 1, 0, 0]]).bool(), torch.zeros(1, 6, 5, device=device)
    out[:, 4:] = math.nan

    def loss(mask, reduction):
        return value_and_gradient(
            lambda o: model.loss(lambda x, t: o, x0, t=0.5, xt=xt, mask=mask, reduction=reduction), out
        )

    value, gradient = loss(mask, "sum")
    assert value.item() == pytest.approx(4 * math.log(4), rel=1e-6)
    assert (gradient.cpu()[~mask] == 0).all()
    assert_close(gradient[0, 2], [0.5, 0.5, -1.5, 0.5, 0], 1e-6)
    assert not any(part.any() for part in loss(torch.zeros_like(mask), "mean"))
    seen = []
    model.loss(lambda x, t: seen.append(x) or out, x0, t=1.0, mask=mask)
    assert torch.equal(seen[0], xt)


def test_padding_may_hold_nan_in_a_diffusion(target):
    model, seen = DIFFUSIONS["gbm"].compile(backend=target.backend), []
    x0 = torch.tensor([[1.5, math.nan, -1, 2]] * 2, device=target.device)
    mask = torch.tensor([True, False, False, True])
    value, gradient = value_and_gradient(lambda o: model.loss(lambda x, t: seen.append(x) or o, x0, mask=mask), x0)
    assert 0 < value < math.inf
    assert torch.equal(gradient.cpu().nan_to_num(0) != 0, mask.expand(2, 4))
    assert gradient.isfinite().all()
    torch.testing.assert_close(seen[0][:, 1:3], x0[:, 1:3], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["vp", "masking"])
def test_the_gradient_does_not_depend_on_how_a_batch_is_split(target, name):
    process, times = PROCESSES[name], torch.tensor([0.3, 0.8])
    model = process.compile(backend=target.backend)
    out, x0, xt = (part.to(target.device) for part in process.example("data", (2, 8), times))
    mask = torch.arange(8) < torch.tensor([[1], [7]])

    def gradient(*parts):
        def loss(o, i):
            return model.loss(lambda x, t: o[i], x0[i], t=times[i], xt=xt[i], mask=mask[i], reduction="sum")

        return value_and_gradient(lambda o: sum(loss(o, part) for part in parts), out)[1]

    whole = gradient(slice(2))
    assert whole.any()
    assert_close(gradient(slice(1), slice(1, 2)), whole, 1e-12)


@pytest.mark.parametrize("name", ["vp", "uniform"])
def test_upstream_weights_reach_each_site(target, name):
    process, upstream = PROCESSES[name], torch.tensor([[0, 1, 2, 0.5]])
    model = process.compile("data", target.backend)
    out, x0, xt = (x.float() if x.is_floating_point() else x for x in process.example("data", (1, 4), 0.5))
    expected = value_and_gradient(lambda o: process.integrand("data", o, x0, xt, 0.5), out.double(), upstream)
    given = [part.to(target.device, copy=True) for part in (out, x0, xt, upstream)]
    found = value_and_gradient(
        lambda o: model.loss(lambda x, t: o, given[1], t=0.5, xt=given[2], reduction="none"), given[0], given[3]
    )
    assert_close(found[1], expected[1], 1e-5, 1e-6)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(given, (out, x0, xt, upstream), strict=True))


@pytest.mark.parametrize("name", ["vp", "masking"])
def test_repeated_and_scaled_backward_passes(target, name):
    process = PROCESSES[name]
    out, x0, xt = process.example("data", (3, 8), 0.5)
    expected = value_and_gradient(lambda o: process.integrand("data", o, x0, xt, 0.5).mean(), out)[1]
    out, x0, xt = out.to(target.device).requires_grad_(), x0.to(target.device), xt.to(target.device)
    loss, total = process.compile("data", target.backend).loss(lambda x, t: out, x0, t=0.5, xt=xt), 0
    for scale in (1, 1, -2.5, 0, 1):
        (scale * loss).backward(retain_graph=True)
        total += scale
        assert_close(out.grad, total * expected, 1e-7, 1e-9)


def test_a_loss_scale_saves_a_float16_gradient_from_underflow():
    model, x0 = DIFFUSIONS["vp"].compile(), torch.zeros(4, 8)
    out, scale = torch.randn(4, 8).half(), torch.tensor(2.0**24)

    def gradient(out):
        options = {"weight": lambda t: 1e-9, "t": 0.5, "xt": x0}
        return value_and_gradient(lambda o: model.loss(lambda x, t: o, x0, **options), out, scale)[1]

    assert_close(gradient(out), gradient(out.double()), 1e-3, 1e-5)


@pytest.mark.parametrize(("name", "predict"), [("vp", "noise"), ("vp", "data"), ("gbm_correlated", "score")])
def test_an_encoder_gets_its_gradient_through_the_data(name, predict):
    process = DIFFUSIONS[name]
    model, x0 = process.compile(predict, "numba"), process.example(predict, (3, 2), 0.5)[1]
    mask = torch.tensor([[1, 1], [1, 0], [0, 1]]).bool()

    def loss(x):
        return model.loss(lambda xt, t: xt.atan(), x, mask=mask, generator=seeded())

    assert torch.autograd.gradcheck(loss, x0.requires_grad_())


def test_a_learned_weight_gets_its_gradient():
    model, x0 = DIFFUSIONS["vp"].compile(), torch.randn(4, 3, dtype=torch.float64)

    def loss(slope):
        return model.loss(lambda x, t: slope * x, x0, weight=lambda t: (slope * t).exp(), generator=seeded())

    assert torch.autograd.gradcheck(loss, torch.tensor(0.7, dtype=torch.float64, requires_grad=True))


def test_gradient_descent_finds_the_data_law_under_masking():
    process = CHAINS["masking"]
    model, data, logits = process.compile(), Joint(process), torch.zeros(6, requires_grad=True)
    optimiser = torch.optim.Adam([logits])
    for rate in np.geomspace(0.3, 0.005, 120):
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        model.loss(lambda x, t: logits.expand(*x.shape, 6), data.draw(2048)).backward()
        optimiser.step()
    assert (logits[:5].softmax(0) - data.law[:5]).abs().sum() / 2 < 0.02
