"""What Triton kernels do for a GPU's sake, under the interpreter too: late reports, no reads by the host, vectors."""

import functools

import numpy as np
import pytest
import torch
from oracles.checks import seeded
from torch.utils._python_dispatch import TorchDispatchMode

import dmmc
from dmmc import processes
from dmmc.emit.triton_tiles import Tile
from dmmc.runtime import faults

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
FAMILIES = {
    "gaussian": processes.variance_preserving,
    "pairs": lambda: processes.geometric_brownian(np.eye(2)),
    "masking": lambda: processes.masking(5),
    "counts": processes.blackout,
    "wide": lambda: processes.geometric_brownian(np.eye(20) + 0.1),
    "jumps": processes.torus_jumps,
}


@functools.cache
def model_of(name):
    return dmmc.compile(FAMILIES[name](), backend="triton").eval()


def on_device(values):
    return torch.tensor(values, device=DEVICE)


@pytest.fixture
def late(monkeypatch):
    """Switches late reports on, when called."""
    yield lambda: monkeypatch.setattr(faults, "LATE_DEVICES", {DEVICE})
    dmmc.wait_for_checks()


class NoHostReads(TorchDispatchMode):
    """Fails at each operation that would make the host wait for a GPU."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        assert name not in self.WAITING, name
        # torch.tensor(0.5) on a GPU is a copy that waits. Larger ones come from NumPy, on the CPU alone.
        assert name != "lift_fresh" or arguments[0].ndim, "copy from the host"
        if name.startswith("index") and isinstance(arguments[1], list):
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "boolean index"
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_host_reads_nothing_in_a_step(name, late):
    model, weight, mask = model_of(name), on_device(0.5).requires_grad_(), on_device([1, 0, 1])
    site, columns = model.site, len(model.site.moves) or model.site.states
    x0 = torch.full((2, 3, site.d) if site.d else (2, 3), 1 if site.states else 0.5, device=DEVICE)

    def net(x, t):
        if model.predict == "potential":
            return weight * x.flatten(1).cos().sum(1)
        return weight * (x[..., None] + torch.arange(columns, device=DEVICE) if columns else x).cos()

    def steps():
        torch.manual_seed(0)
        loss = model.loss(net, x0, mask=mask)
        with torch.no_grad():
            xt = model.corrupt(x0, 0.5)
            xs = model.step(net if model.predict == "potential" else net(xt, None), xt, 0.5, 0.4)
        return loss, *torch.autograd.grad(0.3 * loss, weight), xs

    expected = steps()
    late()
    with NoHostReads():
        found = steps()
    torch.testing.assert_close(found, expected)


BAD_CALLS = {
    "token": lambda: model_of("masking").corrupt(on_device([[0, 1], [2**40, 7]]), 0.5),
    "reserved": lambda: model_of("masking").corrupt(on_device([[0, 4]]), 0.5),
    "time": lambda: model_of("gaussian").corrupt(on_device([[0.0], [1.0]]), on_device([0.5, 1.5])),
    "order": lambda: model_of("gaussian").step(on_device([[0.0]]), on_device([[0.0]]), 0.3, 0.4),
    "vector": lambda: model_of("pairs").corrupt(on_device([[1.0, 2.0], [0.5, -1.0]]).bfloat16(), 0.5),
    "logits": lambda: model_of("masking").step(on_device([[[torch.nan] * 5]]), on_device([[4]]), 0.5, 0.0),
    "mask": lambda: model_of("gaussian").corrupt(on_device([[0.0]]), 0.5, mask=on_device([2])),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_late_report_has_the_same_words_and_comes_once(name, late):
    with pytest.raises(dmmc.Error) as at_once:
        BAD_CALLS[name]()
    late()
    with pytest.raises(dmmc.Error, match="earlier call") as later:
        result = BAD_CALLS[name]()
        assert result.is_floating_point() or ((result >= 0) & (result < 5)).all()
        dmmc.wait_for_checks()
    assert str(later.value).startswith(str(at_once.value))
    dmmc.wait_for_checks()


def test_fit_names_bad_data_that_is_reported_late(late, monkeypatch):
    model, net = dmmc.compile(processes.masking(5), backend="triton"), torch.nn.Embedding(5, 5, device=DEVICE)
    net.forward = lambda x, t: net.weight[x]
    # As on a GPU that is still at work, no launch sees the flag.
    take = faults.Log.take
    monkeypatch.setattr(faults.Log, "take", lambda log, wait: take(log, wait) if wait else None)
    monkeypatch.setattr("dmmc.training.batches._PREVIEW_BATCHES", 1)
    late()
    with pytest.raises(dmmc.Error, match="x0 is 9"):
        dmmc.fit(model, net, [on_device([[0, 1]]), on_device([[0, 9]])], steps=2, progress=False)


def test_a_bad_batch_spoils_its_loss_stops_a_later_call_and_does_not_calibrate(late):
    model, reference = (dmmc.compile(processes.masking(5), backend="triton") for _ in range(2))
    out, good, xt = torch.zeros(1, 2, 5, device=DEVICE), on_device([[0, 1]]), on_device([[4, 4]])
    reference.loss(lambda x, t: out, good)
    late()
    assert model.loss(lambda x, t: out, on_device([[0, -(2**40)]]), t=0.5, xt=xt).isnan()
    with pytest.raises(dmmc.Error, match=r"x0 is -1099511627776 at index \[0, 1\]"):
        model.corrupt(good, 0.5)
    assert model.loss(lambda x, t: out, good).isfinite()
    assert torch.equal(model.get_extra_state(), reference.get_extra_state())


@pytest.mark.parametrize(("predict", "dtype"), [("noise", torch.float32), ("data", torch.bfloat16)])
def test_a_bad_batch_cannot_spoil_the_weights_before_it_is_reported(late, monkeypatch, predict, dtype):
    model = dmmc.compile(processes.variance_preserving(), predict, backend="triton")
    layer = torch.nn.Linear(2, 2, device=DEVICE, dtype=dtype)
    late()
    with monkeypatch.context() as unheard:
        unheard.setattr(faults.Log, "poll", lambda log, wait=False: None)
        loss = model.loss(lambda x, t: layer(x), on_device([[0.0, 1.0], [torch.nan, 2.0]]).to(dtype))
        loss.backward()
    assert loss.isnan()
    assert layer.weight.grad.isfinite().all()
    with pytest.raises(dmmc.Error, match="x0 is nan"):
        dmmc.wait_for_checks()


def test_sample_waits_for_its_last_check(late):
    late()
    with pytest.raises(dmmc.Error, match="network's output"):
        model_of("gaussian").sample(lambda x, t: x * torch.nan, (1, 2), steps=1, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("factor", [1, 2**14])
def test_an_unseen_upstream_gradient_scales_the_gradient(dtype, factor, late):
    x0 = torch.randn(3, 12000, device=DEVICE)
    out = torch.randn_like(x0, dtype=dtype).requires_grad_()

    def gradient():
        return torch.autograd.grad(factor * model_of("gaussian").loss(lambda x, t: out, x0, t=0.5, xt=x0), out)

    expected = gradient()
    late()
    torch.testing.assert_close(gradient(), expected, rtol=0, atol=0)


def test_rows_of_an_odd_length_are_read_and_written_whole():
    """Eight rows have every alignment. Each has its likely state at an end, or where blocks meet."""
    states = 3 * 2048 - 1
    model = dmmc.compile(processes.masking(states), backend="triton")
    x0 = on_device([[0, states - 2, 2047, 0, 4092, states - 2, 2048, 1]])
    xt, out = torch.full_like(x0, states - 1), torch.randn(1, 8, states, device=DEVICE, requires_grad=True)
    found = model.loss(lambda x, t: out, x0, t=0.5, xt=xt)
    expected = torch.nn.functional.cross_entropy(out[0, :, :-1], x0[0]) / 0.5
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, out)] for loss in (found, expected)))
    peaked = out.detach().scatter(2, x0[..., None], 60.0)
    assert torch.equal(model.step(peaked, xt, 0.5, 0.0, generator=seeded()), x0)


@pytest.mark.parametrize(
    ("rows", "sites", "expected"),
    [
        (2**24, None, (1024, 4)),
        (2**24, 768, (256, 1)),
        (2**24, 1000, (1024, 4)),
        (10**5, None, (512, 2)),
        (9, 3, (256, 1)),
    ],
)
def test_tiles_follow_the_shape(rows, sites, expected):
    tile = Tile(1024, 0, 4, 128).fitted(rows, sites, processors=132)
    assert (tile.rows, tile.warps) == expected
