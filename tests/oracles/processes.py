"""The processes under test. Each is written twice: in the DSL, and as plain numbers for the oracles."""

import numpy as np
import sympy as sp

import dmmc
from dmmc import Generator, t
from oracles.chain import Chain
from oracles.diffusion import ASINH, LOG, SOFTPLUS, Diffusion

R, R2, R3, P, P2 = dmmc.Real(), dmmc.Real(2), dmmc.Real(3), dmmc.Positive(), dmmc.Positive(2)
delta = sp.KroneckerDelta


def variance_preserving(declared, beta, **options):
    return Diffusion(
        lambda: Generator(R, -declared * R.x / 2, declared), lambda s: (-beta(s) / 2, 0, beta(s)), **options
    )


def linear(space, rates, predictions=("noise", "score", "data", "flow"), horizon=1):
    """A process whose `rates` are written with arithmetic alone, and so serve both the DSL and the oracle."""
    slope, forcing, noise = map(sp.Matrix, rates(t))
    return Diffusion(
        lambda: Generator(space, slope * space.x + forcing, noise, horizon=horizon),
        rates,
        space.d,
        horizon=horizon,
        predictions=predictions,
    )


def random_diffusion(seed):
    """A drift that does not commute with itself in time, correlated noise, and for odd seeds the image under exp."""
    random, d = np.random.default_rng(seed), 2 + seed // 2 % 2
    first, second, root, growth = random.normal(size=(4, d, d)).round(2)
    first, forcing = first - 2 * np.eye(d), random.normal(size=d).round(2)
    root, growth, horizon = 0.3 * root + np.eye(d), 0.2 * growth, round(random.uniform(0.5, 2), 1)

    def rates(s):
        volatility = root + s * growth
        return first + np.sin(3 * s) * second, s * forcing, volatility @ volatility.T

    def generator():
        space = dmmc.Positive(d) if seed % 2 else dmmc.Real(d)
        z = space.x.applyfunc(sp.log) if seed % 2 else space.x
        drift = (sp.Matrix(first) + sp.sin(3 * t) * sp.Matrix(second)) * z + t * sp.Matrix(forcing)
        volatility = sp.Matrix(root) + t * sp.Matrix(growth)
        if seed % 2:
            drift = sp.diag(*space.x) * (drift + (volatility * volatility.T).diagonal().T / 2)
            volatility = sp.diag(*space.x) * volatility
        return Generator(space, drift, volatility=volatility, horizon=horizon)

    image = {"change": LOG} if seed % 2 else {}
    return Diffusion(generator, rates, d, horizon=horizon, predictions=("noise", "score", "data", "flow"), **image)


BETA = 0.1 + 19.9 * t
NAMED_BETA = dmmc.Parameter("beta", dmmc.Parameter("beta_0", 0.1) + 19.9 * t)
OFFSET_COSINE = -sp.log(sp.cos((t + 0.008) / 1.008 * sp.pi / 2) ** 2).diff(t)
WAVY = 10 * sp.exp(sp.sin(5 * t))
SIGMA = np.array([[2, 0], [1, 2]])

DIFFUSIONS = {
    "vp": variance_preserving(BETA, lambda s: 0.1 + 19.9 * s),
    "vp_named": variance_preserving(NAMED_BETA, lambda s: 0.1 + 19.9 * s),
    "vp_cosine": variance_preserving(
        sp.pi * sp.tan(sp.pi * t / 2), lambda s: np.pi * np.tan(np.pi * s / 2), singular=True
    ),
    "vp_offset_cosine": variance_preserving(
        OFFSET_COSINE, lambda s: np.pi / 1.008 * np.tan((s + 0.008) / 1.008 * np.pi / 2), singular=True
    ),
    "vp_piecewise": variance_preserving(sp.Piecewise((1, t < 0.3), (20, True)), lambda s: 1 if s < 0.3 else 20),
    "sub_vp": Diffusion(
        lambda: Generator(R, -BETA * R.x / 2, BETA * (1 - sp.exp(-2 * sp.integrate(BETA, t)))),
        lambda s: (-(0.1 + 19.9 * s) / 2, 0, -(0.1 + 19.9 * s) * np.expm1(-0.2 * s - 19.9 * s**2)),
    ),
    "ve": Diffusion(
        lambda: Generator(R, diffusion=((0.01 * 5000**t) ** 2).diff(t)),
        lambda s: (0, 0, 2 * np.log(5000) * (0.01 * 5000**s) ** 2),
    ),
    "edm": Diffusion(lambda: Generator(R, diffusion=2 * t, horizon=80), lambda s: (0, 0, 2 * s), horizon=80),
    "rectified_flow": Diffusion(
        lambda: Generator(R, -R.x / (1 - t), 2 * t / (1 - t)),
        lambda s: (-1 / (1 - s), 0, 2 * s / (1 - s)),
        singular=True,
    ),
    "off_centre": Diffusion(lambda: Generator(R, 2 * (3 - R.x), 1 + t), lambda s: (-2, 6, 1 + s)),
    "no_closed_form": Diffusion(
        lambda: Generator(R, t - WAVY * R.x / 2, 1 + t**1.5),
        lambda s: (-5 * np.exp(np.sin(5 * s)), s, 1 + s**1.5),
    ),
    "two_speeds": linear(
        R2,
        lambda s: ([[-1, 0], [0, -9 * s]], [1, -2], [[2, 0], [0, 1 + s]]),
        ("noise", "score", "data", "velocity", "flow"),
    ),
    "damped_langevin": linear(
        R2, lambda s: ([[0, 16], [-4, -16]], [0, 0], [[0, 0], [0, 8]]), ("noise", "score", "data")
    ),
    "jordan_block": linear(R2, lambda s: ([[-2, 3], [0, -2]], [0, 1], [[1, 0], [0, 2]])),
    "rotation": linear(R2, lambda s: ([[-1, 9], [-9, -1]], [0, 0], [[2, 1], [1, 1]]), horizon=2),
    "non_commuting": linear(
        R3,
        lambda s: (
            [[-3, s, 0], [1, -10 * s, 1], [0, -2, -1]],
            [1, 0, s],
            [[1, s, 0.5], [s, 1 + s**2, 0.3], [0.5, 0.3, 4]],
        ),
    ),
    "stiff": linear(R2, lambda s: ([[-200, 50], [1, -1]], [0, 1], [[100, 0], [0, 1]])),
    "gbm": Diffusion(lambda: Generator(P, 0.3 * P.x, volatility=2 * P.x), lambda s: (0, -1.7, 4), change=LOG),
    "gbm_correlated": Diffusion(
        lambda: Generator(P2, volatility=sp.diag(*P2.x) * sp.Matrix(SIGMA)),
        lambda s: (np.zeros((2, 2)), [-2, -2.5], SIGMA @ SIGMA.T),
        2,
        LOG,
        predictions=("noise", "score", "data", "flow"),
    ),
    "asinh": Diffusion(
        lambda: Generator(R, R.x / 2 - sp.asinh(R.x) * sp.sqrt(1 + R.x**2), 1 + R.x**2),
        lambda s: (-1, 0, 1),
        change=ASINH,
    ),
    "softplus": Diffusion(
        lambda: Generator(P, (1 - sp.exp(-P.x)) * sp.exp(-P.x) / 2, (1 - sp.exp(-P.x)) ** 2),
        lambda s: (0, 0, 1),
        change=SOFTPLUS,
    ),
} | {f"random_diffusion_{seed}": random_diffusion(seed) for seed in range(4)}


def chain(jump, rates, n=6, reserved=None, horizon=1, singular=False):
    space = dmmc.Finite(n, reserved)
    return Chain(
        lambda: Generator(space, jump=jump(space.y), horizon=horizon),
        rates,
        n,
        tuple(reserved or ()),
        horizon,
        singular,
    )


def masking(declared=1 / (1 - t), rate=lambda s: 1 / (1 - s), n=6, mask=5, singular=True):
    return chain(
        lambda y: declared * delta(y, mask), lambda s: rate(s) * (np.arange(n) == mask), n, [mask], 1, singular
    )


def uniform(n=6):
    return chain(
        lambda y: (1e-4 ** (1 - t) * 20**t).diff(t) / n,
        lambda s: np.full(n, 1e-4 * 2e5**s * np.log(2e5) / n),
        n,
    )


def gidd(n=6):
    def rates(s, root, is_mask):
        c = root(s * (1 - s)) / 2
        return is_mask / ((1 - s) * (1 + c)) + (1 - is_mask) * c / (2 * s * (1 - s) * (1 + c) * (n - 1))

    return chain(
        lambda y: rates(t, sp.sqrt, delta(y, n - 1)),
        lambda s: rates(s, np.sqrt, np.arange(n) == n - 1),
        n,
        [n - 1],
        singular=True,
    )


def random_chain(seed):
    """Two tables with zeros on their own schedules, and a state with a third, which for odd seeds is reserved."""
    random = np.random.default_rng(seed)
    n = int(random.integers(3, 10))
    first, second = random.uniform(0, 6 / n, (2, n)) * (random.uniform(size=(2, n)) < 0.7)
    special, horizon = int(random.integers(n)), round(random.uniform(0.5, 2), 1)
    return chain(
        lambda y: (
            dmmc.Table("u", first)[y] * (1 + sp.cos(4 * t) / 2)
            + dmmc.Table("v", second)[y] * t**2
            + delta(y, special) * sp.exp(-t)
        ),
        lambda s: first * (1 + np.cos(4 * s) / 2) + second * s**2 + (np.arange(n) == special) * np.exp(-s),
        n,
        [special] if seed % 2 else [],
        horizon,
    )


STATES = np.arange(6)
PI = np.array([0.1, 0, 0.3, 0.2, 0.15, 0.25])

CHAINS = {
    "masking": masking(),
    "masking_short": masking(0.999 / (1 - 0.999 * t), lambda s: 0.999 / (1 - 0.999 * s), singular=False),
    "masking_cosine": masking(sp.pi / 2 * sp.tan(sp.pi * t / 2), lambda s: np.pi / 2 * np.tan(np.pi * s / 2), mask=2),
    "masking_with_padding": chain(
        lambda y: delta(y, 0) / (1 - t), lambda s: (STATES == 0) / (1 - s), reserved=[0, 3], singular=True
    ),
    "two_masks": chain(
        lambda y: 4 * delta(y, 5) + 9 * t * delta(y, 2),
        lambda s: 4 * (STATES == 5) + 9 * s * (STATES == 2),
        reserved=[2, 5],
    ),
    "absorbing_data": chain(
        lambda y: delta(y, 1) / (1 - t), lambda s: (STATES == 1) / (1 - s), reserved=[], singular=True
    ),
    "uniform": uniform(),
    "uniform_slow": chain(lambda y: 0.2, lambda s: np.full(6, 0.2)),
    "uniform_with_reserved": chain(lambda y: 2 * t, lambda s: np.full(6, 2 * s), reserved=[2]),
    "gidd": gidd(),
    "table": chain(lambda y: 5 * (1 + t) * dmmc.Table("pi", PI)[y], lambda s: 5 * (1 + s) * PI),
    "non_separable": chain(lambda y: 3 * sp.exp(-t * y), lambda s: 3 * np.exp(-s * STATES)),
    "mask_then_uniform": chain(
        lambda y: sp.Piecewise((3 * delta(y, 5), t < 0.4), (1.5, True)),
        lambda s: 3 * (STATES == 5) if s < 0.4 else np.full(6, 1.5),
        reserved=[5],
    ),
} | {f"random_chain_{seed}": random_chain(seed) for seed in range(4)}

PROCESSES = DIFFUSIONS | CHAINS


def with_predictions(names):
    return [(name, predict) for name in names for predict in PROCESSES[name].predictions]
