"""`Model.step` against the backward triplet, and against Bayes' rule where one step is exact."""

import pytest
import torch
from oracles.chain import Joint
from oracles.checks import assert_close, assert_frequencies, assert_standard_normal, seeded
from oracles.diffusion import derivatives
from oracles.processes import CHAINS, DIFFUSIONS, masking, with_predictions

COUNT = 20_000


def repeated(x, count=COUNT):
    return x.expand(count, *x.shape[1:])


def backward_triplet(process, predict, out, xt, t):
    """b̄ = −b + D ∇log φ + ∇·D and D̄ = D, at one site."""
    x = process.flat(xt)
    drift, diffusion = (part[0, 0] for part in process.drift_and_diffusion(x, t))
    slopes = torch.autograd.functional.jacobian(lambda x: process.drift_and_diffusion(x, t)[1][0, 0], x)
    score = process.score(predict, out, xt, t)[0, 0]
    return -drift + diffusion @ score + torch.einsum("ijj->i", slopes[:, :, 0, 0]), diffusion


@pytest.mark.parametrize(("name", "predict"), with_predictions(DIFFUSIONS))
@pytest.mark.thinned
def test_a_short_step_follows_the_backward_triplet(name, predict):
    process = DIFFUSIONS[name]
    t, h = 0.37 * process.horizon, 2e-5 * process.horizon
    model, (out, _, xt) = process.compile(predict), process.example(predict, (1, 1), t)
    drift, diffusion = backward_triplet(process, predict, out, xt, t)
    # Itô's formula carries the triplet to z, where a step is linear in its noise.
    to_z = process.change.to_z
    first, second = (part[0, 0].detach() for part in derivatives(to_z, process.flat(xt)))
    drift, diffusion = first * drift + second * diffusion.diagonal() / 2, first[:, None] * diffusion * first
    long, short = (
        process.flat(to_z(model.step(repeated(out), repeated(xt), t, t - size, generator=seeded())) - to_z(xt))[:, 0]
        for size in (h, h / 4)
    )
    # Both steps have the same noise, which grows as √h and so cancels here.
    assert_close([((long - 2 * short).mean(0) * 2 / h).tolist()], drift[None], 0, 0.03)
    assert_close((long.T @ long / (COUNT * h))[None], diffusion[None], 0, 0.05)


@pytest.mark.parametrize(("name", "predict"), with_predictions(["vp", "rectified_flow", "non_commuting", "gbm"]))
def test_one_long_step_is_exact_when_the_start_is_known(name, predict):
    process, t, s = DIFFUSIONS[name], 0.9, 0.2
    model, x0 = process.compile(predict), repeated(process.example(predict, (1, 1), t)[1])
    noise = torch.randn(x0.shape, dtype=torch.float64)
    xt = process.noised(x0, t, noise)
    out = process.output(predict, process.change.to_z(process.flat(x0)), process.flat(noise), xt, t)
    assert_standard_normal(process.noise(model.step(out, xt, t, s), x0, s)[:, 0])
    assert_close(model.step(out, xt, t, 0), x0, 1e-5)


@pytest.mark.parametrize(("name", "predict"), with_predictions(CHAINS))
def test_a_short_step_jumps_at_the_backward_rates(name, predict):
    process = CHAINS[name]
    t, model = 0.55 * process.horizon, process.compile(predict)
    out = torch.randn(1, process.n, dtype=torch.float64) / 2
    for xt in (process.transition(t)[0, process.is_data].sum(0) > 0).nonzero()[[1, -1]]:
        rates = (process.ratios(predict, out, xt, t) * process.incoming_rates(xt, t))[0]
        h = min(0.02 / (float(rates.sum()) + 1e-9), 0.005)
        law = (h * rates).index_put((xt,), 1 - h * rates.sum())
        assert_frequencies(model.step(repeated(out.float(), 100_000), repeated(xt, 100_000), t, t - h), law)


@pytest.mark.parametrize(("name", "predict"), with_predictions(CHAINS))
def test_one_long_step_is_exact_for_a_single_site(name, predict):
    process = CHAINS[name]
    t, model, data = 0.8 * process.horizon, process.compile(predict), Joint(process)
    xt = torch.multinomial(data.law @ process.transition(t)[0], COUNT, replacement=True)[:, None]
    out = data.network(predict)(xt, t)
    for s in (0.3 * process.horizon, 0):
        assert_frequencies(model.step(out, xt, t, s), data.law @ process.transition(s)[0])


def test_each_sample_steps_between_its_own_times():
    model, xt = CHAINS["masking"].compile(), torch.full((3, COUNT), 5)
    t, s = torch.tensor([1, 0.8, 0.3]), torch.tensor([0.5, 0.2, 0])
    for row, left in zip(model.step(torch.zeros(3, COUNT, 6), xt, t, s), (s / t).tolist(), strict=True):
        assert_frequencies(row, [(1 - left) / 5] * 5 + [left])


@pytest.mark.parametrize("name", ["gbm_correlated", "masking"])
def test_sites_outside_the_mask_stay(name):
    process = (DIFFUSIONS | CHAINS)[name]
    out, _, xt = process.example("data", (4, 50), 0.9)
    mask = torch.rand(4, 50) < 0.5
    xs = process.compile().step(out, xt, 0.9, 0.1, mask=mask)
    assert torch.equal(xs[~mask], xt[~mask])
    assert not torch.equal(xs[mask], xt[mask])


def test_rare_tokens_are_drawn_as_often_as_they_should_be(target):
    # The tail's share is raised to match the draws that each back end can afford, keeping its tiny terms.
    affordable = {("numba", "cpu"): (20_000, 0.001), ("triton", "cuda"): (10**6, 0.001), ("triton", "cpu"): (24, 0.6)}
    draws, tail = affordable.get(target, (240, 0.1))
    n, chunk = 50_002, min(draws, 1000)
    out = torch.full((chunk, n), tail / 50_000, device=target.device)
    out[:, 0] = 1 - tail
    model, xt = masking(n=n, mask=n - 1).compile(backend=target.backend), torch.full((chunk,), n - 1)
    out, xt = out.log_(), xt.to(target.device)
    drawn = torch.cat([model.step(out, xt, 1, 0) for _ in range(draws // chunk)])
    assert_frequencies((drawn + 24_999) // 25_000, [1 - tail, tail / 2, tail / 2])
