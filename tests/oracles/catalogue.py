"""Each ready process, simulated in small steps from the formulas in its paper."""

import numpy as np
from scipy import stats

STEPS = 800


def beta(t):
    return 0.1 + 19.9 * t


def geometric(low, high):
    """d(σ²)/dt."""
    return lambda t: 2 * np.log(high / low) * (low * (high / low) ** t) ** 2


def diffusion(drift, variance, keep=lambda x: x):
    def step(x, t, h, random):
        return keep(x + h * drift(x, t) + np.sqrt(h * variance(x, t)) * random.normal(size=x.shape))

    return step


def chain(rates, n):
    """`rates(t)` is the matrix from row to column."""

    def step(x, t, h, random):
        moves = h * np.broadcast_to(rates(t), (n, n)) * (1 - np.eye(n))
        moves += np.diag(1 - moves.sum(1))
        return (moves.cumsum(1)[x, :-1] < random.uniform(size=(len(x), 1))).sum(1)

    return step


def gidd_rates(t):
    c = 0.5 * np.sqrt(t * (1 - t))
    return np.where(np.arange(6) == 5, 1, c / (2 * t * 5)) / ((1 - t) * (1 + c))


def ordinal_rates(t):
    x, y = np.ogrid[:48, :48]
    weights = stats.norm(23, 512).pdf
    return 3 * np.log(100) * 100**t * np.exp(-((abs(x - y) - 1) ** 2) / 36) * np.minimum(1, weights(y) / weights(x))


def langevin(x, t, h, random):
    position, velocity = x.T
    velocity = velocity - h * (4 * position + 16 * velocity) + np.sqrt(8 * h) * random.normal(size=len(x))
    return np.stack([position + 16 * h * velocity, velocity], axis=1)


def wright_fisher(x, t, h, random):
    kicks = np.sqrt(x) * random.normal(size=x.shape)
    moved = abs(x + 2 * h * (1 - 3 * x) + np.sqrt(2 * h) * (kicks - x * kicks.sum(1, keepdims=True)))
    return moved / moved.sum(1, keepdims=True)


def gaussian_jumps(x, rate, width, h, random):
    counts = random.poisson(rate * h, size=(len(x), *[1] * (x.ndim - 1)))
    return width * np.sqrt(counts) * random.normal(size=x.shape)


def stable(x, t, h, random):
    return (
        x
        - h * beta(t) * x / 1.8
        + (h * beta(t)) ** (1 / 1.8) * stats.levy_stable.rvs(1.8, 0, size=len(x), random_state=random)
    )


def mirrored(x):
    return 1 - abs(1 - abs(x))


def zero(x, t):
    return 0


# For each: its arguments, a start, a time, and one small step.
CATALOGUE = {
    "variance_preserving": ({}, 1.5, 0.3, diffusion(lambda x, t: -beta(t) * x / 2, lambda x, t: beta(t))),
    "sub_variance_preserving": (
        {},
        1.5,
        0.3,
        diffusion(lambda x, t: -beta(t) * x / 2, lambda x, t: -beta(t) * np.expm1(-0.2 * t - 19.9 * t**2)),
    ),
    "variance_exploding": ({}, 1.5, 0.5, diffusion(zero, lambda x, t: geometric(0.01, 50)(t))),
    "edm": ({}, 1.5, 3.0, diffusion(zero, lambda x, t: 2 * t)),
    "rectified_flow": ({}, 1.5, 0.6, diffusion(lambda x, t: -x / (1 - t), lambda x, t: 2 * t / (1 - t))),
    "damped_langevin": ({}, 1.5, 0.05, langevin),
    "geometric_brownian": (
        {},
        [2.0, 0.5],
        0.2,
        lambda x, t, h, random: x * (1 + np.sqrt(h) * random.normal(size=x.shape) @ np.array([[2, 1], [0, 2]])),
    ),
    "cox_ingersoll_ross": ({}, 0.2, 0.1, diffusion(lambda x, t: 6 * (1 - x), lambda x, t: 4 * x, abs)),
    "reflected": ({}, 0.15, 0.55, diffusion(zero, lambda x, t: geometric(0.01, 5)(t), mirrored)),
    "torus_brownian": ({}, [0.1, 0.8], 0.65, diffusion(zero, lambda x, t: geometric(0.01, 1)(t), lambda x: x % 1)),
    "jacobi": ({}, 0.2, 0.4, diffusion(lambda x, t: 0.5 - x, lambda x, t: x * (1 - x), mirrored)),
    "wright_fisher": ({}, [0.7, 0.2, 0.1], 0.1, wright_fisher),
    "masking": ({"n": 6}, 2, 0.6, chain(lambda t: (np.arange(6) == 5) / (1 - t), 6)),
    "uniform": ({"n": 6}, 2, 0.75, chain(lambda t: 1e-4 * 2e5**t * np.log(2e5) / 6, 6)),
    "gidd": ({"n": 6}, 2, 0.4, chain(gidd_rates, 6)),
    "ordinal": ({"n": 48}, 6, 0.03, chain(ordinal_rates, 48)),
    "blackout": ({}, 30, 0.8, lambda x, t, h, random: x - random.binomial(x, h)),
    "torus_jumps": ({}, [0.1, 0.8], 0.15, lambda x, t, h, random: (x + gaussian_jumps(x, 16, 0.15, h, random)) % 1),
    "jump_diffusion": (
        {},
        1.5,
        0.2,
        lambda x, t, h, random: (
            diffusion(lambda x, t: -5 * x, lambda x, t: 4)(x, t, h, random) + gaussian_jumps(x, 5, 1, h, random)
        ),
    ),
    "alpha_stable": ({}, 1.5, 0.3, stable),
}


def simulated(name, count):
    _, start, time, step = CATALOGUE[name]
    random, x = np.random.default_rng(0), np.tile(start, (count, 1)[: 1 + np.ndim(start)])
    if name == "damped_langevin":
        x = np.stack([x, 0.1 * random.normal(size=count)], axis=1)
    # Short early steps serve the rates that blow up at 0.
    times = time * np.linspace(0, 1, STEPS // (8 if name == "alpha_stable" else 1)) ** 2
    for middle, h in zip((times[1:] + times[:-1]) / 2, np.diff(times), strict=True):
        x = step(x, middle, h, random)
    return x
