"""The losses that need no transition density: their values, their minimisers, and what they cost the network."""

import itertools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.chain import Joint
from oracles.checks import assert_frequencies, ks_limit, seeded
from oracles.diffusion import Mixture
from oracles.jumps import R, bell, both, x, z
from oracles.processes import CHAINS, DIFFUSIONS
from scipy import integrate, stats

import dmmc
from dmmc import Generator, t


def log_phi(x):
    return np.sin(x) - 2 * np.log(1 + x**2)


def potential(x, t):
    return (x.sin() - 2 * (1 + x**2).log()).view(len(x), -1).sum(1)


def mean_at(model, point, time=0.5, count=200_000, net=potential):
    xt = torch.full((count,), point, dtype=torch.float64)
    with torch.no_grad():
        values = model.loss(net, xt, t=time, xt=xt, reduction="none")
    return float(values.mean()), 4.5 * float(values.std()) / math.sqrt(count) + 2e-3


@pytest.mark.parametrize("objective", ["density_free", "logistic"])
@pytest.mark.parametrize(
    "name", ["jump_diffusion", "asymmetric", "compensated", "state_dependent", "varying_support", "reset"]
)
def test_the_integrand_is_the_formula(name, objective):
    (generator, grid), at, h = both(name), 0.7, 1e-4
    y = at + np.arange(-30, 30, 1e-3) + 5e-4
    gain, out, back = log_phi(y) - log_phi(at), grid.jump(at, y), grid.jump(y, at)
    with np.errstate(all="ignore"):
        logistic = np.where(out > 0, out * np.logaddexp(0, gain + np.log(back) - np.log(out)), 0)
    jumps = np.exp(gain) * back - out + gain * out if objective == "density_free" else logistic
    around = at + h * np.array([-1, 0, 1])
    score, bend = np.diff(log_phi(around)).mean() / h, np.diff(log_phi(around), 2)[0] / h**2
    motion = grid.diffusion(at) * (score**2 / 2 + bend) - np.diff(grid.drift(around)).mean() / h
    found, error = mean_at(dmmc.compile(generator, objective=objective, backend="torch"), at, count=50_000)
    assert found == pytest.approx(jumps.sum() * 1e-3 + motion, abs=error)


def test_the_integrand_of_a_stable_kernel_is_its_principal_value():
    def folded(r):
        gains = log_phi(0.7 + np.array([r, -r])) - log_phi(0.7)
        return 0.4 * (np.expm1(gains) + gains).sum() * r**-2.5

    expected = sum(integrate.quad(folded, a, b, limit=500)[0] for a, b in itertools.pairwise([1e-5, 1, 30, 3000]))
    # The curvature at 0 stands for what lies below 1e-5.
    expected += folded(1e-3) * math.sqrt(1e-3) * 2 * math.sqrt(1e-5) + 2
    found, error = mean_at(dmmc.compile(both("stable")[0], objective="density_free", backend="torch"), 0.7)
    assert found == pytest.approx(expected, abs=error)


@pytest.mark.parametrize("predict", ["score", "potential"])
@pytest.mark.parametrize("sites", [1, 5])
def test_the_divergence_on_vector_sites_with_a_full_matrix(predict, sites):
    E = dmmc.Real(2)
    a, b = E.x
    diffusion = sp.Matrix([[2 + a**2, a * b / 2], [a * b / 2, 1 + t + b**2]])
    generator = Generator(E, sp.Matrix([-(a**3) + b, sp.sin(a) - b]), diffusion)
    log_density = sp.sin(a * b) - a**2 + b / 3
    score = sp.Matrix([log_density.diff(v) for v in E.x])
    flow = diffusion * score
    gain = sum(diffusion[i, j].diff(E.x[i], E.x[j]) for i in range(2) for j in range(2)) / 2 + 3 * a**2 + 1
    expected = (score.dot(flow) / 2 + flow[0].diff(a) + flow[1].diff(b) + gain).subs({a: 0.4, b: -1.1, t: 0.5})

    def net(x, t):
        a, b = x.unbind(-1)
        if predict == "potential":
            return ((a * b).sin() - a**2 + b / 3).sum(1)
        return torch.stack([b * (a * b).cos() - 2 * a, a * (a * b).cos() + 1 / 3], dim=-1)

    xt = torch.tensor([0.4, -1.1], dtype=torch.float64).expand(40_000, sites, 2)
    value = dmmc.compile(generator, predict, backend="torch").loss(net, xt, t=0.5, xt=xt)
    assert value.item() == pytest.approx(float(expected), abs=1e-9 if sites == 1 else 0.03)


def fitted(model, grid, time, knots, count):
    """The minimiser of the loss at one time, among sums of bumps on top of a standard normal's log density."""
    weights, data = torch.zeros(len(knots), dtype=torch.float64, requires_grad=True), grid.draw(count).double()
    xt, width = model.corrupt(data, time), float(knots[1] - knots[0])

    def net(x, t):
        return torch.exp(-0.5 * ((x[:, None] - knots) / width) ** 2) @ weights - 1.5 * (1 + x**2).log()

    def loss():
        optimizer.zero_grad()
        value = model.loss(net, data, t=time, xt=xt, generator=seeded())
        value.backward()
        return value

    optimizer = torch.optim.LBFGS([weights], max_iter=30, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    density = net(torch.tensor(grid.x), None).detach().exp().numpy()
    return density / density.sum() / grid.h


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        *itertools.product(["asymmetric", "one_sided", "state_dependent", "stable"], ["density_free", "logistic"]),
        ("fixed_sizes", "logistic"),
        ("double_well", "density_free"),
    ],
)
@pytest.mark.thinned
def test_the_minimiser_is_the_marginal(name, objective):
    generator, grid = both(name)
    # A stable kernel shares its proposals among small, far and homeward jumps, so it needs more of them.
    proposals, time = 8 if name == "stable" else 2, 0.3
    model = dmmc.compile(generator, "potential", objective=objective, proposals=proposals, backend="torch")
    knots = torch.linspace(-2.4, 3.2, 15, dtype=torch.float64)
    found, truth = fitted(model.eval(), grid, time, knots, 20_000), grid.density(time)
    # Where the bumps reach, up to a factor.
    inner = (grid.x > -1.2) & (grid.x < 1.8)
    found, truth = found[inner] / found[inner].sum(), truth[inner] / truth[inner].sum()
    assert np.abs(found - truth).sum() / 2 < 0.04


def test_many_sites_cost_no_more_calls_and_add_no_bias():
    model, rows = dmmc.compile(Generator(R, jump=3 * bell(z, 0.3)), objective="density_free", backend="torch"), []

    def counted(x, t):
        rows.append(len(x))
        return potential(x, t)

    points, mask = torch.linspace(-2, 2, 300, dtype=torch.float64).expand(3000, -1), torch.arange(300) % 3 > 0
    values = model.loss(counted, points, t=0.5, xt=points, mask=mask, reduction="none")
    assert sum(rows) == 9 * 3000 and not values[:, ~mask].any()
    steps = np.linspace(-8, 8, 1601)[:, None]
    gains = log_phi(points[0].numpy() + steps) - log_phi(points[0].numpy())
    expected = 0.03 * (np.expm1(gains) * stats.norm.pdf(-steps, 0.3) + gains * stats.norm.pdf(steps, 0.3)).sum(0)
    totals = values.sum(1)
    assert float(totals.mean()) == pytest.approx(expected[mask].sum(), abs=4.5 * float(totals.std()) / math.sqrt(3000))


def test_a_networks_own_arguments_stay_with_their_samples():
    model, xt = dmmc.compile(Generator(R, jump=bell(z)), backend="torch"), torch.randn(8, 3)
    shifts = torch.randn(8, 1)

    def shifted(x, t, by):
        return potential(x - by, t)

    found = model.loss(shifted, xt, t=0.5, xt=xt + shifts, generator=seeded(), net_kwargs={"by": shifts})
    torch.testing.assert_close(found, model.loss(potential, xt, t=0.5, xt=xt, generator=seeded()))


def test_padding_may_hold_anything():
    model, weight = dmmc.compile(both("jump_diffusion")[0], backend="torch"), torch.ones((), requires_grad=True)
    x0, mask = torch.tensor([[0.5, torch.nan], [torch.inf, torch.nan]]), torch.tensor([[True, False], [False, False]])
    values = model.loss(lambda x, t: weight * potential(x.nan_to_num(0, 0), t), x0, mask=mask, reduction="none")
    values.sum().backward()
    assert values[0, 0] != 0 and not values[~mask].any() and weight.grad.isfinite()


def test_a_network_that_hides_its_derivative_is_refused():
    model = dmmc.compile(both("double_well")[0], backend="torch")
    with pytest.raises(dmmc.Error, match="no path from x"):
        model.loss(lambda x, t: -x.detach(), torch.randn(8))
    xt = torch.tensor([0.0, 1.0])
    flat = model.loss(lambda x, t: torch.zeros_like(x), xt, t=0.5, xt=xt, reduction="none")
    assert flat.tolist() == [-4, 8]  # L*1 = −b′


@pytest.mark.parametrize("name", ["vp", "gbm"])
def test_a_potential_serves_a_gaussian_law(name):
    process, time = DIFFUSIONS[name], 0.2
    model, by_score = process.compile("potential"), process.compile("score")
    x0 = Mixture(process).draw(64).double()
    xt = model.corrupt(x0, time)

    def score(x, t):
        return x.cos() - 4 * x / (1 + x**2)

    options = {"t": time, "xt": xt, "reduction": "none"}
    torch.testing.assert_close(model.loss(potential, x0, **options), by_score.loss(score, x0, **options))
    stepped = model.step(potential, xt, time, 0.19, generator=seeded())
    torch.testing.assert_close(stepped, by_score.step(score(xt, time), xt, time, 0.19, generator=seeded()))


def test_the_density_free_and_incoming_forms_differ_by_a_constant():
    x0, process, differences = torch.randn(400_000, dtype=torch.float64), DIFFUSIONS["vp"], []
    for objective in ("incoming", "density_free"):
        model = process.compile("score", objective=objective)
        first, second = (model.loss(lambda x, t, a=a: -a * x.tanh(), x0, t=0.4, generator=seeded()) for a in (0.5, 2))
        differences.append((first - second).item())
    assert differences[0] == pytest.approx(differences[1], abs=0.03)


@pytest.mark.parametrize(
    ("name", "objective"), [("masking", "incoming"), *(("gidd", o) for o in ("incoming", "density_free", "logistic"))]
)
def test_a_potential_on_a_chain_is_least_at_the_marginal(name, objective):
    model, time = CHAINS[name].compile("potential", objective=objective), 0.4
    x0 = Joint(CHAINS[name], sites=2).draw(30_000)
    xt, table = model.corrupt(x0, time), torch.zeros(36, dtype=torch.float64, requires_grad=True)

    def loss():
        optimizer.zero_grad()
        value = model.loss(lambda x, t: table[6 * x[:, 0] + x[:, 1]], x0, t=time, xt=xt, generator=seeded())
        value.backward()
        return value

    optimizer = torch.optim.LBFGS([table], max_iter=40, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    marginal = torch.bincount(6 * xt[:, 0] + xt[:, 1], minlength=36) / len(xt)
    assert (table.softmax(0) - marginal).abs().sum() / 2 < 0.03


def test_a_potential_samples_a_chain():
    law = torch.tensor([0.5, 0.1, 0.0, 0.15, 0.25])

    def exact(x, t):
        return torch.cat([(1 - t[:, None]) * law, t[:, None]], dim=1).gather(1, x).log().sum(1)

    samples = CHAINS["masking"].compile("potential").sample(exact, (3000, 3), steps=8)
    assert_frequencies(samples, [*law.tolist(), 0])


def test_a_double_well_trains_and_samples_from_its_declaration_alone():
    data = torch.cat([0.3 * torch.randn(6000) - 0.5, 0.2 * torch.randn(14_000) + 1.5])
    model = dmmc.compile(Generator(R, drift=x - x**3, diffusion=1, horizon=2))
    net = dmmc.MLP(model, data, width=32, depth=2)
    dmmc.fit(model, net, data, steps=700, lr=1e-2, progress=False)
    samples = model.sample(net, (4000,))
    assert stats.ks_2samp(samples, data).statistic < ks_limit(4000) + 0.015
    assert samples.abs().max() < 3


@pytest.mark.parametrize("name", ["varying_support", "reset", "double_well", "tempered"])
@pytest.mark.thinned
def test_back_ends_agree(target, name):
    """The catalogue's tests do the same for jump diffusions and stable jumps."""

    def results(backend, device):
        model = dmmc.compile(both(name)[0], "potential", backend=backend)
        x0, weight = torch.rand(40, 2, generator=seeded()).double().to(device), torch.ones((), device=device)
        time = torch.linspace(0.02, 0.1, 40)
        xt = model.corrupt(x0, time, generator=seeded())
        weight.requires_grad_()
        loss = model.loss(lambda x, t: weight * potential(x, t), x0, t=time, xt=x0, generator=seeded())
        stepped = model.step(potential, x0, 0.5, 0.3, generator=seeded())
        return [value.cpu() for value in (xt, loss, *torch.autograd.grad(loss, weight), stepped)]

    if target == ("torch", "cpu"):
        pytest.skip("this is the reference")
    torch.testing.assert_close(results(*target), results("torch", "cpu"), rtol=1e-5, atol=1e-7)
