"""Chains with exact networks, on multimodal laws whose sites depend on each other. The error is total variation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dmmc
from dmmc import processes

Case = tuple[str, str, dmmc.Model, Callable[[Tensor, Tensor], Tensor], tuple[int, ...], Callable[[Tensor], float]]


class Exact:
    """A `law` over a few sites, as an array with an axis each, and the exact network for it, by enumeration."""

    def __init__(self, model: dmmc.Model, law: Tensor) -> None:
        self.model, self.law, self.size, self.sites = model, law / law.sum(), len(law), law.ndim
        self.states = torch.tensor(list(itertools.product(range(self.size), repeat=self.sites)))
        self.strides = self.size ** torch.arange(self.sites - 1, -1, -1)

    def net(self, x: Tensor, t: Tensor) -> Tensor:
        # A count can overshoot the data's largest, and is then told to stay.
        return self._table(float(t[0])).index_select(0, self._index(x.clamp(max=self.size - 1)))

    def error(self, samples: Tensor) -> float:
        inside = samples[(samples < self.size).all(1)]
        found = torch.bincount(self._index(inside), minlength=len(self.states)) / len(samples)
        return float((self.law.flatten() - found).clamp(min=0).sum())

    def _index(self, x: Tensor) -> Tensor:
        return (x * self.strides).sum(1)

    def _table(self, time: float) -> Tensor:
        transition, rows = self._transition(time), []
        for site in range(self.sites):
            # The joint law of this site's start and of the others' present states.
            cavity = self.law
            for other in set(range(self.sites)) - {site}:
                cavity = (cavity.movedim(other, -1) @ transition).movedim(-1, other)
            others = [self.states[:, other] for other in range(self.sites) if other != site]
            cavity, x = cavity.movedim(site, -1)[tuple(others)] + 1e-200, self.states[:, site]
            if self.model.predict == "data":
                rows.append((cavity * transition.T[x]).log().log_softmax(-1))
                continue
            phi = torch.nn.functional.pad(cavity @ transition, (0, len(self.model.site.moves)))
            there = phi.gather(1, x[:, None] + 1) if self.model.site.moves else phi
            rows.append((there / phi.gather(1, x[:, None])).log())
        return torch.stack(rows, 1).float()

    def _transition(self, time: float) -> Tensor:
        """p(y | x₀) as [x₀, y], with zeros where x₀ is never data."""
        starts = torch.tensor([x for x in range(self.size) if x not in self.model.site.reserved])
        x0, xt = torch.meshgrid(starts, torch.arange(self.size), indexing="ij")
        when = torch.tensor([min(time, self.model.horizon * (1 - 1e-9))], dtype=torch.float64)
        rows = self.model.log_transition(xt[None], x0[None], when)[0].exp()
        return rows.new_zeros(self.size, self.size).index_copy(0, starts, rows)


def laws(values: int, sites: int) -> dict[str, Tensor]:
    """Weights over [values] * sites. Each has few likely states, which keeps the noise in a histogram low."""
    top, places = values - 1, range(sites)
    words = {
        "copies": {(0,) * sites: 4, (top,) * sites: 1},
        "patterns": {
            tuple(top * (i % 2) for i in places): 6,
            tuple(top * (1 - i % 2) for i in places): 3,
            (values // 2,) * sites: 1,
        },
        # Its modes overlap: two of them agree at half of the sites, and the third with each in part.
        "steps": {tuple(top * (i >= edge) for i in places): weight for edge, weight in ((0, 1), (sites, 3))}
        | {tuple(values // 2 * (i >= sites // 2) for i in places): 2},
    }
    found = {name: torch.zeros((values,) * sites, dtype=torch.float64) for name in words}
    for name, weights in words.items():
        for word, weight in weights.items():
            found[name][word] = weight
    return found


_PROCESSES: dict[str, tuple[Callable[[], Any], int, int, tuple[int, int]]] = {
    # The declaration, its states, those of them that are data, and the samples' shape.
    "uniform": (functools.partial(processes.uniform, 3), 3, 3, (300_000, 6)),
    "gidd": (functools.partial(processes.gidd, 4), 4, 3, (300_000, 6)),
    "ordinal": (functools.partial(processes.ordinal, 5, 1.5), 5, 5, (60_000, 4)),
    "blackout": (processes.blackout, 6, 6, (50_000, 4)),
}


def cases() -> Iterator[Case]:
    """The process's name, the law's name, the model, the exact network, the samples' shape, and their error."""
    for process, (declare, states, values, shape) in _PROCESSES.items():
        model = dmmc.compile(declare())
        for name, law in laws(values, shape[1]).items():
            exact = Exact(model, torch.nn.functional.pad(law, (0, states - values) * shape[1]))
            yield process, name, model, exact.net, shape, exact.error
