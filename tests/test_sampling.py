"""With the exact network for known data, `Model.sample` returns that data's law."""

import math

import numpy as np
import pytest
import torch
from oracles.chain import Joint
from oracles.checks import assert_frequencies, assert_standard_normal, ks_limit, seeded
from oracles.diffusion import Mixture
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES, P, masking, with_predictions
from torch.distributions import Categorical, LogNormal, MultivariateNormal

import dmmc

COUNT = 10_000
FORGETFUL = ["vp", "vp_cosine", "vp_offset_cosine", "sub_vp", "ve", "edm", "rectified_flow", "damped_langevin"]
FORGETFUL += ["vp_piecewise", "no_closed_form"]
CALIBRATED = ["off_centre", "gbm", "gbm_correlated", "asinh", "softplus", "two_speeds", "jordan_block", "rotation"]
CALIBRATED += ["non_commuting", "stiff", "random_diffusion_1"]


def some_predictions(names, thorough):
    """Every prediction for the `thorough` processes, and each in turn for the others."""
    others = [name for name in names if name not in thorough]
    choices = [PROCESSES[name].predictions for name in others]
    return with_predictions(thorough) + [(others[i], own[i % len(own)]) for i, own in enumerate(choices)]


def few_steps(model):
    """A quarter of the default does for a solver of second order."""
    return {} if model.solvers[0] == "euler" else {"steps": 64}


def check_mixture(model, data, count=COUNT, **options):
    samples = model.sample(data.network(model.predict), (count, *data.shape), **few_steps(model) | options)
    assert data.distances(samples).max() < ks_limit(count)


def check_joint(model, data, count=COUNT, **options):
    samples = model.sample(data.network(model.predict), (count, data.sites), **few_steps(model) | options)
    assert_frequencies(data.index(samples), data.law)


@pytest.mark.parametrize(("name", "predict"), some_predictions(FORGETFUL, ["vp_cosine", "rectified_flow"]))
def test_a_diffusion_that_forgets_its_start_needs_no_data(name, predict):
    check_mixture(DIFFUSIONS[name].compile(predict), Mixture(DIFFUSIONS[name]))


@pytest.mark.parametrize(("name", "predict"), some_predictions(CALIBRATED, ["gbm_correlated"]))
@pytest.mark.thinned
def test_a_diffusion_that_remembers_its_start(name, predict):
    data = Mixture(DIFFUSIONS[name])
    check_mixture(DIFFUSIONS[name].compile(predict).calibrate(data.draw(50_000)), data)


@pytest.mark.parametrize("name", ["vp", "gbm"])
def test_the_default_steps_leave_little_bias(name):
    data = Mixture(DIFFUSIONS[name])
    check_mixture(DIFFUSIONS[name].compile(backend="numba").calibrate(data.draw(100_000)), data, 100_000, steps=None)


@pytest.mark.parametrize("scale", [0.02, 50])
def test_data_far_from_unit_scale(scale):
    process = DIFFUSIONS["vp"]
    data = Mixture(process, centres=(-0.4 * scale, 1.6 * scale), deviations=(0.25 * scale, 0.35 * scale))
    check_mixture(process.compile().calibrate(data.draw(50_000)), data, steps=None)


@pytest.mark.parametrize("name", ["vp", "gbm"])
def test_sites_that_depend_on_each_other(name):
    data = Mixture(DIFFUSIONS[name], sites=3)
    check_mixture(DIFFUSIONS[name].compile().calibrate(data.draw(50_000)), data)


@pytest.mark.parametrize(("name", "predict"), with_predictions(CHAINS))
@pytest.mark.thinned
def test_a_chain_on_one_site(name, predict):
    data = Joint(CHAINS[name])
    check_joint(CHAINS[name].compile(predict).calibrate(data.draw(200_000)), data, steps=12)


@pytest.mark.parametrize(
    ("name", "predict"),
    some_predictions(["masking_short", "masking_cosine", "absorbing_data", "table"], ["masking", "uniform", "gidd"]),
)
@pytest.mark.thinned
def test_a_chain_on_dependent_sites_needs_no_data(name, predict):
    check_joint(CHAINS[name].compile(predict), Joint(CHAINS[name], sites=2))


@pytest.mark.parametrize(("name", "predict"), with_predictions(["uniform_slow", "mask_then_uniform"]))
def test_a_chain_that_remembers_dependent_sites(name, predict):
    data = Joint(CHAINS[name], sites=2)
    check_joint(CHAINS[name].compile(predict).calibrate(data.draw(200_000)), data)


@pytest.mark.parametrize("name", ["vp", "gbm_correlated"])
def test_known_sites_condition_a_diffusion(name):
    process = DIFFUSIONS[name]
    data, mask = Mixture(process, sites=2), torch.tensor([True, False])
    known = process.change.to_x(data.means[0]).reshape(data.shape).float()
    model = process.compile().calibrate(data.draw(50_000))
    samples = model.sample(data.network("noise", ~mask), (COUNT, *data.shape), known=known, mask=mask)
    assert (samples[:, 1] == known[1]).all()
    first_mode = (process.change.to_z(process.flat(samples))[:, 0] - data.means[0, 0]) / data.deviations[0]
    assert_standard_normal(first_mode)


@pytest.mark.parametrize(("name", "predict"), with_predictions(["masking", "uniform"]))
def test_known_sites_condition_a_chain(name, predict):
    data, model = Joint(CHAINS[name], sites=2), CHAINS[name].compile(predict)
    net = data.network(predict, clean=[0])
    samples = model.sample(net, (COUNT, 2), known=[4, 0], mask=[False, True], steps=8)
    law = data.law * (data.states[:, 0] == 4)
    assert_frequencies(data.index(samples), law / law.sum())


@pytest.mark.parametrize("ending", [[], [0]])
def test_a_list_of_times_is_followed(ending):
    data, seen = Mixture(DIFFUSIONS["vp"]), []
    times, net = (np.linspace(1, 0.02, 150) ** 2).tolist(), data.network("noise")
    samples = DIFFUSIONS["vp"].compile().sample(lambda x, t: seen.append(t) or net(x, t), COUNT, steps=times + ending)
    assert torch.equal(torch.stack(seen), torch.tensor(times)[:, None].expand(-1, COUNT))
    assert data.distances(samples).max() < ks_limit(COUNT)


def test_a_calibrated_model_may_start_early():
    data = Mixture(DIFFUSIONS["vp"])
    check_mixture(DIFFUSIONS["vp"].compile().calibrate(data.draw(50_000)), data, steps=np.geomspace(0.1, 1e-4, 100))


@pytest.mark.parametrize("name", ["vp", "vp_cosine", "masking", "uniform"])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_steps_counts_the_network_calls(name, steps):
    process, seen = PROCESSES[name], []
    net = (Joint if name in CHAINS else Mixture)(process).network("data")
    process.compile("data").sample(lambda x, t: seen.append(t[0].item()) or net(x, t), (2, 1), steps=steps)
    assert len(seen) == steps
    assert seen[0] == 1
    assert (np.diff([*seen, 0]) < 0).all()


def test_more_steps_give_a_better_law():
    data, model = Mixture(DIFFUSIONS["vp"]), DIFFUSIONS["vp"].compile()
    net = data.network("noise")
    errors = [data.distances(model.sample(net, 100_000, steps=n, solver="euler")).max() for n in (8, 16, 32)]
    assert errors[2] < 0.7 * errors[1] < 0.5 * errors[0]


def test_a_given_reference_is_where_sampling_starts():
    process = DIFFUSIONS["gbm"]
    data = Mixture(process, centres=(3.0,), deviations=(1.0,), weights=(1.0,))
    generator = dmmc.Generator(P, 0.3 * P.x, volatility=2 * P.x, reference=LogNormal(1.3, math.sqrt(5)))
    model = dmmc.compile(generator, backend="torch")
    model.loss(lambda x, t: x, torch.ones(64))
    check_mixture(model, data)


def test_a_given_reference_on_vector_sites():
    process, space = DIFFUSIONS["rotation"], dmmc.Real(2)
    data = Mixture(process, centres=(8.0,), deviations=(1.0,), weights=(1.0,))
    (signal,), _, (factor,) = process.moments(2.0)
    reference = MultivariateNormal(signal @ data.means[0, 0], signal @ signal.T + factor @ factor.T)
    declared = process.generator()
    generator = dmmc.Generator(space, declared.drift, declared.diffusion, horizon=2, reference=reference)
    check_mixture(dmmc.compile(generator, backend="torch"), data, steps=None)


def test_a_given_reference_on_a_chain():
    data = Joint(CHAINS["uniform_slow"])
    reference = Categorical(data.law @ CHAINS["uniform_slow"].transition(1.0)[0])
    check_joint(dmmc.compile(dmmc.Generator(dmmc.Finite(6), jump=0.2, reference=reference)), data, steps=4)


@pytest.mark.parametrize("steps", [2, 128])
def test_no_mask_survives_sampling(target, steps):
    steps = min(steps, 8) if target == ("triton", "cpu") else steps  # the interpreter takes 0.2 s a step
    model, logits = masking(n=4, mask=3).compile(backend=target.backend), torch.tensor([0.0, 0, 0, 50])
    samples = model.sample(
        lambda x, t: logits.to(x.device).expand(*x.shape, 4), (4, 150), steps=steps, device=target.device
    )
    assert_frequencies(samples, [1 / 3, 1 / 3, 1 / 3, 0])


@pytest.mark.parametrize(("name", "predict"), with_predictions([n for n in CHAINS if CHAINS[n].reserved]))
def test_no_reserved_state_survives_a_bad_network(name, predict):
    process = CHAINS[name]
    model = process.compile(predict).calibrate(Joint(process).draw(100))

    def net(x, t):
        return 5 * torch.randn(*x.shape, process.n) + 20 * ~process.is_data

    assert all(process.is_data[model.sample(net, 2000, steps=steps)].all() for steps in (1, 6))


@pytest.mark.parametrize("name", ["vp_cosine", "vp_offset_cosine", "rectified_flow"])
@pytest.mark.parametrize("predict", ["noise", "score"])
def test_a_start_with_no_signal_divides_by_nothing(name, predict):
    data = Mixture(DIFFUSIONS[name])
    check_mixture(DIFFUSIONS[name].compile(predict), data, 4000, steps=np.linspace(1, 0, 101) ** 1.5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["vp", "vp_cosine"])
def test_a_network_of_another_precision(name, dtype):
    data = Mixture(DIFFUSIONS[name])
    net = data.network("noise")
    samples = DIFFUSIONS[name].compile().sample(net, COUNT, dtype=dtype, generator=seeded())
    assert samples.dtype == dtype
    assert data.distances(samples).max() < ks_limit(COUNT)
