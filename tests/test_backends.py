"""Every back end gives the oracles' values, gradients and laws, in every precision."""

import pytest
import torch
from oracles.chain import Joint
from oracles.checks import assert_close, assert_frequencies, assert_standard_normal, seeded, value_and_gradient
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES

TIMES = torch.tensor([0.02, 0.5, 0.9], dtype=torch.float64)
# A half-precision gradient is rounded once, from float32 arithmetic.
ACCURACY = {torch.float64: 1e-7, torch.float32: 1e-4, torch.bfloat16: 2**-8, torch.float16: 2**-10}


@pytest.mark.parametrize(
    ("name", "predict", "dtype"),
    [(name, predict, dtype) for name, predict in [("vp", "noise"), ("masking", "data")] for dtype in ACCURACY]
    + [("gbm_correlated", "score", torch.float32), ("gidd", "data", torch.float32)]
    + [("jordan_block", "flow", torch.float64), ("table", "log_ratio", torch.float32)],
    ids=str,
)
def test_values_and_gradients(target, name, predict, dtype):
    process = PROCESSES[name]
    model = process.compile(predict, target.backend)
    out, x0, xt = (x.to(dtype) if x.is_floating_point() else x for x in process.example(predict, (3, 11), TIMES))
    expected = value_and_gradient(lambda o: process.integrand(predict, o, x0, xt, TIMES), out.double())
    out, x0, xt = (x.to(target.device) for x in (out, x0, xt))
    values, gradient = value_and_gradient(lambda o: model.integrand(o, x0, xt, TIMES), out)
    assert (values.dtype, gradient.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    assert_close(values, expected[0], ACCURACY[values.dtype], ACCURACY[values.dtype] / 10)
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    accuracy = ACCURACY[dtype] * (2 if (*target, dtype) == ("triton", "cpu", torch.bfloat16) else 1)
    assert_close(gradient, expected[1], accuracy, accuracy / 10)


def test_a_diffusion_is_noised_and_stepped_by_its_law(target):
    process = DIFFUSIONS["gbm_correlated"]
    model, x0 = process.compile("data", target.backend), torch.tensor([0.5, 3], device=target.device).repeat(1, 4000, 1)
    xt = model.corrupt(x0, 0.7)
    assert_standard_normal(process.noise(xt, x0, 0.7)[0])
    assert_standard_normal(process.noise(model.step(x0.log(), xt, 0.7, 0.2), x0, 0.2)[0])


def test_a_chain_is_noised_and_stepped_by_its_law(target):
    process = CHAINS["gidd"]
    model, data = process.compile("data", target.backend), Joint(process)
    xt = model.corrupt(data.draw(2000).T.to(target.device), 0.7)
    assert_frequencies(xt, data.law @ process.transition(0.7)[0])
    out = data.network("data")(xt.T, 0.7).transpose(0, 1)
    assert_frequencies(model.step(out, xt, 0.7, 0.2), data.law @ process.transition(0.2)[0])


@pytest.mark.parametrize("name", ["vp", "masking"])
def test_torch_compile_changes_neither_the_loss_nor_its_gradient(name):
    process = PROCESSES[name]
    model, (out, x0, _) = process.compile("data", "auto").eval(), process.example("data", (4, 16), 0.5)

    def two_losses(o):
        return torch.stack([model.loss(lambda x, t: o.tanh(), x0) for _ in range(2)])

    results = []
    for function in (two_losses, torch.compile(two_losses, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(value_and_gradient(function, out))
    for eager, compiled in zip(*results, strict=True):
        assert_close(compiled, eager, 1e-12, 1e-12)
    first, second = results[1][0]
    assert first != second


@pytest.mark.parametrize("name", ["vp", "masking"])
def test_autocast_reaches_the_network_alone(name):
    process = PROCESSES[name]
    model, (out, x0, _) = process.compile("data"), process.example("data", (4, 16), 0.5)
    x0, out = x0.float() if x0.is_floating_point() else x0, out.bfloat16()
    expected = model.loss(lambda x, t: out, x0, generator=seeded())
    with torch.autocast("cpu", torch.bfloat16):
        assert model.loss(lambda x, t: out, x0, generator=seeded()) == expected
    assert expected.dtype == torch.float32
