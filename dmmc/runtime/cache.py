"""Generated code as modules. Each has a real source file in the cache folder, which Triton and tracebacks read."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from dmmc import disk


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dmmc-")


@functools.cache
def _support_code() -> bytes:
    """Machine code inlines the support libraries, so they are part of every key."""
    return b"".join(path.read_bytes() for path in sorted((Path(__file__).parent / "support").glob("*.py")))


def key(source: str, target: str = "") -> str:
    """`target` names whatever else the source's machine code depends on."""
    return hashlib.sha256(source.encode() + target.encode() + _support_code()).hexdigest()


def load(source: str) -> ModuleType:
    """The module with this source. It joins this package, so that in an export it calls the export's libraries."""
    stem = f"kernel_{key(source)[:32]}"
    name = f"{__name__.rpartition('.')[0]}.{stem}"
    if name not in sys.modules:
        content = source.replace("\nfrom dmmc.runtime.", "\nfrom .").encode()
        try:
            path = _written(disk.folder() / f"{stem}.py", content)
        except OSError:
            path = _written(Path(_spare_folder().name) / f"{stem}.py", content)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        exec(compile(content, path, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _written(path: Path, content: bytes) -> Path:
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return path
    disk.publish(path, content)
    return path
