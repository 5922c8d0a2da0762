"""Discrete data whose sites are independent given a hidden mode, with the exact network and potential."""

import numpy as np
import torch
from scipy import stats


class Modes:
    """Each site has the law `laws[k]` in mode k. `transition(t)` is p(y | x₀) as [x₀, y]."""

    def __init__(self, transition, laws, weights):
        self.transition = transition
        self.laws, self.weights = (torch.tensor(np.array(v), dtype=torch.float64) for v in (laws, weights))
        self.laws, self.weights = self.laws / self.laws.sum(1, keepdim=True), self.weights / self.weights.sum()

    def draw(self, count, sites):
        return torch.multinomial(self.laws[torch.multinomial(self.weights, count, True)], sites, True)

    def law(self):
        """Of two sites, flattened."""
        return torch.einsum("k,ka,kb->ab", self.weights, self.laws, self.laws).flatten()

    def tilted(self, factors):
        """The law times Π factors[x₀], on two sites."""
        laws = self.laws * torch.tensor(factors)
        return Modes(self.transition, laws.tolist(), (self.weights * laws.sum(1) ** 2).tolist())

    def log_marginal(self, x, t):
        logs = (self.laws @ self.transition(float(t[0])) + 1e-200).log().T
        return (logs[x].sum(1) + self.weights.log()).logsumexp(-1)

    def network(self, predict, moves=()):
        def net(x, t):
            transition = self.transition(float(t[0]))
            marginals = self.laws @ transition + 1e-200
            logs = marginals.log().T[x]
            modes = (logs.sum(1, keepdim=True) + self.weights.log()).softmax(-1)
            if predict == "data":
                table = self.laws[None] * transition.T[:, None] / marginals.T[..., None]
            elif moves:
                there = (torch.arange(marginals.shape[1])[:, None] + torch.tensor(moves)).clamp(0, len(transition) - 1)
                table = (marginals[:, there] / marginals[..., None]).transpose(0, 1)
            else:
                table = marginals[None] / marginals.T[..., None]
            return ((modes[..., None] * table[x]).sum(2) + 1e-200).log().float()

        return self.log_marginal if predict == "potential" else net


def counts_transition(alive, arrived, size):
    """Binomial(x₀, `alive`) + Poisson(`arrived`), on the counts below `size`."""
    counts = np.arange(size)
    survivors = stats.binom.pmf(counts, counts[:, None], alive)
    return torch.tensor(survivors @ stats.poisson.pmf(counts - counts[:, None], arrived))
