"""Wide vector sites, against moments from an ODE solver."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.special
import scipy.stats
import sympy as sp
import torch

import dmmc
from dmmc import t

D = 20
RANDOM = np.random.default_rng(0)
S = np.eye(D) + RANDOM.normal(size=(D, D)) / (2 * D**0.5)
A = RANDOM.normal(size=(D, D)) / D**0.5 - 1.5 * np.eye(D)
MU, RATES = RANDOM.normal(size=D), np.linspace(0.5, 3, D)
# Ten damped oscillators with noise in their velocities alone: D is singular, and A has no basis of eigenvectors.
JORDAN = np.kron(np.eye(D // 2), [[0, 4], [-1, -4]])
HALF = np.kron(S[: D // 2, : D // 2] @ S[: D // 2, : D // 2].T, [[0, 0], [0, 2]])
BETA = dmmc.Parameter("beta", 0.5 + 3 * t)
REAL, POSITIVE, SIX = dmmc.Real(D), dmmc.Positive(D), dmmc.Real(6)

# Each declaration, then A(t), c(t) and D(t) in its Gaussian coordinate.
CASES = {
    "gbm": (
        lambda: dmmc.Generator(POSITIVE, volatility=sp.diag(*POSITIVE.x) * sp.Matrix(S)),
        lambda u: (0 * A, -np.diag(S @ S.T) / 2, S @ S.T),
    ),
    "scalar": (
        lambda: dmmc.Generator(REAL, drift=-BETA * REAL.x / 2, diffusion=BETA),
        lambda u: (-(0.5 + 3 * u) / 2 * np.eye(D), 0 * MU, (0.5 + 3 * u) * np.eye(D)),
    ),
    "diagonal": (
        lambda: dmmc.Generator(REAL, drift=np.diag(RATES) @ (sp.Matrix(MU) - REAL.x), diffusion=1 + t),
        lambda u: (-np.diag(RATES), RATES * MU, (1 + u) * np.eye(D)),
    ),
    "dense": (
        lambda: dmmc.Generator(
            REAL, drift=BETA * (A @ REAL.x) + t * sp.Matrix(MU), diffusion=sp.exp(t) * dmmc.Table("D", S @ S.T)
        ),
        lambda u: ((0.5 + 3 * u) * A, u * MU, np.exp(u) * S @ S.T),
    ),
    "singular": (
        lambda: dmmc.Generator(REAL, drift=sp.Matrix(JORDAN) * REAL.x, diffusion=HALF),
        lambda u: (JORDAN, 0 * MU, HALF),
    ),
    "six": (
        lambda: dmmc.Generator(SIX, drift=(1 + t) * sp.Matrix(A[:6, :6]) * SIX.x, volatility=S[:6]),
        lambda u: ((1 + u) * A[:6, :6], 0 * MU[:6], S[:6] @ S[:6].T),
    ),
}
PAIRS = [
    (name, predict)
    for name in CASES
    for predict in ("noise", "score", "data", "flow", "velocity")
    if (predict != "velocity" or name in ("scalar", "diagonal")) and (name, predict) != ("singular", "flow")
]


class Oracle:
    def __init__(self, name):
        self.rates, self.is_log = CASES[name][1], name == "gbm"
        self.d = d = len(self.rates(0)[1])

        def change(u, state):
            (slope, push, noise), (signal, shift, covariance) = self.rates(u), self._parts(state)
            parts = slope @ signal, slope @ shift + push, slope @ covariance + covariance @ slope.T + noise
            return np.concatenate([part.ravel() for part in parts])

        start = np.append(np.eye(d), np.zeros(d + d * d))
        self.path = scipy.integrate.solve_ivp(
            change, (0, 1.01), start, "DOP853", dense_output=True, rtol=1e-12, atol=1e-16
        )

    def _parts(self, state):
        d = self.d
        return state[: d * d].reshape(d, d), state[d * d : d * d + d], state[d * d + d :].reshape(d, d)

    def at(self, time):
        signal, shift, covariance = self._parts(self.path.sol(time))
        return signal, shift, np.linalg.cholesky(covariance)

    def natural(self, x):
        return np.log(x.numpy()) if self.is_log else x.numpy()

    def declared(self, z):
        return torch.tensor(np.exp(z) if self.is_log else z)

    def output(self, predict, z0, zt, time):
        signal, shift, factor = self.at(time)
        noise = np.linalg.solve(factor, (zt - z0 @ signal.T - shift).T).T
        if predict == "score":
            score = -np.linalg.solve(factor.T, noise.T).T
            return (score - 1) / np.exp(zt) if self.is_log else score
        if predict == "flow":
            step = 1e-4 * time
            later, earlier = self.at(time + step), self.at(time - step)
            return (z0 @ (later[0] - earlier[0]).T + noise @ (later[2] - earlier[2]).T) / (2 * step)
        alpha, sigma = np.diag(signal), np.diag(factor)
        return {"noise": noise, "data": z0, "velocity": (alpha * noise - sigma * z0) / np.hypot(alpha, sigma)}[predict]


@pytest.fixture(scope="module")
def built():
    return {name: (declare(), Oracle(name)) for name, (declare, _) in CASES.items()}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_standard(noise):
    bound = 5 / len(noise) ** 0.5
    assert np.abs(noise.mean(0)).max() < bound
    assert np.abs(np.cov(noise.T) - np.eye(noise.shape[1])).max() < 1.5 * bound


@pytest.mark.parametrize("name", CASES)
def test_the_transition_law(built, name):
    generator, oracle = built[name]
    model, times = dmmc.compile(generator, backend="torch"), [0.02, 0.37, 1.0]
    x0 = oracle.declared(RANDOM.normal(size=(3, 4000, oracle.d)))
    xt = model.corrupt(x0, times, generator=seeded())
    found = model.log_transition(xt, x0, times)
    for z0, zt, time, values in zip(oracle.natural(x0), oracle.natural(xt), times, found, strict=True):
        noise = oracle.output("noise", z0, zt, time)
        assert_standard(noise)
        expected = scipy.stats.norm.logpdf(noise).sum(1) - np.log(np.diag(oracle.at(time)[2])).sum()
        np.testing.assert_allclose(values, expected - oracle.is_log * zt.sum(1), atol=1e-5)


@pytest.mark.parametrize(("name", "predict"), PAIRS)
def test_every_prediction_gives_the_same_loss_and_an_exact_step(built, name, predict):
    generator, oracle = built[name]
    model = dmmc.compile(generator, predict, backend="torch")
    z0, guess = RANDOM.normal(size=(2, 4000, oracle.d))
    xt = model.corrupt(oracle.declared(z0), 0.6, generator=seeded())
    zt = oracle.natural(xt)
    out = torch.tensor(oracle.output(predict, guess, zt, 0.6))
    signal, _, factor = oracle.at(0.6)
    error = (guess - z0) @ signal.T @ np.linalg.inv(factor @ factor.T)
    expected = 0.5 * (error @ oracle.rates(0.6)[2] * error).sum(1)
    np.testing.assert_allclose(model.integrand(out, oracle.declared(z0), xt, 0.6), expected, rtol=1e-5)
    out = torch.tensor(oracle.output(predict, z0, zt, 0.6))
    zs = oracle.natural(model.step(out, xt, 0.6, 0.25, generator=seeded(1)))
    assert_standard(oracle.output("noise", z0, zs, 0.25))
    np.testing.assert_allclose(oracle.natural(model.step(out, xt, 0.6, 0.0)), z0, atol=1e-4)


@pytest.mark.parametrize("name", ["gbm", "dense", "singular"])
def test_the_exact_network_recovers_two_modes(built, name):
    generator, oracle = built[name]
    model, modes, shares = dmmc.compile(generator, backend="torch"), np.array([1 + 0.3 * MU, 0.6 + 0 * MU]), [0.3, 0.7]

    def net(x, time):
        noises = np.array([oracle.output("noise", mode, oracle.natural(x), float(time[0])) for mode in modes])
        weights = scipy.special.softmax(np.log(shares)[:, None] - 0.5 * (noises**2).sum(-1), axis=0)
        return torch.tensor((weights[..., None] * noises).sum(0))

    model.calibrate(oracle.declared(modes.repeat([300, 700], axis=0)))
    found = oracle.natural(model.sample(net, (2000, D), steps=64, dtype=torch.float64, generator=seeded()))
    distances = np.abs(found[:, None] - modes).max(-1)
    assert distances.min(1).max() < 1e-3
    assert abs((distances[:, 0] < 1e-3).mean() - 0.3) < 0.04


@pytest.mark.parametrize("name", ["gbm", "six"])
def test_the_density_free_form_matches_its_definition(built, name):
    generator, oracle = built[name]
    model, d = dmmc.compile(generator, "potential", objective="density_free", backend="torch"), oracle.d
    x, weights = oracle.declared(0.3 * RANDOM.normal(size=(1, d))), torch.tensor(MU[:d])
    slope, _, noise = (torch.tensor(part) for part in oracle.rates(0.5))
    # A linear potential has no curvature, so the probes add no error.
    if oracle.is_log:
        scaled = weights * x[0]
        expected = (
            scaled @ noise @ scaled / 2 + scaled @ (noise.sum(1) + noise.diag()) + (noise.sum() + noise.trace()) / 2
        )
    else:
        expected = weights @ noise @ weights / 2 - slope.trace()
    assert float(model.loss(lambda x, _: x @ weights, x, t=0.5, xt=x)) == pytest.approx(float(expected), rel=1e-8)


@pytest.mark.parametrize(("name", "predict"), [("gbm", "noise"), ("gbm", "score"), ("dense", "noise")])
def test_masked_sites_gradients_and_seeds(built, name, predict):
    generator, oracle = built[name]
    model, mask = dmmc.compile(generator, predict, backend="torch"), torch.tensor([True, False, True])
    x0, times = oracle.declared(RANDOM.normal(size=(2, 3, D))), torch.tensor([0.3, 0.8])
    x0[:, 1] = -7
    xt = model.corrupt(x0, times, mask=mask, generator=[seeded(1), seeded(2)])
    assert torch.equal(xt[:, 1], x0[:, 1])
    torch.testing.assert_close(xt[1:], model.corrupt(x0[1:], times[1:], mask=mask, generator=[seeded(2)]))
    out = torch.zeros_like(x0, requires_grad=True)
    for reduction in ("mean", "none"):

        def loss(out, reduction=reduction):
            return 3 * model.loss(lambda *_: out, x0, mask=mask, t=times, xt=xt, reduction=reduction)

        assert torch.autograd.gradcheck(loss, out, fast_mode=True)
        assert torch.autograd.gradgradcheck(loss, out, fast_mode=True)


@pytest.mark.parametrize("name", ["gbm", "dense"])
def test_the_default_network_starts_from_the_moments_of_the_data(built, name):
    generator, oracle = built[name]
    model = dmmc.compile(generator, backend="torch")
    data = oracle.declared(2 + 0.5 * RANDOM.normal(size=(2000, D))).float()
    net = dmmc.MLP(model, data)
    model.loss(net, data[:64], generator=seeded()).backward()
    assert net.last.weight.grad.abs().max() > 0
    found = oracle.natural(model.calibrate(data).sample(net, (1000, D), steps=48, generator=seeded()))
    assert abs(found.mean() - 2) < 0.03
    # With no drift the untrained network takes C⁻¹z₀ to have independent entries, for CCᵀ = D, which widens the law.
    root = np.linalg.cholesky(S @ S.T) if name == "gbm" else np.eye(D)
    expected = 0.5 * np.sqrt((root**2 @ (np.linalg.inv(root) ** 2).sum(1)).mean())
    assert found.std() == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("is_dense", [False, True])
def test_the_loss_is_an_unbiased_time_integral(is_dense):
    """With a zero output its mean is ½ ∫ tr(Σ⁻¹D) dt, which is ½ log det Σ − ∫ tr A between the ends."""
    E, slope = dmmc.Real(40), scipy.linalg.block_diag(A, A.T) if is_dense else -np.eye(40)
    beta = 0.2 + 1.8 * t
    generator = dmmc.Generator(E, drift=beta * sp.Matrix(slope) * E.x, diffusion=beta)
    model, random = dmmc.compile(generator, backend="torch").eval(), seeded()
    level, ends = scipy.linalg.solve_continuous_lyapunov(slope, -np.eye(40)), []
    for elapsed in (0.2 * model.t_min + 0.9 * model.t_min**2, 1.1):
        signal = scipy.linalg.expm(elapsed * slope)
        ends.append(np.linalg.slogdet(level - signal @ level @ signal.T)[1] / 2 - elapsed * slope.trace())
    losses = [model.loss(lambda x, _: 0 * x, torch.ones(100, 40), generator=random) for _ in range(20)]
    assert float(torch.stack(losses).mean()) == pytest.approx(ends[1] - ends[0], rel=0.02)


def test_a_thousand_coordinates_are_never_written_out():
    E, sigma = dmmc.Positive(1024), np.tril(np.full((1024, 1024), 0.02)) + np.eye(1024)
    generator = dmmc.Generator(E, volatility=dmmc.diag(E.x) @ sigma)
    assert r"\operatorname{diag}(x)" in dmmc.derive(generator).latex()
    model, x0 = dmmc.compile(generator, backend="torch"), torch.ones(64, 1024, dtype=torch.float64)
    logs = model.corrupt(x0, 0.25, generator=seeded()).log().numpy() + (sigma**2).sum(1) / 8
    assert np.linalg.solve(sigma, logs.T).std() == pytest.approx(0.5, rel=0.02)
    with pytest.raises(dmmc.Error, match="matrix notation"):
        dmmc.derive(generator).forward(E.x[0])


def test_operators_apply_to_a_moderately_wide_site(built):
    found = dmmc.derive(built["singular"][0]).forward(REAL.x[1] ** 2).subs(dict.fromkeys(REAL.x, 1))
    assert float(found) == pytest.approx(2 * JORDAN[1].sum() + HALF[1, 1])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"drift": REAL.x.applyfunc(sp.tanh), "diffusion": 1}, "not affine"),
        ({"drift": A @ REAL.x.applyfunc(sp.tanh), "diffusion": 1}, "not affine"),
        ({"drift": -REAL.x * REAL.x.dot(REAL.x), "diffusion": 1}, "not affine"),
        ({"drift": A @ REAL.x - t * REAL.x, "diffusion": 1}, "different schedules"),
        ({"diffusion": 1 + REAL.x[0] ** 2}, "other coordinates"),
        ({"diffusion": 1, "jump": 1}, "it jumps"),
        ({"diffusion": S}, "not symmetric"),
        ({"diffusion": A + A.T + 3 * np.eye(D)}, "semi-definite"),
        ({"diffusion": t - 0.5}, "semi-definite"),
        ({"diffusion": np.eye(3)}, "shape"),
        ({"diffusion": sp.Symbol("q")}, "stray symbol"),
        ({"diffusion": HALF}, "never reaches"),
        ({"drift": A @ REAL.x}, "no noise"),
    ],
)
def test_anything_else_on_a_wide_site_is_refused(terms, message):
    with pytest.raises(dmmc.Error, match=message):
        dmmc.compile(dmmc.Generator(REAL, **terms))
