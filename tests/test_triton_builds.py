"""Every Triton kernel builds for NVIDIA and AMD GPUs, without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

JUMPING = ("torus", "stable", "simulated")
EVERY_DTYPE = ("vp", "masking")


@pytest.mark.parametrize("case", ["vp", "gbm", "coupled", "masking", "uniform", "weighted", "small", *JUMPING])
def test_kernels_build_without_spills(case, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("triton_builds.py"),
        case,
        *["every-dtype"] * (case in EVERY_DTYPE),
    ]
    run = subprocess.run(command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    report = json.loads(run.stdout.splitlines()[-1])
    for target in ("sm_80", "sm_90", "gfx942"):
        built = {build["kernel"] for build in report if build["target"] == target}
        own = {"propose", "jump_loss", "pick"} if case in JUMPING else {"loss", "start", "step", "log_transition"}
        assert built >= {"times", "corrupt", *own}
    assert [build for build in report if build["work"] == "float32" and build["spills"]] == []
