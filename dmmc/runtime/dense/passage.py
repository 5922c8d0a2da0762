"""The law P of a dense chain between two times, as the rows, columns and products that kernels need."""

from __future__ import annotations

import torch
from torch import Tensor

from dmmc.runtime.dense.steady import SteadyChain
from dmmc.runtime.dense.varying import VaryingChain


class Passage:
    """`start` and `stop` have an entry per sample, or one for all. For a steady chain they are ∫σ.

    Only the rows and columns that are asked for get worked out, each once per time.
    """

    def __init__(self, chain: SteadyChain | VaryingChain, start: Tensor, stop: Tensor) -> None:
        self._chain, self.n = chain, chain.n
        self._start, self._stop = torch.broadcast_tensors(start, stop)
        self._whole: Tensor | None = None
        self._last: dict[bool, tuple[Tensor, Tensor, Tensor]] = {}

    def expect(self, states: Tensor) -> None:
        """Works out all of P at once, if products for sites of this shape would cost more."""
        if 2 * states.numel() >= len(self._stop) * self.n:
            every = torch.arange(self.n, device=states.device).expand(len(self._stop), -1)
            self._whole = self._lines(every, False) if self._whole is None else self._whole

    def rows(self, states: Tensor, transposed: bool = False) -> Tensor:
        """P[state, ·], or P[·, state], as [batch, sites, n] for states [batch, sites]."""
        table, places = self._table(states, transposed)
        return table.index_select(0, places.flatten()).view(*states.shape, self.n)

    def entries(self, sources: Tensor, targets: Tensor) -> Tensor:
        transposed = bool(self._present(targets).sum(1).max() < self._present(sources).sum(1).max())
        table, places = self._table(targets if transposed else sources, transposed)
        return table[places, sources if transposed else targets]

    def times(self, v: Tensor, transposed: bool = False) -> Tensor:
        """v P, or v Pᵀ, for v [batch, sites, n]."""
        grouped = v.reshape(len(self._stop), -1, self.n)
        if self._whole is not None:
            return (grouped @ (self._whole.mT if transposed else self._whole)).view(v.shape)
        size = grouped.detach().abs().amax(-1, keepdim=True).clamp(min=1e-300)
        return (self._apply(grouped / size, transposed) * size).reshape(v.shape)

    def _present(self, states: Tensor) -> Tensor:
        present = torch.zeros(len(self._stop), self.n, dtype=torch.bool, device=states.device)
        return present.scatter_(1, states.reshape(len(present), -1), True)

    def _table(self, states: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
        """Lines of P, and for each state the number of its line."""
        count = len(self._stop)
        grouped, groups = states.reshape(count, -1), torch.arange(count, device=states.device)[:, None]
        if self._whole is not None:
            whole = self._whole.mT if transposed else self._whole
            return whole.reshape(-1, self.n), (grouped + self.n * groups).view(states.shape)
        present, last = self._present(states), self._last.get(transposed)
        if last is None or (present & ~last[0]).any():
            most = int(present.sum(1).max())
            chosen = (~present).to(torch.uint8).argsort(dim=1, stable=True)[:, :most]
            table = self._lines(chosen, transposed).reshape(-1, self.n)
            last = self._last[transposed] = present, table, present.cumsum(1) - 1 + most * groups
        return last[1], last[2].gather(1, grouped).view(states.shape)

    def _lines(self, states: Tensor, transposed: bool) -> Tensor:
        if isinstance(self._chain, SteadyChain):
            lines = self._chain.lines(states, (self._stop - self._start).clamp(min=0), transposed)
            if lines is not None:
                return lines
        units = self._stop.new_zeros(*states.shape, self.n).scatter_(2, states[..., None], 1.0)
        return self._apply(units, transposed).clamp(min=0)  # below zero lies only rounding error

    def _apply(self, v: Tensor, transposed: bool) -> Tensor:
        if isinstance(self._chain, SteadyChain):
            return self._chain.apply(v, (self._stop - self._start).clamp(min=0), transposed)
        return self._chain.apply(v, self._start, self._stop, transposed)
