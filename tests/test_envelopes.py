"""A jump kernel that is drawn by rejection keeps its rate at every state, or says that it cannot."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import seeded
from oracles.jumps import R, x, y, z
from scipy import stats

import dmmc
from dmmc import Generator, t
from dmmc.jumps import audit

COUNT = 4000
# Its tail goes from Gaussian to exponential as the state grows.
FLATTENING = sp.exp(-(abs(z) ** (1 + 2 / (1 + x**2 / 400))))
# Beyond the states that a bound is fitted at, some jumps become 20 times as likely.
SWELLING = sp.exp(-(z**2)) * sp.sqrt(1 + sp.Piecewise((400 * sp.cos(z) ** 2, abs(x) > 300), (0, True)))


def assert_rate(density, start):
    targets = np.concatenate([centre + np.linspace(-40, 40, 8001) for centre in (start, start / 2)])
    targets = np.unique(targets.round(9))
    with np.errstate(all="ignore"):
        rate = np.trapezoid(sp.lambdify((x, y), density)(start, targets), targets)
    model, time = dmmc.compile(Generator(R, jump=density), backend="torch"), min(1, 0.7 / rate)
    stayed = model.corrupt(torch.full((COUNT,), start, dtype=torch.float64), time, generator=seeded()) == start
    assert stats.binomtest(int(stayed.sum()), COUNT, math.exp(-rate * time)).pvalue > 1e-4


@pytest.mark.parametrize("start", [1.0, 12.0, 400.0])
def test_a_kernel_that_moves_and_changes_its_shape(start):
    assert_rate(sp.exp(-((y - x / 2) ** 4) - x**2 * abs(y - x / 2) ** 3 / 100), start)


def test_a_factor_that_grows_far_out_raises_the_bound_there():
    assert_rate(SWELLING, 1000.0)


def test_a_rate_that_changes_only_far_out_is_not_taken_for_a_constant():
    assert_rate(sp.exp(-(z**2)) * (2 + sp.tanh(x - 255)), 400.0)


def test_a_state_that_no_envelope_covers_is_an_error(target):
    model = dmmc.compile(Generator(R, jump=FLATTENING), backend=target.backend)
    x0 = torch.tensor([1.0, 2.0], device=target.device)
    assert model.corrupt(x0, 0.5).isfinite().all()
    x0[1] = 400
    with pytest.raises(dmmc.Error, match=r"x0 = 400.0 at index \[1\].*outgrown its envelope.*Abs\(x\) < "):
        model.corrupt(x0, 0.5)


def test_a_state_past_those_tested_is_caught_by_its_acceptance():
    model = dmmc.compile(Generator(R, jump=SWELLING.subs(300, 10**9)), backend="torch")
    with pytest.raises(dmmc.Error, match="outgrown its envelope"):
        model.corrupt(torch.full((100,), 2e9, dtype=torch.float64), 1.0)


def test_exact_noising_checks_its_acceptance_too(monkeypatch):
    monkeypatch.setattr("dmmc.jumps.measure.audit", lambda *_: audit.Assurance(sp.Rational(1, 8), ceiling=4))
    generator = Generator(R, jump=9 * t * sp.exp(-(z**2)) * (2 + sp.cos(z)))
    assert "drawn exactly" in dmmc.derive(generator).transition.rule
    with pytest.raises(dmmc.Error, match="outgrown its envelope"):
        dmmc.compile(generator, backend="torch").corrupt(torch.zeros(100), 1.0)


def test_mass_that_the_fit_never_sees_is_refused():
    with pytest.raises(dmmc.Error, match="changes its shape too much"):
        dmmc.compile(Generator(R, jump=sp.exp(-(z**2) * sp.tanh(100 * (z - 30) ** 2))))


def test_sharply_tempered_small_jumps_keep_their_rate_at_a_fine_cutoff():
    model = dmmc.compile(Generator(R, jump=sp.exp(-20 * abs(z)) * abs(z) ** -2.2), backend="torch")
    # The variance grows at the rate ∫z²k.
    expected = 0.01 * 2 * math.gamma(0.8) * 20**-0.8
    assert model.corrupt(torch.zeros(10_000), 0.01).var().item() == pytest.approx(expected, rel=0.1)
