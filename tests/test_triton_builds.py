"""Every family's main Triton kernels build without a GPU, spill no register, and move their data in vectors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# In the other families a thread has a single row, since arithmetic and not memory is the limit.
BOUND_BY_MEMORY = {"variance_preserving", "geometric_brownian", "masking", "uniform", "gidd", "ratios", "wide"}


def test_kernels_build_without_spills_and_with_vector_loads():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("triton_builds.py")]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    builds = [json.loads(line) for line in run.stdout.splitlines()]
    assert [build for build in builds if build["work"] == "float32" and build["spills"]] == []

    main = [b for b in builds if b["case"] in BOUND_BY_MEMORY and b["kernel"] in ("corrupt", "loss", "step", "energy")]
    assert {build["case"] for build in main} == BOUND_BY_MEMORY
    assert {build["target"] for build in main} == {"sm_80", "sm_90", "gfx942"}
    assert [build for build in main if not build["vector_loads"]] == []
    assert [build for build in main if build["kernel"] != "step" and not build["vector_stores"]] == []
