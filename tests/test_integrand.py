"""The incoming form and its gradient, for every prediction, against float64 autograd."""

import math

import pytest
import torch
from oracles.checks import assert_close, value_and_gradient
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES, chain, masking, uniform, with_predictions

import dmmc

FRACTIONS = torch.tensor([1e-4, 0.02, 0.35, 0.6, 0.97], dtype=torch.float64)


def check(process, predict, model, out, x0, xt, times, rtol, device="cpu"):
    upstream = torch.rand(model.log_transition(xt.to(device), x0.to(device), times).shape)
    expected = value_and_gradient(lambda o: process.integrand(predict, o, x0, xt, times), out.double(), upstream)
    found = value_and_gradient(
        lambda o: model.integrand(o, x0.to(device), xt.to(device), times), out.to(device), upstream
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, rtol, rtol / 10)


@pytest.mark.parametrize(("name", "predict"), with_predictions(PROCESSES))
@pytest.mark.thinned
def test_value_and_gradient(name, predict):
    process = PROCESSES[name]
    times = process.horizon * FRACTIONS
    check(process, predict, process.compile(predict), *process.example(predict, (5, 24), times), times, 1e-5)


@pytest.mark.parametrize(("name", "predict"), with_predictions(CHAINS))
def test_float32_logits_at_the_ends_of_the_time_range(name, predict):
    process = CHAINS[name]
    model = process.compile(predict)
    times = torch.tensor([model.t_min, process.horizon * (0.9999 if process.singular else 1)]).double()
    out, x0, xt = process.example(predict, (2, 40), times)
    check(process, predict, model, out.float(), x0, xt, times, 1e-4)


@pytest.mark.parametrize("name", ["masking", "absorbing_data", "uniform", "gidd", "table"])
def test_confident_logits(name):
    process = CHAINS[name]
    out, x0, xt = process.example("data", (5, 40), FRACTIONS)
    check(process, "data", process.compile(), (40 * out + 300).float(), x0, xt, FRACTIONS, 1e-4)


@pytest.mark.parametrize("name", ["masking", "absorbing_data", "uniform", "gidd", "table"])
def test_logits_of_minus_infinity_rule_a_state_out(name):
    process = CHAINS[name]
    out, x0, xt = process.example("data", (5, 40), FRACTIONS)
    out[(torch.rand(out.shape) < 0.5) & (torch.arange(6) != x0[..., None])] = -math.inf
    check(process, "data", process.compile(), out.float(), x0, xt, FRACTIONS, 1e-4)


@pytest.mark.parametrize(("name", "predict"), with_predictions(["vp", "gbm_correlated", "damped_langevin"]))
def test_the_true_output_costs_nothing(name, predict):
    process = DIFFUSIONS[name]
    _, x0, xt = process.example(predict, (3, 8), 0.1)
    out = process.output(predict, process.change.to_z(process.flat(x0)), process.noise(xt, x0, 0.1), xt, 0.1)
    values = process.compile(predict).integrand(out, x0, xt, 0.1)
    assert ((values >= 0) & (values < 1e-12)).all()


@pytest.mark.parametrize(("name", "predict"), with_predictions(["masking", "uniform", "gidd", "table"]))
def test_the_true_output_costs_nothing_on_a_chain(name, predict):
    process = CHAINS[name]
    _, x0, xt = process.example(predict, (3, 40), 0.5)
    law = process.law(x0, 0.5 if predict == "log_ratio" else 0)
    out = (law / law.gather(-1, xt[..., None]) if predict == "log_ratio" else law.round()).log()
    values, gradient = value_and_gradient(lambda o: process.compile(predict).integrand(o, x0, xt, 0.5), out)
    assert ((values >= 0) & (values < 1e-10)).all()
    assert gradient.abs().max() < 1e-7


@pytest.mark.parametrize("name", ["masking_with_padding", "two_masks", "gidd"])
def test_logits_of_reserved_states_are_ignored(name):
    process, model = CHAINS[name], CHAINS[name].compile()
    out, x0, xt = process.example("data", (2, 30), 0.5)
    expected = value_and_gradient(lambda o: model.integrand(o, x0, xt, 0.5), out)
    for junk in (1e30, math.inf, math.nan):
        out[..., ~process.is_data] = junk
        found = value_and_gradient(lambda o: model.integrand(o, x0, xt, 0.5), out)
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("predict", ["data", "log_ratio"])
def test_small_noise_on_a_large_vocabulary_does_not_cancel(target, predict):
    n, noise = 50257, 1e-3
    time = math.log((noise + 1e-4) / 1e-4) / math.log(2e5)
    rate, alpha, mass = (noise + 1e-4) * math.log(2e5) / n, math.exp(-noise), -math.expm1(-noise) / n
    ratio = mass / (alpha + mass)
    assert ratio == pytest.approx(1.99077e-8, rel=1e-5)

    def oracle(out):
        estimate = out.exp()
        if predict == "data":
            belief = out.softmax(-1)
            estimate = belief[..., :1] * ratio + (1 - belief[..., :1]) + alpha * belief / mass
        return rate * (estimate - ratio + ratio * (ratio / estimate).log())[..., 1:].sum(-1)

    # A network that is nearly right, so that the loss is a small difference of larger terms.
    out = torch.randn(3, 1, n) / 2 + (math.log(ratio) if predict == "log_ratio" else -29)
    out[..., 0] = 0
    model, x0 = uniform(n).compile(predict, target.backend), torch.zeros(3, 1, dtype=torch.int64)
    x0 = x0.to(target.device)
    found = value_and_gradient(lambda o: model.integrand(o, x0, x0, time), out.to(target.device))
    expected = value_and_gradient(oracle, out.double())
    assert_close(found[0], expected[0], 1e-4)
    assert_close(found[1][..., 0], expected[1][..., 0], 1e-4)
    assert_close(found[1][..., 1:], expected[1][..., 1:], 1e-4, 1e-5)
    logs = model.log_transition(torch.cat([x0 + 1, x0], 1), x0.expand(3, 2), time)
    assert (logs[0, 0] - logs[0, 1]).exp().item() == pytest.approx(1.99077e-8, rel=1e-5)


def test_a_target_too_rare_for_float32_has_a_finite_cost():
    weights, times = [1, 2, 1e-42, 3], FRACTIONS[2:4]
    process = chain(lambda y: dmmc.Table("pi", weights)[y], lambda s: weights, n=4)
    out, x0, xt = torch.randn(2, 2, 4), torch.tensor([[0, 1]] * 2), torch.tensor([[0, 3]] * 2)
    check(process, "log_ratio", process.compile("log_ratio"), out, x0, xt, times, 1e-4)


def test_masking_is_a_weighted_cross_entropy_on_a_large_vocabulary():
    n = 256_000
    out, x0 = 3 * torch.randn(2, 2, n), torch.tensor([[0, n - 2], [77, 5]])
    xt, times = torch.tensor([[n - 1, n - 1], [77, n - 1]]), torch.tensor([0.25, 0.5])

    def oracle(o):
        return -o[..., :-1].log_softmax(-1).gather(-1, x0[..., None])[..., 0] * (xt != x0) / times[:, None]

    model = masking(n=n, mask=n - 1).compile(backend="numba")
    found = value_and_gradient(lambda o: model.integrand(o, x0, xt, times), out)
    for ours, theirs in zip(found, value_and_gradient(oracle, out.double()), strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize(("name", "predict"), with_predictions(["gbm", "jordan_block", "masking", "gidd"]))
def test_second_derivatives(name, predict):
    process = PROCESSES[name]
    model, (out, x0, xt) = process.compile(predict), process.example(predict, (2, 12), 0.4)
    direction = torch.randn_like(out)

    def curvature(function):
        return torch.autograd.functional.vhp(function, out, direction)[1]

    expected = curvature(lambda o: process.integrand(predict, o, x0, xt, 0.4).sum())
    assert_close(curvature(lambda o: model.integrand(o, x0, xt, 0.4).sum()), expected, 1e-6, 1e-8)
    found = curvature(lambda o: model.loss(lambda x, t: o, x0, t=0.4, xt=xt, reduction="sum"))
    assert_close(found, expected, 1e-6, 1e-8)


@pytest.mark.parametrize(("name", "predict"), with_predictions(["vp", "gbm_correlated"]))
def test_gradient_to_the_data(name, predict):
    process = DIFFUSIONS[name]
    model, (out, x0, xt) = process.compile(predict, "numba"), process.example(predict, (2, 3), 0.4)
    found = value_and_gradient(lambda x: model.integrand(out, x, xt, 0.4), x0)[1]
    expected = value_and_gradient(lambda x: process.integrand(predict, out, x, xt, 0.4), x0)[1]
    assert_close(found, expected, 1e-6, 1e-8)
