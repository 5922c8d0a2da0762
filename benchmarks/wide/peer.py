"""The peer: a copy of a model whose kernels run as the PyTorch that a user would write from the same formulas.

Unlike dmmc's own PyTorch back end it checks no input, draws with `torch.rand` and `torch.randn`, and keeps to float32
at each site. Draws are made outside the graphs, since on a CPU Inductor's own are slower. A loop that depends on the
data stays in Python around a compiled body, and sheds the rows that are done.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import dmmc
from benchmarks.wide.formula import Formula, Way
from dmmc.emit.printer import Variant
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.nodes import Buffer, Level, Node, operands, ordered, rebuild
from dmmc.ir.ops import Kind
from dmmc.ir.rounds import MAX_ROUNDS, STREAMS_PER_ROUND
from dmmc.runtime import backends
from dmmc.runtime.support import for_torch

_DRAWS = {"normal": torch.randn, "uniform": torch.rand}
_FEWEST_ROWS_TO_SHED = 256


class Peer:
    """Runs calls on its own copy of `model`. With `same_noise` it draws dmmc's numbers, so results can be compared."""

    def __init__(self, model: dmmc.Model, way: Way) -> None:
        self.way, self.same_noise, self.launches = way, False, 0
        self._model = copy.deepcopy(model)

    def __call__(self, call: Callable[[dmmc.Model], Any]) -> Any:
        own, backends.choose, before = backends.choose, self._choose, self.launches
        try:
            result = call(self._model)
        finally:
            backends.choose = own
        if self.launches == before:
            raise RuntimeError("The call ran none of the peer's kernels, so it would time dmmc against itself.")
        return result

    def _choose(self, name: str, device_type: str) -> Any:
        # What dmmc runs in PyTorch is too small to compile, or needs autograd.
        way = replace(self.way, compiled=self.way.compiled and name != "torch")
        return type("Launch", (_Launch,), {"peer": self, "way": way})


class _Launch(backends.Compiled):
    peer: Peer
    way: Way

    def __init__(self, variant: Variant, device: torch.device) -> None:
        kernel = replace(variant.kernel, checks=(), wide_rows=variant.kernel.wide_rows and self.way.double)
        self._real = "float64" if kernel.wide_rows else variant.work
        totals = {out.buffer.name: self._real for out in kernel.outputs if out.buffer.level == Level.CONSTANT}
        self._variant = replace(variant, kernel=kernel, dtypes={**variant.dtypes, **totals})
        self._given = {
            node: _buffer(f"{node.op}_{node.data}", node) for node in ordered(kernel.roots()) if _is_draw(node)
        }
        self._draws = {buffer.name: node for node, buffer in self._given.items()}
        self._rounds = kernel.rounds
        if kernel.rounds is not None:
            self._split_rounds(kernel.rounds)
        self._finish = self._formula(replace(kernel, rounds=None), self._given)

    def _split_rounds(self, rounds: Any) -> None:
        """One formula for the first values and for all that stays fixed through the rounds, and one for a round."""
        variables = {node: _buffer(f"now_{node.data}", node) for node in rounds.variables}
        self._given |= variables
        self._variables = [buffer.name for buffer in variables.values()]
        early, changing = set(ordered(rounds.first)), set()
        for node in ordered(rounds.updated):
            if node in variables or (_is_draw(node) and node not in early) or changing.intersection(node.args):
                changing.add(node)
        inside = [node for node in ordered(rounds.updated) if node in changing]
        outside = [node for node in operands(inside, rounds.updated) if node not in changing]
        fixed = {node: _buffer(f"fixed_{i}", node) for i, node in enumerate(outside) if node.level > Level.CONSTANT}
        first = [*zip(variables.values(), rounds.first, strict=True), *((b, node) for node, b in fixed.items())]
        updated = [
            (replace(b, name=f"next_{b.name}"), n) for b, n in zip(variables.values(), rounds.updated, strict=True)
        ]
        self._begin = self._formula(_kernel("begin", first), {n: b for n, b in self._given.items() if _is_draw(n)})
        self._advance = self._formula(_kernel("advance", updated), self._given | fixed, any_sites=True)

    def _formula(self, kernel: Kernel, given: Mapping[Node, Buffer], any_sites: bool = False) -> Formula:
        """`kernel`, reading the `given` nodes from inputs."""
        image: dict[Node, Node] = {}
        for node in ordered(kernel.roots()):
            image[node] = given[node][0] if node in given else rebuild(node, tuple(image[arg] for arg in node.args))
        kernel = replace(kernel.mapped(image.__getitem__), wide_rows=self._variant.kernel.wide_rows)
        types = {Kind.FLOAT: self._real, Kind.INT: "int64", Kind.BOOL: "bool"}
        added = {b.name: types[b.kind] for b in (*given.values(), *(output.buffer for output in kernel.outputs))}
        variant = replace(self._variant, kernel=kernel, dtypes={**added, **self._variant.dtypes})
        return Formula(variant, self.way, any_sites)

    def __call__(self, batch: int, sites: int, inputs: Any, layouts: Any, shape: Any = None) -> dict[str, Tensor]:
        self.peer.launches += 1
        draw = functools.partial(self._draw, inputs.get("seed"), batch * sites)
        values = dict(inputs)
        if self._rounds is not None:
            values |= draw(self._begin, values)
            values |= self._iterate(values, self._begin(batch, sites, values), batch * sites, draw)
        results = self._finish(batch, sites, values | draw(self._finish, values))
        return {name: value.view(layouts[name][0]).to(layouts[name][1]) for name, value in results.items()}

    def _iterate(self, values: Any, begun: Any, count: int, draw: Any) -> dict[str, Tensor]:
        """The variables' final values. `state` holds the rows numbered `rows`, or all of them."""
        read = {b.name: values[b.name] for b in self._advance.buffers if b.level == Level.ROW and b.name in values}
        state = {name: value.view(count, -1) for name, value in (read | begun).items()}
        final, rows = {}, None
        for turn in range(1, MAX_ROUNDS + 1):
            going = state[self._variables[-1]].view(-1)
            left = int(going.count_nonzero())
            if not left or (1 < left <= len(going) // 2 and len(going) >= _FEWEST_ROWS_TO_SHED):
                for name in self._variables:
                    final[name] = state[name] if rows is None else final[name].index_put((rows,), state[name])
                if not left:
                    break
                kept = going.nonzero()[:, 0]
                rows, count = kept if rows is None else rows[kept], left
                state = {name: value.index_select(0, kept) for name, value in state.items()}
            updated = self._advance(1, count, values | state | draw(self._advance, state, turn, rows))
            state |= {name: updated[f"next_{name}"][0] for name in self._variables}
        return final

    def _draw(
        self, seed: Any, count: int, formula: Formula, known: Any, turn: int = 0, rows: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The random inputs of `formula` that are not `known`, for these `rows` of `count`."""
        wanted = {b.name: self._draws[b.name] for b in formula.buffers if b.name in self._draws and b.name not in known}
        dtype = getattr(torch, self._real)
        if not self.peer.same_noise:
            size = count if rows is None else len(rows)
            return {name: _DRAWS[node.op](size, dtype=dtype) for name, node in wanted.items()}
        grid, drawn = for_torch.Grid(1, count, torch.device("cpu")), {}
        for name, node in wanted.items():
            numbers = getattr(for_torch, node.op)(seed, node.data + STREAMS_PER_ROUND * turn, grid, dtype).view(-1)
            drawn[name] = numbers if rows is None else numbers[rows]
        return drawn


def _is_draw(node: Node) -> bool:
    return node.op in _DRAWS


def _buffer(name: str, node: Node) -> Buffer:
    return Buffer(name, node.kind, Level.ROW)


def _kernel(name: str, results: list[tuple[Buffer, Node]]) -> Kernel:
    return Kernel(name, "A part of a loop.", tuple(Output(buffer, (value,)) for buffer, value in results))
