"""Writes an export's files, all or none, and touches no file but those that an earlier export wrote and left as is."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dmmc.errors import Error

MANIFEST = "dmmc-export.json"
_FIX = "Move it away, or export to another folder."

Digests = dict[str, list[str]]  # by path, the contents that an export may have left there


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    folder = folder.resolve()
    earlier, wanted = _manifest(folder), {name: [_digest(content)] for name, content in files.items()}
    either = {name: sorted({*earlier.get(name, []), *wanted.get(name, [])}) for name in earlier | wanted}
    for name in files:
        if os.path.lexists(folder / name) and not _holds(folder, name, either[name]):
            cause = "has been edited since it was exported" if name in earlier else "was not written by an export"
            raise Error(f"The export would overwrite {folder / name}, which {cause}. {_FIX}")
        if not (folder / name).resolve().is_relative_to(folder):
            raise Error(f"The export would write {folder / name} through a link that leads elsewhere. {_FIX}")
    changed = [(name, content) for name, content in files.items() if not _holds(folder, name, wanted[name])]
    outdated = [(name, None) for name in earlier if name not in files and _holds(folder, name, earlier[name])]
    # The first manifest lets the next export take over from one that was killed halfway.
    _apply(folder, [(MANIFEST, _listed(either)), *changed, *outdated, (MANIFEST, _listed(wanted))])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _listed(digests: Digests) -> bytes:
    return json.dumps({"sha256": digests}, indent=1, sort_keys=True).encode()


def _manifest(folder: Path) -> Digests:
    if not os.path.lexists(folder / MANIFEST):
        return {}
    try:
        return {name: list(found) for name, found in json.loads((folder / MANIFEST).read_bytes())["sha256"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Error(f"{folder / MANIFEST} is not an export's list of its files. {_FIX}") from None


def _holds(folder: Path, name: str, digests: list[str]) -> bool:
    path = folder / name
    is_own = path.is_file() and not path.is_symlink() and path.resolve().is_relative_to(folder)
    return is_own and _digest(path.read_bytes()) in digests


def _apply(folder: Path, changes: list[tuple[str, bytes | None]]) -> None:
    """Gives each path its content, or with None removes it. All is written aside before the first rename."""
    with contextlib.ExitStack() as undo:
        _make(folder, undo)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as drafts:
            for number, (_, content) in enumerate(changes):
                Path(drafts, f"{number}.new").write_bytes(content or b"")
            with contextlib.ExitStack() as restore:
                for number, (name, content) in enumerate(changes):
                    _make((folder / name).parent, undo)
                    _swap(folder / name, Path(drafts, str(number)), content is None, restore)
                restore.pop_all()
        undo.pop_all()


def _swap(path: Path, draft: Path, removes: bool, restore: contextlib.ExitStack) -> None:
    if path.exists():
        restore.callback(os.replace, shutil.copy2(path, draft.with_suffix(".old")), path)
    else:
        restore.callback(path.unlink, missing_ok=True)
    if removes:
        path.unlink()
    else:
        os.replace(draft.with_suffix(".new"), path)


def _make(folder: Path, undo: contextlib.ExitStack) -> None:
    if not folder.is_dir():
        _make(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)
