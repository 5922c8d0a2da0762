"""Bounds the work that sympy may do, since `integrate`, `simplify` and `solve` can run without end."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


class _OutOfBudget(BaseException):
    """Not an `Exception`, so that sympy's own handlers let it through."""


def within_budget(work: Callable[[], Result], calls: int = 400_000) -> Result | None:
    """`work()`, or None if sympy gives up or makes more than `calls` function calls (a million take 0.5 s).

    Counting calls works on every platform and thread, and does not depend on the machine's load.
    """
    entry = inspect.currentframe()

    def count(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal calls
        calls -= 1
        if calls < 0 and _can_interrupt(frame, entry):
            raise _OutOfBudget

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        return work()
    except (_OutOfBudget, NotImplementedError, RecursionError):
        return None
    finally:
        sys.settrace(previous)


def _can_interrupt(frame: FrameType, entry: FrameType | None) -> bool:
    """A finaliser would swallow the interruption, and an import would be left half done."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR or not frame.f_globals.get("__name__", "").startswith("sympy"):
        return False
    caller: FrameType | None = frame
    while caller is not None and caller is not entry:
        if caller.f_code.co_name in ("<module>", "__del__"):
            return False
        caller = caller.f_back
    return True
