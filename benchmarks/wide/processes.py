"""The processes that are measured, their data, a network that costs next to nothing, and the calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

import dmmc
from dmmc import processes, t

CALLS = ("loss", "sample", "corrupt", "nll")
SIZES = ("large", "tiny")
DTYPES = ("float32", "bfloat16")
# With so many, the first state and the prior take about the share that they have in a short real run.
STEPS, DRAWS = 16, 16

# The shapes of the sites. A potential is rated at jumps of each site in turn, so its samples have one site.
_SITES = {
    "large": {"images": (7, 3, 57, 59), "sequences": (67, 1021), "points": (65_599,)},
    "tiny": {"images": (3, 1, 3, 5), "sequences": (3, 11), "points": (37,)},
}


def _spiral() -> dmmc.Generator:
    E = dmmc.Real(3)
    pull = sp.Matrix([[-6, 2, 0], [-2, -6, 1], [0, -1, -5]])
    return dmmc.Generator(E, drift=pull * E.x, volatility=sp.Matrix([[3, 0, 0], [1, 2, 0], [0, 1, 2]]))


def _hyperbolic() -> dmmc.Generator:
    E = dmmc.Real()
    return dmmc.Generator(E, drift=t * E.x, diffusion=2 * t * (1 + E.x**2))


def _unigram() -> dmmc.Generator:
    E, shares = dmmc.Finite(89), 1 / np.arange(1, 90)
    return dmmc.Generator(E, jump=12 * t * dmmc.Table("pi", shares / shares.sum())[E.y])


def _immigration() -> dmmc.Generator:
    E = dmmc.Counts()
    jump = 7 * sp.KroneckerDelta(E.y, E.x + 1) + E.x * sp.KroneckerDelta(E.y, E.x - 1)
    return dmmc.Generator(E, jump=jump, horizon=9)


@dataclass(frozen=True)
class Process:
    """In the calls `double`, float32 would give the peer other results. With `sparse`, few of a loss's rows count."""

    declare: Callable[[], dmmc.Generator]
    double: tuple[str, ...] = ()
    sparse: bool = False


PROCESSES = {name: Process(getattr(processes, name)) for name in processes.__all__} | {
    # So many sites of a language model's vocabulary would not fit in memory.
    "masking": Process(lambda: processes.masking(257), sparse=True),
    "uniform": Process(lambda: processes.uniform(131)),
    "gidd": Process(lambda: processes.gidd(101)),
    "ordinal": Process(lambda: processes.ordinal(19)),
    "blackout": Process(processes.blackout, double=("sample",)),
    # These are not in the catalogue.
    "spiral": Process(_spiral),
    "hyperbolic": Process(_hyperbolic),
    "unigram": Process(_unigram),
    "immigration": Process(_immigration, double=("sample",)),
}


def data(model: dmmc.Model, sites: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Valid data for any space."""
    site = model.data_site
    shape = (*sites, site.d) if site.d else sites
    if site.states:
        return torch.randint(61 if site.moves else min(site.reserved, default=site.states), shape)
    if site.simplex:
        # Multiples of 1/64 sum to 1 in half precision too.
        shares = torch.randint(1, 64 // site.d, shape) / 64
        shares[..., -1] += 1 - shares.sum(-1)
        return shares.to(dtype)
    if site.period or site.is_bounded:
        lower, upper = (0, site.period) if site.period else (site.lower, site.upper)
        return (lower + (upper - lower) * (0.05 + 0.9 * torch.rand(shape))).to(dtype)
    return (torch.randn(shape).div(2).exp() if site.is_orthant else torch.randn(shape)).to(dtype)


class Network:
    """Returns stored numbers or, where dmmc may differentiate it in x, a multiple of x or of its square."""

    def __init__(self, model: dmmc.Model, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self.weight = torch.tensor(-0.125, dtype=dtype, requires_grad=True)
        self._stored = functools.cache(self._output)

    def _output(self, shape: torch.Size) -> Tensor:
        site = self._model.site
        columns = [len(site.moves) or site.states] if site.states else []
        numbers = torch.empty(*shape, *columns).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
        numbers -= 2 * bool(site.moves)  # with larger ratios, sampled counts would run into the millions
        return numbers.to(self._dtype).requires_grad_()

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        if self._model.predict == "potential":
            if not torch.is_grad_enabled():
                return self._stored(x.shape[:1])
            first = x[:, 0] if x.ndim > 1 else x
            return self.weight * (first.square() if x.requires_grad else first)
        if self._model.objective == "density_free":
            return self.weight * x
        self.weight = self._stored(x.shape)
        return self.weight


class Problem:
    """One size and dtype of a process. Each call takes the model to run on, and returns its results.

    A `brief` one launches the same kernels fewer times.
    """

    def __init__(self, model: dmmc.Model, size: str, dtype: str, brief: bool = False) -> None:
        torch.manual_seed(0)
        self.steps, self.draws = (2, 2) if brief else (STEPS, DRAWS)
        is_image = not (model.data_site.d or model.site.states)
        kind = "points" if model.predict == "potential" else "images" if is_image else "sequences"
        self.dtype = getattr(torch, dtype)
        self.x0, self.net = data(model, _SITES[size][kind], self.dtype), Network(model, self.dtype)
        self.t = model.horizon * (0.05 + 0.9 * torch.rand(len(self.x0), dtype=torch.float64))

    def loss(self, model: dmmc.Model) -> Any:
        value = model.loss(self.net, self.x0)
        return value.detach(), *torch.autograd.grad(value, self.net.weight)

    def sample(self, model: dmmc.Model) -> Any:
        return (model.sample(self.net, self.x0.shape, steps=self.steps, solver="euler", dtype=self.dtype),)

    def corrupt(self, model: dmmc.Model) -> Any:
        return (model.corrupt(self.x0, self.t),)

    @torch.no_grad()
    def nll(self, model: dmmc.Model) -> Any:
        return (model.nll(self.net, self.x0, draws=self.draws),)


def ready(process: Process) -> dmmc.Model:
    """The model as it is after its first batches of training: calibrated, and gathering no more data."""
    torch.manual_seed(0)
    model = dmmc.compile(process.declare())
    return model.calibrate(data(model, (7, 293), torch.float32))
