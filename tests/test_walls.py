"""Intervals and simplices: their checks, their calculus, the general route, and samples that stay inside."""

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import seeded
from scipy import stats

import dmmc
from dmmc import processes, t

UNIT, SIMPLEX, HALF_LINE = dmmc.Interval(0, 1), dmmc.Simplex(3), dmmc.Positive()
DRIFT_NOISE = sp.diag(*SIMPLEX.x) - SIMPLEX.x * SIMPLEX.x.T


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dmmc.Interval(1, 1), "lo < hi"),
        (lambda: dmmc.Interval(0, float("inf")), "dmmc.Positive"),
        (lambda: dmmc.Simplex(1), "from 2"),
        (lambda: dmmc.Generator(UNIT, diffusion=UNIT.x - 0.5), "negative eigenvalue"),
        (lambda: dmmc.Generator(UNIT, 1, UNIT.x * (1 - UNIT.x)), "points outward"),
        (lambda: dmmc.Generator(UNIT, jump=sp.DiracDelta(UNIT.y - UNIT.x - 0.5)), "leaves Interval"),
        (lambda: dmmc.Generator(SIMPLEX, diffusion=1), "total probability"),
        (lambda: dmmc.Generator(SIMPLEX, 1, DRIFT_NOISE), "total probability"),
        (lambda: dmmc.compile(dmmc.Generator(SIMPLEX, 0, DRIFT_NOISE)), "stays there"),
        (lambda: dmmc.compile(dmmc.Generator(HALF_LINE, -HALF_LINE.x, HALF_LINE.x)), "stays there"),
        (lambda: dmmc.compile(processes.reflected(), backend="torch").corrupt([1.01], 0.5), "between 0 and 1"),
        (lambda: dmmc.compile(processes.wright_fisher(), backend="torch").corrupt([[0.5] * 3], 0.5), "add up to 1"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(dmmc.Error, match=message):
        call()


def test_a_simplex_is_derived_in_its_free_coordinates():
    generator = dmmc.Generator(SIMPLEX, sp.ones(3, 1) - 3 * SIMPLEX.x, DRIFT_NOISE)
    derivation, dirichlet = dmmc.derive(generator), sp.Mul(*SIMPLEX.x)
    point = dict(zip(SIMPLEX.x, (sp.Rational(k, 10) for k in (2, 3, 5)), strict=True))
    assert derivation.adjoint(dirichlet).subs(point) == 0
    assert derivation.backward(dirichlet).drift.subs(point) == generator.drift.subs(point)
    assert "Dirichlet" in derivation.latex()


def test_the_density_free_loss_has_no_term_at_a_reflecting_wall():
    """From the density 1 + cos πx, the loss of the score s + δ exceeds that of s by ½ D δ²."""
    model = dmmc.compile(dmmc.Generator(UNIT, diffusion=2), objective="density_free", backend="torch")
    x = (torch.arange(2000, dtype=torch.float64)[:, None] + 0.5) / 2000
    density = 1 + 0.5 * torch.cos(np.pi * x)

    def loss(shift):
        def net(x, t):
            return shift - 0.5 * np.pi * torch.sin(np.pi * x) / (1 + 0.5 * torch.cos(np.pi * x))

        return (density * model.loss(net, x, t=0.5, xt=x, reduction="none")).mean().item()

    assert [loss(shift) - loss(0) for shift in (-1, 1)] == pytest.approx([1, 1], abs=0.01)


def test_simulation_between_walls_settles_to_the_law_with_no_flux():
    model = dmmc.compile(dmmc.Generator(UNIT, drift=-2, diffusion=2))
    xt = model.corrupt(torch.ones(10_000), 1.0, generator=seeded())
    assert stats.kstest(2 * xt, "truncexpon", (2,)).statistic < 0.025


def test_correlated_noise_is_reflected_along_its_own_direction():
    """Mirrored along the normal instead, it would crowd into two corners."""
    generator = dmmc.Generator(dmmc.Interval(0, 1, 2), diffusion=sp.Matrix([[1, 0.7], [0.7, 1]]) / 4)
    xt = dmmc.compile(generator).corrupt(torch.rand(10_000, 2), 1.0, generator=seeded())
    assert abs(np.corrcoef(xt.T)[0, 1]) < 0.04


@pytest.mark.parametrize(
    ("generator", "modes"),
    [
        (processes.reflected(), (0.0, 0.6)),
        (processes.cox_ingersoll_ross(2, 0.2, 2), (0.2, 3.0)),
        (dmmc.Generator(UNIT, 2 * t * (0.2 - UNIT.x), 2 * t * UNIT.x * (1 - UNIT.x), horizon=2), (0.3, 1.0)),
    ],
    ids=["reflected", "square root", "jacobi"],
)
def test_the_exact_potential_recovers_two_points(generator, modes):
    model = dmmc.compile(generator, predict="potential", t_min=0.01, backend="torch")
    modes, weights = torch.tensor(modes, dtype=torch.float64), torch.tensor([0.25, 0.75], dtype=torch.float64)

    def net(x, t):
        logs = model.log_transition(x[:, None].expand(-1, 2), modes.expand(len(x), 2), t)
        return (logs + weights.log()).logsumexp(1)

    model.calibrate(modes[(torch.arange(4000) % 4 > 0).long()])
    samples = model.sample(net, (1500,), steps=40, dtype=torch.float64, generator=seeded())
    gaps, nearest = (samples[:, None] - modes).abs().min(1)
    assert gaps.max() < 0.04 * modes[1]
    assert nearest.double().mean().item() == pytest.approx(0.75, abs=0.05)


def test_wright_fisher_steps_back_to_a_dirichlet_law():
    """From Dirichlet(θ + e₁), which is π times 3x₁, the marginal is π times 1 + (3x₁ − 1) exp(−3τ)."""
    model = dmmc.compile(processes.wright_fisher(beta=1), backend="torch")
    data = torch.distributions.Dirichlet(torch.tensor([3.0, 2, 2])).sample((8000,))

    def net(x, t):
        decay = torch.exp(-3 * t)[:, None]
        return 1 / x + 3 * decay * torch.eye(3)[0] / (1 + (3 * x[:, :1] - 1) * decay)

    samples = model.calibrate(data).sample(net, (4000, 3), steps=64, generator=seeded())
    assert (samples.sum(1) - 1).abs().max() < 1e-6
    for column, shapes in zip(samples.T, [(3, 4), (2, 5), (2, 5)], strict=True):
        assert stats.kstest(column, "beta", shapes).statistic < 0.04


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_states_round_to_the_inside_of_walls(dtype):
    E = dmmc.Interval(0.1, 0.3)
    model = dmmc.compile(dmmc.Generator(E, (0.2 - E.x) / 10, (E.x - 0.1) * (0.3 - E.x)), backend="torch")
    xt = model.corrupt(torch.full((2000,), 0.2, dtype=dtype), 1.0, generator=seeded())
    xs = model.step(1e3 * torch.randn(2000).to(dtype), xt, 1.0, 0.5, generator=seeded())
    states = torch.cat([xt, xs]).double()
    assert ((states > 0.1) & (states < 0.3)).all()
    assert model.log_transition(xt, xs, 0.5).isfinite().all()


def test_an_mlp_learns_data_beside_a_wall_where_the_density_is_infinite():
    model = dmmc.compile(processes.jacobi(0.5, 2))
    data = torch.distributions.Beta(torch.where(torch.rand(4000, 1) < 0.3, 2.0, 40.0), 15.0).sample()
    net = dmmc.MLP(model, data, depth=2)
    dmmc.fit(model, net, data, steps=400, generator=seeded(), progress=False)
    samples = model.sample(net, (2000, 1), steps=48, generator=seeded())
    assert stats.ks_2samp(samples[:, 0], data[:, 0]).statistic < 0.1


def test_jumps_between_walls_are_reversed_by_the_exact_potential():
    model = dmmc.compile(dmmc.Generator(UNIT, jump=4), backend="torch")

    def net(x, t):
        kept = torch.exp(-4 * t)
        return (kept * 72 * x[:, 0] * (1 - x[:, 0]) ** 7 + 1 - kept).log()

    model.calibrate(torch.distributions.Beta(2.0, 8.0).sample((4000, 1)))
    samples = model.sample(net, (3000, 1), steps=96, generator=seeded())
    assert stats.kstest(samples[:, 0], "beta", (2, 8)).statistic < 0.045
