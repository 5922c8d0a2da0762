"""A dense chain on one device: its rates at any time, and its law between any two."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dmmc.ir.program import Program
from dmmc.runtime.dense.passage import Passage
from dmmc.runtime.dense.steady import SteadyChain
from dmmc.runtime.dense.varying import VaryingChain

_MOST_STARTS = 256


class Law:
    """Times are float64 vectors, with an entry per sample or one for all."""

    def __init__(self, program: Program, launch: Callable[..., dict[str, Tensor]], device: torch.device) -> None:
        site, rates = program.site, program.rates
        assert rates is not None
        self._launch, self.n, self.connected = launch, site.states, rates.connected
        self.possible = torch.frombuffer(bytearray(rates.possible), dtype=torch.bool).to(device)
        self.is_data = torch.ones_like(self.possible)
        self.is_data[list(site.reserved)] = False
        self._matrices = None
        if rates.matrices:
            numbers = torch.frombuffer(bytearray(rates.matrices), dtype=torch.float64)
            self._matrices = numbers.view(-1, self.n, self.n).to(device)
        self._chain: SteadyChain | VaryingChain
        if rates.knots:
            knots = torch.tensor(rates.knots, dtype=torch.float64, device=device)
            self._chain = VaryingChain(self.n, knots, self._matrices, self._rates)
        else:
            assert self._matrices is not None
            self._chain = SteadyChain(self._matrices[0])

    def between(self, earlier: Tensor | None, later: Tensor) -> Passage:
        """None stands for time 0."""
        start = later.new_zeros(1) if earlier is None else self._clock(earlier)
        return Passage(self._chain, start, self._clock(later))

    def incoming(self, states: Tensor, time: Tensor) -> Tensor:
        """k(y→x) as [batch, sites, n], for x [batch, sites]. It is zero from a state that x_t cannot be."""
        rates = self._rates(time)
        if self._matrices is None:
            found = rates.mT.expand(len(states), -1, -1).take_along_dim(states[..., None], 1)
        else:
            terms = [rates[:, k, None, None] * matrix.T[states] for k, matrix in enumerate(self._matrices)]
            found = sum(terms[1:], terms[0])
        return found.clamp(min=0) * self.possible

    def uninformed(self, passage: Passage) -> Tensor:
        """The law, as [1, 1, n], from a start that is uniform over the states that can be data."""
        return passage.times(self.is_data.double()[None, None] / self.is_data.sum()).clamp(min=0)

    def memory(self, time: float) -> float:
        """How far, in total variation, the law from a state is from the uninformed one.

        In a large chain the starts are an even spread, and those that have the least chance of having moved.
        """
        starts = self.is_data.nonzero()[:, 0]
        when = torch.full((1,), time, dtype=torch.float64, device=starts.device)
        if len(starts) > _MOST_STARTS:
            rates = self._rates(when / 2)[0]
            exits = rates.sum(-1) if self._matrices is None else rates @ self._matrices.sum(-1)
            spread = torch.linspace(0, len(starts) - 1, _MOST_STARTS // 8, device=starts.device).long()
            starts = starts[torch.cat([spread, exits[starts].argsort()[: _MOST_STARTS // 8]])]
        passage = self.between(None, when)
        return float((passage.rows(starts[None]) - self.uninformed(passage)).abs().sum(-1).max() / 2)

    def _clock(self, time: Tensor) -> Tensor:
        return self._of_time("clock", time, (), ()) if isinstance(self._chain, SteadyChain) else time

    def _rates(self, time: Tensor) -> Tensor:
        if self._matrices is None:
            return self._of_time("rates", time, (self.n, self.n), ())
        return self._of_time("rates", time, (), (len(self._matrices),))

    def _of_time(self, kernel: str, time: Tensor, sites: tuple[int, ...], width: tuple[int, ...]) -> Tensor:
        shape = (len(time), *sites)
        layouts = {"values": ((*shape, *width), torch.float64)}
        # A few numbers are not worth a compilation.
        return self._launch(kernel, shape, time.device, {"t": time}, layouts, None if sites else "torch")["values"]
