"""`Product`: a diffusion, a chain and a jump process with one network, one clock and one loss."""

import math
import pickle

import numpy as np
import pytest
import torch
from oracles.checks import assert_frequencies, ks_limit, seeded
from scipy import stats

import dmmc
from dmmc import processes

PRODUCT = dmmc.Product(
    value=processes.variance_preserving(), label=processes.masking(3), angle=processes.torus_jumps(None)
)
PRIOR, MEANS, PHASES = torch.tensor([0.3, 0.7]), torch.tensor([-1.0, 2.0]), torch.tensor([0.0, 0.5])
WIDTH, DEPTH = 0.3, 0.9


def draw(count):
    """The label sets the value's mean, and the crest of the angle's density 1 + DEPTH·cos."""
    label = torch.multinomial(PRIOR, count, replacement=True)
    grid = np.linspace(0, 1, 2001)
    angle = torch.from_numpy(np.interp(torch.rand(count), wave_cdf(grid), grid)).float()
    return {"value": MEANS[label] + WIDTH * torch.randn(count), "label": label, "angle": (angle + PHASES[label]) % 1}


def wave_cdf(u):
    return u + DEPTH * np.sin(2 * np.pi * u) / (2 * np.pi)


def exact(x, t):
    t = t[:, None]
    signal = torch.exp(-(0.1 * t + 9.95 * t**2) / 2)
    variance, gap = 1 - signal**2 * (1 - WIDTH**2), x["value"][:, None] - signal * MEANS
    depth = DEPTH * torch.exp(16 * t * math.expm1(-((2 * math.pi * 0.15) ** 2) / 2))
    logits = (
        PRIOR.log() - gap**2 / (2 * variance) + (1 + depth * (2 * math.pi * (x["angle"][:, None] - PHASES)).cos()).log()
    )
    logits = logits.masked_fill(x["label"][:, None] == 1 - torch.arange(2), -torch.inf)
    noise = (logits.softmax(1) * gap / variance * (1 - signal**2).sqrt()).sum(1)
    return {"value": noise, "label": torch.nn.functional.pad(logits, (0, 1)), "angle": logits.logsumexp(1)}


@pytest.fixture(scope="module")
def model():
    return dmmc.compile(PRODUCT, backend="torch").eval()


def test_the_exact_network_returns_the_joint_law(model):
    samples = model.sample(exact, dict.fromkeys(PRODUCT.parts, (6000,)))
    label = samples["label"]
    assert_frequencies(label, [0.3, 0.7, 0])
    assert stats.kstest((samples["value"] - MEANS[label]) / WIDTH, "norm").statistic < ks_limit(6000)
    assert stats.kstest((samples["angle"] - PHASES[label]) % 1, wave_cdf).statistic < ks_limit(6000)


def test_a_known_part_conditions_the_others(model):
    samples = model.sample(exact, dict.fromkeys(PRODUCT.parts, (3000,)), known={"label": [0]}, steps=128)
    assert (samples["label"] == 0).all()
    assert stats.kstest((samples["value"] + 1) / WIDTH, "norm").statistic < ks_limit(3000)


def test_the_loss_is_the_sum_of_the_parts_time_integrals():
    parts = {"value": PRODUCT.parts["value"], "label": PRODUCT.parts["label"]}
    model, calls = dmmc.compile(dmmc.Product(**parts), backend="torch"), []
    x0 = {"value": torch.zeros(20_000, 3), "label": torch.zeros(20_000, 5, dtype=torch.long)}

    def net(x, t):
        calls.append(t)
        return {"value": torch.zeros(20_000, 3), "label": torch.zeros(20_000, 5, 3)}

    # With no noise predicted, the integral is half the change in log(e^∫β − 1).
    start, end = (math.log(math.expm1(0.1 * t + 9.95 * t**2)) for t in (model.t_min, 1))
    expected = (3 * (end - start) / 2 + 5 * math.log(2)) / 8
    assert model.loss(net, x0).item() == pytest.approx(expected, rel=0.01)
    assert len(calls) == 1


def test_reductions_masks_and_gradients(model):
    x0, scale = draw(64), torch.ones((), requires_grad=True)
    mask = {"label": torch.arange(64) % 4 > 0}

    def net(x, t):
        return {name: scale * out.clamp(min=-50) for name, out in exact(x, t).items()}

    each, total, mean = (
        model.loss(net, x0, mask=mask, reduction=r, generator=seeded()) for r in ("none", "sum", "mean")
    )
    assert not each["label"][::4].any()
    torch.testing.assert_close(sum(values.sum() for values in each.values()), total)
    torch.testing.assert_close(mean * (64 * 3 - 16), total)
    torch.testing.assert_close(*(torch.autograd.grad(value, scale)[0] for value in (mean * 176, total)))


def test_one_potential_serves_all_parts():
    product = dmmc.Product(value=PRODUCT.parts["value"], angle=PRODUCT.parts["angle"])

    def potential(x, t):
        return (2 * math.pi * x["angle"]).cos() * x["value"] - x["value"] ** 2

    def by_part(x, t):
        return {"value": (2 * math.pi * x["angle"]).cos() - 2 * x["value"], "angle": potential(x, t)}

    x0 = {"value": torch.randn(32), "angle": torch.rand(32)}
    whole, mixed = (dmmc.compile(product, predict, backend="torch") for predict in ("potential", {"value": "score"}))
    torch.testing.assert_close(
        whole.loss(potential, x0, generator=seeded()), mixed.loss(by_part, x0, generator=seeded())
    )
    torch.testing.assert_close(
        *(m.step(n, x0, 0.5, 0.4, generator=seeded()) for m, n in ((whole, potential), (mixed, by_part)))
    )


def test_calibration_is_kept_whatever_the_order_and_names_of_the_parts():
    parts = {"a.b": processes.geometric_brownian(2), "keys": processes.masking(3)}
    first, second = (dmmc.compile(dmmc.Product(**p), backend="torch") for p in (parts, dict(reversed(parts.items()))))
    first.calibrate({"a.b": torch.rand(200) + 5, "keys": torch.randint(2, (200,))})
    second.load_state_dict(pickle.loads(pickle.dumps(first)).state_dict())
    assert torch.equal(*(model.parts["a.b"].get_extra_state() for model in (first, second)))
    assert len(second.parts["a.b"].get_extra_state()) > 4


def test_the_derivation_shows_every_part():
    derivation = dmmc.derive(dmmc.Product(**{"x_$": PRODUCT.parts["value"], "label": PRODUCT.parts["label"]}))
    assert derivation["label"].transition.rule in derivation.latex()
    assert r"x\_\$: Generator" in derivation.latex()


def test_fit_and_the_default_network_learn_how_parts_depend_on_each_other():
    data = {name: values for name, values in draw(20_000).items() if name != "angle"}
    model = dmmc.compile(dmmc.Product(**{name: PRODUCT.parts[name] for name in data}))
    net = dmmc.MLP(model, data, width=32, depth=2)
    dmmc.fit(model, net, data, steps=500, lr=1e-2, progress=False)
    samples = model.sample(net, dict.fromkeys(data, (2000,)))
    assert ((samples["value"] > 0.5) == samples["label"]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: dmmc.Product(processes.masking(3)), "by name"),
        (lambda m: dmmc.Product(a=processes.masking(3), b=dmmc.Generator(dmmc.Real(), 0, 1, horizon=2)), "one clock"),
        (lambda m: dmmc.compile(PRODUCT, "noise"), "part 'label'"),
        (lambda m: m.loss(exact, torch.zeros(4)), "dict with the entries value, label, angle"),
        (lambda m: m.loss(exact, draw(4) | {"value": torch.zeros(5)}), "first axis"),
        (lambda m: m.loss(exact, draw(4) | {"label": torch.full((4,), 7)}), "part 'label'.* 7"),
        (lambda m: m.loss(lambda x, t: {"value": x["value"]}, draw(4)), "none for label"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(dmmc.Error, match=message):
        call(model)
