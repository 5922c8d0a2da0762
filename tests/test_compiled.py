"""`torch.compile(fullgraph=True)` takes whole calls, and changes nothing that they do."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dmmc
from dmmc import processes

FAMILIES = {
    "gaussian": processes.variance_preserving,
    "masking": lambda: processes.masking(5),
    "counts": processes.blackout,
    "bounded": processes.reflected,
    "dense": lambda: processes.ordinal(5),
    "wide": lambda: processes.geometric_brownian(np.eye(20) + 0.1),
    "product": lambda: dmmc.Product(a=processes.variance_preserving(), b=processes.masking(5)),
}


@functools.cache
def _model(name):
    return dmmc.compile(FAMILIES[name](), backend="torch")


def model_of(name):
    return copy.deepcopy(_model(name))


def data_for(model, batch=3):
    if hasattr(model, "parts"):
        return {name: data_for(part, batch) for name, part in model.parts.items()}
    shape = (batch, 4, model.site.d) if model.site.d else (batch, 4)
    return torch.randint(1, 4, shape) if model.site.states else 0.1 + 0.8 * torch.rand(shape)


def network(model, weight):
    def output(site, x):
        columns = len(site.moves) or site.states
        return weight * (x[..., None] + torch.arange(columns) if columns else x).cos()

    if hasattr(model, "parts"):
        return lambda x, t: {name: output(part.site, x[name]) for name, part in model.parts.items()}
    return lambda x, t: output(model.site, x)


def flat(results):
    return torch.utils._pytree.tree_leaves(results)


def assert_as_eager(function, *arguments, leaves=(), backend="aot_eager"):
    """Two calls in a row give eager's values and gradients. Returns the compiled ones."""
    runs = []
    for called in (function, torch.compile(function, fullgraph=True, backend=backend)):
        torch.manual_seed(1)
        runs.append([])
        for _ in range(2):
            results = flat(called(*arguments))
            total = sum((i + 1) * result.square().sum() for i, result in enumerate(results))
            runs[-1].append([*results, *(torch.autograd.grad(total, leaves) if leaves else ())])
    torch.testing.assert_close(runs[1], runs[0], rtol=1e-5, atol=1e-6)
    return runs[1]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_call_is_one_graph(name):
    model, weight = model_of(name), torch.tensor(0.7, requires_grad=True)
    net, x0, mask = network(model, weight), data_for(model), torch.tensor([1, 1, 0, 1])
    mask = {"a": mask} if name == "product" else mask

    def calls(x0, t):
        xt = model.corrupt(x0, t)
        return (
            model(net, x0, mask=mask, weight=lambda t: 1 + t, reduction="none"),
            model.loss(net, x0),
            model.integrand(net(xt, t), x0, xt, t),
            model.log_transition(xt, x0, t),
            model.step(net(xt, t), xt, t, 0.25),
        )

    assert_as_eager(calls, x0, torch.tensor([0.3, 0.5, 0.7]), leaves=[weight])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_equal_calls_have_noise_of_their_own_and_calibrate(backend):
    model, weight = model_of("gaussian"), torch.tensor(0.7, requires_grad=True)
    net, x0 = network(model, weight), data_for(model)
    first, second = assert_as_eager(lambda: (model(net, x0), model(net, x0)), leaves=[weight], backend=backend)
    assert len({loss.item() for loss in (*first[:2], *second[:2])}) == 4
    assert len(model._reference.calibration._batches) == 8


def test_training_calibrates_as_in_eager_mode_and_compiles_once():
    eager, traced, counter = model_of("masking"), model_of("masking"), CompileCounterWithBackend("aot_eager")
    net, compiled = network(eager, torch.tensor(0.7)), torch.compile(traced, fullgraph=True, backend=counter)
    for _ in range(10):
        x0 = data_for(eager, 2**13)
        eager(net, x0)
        compiled(net, x0)
    assert not traced._reference.calibration.is_open and counter.frame_count == 1
    assert torch.equal(traced.get_extra_state(), eager.get_extra_state())


def test_gradients_reach_the_data_and_a_learned_weight():
    model, leaves = model_of("gaussian"), [torch.tensor(value, requires_grad=True) for value in (0.7, 1.3, 0.4)]
    net, x0 = network(model, leaves[0]), data_for(model)
    assert_as_eager(lambda: model.loss(net, leaves[1] * x0, weight=lambda t: leaves[2] + t), leaves=leaves)


def test_new_times_and_batch_sizes_stop_compiling_again():
    model, counter = model_of("gaussian"), CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda x, t, s: model.step(x.cos(), x, t, s), fullgraph=True, backend=counter)
    for batch in range(2, 8):
        x, t = data_for(model, batch), batch / 9
        torch.manual_seed(batch)
        found = step(x, t, t / 2)
        torch.manual_seed(batch)
        assert torch.equal(found, model.step(x.cos(), x, t, t / 2))
    assert counter.frame_count <= 3


def test_a_recomputed_step_has_the_same_noise():
    model, weight = model_of("gaussian").eval(), torch.tensor(0.7, requires_grad=True)
    x0 = data_for(model)

    def loss(weight):
        return model.loss(network(model, weight), x0)

    assert_as_eager(lambda: torch.utils.checkpoint.checkpoint(loss, weight, use_reentrant=False), leaves=[weight])


def test_bad_input_is_refused_in_a_graph_and_does_not_calibrate():
    model = model_of("masking")
    loss = torch.compile(model, fullgraph=True, backend="aot_eager")
    net, empty = network(model, torch.tensor(0.7)), model.get_extra_state()
    with pytest.raises(dmmc.Error, match=r"x0 is 9 at index \[0, 1\]"):
        loss(net, torch.tensor([[1, 9]]), mask=torch.tensor([1, 1]))
    with pytest.raises(dmmc.Error, match="zeros and ones"):
        loss(net, torch.tensor([[1, 2]]), mask=torch.tensor([1, 2]))
    assert torch.equal(model.get_extra_state(), empty)


def test_what_cannot_be_one_graph_still_runs():
    model, weight = model_of("gaussian").eval(), torch.tensor(0.7)
    net, x0, times = network(model, weight), data_for(model), torch.distributions.Uniform(0.0, 1.0)

    def calls(net):
        generator = torch.Generator().manual_seed(0)
        return model.loss(net, x0, times=times, generator=generator), model.sample(
            net, (3, 4), steps=3, generator=generator
        )

    compiled = functools.partial(torch.compile, backend="aot_eager")
    torch.testing.assert_close(compiled(calls)(compiled(net)), calls(net))


def test_eager_calls_do_not_import_dynamo_and_a_copy_has_its_own_operators():
    script = """
import importlib.util, sys, torch, dmmc
from dmmc.runtime import tracing
model, out = dmmc.compile(dmmc.processes.masking(3), backend="torch"), torch.zeros(1, 2, 3, requires_grad=True)
model.loss(lambda x, t: out, [[0, 1]], mask=[1, 0]).backward()
model.sample(lambda x, t: out, (1, 2), steps=2)
assert "torch._dynamo" not in sys.modules
spec = importlib.util.spec_from_file_location("exported.runtime.tracing", tracing.__file__)
spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
assert copy._launch._qualname != tracing._launch._qualname
"""
    subprocess.run([sys.executable, "-c", script], check=True)
