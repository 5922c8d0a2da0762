"""The disk cache of generated modules. Triton needs a real source file, and Numba keeps machine code beside it.

A file is named by the hash of its content and appears by an atomic rename, so processes that race write the
same bytes, one that is killed leaves no half file, and no lock can outlive its owner.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import platformdirs


def folder() -> Path:
    return Path(os.environ.get("DMMC_CACHE") or platformdirs.user_cache_dir("dmmc"))


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dmmc-")


@functools.cache
def _support_code() -> bytes:
    """Machine code inlines the support libraries, so they are part of every key."""
    return b"".join(path.read_bytes() for path in sorted((Path(__file__).parent / "support").glob("*.py")))


def load(source: str, target: str = "") -> ModuleType:
    """The module with this source. `target` names whatever else its machine code depends on."""
    content = source.encode()
    name = f"dmmc_kernel_{hashlib.sha256(content + target.encode() + _support_code()).hexdigest()[:32]}"
    if name not in sys.modules:
        try:
            path = _publish(folder() / f"{name}.py", content)
        except OSError:
            path = _publish(Path(_spare_folder().name) / f"{name}.py", content)
        module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(content, path, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _publish(path: Path, content: bytes) -> Path:
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return path
    # Only its owner may write here, since what is here gets run.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, path)
    return path
