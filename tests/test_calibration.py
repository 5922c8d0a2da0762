"""The reference law: how it is fitted to data, when it must be, and how it is stored."""

import copy
import io
import pickle

import pytest
import torch
from oracles.chain import Joint
from oracles.checks import assert_frequencies, assert_standard_normal, ks_limit, seeded
from oracles.diffusion import Mixture
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES

import dmmc
from dmmc.runtime import sketch

COUNT = 5000
NAMES = ["gbm_correlated", "uniform_slow"]


def problem(name):
    """A model that remembers its start, data, and the exact network for that data."""
    data = (Joint if name in CHAINS else Mixture)(PROCESSES[name])
    return PROCESSES[name].compile("data"), data, data.network("data")


def start(model, shape):
    """What the network sees first."""
    seen = []

    def net(x, t):
        seen.append(x)
        return torch.zeros(x.shape if x.is_floating_point() else (*x.shape, 6))

    model.sample(net, shape, steps=1, generator=seeded())
    return seen[0]


@pytest.mark.parametrize("name", NAMES)
def test_sampling_is_refused_until_training_has_seen_data(name):
    model, data, net = problem(name)
    x0 = data.draw(8)
    model.eval().loss(net, x0, t=0.5)
    with pytest.raises(dmmc.Error, match=r"calibrate.*lengthen the horizon.*reference="):
        model.sample(net, x0.shape)
    model.train().loss(net, x0, t=0.5)
    assert model.sample(net, x0.shape, steps=2).shape == x0.shape


def test_training_calibrates_on_its_first_batches():
    process = DIFFUSIONS["gbm"]
    data = Mixture(process, centres=(0.7, 2.1), deviations=(0.1, 0.1))
    model, batch = process.compile(), torch.empty(512)
    for _ in range(40):
        model.loss(lambda x, t: x, batch.copy_(data.draw(512)))  # a loader may reuse its buffer
    assert data.distances(model.sample(data.network("noise"), COUNT)).max() < ks_limit(COUNT)


def test_calibrate_replaces_an_earlier_fit_and_training_leaves_it_alone():
    process, x0 = DIFFUSIONS["gbm"], torch.full((COUNT,), 20.0)
    model = process.compile().calibrate(1 / x0).calibrate(x0)
    model.loss(lambda x, t: x, 1 / x0)
    assert_standard_normal(process.noise(start(model, COUNT), x0, 1.0)[:, 0])


def test_padding_is_no_part_of_the_fit():
    process, x0 = CHAINS["uniform_slow"], torch.tensor([[2, 2, -100]] * 50)
    model = process.compile().calibrate(x0, mask=x0 >= 0)
    assert_frequencies(start(model, (COUNT, 3)), process.transition(1.0)[0, 2])


def test_a_fit_serves_samples_of_another_length():
    process = CHAINS["uniform_slow"]
    model = process.compile().calibrate(torch.tensor([[1, 4]] * 50))
    assert_frequencies(start(model, (COUNT, 2))[:, 1], process.transition(1.0)[0, 4])
    assert_frequencies(start(model, (COUNT, 3)), process.transition(1.0)[0, [1, 4]].mean(0))


def test_a_mixture_is_conditioned_on_known_sites():
    means, covariance = torch.tensor([[0.0, 0], [0.5, 0.5]]).double(), torch.tensor([[1, 0.6], [0.6, 1]]).double()
    mixture = sketch.Mixture(2, torch.tensor([0.3, 0.7]).double(), means, covariance.expand(2, 2, 2))
    whole, mask = mixture.draw(COUNT, seeded()), torch.rand(COUNT, 2) < 0.5
    redrawn = torch.where(mask, mixture.draw_given(whole.masked_fill(mask, torch.nan), mask, seeded(1)), whole)
    # Drawing any part again given the rest keeps the law, which is nearly Gaussian with the modes this close.
    factor = torch.linalg.cholesky(covariance + 0.21 * 0.25)
    assert_standard_normal((redrawn - 0.35) @ factor.inverse().T)
    assert (redrawn != whole)[mask].all()


def through_a_checkpoint(model, fresh):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "carry",
    [through_a_checkpoint, lambda m, _: pickle.loads(pickle.dumps(m)), lambda m, _: copy.deepcopy(m).half()],
    ids=["state_dict", "pickle", "deepcopy"],
)
def test_a_stored_model_gives_the_same_samples(name, carry):
    model, data, net = problem(name)
    x0 = data.draw(500)
    model.loss(net, x0, t=0.5)
    restored = carry(model, problem(name)[0])
    assert torch.equal(*(m.sample(net, x0.shape, steps=3, generator=seeded()) for m in (model, restored)))


def test_a_checkpoint_from_before_any_data_clears_the_fit():
    model, data, net = problem("uniform_slow")
    through_a_checkpoint(problem("uniform_slow")[0], model.calibrate(data.draw(10)))
    with pytest.raises(dmmc.Error, match="calibrate"):
        model.sample(net, (1, 1))


def loaded(name, numbers):
    model = PROCESSES[name].compile()
    model.load_state_dict({"_extra_state": torch.tensor(numbers, dtype=torch.float64)})
    return model


def test_format_1_of_a_diffusion_loads():
    # The header, then one cell: its weight, its mean in log x, and its covariance.
    model = loaded("gbm_correlated", [1, 0, 2, 1, 1.0, 3, -1, 2, -1, -1, 4])
    factor = torch.linalg.cholesky(torch.tensor([[2.0 + 4, -1 + 2], [-1 + 2, 4 + 5]]))
    assert_standard_normal((start(model, (COUNT, 2)).log() - torch.tensor([3 - 2, -1 - 2.5])) @ factor.inverse().T)


def test_format_1_of_a_chain_loads():
    law = torch.tensor([0, 0.25, 0, 0, 0.75, 0]).double()
    model = loaded("uniform_slow", [1, 6, 1, 1, 0, 0.25, 0, 0, 0.75, 0])
    assert_frequencies(start(model, COUNT), law @ CHAINS["uniform_slow"].transition(1.0)[0])


@pytest.mark.parametrize(("numbers", "message"), [([99, 0, 1, 0], "Upgrade"), ([1, 6, 1, 0], "another space")])
def test_a_checkpoint_that_does_not_fit_is_refused(numbers, message):
    with pytest.raises(dmmc.Error, match=message):
        loaded("gbm", numbers)
