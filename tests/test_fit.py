"""`fit` and `MLP`: what they learn, what data they take, and what they refuse."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dmmc
from dmmc.processes import geometric_brownian, masking, uniform, variance_preserving


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def vp():
    return dmmc.compile(variance_preserving(), backend="torch")


def bimodal(count):
    """Two correlated columns. The nearest Gaussian misses each by 0.2 in Kolmogorov–Smirnov distance."""
    return 0.3 * torch.randn(count, 2, dtype=torch.float64) + torch.where(torch.rand(count, 1) < 0.3, -1, 1)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def fit(model, net, data, **options):
    return dmmc.fit(model, net, data, **{"steps": 6, "batch_size": 16, "progress": False} | options)


def weights(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


class Plain(nn.Module):
    """A user's network, which records its inputs."""

    def __init__(self, spoil=lambda out, calls: out):
        super().__init__()
        self.linear, self.dropout = nn.Linear(1, 1), nn.Dropout(0.2)
        self.spoil, self.seen = spoil, []

    def forward(self, x, t):
        self.seen.append((x, self.dropout.training))
        return self.spoil(self.dropout(self.linear(x[..., None]))[..., 0], len(self.seen))


@pytest.mark.parametrize(
    ("process", "predict", "placed"),
    [
        (variance_preserving, "noise", lambda z: 1000 + z),
        (variance_preserving, "data", lambda z: 300 + 50 * z),
        (variance_preserving, "velocity", lambda z: 0.05 * z - 5),
        (variance_preserving, "flow", lambda z: z * torch.tensor([0.1, 100])),
        (geometric_brownian, "score", lambda z: (5 + z).exp()),
    ],
)
@pytest.mark.thinned
def test_learns_two_modes_at_any_offset_and_scale(process, predict, placed):
    data = placed(bimodal(20_000)).numpy()
    model = dmmc.compile(process(), predict, backend="torch")
    net = dmmc.MLP(model, data)
    dmmc.fit(model, net, data, steps=600, lr=1e-2, progress=False)
    samples = model.sample(net, (3000, 2), steps=128)
    assert samples.dtype == torch.float32
    assert ks_2samp(samples, data).statistic.max() < 0.07
    upper = samples.numpy() > placed(torch.zeros(2)).numpy()
    assert np.mean(upper[:, 0] == upper[:, 1]) > 0.97


@pytest.mark.parametrize("predict", ["data", "log_ratio"])
@pytest.mark.parametrize("process", [lambda: masking(5), lambda: uniform(4)], ids=["masking", "uniform"])
def test_learns_token_sequences(process, predict):
    shares = torch.tensor([0.1, 0.2, 0.3, 0.4])
    data = (torch.multinomial(shares, 5000, replacement=True)[:, None] + torch.arange(3)) % 4
    model = dmmc.compile(process(), predict, backend="torch")
    net = dmmc.MLP(model, data)
    dmmc.fit(model, net, data, steps=300, batch_size=256, lr=1e-2, progress=False)
    samples = model.sample(net, (2000, 3), steps=96)
    assert (samples.diff() % 4 == 1).all(dim=1).float().mean() > 0.95
    assert (samples[:, 0].bincount() / 2000 - shares).abs().max() < 0.05


def test_untrained_mlp_is_exact_for_gaussian_data(vp):
    data = 7 + 3 * torch.randn(1000, 2, dtype=torch.float64)
    x, t = torch.randn(5, 2, dtype=torch.float64), torch.linspace(0.05, 1, 5, dtype=torch.float64)
    alpha = torch.exp(-(0.1 * t + 9.95 * t**2) / 2)[:, None]
    variance = alpha**2 * data.var(0, correction=0) + 1 - alpha**2
    noise = (1 - alpha**2).sqrt() * (x - alpha * data.mean(0)) / variance
    torch.testing.assert_close(dmmc.MLP(vp, data).double()(x, t), noise, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("process", "shape"),
    [
        (variance_preserving, ()),
        (variance_preserving, (3,)),
        (geometric_brownian, (2,)),
        (geometric_brownian, (3, 2)),
        (lambda: masking(5), ()),
    ],
)
def test_mlp_of_every_layout_survives_saving(process, shape):
    model = dmmc.compile(process(), backend="torch")
    data, other = (
        torch.randint(4, (count, *shape)) if model.site.states else count * (1 + torch.rand(count, *shape))
        for count in (50, 9)
    )
    net = dmmc.MLP(model, data)
    fit(model, net, data)
    loaded = dmmc.MLP(model, other)
    loaded.load_state_dict(net.state_dict())
    assert not any(isinstance(module, dmmc.Model) for module in net.modules())
    expected = model.sample(net, (7, *shape), steps=4, generator=seeded(0))
    for twin in (loaded, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(model.sample(twin, (7, *shape), steps=4, generator=seeded(0)), expected)


def test_a_constant_column_is_reproduced(vp):
    data = torch.cat([torch.randn(200, 1), torch.full((200, 1), 4.0)], dim=1)
    net = dmmc.MLP(vp, data)
    fit(vp, net, data)
    assert (vp.sample(net, (50, 2), steps=8)[:, 1] - 4).abs().max() < 1e-4


def test_mlp_warns_of_data_finer_than_the_first_noise(vp):
    with pytest.warns(UserWarning, match="smaller t_min"):
        dmmc.MLP(vp, 1e-4 * bimodal(100))


def test_mlp_refusals(vp):
    with pytest.raises(dmmc.Error, match="limit of 1,024"):
        dmmc.MLP(vp, torch.randn(4, 3, 32, 32))
    with pytest.raises(dmmc.Error, match="at most 128 states"):
        dmmc.MLP(dmmc.compile(masking(200), "log_ratio"), [0, 1])
    with pytest.raises(dmmc.Error, match="one shape"):
        dmmc.MLP(vp, [torch.randn(4, 2), torch.randn(4, 3)])
    with pytest.raises(dmmc.Error, match="must be finite"):
        dmmc.MLP(vp, [0.0, math.nan])
    with pytest.raises(dmmc.Error, match=r"built for data of shape \[batch, 2\]"):
        vp.sample(dmmc.MLP(vp, bimodal(10)), (5, 3))


SOURCES = {
    "tensor": lambda x: x,
    "array": lambda x: x.numpy(),
    "list": lambda x: x.tolist(),
    "loader": lambda x: DataLoader(x, batch_size=16),
    "loader of tuples": lambda x: DataLoader(TensorDataset(x), batch_size=16, shuffle=True),
    "list of batches": lambda x: list(DataLoader(TensorDataset(x), batch_size=16)),
    "endless": lambda x: itertools.cycle(x.numpy().reshape(2, 16, 2)),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_takes_float64_data_in_any_container(source):
    # Brownian motion remembers its start, so only a calibrated model samples near 100.
    model = dmmc.compile(dmmc.Generator(dmmc.Real(), diffusion=1), backend="torch")
    data = 100 + bimodal(32)
    net = Plain()
    assert len(fit(model, net, source(data))) == 6
    assert {(x.shape, x.dtype) for x, _ in net.seen} == {((16, 2), torch.float32)}
    samples = model.sample(dmmc.MLP(model, source(data)), (500, 2), steps=8)
    assert (samples.mean(0) - data.mean(0)).abs().max() < 0.3


def test_an_iterator_loses_no_batch_to_calibration(vp):
    net = Plain()
    fit(vp, net, (torch.randn(4, length) for length in range(1, 7)))
    assert [x.shape[1] for x, _ in net.seen] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(dmmc.Error, match="ran out after 2 of 6 steps"):
        fit(vp, net, iter(bimodal(8).chunk(2)))


@pytest.mark.parametrize("source", ["tensor", "loader of tuples"])
def test_generator_is_the_only_source_of_randomness(vp, source):
    data, start = SOURCES[source](bimodal(64)), Plain()

    def trained(global_seed, seed):
        net, state = copy.deepcopy(start), torch.manual_seed(global_seed).get_state()
        fit(vp, net, data, generator=seeded(seed))
        assert torch.equal(torch.get_rng_state(), state)
        return weights(net)

    assert torch.equal(trained(1, 0), trained(2, 0))
    assert not torch.equal(trained(1, 0), trained(1, 1))


@pytest.mark.parametrize(
    "spoil",
    [lambda out: out * math.nan, lambda out: out + math.inf, lambda out: out + (out - out).sqrt()],
    ids=["nan", "infinity", "gradient only"],
)
def test_a_non_finite_step_is_not_taken(vp, spoil):
    net = Plain(lambda out, calls: spoil(out) if calls == 3 else out).eval()
    with pytest.raises(dmmc.Error, match="not finite at step 3"):
        fit(vp, net, bimodal(32))
    assert weights(net).isfinite().all()
    assert not net.training


def test_trains_in_training_mode_and_leaves_the_rest_as_it_was(vp):
    net = Plain()
    net.dropout.eval()
    net.linear.bias.requires_grad_(False)
    before = weights(net)
    with torch.no_grad():
        fit(vp, net, bimodal(32))
    assert all(training for _, training in net.seen)
    assert (net.training, net.dropout.training) == (True, False)
    assert (weights(net) != before).tolist() == [True, False]
    assert net.linear.weight.grad is None


def test_weight_reaches_the_loss(vp):
    assert fit(vp, Plain(), bimodal(32), weight=torch.zeros_like) == [0] * 6


@pytest.mark.parametrize("progress", [True, False])
def test_progress_bar(vp, capsys, progress):
    fit(vp, Plain(), bimodal(32), progress=progress)
    shown = capsys.readouterr().err
    assert ("6/6" in shown and "loss=" in shown) if progress else not shown


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model": None}, "from dmmc.compile"),
        ({"net": lambda x, t: x}, "torch.nn.Module"),
        ({"net": nn.Identity()}, "no weight"),
        ({"net": Plain().half()}, "float16"),
        ({"net": Plain(lambda out, calls: out.detach())}, "does not depend"),
        ({"data": []}, "empty"),
        ({"data": iter([])}, "no batch"),
        ({"data": "data.csv"}, "not str"),
        ({"data": [1, 2]}, "dequantisation"),
        ({"data": TensorDataset(torch.ones(4))}, "DataLoader"),
        ({"data": DataLoader(TensorDataset(torch.ones(4), torch.ones(4)))}, "holds 2 tensors"),
        ({"steps": 0}, "steps must"),
        ({"batch_size": 2.5}, "batch_size must"),
        ({"lr": math.nan}, "lr must"),
        ({"generator": 0}, "torch.Generator"),
    ],
)
def test_fit_refusals(vp, changed, message):
    with pytest.raises(dmmc.Error, match=message):
        fit(**{"model": vp, "net": Plain(), "data": bimodal(8)} | changed)
