"""The error budget, against the exact law of the sampler."""

import functools
import io
import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import seeded
from oracles.likelihood import SmallChain, Steady, TwoModes, ripple
from oracles.processes import CHAINS
from scipy import linalg, stats
from torch.distributions import Categorical, Normal, Poisson, Uniform

import dmmc
from dmmc import processes

compiled = functools.partial(dmmc.compile, backend="torch")
MODES, R = TwoModes(), dmmc.Real()


def assert_matches(figure, expected):
    assert abs(figure - expected) <= 3 * figure.standard_error, (figure, figure.standard_error, expected)


def assert_below(smaller, larger):
    assert smaller + 3 * math.hypot(smaller.standard_error, larger.standard_error) < larger


def mixture_budget(horizon=0.7, error=0.5, steps=16):
    model = compiled(dmmc.Generator(R, -R.x, 2, horizon=horizon, reference=Normal(0.0, 1.0)), "score")
    net = functools.partial(MODES.score, error=error)
    budget = model.error_budget(net, MODES.draw(3000), steps=steps, entropy=MODES.entropy, generator=seeded())
    assert_matches(budget.truncation, MODES.divergence(MODES.density(horizon), stats.norm.pdf(MODES.grid)))
    assert_matches(budget.estimation, horizon * error**2)
    assert budget.total >= MODES.divergence(MODES.density(0), MODES.euler_law(model.times(steps, (1,)), error))
    return budget


def test_on_a_mixture_each_term_is_right_and_shrinks_with_its_cause():
    budget = mixture_budget()
    assert_below(mixture_budget(horizon=2).truncation, budget.truncation)
    assert_below(mixture_budget(error=0).estimation, budget.estimation)
    assert_below(mixture_budget(steps=64).numerical, budget.numerical)
    assert budget.total == pytest.approx(budget.truncation + budget.estimation + budget.numerical)
    assert budget.total.kind == budget.truncation.kind == "upper bound" and budget.tail_index is None


def path_divergence(data, net, horizon):
    """∫ Σ p_t(x) k(y→x) (ŝ − r + r log(r/ŝ)) dt, with r from the marginals, by Gauss's rule."""
    process, total, (nodes, weights) = data.process, 0.0, np.polynomial.legendre.leggauss(48)
    rates = torch.tensor(process.rates).fill_diagonal_(0).T[data.states]
    for root, weight in zip((nodes + 1) / 2, weights, strict=True):
        t = torch.full((len(data.states),), horizon * root**3, dtype=torch.float64)
        laws = process.transition(t[:1])[0]
        belief = net(data.states, t).softmax(-1)
        estimate, ratio = belief / laws.T[data.states] @ laws, data.network("log_ratio")(data.states, t).exp()
        terms = rates * (estimate - ratio + ratio * (ratio / estimate).log())
        total += 1.5 * horizon * root**2 * weight * float(data.marginal(t[:1]).flatten() @ terms.sum((1, 2)))
    return total


@pytest.mark.parametrize("kind", ["uniform", "dense"])
def test_on_a_chain_each_term_is_right_and_shrinks_with_its_cause(kind):
    E, start = dmmc.Finite(6), torch.full((6,), 1 / 6, dtype=torch.float64)
    rates = np.full((6, 6), 0.25) if kind == "uniform" else linalg.circulant([0, 0.7, 0.1, 0.05, 0.3, 0.2])
    jump = 0.25 if kind == "uniform" else dmmc.Table("Q", rates)[E.x, E.y]
    data = SmallChain(Steady(rates))
    x0, reference = data.draw(3000), torch.outer(start, start)

    def budget_of(horizon=0.8, blur=0.3, steps=2):
        model = compiled(dmmc.Generator(E, jump=jump, horizon=horizon, reference=Categorical(start)))
        net = data.network("data", blur)
        budget = model.error_budget(net, x0, steps=steps, entropy=data.entropy, draws=16, generator=seeded())
        marginal, sampled = data.marginal(horizon), data.euler_law(net, model.times(steps), reference)
        assert_matches(budget.truncation, float(torch.xlogy(marginal, marginal / reference).sum()))
        assert_matches(budget.estimation, path_divergence(data, net, horizon))
        assert budget.total >= -torch.xlogy(data.law, sampled).sum() - data.entropy
        return budget

    budget = budget_of()
    assert_below(budget_of(horizon=2.4).truncation, budget.truncation)
    assert_below(budget_of(blur=0).estimation, budget.estimation)
    assert_below(budget_of(steps=16).numerical, budget.numerical)


def test_one_step_of_unmasking_costs_the_information_between_the_sites():
    data = SmallChain(CHAINS["masking"])
    apart = torch.outer(data.table.sum(1), data.table.sum(0))
    budget = (
        CHAINS["masking"]
        .compile()
        .error_budget(data.network("data"), data.draw(2000), steps=[0.99999], entropy=data.entropy, draws=16)
    )
    assert_matches(budget.numerical, float(torch.xlogy(data.table, data.table / apart).nan_to_num().sum()))
    assert_matches(budget.estimation, 0)
    assert abs(budget.truncation) < 1e-9


def test_steps_with_no_known_density_get_an_estimate_that_shrinks_and_says_so():
    T, counts = dmmc.Torus(), Poisson(4.0).sample((500, 2)).long()
    jump = 4 * sp.exp(-((T.y - T.x) ** 2) / 0.02) / sp.sqrt(0.02 * sp.pi)
    circle = compiled(dmmc.Generator(T, diffusion=0.01, jump=jump, reference=Uniform(0, 1)))
    decay = 0.02 * math.pi**2 + 4 * (1 - math.exp(-0.02 * math.pi**2))
    grid = (torch.arange(1024) + 0.5) / 1024
    density, last = (ripple(decay)(grid, 0 * grid + t).exp() for t in (0, 1))
    angles, entropy = grid[torch.multinomial(density, 2000, replacement=True)], -(density * density.log()).mean()

    def blackout(x, t):
        return (math.log(4) - t[:, None] - (x + 1).log())[..., None]

    for model, net, x0 in ((compiled(processes.blackout()), blackout, counts), (circle, ripple(decay), angles)):
        few, many = (model.error_budget(net, x0, steps=steps, entropy=entropy, draws=8) for steps in (6, 24))
        assert many.numerical > 0 and many.total.kind == "estimate"
        assert_below(many.numerical, few.numerical)
    assert many.truncation.kind == "estimate"
    assert_matches(many.truncation, float((last * last.log()).mean()))
    assert_matches(many.estimation, 0)


def test_heavy_tails_under_a_gaussian_reference_point_to_the_stable_process():
    model, random = compiled(processes.variance_preserving()), np.random.default_rng(0)

    def report(data):
        return model.error_budget(lambda x, t: x, data, steps=1, draws=1)

    for heavy in (random.standard_cauchy(500), stats.levy_stable.rvs(1.5, 0, size=(500, 4), random_state=random)):
        assert "alpha_stable" in str(report(heavy))
    far_cluster = np.append(random.normal(size=480), 30 + random.normal(size=20))
    for light in (random.normal(size=500), random.laplace(size=500), far_cluster, np.zeros(500)):
        assert "stable" not in str(report(light))


def test_the_table_and_the_plot():
    model = compiled(processes.variance_preserving(), "score")
    budget = model.error_budget(lambda x, t: -x, torch.randn(64, 2), steps=8, draws=8)
    table = str(budget)
    assert all(word in table for word in ("truncation", "estimation", "numerical", "upper bound", "entropy"))
    figure = budget.plot()
    ends = [axes.lines[0].get_ydata()[-1] for axes in figure.axes]
    assert ends == pytest.approx([budget.estimation, budget.truncation + budget.numerical])
    figure.savefig(io.BytesIO(), dpi=20)
    with pytest.raises(dmmc.Error, match="entropy must be"):
        model.error_budget(lambda x, t: -x, torch.randn(4), steps=2, entropy="high")
