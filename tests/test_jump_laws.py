"""The forward process of generators with no transition density, against grids and characteristic functions."""

import math
import re

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import ks_limit
from oracles.jumps import NAMES, R, bell, both, x, y, z
from scipy import integrate, linalg, special, stats

import dmmc
from dmmc import Generator, t

R2, R3, P = dmmc.Real(2), dmmc.Real(3), dmmc.Positive()
v, w = R2.y - R2.x, R3.y - R3.x
COUNT = 100_000


def noised(generator, start, time=1.0, count=COUNT, backend="torch"):
    x0 = torch.tensor(start, dtype=torch.float64).expand(count, *np.shape(start))
    return dmmc.compile(generator, backend=backend).corrupt(x0, time).numpy()


def assert_characteristic(samples, frequencies, expected):
    found = np.exp(1j * samples.reshape(len(samples), -1) @ np.atleast_2d(np.transpose(frequencies))).mean(0)
    assert np.abs(found - expected).max() < 4 / math.sqrt(len(samples))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thinned
def test_noised_data_solves_the_forward_equation(name):
    generator, grid = both(name)
    model, data = dmmc.compile(generator, backend="numba"), grid.draw(COUNT)
    for time in (0.1, model.horizon):
        assert grid.distance(model.corrupt(data, time), time) < ks_limit(COUNT)


LINES = {
    "laplace": (3 * sp.exp(-2 * abs(z - 0.3)), lambda z: 3 * np.exp(-2 * abs(z - 0.3)), "exponential"),
    "uniform": (sp.Piecewise((2, (z > -0.5) & (z < 1)), (0, True)), lambda z: 2 * (-0.5 < z < 1), "uniform"),
    "box": (sp.Heaviside(1 - z**2), lambda z: 1.0 * (abs(z) < 1), "uniform"),
    "triangle": (sp.Piecewise((2 - 2 * abs(z), abs(z) < 1), (0, True)), lambda z: max(0, 2 - 2 * abs(z)), "power-law"),
    "tent": (2 * sp.Max(0, 1 - abs(z)), lambda z: max(0, 2 - 2 * abs(z)), "power-law"),
    "lomax": (4 * (1 + abs(z)) ** -4.5, lambda z: 4 * (1 + abs(z)) ** -4.5, "power-law"),
    "pareto": (sp.Piecewise((3 / z**4, abs(z) > 1), (0, True)), lambda z: 3 / z**4 if abs(z) > 1 else 0, "power-law"),
    "erlang": (sp.Heaviside(z) * z**2 * sp.exp(-z), lambda z: z**2 * np.exp(-z) if z > 0 else 0, "gamma"),
    "expanded": (sp.exp(-(x**2) + 2 * x * y - y**2 + y - x), lambda z: np.exp(z - z**2), "Gaussian"),
    "sum": (
        bell(z, 1, 0.3) + 2 * 3 ** -abs(z),
        lambda z: stats.norm.pdf(z, 1, 0.3) + 2 * 3.0 ** -abs(z),
        "Gaussian",
    ),
    "logistic": (1 / sp.cosh(z - 1) ** 2, lambda z: 1 / np.cosh(z - 1) ** 2, "tabulated"),
    "wavy": ((1 + sp.cos(3 * z)) * sp.exp(-(z**2)), lambda z: (1 + np.cos(3 * z)) * np.exp(-(z**2)), "Gaussian"),
    "spike": (sp.exp(-abs(z)) / sp.sqrt(abs(z)), lambda z: np.exp(-abs(z)) / abs(z) ** 0.5, "tabulated"),
}


@pytest.mark.parametrize("name", LINES)
def test_a_kernel_on_the_line_has_its_levy_exponent(name):
    declared, density, kind = LINES[name]
    generator, frequencies = Generator(R, jump=(1 + t) * declared), [0.2, 0.7, 2.0, 6.0]
    assert f"{kind} ({'by rejection' if name in ('logistic', 'wavy', 'spike') else 'exactly'})" in str(
        dmmc.derive(generator).transition
    )

    def exponent(xi):
        return sum(
            integrate.quad(lambda z: np.expm1(1j * xi * z) * density(z), *ends, complex_func=True, limit=400)[0]
            for ends in ((-60, -1), (-1, -0.5), (-0.5, 0), (0, 1), (1, 60))
        )

    assert_characteristic(
        noised(generator, 0.0, 0.5), frequencies, np.exp([0.625 * exponent(xi) for xi in frequencies])
    )


@pytest.mark.parametrize(
    ("space", "declared", "exponent"),
    [
        (R2, sp.exp(-abs(v[0]) - 2 * abs(v[1])), lambda a, b: 8 / (1 + a**2) / (4 + b**2) - 2),
        (R2, sp.exp(-sp.sqrt(v.dot(v))) / sp.pi, lambda a, b: 2 * (1 + a**2 + b**2) ** -1.5 - 2),
        (R2, sp.exp(-v.dot(v) + v[0] * v[1]) / 2, lambda a, b: np.pi / 3**0.5 * np.expm1(-(a**2 + a * b + b**2) / 3)),
        (R2, sp.DiracDelta(v[0] - v[1]) * bell(v[0]), lambda a, b: np.expm1(-((a + b) ** 2) / 2)),
        (R2, sp.DiracDelta(v[0] - 1) * sp.DiracDelta(2 * v[1] + 1), lambda a, b: np.expm1(1j * (a - b / 2)) / 2),
        (R2, 1 / (sp.pi**2 * (1 + v[0] ** 2) * (1 + v[1] ** 2)), lambda a, b: np.expm1(-abs(a) - abs(b))),
        (R2, (1 + v.dot(v)) ** -1.5 / sp.pi, lambda a, b: 2 * np.expm1(-np.hypot(a, b))),
        (
            R3,
            sp.Piecewise((0.5, w.dot(w) < 1), (0, True)),
            lambda *xi: 2 * np.pi * (special.spherical_jn(1, r := np.linalg.norm(xi, axis=0)) / r - 1 / 3),
        ),
    ],
)
def test_a_kernel_on_vectors_has_its_levy_exponent(space, declared, exponent):
    frequencies = np.random.default_rng(0).normal(size=(6, space.d))
    samples = noised(Generator(space, jump=declared), [0.0] * space.d)
    assert_characteristic(samples, frequencies, np.exp(exponent(*frequencies.T)))


def test_a_square_and_a_stable_kernel_in_halves_are_drawn_exactly():
    square = Generator(R2, jump=sp.Piecewise((0.5, sp.Max(abs(v[0]), abs(v[1])) < 1), (0, True)))
    assert "uniform (exactly)" in dmmc.derive(square).transition.rule
    xi = np.random.default_rng(0).normal(size=(6, 2))
    assert_characteristic(noised(square, [0.0, 0.0]), xi, np.exp(2 * np.sinc(xi / np.pi).prod(1) - 2))
    halves = Generator(R, jump=sp.Piecewise((z**-2.5, z > 0), ((-z) ** -2.5, True)))
    assert "drawn exactly" in dmmc.derive(halves).transition.rule
    xi = np.array([0.1, 0.4, 1.0])
    assert_characteristic(noised(halves, 0.0), xi, np.exp(-math.sqrt(2) * special.gamma(-1.5) * xi**1.5))


def logistic(value):
    return sp.exp(-value) / (1 + sp.exp(-value)) ** 2


@pytest.mark.parametrize(
    "density", [logistic(y - x / 2), sp.exp(-((y - x / 2) ** 4)) / 1.812805, 25 * sp.exp(-50 * abs(y - x / 2))]
)
def test_a_kernel_that_follows_the_state_keeps_its_rate_far_out(density):
    """Each jump halves the mean, and they come at the rate 1."""
    model = dmmc.compile(Generator(R, jump=density), backend="torch")
    states = model.corrupt(torch.full((20_000,), 400.0), 1.0, generator=torch.Generator().manual_seed(0))
    assert (states == 400).float().mean() == pytest.approx(1 / math.e, abs=0.014)
    assert states.mean() == pytest.approx(400 * math.exp(-0.5), abs=4)


def test_a_tabulated_kernel_may_widen_with_time():
    xi = np.array([0.3, 1.0, 4.0])
    samples = noised(Generator(R, jump=t / (sp.pi * (t**2 + z**2))), 0.0)
    assert_characteristic(samples, xi, np.exp(-np.expm1(-xi) / xi - 1))


def test_a_density_that_overflows_in_its_tail_gives_a_finite_loss():
    model = dmmc.compile(Generator(R, jump=logistic(20 * y - 10 * x)), objective="density_free", backend="torch")
    states, seeded = torch.zeros(4000), torch.Generator().manual_seed(0)
    # A flat potential leaves L*1: jumps arrive at the rate 1/10, and leave at 1/20.
    loss = model.loss(lambda x, t: 0 * x, states, t=0.5, xt=states, generator=seeded)
    assert loss == pytest.approx(0.05, rel=0.05)


def test_a_drift_matrix_carries_each_jump_from_its_own_time():
    slope, frequencies = np.array([[-1, 3], [-2, -1]]), np.random.default_rng(0).normal(size=(6, 2))
    generator = Generator(R2, sp.Matrix(slope) * R2.x, jump=4 * t * sp.DiracDelta(v[0] - 1) * sp.DiracDelta(v[1]))
    noise = integrate.quad_vec(lambda s: 4 * s * np.expm1(1j * frequencies @ linalg.expm(slope * (1 - s))[:, 0]), 0, 1)
    start = 1j * frequencies @ linalg.expm(slope) @ [1, 2]
    assert_characteristic(noised(generator, [1.0, 2.0]), frequencies, np.exp(start + noise[0]))


def test_jumps_in_proportion_are_exact_in_the_logarithm():
    merton = Generator(P, 0, P.x**2 / 4, 2 * bell(sp.log(P.y / P.x), -0.2, 0.4) / P.y)
    assert "drawn exactly" in dmmc.derive(merton).transition.rule
    xi = np.array([0.5, 1.5, 4.0])
    exponent = 1j * xi * (math.log(3) - 1 / 8) - xi**2 / 8 + 2 * np.expm1(-0.2j * xi - 0.08 * xi**2)
    assert_characteristic(np.log(noised(merton, 3.0)), xi, np.exp(exponent))


def test_a_state_dependent_fixed_jump_and_a_wall_keep_their_moments():
    halving = noised(Generator(R, 0, 1, 2 * sp.DiracDelta(y - x / 2)), 3.0, backend="numba")
    assert halving.mean() == pytest.approx(3 / math.e, abs=0.015)
    kicked = Generator(P, 2 * (1 - P.x), P.x, 2 * sp.Heaviside(P.y - P.x) * sp.exp(2 * (P.x - P.y)))
    states = noised(kicked, 0.05, backend="numba")
    assert states.min() > 0
    assert states.mean() == pytest.approx(1.25 - 1.2 * math.exp(-2), abs=0.01)


@pytest.mark.parametrize(("alpha", "d"), [(0.3, None), (1.0, None), (1.8, None), (1.99, None), (0.7, 2), (1.5, 3)])
def test_stable_noising_is_exact(alpha, d):
    frequencies = np.random.default_rng(0).normal(size=(8, d or 1)) * np.geomspace(0.1, 5, 8)[:, None]
    signal = math.exp(-(0.1 * 0.3 + 9.95 * 0.3**2) / alpha)
    samples = noised(dmmc.processes.alpha_stable(alpha, d), [2.0] * d if d else 2.0, 0.3)
    exponent = 2j * signal * frequencies.sum(1) - (1 - signal**alpha) * np.linalg.norm(frequencies, axis=1) ** alpha
    assert_characteristic(samples, frequencies, np.exp(exponent))


def test_a_stable_schedule_may_come_in_pieces():
    generator, xi = Generator(R, jump=sp.Piecewise((1, t < 0.5), (3, True)) / (sp.pi * z**2)), np.array([0.1, 0.5, 1])
    assert_characteristic(noised(generator, 0.0), xi, np.exp(-2 * xi))
    assert np.isfinite(noised(Generator(R, -x, jump=generator.jump), 1.0, 0.5, count=8)).all()


def test_stable_noise_per_coordinate_is_independent():
    axes = sp.DiracDelta(v[1]) / (sp.pi * v[0] ** 2) + 2 * sp.DiracDelta(v[0]) / (sp.pi * v[1] ** 2)
    frequencies = np.random.default_rng(0).normal(size=(6, 2))
    assert_characteristic(noised(Generator(R2, jump=axes), [0.0, 0.0]), frequencies, np.exp(-abs(frequencies) @ [1, 2]))


def test_stable_tails_reach_as_far_in_float32_as_they_should():
    cauchy = dmmc.compile(Generator(R, jump=1 / (sp.pi * z**2)))
    sizes = cauchy.corrupt(torch.zeros(20_000_000), 1.0).abs()
    for radius in (1e2, 1e4, 1e6):
        assert stats.binomtest(int((sizes > radius).sum()), len(sizes), 2 * stats.cauchy.sf(radius)).pvalue > 1e-4


def test_the_torus_wraps_in_every_precision():
    model = dmmc.compile(dmmc.processes.torus_jumps(), backend="torch")
    frequencies = 2 * np.pi * np.array([[1, 0], [1, -1], [0, 3]])
    exponent = 1j * frequencies @ [0.95, 0.0] + 1.6 * np.expm1(-((0.15 * frequencies) ** 2).sum(1) / 2)
    assert_characteristic(noised(dmmc.processes.torus_jumps(), [0.95, 0.0], 0.1), frequencies, np.exp(exponent))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        xt = model.corrupt(torch.zeros(20_000, 2, dtype=dtype), 0.5)
        assert xt.dtype == dtype and xt.min() >= 0 and xt.max() < 1


@pytest.mark.parametrize(
    ("name", "route", "reference"),
    [
        ("jump_diffusion", "drawn exactly", "from x = 0"),
        ("stable", "drawn exactly", "a stable law"),
        ("double_well", "not affine.*simulated", r"log π \+ const = -x\*\*4 \+ 2\*x\*\*2"),
        ("metropolis", "depend on the state.*simulated.*by rejection", "detailed balance"),
        ("multiplicative", "simulated", r"-5\*log"),
    ],
)
def test_the_derivation_names_the_route_and_the_reference(name, route, reference):
    derivation = dmmc.derive(both(name)[0])
    assert re.search(route, derivation.transition.rule)
    assert re.search(reference, str(derivation.reference))
    assert "Transition law" in derivation.latex()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Generator(R, jump=sp.Heaviside(z) * z**-2.5), "compensated=True"),
        (lambda: Generator(R, 0, 1, sp.DiracDelta(y)), "reset to one point"),
        (lambda: Generator(R2, jump=sp.DiracDelta(v[0]) * abs(v[1]) ** -3.5), "too many small"),
        (lambda: Generator(R2, jump=sp.DiracDelta(v[0]) / (1 + abs(v[1]))), "no finite mass"),
        (lambda: Generator(R2, jump=sp.DiracDelta(v.norm() - 1)), "curved surface"),
        (lambda: Generator(dmmc.Torus(), 0, 1, sp.DiracDelta(dmmc.Torus().y - 2 * dmmc.Torus().x)), "one-to-one"),
        (lambda: Generator(R, 0, sp.Piecewise((1, x < 0.3), (2, True))), "discontinuous at x = 0.3"),
        (lambda: Generator(dmmc.Torus(), -dmmc.Torus().x, 1), "not periodic"),
        (lambda: dmmc.Torus(period=0), "period"),
    ],
)
def test_refusals(declare, message):
    with pytest.raises(dmmc.Error, match=message):
        dmmc.compile(declare())


def test_an_exploding_process_and_data_off_the_torus_are_reported():
    with pytest.raises(dmmc.Error, match=r"explodes|past the range"):
        dmmc.compile(Generator(R, x**3, 1), backend="torch").corrupt([5.0], 1.0)
    with pytest.raises(dmmc.Error, match=r"-0.25.*wrap"):
        dmmc.compile(dmmc.processes.torus_jumps(), backend="torch").corrupt([[0.5, -0.25]], 0.5)


def test_a_schedule_that_starts_late_leaves_the_small_jumps_a_cutoff():
    late = dmmc.compile(Generator(R, jump=sp.Heaviside(t - 0.3) * sp.exp(-abs(z)) * abs(z) ** -2.5))
    # The variance grows at the rate ∫z²k = 2Γ(½).
    assert late.corrupt(torch.zeros(COUNT), 0.5).var().item() == pytest.approx(0.4 * math.sqrt(math.pi), rel=0.04)


def test_the_rate_of_a_fixed_jump_may_have_negative_terms():
    space = dmmc.Torus()
    jump = (1 + sp.sin(2 * sp.pi * space.x) / 2) * sp.DiracDelta(space.y - space.x - 0.3)
    xt = dmmc.compile(dmmc.Generator(space, jump=jump), backend="torch").corrupt(torch.full((40_000,), 0.25), 0.5)
    assert float((xt == 0.25).float().mean()) == pytest.approx(np.exp(-1.5 * 0.5), abs=0.01)
