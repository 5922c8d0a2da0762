"""Every Triton kernel builds for NVIDIA and AMD GPUs, without one."""

import pytest
from oracles.checks import built_kernels

pytest.importorskip("triton")

OTHER_KERNELS = {"simulated": {"propose", "jump_loss", "pick"}, "wide": {"energy", "noised", "step"}}


@pytest.mark.parametrize(
    "case", ["vp", "gbm", "coupled", "masked", "ratios", "weighted", "small", "by_site", *OTHER_KERNELS]
)
def test_kernels_build_without_spills(case, tmp_path):
    own = OTHER_KERNELS.get(case, {"loss", "start", "step", "log_transition"})
    assert built_kernels(tmp_path, case, *["every-dtype"] * (case in ("vp", "masked"))) >= {"times", "corrupt", *own}
