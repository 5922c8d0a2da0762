"""The counter-based random numbers of each back end, and the seeds that they start from."""

import json
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import seeded
from oracles.processes import CHAINS, PROCESSES
from scipy import stats

import dmmc
from dmmc.runtime.support import for_torch, numba_random

ALL_ONES = 2**32 - 1
# Philox 4×32-7 of a zero counter under a zero key, from Random123's known-answer tests.
KNOWN_ANSWER = [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


@numba.njit
def numba_words(seed, stream, index):
    return numba_random.philox(seed, stream, index)


@numba.njit
def numba_pair(first, second, like):
    return numba_random.normal_pair(np.uint32(first), np.uint32(second), like)


def test_philox_gives_its_published_answer():
    assert [int(word) for word in for_torch.philox(torch.tensor(0), 0, torch.tensor([0]))] == KNOWN_ANSWER
    assert list(numba_words(0, 0, 0)) == KNOWN_ANSWER


def test_counters_and_seeds_use_all_64_bits():
    arguments = [(seed, index) for seed in (1, 1 + 2**32, -5) for index in (3, 3 + 2**32)]
    words = [tuple(map(int, for_torch.philox(torch.tensor(s), 2, torch.tensor([i])))) for s, i in arguments]
    assert words == [numba_words(seed, 2, index) for seed, index in arguments]
    assert len(set(words)) == len(arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("first", "radius"), [(0, 6.7637), (ALL_ONES, 0)])
@pytest.mark.parametrize("second", [0, ALL_ONES])
def test_extreme_words_give_finite_noise(first, radius, second, dtype):
    from_torch = for_torch.normal_pair(torch.tensor(first), torch.tensor(second), dtype)
    from_numba = numba_pair(first, second, torch.empty(1, dtype=dtype).numpy())
    for pair in (from_torch.tolist(), from_numba):
        assert pair == pytest.approx([radius, 0], abs=1e-4)


def test_noise_is_normal_into_its_tails_and_independent():
    model = dmmc.compile(dmmc.Generator(dmmc.Real(2), diffusion=1))
    noise = model.corrupt(torch.zeros(2_000_000, 2), 1.0, generator=torch.Generator().manual_seed(0)).double()
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-3
    assert stats.binomtest(int((noise.abs() > 4).sum()), noise.numel(), 2 * stats.norm.sf(4)).pvalue > 1e-3
    # Neighbouring rows share a counter, and a row's coordinates share a seed.
    grouped = noise.view(-1, 8)
    correlations = torch.corrcoef(torch.cat([grouped, grouped**2], dim=1).T) - torch.eye(16)
    assert correlations.abs().max() < 6 / len(grouped) ** 0.5


@pytest.mark.parametrize("draw", [0.0, 1 - 2.0**-53])
@pytest.mark.parametrize("time", [0.3, 1.0])
@pytest.mark.parametrize("ordinary", [0, 1, [0, 0, 0.1, 0.7, 0, 0.2, 0]])
def test_extreme_uniforms_never_draw_an_impossible_state(monkeypatch, draw, time, ordinary):
    E = dmmc.Finite(7, reserved=[1])
    rest = dmmc.Table("w", ordinary)[E.y] if isinstance(ordinary, list) else ordinary
    rate = sp.Piecewise((1 / (1 - dmmc.t), sp.Eq(E.y, 1)), (0, sp.Eq(E.y, 6)), (rest, True))
    model = dmmc.compile(dmmc.Generator(E, jump=rate), backend="torch")
    monkeypatch.setattr(
        for_torch, "uniform", lambda seed, stream, grid, dtype: torch.full_like(grid.row(), draw, dtype=dtype)
    )
    x0 = torch.tensor([[3]])
    assert model.log_transition(model.corrupt(x0, time), x0, time) > -30
    logits = torch.tensor([[[-torch.inf, 9, 0, 0, 0, -torch.inf, -torch.inf]]])
    assert model.step(logits, torch.tensor([[1]]), time, 0.0).item() in (2, 4)


def every_draw(name, x0, generator):
    """The result of each call that draws random numbers. `generator()` gives that argument."""
    model = PROCESSES[name].compile().eval()

    def net(x, t):
        return (x[..., None] + torch.arange(6)).sin() if name in CHAINS else x

    return (
        model.corrupt(x0, 0.5, generator=generator()),
        model.step(net(x0, None), x0, 0.9, 0.5, generator=generator()),
        model.sample(net, x0.shape, steps=3, generator=generator()),
        model.loss(net, x0, reduction="none", generator=generator()),
    )


@pytest.mark.parametrize("name", ["vp", "uniform"])
def test_a_given_generator_is_the_only_source_of_randomness(name):
    x0, results = PROCESSES[name].example("data", (4, 16), 0.5)[1], []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        results.append(every_draw(name, x0, seeded))
        assert torch.equal(torch.get_rng_state(), before)
    assert all(map(torch.equal, *results))
    assert not any(map(torch.equal, results[0], every_draw(name, x0, lambda: seeded(1))))


@pytest.mark.parametrize("name", ["vp", "uniform"])
def test_with_a_generator_each_no_sample_depends_on_its_batch(name):
    x0 = PROCESSES[name].example("data", (8, 5), 0.5)[1]
    together = every_draw(name, x0, lambda: [seeded(i) for i in range(8)])
    apart = [every_draw(name, x0[i : i + 1], lambda i=i: [seeded(i)]) for i in range(8)]
    for whole, *parts in zip(together, *apart, strict=True):
        assert torch.equal(whole, torch.cat(parts))


RANK = """
import datetime, json, sys, torch, dmmc
torch.distributed.init_process_group(
    "gloo", sys.argv[1], datetime.timedelta(seconds=120), world_size=2, rank=int(sys.argv[2])
)
torch.manual_seed(0)
model, x0, times = dmmc.compile(dmmc.processes.variance_preserving(), backend="torch"), torch.zeros(4), []
model.loss(lambda x, t: times.append(t) or x, x0)
own = model.corrupt(x0, 0.5, generator=torch.Generator().manual_seed(0))
print(json.dumps([torch.cat([*times, model.corrupt(x0, 0.5)]).tolist(), own.tolist()]))
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_with_one_seed_draw_their_own_times_and_noise(tmp_path):
    command = [sys.executable, "-c", RANK, (tmp_path / "meeting").as_uri()]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "0"], **options) as first, subprocess.Popen([*command, "1"], **options) as second:
        drawn, given = zip(*(json.loads(rank.communicate()[0]) for rank in (first, second)), strict=True)
    assert not set(drawn[0]) & set(drawn[1])
    assert given[0] == given[1]
