"""Interleaved timing of one piece of work and its peers."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Work = Callable[[], object]

_ROUNDS = 15
_FEWEST_ROUNDS = 3
_SECONDS_PER_SAMPLE = 0.02
# A way that is this many times slower than another at first sight will not turn out the best.
_HOPELESS = 2


@dataclass
class Peer:
    """Ways to do the work, of which the fastest counts, and the least ratio of its time to ours."""

    name: str
    ways: dict[str, Work]
    target: float | None = None
    steps: int = 1


@dataclass
class Case:
    """`steps` is how many units of the work one call does."""

    name: str
    ours: Work
    peers: list[Peer] = field(default_factory=list)
    steps: int = 1


def eager_and_compiled(
    function: Callable[..., object], run: Callable[[Callable[..., object]], object]
) -> dict[str, Work]:
    compiled = torch.compile(function, dynamic=False)
    return {"eager": lambda: run(function), "compiled": lambda: run(compiled)}


def _seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def medians(works: list[Work]) -> list[float]:
    """Seconds per call. Rounds take turns, so that a slow spell of the machine falls on all alike."""
    calls = []
    for work in works:
        _seconds(work, 2)
        calls.append(max(1, round(_SECONDS_PER_SAMPLE / _seconds(work, 1))))
    return _interleaved(works, calls, _ROUNDS)


def _interleaved(works: list[Work], calls: list[int], rounds: int) -> list[float]:
    times = [[_seconds(work, count) for work, count in zip(works, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(samples) for samples in zip(*times, strict=True)]


def _first_sight(work: Work) -> float:
    """Seconds per call, roughly. A slow work is run no more than it must be."""
    work()
    first = _seconds(work, 1)
    return first if first > _SECONDS_PER_SAMPLE else min(first, _seconds(work, 1), _seconds(work, 1))


def medians_within(works: list[Work], seconds: float, rough: list[float] | None = None) -> list[float]:
    """As `medians`, in about `seconds`: samples are shorter and, for slow works, fewer."""
    rough = rough or [_first_sight(work) for work in works]
    calls = [max(1, int(seconds / _ROUNDS / len(works) / each)) for each in rough]
    rounds = int(seconds / sum(each * count for each, count in zip(rough, calls, strict=True)))
    return _interleaved(works, calls, min(_ROUNDS, max(_FEWEST_ROUNDS, rounds)))


def against_best(ours: Work, ways: dict[str, Work], seconds: float) -> tuple[float, float, str]:
    """Our seconds per call, those of the fastest of `ways`, and its name."""
    rough = {name: _first_sight(work) for name, work in ways.items()}
    rough = {name: each for name, each in rough.items() if each < _HOPELESS * min(rough.values())}
    works = [ours, *(ways[name] for name in rough)]
    own, *theirs = medians_within(works, seconds, [_first_sight(ours), *rough.values()])
    return own, *min(zip(theirs, rough, strict=True))


def table_rows(case: Case) -> list[str]:
    lines = []
    for peer in case.peers:
        ours, *theirs = medians([case.ours, *peer.ways.values()])
        best, way = min(zip(theirs, peer.ways, strict=True))
        ours, best = ours / case.steps, best / peer.steps
        verdict = (
            "" if peer.target is None else f"{peer.target:g}×, {'met' if best / ours >= peer.target else 'MISSED'}"
        )
        ratio = f"{best / ours:,.0f}" if best / ours >= 100 else f"{best / ours:.2f}"
        lines.append(
            f"| {case.name} | {ours * 1e3:.3g} | {peer.name} ({way}) | {best * 1e3:.3g} | {ratio}× | {verdict} |"
        )
    return lines
