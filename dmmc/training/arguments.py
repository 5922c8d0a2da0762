"""The checks that `fit` and `MLP` share."""

from __future__ import annotations

import numbers
from typing import Any

from dmmc.errors import Error
from dmmc.runtime.model import Model


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise Error(f"The first argument must be a model from dmmc.compile, not {type(model).__name__}.")


def require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise Error(f"{name} must be an integer of at least 1, not {count!r}.")
