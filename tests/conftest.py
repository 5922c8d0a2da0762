"""The environment of a test run, and the back ends and devices that tests are repeated on."""

import atexit
import collections
import gc
import importlib.util
import itertools
import os
import shutil
import tempfile
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# Tests expect an error from the call that has the bad input. Those of late reports switch them on.
os.environ["DMMC_CHECK_NOW"] = "1"
# Workers inherit the folder from the process that starts them, so a kernel is compiled once per run.
if not os.environ.get("DMMC_CACHE"):
    os.environ["DMMC_CACHE"] = tempfile.mkdtemp(prefix="dmmc-tests-")
    atexit.register(shutil.rmtree, os.environ["DMMC_CACHE"], ignore_errors=True)
# Workers and their children inherit these. Each has one core, and a library's idle threads would spin on the others.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


class Target(NamedTuple):
    backend: str
    device: str


def _target(backend, device):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if backend == "triton":
        marks.append(pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"))
        if device == "cpu":
            marks.append(pytest.mark.skipif(HAS_GPU, reason="Triton is interpreted only without a GPU"))
    return pytest.param(Target(backend, device), marks=marks, id=f"{backend}-{device}")


@pytest.fixture(
    params=[
        _target("torch", "cpu"),
        _target("numba", "cpu"),
        _target("triton", "cpu"),
        _target("triton", "cuda"),
        _target("torch", "cuda"),
    ]
)
def target(request):
    """Each back end, on each device that it runs on."""
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_finish():
    """sympy and Numba make objects fast, and each full collection would walk all that the imports have made."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run the other half of each thinned test's cases")


def pytest_collection_modifyitems(config, items):
    """Takes the first and the last of every four cases, so that no back end or prediction is always left out."""
    counts = collections.defaultdict(itertools.count)
    thinned = [] if config.getoption("--all-cases") else [item for item in items if item.get_closest_marker("thinned")]
    left_out = {item for item in thinned if next(counts[item.function]) % 4 in (1, 2)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
