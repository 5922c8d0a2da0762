"""The Gaussian catalogue, schedules with integrals or steep ends, and parameters: by site, and absent from code."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import sympy as sp
import torch

import dmmc
from dmmc import processes, t

E, S = dmmc.Real(), sp.Symbol("s")


def linear(u):
    return 0.1 * u + 9.95 * u * u


def cosine(u):
    return np.cos(np.pi / 2 * (u + 0.008) / 1.008) / np.cos(np.pi / 2 * 0.008 / 1.008)


def preserving(beta):
    return dmmc.Generator(E, drift=-beta * E.x / 2, diffusion=beta)


def sub_preserving(beta):
    return dmmc.Generator(
        E, drift=-beta * E.x / 2, diffusion=beta * (1 - sp.exp(-2 * sp.Integral(beta.subs(t, S), (S, 0, t))))
    )


def bumps(u):
    return scipy.integrate.quad(lambda v: 3 * np.exp(np.sin(5 * v)), 0, u, epsabs=0, epsrel=1e-12)[0]


def from_exponent(exponent):
    return np.exp(-exponent / 2), np.sqrt(-np.expm1(-exponent))


# Each declaration, and its α and σ.
LAWS = {
    "cosine": (
        lambda: processes.variance_preserving(schedule="cosine"),
        lambda u: (cosine(u), (1 - cosine(u) ** 2) ** 0.5),
    ),
    "sub": (processes.sub_variance_preserving, lambda u: (np.exp(-linear(u) / 2), -np.expm1(-linear(u)))),
    "exploding": (processes.variance_exploding, lambda u: (1, 0.01 * np.expm1(2 * u * np.log(5000)) ** 0.5)),
    "edm": (processes.edm, lambda u: (1, u)),
    "rectified": (processes.rectified_flow, lambda u: (1 - u, u)),
    "integral": (
        lambda: sub_preserving(3 * sp.exp(sp.sin(5 * t))),
        lambda u: (np.exp(-bumps(u) / 2), -np.expm1(-bumps(u))),
    ),
    "steep": (lambda: preserving(1 / (1 - t) ** 2), lambda u: from_exponent(u / (1 - u))),
    "stiff": (lambda: preserving(1e5 * (1 + t * sp.exp(sp.sin(t)))), lambda u: (0, 1) if u > 1e-3 else None),
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", LAWS)
def test_the_law_of_a_schedule(name):
    declare, moments = LAWS[name]
    model, x0 = dmmc.compile(declare(), backend="torch"), torch.tensor([1.5], dtype=torch.float64)
    for time in model.horizon * np.array([2e-3, 0.03, 0.4, 0.9, 0.999, 1 - 1e-7]):
        alpha, sigma = moments(time)
        found = model.log_transition(alpha * x0 + 2 * sigma, x0, time)
        assert float(found) == pytest.approx(scipy.stats.norm.logpdf(2) - np.log(sigma), abs=1e-6)
    assert "alpha" in dmmc.derive(declare()).latex()


@pytest.mark.parametrize("predict", ["noise", "data"])
def test_a_steep_schedule_recovers_two_modes(predict):
    model, modes = dmmc.compile(LAWS["steep"][0](), predict, backend="torch"), torch.tensor([1.0, 3.0]).double()

    def net(x, time):
        alpha, sigma = from_exponent(float(time[0]) / max(1 - float(time[0]), 1e-12))
        data = (-0.5 * ((x[:, None] - alpha * modes) / sigma) ** 2 + torch.tensor([0.25, 0.75]).log()).softmax(
            1
        ) @ modes
        return data if predict == "data" else (x - alpha * data) / sigma

    found = model.sample(net, 4000, steps=64, dtype=torch.float64, generator=seeded())
    assert (found[:, None] - modes).abs().amin(1).max() < 1e-3
    assert float((found < 2).double().mean()) == pytest.approx(0.25, abs=0.03)


def rough(scale):
    return preserving(dmmc.Parameter("scale", scale) * sp.exp(sp.sin(5 * t)))


def oscillator(friction):
    plane, gamma = dmmc.Real(2), dmmc.Parameter("gamma", friction)
    return dmmc.Generator(plane, drift=[plane.x[1], -plane.x[0] - gamma * plane.x[1]], diffusion=sp.diag(0, gamma))


PAIRS = {
    "linear": (processes.variance_preserving, (0.1, 20), (0.3, 11)),
    "cosine": (lambda s: processes.variance_preserving(schedule="cosine", offset=s), (0.008,), (0.03,)),
    "sub": (processes.sub_variance_preserving, (0.1, 20), (0.25, 17)),
    "exploding": (processes.variance_exploding, (0.01, 50), (0.002, 348)),
    "edm": (processes.edm, (80,), (35.5,)),
    "tabulated": (rough, (3,), (40,)),
    "coupled": (oscillator, (2,), (25,)),
    "by site": (rough, ([3, 4],), ([5, 6, 7],)),
    "wide": (lambda k: processes.geometric_brownian(np.eye(24) + k), (0.1,), (0.37,)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_new_value_compiles_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DMMC_CACHE", str(tmp_path))
    declare, *values = PAIRS[name]
    sources, files = [], []
    for arguments in values:
        model = dmmc.compile(declare(*arguments), backend="torch")
        x0 = torch.ones(4, *np.shape(arguments[0]), *[model.site.d] * bool(model.site.d))
        model.loss(lambda x, _: 0 * x, x0)
        model.step(0 * x0, x0, 0.5, 0.4)
        sources.append([model.source(backend) for backend in ("triton", "numba", "torch")])
        files.append(sorted(tmp_path.rglob("*.py")))
    assert sources[0] == sources[1]
    assert files[0] == files[1]


@pytest.mark.parametrize("shape", [(3, 1, 1), (4, 1), (5,), (3, 4, 5)])
@pytest.mark.parametrize("tabulated", [False, True])
def test_each_site_has_its_own_schedule(shape, tabulated):
    scales = np.random.default_rng(0).choice([0.5, 1, 2, 3.5] if tabulated else np.linspace(0.5, 3, 99), shape)
    generator = rough(3 * scales) if tabulated else preserving(dmmc.Parameter("scale", scales) * (0.1 + 19.9 * t))
    model, times = dmmc.compile(generator, backend="auto" if shape == (3, 1, 1) else "torch"), [0.1, 0.5]
    exponents = np.multiply.outer(
        [(bumps if tabulated else linear)(u) for u in times], np.broadcast_to(scales, (3, 4, 5))
    )
    alpha, sigma = map(torch.tensor, from_exponent(exponents))
    x0 = torch.randn(2, 3, 4, 5, dtype=torch.float64, generator=seeded())
    expected = torch.distributions.Normal(alpha * x0, sigma).log_prob(x0.flip(1))
    torch.testing.assert_close(model.log_transition(x0.flip(1), x0, times), expected)


def test_a_schedule_per_channel_of_an_image_law_trains_and_samples():
    positive, sigma = dmmc.Positive(), dmmc.Parameter("σ", torch.tensor([[0.5], [1.0], [3.0]]))
    generator = dmmc.Generator(positive, volatility=sigma * positive.x)
    model = dmmc.compile(generator, backend="torch")
    data = (1 + 0.5 * torch.randn(4000, 3, 2, generator=seeded())).exp()
    moved = (model.corrupt(data, 1.0, generator=seeded(1)) / data).log()
    np.testing.assert_allclose(moved.std((0, 2)), [0.5, 1, 3], rtol=0.03)
    np.testing.assert_allclose(moved.mean((0, 2)), [-0.125, -0.5, -4.5], rtol=0.03, atol=0.03)
    net = dmmc.MLP(model, data)
    model.loss(net, data[:32]).backward()
    found = model.calibrate(data).sample(net, data.shape, steps=64, generator=seeded(2)).log()
    np.testing.assert_allclose(found.mean((0, 2)), 1, atol=0.03)
    np.testing.assert_allclose(found.std((0, 2)), 0.5, atol=0.04)
    assert "one value per site" in dmmc.derive(generator).latex()
    with pytest.raises(dmmc.Error, match=r"t = 2\.0 is outside"):
        model.corrupt(data[:2], [0.5, 2.0])


def test_parameters_by_site_are_refused_where_they_do_not_fit():
    k, chain = dmmc.Parameter("k", [0, 1, 2]), dmmc.Finite(4)
    refusals = {
        "does not broadcast": lambda: dmmc.compile(preserving(1 + k)).corrupt(torch.zeros(3, 4), 0.5),
        "do not broadcast": lambda: preserving(k + dmmc.Parameter("other", [1, 2])),
        "k = 0.*negative": lambda: preserving(k - 0.5),
        "needs a Gaussian law": lambda: dmmc.compile(dmmc.Generator(chain, jump=1 + k)),
        "varies by site": lambda: dmmc.compile(dmmc.Generator(E, drift=(k - 2) * E.x**3, diffusion=1)),
        "one number for all sites": lambda: dmmc.Generator(E, diffusion=1, horizon=1 + k),
        "not finite": lambda: dmmc.Parameter("k", [1, np.nan]),
    }
    for message, call in refusals.items():
        with pytest.raises(dmmc.Error, match=message):
            call()
