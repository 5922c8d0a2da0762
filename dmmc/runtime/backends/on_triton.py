"""Launches kernels printed as Triton."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from dmmc.emit.printer import Variant
from dmmc.emit.triton_printer import TIME_TILE, Tile, TritonPrinter
from dmmc.errors import Error
from dmmc.ir.nodes import Level
from dmmc.runtime import cache
from dmmc.runtime.backends import Compiled, Inputs, Layouts
from dmmc.runtime.backends.on_torch import Arguments

_NVIDIA = torch.version.hip is None
_MAX_SITES = 2**31 - 2**12


def build_options(tile: Tile, nvidia: bool) -> dict[str, int]:
    return {"num_warps": tile.warps, "enable_fp_fusion": True} | ({"maxnreg": tile.registers} if nvidia else {})


class Launch(Compiled):
    def __init__(self, variant: Variant, device: torch.device) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise Error(
                "backend='triton' needs tensors on a GPU. Use backend='auto', or set TRITON_INTERPRET=1 before "
                "starting Python to run the kernels slowly on the CPU."
            )
        self._printer = printer = TritonPrinter(variant)
        module = cache.load(f"{printer.header}\n\n{printer.source()}")
        self._main = getattr(module, variant.kernel.name)
        self._time_stage = getattr(module, f"{variant.kernel.name}_coefficients", None)
        self._options = build_options(printer.tile, _NVIDIA)
        self._device, self._argument = device, Arguments(variant, device)

    def _context(self) -> contextlib.AbstractContextManager[Any]:
        # The interpreter runs on NumPy, which would warn of the infinities in branches that are discarded.
        return np.errstate(all="ignore") if self._device.type == "cpu" else torch.cuda.device(self._device)

    def __call__(self, batch: int, sites: int, inputs: Inputs, layouts: Layouts) -> dict[str, Tensor] | None:
        printer, device = self._printer, self._device
        if sites > _MAX_SITES:
            raise Error(f"One sample has {sites} sites, past the limit of {_MAX_SITES} on a GPU. Split it.")
        rows, samples = batch * sites, batch if printer.per_sample else 1
        programs = triton.cdiv(rows, printer.tile.rows)
        results = {}
        for output in printer.kernel.outputs:
            summed = output.buffer.level == Level.CONSTANT
            shape, dtype = ((programs,), torch.float64) if summed else layouts[output.buffer.name]
            results[output.buffer] = torch.empty(shape, dtype=dtype, device=device)
        coefficients = torch.empty(max(1, len(printer.coefficients)) * samples, dtype=torch.float64, device=device)
        faults = torch.zeros(1, dtype=torch.int32, device=device)
        with self._context():
            if self._time_stage is not None:
                arguments = [self._argument(buffer, inputs) for buffer in printer.time_buffers]
                self._time_stage[(triton.cdiv(samples, TIME_TILE.rows),)](
                    *arguments, coefficients, samples, **build_options(TIME_TILE, _NVIDIA)
                )
            self._main[(programs,)](
                *[results[b] if b in results else self._argument(b, inputs) for b in printer.main_buffers],
                *(coefficients, faults, rows, sites, samples),
                ROWS=printer.tile.rows,
                ALIGNED=samples == 1 or sites % printer.tile.rows == 0,
                **self._options,
            )
        if printer.kernel.checks and faults.item():
            return None
        return {
            buffer.name: tensor.sum().to(layouts[buffer.name][1]) if buffer.level == Level.CONSTANT else tensor
            for buffer, tensor in results.items()
        }
