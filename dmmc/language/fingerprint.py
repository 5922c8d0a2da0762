"""A key for what is worked out from a declaration. Two that differ in anything never share one.

It reads every attribute of what it is given, so a field that is added later is covered. It does not depend on the
process or on the hash seed.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import numbers
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import sympy as sp

# The behaviour of a class from anywhere else could change while its name and its attributes stay the same.
_KNOWN_CODE = ("builtins.", "dmmc.", "numpy.", "sympy.", "torch.")


class _Opaque(Exception):
    """A value's attributes do not tell all about it."""


def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = [(path.relative_to(package).as_posix(), path.read_bytes()) for path in sorted(package.rglob("*.py"))]
    return hashlib.sha256(b"".join(f"{name} {len(code)} ".encode() + code for name, code in files)).hexdigest()


_SOURCE = _source_digest()
# A warm start does not import SciPy, whose functions fill a program's tables.
_SCIPY = importlib.metadata.version("scipy")


def source_is_unchanged() -> bool:
    """False once dmmc is upgraded under a running process, whose modules may then be of two versions."""
    return _source_digest() == _SOURCE


def fingerprint(*values: Any) -> str | None:
    """A SHA-256 of these values and of the code that works on them, or None if they hold a user's own classes."""
    try:
        return _Reader().digest((_SOURCE, _SCIPY, sp.__version__, mpmath.__version__, np.__version__, values))
    except (_Opaque, RecursionError):
        return None


class _Reader:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # it holds each value, so that no id is used twice
        self._dummies: dict[sp.Dummy, int] = {}

    def digest(self, value: Any) -> str:
        if id(value) not in self._known:
            kind = f"{type(value).__module__}.{type(value).__qualname__}"
            if not kind.startswith(_KNOWN_CODE) and kind != "gmpy2.mpz":
                raise _Opaque
            self._known[id(value)] = value, hashlib.sha256(f"{kind} {self._content(value)}".encode()).hexdigest()
        return self._known[id(value)][1]

    def _content(self, value: Any) -> str:
        if isinstance(value, sp.Dummy):
            # Its own index is random. Which dummies are the same one is all that matters.
            return self.digest((value.name, value.assumptions0, self._dummies.setdefault(value, len(self._dummies))))
        if isinstance(value, sp.Basic):
            return self.digest(value._hashable_content())  # all that sympy's == compares
        if isinstance(value, int):
            return hex(value)  # decimal has a limit on its length
        if value is None or isinstance(value, str | numbers.Number):
            return ascii(value)
        if isinstance(value, tuple | list):
            return " ".join(map(self.digest, value))
        if isinstance(value, frozenset):
            return " ".join(sorted(map(self.digest, value)))
        if isinstance(value, dict):
            return self.digest(list(value.items()))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if type(value).__module__ == "torch" and hasattr(value, "tolist"):
            return f"{value.dtype} {value.shape} {value.tolist()}"
        if type(value).__module__.startswith(("dmmc.", "torch.distributions.")) and hasattr(value, "__dict__"):
            return self.digest(vars(value))
        raise _Opaque
