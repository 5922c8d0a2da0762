"""Launches kernels printed as Triton."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from dmmc.emit.printer import Variant
from dmmc.emit.triton_printer import TritonPrinter
from dmmc.emit.triton_tiles import TIME_TILE, Tile
from dmmc.errors import Error
from dmmc.ir.nodes import Level
from dmmc.runtime import cache, faults
from dmmc.runtime.backends import Compiled, Inputs, Layouts
from dmmc.runtime.backends.on_torch import Arguments
from dmmc.runtime.support import for_triton

_NVIDIA = torch.version.hip is None
_MAX_SITES = 2**31 - 2**12
RESCALE_TILE = Tile(rows=4096, columns=0, warps=8, registers=128)


def build_options(tile: Tile, nvidia: bool) -> dict[str, int]:
    return {"num_warps": tile.warps, "enable_fp_fusion": True} | ({"maxnreg": tile.registers} if nvidia else {})


def _running_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    # The interpreter runs on NumPy, which would warn of the infinities in branches that are discarded.
    return np.errstate(all="ignore") if device.type == "cpu" else torch.cuda.device(device)


@functools.cache
def _processors(device: torch.device) -> int:
    return 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count


def rescaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """`gradient`, which is contiguous, multiplied in place."""
    count, device, tile = gradient.numel(), gradient.device, RESCALE_TILE
    programs = min(triton.cdiv(count, tile.rows), 8 * _processors(device))
    with _running_on(device):
        for_triton.rescale[(programs,)](gradient, factor, count, BLOCK=tile.rows, **build_options(tile, _NVIDIA))
    return gradient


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
        self._buffers = variant.kernel.buffers()
        self._log = faults.log_of(device)
        self._device, self._argument = device, Arguments(variant, device)

    def __call__(
        self, batch: int, sites: int, inputs: Inputs, layouts: Layouts, shape: tuple[int, ...]
    ) -> dict[str, Tensor] | None:
        printer, device = self._printer, self._device
        if sites > _MAX_SITES:
            raise Error(f"One sample has {sites} sites, past the limit of {_MAX_SITES} on a GPU. Split it.")
        rows, samples = batch * sites, batch if printer.per_sample else 1
        tile = printer.tile.fitted(rows, sites if samples > 1 else None, _processors(device))
        programs, log = triton.cdiv(rows, tile.rows), self._log
        log.poll()
        results = {}
        for output in printer.kernel.outputs:
            summed = output.buffer.level == Level.CONSTANT
            size, dtype = ((programs,), torch.float64) if summed else layouts[output.buffer.name]
            results[output.buffer] = torch.empty(size, dtype=dtype, device=device)
        coefficients = torch.empty(max(1, len(printer.coefficients)) * samples, dtype=torch.float64, device=device)
        ticket = faults.ticket(printer.checks.rules, shape)
        arguments = {buffer: self._argument(buffer, inputs) for buffer in self._buffers} | results
        with _running_on(device):
            if self._time_stage is not None:
                self._time_stage[(triton.cdiv(samples, TIME_TILE.rows),)](
                    *[arguments[buffer] for buffer in printer.time_buffers],
                    *(coefficients, samples),
                    **build_options(TIME_TILE, _NVIDIA),
                )
            self._main[(programs,)](
                *[arguments[buffer] for buffer in printer.main_buffers],
                *(coefficients, log.record, log.flag, ticket, rows, sites, samples),
                ROWS=tile.rows,
                ALIGNED=samples == 1 or sites % tile.rows == 0,
                **build_options(tile, _NVIDIA),
            )
        if printer.checks.rules and not faults.is_late(device) and log.take(wait=True):
            return None
        return {
            buffer.name: tensor.sum().to(layouts[buffer.name][1]) if buffer.level == Level.CONSTANT else tensor
            for buffer, tensor in results.items()
        }
