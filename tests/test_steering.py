"""Guidance, sharpening, inpainting, correctors, starts and trajectories each give the law that they should."""

import functools

import numpy as np
import pytest
import torch
from oracles.chain import Joint
from oracles.checks import assert_frequencies, ks_limit, seeded
from oracles.diffusion import Mixture
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES, masking
from scipy import stats

import dmmc

COUNT = 8000


@functools.cache
def compiled(name, predict=None):
    return PROCESSES[name].compile(predict)


def log_density(data):
    """log p_t of a mixture in its Gaussian coordinate, up to what all mixtures share."""

    def at(x, t):
        (signal,), (shift,), (factor,) = data.process.moments(t[:1])
        covariances = data.deviations[:, None, None] ** 2 * (signal @ signal.T) + factor @ factor.T
        laws = torch.distributions.MultivariateNormal(data.means[:, 0] @ signal.T + shift, covariances)
        return (laws.log_prob(data.process.change.to_z(data.process.flat(x))) + data.weights.log()).logsumexp(-1)

    return at


@pytest.mark.parametrize(
    ("name", "predict", "solver"),
    [
        ("vp", "noise", None),
        ("vp", "potential", None),
        ("vp_cosine", "velocity", "ode"),
        ("edm", "data", "euler"),
        ("rectified_flow", "flow", None),
        ("gbm", "score", None),
        ("gbm_correlated", "data", None),
        ("jordan_block", "flow", None),
        ("damped_langevin", "data", "ode"),
    ],
)
def test_a_potential_gives_the_doob_transform(name, predict, solver):
    """The ratio of two marginals is harmonic, and turns one mixture into the other. Some remember their start."""
    data, wanted = Mixture(DIFFUSIONS[name]), Mixture(DIFFUSIONS[name], weights=(0.8, 0.2))
    model, have, want = (
        DIFFUSIONS[name].compile(predict).calibrate(data.draw(20_000)),
        *map(log_density, (data, wanted)),
    )
    net = have if predict == "potential" else data.network(predict)
    options = {"solver": solver, "steps": 96 if solver == "euler" else 32}
    samples = model.sample(net, (COUNT, *data.shape), potential=lambda x, t: want(x, t) - have(x, t), **options)
    assert wanted.distances(samples).max() < ks_limit(COUNT)


def test_classifier_free_guidance_extrapolates_the_score():
    """Between Gaussians of one deviation that moves the mean, and is exact."""
    nets = {mean: Mixture(DIFFUSIONS["vp"], 1, (mean,), (0.4,), (1.0,)).network("noise") for mean in (0.5, -0.25)}
    options = {"net_kwargs": {"mean": 0.5}, "unconditional": {"mean": -0.25}, "guidance": 3}
    samples = compiled("vp").sample(lambda x, t, mean: nets[mean](x, t), COUNT, steps=32, **options)
    assert stats.kstest(samples, "norm", (2.0, 0.4)).statistic < ks_limit(COUNT)


LAW = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15, 9])


def constant(x, t, law=LAW):
    return law.log().expand(*x.shape, -1)


def test_classifier_free_guidance_on_tokens_keeps_what_is_ruled_out():
    wanted, plain = torch.tensor([0.5, 0.3, 0.2, 0, 0, 0]), torch.tensor([0.2, 0.2, 0.3, 0.3, 0, 0])
    options = {"net_kwargs": {"law": wanted}, "unconditional": {"law": plain}, "guidance": 2}
    law = (wanted**2 / plain).nan_to_num()
    assert_frequencies(masking(6, 5).compile().sample(constant, (50, 100), steps=3, **options), law / law.sum())


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, [1, 16, 0.25, 9, 2.25]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.75, "temperature": 0.5}, [0, 16, 0, 9, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_sharpening_ignores_the_logit_of_the_mask(options, weights):
    samples = masking(6, 5).compile().sample(constant, (50, 100), steps=3, **options)
    assert_frequencies(samples, np.append(weights, 0) / sum(weights))


@pytest.mark.parametrize("name", ["vp", "uniform"])
def test_a_network_may_write_each_output_over_the_last(name):
    data, model = Joint(CHAINS[name], sites=2) if name in CHAINS else Mixture(DIFFUSIONS[name], sites=2), compiled(name)
    exact, buffer = data.network(model.predict), torch.empty(0)

    def fresh(x, t, scale=1.0):
        return scale * exact(x, t)

    def reusing(x, t, scale=1.0):
        return buffer.resize_as_(out := fresh(x, t, scale)).copy_(out)

    options = {"steps": 6, "guidance": 1.1, "unconditional": {"scale": 0.9}}
    assert torch.equal(*(model.sample(net, (50, 2), generator=seeded(), **options) for net in (fresh, reusing)))
    if name in CHAINS:
        assert_frequencies(data.index(model.sample(reusing, (40_000, 2), steps=24)), data.law)


def test_a_network_that_ignores_time_is_called_only_after_a_change():
    data, model, calls = Joint(CHAINS["masking"], sites=3), compiled("masking"), []
    exact = data.network("data")

    def net(x, t):
        calls.append(x)
        return exact(x, torch.tensor([0.5]))

    expected = model.sample(net, (1, 3), steps=32, generator=seeded())
    calls.clear()
    assert torch.equal(model.sample(net, (1, 3), steps=32, generator=seeded(), ignores_time=True), expected)
    assert len(calls) <= 4


def test_inpainting_with_an_unconditional_network_nears_the_conditional_law_as_it_is_corrected():
    data, model = Mixture(DIFFUSIONS["vp"], sites=2), compiled("vp")
    options = {"known": data.means[0].flatten().float(), "mask": [True, False], "inpaint": True, "steps": 24}
    strays = []
    for corrector in (0, 6):
        samples = model.sample(data.network("noise"), (2000, 2), corrector=corrector, **options)
        assert (samples[:, 1] == options["known"][1]).all()
        strays.append(float((samples[:, 0] > 0.6).float().mean()))
    # Without the known site 65% would lie in that other mode, and with it none should.
    assert strays[0] < 0.35
    assert strays[1] < 0.02


@pytest.mark.parametrize("name", ["masking", "uniform"])
def test_inpainting_tokens(name):
    data = Joint(CHAINS[name], sites=2)
    options = {"known": [4, 0], "mask": [False, True], "inpaint": True, "corrector": 8 * (name == "uniform")}
    samples = compiled(name).sample(data.network("data"), (2000, 2), steps=16, **options)
    law = data.law * (data.states[:, 0] == 4)
    assert (samples[:, 0] == 4).all()
    assert (torch.bincount(data.index(samples), minlength=36) / 2000 - law / law.sum()).abs().sum() / 2 < 0.06


def test_the_corrector_mends_a_wrong_start():
    data, model = Mixture(DIFFUSIONS["vp"]), compiled("vp")
    options = {"start": torch.full((COUNT,), -2.0), "start_time": 0.4, "steps": 48, "solver": "euler"}
    plain, mended = (
        data.distances(model.sample(data.network("noise"), COUNT, corrector=n, **options)).max() for n in (0, 3)
    )
    assert plain > 0.25
    assert mended < 0.2 * plain


@pytest.mark.parametrize("name", ["gbm", "uniform"])
def test_sampling_from_noised_data_returns_its_law_and_stays_near_it(name):
    data, model = (Joint if name in CHAINS else Mixture)(PROCESSES[name]), compiled(name)
    x0, time = data.draw(COUNT), 0.05
    samples = model.sample(
        data.network(model.predict), x0.shape, start=model.corrupt(x0, time), start_time=time, steps=32
    )
    if name in CHAINS:
        assert_frequencies(samples, data.law)
        assert (samples == x0).float().mean() > 0.6
    else:
        assert data.distances(samples).max() < ks_limit(COUNT)
        assert ((samples > 1.8) == (x0 > 1.8)).float().mean() > 0.9


def test_the_trajectory_has_the_marginals_and_ends_in_the_samples():
    data, model = Mixture(DIFFUSIONS["vp"]), compiled("vp")
    net = data.network("noise")
    path = list(model.trajectory(net, COUNT, steps=32, generator=seeded()))
    assert [t for t, _ in path] == model.times(32, COUNT)
    assert torch.equal(path[-1][1], model.sample(net, COUNT, steps=32, generator=seeded()))
    time, x = path[12]
    assert stats.ks_2samp(x, model.corrupt(data.draw(20 * COUNT), time)).statistic < ks_limit(COUNT)
    assert torch.is_grad_enabled()


def test_a_trajectory_may_have_a_time_per_sample():
    path = list(masking(6, 5).compile().trajectory(constant, (2, 3), solver="first_hitting"))
    assert [int((x == 5).sum()) for _, x in path] == [6, 4, 2, 0]
    assert (path[1][0] > path[2][0]).all()


def test_a_product_is_steered_by_part():
    data = Mixture(DIFFUSIONS["vp"])
    wanted, noise = Mixture(DIFFUSIONS["vp"], weights=(0.8, 0.2)), data.network("noise")
    product = dmmc.Product(value=DIFFUSIONS["vp"].generator(), token=masking(6, 5).generator())
    samples = dmmc.compile(product, backend="torch").sample(
        lambda x, t: {"value": noise(x["value"], t), "token": constant(x["token"], t)},
        {"value": COUNT, "token": COUNT},
        steps=32,
        solver={"value": "ode"},
        top_k=1,
        potential=lambda x, t: log_density(wanted)(x["value"], t) - log_density(data)(x["value"], t),
    )
    assert wanted.distances(samples["value"]).max() < ks_limit(COUNT)
    assert (samples["token"] == 1).all()


def test_a_steered_sample_does_not_depend_on_its_batch():
    data, model = Mixture(DIFFUSIONS["vp"], sites=2), compiled("vp")
    options = {"known": [0.0, 1.0], "mask": [True, False], "inpaint": True, "corrector": 1, "steps": 4}
    together = model.sample(data.network("noise"), (3, 2), generator=[seeded(i) for i in range(3)], **options)
    alone = model.sample(data.network("noise"), (1, 2), generator=[seeded(2)], **options)
    torch.testing.assert_close(together[2:], alone)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 0.5}, "no option 'temprature'"),
        ({"temperature": 0.5}, "Finite space"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"corrector": 0.5}, "corrector must be"),
        ({"guidance": 2}, "go together"),
        ({"inpaint": True}, "known and mask"),
        ({"start": [0.0, 0.0]}, "go together"),
        ({"start": [0.0, 0.0], "start_time": 2}, "outside the time range"),
        ({"start": [0.0, 0.0, 0.0], "start_time": 0.5}, "start has shape"),
        ({"start": [0.0, 0.0], "start_time": 0.5, "steps": [1, 0.2]}, "Make them agree"),
        ({"potential": lambda x, t: x[:1]}, "shape"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(dmmc.Error, match=cause):
        compiled("vp").sample(lambda x, t: x, 2, **options)
