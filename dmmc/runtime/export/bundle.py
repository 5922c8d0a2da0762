"""This runtime's own source, made to run under any package name."""

from __future__ import annotations

import ast
import re
from pathlib import Path, PurePosixPath

_ROOT = Path(__file__).parents[2]
_FILES = ("errors.py", "disk.py", "ir/**/*.py", "emit/**/*.py", "runtime/**/*.py")


def sources() -> dict[str, str]:
    """By path within the package."""
    paths = {path.relative_to(_ROOT).as_posix(): path for pattern in _FILES for path in _ROOT.glob(pattern)}
    return {name: relocated(path.read_text(encoding="utf-8"), name) for name, path in paths.items()}


def relocated(source: str, path: str) -> str:
    """The source of the file at `path` in the package, with each `from dmmc… import` made relative."""
    lines, dots = source.split("\n"), "." * len(PurePosixPath(path).parts)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            lines[node.lineno - 1] = re.sub(r"from dmmc\b\.?", f"from {dots}", lines[node.lineno - 1], count=1)
    return "\n".join(lines)
