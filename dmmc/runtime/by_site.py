"""Gives kernels the parameters that vary by site."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.nodes import Level
from dmmc.ir.program import Program


class SiteParameters:
    """Each run of sites over which they are constant becomes a sample of its own, with no copy of the data.

    Its coefficients are then computed once and in float64, as those of a time per sample are.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._shape = program, np.broadcast_shapes(*(a.shape for a in program.by_site.values()))
        self._placed: dict[Any, dict[str, Tensor]] = {}
        self._per_sample = {
            name: {buffer.name for buffer in kernel.buffers() if buffer.level == Level.SAMPLE}
            for name, kernel in program.kernels.items()
        }

    def regrouped(
        self, kernel: str, shape: tuple[int, ...], device: torch.device, inputs: Mapping[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        """The number of runs in a sample, and the inputs with a value for each run."""
        per_sample = self._per_sample.get(kernel, set())
        if not per_sample & self._program.by_site.keys():
            return 1, dict(inputs)
        if (shape[1:], device) not in self._placed:
            self._placed[shape[1:], device] = self._values(shape[1:], device)
        values = self._placed[shape[1:], device]
        runs = len(next(iter(values.values())))
        spread = {
            name: value.repeat_interleave(runs) if name in per_sample and getattr(value, "ndim", 0) else value
            for name, value in inputs.items()
        }
        return runs, spread | {name: value.repeat(shape[0]) for name, value in values.items()}

    def _values(self, sites: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
        own = (1,) * (len(sites) - len(self._shape)) + self._shape
        if len(own) > len(sites) or any(size not in (1, full) for size, full in zip(own, sites, strict=True)):
            raise Error(
                f"The parameters that vary by site have shape {list(self._shape)}, which does not broadcast against "
                f"one sample's sites, {list(sites)}. Leave out the batch axis and a vector site's own axis, and align "
                "the last axes: [3, 1, 1] is one value per channel of [3, height, width]."
            )
        axes = max((axis + 1 for axis, size in enumerate(own) if size > 1), default=0)
        runs = sites[:axes] + own[axes:]
        with torch.inference_mode(False):  # they outlive this call, and may later meet autograd
            return {
                name: torch.tensor(np.broadcast_to(array, runs).reshape(math.prod(runs)), device=device)
                for name, array in self._program.by_site.items()
            }
