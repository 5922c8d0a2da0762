"""Faults that are common in diffusion libraries, each ruled out for every kind of transition law."""

import functools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.catalogue import CATALOGUE
from oracles.checks import assert_close, seeded, value_and_gradient

import dmmc
from dmmc import Generator, processes
from dmmc.runtime.support import for_torch

R, V = dmmc.Real(), dmmc.Finite(5, reserved=[4])
# Each of these shares its kind of law with another.
ALIKE = {"sub_variance_preserving", "variance_exploding", "edm", "uniform"}
# A declaration, and one state of its space.
LAWS = {
    name: (functools.partial(getattr(processes, name), **arguments), state)
    for name, (arguments, state, *_) in CATALOGUE.items()
    if name not in ALIKE
} | {
    "wide": (lambda: processes.geometric_brownian(np.eye(20) + 0.02), [1.5] * 20),
    "dense_mask": (lambda: Generator(V, jump=(1 + V.x) * sp.KroneckerDelta(V.y, 4) / (1 - dmmc.t)), 2),
    "simulated": (lambda: Generator(R, -sp.tanh(R.x), 1), 0.5),
    "rejection": (lambda: Generator(R, jump=2 * sp.exp(-((R.y - R.x) ** 2)) / (1 + R.y**2)), 0.5),
}
each_law = pytest.mark.parametrize("name", LAWS)


def states(name, *sites):
    state = torch.tensor(LAWS[name][1])
    return state.expand(*sites, *state.shape).clone()


@functools.cache
def compiled(name, backend="torch"):
    return dmmc.compile(LAWS[name][0](), backend=backend).calibrate(states(name, 32)).eval()


def network(model, weight=1.0):
    """Bounded, and finite whatever the padding holds. `weight` is a number, or has one entry per site."""
    columns = len(model.site.moves) or model.site.states

    def net(x, t):
        waves = (2 * math.pi * x.nan_to_num(0, 0, 0) + 1).cos().double()
        if columns:
            waves = waves[..., None] * torch.arange(1, columns + 1).cos()
        waves = (waves.reshape(*x.shape[:2], -1) * torch.as_tensor(weight)[..., None]).view(waves.shape).float()
        return waves.flatten(1).sum(1) if model.predict == "potential" else waves

    return net


def step(model, xt, later, earlier, **options):
    net = network(model)
    return model.step(net if model.predict == "potential" else net(xt, None), xt, later, earlier, **options)


def assert_inside(model, x):
    site = model.site
    assert x.isfinite().all()
    if site.states:
        assert 0 <= x.min() and x.max() < site.states
    elif site.period:
        assert 0 <= x.min() and x.max() < site.period
    else:
        assert site.lower < x.min() and x.max() <= site.upper


def every_draw(name, batch, generator):
    model, x0 = compiled(name), states(name, batch, 3)
    xt = model.corrupt(x0, 0.2, generator=generator())
    return (
        xt,
        step(model, xt, 0.2, 0.1, generator=generator()),
        model.loss(network(model), x0, reduction="none", generator=generator()),
        model.sample(network(model), x0.shape, steps=[0.2, 0.19, 0.18], generator=generator()),
    )


@each_law
def test_a_given_generator_is_the_only_source_of_randomness(name):
    compiled(name)
    results = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        results.append(every_draw(name, 4, seeded))
        assert torch.equal(torch.get_rng_state(), before)
    assert all(map(torch.equal, *results))


@each_law
def test_with_a_generator_each_no_sample_depends_on_its_batch(name):
    together = every_draw(name, 2, lambda: [seeded(0), seeded(1)])
    apart = [every_draw(name, 1, lambda seed=seed: [seeded(seed)]) for seed in (0, 1)]
    for whole, *parts in zip(together, *apart, strict=True):
        # A matrix product rounds differently at another size.
        torch.testing.assert_close(whole, torch.cat(parts), **({"rtol": 1e-5, "atol": 1e-5} if name == "wide" else {}))


@each_law
def test_extreme_random_words_keep_states_in_their_space(name, monkeypatch):
    model, philox = compiled(name), for_torch.philox

    def often_extreme(*arguments):
        words = philox(*arguments)
        # Neighbouring words make one uniform number, so they go to an extreme together.
        kinds = [words[0] % 4] * 2 + [words[2] % 4] * 2
        return [torch.where(kind < 2, kind * (2**32 - 1), word) for kind, word in zip(kinds, words, strict=True)]

    monkeypatch.setattr(for_torch, "philox", often_extreme)
    x0 = states(name, 100, 2)
    xt = model.corrupt(x0, 0.1)
    assert_inside(model, xt)
    assert not model.has_density or (model.log_transition(xt, x0, 0.1) > -math.inf).all()
    assert_inside(model, step(model, xt, 0.1, 0.099))
    assert model.loss(network(model), x0).isfinite()


@each_law
def test_padding_is_neither_noised_nor_scored(name):
    model, clean, mask = compiled(name), states(name, 3, 4), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1], [0] * 4]).bool()
    x0 = clean.clone()
    x0[~mask] = -100 if model.site.states else math.nan

    def loss(x0, mask, reduction):
        weight = torch.ones(4, dtype=torch.float64)
        options = {"mask": mask, "reduction": reduction, "generator": seeded()}
        return value_and_gradient(lambda w: model.loss(network(model, w), x0, **options), weight)

    values, gradient = loss(x0, mask, "none")
    assert values.isfinite().all() and gradient.isfinite().all() and not values[~mask].any()
    torch.testing.assert_close(values, loss(clean, mask, "none")[0], rtol=1e-3, atol=1e-3)
    assert not any(part.any() for part in loss(x0, torch.zeros_like(mask), "mean"))
    samples = model.sample(network(model), x0.shape, known=x0, mask=mask, steps=[0.2, 0.19, 0.18])
    assert_inside(model, samples[mask])
    torch.testing.assert_close(samples[~mask], x0[~mask], rtol=0, atol=0, equal_nan=True)


@each_law
def test_gradients_add_up_over_a_split_batch_and_follow_each_sites_weight(name):
    model, x0, times = compiled(name), states(name, 2, 8), torch.tensor([0.4, 0.9])
    mask, xt = torch.arange(8) < torch.tensor([[1], [7]]), model.corrupt(x0, times)
    given = [part.clone() for part in (x0, xt, times, mask)]

    def loss(weight, rows, reduction):
        options = {"t": times[rows], "xt": xt[rows], "mask": mask[rows], "generator": [seeded(0), seeded(1)][rows]}
        return model.loss(network(model, weight), x0[rows], reduction=reduction, **options)

    def gradient(rows, reduction="sum", upstream=None):
        return value_and_gradient(lambda w: loss(w, rows, reduction), torch.ones(8).double(), upstream)[1][None]

    first, second = gradient(slice(1)), gradient(slice(1, 2))
    assert second.any()
    assert_close(gradient(slice(2)), first + second, 1e-4, 1e-5)
    assert_close(
        gradient(slice(2), "none", torch.tensor([[2], [0.5]]).expand(2, 8)), 2 * first + second / 2, 1e-4, 1e-5
    )
    assert all(map(torch.equal, given, (x0, xt, times, mask)))


@each_law
def test_float32_keeps_its_digits_at_both_ends_of_time(name):
    model, x0 = compiled(name), states(name, 2, 16)
    times = torch.tensor([model.t_min, 0.999 * model.horizon], dtype=torch.float64)
    xt = model.corrupt(x0, times)

    def loss(cast):
        def net(x, t):
            return cast(network(model)(x, t))

        return model.loss(net, cast(x0), t=times, xt=cast(xt), reduction="none", generator=seeded())

    found, expected = loss(lambda x: x), loss(lambda x: x.double() if x.is_floating_point() else x)
    assert expected.isfinite().all()
    assert_close(found, expected, 1e-3, 1e-3)


@each_law
def test_sampling_from_the_horizon_ends_in_the_space_and_off_reserved_states(name):
    model = compiled(name)
    samples = model.sample(network(model), states(name, 16, 2).shape, steps=8)
    assert_inside(model, samples)
    assert not torch.isin(samples, torch.tensor(model.site.reserved)).any()


@each_law
def test_bad_input_is_refused(name):
    model, x0 = compiled(name), states(name, 2, 3)
    site, net, xt = model.site, network(model), model.corrupt(x0, 0.2)
    outside = [-1, 2**40] if site.states else [math.nan, math.inf]
    outside += [-0.5] * (site.lower == 0 or bool(site.period)) + [1.5] * (site.is_bounded or bool(site.period))
    for value in outside:
        bad, bad_xt = x0.clone(), xt.clone()
        bad[1, 2] = bad_xt[1, 2] = value
        for call in (
            functools.partial(model.corrupt, bad, 0.2),
            functools.partial(model.loss, net, bad),
            functools.partial(model.loss, net, x0, t=0.2, xt=bad_xt),
            functools.partial(step, model, bad_xt, 0.2, 0.1),
        ):
            with pytest.raises(dmmc.Error, match="at index"):
                call()
    for time in (-0.1, 1.01 * model.horizon, math.nan):
        for call in (
            functools.partial(model.corrupt, x0, time),
            functools.partial(model.loss, net, x0, t=time, xt=xt),
            functools.partial(step, model, xt, time, 0.0),
        ):
            with pytest.raises(dmmc.Error, match=r"time|above 0"):
                call()
    with pytest.raises(dmmc.Error, match=r"dequantisation|integers"):
        model.loss(net, x0.float() if site.states else x0.long())
    with pytest.raises(dmmc.Error, match="must have shape"):
        model.loss(lambda x, t: net(x, t)[..., None, None], x0)
    with pytest.raises(dmmc.Error, match=r"(?i)nan|not usable|not finite"):
        model.sample(lambda x, t: net(x, t) * math.nan, x0.shape, steps=2)
    with pytest.raises(dmmc.Error, match="predict="):
        dmmc.compile(LAWS[name][0](), "noise" if site.states else "log_ratio")


@pytest.mark.parametrize("name", ["geometric_brownian", "jacobi", "ordinal", "blackout", "jump_diffusion"])
def test_every_back_end_refuses_a_bad_state_and_a_bad_time(name, target):
    model, x0 = dmmc.compile(LAWS[name][0](), backend=target.backend), states(name, 24).to(target.device)
    x0 = x0 if model.site.states else x0.double()
    with pytest.raises(dmmc.Error, match="outside the time range"):
        model.corrupt(x0, 2 * model.horizon)
    x0[17] = -(2**40) if model.site.states else math.nan
    with pytest.raises(dmmc.Error, match=r"at index \[17"):
        model.corrupt(x0, 0.1)
