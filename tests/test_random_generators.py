"""A generator built at random has its oracle's law, and trains and samples. With a fault in it, it is refused.

DMMC_SEEDS=first:stop runs other seeds.
"""

import os

import numpy as np
import pytest
import torch
from oracles.checks import assert_frequencies, ks_limit
from oracles.random_generators import random_hops, random_motion, spoiled
from scipy import stats

import dmmc

COUNT, TIME = 3000, 0.5
each_seed = pytest.mark.parametrize("seed", range(*map(int, os.environ.get("DMMC_SEEDS", "18:25").split(":"))))


def assert_trains_and_samples(model, x0):
    weight, columns = torch.ones((), requires_grad=True), len(model.site.moves) or model.site.states

    def net(x, t):
        out = weight * x.sin() / 4
        if model.predict == "potential":
            return out.view(len(x), -1).sum(1)
        return out[..., None].expand(*x.shape, columns) if columns else out

    loss = model.calibrate(x0).loss(net, x0, t=0.02)
    assert loss.isfinite() and torch.autograd.grad(loss, weight)[0].isfinite()
    model.corrupt(model.sample(net, x0.shape, steps=[0.02, 0.015, 0.01]), 0.0)  # refuses a state outside the space


@each_seed
def test_a_continuous_process(seed):
    motion = random_motion(seed)
    model = dmmc.compile(dmmc.Generator(motion.space, **motion.terms()), backend="torch")
    x0 = torch.tensor(motion.start).expand(COUNT, -1).squeeze(1)
    found, expected = model.corrupt(x0, TIME).view(COUNT, -1).numpy(), motion.simulated(TIME, COUNT)
    size = found.shape[1]
    for direction in (*np.eye(size), np.resize([1, -0.7, 0.3], size)):
        assert stats.ks_2samp(found @ direction, expected @ direction, method="asymp").statistic < ks_limit(COUNT / 2)
    assert_trains_and_samples(model, x0[:16])


@each_seed
def test_a_chain(seed):
    hops = random_hops(seed)
    model, x0 = dmmc.compile(dmmc.Generator(hops.space, **hops.terms()), backend="torch"), torch.ones(COUNT).long()
    expected, time = hops.law(1, TIME), torch.tensor([TIME], dtype=torch.float64)
    found = model.log_transition(torch.arange(hops.size)[None], x0[None, : hops.size], time).exp()
    np.testing.assert_allclose(found[0], expected, rtol=1e-6, atol=1e-8)
    assert_frequencies(model.corrupt(x0, TIME), expected)
    assert_trains_and_samples(model, x0[:16])


@each_seed
@pytest.mark.parametrize("build", [random_motion, random_hops])
def test_a_fault_is_refused(build, seed):
    process = build(seed)
    for number in range(3):
        terms, message = spoiled(process, (seed, number))
        with pytest.raises(dmmc.Error, match=message):
            dmmc.compile(dmmc.Generator(process.space, **terms))
