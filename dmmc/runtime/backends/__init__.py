"""One launcher per back end. Each is imported on first use, since Numba is slow to import and Triton may be absent."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from dmmc.emit.numba_printer import NumbaPrinter
from dmmc.emit.printer import Printer, Variant
from dmmc.emit.torch_printer import TorchPrinter
from dmmc.emit.triton_printer import TritonPrinter
from dmmc.errors import Error

Inputs = Mapping[str, Tensor | float]
Layouts = Mapping[str, tuple[tuple[int, ...], torch.dtype]]

PRINTERS: dict[str, type[Printer]] = {"triton": TritonPrinter, "numba": NumbaPrinter, "torch": TorchPrinter}


class Compiled:
    """One variant of a kernel, ready to launch."""

    prefers_rows: ClassVar[bool] = False

    def __init__(self, variant: Variant, device: torch.device) -> None:
        raise NotImplementedError

    def __call__(
        self, batch: int, sites: int, inputs: Inputs, layouts: Layouts, shape: tuple[int, ...]
    ) -> dict[str, Tensor] | None:
        """The outputs, or None if a check failed. Tensors in `inputs` are contiguous, and on the device.

        A back end that reports a failed check later names its place among sites of this `shape`.
        """
        raise NotImplementedError


def checked_name(name: str, *others: str) -> str:
    if name not in (*PRINTERS, *others):
        raise Error(f"backend={name!r} is not known. Use one of {', '.join([*PRINTERS, *others])}.")
    return name


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:  # an import hook forbids it
        return False


@functools.cache
def resolved(name: str, device_type: str) -> str:
    """The back end that `name` stands for. "auto" is the device's fastest, if that is installed."""
    if name != "auto":
        return name
    fastest = {"cpu": "numba", "cuda": "triton"}.get(device_type, "torch")
    return fastest if _is_installed(fastest) else "torch"


@functools.cache
def choose(name: str, device_type: str) -> type[Compiled]:
    name = resolved(name, device_type)
    if name == "numba" and device_type != "cpu":
        raise Error(f"backend='numba' runs on the CPU, but the tensors are on {device_type}. Use backend='auto'.")
    if not _is_installed(name):
        raise Error(f"backend={name!r} needs the {name} package, which is not installed. Use backend='auto'.")
    launcher: type[Compiled] = importlib.import_module(f"{__name__}.on_{name}").Launch
    return launcher
