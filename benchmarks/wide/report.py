"""The results, one JSON object to a line, and their table."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

_TARGET_MEAN, _TARGET_LEAST = 2, 0.9


@dataclass(frozen=True)
class Result:
    """Times are in seconds. `way` is how the peer was fastest."""

    process: str
    call: str
    size: str
    dtype: str
    ours: float
    peer: float
    way: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.process, self.call, self.size, self.dtype

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    def row(self) -> str:
        work = f"`{self.process}` | {self.call} | {self.dtype}"
        return f"| {work} | {self.ours * 1e3:.3g} | {self.peer * 1e3:.3g} ({self.way}) | {self.ratio:.2f}× |"

    def save(self, path: Path) -> None:
        with path.open("a") as file:
            print(json.dumps(asdict(self)), file=file)


def load(path: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def table(results: list[Result], worst: int) -> str:
    lines = []
    for size, title in (("large", "Large inputs"), ("tiny", "Tiny inputs, beside the eager peer alone")):
        if not (rows := sorted((r for r in results if r.size == size), key=lambda r: r.ratio)):
            continue
        lines += [f"\n{title}; the worst {len(rows[:worst])} of {len(rows)}:\n"]
        lines += ["| Process | Call | Type | dmmc, ms | Peer, ms | Ratio |", "|---|---|---|--:|--:|--:|"]
        lines += [
            *(row.row() for row in rows[:worst]),
            "",
            "| Rows | Count | Geometric mean | Least |",
            "|---|--:|--:|--:|",
        ]
        for group in ["all", *sorted({r.call for r in rows}), *sorted({r.dtype for r in rows})]:
            ratios = [r.ratio for r in rows if group in ("all", r.call, r.dtype)]
            lines.append(f"| {group} | {len(ratios)} | {statistics.geometric_mean(ratios):.2f}× | {min(ratios):.2f}× |")
        if size == "large":
            mean, slow = statistics.geometric_mean(r.ratio for r in rows), sum(r.ratio < _TARGET_LEAST for r in rows)
            verdict = "met" if mean >= _TARGET_MEAN and not slow else f"MISSED, with {slow} below"
            lines.append(
                f"\nThe target is {_TARGET_MEAN}× in geometric mean, and none below {_TARGET_LEAST}×: {verdict}."
            )
    return "\n".join(lines)
