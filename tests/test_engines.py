"""A model among PyTorch's own machinery: loader workers, autocast, copies and saved states."""

import copy
import io
import pickle

import pytest
import sympy as sp
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dmmc
from dmmc.processes import masking, variance_preserving

R = dmmc.Real()
CASES = {
    "noise": lambda: (variance_preserving(), torch.randn(64, 3) + 2),
    "tokens": lambda: (masking(5), torch.randint(4, (64, 3))),
    "potential": lambda: (dmmc.Generator(R, -R.x, 1, sp.exp(-((R.y - R.x) ** 2))), torch.randn(64, 3) + 2),
    "product": lambda: (
        dmmc.Product(point=variance_preserving(), label=masking(3)),
        {"point": torch.randn(64, 3), "label": torch.randint(2, (64,))},
    ),
}


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="module", params=CASES)
def trained(request):
    """A model that has calibrated itself, and a blank copy of it."""
    torch.manual_seed(0)
    generator, data = CASES[request.param]()
    model = dmmc.compile(generator, backend="torch")
    blank, net = copy.deepcopy(model), dmmc.MLP(model, data, width=8, depth=1)
    nn.init.normal_(net.last.weight, std=0.1)
    model.loss(net, data)
    return model, blank, net, data


def sample(model, net, data):
    shape = {name: x[:4].shape for name, x in data.items()} if isinstance(data, dict) else data[:4].shape
    return model.sample(net, shape, steps=2, generator=seeded())


def test_copies_and_saved_states_sample_alike(trained):
    model, blank, net, data = trained
    safetensors = pytest.importorskip("safetensors.torch")
    torch.save(model.state_dict(), file := io.BytesIO())
    states = [torch.load(io.BytesIO(file.getvalue())), safetensors.load(safetensors.save(model.state_dict()))]
    twins = [copy.deepcopy((model, net)), pickle.loads(pickle.dumps((model, net)))]
    for state in states:
        twins.append((copy.deepcopy(blank), net))
        twins[-1][0].load_state_dict(state)
    expected = sample(model, net, data)
    for twin in twins:
        torch.testing.assert_close(twin[0].state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(sample(*twin, data), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_network_and_nothing_else(trained, dtype):
    """A loss under autocast equals that of a network which turns it on for itself."""
    _, blank, net, data = trained
    found = []
    for whole in (True, False):
        model = copy.deepcopy(blank)
        with torch.autocast("cpu", dtype, enabled=whole):
            own = torch.autocast("cpu", dtype)(lambda x, t: net(x, t))
            loss = model.loss(own, data, generator=seeded())
            drawn = sample(model, own, data)
        found.append((loss, torch.autograd.grad(loss, net.first.weight), model.state_dict(), drawn))
    assert found[0][0].dtype in (torch.float32, torch.float64)
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


class Noised(Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.model.corrupt(torch.zeros(1, 2**17), 1.0)[0]


@pytest.fixture(scope="module")
def noised():
    """Its kernel has run on threads here, which a forked child does not inherit."""
    dataset, threads = Noised(dmmc.compile(variance_preserving(), backend="numba")), torch.get_num_threads()
    torch.set_num_threads(2)
    dataset[0]
    yield dataset
    torch.set_num_threads(threads)


def loaded(dataset, start, workers):
    torch.manual_seed(0)
    return torch.cat(list(DataLoader(dataset, num_workers=workers, multiprocessing_context=start, timeout=300)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_loader_workers_draw_their_own_noise(noised, monkeypatch):
    forked = loaded(noised, "fork", 2)
    torch.testing.assert_close(loaded(noised, "spawn", 2), forked, rtol=0, atol=0)
    monkeypatch.setenv("RANK", "1")  # all that a spawned worker knows of its rank
    draws = torch.cat([forked, loaded(noised, "fork", 2)])
    torch.testing.assert_close(draws.cov(), torch.eye(8), rtol=0, atol=0.02)
