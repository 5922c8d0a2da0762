"""Generators built at random, and their forward processes worked out with NumPy and SciPy alone."""

from dataclasses import dataclass, field

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

import dmmc
from dmmc import t

# The density of each jump law, and NumPy's sampler for it.
JUMP_LAWS = [
    (lambda u: sp.exp(-(u**2) / 2) / sp.sqrt(2 * sp.pi), lambda random, size: random.normal(size=size)),
    (lambda u: sp.exp(-abs(u)) / 2, lambda random, size: random.laplace(size=size)),
    (lambda u: sp.Piecewise((0.5, abs(u) < 1), (0, True)), lambda random, size: random.uniform(-1, 1, size)),
    (lambda u: sp.Heaviside(u) * sp.exp(-u), lambda random, size: random.exponential(size=size)),
    (lambda u: 1 / (4 * sp.cosh(u / 2) ** 2), lambda random, size: random.logistic(size=size)),
    (lambda u: (2 + u**2) ** -1.5, lambda random, size: random.standard_t(2, size)),
]


class Choices:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one_of(self, *options):
        return options[self.random.integers(len(options))]

    def number(self, low, high):
        return round(float(self.random.uniform(low, high)), 2)

    def schedule(self):
        """Positive on [0, 1)."""
        a, b = self.number(0.5, 2), self.number(0.5, 3)
        steps = sp.Piecewise((a, t < self.number(0.1, 0.4)), (b, True))
        smooth = (a + b * t, a * sp.exp(b * t / 2), a + sp.sin(b * t) ** 2, a * sp.sqrt(t) + 0.1, a / (1 - t))
        return sp.S(self.one_of(a, a, steps, sp.Max(a, 3 * b * t), *smooth))

    def wave(self, x, periodic=False):
        """Between −1 and 1."""
        a = self.number(0.5, 2)
        waves = sp.sin(2 * sp.pi * x + a), sp.cos(2 * sp.pi * x) ** 2
        others = sp.tanh(a * x), sp.exp(-a * x**2), x / (1 + x**2), sp.erf(x - a), sp.sin(a * x), sp.Min(1, abs(x))
        return self.one_of(*(waves if periodic else others))

    def factor(self, x, periodic=False):
        """Between ½ and 3/2, and often 1."""
        return self.one_of(sp.S.One, 1 + self.wave(x, periodic) / 2)


@dataclass
class Motion:
    """dx = drift dt + volatility dW, and `jumps` of (rate, centre, width, law) whose coordinates are independent."""

    space: object
    start: list
    drift: sp.Matrix
    volatility: sp.Matrix
    jumps: list = field(default_factory=list)

    def terms(self):
        def density(rate, centre, width, law):
            return rate * sp.Mul(*(law[0]((y - c) / width) / width for y, c in zip(self.space.ys, centre, strict=True)))

        jump = sp.Add(*(density(*part) for part in self.jumps))
        return {"drift": self.drift, "diffusion": self.volatility * self.volatility.T, "jump": jump}

    def simulated(self, time, count, steps=250):
        """By Euler's scheme, as [count, coordinates]."""
        random, h, space = np.random.default_rng(0), time / steps, self.space
        low, high = float(space.lower), float(space.upper)

        def compiled(*entries):
            function = sp.lambdify((t, *space.xs), entries, ["scipy", "numpy"])
            return lambda now, x: np.array([np.broadcast_to(value, count) for value in function(now, *x)], float)

        drift, volatility = compiled(*self.drift), compiled(*self.volatility)
        jumps = [(compiled(rate, width, *centre), law[1]) for rate, centre, width, law in self.jumps]
        x = np.tile(np.array(self.start)[:, None], count)
        for now in h * (np.arange(steps) + 0.5):
            root = volatility(now, x).reshape(*self.volatility.shape, count)
            x = x + h * drift(now, x) + (root * random.normal(0, h**0.5, root.shape[1:])).sum(1)
            x = np.where(x < low, 2 * low - x, np.where(x > high, 2 * high - x, x))
            x = x / x.sum(0) if isinstance(space, dmmc.Simplex) else x
            for parts, draw in jumps:
                rate, width, *centre = parts(now, x)
                y = centre + width * draw(random, x.shape)
                x = np.where((random.uniform(size=count) < h * rate) & ((low < y) & (y < high)).all(0), y, x)
        return (x % float(space.period) if space.period else x).T


def random_motion(seed):
    choose = Choices(seed)
    d = choose.one_of(None, None, 2)
    space = [dmmc.Real(d), dmmc.Positive(d), dmmc.Interval(0, 2, d), dmmc.Torus(d), dmmc.Simplex(3)][seed % 5]
    xs, periodic, clock = space.xs, bool(space.period), choose.schedule()
    if isinstance(space, dmmc.Simplex):
        weights, roots = sp.Matrix([choose.number(1.5, 3) for _ in xs]), space.x.applyfunc(sp.sqrt)
        root = sp.diag(*roots) - space.x * roots.T
        selection = choose.one_of(0, 2) * (sp.diag(*xs) - space.x * space.x.T)[:, 0]
        drift = (weights - sum(weights) * space.x) / 2 + selection
        return Motion(space, [0.5, 0.2, 0.3], clock * drift, sp.sqrt(clock) * root)

    drifts, scales = [], []
    for x, other in zip(xs, xs[::-1], strict=True):
        a, b, push = (
            choose.number(0.5, 1.5),
            choose.number(0.3, 0.8),
            choose.one_of(0, 1) * choose.wave(other, periodic),
        )
        if periodic:
            options = [(0, b / 2), (a, b / 2), (push, b * choose.factor(x, True) / 2)]
        elif space.is_bounded:
            options = [(0, b), (push, b * choose.factor(x)), (2 * (a - x), b * sp.sqrt(x * (2 - x)))]
        elif space.is_orthant:
            options = [
                (x * (a - sp.log(x)), b * x),
                (a - x, b * sp.sqrt(x)),
                (x * (push - x), b * x * choose.factor(x)),
            ]
        else:
            options = [(b - a * x, b), (other - 2 * a * x, a), (push - x, b * choose.factor(x)), (x - a * x**3, b)]
        drift, scale = choose.one_of(*options)
        drifts.append(clock * drift)
        scales.append(sp.sqrt(clock) * scale)
    mixing = sp.Matrix([[1, 0], [choose.one_of(0, 0.6), 1]]) if d and not space.is_bounded else sp.eye(len(xs))
    motion = Motion(space, [choose.number(0.3, 0.9) for _ in xs], sp.Matrix(drifts), sp.diag(*scales) * mixing)
    for _ in range(choose.one_of(0, 1, 1, 2)):
        shift, pull = choose.one_of(0, 0.3), 1 if periodic else choose.one_of(1, 1, 0.5, 0)
        rate, width = choose.schedule() * choose.factor(xs[0], periodic), 0.4 * choose.factor(xs[-1], periodic)
        motion.jumps.append((rate, [pull * x + shift for x in xs], width, choose.one_of(*JUMP_LAWS)))
    return motion


@dataclass
class Hops:
    """A chain whose first `size` states hold all but a negligible share of its law."""

    space: object
    size: int
    rate: sp.Expr

    def terms(self):
        return {"jump": self.rate}

    def law(self, start, time):
        x, y = np.indices((self.size, self.size))
        written = self.rate.replace(sp.KroneckerDelta, lambda a, b: sp.Piecewise((1, sp.Eq(a, b)), (0, True)))
        function = sp.lambdify((t, self.space.x, self.space.y), written, ["scipy", "numpy"])

        def change(now, law):
            rates = function(now, x, y) * (x != y)
            return law @ rates - law * rates.sum(1)

        return solve_ivp(change, (0, time), np.eye(self.size)[start], "DOP853", rtol=1e-10, atol=1e-13).y[:, -1]


def random_hops(seed):
    choose, delta = Choices(seed), sp.KroneckerDelta
    if seed % 4 == 0:
        space = dmmc.Counts()
        moves = choose.one_of([space.x, 0], [0, 2], [space.x, 2], [space.x, 2])
        parts = [choose.schedule() * rate * delta(space.y, space.x + k) for rate, k in zip(moves, (-1, 1), strict=True)]
        return Hops(space, 50, sp.Add(*parts))
    n = choose.one_of(2, 3, 7, 12)
    space = dmmc.Finite(n, reserved=[])
    x, y = space.x, space.y
    by_target = [1 / sp.S(n), delta(y, n - 1), 1 / (1 + y), sp.Piecewise((1, y < n / 2), (t, True)), sp.exp(-t * y)]
    by_source = [delta(y, sp.Mod(x + 1, n)), sp.exp(-abs(x - y)), sp.Heaviside(y - x), sp.Min(1, (1 + x) / (1 + y))]
    by_source += [x * delta(y, x - 1), 1 / (1 + t * (x - y) ** 2), delta(x, 0)]
    shapes = by_target + by_source * (seed % 4 > 1)
    return Hops(space, n, sp.Add(*(choose.schedule() * choose.one_of(*shapes) for _ in range(choose.one_of(1, 2, 3)))))


def spoiled(process, seed):
    """Its terms with one fault, and what the refusal must say."""
    choose, terms, space = Choices(seed), process.terms(), process.space
    x, y, size = space.xs[0], space.ys[0], len(space.xs)
    name = choose.one_of(*(name for name in terms if name != "jump" or not isinstance(space, dmmc.Simplex)))
    ones = sp.ones(size, 1) if name == "drift" else sp.eye(size) if name == "diffusion" else 1
    faults = [
        (name, ones * sp.Symbol(choose.one_of("t", "x", "beta")), "stray symbol"),
        (name, ones * sp.besselj(0, x + t), "besselj"),
        (name, ones * sp.Function("f")(x), "undefined function"),
        (name, ones * sp.sqrt(0.5 - t), "real"),
        (name, ones * sp.I, "real"),
        (name, ones * space.x0s[0], "E.x0"),
    ]
    if isinstance(process, Hops):
        faults += [("jump", -1e6 * t, "negative"), ("drift", 1, "no drift"), ("jump", 1 / t, "at once|t = 0")]
    elif not isinstance(space, dmmc.Simplex):
        faults += [("diffusion", -1e6 * t * sp.eye(size), "semi-definite"), ("jump", -1e6 * t, "negative")]
        faults += [("jump", abs(y - x) ** (-size - 2), "too many"), ("drift", y * sp.ones(size, 1), "E.y")]
    name, added, message = choose.one_of(*faults)
    return terms | {name: terms.get(name, 0) + added}, message
