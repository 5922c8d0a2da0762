"""`python -m benchmarks [ROW ...]` prints the table of docs/performance.md."""

from __future__ import annotations

import argparse
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version

# With these glibc keeps freed memory, so that a large gradient is not faulted in again on every call.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_PACKAGES = ("torch", "numba", "scipy", "diffusers", "flow_matching", "torchsde")


def _measure(rows: list[int], keep_memory: bool) -> None:
    import torch

    torch._logging.set_logs(dynamo=logging.ERROR)  # it warns of each graph break in a peer
    from benchmarks import diffusion, jumps, text
    from benchmarks.timing import Case, table_rows

    cases: dict[int, list[Callable[[], Case]]] = {
        1: [lambda: text.masked_loss(not keep_memory)],
        2: [lambda: text.uniform_loss(not keep_memory)],
        3: [text.masked_step],
        4: [diffusion.gaussian_step],
        5: [diffusion.score_matching],
        6: [lambda: diffusion.geometric_step(100_000, 20), lambda: diffusion.geometric_step(256, 4)],
        7: [jumps.torus_loss, jumps.torus_step],
        8: [jumps.stable_noising],
    }
    print("| Work | dmmc, ms | Peer, at its best | Peer, ms | Ratio | Target |\n|---|--:|---|--:|--:|---|")
    for row in rows:
        for case in cases[row]:
            torch.manual_seed(0)
            print(*table_rows(case()), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times dmmc beside its peers.")
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW", help="which of rows 1 to 8; by default all")
    rows = parser.parse_args().rows or list(range(1, 9))
    if not set(rows) <= set(range(1, 9)):
        parser.error("rows are 1 to 8")
    keep_memory = _KEEP_MEMORY.items() <= os.environ.items()
    if not keep_memory:
        print(f"{platform.machine()}, {os.cpu_count()} cores; " + ", ".join(f"{p} {version(p)}" for p in _PACKAGES))
    print(f"\n{'With freed memory kept' if keep_memory else 'With the default allocator'}:\n", flush=True)
    _measure(rows, keep_memory)
    if not keep_memory and (large := [str(row) for row in rows if row <= 2]):
        subprocess.run([sys.executable, "-m", "benchmarks", *large], env=os.environ | _KEEP_MEMORY, check=True)


if __name__ == "__main__":
    main()
