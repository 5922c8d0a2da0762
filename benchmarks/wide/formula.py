"""A kernel without loops or random numbers as a PyTorch function, eager or under `torch.compile`."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import cache_dir

from benchmarks.wide import plain
from dmmc.emit.printer import Variant
from dmmc.emit.torch_printer import TorchPrinter
from dmmc.ir.kernel import Kernel, needs_columns
from dmmc.ir.nodes import Level, Node
from dmmc.runtime import cache

_MODULE = """import torch

from benchmarks.wide import plain as lib


{kernel}

def run(rows, *arguments):
    return {name}(lib.{grid}(rows.shape[0], rows.shape[1], rows.device), *arguments)[1:]
"""
_graphs: dict[str, Callable[..., Any]] = {}


class NotPrepared(Exception):
    """A graph is needed that `--prepare` has not compiled."""


@dataclass(frozen=True)
class Way:
    """How the peer runs.

    It works in float32 at each site unless `double`. A loss gathers the rows that count only if `sparse`.
    """

    compiled: bool
    double: bool = False
    sparse: bool = False
    may_compile: bool = False


class _Printer(TorchPrinter):
    def leaf(self, node: Node) -> str:
        if node.op == "load" and node.level == Level.CONSTANT and node.args[0].op != "literal":
            # An index with no axes would be read back as a Python number, which breaks the graph.
            return f"{self.pointers[node.data]}[torch.atleast_1d({self.value(node.args[0], 'int64')})]"
        return super().leaf(node)


def _grid(kernel: Kernel, way: Way) -> str:
    """The class in `plain` that suits this kernel."""
    has_loops = any(map(needs_columns, kernel.roots()))
    if not way.compiled:
        return "Eager" if has_loops else "EagerFlat"
    writes_columns = any(value.level == Level.COLUMN for output in kernel.outputs for value in output.values)
    gathers = has_loops and kernel.active.level == Level.ROW and (way.sparse or not writes_columns)
    return "ActiveRows" if gathers else "AllRows"


class Formula:
    """With `any_sites`, one graph serves every number of sites."""

    def __init__(self, variant: Variant, way: Way, any_sites: bool = False) -> None:
        kernel = variant.kernel
        self.buffers, self._way, self._any_sites = kernel.buffers(), way, any_sites
        self._outputs = [output.buffer.name for output in kernel.outputs]
        self._tables = {
            buffer: torch.frombuffer(bytearray(buffer.data), dtype=torch.float64)
            for buffer in self.buffers
            if buffer.data is not None
        }
        grid = _grid(kernel, way)
        self._source = _MODULE.format(kernel=_Printer(variant).source(), name=kernel.name, grid=grid)
        self._module = cache.load(self._source)
        self._by_shape: dict[tuple[int, int], Callable[..., Any]] = {}

    def __call__(self, batch: int, sites: int, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        arguments = [torch.empty(batch, sites, 0)]
        for buffer in self.buffers:
            value = inputs[buffer.name] if buffer.data is None else self._tables[buffer]
            if buffer.level > Level.CONSTANT:
                value = value.view(batch, sites if buffer.level == Level.ROW else 1, buffer.width)
            arguments.append(value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64))
        function = self._module.run
        # A graph that is traced at one site would serve no other number of them.
        if self._way.compiled and not (self._any_sites and sites == 1):
            # Dynamo would take a float64 tensor with no axes for a Python float.
            arguments = [(v.detach() if v.requires_grad else v) if v.ndim else v.view(1) for v in arguments]
            if (shape := (batch, 0 if self._any_sites else sites)) not in self._by_shape:
                self._by_shape[shape] = self._graph(arguments)
            function = self._by_shape[shape]
        return dict(zip(self._outputs, function(*arguments), strict=True))

    def _graph(self, arguments: list[Tensor]) -> Callable[..., Any]:
        """Compiled ahead of time and kept on disk, since tracing hundreds of graphs again would take minutes."""
        varying = [self._any_sites and value.ndim == 3 for value in arguments]
        types = [(v.dtype, v.shape[::2] if free else v.shape) for v, free in zip(arguments, varying, strict=True)]
        identity = self._source, inspect.getsource(plain), types, torch.get_num_threads(), torch.__version__
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        path = Path(cache_dir()) / "dmmc_peers" / key
        if key not in _graphs:
            if not path.exists():
                if not self._way.may_compile:
                    raise NotPrepared
                self._compile(arguments, varying, path)
            with path.open("rb") as file:
                _graphs[key] = torch.compiler.load_compiled_function(file, f_globals=vars(self._module))
        return _graphs[key]

    def _compile(self, arguments: list[Tensor], varying: list[bool], path: Path) -> None:
        examples = [value.clone() for value in arguments]
        for value, free in zip(examples, varying, strict=True):
            if free:
                torch._dynamo.mark_dynamic(value, 1)
        # The key already holds all that guards would test.
        options = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
        torch.compiler.reset()
        with torch.no_grad(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            compiled = torch.compile(self._module.run, fullgraph=True, options=options)
            graph = compiled.aot_compile((tuple(examples), {}))
        path.parent.mkdir(parents=True, exist_ok=True)
        graph.save_compiled_function(str(path))
