"""`python -m benchmarks.wide --prepare`, then `python -m benchmarks.wide --results FILE`."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dmmc
from benchmarks import timing
from benchmarks.wide import report
from benchmarks.wide.formula import NotPrepared, Way
from benchmarks.wide.peer import Peer
from benchmarks.wide.processes import CALLS, DRAWS, DTYPES, PROCESSES, SIZES, STEPS, Problem, ready

Call = Callable[[dmmc.Model], Any]

_ABOUT = f"""The peer is the same formulas in plain PyTorch, with no input checks, at its best of eager and compiled.
What dmmc does in PyTorch between its kernels, the peer does too. `loss` includes its gradient, `sample` takes
{STEPS} Euler steps, and `nll` {DRAWS} draws."""
# Rounding may send a draw to the other side of a threshold.
_MOST_UNEQUAL = 0.002


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=_ABOUT)
    for name, choices in (("processes", PROCESSES), ("calls", CALLS), ("sizes", SIZES), ("dtypes", DTYPES)):
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=list(choices), metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--prepare", action="store_true", help="compile, and check the peer's results; time nothing")
    parser.add_argument("--results", type=Path, help="a file that rows are added to; those already in it are kept")
    parser.add_argument("--seconds", type=float, default=0.4, help="about how long to time a large row (%(default)s)")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="prepare with the same number")
    parser.add_argument("--worst", type=int, default=25, help="how many rows each table lists (%(default)s)")
    return parser.parse_args()


def _rows(options: argparse.Namespace, done: set[Any]) -> Iterator[tuple[Any, Call, dmmc.Model, dict[str, Peer]]]:
    """Each row's key, call, model and peers. A dtype is finished for all processes before the next one starts."""
    model_of = functools.cache(ready)
    for dtype, name, size in itertools.product(options.dtypes, options.processes, options.sizes):
        if not (calls := [call for call in options.calls if (name, call, size, dtype) not in done]):
            continue
        process = PROCESSES[name]
        model = model_of(process)
        problem = Problem(model, size, dtype, brief=options.prepare)
        ways = {"eager": False} if size == "tiny" else {"eager": False, "compiled": True}
        for call in calls:
            if call == "corrupt" and model.site.states and dtype != "float32":
                continue  # tokens have no float type
            peers = {
                way: Peer(model, Way(compiled, call in process.double, process.sparse, may_compile=options.prepare))
                for way, compiled in ways.items()
            }
            yield (name, call, size, dtype), getattr(problem, call), model, peers


def _unequal(ours: Tensor, theirs: Tensor, tolerance: float) -> float:
    """The share of entries that differ by more than rounding would explain."""
    if not ours.is_floating_point():
        return float((ours != theirs).float().mean())
    ours, theirs = ours.float(), theirs.float()
    typical = float(ours.flatten()[::61].abs().median())
    return float((~torch.isclose(theirs, ours, rtol=tolerance, atol=tolerance * typical)).float().mean())


def _compare(call: Call, model: dmmc.Model, peers: dict[str, Peer], dtype: str) -> None:
    """From the same random numbers, a peer must get dmmc's results."""
    torch.manual_seed(0)
    expected = call(model)
    for way, peer in peers.items():
        peer.same_noise = True
        torch.manual_seed(0)
        for ours, theirs in zip(expected, peer(call), strict=True):
            if (share := _unequal(ours, theirs, 2e-3 if dtype == "float32" else 2e-2)) > _MOST_UNEQUAL:
                raise AssertionError(f"the {way} peer differs at {share:.2%} of a result of shape {list(ours.shape)}")


def _measure(key: Any, call: Call, model: dmmc.Model, peers: dict[str, Peer], seconds: float) -> report.Result:
    torch.manual_seed(0)
    works = {way: functools.partial(peer, call) for way, peer in peers.items()}
    ours, best, way = timing.against_best(lambda: call(model), works, seconds if len(peers) > 1 else seconds / 4)
    return report.Result(*key, ours, best, way)


def main() -> None:
    options = _arguments()
    torch.set_num_threads(options.threads)
    results = report.load(options.results) if options.results and not options.prepare else []
    left_out = []
    for key, call, model, peers in _rows(options, {result.key for result in results}):
        try:
            if options.prepare:
                _compare(call, model, peers, key[-1])
                outcome = "equal"
            else:
                results.append(result := _measure(key, call, model, peers, options.seconds))
                outcome = f"{result.ratio:.2f}×"
                if options.results:
                    result.save(options.results)
        except Exception as error:  # one row must not cost the rest of a long run
            reason = "run --prepare first" if isinstance(error, NotPrepared) else f"{type(error).__name__}: {error}"
            outcome = f"FAILED, {reason}"
            left_out.append(f"- {' '.join(key)}: {reason.splitlines()[0]}")
        print(*key, outcome, file=sys.stderr, flush=True)
    if not options.prepare:
        print(f"{options.threads} threads, torch {torch.__version__}. {_ABOUT}\n{report.table(results, options.worst)}")
    if left_out:
        print(f"\n{len(left_out)} rows failed, and are in no figure:\n", *left_out, sep="\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
