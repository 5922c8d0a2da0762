"""A finite chain as a dense rate matrix: its law, its loss and the exact network for known data."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import dmmc
from oracles.calculus import distinct_times, solution


@dataclass(eq=False)
class Chain:
    """`generator` in the DSL, and apart from it `rates(t)`, the rate of jumps into each state."""

    generator: Callable
    rates: Callable
    n: int = 6
    reserved: tuple = ()
    horizon: float = 1.0
    singular: bool = False
    predictions = ("data", "log_ratio")

    def __post_init__(self):
        self.generator = functools.cache(self.generator)
        self.is_data = ~torch.isin(torch.arange(self.n), torch.tensor(self.reserved, dtype=torch.int64))

    def compile(self, predict=None, backend="torch", **options):
        return dmmc.compile(self.generator(), predict, backend=backend, **options)

    def shape(self, *sites):
        return sites

    def jump_rates(self, t):
        """k(x→y) as [x, y], zero on the diagonal."""
        return np.asarray(self.rates(t), dtype=float) * (1 - np.eye(self.n))

    @functools.cached_property
    def _solution(self):
        def derivative(t, y):
            law, rates = y[:-1].reshape(self.n, self.n), self.jump_rates(t)
            return np.append(law @ rates - law * rates.sum(1), -np.sum(self.rates(t)) * y[-1])

        # What is left of the start is a tiny difference of entries. A magnified copy keeps the steps short for it.
        whole = solution(derivative, np.append(np.eye(self.n), 1e6), self.horizon, self.singular)
        return lambda times: whole(times)[:, :-1]

    def transition(self, t):
        """p(y | x₀) as [time, x₀, y]."""
        return torch.tensor(self._solution(distinct_times(t))).reshape(-1, self.n, self.n).clamp(min=0)

    def _per_site(self, matrices, x):
        samples = torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1)).expand_as(x)
        return matrices.expand(len(x), -1, -1)[samples]

    def law(self, x0, t):
        """p(· | x₀) at each site."""
        return _pick(self._per_site(self.transition(t), x0).mT, x0)

    def log_transition(self, xt, x0, t):
        return self.law(x0, t).gather(-1, xt[..., None])[..., 0].log()

    def ratios(self, predict, out, xt, t):
        """The φ(y)/φ(x) that an output stands for. It is zero at a state that no data can reach."""
        laws = self._per_site(self.transition(t), xt)
        if predict == "log_ratio":
            return out.double().exp() * (laws[..., self.is_data, :].sum(-2) > 0)
        likelihood = _pick(laws, xt)
        allowed = self.is_data & (likelihood > 0)
        belief = out.double().masked_fill(~allowed, -torch.inf).softmax(-1)
        return ((belief / likelihood.masked_fill(~allowed, 1))[..., None] * laws).sum(-2)

    def incoming_rates(self, xt, t):
        """k(y→x) at each site."""
        rates = torch.tensor(np.stack([self.jump_rates(time) for time in distinct_times(t)]))
        return _pick(self._per_site(rates, xt), xt)

    def integrand(self, predict, out, x0, xt, t):
        """Σ_y (ŝ − r + r log(r/ŝ)) k(y→x), with r = p(y | x₀)/p(x | x₀)."""
        law, estimate = self.law(x0, t), self.ratios(predict, out, xt, t)
        ratio = law / law.gather(-1, xt[..., None])
        # Written as above, the terms would cancel to rounding error where ŝ is near r.
        logs = (estimate.masked_fill(ratio == 0, 1) / ratio.masked_fill(ratio == 0, 1)).log()
        terms = torch.where(ratio == 0, estimate, ratio * (logs.expm1() - logs))
        return (terms * self.incoming_rates(xt, t)).sum(-1)

    def example(self, predict, sites, t):
        """Any output, data, and a noised copy of it in which every state that can occur is as likely."""
        x0 = draw(self.is_data.double().expand(*sites, -1))
        xt = draw((self.law(x0, t) > 0).double())
        return 1.5 * torch.randn(*sites, self.n, dtype=torch.float64), x0, xt


def _pick(matrices, index):
    """Column `index` of each matrix."""
    return matrices.gather(-1, index[..., None, None].expand(*matrices.shape[:-1], 1))[..., 0]


def draw(weights):
    return torch.multinomial(weights.reshape(-1, weights.shape[-1]), 1).view(weights.shape[:-1])


class Joint:
    """Data on a few sites with two likely values, in which the sites agree much more often than by chance."""

    def __init__(self, process, sites=1):
        self.process, self.sites = process, sites
        self.states = torch.tensor(list(itertools.product(range(process.n), repeat=sites)))
        single = torch.tensor(np.resize([1, 8, 0.5, 0, 5, 2], process.n)) * process.is_data
        agree = (self.states == self.states[:, :1]).all(1)
        weights = single[self.states].prod(1) * (1 + 9 * agree)
        self.law = weights / weights.sum()

    def index(self, x):
        return (x.cpu() * self.process.n ** torch.arange(self.sites - 1, -1, -1)).sum(-1)

    def draw(self, count):
        return self.states[torch.multinomial(self.law, count, replacement=True)]

    def network(self, predict, clean=()):
        """The exact output, for a batch at one time. At the sites listed in `clean`, x is the data itself."""
        n, one_hot = self.process.n, torch.nn.functional.one_hot(self.states, self.process.n)

        def net(x, t):
            (transition,) = self.process.transition(t)
            laws = [torch.eye(n) if site in clean else transition for site in range(self.sites)]
            joint = self.law[:, None] * functools.reduce(torch.kron, [law.double() for law in laws])
            marginal = joint.sum(0)
            if predict == "data":
                table = torch.einsum("ax,asn->xsn", joint, one_hot.double())
            else:
                site = torch.eye(self.sites, dtype=torch.bool)[:, None]
                neighbours = torch.where(site, torch.arange(n)[:, None], self.states[:, None, None])
                table = marginal[self.index(neighbours)]
            table = (table.clamp(min=1e-300) / marginal.clamp(min=1e-300)[:, None, None]).log()
            return table.float()[self.index(x)].to(x.device)

        return net

    def distance(self, x):
        """The total variation between the samples and the law."""
        return float((torch.bincount(self.index(x), minlength=len(self.law)) / len(x) - self.law).abs().sum() / 2)
