"""CPU kernels beside torch's threads, in forked workers, and on very large inputs."""

import re
import sys
from pathlib import Path

import pytest
import torch

import dmmc
from dmmc.runtime.backends import host


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def loss_and_gradient(model):
    out = torch.ones(40, 10_001, requires_grad=True)
    loss = model.loss(lambda x, t: out, torch.zeros(40, 10_001), generator=torch.Generator().manual_seed(0))
    return loss.item(), torch.autograd.grad(loss, out)[0]


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_threads(two_threads, monkeypatch, openmp):
    model = dmmc.compile(dmmc.processes.variance_preserving(), backend="numba")
    if not openmp:
        monkeypatch.setattr(host, "_FORK", None)
    threaded = loss_and_gradient(model)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    serial = loss_and_gradient(model)
    assert threaded[0] == serial[0]
    assert threaded[1].equal(serial[1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_runs_kernels_after_its_parent_ran_them_on_threads(two_threads):
    model = dmmc.compile(dmmc.processes.variance_preserving(), backend="numba")
    expected = loss_and_gradient(model)[0]
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: loss_and_gradient(model)[0],
        multiprocessing_context="fork",
        timeout=120,
    )
    assert list(loader) == [expected]


def test_offsets_past_32_bits_reach_the_last_row(target):
    backend, device = target
    if target == ("triton", "cpu"):
        pytest.skip("the interpreter would take minutes over 43,000 programs")
    n, rows = 50257, 43_000
    model = dmmc.compile(dmmc.processes.masking(n), backend=backend)
    # Only the last row is masked, so the other 4 GB are never touched.
    logits = torch.empty(1, rows, n, dtype=torch.bfloat16, device=device)
    logits[0, -1] = torch.randn(n, generator=torch.Generator().manual_seed(0))
    logits[0, -1, 4321] = 60
    x0 = torch.zeros(1, rows, dtype=torch.int64, device=device)
    xt = x0.clone()
    xt[0, -1] = n - 1
    assert logits.numel() > 2**31
    alone = model.integrand(logits[:, -1:], x0[:, -1:], xt[:, -1:], 0.5)
    assert model.integrand(logits, x0, xt, 0.5)[0, -1] == alone > 0
    assert model.step(logits, xt, 0.5, 0.0)[0, -1] == 4321


def peak_growth(call, device):
    """How many bytes more are in use at the call's peak than before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
    except OSError:
        pytest.skip("needs Linux's record of peak memory")
    before = peak()
    call()
    return peak() - before


@pytest.mark.parametrize(("name", "predict"), [("masking", "data"), ("uniform", "log_ratio")])
def test_a_step_makes_no_copy_of_the_logits(target, name, predict):
    if target not in (("numba", "cpu"), ("triton", "cuda")):
        pytest.skip("only a fused kernel works in place")
    n = 50257
    model = dmmc.compile(getattr(dmmc.processes, name)(n), predict, backend=target.backend)
    logits = torch.randn(n, device=target.device).bfloat16().repeat(8, 128, 1)
    xt = torch.full((8, 128), n - 1, device=target.device)
    model.step(logits[:1, :8], xt[:1, :8], 0.9, 0.1)  # compiles
    assert peak_growth(lambda: model.step(logits, xt, 0.9, 0.1), target.device) < 0.05 * logits.nbytes
