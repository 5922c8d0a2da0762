"""Gathers data for the reference law, and keeps the resulting sketch in checkpoints."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime import faults, ranks, tracing
from dmmc.runtime.arrivals import Arrivals
from dmmc.runtime.launch import Launcher
from dmmc.runtime.sketch import MOST_VALUES, Histogram, Mixture

FORMAT = 1
_CPU = torch.device("cpu")
_MOST_JOINT_NUMBERS = 64
_MOST_JOINT_COUNTS = 2**16
# Training calibrates on at least 8 batches, until it has this many units or this many batches.
_ENOUGH_UNITS, _MOST_BATCHES = 2**16, 512
_UNITS_PER_BATCH = _ENOUGH_UNITS // 4
_MOST_UNITS = 2**19


class Calibration:
    """Holds the first batches until a sketch is needed, so that a training step pays only for a copy."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._site = launcher, launcher.program.site
        self._batches: list[Tensor] = []
        self._sketch: Mixture | Histogram | None = None
        self.is_open, self._arrivals = True, Arrivals(self)
        self._rounds, self._is_agreed = 0, False  # of meetings with other ranks

    def __getstate__(self) -> dict[str, Any]:
        # A pickled model carries the sketch, and never the data.
        kept: dict[str, Any] = {"_sketch": self.sketch(), "_batches": [], "is_open": self.sketch() is None}
        return vars(self) | kept | {"_rounds": 0, "_is_agreed": False}

    def observe(
        self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None, net: Any, training: bool, loss: Tensor
    ) -> None:
        """Takes note of the batch behind a `loss`. Under DDP, every rank takes note of all of theirs."""
        if not self._is_agreed and (group := ranks.in_lock_step(net)) is not None:
            self._meet(x0, shape, mask, group, training)
        elif training:
            self._arrivals.add(x0, shape, mask, loss)

    def take(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None) -> None:
        """Keeps a batch that this rank has seen alone, and that a kernel has checked."""
        if not self._rounds:
            self._add([self._units(x0, shape, mask, _UNITS_PER_BATCH)])

    @tracing.untraced
    def _meet(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None, group: Any, training: bool) -> None:
        faults.wait_for_checks()
        share = max(1, _UNITS_PER_BATCH // group.size())
        units = self._units(x0, shape, mask, share if training and self.is_open else 0).cpu()
        self._agree(ranks.gathered((None if self.is_open else self.state(), units), group, x0))

    def _agree(self, offers: list[tuple[Tensor | None, Tensor]]) -> None:
        """A rank that has a finished sketch hands it to all, as DDP does weights. Otherwise they pool their units.

        Whether to meet again depends on the offers alone, so no rank can wait for one that has left.
        """
        if not self._rounds and self.is_open:
            self._batches, self._sketch = [], None  # what this rank has seen alone
        self._rounds += 1
        finished = [state for state, _ in offers if state is not None]
        if finished:
            self.load(finished[0])
        else:
            self._add([units for _, units in offers])
        self._is_agreed = not self.is_open or self._rounds == _MOST_BATCHES

    def _add(self, parts: list[Tensor]) -> None:
        if parts := [units for units in parts if len(units)]:
            self._batches.append(_joined(parts))
            self._sketch = None
            count = len(self._batches)
            if count == _MOST_BATCHES or (count % 8 == 0 and sum(map(len, self._batches)) >= _ENOUGH_UNITS):
                self.is_open = False

    def fit(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None) -> None:
        self._natural(x0, shape, mask)
        units = self._units(x0, shape, mask, _MOST_UNITS)
        if not len(units):
            raise Error("calibrate needs data, but x0 has no modelled site.")
        self._batches, self._sketch, self.is_open = [units], None, False
        self.sketch()

    def sketch(self) -> Mixture | Histogram | None:
        self._arrivals.deliver(wait=True)
        if self._sketch is None and self._batches:
            units = _joined([batch.cpu() for batch in self._batches])
            origin = self._natural(units, units.shape[:2], None)
            if self._site.moves:
                self._sketch = Histogram.fit_counts(origin)
            else:
                self._sketch = Histogram.fit(origin, self._site.states) if self._site.states else Mixture.fit(origin)
            if not self.is_open:
                self._batches = []
        return self._sketch

    def _natural(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None) -> Tensor:
        layouts = {"origin": (x0.shape, torch.int64 if self._site.states else torch.float64)}
        given = {"x0": x0.detach(), "mask": mask}
        return self._launcher("natural", shape, x0.device, given, layouts, backend="torch")["origin"]

    def _units(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None, most: int) -> Tensor:
        """A copy of at most `most` units, as [count, positions, d]."""
        positions, d = math.prod(shape[1:]), self._site.d or 1
        units = x0.detach().reshape(shape[0], positions, d)
        states = MOST_VALUES if self._site.moves else self._site.states
        joint = positions * d <= _MOST_JOINT_NUMBERS and positions * states <= _MOST_JOINT_COUNTS
        if mask is not None and not mask.all():
            units = units[mask.view(shape[0], positions)][:, None]
        elif not joint or not positions:
            units = units.reshape(-1, 1, d)
        if len(units) <= most:
            return units.clone()
        chosen = torch.randint(len(units), (most,), generator=torch.Generator().manual_seed(0), device=_CPU)
        return units[chosen.to(units.device)]

    def draw(
        self, shape: tuple[int, ...], seed: Tensor, known: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor | None:
        """Starts in the natural coordinate for sites of this shape, or None if no data has been seen.

        A sketch of whole samples is drawn given the `known` sites, where `mask` is false.
        """
        if (sketch := self.sketch()) is None:
            return None
        if seed.ndim:
            parts = [
                (None, None) if known is None or mask is None else (known[i : i + 1], mask[i : i + 1])
                for i in range(len(seed))
            ]
            return torch.cat([self.draw((1, *shape[1:]), own, *part) for own, part in zip(seed, parts, strict=True)])  # type: ignore[misc]
        if sketch.positions not in (1, math.prod(shape[1:])):
            sketch = sketch.pooled()
        generator = torch.Generator().manual_seed(int(seed))
        with _CPU:
            if isinstance(sketch, Mixture) and sketch.positions > 1 and known is not None and mask is not None:
                given = self._natural(known.cpu(), shape, ~mask.cpu()).flatten(1)
                return sketch.draw_given(given, mask.cpu().flatten(1), generator)
            return sketch.draw(math.prod(shape) // sketch.positions, generator)

    def state(self) -> Tensor:
        """One float64 vector: the format, the states, the dimension, the positions (0 if empty), the sketch."""
        sketch = self.sketch()
        header = torch.tensor(
            [FORMAT, *self._layout(), sketch.positions if sketch else 0], dtype=torch.float64, device=_CPU
        )
        return torch.cat([header, sketch.numbers()]) if sketch else header

    def load(self, state: Tensor) -> None:
        state = state.detach().to(_CPU, torch.float64, copy=True)
        version, states, d, positions = map(int, state[:4])
        if version != FORMAT:
            raise Error(
                f"This checkpoint has format {version}, which is newer than this dmmc's {FORMAT}. Upgrade dmmc."
            )
        if (states, d) != self._layout():
            raise Error(f"This checkpoint was calibrated on another space than {self._site.space}.")
        self._arrivals.clear()
        self._batches, self._sketch, self.is_open = [], None, not positions
        if positions:
            numbers = state[4:]
            self._sketch = (
                Histogram.from_numbers(positions, numbers, bool(self._site.moves))
                if states
                else Mixture.from_numbers(positions, d, numbers)
            )

    def _layout(self) -> tuple[int, int]:
        return self._site.states, self._site.d or 1


def _joined(parts: list[Tensor]) -> Tensor:
    """Units of unequal length are taken apart into their sites."""
    alike = len({units.shape[1] for units in parts}) == 1
    return torch.cat([units if alike else units.flatten(0, 1)[:, None] for units in parts])
