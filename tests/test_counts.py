"""Counts: the calculus, and the binomial-plus-Poisson law against SciPy's masses."""

import functools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
import torch
from scipy import stats

import dmmc
from dmmc import processes, t

E = dmmc.Counts()
DOWN, UP = sp.KroneckerDelta(E.y, E.x - 1), sp.KroneckerDelta(E.y, E.x + 1)
# Each has its generator and, as functions of time, its rates of death and birth, α and m.
CASES = {
    "death": (processes.blackout, lambda s: (1, 0, math.exp(-s), 0)),
    "both": (
        lambda: dmmc.Generator(E, jump=12 * t * sp.Piecewise((E.x, sp.Eq(E.x - E.y, 1)), (5 * UP, True))),
        lambda s: (12 * s, 60 * s, math.exp(-6 * s * s), -5 * math.expm1(-6 * s * s)),
    ),
    "birth": (lambda: dmmc.Generator(E, jump=9 * UP), lambda s: (0, 9, 1, 9 * s)),
}
each_case = pytest.mark.parametrize("case", CASES)


@functools.cache
def compiled(case, backend="torch"):
    return dmmc.compile(CASES[case][0](), backend=backend)


def law(case, x0, time, size=400):
    _, _, alpha, m = CASES[case][1](time)
    counts = np.arange(size)
    return np.convolve(stats.binom.pmf(counts, x0, alpha), stats.poisson.pmf(counts, m))[:size]


def moves(case):
    death, birth, *_ = CASES[case][1](0.5)
    return [-1] * (birth > 0) + [1] * (death > 0)


@each_case
@pytest.mark.parametrize("time", [1e-3, 0.3, 1.0])
def test_law(case, time):
    for x0 in (0, 3, 300):
        expected, starts = law(case, x0, time), torch.full((1, 400), x0)
        found = compiled(case).log_transition(
            torch.arange(400)[None], starts, torch.tensor([time], dtype=torch.float64)
        )
        np.testing.assert_allclose(found.exp()[0], expected, rtol=1e-7, atol=1e-200)
        drawn = compiled(case).corrupt(torch.full((10000,), x0), time)
        assert np.abs(np.cumsum(np.bincount(drawn, minlength=400) / 10000 - expected)).max() < 0.02


@each_case
def test_integrand(case):
    x0, time = torch.tensor([0, 1, 2, 40, 255] * 4), 0.3
    xt, (death, birth, *_) = compiled(case).corrupt(x0, time), CASES[case][1](time)
    out = torch.randn(20, len(moves(case)), dtype=torch.float64, requires_grad=True)
    found = compiled(case).integrand(out, x0, xt, time)
    found.sum().backward()
    for start, x, logs, value, slope in zip(
        x0.tolist(), xt.tolist(), out.detach(), found.detach(), out.grad, strict=True
    ):
        masses = law(case, start, time)
        rates = torch.tensor(
            [birth * (x > 0) if move < 0 else death * (x + 1) for move in moves(case)], dtype=out.dtype
        )
        ratios = torch.tensor([masses[x + move] / masses[x] for move in moves(case)])
        assert value == pytest.approx((rates * (logs.exp() - ratios + ratios.xlogy(ratios / logs.exp()))).sum())
        torch.testing.assert_close(slope, rates * (logs.exp() - ratios))


@each_case
def test_the_exact_network_recovers_large_counts(case):
    values, weights = [2, 100, 104, 255], [0.2, 0.3, 0.1, 0.4]

    def net(x, t):
        masses = sum(weight * law(case, value, float(t[0])) for value, weight in zip(values, weights, strict=True))
        logs = torch.tensor(masses).log().float()
        return logs[x[..., None] + torch.tensor(moves(case))] - logs[x][..., None]

    model = compiled(case, "numba").calibrate(torch.tensor(values).repeat_interleave(torch.tensor([2, 3, 1, 4])))
    samples = model.sample(net, (3000,))
    assert [float((samples == value).float().mean()) for value in values] == pytest.approx(weights, abs=0.025)
    assert torch.isin(samples, torch.tensor(values)).float().mean() > 0.99


def test_a_potential_has_the_loss_of_its_ratios():
    x0, xt = torch.full((2, 1), 7), torch.tensor([[0], [4]])
    model = dmmc.compile(CASES["both"][0](), "potential", backend="torch")
    found = model.loss(lambda x, t: -0.3 * x[:, 0], x0, t=0.3, xt=xt, reduction="none")
    torch.testing.assert_close(found, compiled("both").integrand([[[0.3, -0.3]]] * 2, x0, xt, 0.3))
    assert model.step(lambda x, t: -0.3 * x[:, 0], xt, 0.3, 0.29).min() >= 0


def test_calibration_survives_a_checkpoint():
    data = torch.tensor([[5, 10**6]] * 4)
    model, fresh = compiled("birth").calibrate(data), dmmc.compile(CASES["birth"][0](), backend="torch")
    with pytest.raises(dmmc.Error, match="still remembers"):
        fresh.sample(lambda x, t: torch.zeros(*x.shape, 1), (2, 2))
    fresh.load_state_dict(model.state_dict())
    samples = fresh.sample(lambda x, t: torch.zeros(*x.shape, 1), (50, 2), steps=[1e-9])
    assert (samples == data[0]).all()


def test_mlp_learns_how_two_counts_go_together():
    data = torch.tensor([[1, 9], [9, 1]] * 100)
    model = compiled("death", "numba")
    net = dmmc.MLP(model, data)
    dmmc.fit(model, net, data, steps=150, batch_size=128, progress=False)
    assert (model.sample(net, (300, 2), steps=128).sum(1) == 10).float().mean() > 0.8


def test_calculus():
    d, f = dmmc.derive(dmmc.Generator(E, jump=2 * E.x * DOWN + 3 * UP)), E.x**2 + 1
    for x in range(3):
        assert d.forward(f).subs(E.x, x) == 2 * x * (1 - 2 * x) + 3 * (2 * x + 1)
        assert d.adjoint(sp.Rational(3, 2) ** E.x / sp.factorial(E.x)).subs(E.x, x) == 0
    assert r"\mathrm{Poisson}" in d.latex()
    resets = dmmc.derive(dmmc.Generator(E, jump=2**-E.y))
    assert float(resets.forward(E.x).subs(E.x, 3).evalf()) == pytest.approx(2 - 3 * 2)


def test_refusals():
    for jump in (E.x**2 * DOWN, sp.Min(E.x, 5000) * DOWN, E.x * DOWN + sp.KroneckerDelta(E.y, 0)):
        with pytest.raises(dmmc.Error, match=r"declare it on dmmc\.Finite"):
            dmmc.compile(dmmc.Generator(E, jump=jump))
    with pytest.raises(dmmc.Error, match="negative"):
        dmmc.Generator(E, jump=(5 - E.x) * UP)
    with pytest.raises(dmmc.Error, match="does not apply to Counts"):
        dmmc.compile(processes.blackout(), "data")
    with pytest.raises(dmmc.Error, match="x0 is -1"):
        compiled("death").corrupt([3, -1], 0.5)
    with pytest.raises(dmmc.Error, match="not usable"):
        compiled("death").step([[math.nan]], [3], 0.5, 0.4)


def test_sites_outside_the_mask_are_left_alone():
    model, x0, mask = compiled("both"), torch.tensor([[-100, 2, 30]]), torch.tensor([[False, True, True]])
    out = torch.zeros(1, 3, 2).masked_fill(~mask[..., None], math.nan).requires_grad_()
    model.loss(lambda x, t: out, x0, mask=mask).backward()
    assert out.grad.isfinite().all() and not out.grad[0, 0].any()
    assert model.sample(lambda x, t: out, (1, 3), known=x0, mask=mask, steps=2)[0, 0] == -100


def test_the_example_saves_a_picture(tmp_path):
    pytest.importorskip("sklearn")
    image = pytest.importorskip("PIL.Image")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "digits_counts.py"))
    example["main"](["--steps", "2", "-o", str(tmp_path / "digits.png")])
    assert image.open(tmp_path / "digits.png").size == (720, 360)
