"""Threads and memory for CPU kernels."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_HUGE_PAGE = 2**21
_LARGE = 16 * _HUGE_PAGE


def _openmp() -> Any:
    """The fork-join call of the OpenMP runtime that torch has loaded, if it offers one."""
    try:
        fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    fork.argtypes, fork.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return fork


_FORK = _openmp()
_OWNER = os.getpid()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="dmmc")


def run_on_threads(function: Any, job: Any, most: int) -> None:
    """Calls the C function on `job` from as many threads as torch uses, up to `most`.

    Sharing torch's threads matters: a second pool would compete with them as they spin between operations.
    """
    threads = min(most, torch.get_num_threads())
    # A forked child, such as a DataLoader worker, inherits a pool whose threads are gone.
    if threads <= 1 or os.getpid() != _OWNER:
        function(job)
    elif _FORK is not None:
        # A smaller team than torch's would make the runtime end threads, only to start them again.
        _FORK(function, job, torch.get_num_threads(), 0)
    else:
        list(_pool().map(function, [job] * threads))


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor. A large one asks for huge pages, or faulting it in would cost more than its kernel."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if sys.platform == "linux" and tensor.nbytes >= _LARGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
