"""Launches kernels printed as PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from dmmc.emit.printer import Variant
from dmmc.emit.torch_printer import TorchPrinter
from dmmc.ir.nodes import Buffer, Level
from dmmc.runtime import cache
from dmmc.runtime.backends import Compiled, Inputs, Layouts
from dmmc.runtime.support.for_torch import Grid


class Arguments:
    """The tensors for a variant's buffers, on one device."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):  # they outlive this call, and may later meet autograd
            self._tables = {
                buffer: torch.frombuffer(bytearray(buffer.data), dtype=torch.float64).to(device)
                for buffer in variant.kernel.buffers()
                if buffer.data is not None
            }

    def __call__(self, buffer: Buffer, inputs: Inputs) -> Tensor:
        if buffer.data is not None:
            return self._tables[buffer]
        value = inputs[buffer.name]
        return value if isinstance(value, Tensor) else torch.full((), value, dtype=torch.float64, device=self._device)


class Launch(Compiled):
    def __init__(self, variant: Variant, device: torch.device) -> None:
        self._kernel, self._device = variant.kernel, device
        self._buffers, self._argument = variant.kernel.buffers(), Arguments(variant, device)
        source = f"{TorchPrinter.header}\n\n{TorchPrinter(variant).source()}"
        self._function = getattr(cache.load(source), variant.kernel.name)

    def __call__(
        self, batch: int, sites: int, inputs: Inputs, layouts: Layouts, shape: tuple[int, ...]
    ) -> dict[str, Tensor] | None:
        arguments = []
        for buffer in self._buffers:
            tensor = self._argument(buffer, inputs)
            if buffer.level > Level.CONSTANT:
                tensor = tensor.view(batch, sites if buffer.level == Level.ROW else 1, buffer.width)
            arguments.append(tensor)
        with torch.autocast(self._device.type, enabled=False):
            valid, *results = self._function(Grid(batch, sites, self._device), *arguments)
        names = [output.buffer.name for output in self._kernel.outputs]
        shaped = {name: t.view(layouts[name][0]).to(layouts[name][1]) for name, t in zip(names, results, strict=True)}
        return shaped if valid else None
