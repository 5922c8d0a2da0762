"""Arguments in the forms that users have them in, and the messages for bad ones."""

import math

import numpy as np
import pytest
import torch
from oracles.checks import seeded, value_and_gradient
from oracles.processes import CHAINS, DIFFUSIONS, PROCESSES

import dmmc

VP, GBM, MASKING = (PROCESSES[name].compile().eval() for name in ("vp", "gbm_correlated", "masking"))
X, TOKENS, LOGITS = torch.ones(2, 3), torch.tensor([[0, 1, 2], [3, 4, 0]]), torch.zeros(2, 3, 6)


def identity(x, t):
    return x


def flat(x, t):
    return torch.zeros(*x.shape, 6)


def with_entry(x, value):
    x = x.clone()
    x[1, 2] = value
    return x


def strided(x):
    return torch.stack([x, x], -1).transpose(0, -2).contiguous().transpose(0, -2)[..., 0]


def read_only_and_reversed(x):
    array = x.flip(0).numpy()[::-1]
    array.flags.writeable = False
    return array


def narrow_integers(x):
    return x if x.is_floating_point() else x.int()


@pytest.mark.parametrize(
    "form", [torch.Tensor.tolist, torch.Tensor.numpy, read_only_and_reversed, strided, narrow_integers]
)
@pytest.mark.parametrize("name", ["gbm_correlated", "masking"])
def test_every_form_of_an_argument_gives_the_same_result(name, form):
    process, times = PROCESSES[name], torch.tensor([0.25, 0.5, 0.75])
    model, mask = process.compile(backend="numba" if form is strided else "torch"), torch.rand(3, 4) < 0.7
    out, x0, xt = (x.float() if x.is_floating_point() else x for x in process.example("data", (3, 4), times))

    def results(out, x0, xt, times, mask):
        return (
            model.integrand(out, x0, xt, times),
            model.log_transition(xt, x0, times),
            model.corrupt(x0, times, mask=mask, generator=seeded()),
            model.step(out, xt, times, 0.1, mask=mask, generator=seeded()),
        )

    given = out, x0, xt, times, mask
    for found, expected in zip(results(*map(form, given)), results(*given), strict=True):
        torch.testing.assert_close(found, expected, check_dtype=False)


def test_a_strided_output_gets_its_gradient():
    process = CHAINS["masking"]
    out, x0, xt = process.example("data", (3, 4), 0.5)
    model = process.compile(backend="numba")
    found, expected = (value_and_gradient(lambda o: model.integrand(o, x0, xt, 0.5), o)[1] for o in (strided(out), out))
    assert torch.equal(found, expected)


def test_numpy_data_takes_the_type_of_the_network():
    class Net(torch.nn.Linear):
        def forward(self, x, t, shift):
            return super().forward(x) + shift

    net, x0, options = Net(3, 3), np.random.default_rng(0).normal(size=(4, 3)), {"net_kwargs": {"shift": 1}}
    found, expected = (VP.loss(net, x, generator=seeded(), **options) for x in (x0, torch.tensor(x0).float()))
    assert found == expected


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
@pytest.mark.parametrize("name", ["vp", "masking"])
def test_an_empty_batch(target, name, shape):
    model = PROCESSES[name].compile(backend=target.backend)
    x0 = torch.zeros(shape, dtype=torch.int64 if name in CHAINS else None, device=target.device)
    out = (flat if name in CHAINS else identity)(x0, None).to(target.device)
    value, gradient = value_and_gradient(lambda o: model.loss(lambda x, t: o, x0), out)
    assert (value, gradient.shape) == (0, out.shape)
    assert model.corrupt(x0, 0.5).shape == model.integrand(out, x0, x0, 0.5).shape == shape
    assert model.sample(lambda x, t: out, shape, steps=2, device=target.device).shape == shape


@pytest.mark.parametrize("token", [6, -1, 2**40])
def test_a_token_out_of_range_is_never_an_index(target, token):
    model = CHAINS["table"].compile(backend=target.backend)
    good, bad, out = (x.to(target.device) for x in (TOKENS, with_entry(TOKENS, token), LOGITS))
    for name, pair in (("x0", (bad, good)), ("xt", (good, bad))):
        with pytest.raises(dmmc.Error, match=rf"{name} is {token} at index \[1, 2\], outside Finite\(6\)"):
            model.integrand(out, *pair, 0.5)


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan])
def test_data_outside_the_space_is_pointed_out(target, value):
    with pytest.raises(dmmc.Error, match=r"x0 is .* at index \[1, 2\], outside Positive"):
        DIFFUSIONS["gbm"].compile(backend=target.backend).corrupt(with_entry(X, value).to(target.device), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VP.loss(identity, TOKENS.byte()), "dequantisation"),
        (lambda: VP.loss(identity, with_entry(X, math.nan)), r"x0 is nan at index \[1, 2\]"),
        (lambda: VP.loss(identity, "data"), "x0 must be a tensor"),
        (lambda: VP.loss(identity, [[1.0], [1.0, 2.0]]), "x0 must be a tensor"),
        (lambda: VP.loss(identity, 1.0), r"x0 has shape \[\]"),
        (lambda: GBM.loss(identity, X), r"x0 has shape \[2, 3\].*\[batch, ..., 2\]"),
        (lambda: MASKING.loss(flat, X), "integers"),
        (lambda: MASKING.loss(flat, with_entry(TOKENS, 5)), "reserved state.*mask="),
        (lambda: VP.loss(X, identity), "net must be a callable"),
        (lambda: VP.loss(lambda x, t: x[:, :1], X), r"shape \[2, 1\], but must have shape \[2, 3\]"),
        (lambda: VP.loss(lambda x, t: (x, x), X), "must return a tensor"),
        (lambda: MASKING.loss(lambda x, t: LOGITS[..., :5], TOKENS), r"must have shape \[2, 3, 6\]"),
        (lambda: VP.loss(identity, X, mask=[True, False]), "mask has shape"),
        (lambda: VP.loss(identity, X, mask=X / 2), "mask must hold booleans"),
        (lambda: VP.loss(identity, X, reduction="max"), "reduction"),
        (lambda: VP.loss(identity, X, xt=X), "xt needs the time"),
        (lambda: VP.loss(identity, X, times=torch.distributions.Uniform(0.5, 1)), "biased"),
        (lambda: VP.loss(identity, X, generator=0), "torch.Generator"),
        (lambda: VP.loss(identity, X, generator=[seeded()]), "one per sample"),
        (lambda: VP.corrupt(X, 500), r"t = 500.* outside the time range \[0, 1\]"),
        (lambda: VP.corrupt(X, math.nan), "outside the time range"),
        (lambda: MASKING.corrupt(TOKENS, [0.5, -0.25]), "t = -0.25 is outside"),
        (lambda: VP.corrupt(X, [0.1, 0.2, 0.3]), r"t must .* shape \[2\]"),
        (lambda: VP.integrand(X, X, X, 0), "t must be above 0"),
        (lambda: VP.log_transition(X.T, X, 0.5), "xt has shape"),
        (lambda: VP.step(X, X, 0.2, 0.5), "a step goes back in time"),
        (lambda: VP.step(with_entry(X, math.nan), X, 0.5, 0.2), r"output nan at index \[1, 2\]"),
        (lambda: MASKING.sample(lambda x, t: LOGITS * math.nan, (2, 3)), "NaN"),
        (lambda: VP.sample(identity, (2, -3)), "shape"),
        (lambda: VP.sample(identity, (2, 3), steps=0), "steps"),
        (lambda: VP.sample(identity, (2, 3), steps=[0.1, 0.5]), "decrease"),
        (lambda: VP.sample(identity, (2, 3), steps=[999, 500]), "outside the time range"),
        (lambda: VP.sample(identity, (2, 3), solver="heun"), "solver"),
        (lambda: VP.sample(identity, (2, 3), known=X), "known and mask"),
        (lambda: VP.sample(identity, (2, 3), dtype=torch.int64), "dtype"),
    ],
)
def test_a_bad_argument_is_refused(call, message):
    with pytest.raises(dmmc.Error, match=message):
        call()
