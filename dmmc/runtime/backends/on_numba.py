"""Launches kernels compiled by Numba, as C functions: that skips its dispatch, and releases the GIL."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from dmmc.emit.numba_printer import JOB_FIELDS, MAX_CHUNK, NumbaPrinter
from dmmc.emit.printer import Variant
from dmmc.ir.nodes import Level
from dmmc.ir.ops import Kind
from dmmc.runtime import machine_code
from dmmc.runtime.backends import Compiled, Inputs, Layouts, host

# About ten microseconds of work, in operations: below it, waking a thread costs more than it saves.
_WORK_PER_THREAD = 300_000


class Launch(Compiled):
    prefers_rows = True

    def __init__(self, variant: Variant, device: torch.device) -> None:
        printer = NumbaPrinter(variant)
        kernel, plan = printer.kernel, printer.plan
        address = machine_code.address(f"{printer.header}\n\n{printer.source()}", kernel.name)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._cost = 10 * kernel.columns * len(plan.loops) + (20 if kernel.wide_rows else 2) * len(plan.row) + 20
        self._cost *= 64 if kernel.rounds else 1
        self._least_chunk = max(4, 4096 // self._cost & ~3) if plan.loops else 64
        self._is_even = not (plan.loops or kernel.rounds)

        buffers = kernel.buffers()
        self._tables = [buffer.data for buffer in buffers if buffer.data is not None]
        self._inputs = []
        words: list[Any] = [ctypes.c_int64] * len(JOB_FIELDS)
        for buffer in buffers[: len(buffers) - len(self._tables)]:
            read: Any = (
                Tensor.data_ptr if buffer.level > Level.CONSTANT else float if buffer.kind == Kind.FLOAT else int
            )
            self._inputs.append((buffer.name, read))
            words.append(ctypes.c_double if read is float else ctypes.c_int64)
        self._outputs = [(output.buffer.name, output.buffer.level == Level.CONSTANT) for output in kernel.outputs]
        words += [ctypes.c_char_p] * len(self._tables) + [ctypes.c_int64] * len(self._outputs)
        names = [*JOB_FIELDS, *(f"word_{number}" for number in range(len(JOB_FIELDS), len(words)))]
        self._job = type("Job", (ctypes.Structure,), {"_fields_": list(zip(names, words, strict=True))})

    def __call__(
        self, batch: int, sites: int, inputs: Inputs, layouts: Layouts, shape: tuple[int, ...]
    ) -> dict[str, Tensor] | None:
        rows = batch * sites
        # Chunks do not depend on the number of threads, so neither does the rounding of a total.
        chunk = min(MAX_CHUNK, max(self._least_chunk, min(rows // 32, 2**24 // self._cost) & ~3))
        results = {
            name: host.allocate((-(-rows // chunk),), torch.float64) if summed else host.allocate(*layouts[name])
            for name, summed in self._outputs
        }
        # Where rows cost alike, each thread takes one stretch: its caches and prefetchers then serve it alone.
        span = chunk * -(-rows // (chunk * torch.get_num_threads())) if self._is_even else chunk
        job = self._job(
            *(0, 0, rows, sites, chunk, span),
            *[read(inputs[name]) for name, read in self._inputs],
            *self._tables,
            *map(Tensor.data_ptr, results.values()),
        )
        host.run_on_threads(self._function, ctypes.addressof(job), rows * self._cost // _WORK_PER_THREAD)
        for name, summed in self._outputs:
            if summed:
                results[name] = results[name].sum().to(layouts[name][1])
        return None if job.faults else results
