"""The solvers of chains, their forward steps and their guidance, against laws that are known exactly."""

import functools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.chain import Joint
from oracles.checks import assert_frequencies, seeded
from oracles.mixtures import Modes, counts_transition
from oracles.processes import CHAINS
from scipy import linalg, stats

import dmmc
from dmmc.runtime import solvers
from dmmc.runtime.logits import Mapped
from dmmc.runtime.network import Network
from dmmc.runtime.reference import Reference
from dmmc.runtime.stepping import Stepper

E, C = dmmc.Finite(3), dmmc.Counts()
DOWN, UP = sp.KroneckerDelta(C.y, C.x - 1), sp.KroneckerDelta(C.y, C.x + 1)
RATES = 0.35 * np.array([[0, 7, 2], [3, 0, 7], [7, 4, 0]])
SECOND_ORDER = ["multistep", "trapezoidal"]


def exponential(rates):
    return lambda time: torch.tensor(linalg.expm((rates - np.diag(rates.sum(1))) * time))


def of_chain(name):
    return CHAINS[name].generator, lambda time: CHAINS[name].transition(time)[0]


# Each has its generator, and p(y | x₀) as a function of time.
PROCESSES = {
    "uniform": (lambda: dmmc.Generator(E, jump=1.7), exponential(np.full((3, 3), 1.7))),
    "dense": (lambda: dmmc.Generator(E, jump=dmmc.Table("Q", RATES)[E.x, E.y]), exponential(RATES)),
    "masking": of_chain("masking"),
    "masking_cosine": of_chain("masking_cosine"),
    "gidd": of_chain("gidd"),
    "death": (lambda: dmmc.Generator(C, jump=10 * C.x * DOWN), lambda s: counts_transition(math.exp(-10 * s), 0, 80)),
    "queue": (
        lambda: dmmc.Generator(C, jump=10 * C.x * DOWN + 50 * UP),
        lambda s: counts_transition(math.exp(-10 * s), -5 * math.expm1(-10 * s), 80),
    ),
}
FINITE = [(name, predict) for name in ("uniform", "dense") for predict in ("data", "log_ratio")]


@functools.cache
def compiled(name, predict=None, backend="torch"):
    return dmmc.compile(PROCESSES[name][0](), predict, backend=backend)


def two_modes(name):
    model, transition = compiled(name), PROCESSES[name][1]
    if model.site.moves:
        return Modes(functools.cache(transition), stats.poisson.pmf(np.arange(80), [[4], [16]]), [1, 1])
    laws = np.array([np.resize([6, 2, 1], model.site.states), np.resize([1, 2, 6], model.site.states)])
    laws[:, list(model.site.reserved)] = 0
    return Modes(functools.cache(transition), laws, [1, 1])


def stepper_of(model, shape, mask=None):
    return Stepper(model.launch, Reference(model.launch, None), shape, mask)


def order(errors, steps):
    return math.log(abs(errors[0] / errors[1])) / math.log(steps[1] / steps[0])


def assert_order(solver, errors, steps):
    """A second-order error may also pass through zero, so it has no upper limit."""
    low, high = (1.5, math.inf) if solver in SECOND_ORDER else (0.7, 1.3)
    assert low < order(errors, steps) < high, errors


@pytest.mark.parametrize("solver", ["euler", "leap", *SECOND_ORDER])
@pytest.mark.parametrize(("name", "predict"), FINITE)
def test_order_on_many_sites(name, predict, solver):
    """The error is in the covariance of two sites, which is 25/81."""
    model, net, sites = compiled(name, predict), two_modes(name).network(predict), 12
    # On the default grid, a second-order error is soon lost in the noise. Even times keep it in sight.
    steps = (14, 36) if solver in SECOND_ORDER else (6, 16)
    errors = []
    for count in steps:
        times = np.linspace(1, 0, count + 1) if solver in SECOND_ORDER else count
        x = model.sample(net, (6000, sites), steps=times, solver=solver, generator=seeded()).double() - 1
        errors.append(float((x.sum(1) ** 2 - (x**2).sum(1)).mean()) / (sites * (sites - 1)) - 25 / 81)
    assert_order(solver, errors, steps)


@pytest.mark.parametrize("solver", ["euler", "leap", *SECOND_ORDER])
@pytest.mark.parametrize("name", ["death", "queue"])
def test_order_on_counts(name, solver):
    """The error is in the variance, which is 46."""
    model, steps = compiled(name), (12, 32) if solver in SECOND_ORDER else (24, 64)
    net = two_modes(name).network("log_ratio", model.site.moves)
    samples = [
        model.sample(
            net, (40_000 if solver in SECOND_ORDER else 5000, 1), steps=count, solver=solver, generator=seeded()
        )
        for count in steps
    ]
    assert_order(solver, [float(x.double().var()) - 46 for x in samples], steps)


@pytest.mark.parametrize("solver", ["euler", "multistep"])
@pytest.mark.parametrize(("name", "predict"), FINITE)
def test_order_where_extrapolated_rates_would_be_negative(name, predict, solver):
    """Two sites copy each other, but now differ. Either may give way; the error is in the chance that both do."""
    model, data = compiled(name, predict), Modes(PROCESSES[name][1], np.eye(3), [1, 1, 1])
    network, first, last = Network(data.network(predict), model.site, None), 0.008, 0.004
    now, then = (data.laws @ data.transition(time) for time in (first, last))
    passage = data.transition(first - last)
    expected = float((then[:, 1] @ then[:, 0]) * passage[1, 0] * passage[0, 1] / (now[:, 0] @ now[:, 1]))
    errors, steps = [], (2, 6)
    for count in steps:
        grid, stepper = [*np.linspace(first, last, count + 1), 0.0], stepper_of(model, (30_000, 2))
        method = solvers.chosen(solver, model.program)(solver, stepper, grid, model.program.pace)
        x = torch.tensor([0, 1]).repeat(30_000, 1)
        for step in range(count):
            x = method.advance(network, x, step, torch.tensor(8 * step))
        errors.append(float((x == torch.tensor([1, 0])).all(1).double().mean()) - expected)
    assert_order(solver, errors, steps)


@pytest.mark.parametrize("solver", SECOND_ORDER)
@pytest.mark.parametrize("predict", ["data", "log_ratio"])
@pytest.mark.parametrize("name", ["gidd", "table", "two_masks", "absorbing_data", "mask_then_uniform"])
def test_second_order_solvers_stay_exact_for_one_site(name, predict, solver):
    data = Joint(CHAINS[name])
    model = CHAINS[name].compile(predict).calibrate(data.draw(200_000))
    assert_frequencies(model.sample(data.network(predict), (10_000, 1), steps=4, solver=solver), data.law)


@pytest.mark.parametrize("predict", ["data", "log_ratio"])
@pytest.mark.parametrize("name", ["masking_with_padding", "gidd", "uniform_with_reserved", "dense"])
def test_no_solver_leaves_a_reserved_state_or_touches_a_prompt(name, predict):
    space = dmmc.Finite(6, [2, 5])
    if name == "dense":
        model = dmmc.compile(dmmc.Generator(space, jump=3 + space.x + space.y), predict, backend="torch")
    else:
        model = CHAINS[name].compile(predict).calibrate([1, 4])
    reserved, mask = list(model.site.reserved), torch.tensor([True, True, False, True])

    def net(x, t):
        out = 5 * torch.randn(*x.shape, 6).index_fill(-1, torch.tensor(reserved), 4)
        return out.masked_fill(~mask[:, None], math.nan)

    for solver in solvers.available(model.program):
        for steps in (None,) if solver == "first_hitting" else (1, 5):
            x = model.sample(net, (300, 4), steps=steps, solver=solver, known=-100, mask=mask)
            assert (x[:, 2] == -100).all()
            assert set(x[:, mask].unique().tolist()) == set(range(6)) - set(reserved)


@pytest.mark.parametrize("name", ["gidd", "queue"])
def test_back_ends_agree(name, target):
    model = compiled(name, None, target.backend)
    net = two_modes(name).network(model.predict, model.site.moves)
    options = {"steps": 4, "device": target.device}
    found = model.sample(lambda x, t: net(x.cpu(), t).to(x.device), (20, 5), generator=seeded(), **options)
    assert (found.cpu() == compiled(name).sample(net, (20, 5), steps=4, generator=seeded())).float().mean() > 0.95


@pytest.mark.parametrize(
    ("name", "predict", "solver"),
    [
        *((name, predict, "multistep") for name, predict in FINITE),
        ("uniform", "data", "leap"),
        ("masking", "data", "first_hitting"),
        ("masking", "data", "confidence"),
    ],
)
def test_lazy_logits_and_lone_samples_give_the_same(name, predict, solver):
    model, net = compiled(name, predict), two_modes(name).network(predict)

    options = {"solver": solver, "steps": None if solver == "first_hitting" else 4}

    def sample(net, seeds):
        return model.sample(net, (len(seeds), 6), generator=list(map(seeded, seeds)), **options)

    assert torch.equal(sample(net, [0, 1, 2])[2:], sample(net, [2]))
    assert torch.equal(sample(net, [0, 1, 2]), sample(lambda x, t: Mapped(torch.clone, net(x, t)), [0, 1, 2]))
    assert model.sample(lambda x, t: torch.zeros(0, 6, model.site.states), (0, 6), **options).shape == (
        0,
        6,
    )


def test_rows_that_cannot_jump_read_no_logits():
    model, net, rows = compiled("uniform"), two_modes("uniform").network("data"), []

    def counted(logits):
        rows.append(len(logits))
        return logits

    model.sample(lambda x, t: Mapped(counted, net(x, t)), (50, 10), steps=60)
    # A row is read in both outputs if its last jump may lie in this step, and again if that jump is in doubt.
    signal = np.exp(-5.1 * np.array(model.times(60)))
    may_jump = ((1 - signal[:-1] / signal[1:]) / (1 - signal[:-1])).sum()
    assert sum(rows) < 3 * may_jump * 500 < 2 * 60 * 500 / 2


def test_solvers_are_found_by_structure():
    def names(model):
        return model.program.solver, set(solvers.available(model.program))

    general = {"euler", "leap", *SECOND_ORDER}
    assert names(CHAINS["masking_with_padding"].compile()) == ("euler", general | {"first_hitting", "confidence"})
    for model in (compiled("masking", "log_ratio"), CHAINS["absorbing_data"].compile(), CHAINS["two_masks"].compile()):
        assert names(model) == ("euler", general)
    for model in (compiled("gidd"), compiled("dense"), compiled("queue"), compiled("uniform", "potential")):
        assert names(model) == ("multistep", general)
    ring = dmmc.Finite(5)
    sparse = dmmc.compile(dmmc.Generator(ring, jump=sp.KroneckerDelta(ring.y, sp.Mod(ring.x + 1, 5))), "log_ratio")
    assert names(sparse) == ("euler", {"euler", "leap"})


def test_a_potential_serves_as_ratios_do():
    net = two_modes("uniform").network
    found, expected = (
        compiled("uniform", predict).sample(net(predict), (200, 3), steps=6, generator=seeded())
        for predict in ("potential", "log_ratio")
    )
    assert (found == expected).float().mean() > 0.99


def test_first_hitting_is_exact_with_a_call_per_site():
    process, seen = CHAINS["masking_cosine"], []
    data = Joint(process, sites=3)
    net = data.network("data")

    def recorded(x, t):
        seen.append(t)
        return net(x, 0.5)  # under masking, the exact network ignores the time

    assert_frequencies(
        data.index(compiled("masking_cosine").sample(recorded, (20_000, 3), solver="first_hitting")), data.law
    )
    assert len(seen) == 3
    for rank, times in enumerate(seen):
        masked = 1 - (times * math.pi / 2).cos()
        assert stats.kstest(masked, stats.beta(3 - rank, 1 + rank).cdf).pvalue > 1e-4


def test_first_hitting_counts_the_masked_sites_of_each_prompt():
    data, seen = Joint(CHAINS["masking"], sites=3), []
    net, mask = data.network("data"), torch.tensor([[False, True, True], [False, False, True]]).repeat(5000, 1)
    x = compiled("masking").sample(
        lambda x, t: seen.append(t) or net(x, 0.5), mask.shape, solver="first_hitting", known=4, mask=mask
    )
    assert len(seen) == 2
    for start, given in ((0, 1), (1, 2)):
        law = data.law * (data.states[:, :given] == 4).all(1)
        assert_frequencies(data.index(x[start::2]), law / law.sum())


def test_confidence_reveals_the_surest_sites_on_schedule():
    sureness, seen = torch.tensor([2.0, 7, 1, 5, 8, 3, 6, 4]), []
    logits = sureness[:, None] * torch.eye(6)[0] + 50 * torch.eye(6)[5]
    mask = torch.stack([sureness > 0, sureness % 2 == 0])
    options = {"steps": [1, 0.75, 0.25], "solver": "confidence", "known": 1, "mask": mask}
    x = compiled("masking").sample(lambda x, t: seen.append(x) or logits.expand(2, -1, -1), (2, 8), **options)
    for state, least in zip([*seen, x], [8, 6, 2, 0], strict=True):
        assert torch.equal(state == 5, mask & (sureness <= least))


@pytest.mark.parametrize("name", ["uniform", "gidd", "masking", "dense", "death", "queue"])
def test_the_forward_step_continues_the_transition_law(name):
    model, transition = compiled(name), PROCESSES[name][1]
    start, mask = 9 if model.site.moves else 1, torch.tensor([True, False])
    stepper = stepper_of(model, (20_000, 2), mask.expand(20_000, 2))
    x = model.corrupt(torch.full((20_000, 2), start), 0.05)
    later = stepper.forward(x, 0.15, 0.05, torch.tensor(1))
    assert torch.equal(later[:, 1], x[:, 1])
    assert_frequencies(later[:, 0], transition(0.15)[start])


@pytest.mark.parametrize(
    ("name", "predict"), [*FINITE, ("masking", "data"), ("masking", "log_ratio"), ("gidd", "data"), ("queue", None)]
)
def test_a_potential_tilts_the_law_under_every_solver(name, predict):
    model, data = compiled(name, predict), two_modes(name)
    states = data.laws.shape[1]
    tilted = data.tilted(0.93 ** np.arange(states) if model.site.moves else np.resize([0.4, 3, 1], states))
    net, law = data.network(model.predict, model.site.moves), tilted.law().view(states, states)

    def potential(x, t):
        t = t.clamp(max=1 - 1e-6)
        return tilted.log_marginal(x, t) - data.log_marginal(x, t)

    # Sums of two sites show both their means and their dependence, in few enough bins.
    sums = torch.arange(states)[:, None] + torch.arange(states)
    expected, plain = (torch.bincount(sums.flatten(), p.flatten()).cumsum(0) for p in (law, data.law()))
    assert (expected - plain).abs().max() > 0.15
    for solver in solvers.available(model.program):
        steps = None if solver == "first_hitting" else 16 if solver in SECOND_ORDER else 40
        x = model.sample(net, (3000, 2), steps=steps, solver=solver, potential=potential, generator=seeded())
        found = torch.bincount(x.sum(1), minlength=len(expected)).cumsum(0) / len(x)
        assert (found - expected).abs().max() < 0.04, solver


def test_a_potential_is_rated_only_at_sites_that_can_jump():
    model, rated = compiled("masking"), []

    def potential(x, t):
        rated.append(len(x))
        return torch.where((x == 0).any(1), -math.inf, 0.0)

    def net(x, t):
        return torch.zeros(*x.shape, 6)

    assert set(model.sample(net, (50, 7), solver="first_hitting", potential=potential).unique().tolist()) == {
        1,
        2,
        3,
        4,
    }
    assert sum(rated) == 7 * 50 * (6 + 1)
    rated.clear()
    model.sample(net, (50, 7), steps=1, potential=potential, known=1, mask=torch.arange(7) < 2)
    assert sum(rated) == 50 * (2 * 6 + 1)
