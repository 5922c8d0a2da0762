"""A network and a batch of data under one process or several, and single draws of each term of the bound."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime import inputs
from dmmc.runtime.inputs import Time
from dmmc.runtime.likelihood.continuous import ContinuousPart, DensityFreePart
from dmmc.runtime.likelihood.controls import Stratum, control_for
from dmmc.runtime.likelihood.data import Data
from dmmc.runtime.likelihood.discrete import CountsPart, FinitePart
from dmmc.runtime.likelihood.gaussian import GaussianPart
from dmmc.runtime.likelihood.part import Part, Piece, log_density
from dmmc.runtime.network import Network
from dmmc.runtime.seeds import Generators

Tensors = dict[str, Tensor]


class Subject(Protocol):
    """A model. One that is no product has a single part, whose name is empty."""

    program: Program

    def times(self, steps: Any = None, shape: Any = None) -> list[float]: ...

    def pieces(self, x0: Any, mask: Any) -> dict[str, Piece]: ...

    def members(self, net: Any, state: Tensors) -> Mapping[str, Any]: ...


class Evaluation:
    """Terms are by part, with one float64 value per sample. `grid` holds the times of sampling in `steps`."""

    def __init__(
        self,
        model: Subject,
        net: Any,
        x0: Any,
        mask: Any,
        generator: Generators,
        net_kwargs: dict[str, Any] | None,
        levels: Any = None,
        span: Any = None,
        steps: Any = 1,
    ) -> None:
        self._model, self._net, self._kwargs = model, net, net_kwargs
        pieces = model.pieces(x0, mask)
        self.data: dict[str, Data] = {}
        for name, piece in pieces.items():
            program = piece.launcher.program
            Network(net, program.site, net_kwargs)  # refuses what is not callable
            with _naming(name):
                own = (_of_part(option, name, program) for option in (levels, span))
                self.data[name] = Data(piece.x0, piece.auxiliary.data_site, net, *own)
        shapes = {name: data.values.shape for name, data in self.data.items()}
        self.grid = model.times(steps, shapes.get("", shapes))
        self.start, self.t_min = self.grid[0], min(model.program.t_min, self.grid[0])
        self.parts: dict[str, Part] = {}
        for (name, piece), data in zip(pieces.items(), self.data.values(), strict=True):
            with _naming(name):
                kind = _kind(piece.launcher.program)
                self.parts[name] = kind(piece, data.shape, data.values.device, self.start, self.t_min, generator)
        if len({part.shape[0] for part in self.parts.values()}) > 1:
            raise Error("The entries of x0 must share their first axis, the batch.")
        self.first = next(iter(self.parts.values()))
        self.batch = self.first.shape[0]
        self._controls = {name: control_for(part) for name, part in self.parts.items()}
        (table,) = (b.data for b in model.program.kernels["times"].buffers() if b.data is not None)
        self._quantiles = np.frombuffer(table).copy()
        self._knots = np.arange(len(self._quantiles))

    def zeros(self) -> Tensor:
        return torch.zeros(self.batch, dtype=torch.float64, device=self.first.device)

    def total(self, terms: Mapping[str, Any]) -> Tensor:
        return sum(terms.values(), self.zeros())  # type: ignore[no-any-return]

    def sites(self) -> Tensors:
        """How many are modelled."""
        return {name: part.summed(torch.ones(part.shape, device=part.device)) for name, part in self.parts.items()}

    def clean(self) -> Tensors:
        """The state at time 0, with fresh draws of any dequantisation and auxiliary coordinates."""
        return {
            name: part.auxiliary.completed(self.data[name].drawn(part.uniforms), part.generator)
            for name, part in self.parts.items()
        }

    def log_completion(self, x0: Tensors) -> Tensor:
        """The log density of what `clean` drew, given the data."""
        total = -self.total({name: sites * self.data[name].log_bin_volume for name, sites in self.sites().items()})
        for name, part in self.parts.items():
            for axis, law in part.auxiliary.drawn.items():
                total = total + part.summed(log_density(law, x0[name][..., axis], part.shape))
        return total

    def seeds(self) -> Tensors:
        """For noising. Terms that share them are alike, so their difference has little variance."""
        return {name: part.seed() for name, part in self.parts.items()}

    def noised(self, x0: Tensors, t: Time, seeds: Tensors) -> Tensors:
        return {name: part.noised(x0[name], t, seeds[name]) for name, part in self.parts.items()}

    def networks(self, state: Tensors, earliest: float = 0.0) -> dict[str, Network]:
        """Each part's view of the network at this state. It is shown no time before `earliest`."""

        def narrowed(name: str, x: Tensor) -> Tensor:
            return inputs.narrowed(x, self.data[name].dtype, self.parts[name].site) if x.is_floating_point() else x

        def net(x: Any, t: Tensor, /, **kwargs: Any) -> Any:
            x = {name: narrowed(name, own) for name, own in x.items()} if isinstance(x, dict) else narrowed("", x)
            return self._net(x, t.clamp(min=earliest) if earliest else t, **kwargs)

        members = self._model.members(net, state)
        return {name: Network(members[name], part.site, self._kwargs) for name, part in self.parts.items()}

    def scored(
        self,
        term: Callable[[Part, Network, Tensor, Tensor], Tensor],
        names: list[str],
        x0: Tensors,
        t: Time,
        seeds: Tensors,
        earliest: float = 0.0,
    ) -> Tensors:
        """`term`(part, network, x₀, x_t) for these parts, at one draw of x_t."""
        if not names:
            return {}
        xt, weight = self.noised(x0, t, seeds), 1.0
        if len(self.parts) == 1:
            xt[names[0]], weight = self.first.informative(x0[names[0]], xt[names[0]], t)  # type: ignore[assignment]
        networks = self.networks(xt, earliest)
        return {name: weight * term(self.parts[name], networks[name], x0[name], xt[name]) for name in names}

    def strata(self, low: float, high: float, count: int) -> list[tuple[float, float]]:
        """Rising stretches of time that hold equal shares of the training times, which crowd toward 0."""
        first, last = self._cells([low, high]).tolist()
        edges = np.interp(np.linspace(first, last, count + 1), self._knots, self._quantiles)
        return list(itertools.pairwise([low, *edges[1:-1].tolist(), high]))

    def integral(self, x0: Tensors, low: float, high: float, seeds: Tensors) -> tuple[Tensors, Tensor]:
        """∫ rate dt over a stratum, from one time per sample, and a control variate to add. Strata must rise."""
        quantiles, (first, last) = self.zeros().new_tensor(self._quantiles), self._cells([low, high]).tolist()
        place = first + (last - first) * self.first.uniforms((self.batch,))
        cell = place.long().clamp(max=len(quantiles) - 2)
        width = quantiles.diff()[cell]
        t, weight = quantiles[cell] + (place - cell) * width, (last - first) * width
        rates = self.scored(lambda part, *given: part.rate(*given, t), list(self.parts), x0, t, seeds)
        values = {name: weight * rate for name, rate in rates.items()}
        drawn = {name: Stratum(low, high, t, weight, x0[name], seeds[name], value) for name, value in values.items()}
        return values, self.total({name: control.stratum(drawn[name]) for name, control in self._controls.items()})

    def control_of_ends(self, x0: Tensors, seeds: Tensors) -> Tensor:
        """To add to `decoder` with the same seeds, once every stratum has been drawn."""
        return self.total({name: control.ends(x0[name], seeds[name]) for name, control in self._controls.items()})

    def _cells(self, times: list[float]) -> np.ndarray:
        return np.interp(times, self._quantiles, self._knots)

    def decoder(self, x0: Tensors, seeds: Tensors) -> Tensors:
        """What it costs to go on from t_min to x₀."""
        if not self.t_min:
            return {name: self.zeros() for name in self.parts}
        decoded, held = ([n for n, part in self.parts.items() if part.has_decoder is has] for has in (True, False))
        costs = self.scored(lambda part, *given: part.decoding(*given, self.t_min), decoded, x0, self.t_min, seeds)
        root = self.first.uniforms((self.batch,))
        t = self.t_min * root.square()
        rates = self.scored(lambda part, *given: part.rate(*given, t), held, x0, t, seeds, self.t_min)
        return costs | {name: 2 * self.t_min * root * rate for name, rate in rates.items()}

    def log_reference(self, x: Tensors, x0: Tensors) -> Tensors:
        found = {name: part.log_reference(x[name], x0[name]) for name, part in self.parts.items()}
        if (lost := self.total(found) == -math.inf).any():
            raise Error(
                f"At t = {self.start:g} the forward process takes sample {int(lost.nonzero()[0])} to a state that the "
                "reference law never draws, so no finite bound follows. Give a reference= that covers every state that "
                "the process can reach, or call model.calibrate on data that does."
            )
        return found

    def prior(self, x0: Tensors, x: Tensors) -> Tensor:
        """log p(x_T | x₀)/q₀(x_T)."""
        noising = {name: part.log_noising(x[name], x0[name], self.start) for name, part in self.parts.items()}
        return self.total(noising) - self.total(self.log_reference(x, x0))


def checked_count(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise Error(f"{name} must be a count of at least 1, not {value!r}.")
    return int(value)


@contextlib.contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise (Error(f"In the part {part!r}: {error}") if part else error) from None


def _of_part(option: Any, name: str, program: Program) -> Any:
    """In a product an option is a dict by part, or serves every continuous part."""
    if name and isinstance(option, Mapping):
        return option.get(name)
    return None if name and program.site.states else option


def _kind(program: Program) -> type[Part]:
    if program.site.states:
        return CountsPart if program.site.moves else FinitePart
    if "geometry" in program.kernels:
        return GaussianPart
    return ContinuousPart if "loss" in program.kernels else DensityFreePart
