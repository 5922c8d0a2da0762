"""Numba kernels as object files in the cache. Linking one takes LLVM alone, so a warm start never imports Numba.

Numba's own cache would import its whole compiler, and SciPy with it, to load the same bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import os
from typing import Any

from llvmlite import binding

from dmmc import disk
from dmmc.runtime import cache

_KIND = "machine_code"
# Numba's wrapper calls these to report an exception, and no kernel raises one.
_UNREACHED = ("numba_gil_ensure", "numba_gil_release")
_library_numbers = itertools.count()
_owners: list[Any] = []  # machine code lives as long as these do


@functools.cache
def address(source: str, name: str) -> int:
    """Where the function `name` of this source starts, as the C function `void name(int64_t *job)`."""
    key = cache.key(source, _target())
    if (stored := disk.recall(_KIND, key)) is not None:
        with contextlib.suppress(RuntimeError):  # it needs a symbol that only Numba supplies
            return _linked(*stored.split(b"\0", 1))
    compiled = _compiled(getattr(cache.load(source), name))
    _owners.append(compiled)
    *_, (image, _) = compiled._library.serialize_using_object_code()
    disk.keep(_KIND, key, compiled.native_name.encode() + b"\0" + image)
    return int(compiled.address)


def _compiled(function: Any) -> Any:
    import numba

    from dmmc.runtime.support.numba_math import OPTIONS

    return numba.cfunc(numba.void(numba.types.CPointer(numba.int64)), **OPTIONS)(function)


def _linked(symbol: bytes, image: bytes) -> int:
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(symbol.decode())
    for unreached in _UNREACHED:
        builder.import_symbol(unreached, ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value)
    library = builder.link(_linker(), f"kernel_{next(_library_numbers)}")
    _owners.append(library)
    return int(library[symbol.decode()])


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(suppress_errors=True)


@functools.cache
def _target() -> str:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return ascii((importlib.metadata.version("numba"), binding.llvm_version_info, processor, settings))
