"""Launches kernels whose inputs include `Logits`, on the rows that read them, a chunk at a time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dmmc.errors import Error
from dmmc.ir.kernel import FAULT, Kernel
from dmmc.ir.nodes import Level
from dmmc.ir.split import CARRIED, SELECTED, can_split, split
from dmmc.runtime.backends import Layouts
from dmmc.runtime.launch import Launcher
from dmmc.runtime.logits import Logits, rows_of
from dmmc.runtime.tracing import untraced

Given = Mapping[str, Any]


def launch_rows(
    launcher: Launcher,
    kernel: str,
    shape: tuple[int, ...],
    device: torch.device,
    given: Given,
    layouts: Layouts,
    backend: str | None = None,
) -> dict[str, Tensor]:
    """As `launcher(...)`, and with the same random numbers, but any input may be a `Logits`."""
    for value in given.values():
        if isinstance(value, Logits):
            return _launch_selected(launcher, kernel, shape, device, given, layouts, backend)
    return launcher(kernel, shape, device, given, layouts, backend)


@untraced
def _launch_selected(
    launcher: Launcher,
    kernel: str,
    shape: tuple[int, ...],
    device: torch.device,
    given: Given,
    layouts: Layouts,
    backend: str | None,
) -> dict[str, Tensor]:
    if launcher.program.rates is not None:  # a dense chain works in parts of its own, and asks for each part's rows
        return launcher(kernel, shape, device, given, layouts, backend)
    lazy = {name: value for name, value in given.items() if isinstance(value, Logits)}
    if _halves(launcher, kernel, tuple(lazy)) is None:
        whole = {name: value.whole() for name, value in lazy.items()}
        return launcher(kernel, shape, device, {**given, **whole}, layouts, backend)
    return ActiveRows(launcher, kernel, shape, device, given, layouts, backend).results()


class Selection:
    """The rows of one launch that read its `Logits`. A chunk is a rising vector of such rows' flat positions.

    `idle` holds the outputs that are not zero at the other rows.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device, given: Given, layouts: Layouts) -> None:
        self.shape, self.device, self.layouts = shape, device, layouts
        self.lazy = {name: value for name, value in given.items() if isinstance(value, Logits)}
        self.given = {name: value for name, value in given.items() if name not in self.lazy and value is not None}
        self.idle: dict[str, Tensor] = {}

    def chunks(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def run(self, chunk: Tensor, rows: Mapping[str, Tensor], layouts: Layouts, **changed: Any) -> dict[str, Tensor]:
        """The outputs at a chunk, given its `rows` of each `Logits`. `layouts` and `changed` cover the whole launch."""
        raise NotImplementedError

    def results(self) -> dict[str, Tensor]:
        """The whole launch's outputs. Autograd keeps no chunk's logits, but works them out again."""
        results = self.blank()
        tracked = torch.is_grad_enabled() and any(value.is_floating_point() for value in results.values())
        for chunk in self.chunks():
            with torch.set_grad_enabled(tracked):
                found = checkpoint(self._at, chunk, use_reentrant=False) if tracked else self._at(chunk)
            self.enter(results, chunk, found)
        return results

    def blank(self) -> dict[str, Tensor]:
        """The outputs before any chunk has been entered."""
        return {
            name: self.idle[name] if name in self.idle else torch.zeros(size, dtype=dtype, device=self.device)
            for name, (size, dtype) in self.layouts.items()
        }

    def enter(self, results: dict[str, Tensor], chunk: Tensor, found: Mapping[str, Tensor]) -> None:
        for name, whole in results.items():
            if whole.ndim:
                whole.view(math.prod(self.shape), -1).index_copy_(0, chunk, found[name].view(len(chunk), -1))
            else:
                whole += found[name]

    def chunk_rows(self) -> int:
        return max(value.chunk_rows() for value in self.lazy.values())

    def resized(self, layouts: Layouts, shape: tuple[int, ...]) -> dict[str, Any]:
        """The layouts for a launch on other rows."""
        axes = len(self.shape)
        return {name: ((*shape, *size[axes:]) if size else (), dtype) for name, (size, dtype) in layouts.items()}

    def _at(self, chunk: Tensor) -> dict[str, Tensor]:
        return self.run(chunk, {name: value.rows(chunk) for name, value in self.lazy.items()}, self.layouts)


class _Halves:
    """A split kernel, with a launcher of its own."""

    def __init__(self, launcher: Launcher, kernel: Kernel, lazy: tuple[str, ...]) -> None:
        self.survey, self.rest, self.carried, self.late = split(kernel, lazy)
        kernels = {half.name: half for half in (self.survey, self.rest)}
        self.launch = Launcher(replace(launcher.program, kernels=kernels), launcher.backend)
        self.surveyed = {buffer.name for buffer in self.survey.buffers()}
        self.idle = {output.buffer.name for output in self.survey.outputs}
        self.levels = {buffer.name: buffer.level for buffer in self.rest.buffers()}


_known: weakref.WeakKeyDictionary[Launcher, dict[Any, _Halves | None]] = weakref.WeakKeyDictionary()


def _halves(launcher: Launcher, name: str, lazy: tuple[str, ...]) -> _Halves | None:
    known = _known.setdefault(launcher, {})
    if (name, lazy) not in known:
        kernel = launcher.program.kernels[name]
        known[name, lazy] = _Halves(launcher, kernel, lazy) if can_split(kernel) else None
    return known[name, lazy]


class ActiveRows(Selection):
    """The rows that the kernel itself calls active. Each runs as a sample of one site, with its own sample's times."""

    def __init__(
        self,
        launcher: Launcher,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Given,
        layouts: Layouts,
        backend: str | None = None,
    ) -> None:
        super().__init__(shape, device, given, layouts)
        halves = _halves(launcher, kernel, tuple(self.lazy))
        assert halves is not None
        self._halves, self._backend = halves, backend
        wanted = {name: layout for name, layout in layouts.items() if name in halves.idle}
        wanted[SELECTED] = shape, torch.int64
        if halves.carried:
            wanted[CARRIED] = (*shape, halves.carried), torch.int64
        surveyed = {name: value for name, value in self.given.items() if name in halves.surveyed}
        self.idle = halves.launch(halves.survey.name, shape, device, surveyed, wanted, backend)
        self._index = self.idle.pop(SELECTED).view(-1).nonzero().view(-1)
        if halves.carried:
            self.given[CARRIED] = self.idle.pop(CARRIED)

    def chunks(self) -> Sequence[Tensor]:
        count = len(self._index)
        return self._index.tensor_split(-(-count // self.chunk_rows())) if count else ()

    def run(self, chunk: Tensor, rows: Mapping[str, Tensor], layouts: Layouts, **changed: Any) -> dict[str, Tensor]:
        halves, shape = self._halves, (len(chunk), 1)
        given = {
            name: self._taken(name, v, chunk) for name, v in (self.given | changed).items() if name in halves.levels
        }
        wanted = self.resized(layouts, shape) | ({FAULT: (shape, torch.int64)} if halves.late else {})
        found = halves.launch(halves.rest.name, shape, self.device, {**given, **rows}, wanted, self._backend)
        if halves.late and (faults := found.pop(FAULT)).any():
            raise self._failure(chunk, faults.view(-1), {**given, **rows})
        return found

    def _taken(self, name: str, value: Any, chunk: Tensor) -> Any:
        level = self._halves.levels[name]
        if level == Level.CONSTANT or not (isinstance(value, Tensor) and value.ndim):
            return value
        if level == Level.SAMPLE:
            return value.to(self.device)[chunk // math.prod(self.shape[1:])]
        return rows_of(value.to(self.device).reshape(*self.shape, -1), chunk)

    def _failure(self, chunk: Tensor, faults: Tensor, given: Given) -> Error:
        row = int(faults.nonzero()[0])
        check = self._halves.late[int(faults[row]) - 1]
        place = [int(axis) for axis in np.unravel_index(int(chunk[row]), self.shape)]
        value = given[check.subject]
        if isinstance(value, Tensor):
            value = (value[row].squeeze() if value.ndim else value).tolist()
        return Error(check.message.format(value=value, place=f"at index {place}"))
