"""`python -m benchmarks.scaling`: how the time and the memory of `loss` and `step` grow with each size alone.

The network's output is given. The largest case holds 2 GB of logits and as much gradient.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import dmmc
from benchmarks.timing import Work, medians_within

FACTORS = (1, 3, 10)
TEXT = {"batch": 4, "length": 256, "vocabulary": 50257}
IMAGES = {"batch": 64, "pixels": 64 * 64}
# Each process, its usual sizes, and a time at which about half of the tokens are noised.
CASES = {"masking": (TEXT, 0.5), "uniform": (TEXT, 0.725), "variance_preserving": (IMAGES, 0.5)}
_STEP = 1 / 128
_SECONDS_PER_ROW = 1.5


@functools.cache
def _model(process: str, *arguments: int) -> dmmc.Model:
    return dmmc.compile(getattr(dmmc.processes, process)(*arguments)).eval()


@functools.cache
def _pool() -> Tensor:
    """Numbers that every output is a view of. They repeat, since drawing them all would take seconds."""
    period, most = 1_000_003, max(FACTORS) * max(math.prod(TEXT.values()), 3 * math.prod(IMAGES.values()))
    return torch.randn(period).repeat(most // period + 1)


def _calls(process: str, sizes: dict[str, int], t: float) -> dict[str, Work]:
    if states := sizes.get("vocabulary"):
        model, x0 = _model(process, states), torch.randint(states - 1, (sizes["batch"], sizes["length"]))
        shape = (*x0.shape, states)
    else:
        model, x0 = _model(process), torch.randn(sizes["batch"], 3, sizes["pixels"])
        shape = x0.shape
    out, xt = _pool()[: math.prod(shape)].view(shape), model.corrupt(x0, t)
    tracked = out.detach().requires_grad_()
    return {
        "loss": lambda: torch.autograd.grad(model.loss(lambda x, t: tracked, x0, t=t), tracked),
        "step": lambda: model.step(out, xt, t, t - _STEP),
    }


def peak_bytes(work: Work) -> int:
    """The most that the tensors which `work` makes, its results included, hold at one time."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


def exponent(values: list[Any]) -> float:
    """The least-squares p in value ∝ sizeᵖ."""
    return statistics.linear_regression(list(map(math.log, FACTORS)), list(map(math.log, values))).slope


def _rows(processes: list[str]) -> Iterator[tuple[str, list[Work]]]:
    """A label, and the same call at each of the `FACTORS`."""
    for process in processes:
        usual, t = CASES[process]
        for axis, size in usual.items():
            calls = [_calls(process, usual | {axis: size * factor}, t) for factor in FACTORS]
            for call in calls[0]:
                yield f"`{process}` | {call} | {axis}, from {size:,}", [each[call] for each in calls]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--processes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--prepare", action="store_true", help="fill the cache of kernels; time nothing")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    torch.manual_seed(0)
    if options.prepare:
        for process, factor in itertools.product(options.processes, FACTORS):
            usual, t = CASES[process]
            small = {axis: size * factor if axis == "vocabulary" else 8 for axis, size in usual.items()}
            for work in _calls(process, small, t).values():
                work()
        return
    at = ", ".join(f"{factor}×" for factor in FACTORS)
    print(f"{torch.get_num_threads()} threads. Memory is that of the tensors made by the call, not of its inputs.\n")
    print(f"| Process | Call | Axis | ms at {at} | Exponent | MB at {at} | Exponent |\n|---|---|---|--:|--:|--:|--:|")
    for label, works in _rows(options.processes):
        seconds, peaks = medians_within(works, _SECONDS_PER_ROW), list(map(peak_bytes, works))
        times, sizes = ", ".join(f"{s * 1e3:.4g}" for s in seconds), ", ".join(f"{p / 1e6:.4g}" for p in peaks)
        print(f"| {label} | {times} | {exponent(seconds):.2f} | {sizes} | {exponent(peaks):.2f} |", flush=True)


if __name__ == "__main__":
    main()
