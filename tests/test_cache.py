"""The disk cache under races, crashes and damage: each may cost time, and nothing else."""

import os
import subprocess
import sys
import time

import pytest

SCRIPT = """
import torch, dmmc
model = dmmc.compile(dmmc.processes.variance_preserving(), backend="numba")
print(model.corrupt(torch.ones(3), 0.5, generator=torch.Generator().manual_seed(0)).tolist())
"""
# Dies where a write is complete but for its rename, at the nth such point.
CRASH = """
import itertools, os
count, replace = itertools.count(), os.replace
os.replace = lambda *paths: os._exit(9) if next(count) == {} else replace(*paths)
"""


def start(folder, script=SCRIPT):
    environment = os.environ | {"DMMC_CACHE": str(folder)}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)


def result(process):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return printed


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return result(start(tmp_path_factory.mktemp("clean")))


def test_racing_processes_agree_and_the_next_writes_nothing(tmp_path, expected):
    racers = [start(tmp_path) for _ in range(3)]
    assert [result(process) for process in racers] == [expected] * 3
    assert len(list(tmp_path.glob("*.py"))) == 1
    result(start(tmp_path))  # the last racer to write the source may have outdated another's machine code
    before = time.time()
    assert result(start(tmp_path)) == expected
    assert max(path.stat().st_mtime for path in tmp_path.rglob("*")) < before


def test_a_process_killed_while_writing_leaves_a_usable_cache(tmp_path, expected):
    for point in (0, 1, 1):
        assert start(tmp_path, CRASH.format(point) + SCRIPT).wait() == 9
    assert result(start(tmp_path)) == expected


@pytest.mark.parametrize("pattern", ["*.py", "*.nbc"])
def test_damaged_files_are_replaced(tmp_path, expected, pattern):
    result(start(tmp_path))
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:200])
    assert result(start(tmp_path)) == expected
    assert not path.exists() or path.stat().st_size > 200


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, expected):
    (tmp_path / "file").touch()
    assert result(start(tmp_path / "file" / "cache")) == expected
