"""What the multistep kernels of all diffusions read: earlier calls, and the weights that the runtime gives them."""

from __future__ import annotations

from collections.abc import Sequence

from dmmc.ir.matrix import Vector, plus
from dmmc.ir.nodes import Buffer, Level, Node
from dmmc.ir.ops import Kind
from dmmc.ir.program import MOST_PAST_CALLS
from dmmc.schemes.sites import Sites


def weights(name: str) -> list[Node]:
    """One for this call, then one for each before it. One that is left out takes its term out of the kernel."""
    return [Buffer(f"{name}_{age}", Kind.FLOAT, Level.CONSTANT, default=0.0)[0] for age in range(MOST_PAST_CALLS + 1)]


def combined(factors: Sequence[Node], latest: Vector, sites: Sites) -> Vector:
    """The weighted sum of `latest` and the inputs past_1, past_2, …"""
    calls = [latest, *(sites.load(f"past_{age}") for age in range(1, len(factors)))]
    return plus(*([factor * entry for entry in call] for factor, call in zip(factors, calls, strict=True)))
