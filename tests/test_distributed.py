"""Two real processes under torchrun, over gloo on the loopback interface. two_ranks.py is what they run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from two_ranks import CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", str(Path(__file__).with_name("two_ranks.py")), str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]

    def of(name):
        for own in results:
            assert not isinstance(own[name], str), own[name]
        return [own[name] for own in results]

    of.folder = folder
    return of


def check_gradients(ranks, name):
    for found in ranks(name):
        assert found["alone"].abs().max() > 1e-3
        torch.testing.assert_close(found["shared"], found["alone"], rtol=1e-9, atol=1e-12)


def check_noise(ranks):
    for first, second in zip(*ranks("default noise"), strict=True):
        assert (first != second).all()


def check_reference(ranks, name, far):
    first, second = ranks(name)
    assert torch.equal(first["state"], second["state"])
    assert first["far"] == pytest.approx(far, abs=0.1)


def check_engine(ranks, engine):
    first, second = ranks(engine)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.load(ranks.folder / f"{engine}.pt"), rtol=0, atol=0)
    assert len(first["model"]["_extra_state"]) > 4  # it holds a sketch


def test_training_on_two_ranks(ranks, subtests):
    """One test, so that parallel runs of the suite start the processes once."""
    for name in CASES:
        with subtests.test(f"the gradient is that of one process: {name}"):
            check_gradients(ranks, name)
    with subtests.test("ranks with one seed draw different times and noise"):
        check_noise(ranks)
    shares = {"calibrates": 0.5, "validates alone": 0.5, "calibrates alone": 0, "is left in eval mode": 1}
    for name, far in shares.items():
        with subtests.test(f"the ranks have one reference law, when rank 0 {name}"):
            check_reference(ranks, name, far)
    with subtests.test("so do the parts of a product"):
        assert torch.equal(*ranks("product"))
    with subtests.test("ranks with unequal numbers of batches do not wait for each other"):
        assert [own["far"] for own in ranks("uneven")] == [0, 1]
    for engine in ("ddp", "accelerate", "lightning"):
        with subtests.test(f"the example for {engine}"):
            pytest.importorskip("torch" if engine == "ddp" else engine)
            check_engine(ranks, engine)
