"""The result of one check."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

PASSED, FAILED, NOTE, SKIPPED = "ok", "FAILED", "note", "skipped"


class Finding(NamedTuple):
    """`value` is what was measured, if anything was. A note is no fault, but something to act on."""

    name: str
    status: str
    detail: str
    value: float | None = None


def measured(name: str, value: float, limit: float, what: str, where: str) -> Finding:
    status = PASSED if value <= limit else FAILED
    return Finding(name, status, f"{what} {value:.2g} (limit {limit:g}), largest at {where}", value)


def listed(values: Iterable[float]) -> str:
    numbers = [f"{value:.4g}" for value in values]
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"
