"""`python -m benchmarks.gpu` runs the GPU tests, then times rows 15 to 18, and writes both to one file."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu import continuous, text
from benchmarks.gpu.bench import TINY, Bench
from benchmarks.timing import table_rows

_ROOT = Path(__file__).parents[2]
_CASES = {
    15: [text.masked_loss, text.uniform_loss],
    16: [text.masked_step],
    17: [
        continuous.gaussian_step,
        continuous.score_matching,
        continuous.geometric_step,
        continuous.torus_loss,
        continuous.torus_step,
        continuous.stable_noising,
    ],
    18: [text.projected_loss],
}
_FAILED = "FAILED"


def _versions() -> Iterator[str]:
    for package in ("torch", "triton", "liger-kernel"):
        try:
            yield f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            yield f"no {package}"


def _tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "benchmarks.gpu.skipping"]
    passed = subprocess.run(command, cwd=_ROOT, check=False).returncode == 0
    return f"`pytest -m gpu`: {'no test failed' if passed else _FAILED}."


def _report(bench: Bench, rows: list[int], with_tests: bool) -> Iterator[str]:
    where = torch.cuda.get_device_name() if bench.is_real else "A trial on the CPU, whose times mean nothing"
    yield f"{where}; {', '.join(_versions())}.\n"
    if with_tests:
        yield f"{_tests()}\n"
    yield "| Work | dmmc, ms | Peer, at its best | Peer, ms | Ratio | Target |\n|---|--:|---|--:|--:|---|"
    for row in rows:
        for case in _CASES[row]:
            torch.manual_seed(0)
            try:
                yield from table_rows(case(bench))
            except Exception as error:  # time on a GPU is dear, so one case must not cost the others
                traceback.print_exc()
                yield f"| {row}. {case.__name__} | | | | | {_FAILED}: {type(error).__name__} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description="Tests and times dmmc on a GPU.")
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW", help="which of rows 15 to 18; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu_results.md"), help="where to write the table")
    parser.add_argument("--no-tests", action="store_true", help="run the benchmark alone")
    parser.add_argument("--tiny", action="store_true", help="try the command on the CPU, under Triton's interpreter")
    options = parser.parse_args()
    if not set(options.rows) <= set(_CASES):
        parser.error("rows are 15 to 18")
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU. --tiny tries the command without one.")
    failed = False
    with options.output.open("w", encoding="utf-8") as file:
        for line in _report(TINY if options.tiny else Bench(), options.rows or list(_CASES), not options.no_tests):
            print(line, flush=True)
            print(line, file=file, flush=True)
            failed |= _FAILED in line
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
