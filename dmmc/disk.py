"""The cache folder. Whatever happens to it costs only time.

A file appears by an atomic rename, so processes that race each write a whole one, one that is killed leaves no half
file, and no lock can outlive its owner.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

# Of each kind. A sweep over a parameter stores a program per value.
MOST_ENTRIES, MOST_BYTES = 4096, 2**30
_SEAL_LENGTH = hashlib.sha256().digest_size
_ENTRY = "[0-9a-f]" * 64 + ".entry"


def folder() -> Path:
    if named := os.environ.get("DMMC_CACHE"):
        return Path(named)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dmmc")
    except RuntimeError as error:
        raise FileNotFoundError("This user has no home folder.") from error


def publish(path: Path, content: bytes) -> None:
    # Only its owner may write here, since what is here gets run.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def recall(kind: str, key: str) -> bytes | None:
    """What was kept under this SHA-256 key, if it is still there and whole."""
    try:
        sealed = (folder() / kind / f"{key}.entry").read_bytes()
    except OSError:
        return None
    content = sealed[_SEAL_LENGTH:]
    return content if sealed.startswith(_seal(key, content)) else None


def keep(kind: str, key: str, content: bytes) -> None:
    if len(content) < MOST_BYTES // 2:
        with contextlib.suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            publish(folder() / kind / f"{key}.entry", _seal(key, content) + content)
            _drop_oldest(folder() / kind)


def _seal(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


def _drop_oldest(shelf: Path) -> None:
    entries, size = {path: path.stat() for path in shelf.glob(_ENTRY)}, 0
    for count, path in enumerate(sorted(entries, key=lambda path: -entries[path].st_mtime_ns), start=1):
        size += entries[path].st_size
        if count > MOST_ENTRIES or size > MOST_BYTES:
            path.unlink()
