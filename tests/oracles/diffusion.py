"""A diffusion that is linear in some coordinate z: its law, its loss and the exact network for known data.

States here always have the shape [batch, sites, d].
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm

import dmmc
from oracles.calculus import NEARLY_ONE, distinct_times, solution


class Change(NamedTuple):
    to_z: Callable
    to_x: Callable


IDENTITY = Change(lambda x: x, lambda z: z)
LOG = Change(torch.log, torch.exp)
ASINH = Change(torch.asinh, torch.sinh)
SOFTPLUS = Change(lambda x: x + torch.log(-torch.expm1(-x)), lambda z: torch.logaddexp(z, 0 * z))


def derivatives(function, x):
    """The first two derivatives of an elementwise function, themselves differentiable."""
    with torch.enable_grad():
        x = x if x.requires_grad else x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad((first + 0 * x).sum(), x, create_graph=True)
    return first, second


def apply(matrices, vectors):
    return vectors @ matrices.mT


@dataclass(eq=False)
class Diffusion:
    """`generator` in the DSL, and apart from it `rates(t)` = (A, c, N) in dz = (Az + c) dt + √N dW."""

    generator: Callable
    rates: Callable
    d: int | None = None
    change: Change = IDENTITY
    horizon: float = 1.0
    singular: bool = False
    predictions: tuple = ("noise", "score", "data", "velocity", "flow")

    def __post_init__(self):
        self.size, self.generator = self.d or 1, functools.cache(self.generator)

    def compile(self, predict=None, backend="torch", **options):
        return dmmc.compile(self.generator(), predict, backend=backend, **options)

    def shape(self, *sites):
        return sites if self.d is None else (*sites, self.d)

    def flat(self, x):
        return x.double().cpu().reshape(len(x), -1, self.size)

    def sites(self, x):
        return x.shape if self.d is None else x.shape[:-1]

    def _rates(self, t):
        slope, forcing, noise = (np.asarray(rate, dtype=float) for rate in self.rates(t))
        return slope.reshape(self.size, -1), forcing.reshape(self.size), noise.reshape(self.size, -1)

    def _unpacked(self, y):
        square, d = (*y.shape[:-1], self.size, self.size), self.size
        return y[..., : d * d].reshape(square), y[..., d * d : d * d + d], y[..., d * d + d :].reshape(square)

    @functools.cached_property
    def _solution(self):
        def derivative(t, y):
            (slope, forcing, noise), (signal, shift, covariance) = self._rates(t), self._unpacked(y)
            spread = slope @ covariance + covariance @ slope.T + noise
            return np.concatenate([(slope @ signal).ravel(), slope @ shift + forcing, spread.ravel()])

        start = np.append(np.eye(self.size), np.zeros(self.size + self.size**2))
        return solution(derivative, start, self.horizon, self.singular)

    def moments(self, t):
        """α, m and the lower Cholesky factor σ in z_t = α z₀ + m + σ ε."""
        signal, shift, covariance = map(torch.tensor, self._unpacked(self._solution(distinct_times(t))))
        return signal, shift[:, None], torch.linalg.cholesky(covariance)

    def rates_at(self, t):
        times = np.minimum(distinct_times(t), self.horizon * (NEARLY_ONE if self.singular else 1))
        slope, forcing, noise = (torch.tensor(np.stack(r)) for r in zip(*map(self._rates, times), strict=True))
        return slope, forcing[:, None], noise

    def noised(self, x0, t, noise):
        signal, shift, factor = self.moments(t)
        z = apply(signal, self.change.to_z(self.flat(x0))) + shift + apply(factor, self.flat(noise))
        return self.change.to_x(z).reshape(x0.shape)

    def noise(self, xt, x0, t):
        signal, shift, factor = self.moments(t)
        z0, zt = (self.change.to_z(self.flat(x)) for x in (x0, xt))
        return apply(factor.inverse(), zt - apply(signal, z0) - shift)

    def log_transition(self, xt, x0, t):
        slope, _ = derivatives(self.change.to_z, self.flat(xt))
        pivots = self.moments(t)[2].diagonal(dim1=1, dim2=2)[:, None]
        terms = (slope / pivots).log() - self.noise(xt, x0, t) ** 2 / 2 - math.log(2 * math.pi) / 2
        return terms.sum(-1).reshape(self.sites(xt))

    def drift_and_diffusion(self, x, t):
        """b and D in the declared coordinates, by Itô's formula."""
        (slope, forcing, noise), z = self.rates_at(t), self.change.to_z(x)
        first, second = derivatives(self.change.to_x, z)
        drift = first * (apply(slope, z) + forcing) + second * noise.diagonal(dim1=1, dim2=2)[:, None] / 2
        return drift, first[..., None] * noise[:, None] * first[..., None, :]

    def _mixing(self, predict, t):
        """The P and R for which an ideal output is P z₀ + R ε."""
        signal, _, factor = self.moments(t)
        identity = torch.eye(self.size, dtype=torch.float64).expand_as(signal)
        if predict == "velocity":
            length = (signal**2 + factor**2).sum(-1, keepdim=True).sqrt()
            return -factor / length, signal / length
        if predict == "flow":
            (slope, _, noise), covariance = self.rates_at(t), factor @ factor.mT
            growth = slope @ covariance + covariance @ slope.mT + noise
            with torch.enable_grad():
                factor_rate = torch.autograd.functional.jvp(torch.linalg.cholesky, covariance, growth)[1]
            return slope @ signal, factor_rate
        return {"noise": (0 * identity, identity), "data": (identity, 0 * identity)}[predict]

    def _score_of_noise(self, noise, xt, t):
        first, second = derivatives(self.change.to_z, self.flat(xt))
        return -first * apply(self.moments(t)[2].inverse().mT, noise) + second / first

    def output(self, predict, z0, noise, xt, t):
        if predict == "score":
            return self._score_of_noise(noise, xt, t).detach().reshape(xt.shape)
        of_data, of_noise = self._mixing(predict, t)
        return (apply(of_data, z0) + apply(of_noise, noise)).reshape(xt.shape)

    def score(self, predict, out, xt, t):
        """The ∇log φ that an output stands for. With z_t, the output fixes both z₀ and ε."""
        if predict == "score":
            return self.flat(out)
        signal, shift, factor = self.moments(t)
        (of_data, of_noise), y = self._mixing(predict, t), self.change.to_z(self.flat(xt)) - shift
        if predict == "flow":
            # α′ = Aα removes z₀ without inverting α, which a stiff drift makes singular in float64.
            slope = self.rates_at(t)[0]
            noise = apply((of_noise - slope @ factor).inverse(), self.flat(out) - apply(slope, y))
            return self._score_of_noise(noise, xt, t)
        system = torch.cat([torch.cat([signal, factor], 2), torch.cat([of_data, of_noise], 2)], 1)
        known = torch.cat([y, self.flat(out)], -1)
        return self._score_of_noise(apply(system.inverse(), known)[..., self.size :], xt, t)

    def integrand(self, predict, out, x0, xt, t):
        """½ eᵀDe, with e = ∇log φ − ∇log p(x_t | x₀)."""
        x = self.flat(xt).detach().requires_grad_()
        density = self.log_transition(x.reshape(xt.shape), x0, t)
        error = self.score(predict, out, xt, t) - torch.autograd.grad(density.sum(), x, create_graph=True)[0]
        diffusion = self.drift_and_diffusion(self.flat(xt), t)[1]
        return torch.einsum("bsi,bsij,bsj->bs", error, diffusion, error).reshape(self.sites(xt)) / 2

    def example(self, predict, sites, t):
        """Data, a noised copy of it, and an output that is wrong by about one deviation of the noise."""
        shape = self.shape(*sites)
        x0 = self.change.to_x(0.5 + torch.randn(shape, dtype=torch.float64))
        noise = torch.randn_like(x0)
        xt = self.noised(x0, t, noise)
        z0, error = self.change.to_z(self.flat(x0)), torch.randn_like(x0)
        if predict == "score":  # its scale is that of 1/σ and of dz/dx, which may be far from 1
            return self.output(predict, z0, self.flat(noise + error), xt, t), x0, xt
        return self.output(predict, z0, self.flat(noise), xt, t) + error, x0, xt


class Mixture:
    """Off-centre, bimodal data, Gaussian in z within each mode. All sites of a sample share their mode."""

    def __init__(self, process, sites=1, centres=(-0.4, 1.6), deviations=(0.25, 0.35), weights=(0.35, 0.65)):
        self.process = process
        self.shape = process.shape() if sites == 1 else process.shape(sites)
        centres, self.deviations, self.weights = (
            torch.tensor(values, dtype=torch.float64) for values in (centres, deviations, weights)
        )
        # Every other coordinate has its modes the other way round.
        turned = torch.arange(sites * process.size).view(sites, -1) % 2 == 1
        self.means = torch.where(turned, centres.flip(0)[:, None, None], centres[:, None, None])

    def draw(self, count):
        mode = torch.multinomial(self.weights, count, replacement=True)
        z = self.means[mode] + self.deviations[mode, None, None] * torch.randn_like(self.means[mode])
        return self.process.change.to_x(z).reshape(count, *self.shape)

    def network(self, predict, clean=None):
        """The exact output. At the sites where `clean` is true, x is the data itself."""
        process = self.process

        def net(x, t):
            (signal, shift, factor), z = process.moments(t), process.change.to_z(process.flat(x))
            scores, z0, noise = [], [], []
            for mean, deviation, weight in zip(self.means, self.deviations, self.weights, strict=True):
                covariance = deviation**2 * signal @ signal.mT + factor @ factor.mT
                residual = z - shift - apply(signal, mean)
                pull = apply(covariance.inverse(), residual)
                fit = -((residual * pull).sum(-1) + covariance.logdet()[:, None]) / 2
                if clean is not None:
                    fit = torch.where(clean, -(((z - mean) / deviation) ** 2 / 2 + deviation.log()).sum(-1), fit)
                scores.append(weight.log() + fit.sum(-1))
                z0.append(mean + deviation**2 * apply(signal.mT, pull))
                noise.append(apply(factor.mT, pull))
            posterior = torch.stack(scores).softmax(0)[..., None, None]
            z0, noise = ((posterior * torch.stack(parts)).sum(0) for parts in (z0, noise))
            return process.output(predict, z0, noise, x, t).to(x)

        return net

    def distances(self, x):
        """The Kolmogorov–Smirnov distance of each coordinate of z, and of their sum and alternating sum."""
        z = self.process.change.to_z(self.process.flat(x)).flatten(1).numpy()
        directions = list(np.eye(z.shape[1]))
        if len(directions) > 1:
            directions += [np.ones(z.shape[1]), np.resize([1.0, -1.0], z.shape[1])]
        found = []
        for direction in directions:
            means = self.means.flatten(1).numpy() @ direction
            deviations = self.deviations.numpy() * np.linalg.norm(direction)
            levels = norm.cdf(np.sort(z @ direction)[:, None], means, deviations) @ self.weights.numpy()
            found.append(np.abs(levels - (np.arange(len(z)) + 0.5) / len(z)).max())
        return np.array(found)
