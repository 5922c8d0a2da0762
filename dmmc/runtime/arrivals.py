"""Brings training batches to the calibration, from compiled graphs too, and from a GPU without waiting for it."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dmmc.runtime import faults, tracing


class Observer(Protocol):
    is_open: bool

    def take(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None) -> None: ...


class _Copy(NamedTuple):
    """A batch on its way to the host. It `is_sound` if no check had failed by then."""

    x0: Tensor
    shape: tuple[int, ...]
    mask: Tensor | None
    is_sound: Tensor
    done: torch.cuda.Event | None


class Arrivals:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._key = observer, tracing.register(self)
        self._copies: deque[_Copy] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrivals, (self._observer,)

    def add(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None, loss: Tensor) -> None:
        """In a graph, reading the `loss` puts this after the kernels that check the batch."""
        if torch.compiler.is_dynamo_compiling():
            # Asking here whether more is wanted would compile the whole step again when the answer changes.
            _arrive(self._key, x0.detach(), list(shape), mask, loss.detach())
        elif self._observer.is_open:
            self._receive(x0, shape, mask)

    def deliver(self, wait: bool) -> None:
        """Hands over the batches that have reached the host or, with `wait`, all."""
        while self._copies and (wait or self._copies[0].done is None or self._copies[0].done.query()):
            copy = self._copies.popleft()
            if wait and copy.done is not None:
                copy.done.synchronize()
            if copy.is_sound and self._observer.is_open:
                self._observer.take(copy.x0, copy.shape, copy.mask)

    def clear(self) -> None:
        self._copies.clear()

    @tracing.untraced
    def _receive(self, x0: Tensor, shape: tuple[int, ...], mask: Tensor | None) -> None:
        if not faults.is_late(x0.device):
            self._observer.take(x0, shape, mask)
        elif not faults.is_capturing(x0.device):
            self.deliver(wait=False)
            is_sound = _to_host(faults.log_of(x0.device).record[0] == 0)
            copies = _to_host(x0), shape, None if mask is None else _to_host(mask), is_sound
            done = torch.cuda.current_stream(x0.device).record_event() if x0.is_cuda else None
            self._copies.append(_Copy(*copies, done))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


@tracing.effect
def _arrive(key: str, x0: Tensor, shape: list[int], mask: Tensor | None, loss: Tensor) -> None:
    tracing.owner_of(key).add(x0, tuple(shape), mask, loss)
