"""Where most of a law lies. Jumps are proposed there too: the way back from a far tail is seldom found otherwise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dmmc.ir.program import Program

_MOST_POINTS = 512


def needs_bulk(program: Program) -> bool:
    return "candidates" in program.kernels and any(
        program.reads("candidates", f"centre_{i}") for i in range(program.site.d or 1)
    )


def bulk_of(points: Tensor) -> tuple[Tensor, Tensor]:
    """The median, and a spread that is a normal law's deviation, along the first axis. Too few points give 1 and 1."""
    points = points[:: max(1, len(points) // _MOST_POINTS)].double()
    if len(points) < 8:
        return points.new_ones(points.shape[1:]), points.new_ones(points.shape[1:])
    rising = points.sort(dim=0).values
    low, middle, high = (rising[round(share * (len(points) - 1))] for share in (0.16, 0.5, 0.84))
    return middle, torch.where(high > low, (high - low) / 2, 1.0)


def bulk_inputs(centre: Iterable[Any], spread: Iterable[Any]) -> dict[str, Any]:
    parts = (("centre", centre), ("spread", spread))
    return {f"{name}_{i}": value for name, values in parts for i, value in enumerate(values)}
