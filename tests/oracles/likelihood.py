"""Data laws whose likelihood, entropy and sampling error are known, with exact networks that take a time per sample."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy import linalg, stats

from oracles.chain import Joint


def assert_mean(values, expected, slack=0.0):
    """Within four standard errors."""
    errors = (torch.as_tensor(values).double() - expected).flatten()
    assert abs(errors.mean()) <= 4 * errors.std() / len(errors) ** 0.5 + slack, (errors.mean(), errors.std())


def mixture_log_density(mixture, x):
    """For an `oracles.diffusion.Mixture`."""
    x = mixture.process.flat(x).requires_grad_()
    z = mixture.process.change.to_z(x)
    volume = torch.autograd.grad(z.sum(), x)[0].log().sum((1, 2))
    modes = torch.distributions.Normal(mixture.means[:, None], mixture.deviations[:, None, None, None])
    return (modes.log_prob(z.detach()).sum((2, 3)) + mixture.weights.log()[:, None]).logsumexp(0) + volume


class SmallChain(Joint):
    """Two dependent sites under a process with `transition(t)`, `n` and `is_data`."""

    def __init__(self, process):
        super().__init__(process, sites=2)
        self.table = self.law.view(process.n, process.n)
        self.entropy = float(-torch.xlogy(self.law, self.law).sum())

    def log_probability(self, x):
        return self.law[self.index(x)].log()

    def marginal(self, t):
        (law,) = self.process.transition(t)
        return law.T @ self.table @ law

    def network(self, predict, blur=0.0):
        """`blur` is the share of a flat law that is mixed into the data's, which makes the network wrong."""
        flat = torch.outer(*[self.process.is_data.double()] * 2)
        table = (1 - blur) * self.table + blur * flat / flat.sum()

        def net(x, t):
            laws = self.process.transition(t).expand(len(x), -1, -1)
            first, second = laws.mT[torch.arange(len(x))[:, None], x].unbind(1)
            others = torch.stack([second @ table.T, first @ table], dim=1)
            if predict == "data":
                return (others * torch.stack([first, second], dim=1)).clamp(min=1e-200).log()
            logs = (others @ laws).clamp(min=1e-200).log()
            own = logs.gather(2, x[..., None])
            return own[:, 0, 0] if predict == "potential" else logs - own

        return net

    def euler_law(self, net, times, reference):
        """The law of the samples, when each site draws x₀ from the logits and then x_s by Bayes' rule."""
        law, n = reference.flatten(), self.process.n
        for t, s in itertools.pairwise(times):
            (now,), (then,) = (
                self.process.transition(t),
                self.process.transition(s) if s else torch.eye(n)[None].double(),
            )
            between, likelihood = torch.linalg.solve(then, now).clamp(min=0), now.T[self.states]
            logits = net(self.states, torch.full((n * n,), t, dtype=torch.float64))
            belief = logits.masked_fill(~self.process.is_data | (likelihood == 0), -math.inf).softmax(-1).nan_to_num()
            moves = (belief / likelihood.clamp(min=1e-200)) @ then * between.T[self.states]
            law = torch.einsum("x,xa,xb->ab", law, moves[:, 0], moves[:, 1]).flatten()
        return law


class Steady:
    """A chain with constant `rates`, from row to column."""

    def __init__(self, rates):
        self.rates, self.n, self.is_data = rates, len(rates), torch.ones(len(rates), dtype=torch.bool)
        self._values, self._vectors = linalg.eig(rates - np.diag(rates.sum(1)))

    def transition(self, t):
        growth = np.exp(np.asarray(t, dtype=float).reshape(-1, 1, 1) * self._values)
        return torch.tensor((self._vectors * growth @ np.linalg.inv(self._vectors)).real).clamp(min=0)


class TwoModes:
    """A scalar mixture under dx = −x dt + √2 dW, whose laws are held on a grid."""

    weights, means, deviation = np.array([0.3, 0.7]), np.array([-1.0, 1.5]), 0.4
    grid = np.linspace(-7, 7, 701)

    def draw(self, count):
        random = np.random.default_rng(0)
        return torch.tensor(
            random.choice(self.means, count, p=self.weights) + self.deviation * random.normal(size=count)
        )

    def density(self, t):
        width = math.sqrt(1 + (self.deviation**2 - 1) * math.exp(-2 * t))
        return stats.norm.pdf(self.grid[:, None], self.means * math.exp(-t), width) @ self.weights

    def integral(self, values):
        return float(np.trapezoid(values, self.grid))

    def divergence(self, p, q):
        return self.integral(p * np.log((p + 1e-300) / (q + 1e-300)))

    @functools.cached_property
    def entropy(self):
        return -self.divergence(self.density(0), 1.0)

    def score(self, x, t, error=0.0):
        signal = (-t).exp()[:, None]
        variance, gaps = 1 + (self.deviation**2 - 1) * signal**2, x[:, None] - signal * torch.tensor(self.means)
        shares = (torch.tensor(self.weights).log() - gaps**2 / (2 * variance)).softmax(1)
        return -(shares * gaps / variance).sum(1) + error

    def euler_law(self, times, error):
        """From N(0, 1), by bridges to the predicted x₀. The last step is a rising map, which the mass follows."""
        x, law = self.grid, stats.norm.pdf(self.grid)
        for t, s in itertools.pairwise(times):
            (signal, earlier), (variance, less) = np.exp([-t, -s]), -np.expm1([-2 * t, -2 * s])
            data = (x + variance * self.score(torch.tensor(x), torch.tensor([t]), error).numpy()) / signal
            if s == 0:
                break
            gain = less * signal / earlier / variance
            centres, width = earlier * data + gain * (x - signal * data), math.sqrt(less - gain**2 * variance)
            moves = np.exp(-(((x - centres[:, None]) / max(width, 0.004)) ** 2) / 2)
            law = law @ (moves / moves.sum(1, keepdims=True).clip(min=1e-300))
        return np.interp(x, data, law / np.gradient(data, x), 0, 0)


def ripple(decay, height=0.8):
    """log p_t on the unit circle, from 1 + `height` cos 2πx, where that wave changes by exp(−`decay` t)."""

    def potential(x, t):
        wave = torch.exp(2j * math.pi * x.reshape(len(x), -1) - decay * t[:, None])
        return (1 + height * wave.real).log().sum(1)

    return potential


def score_of(potential):
    def score(x, t):
        with torch.enable_grad():
            tracked = x if x.requires_grad else x.clone().requires_grad_()
            return torch.autograd.grad(potential(tracked, t).sum(), tracked, create_graph=x.requires_grad)[0]

    return score
