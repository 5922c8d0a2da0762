"""How much of the grid one Triton program takes, from the kernel and from the shape of a launch."""

from __future__ import annotations

from typing import NamedTuple

from dmmc.ir.nodes import Level
from dmmc.ir.schedule import Schedule, at_level

# The half-precision entries in the widest load, which has 16 bytes.
VECTOR = 8
_MOST_COLUMNS = 2048


class Tile(NamedTuple):
    """One program's share of the grid, and the registers that each of its threads may use on NVIDIA GPUs.

    Told no limit, ptxas picks a low one to fit more threads, and spills to keep to it.
    """

    rows: int
    columns: int
    warps: int
    registers: int

    def fitted(self, rows: int, sites: int | None, processors: int) -> Tile:
        """The largest tile that leaves no processor idle and, if it can, lies within one sample of so many `sites`.

        Its coefficients are then scalars. Warps shrink with the rows, so a thread's share stays the same.
        """
        if self.columns:
            return self
        parts = 1
        while parts < self.warps and rows * parts < self.rows * processors:
            parts *= 2
        if sites is not None and sites % (self.rows // self.warps) == 0:
            while sites % (self.rows // parts):
                parts *= 2
        return self._replace(rows=self.rows // parts, warps=self.warps // parts)


TIME_TILE = Tile(rows=128, columns=0, warps=4, registers=255)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def tile_of(plan: Schedule, coefficients: int) -> Tile:
    """The more values a row needs, the fewer entries a thread takes, so that they all stay in registers."""
    if plan.loops:
        light = len(plan.row) + len(plan.setup) + 4 * coefficients + sum(len(loop.after) for loop in plan.loops) < 100
        # A pick searches its last block in float64.
        picks = any(node.op == "pick" for loop in plan.loops for node in loop.reductions)
        columns = min(power_of_two(plan.kernel.columns), _MOST_COLUMNS // (2 if picks and light else 1))
        # Every thread holds its row's own values, so fewer threads with more columns each need fewer registers in all.
        warps = 8 if columns == _MOST_COLUMNS and not light else 4
        return Tile(max(1, min(128, 512 // columns)), columns, warps, 128 if light and columns <= 512 else 255)
    values = (len(at_level(plan.roots(), Level.ROW)) + 2 * coefficients) * (2 if plan.kernel.wide_rows else 1)
    return Tile(1024 if values < 48 else 512 if values < 128 else 128, 0, 4, 128 if values < 48 else 255)
