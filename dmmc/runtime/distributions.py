"""The laws and transforms of `torch.distributions`, as calls of their public constructors.

A later torch will accept those, whatever becomes of the private attributes that a pickle holds.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.distributions import Distribution, Transform

from dmmc.errors import Error
from dmmc.runtime import seeds

KINDS = (Distribution, Transform)
_INVERSE = "inv"
# The arguments that are kept under another name.
_ATTRIBUTES = {"base_distribution": "base_dist", "validate_args": "_validate_args", "cache_size": "_cache_size"}
_FIX = "Build it from the classes of torch.distributions: TransformedDistribution and MixtureSameFamily combine them."
_TRIAL_DRAWS = (64,)


def described(value: Any) -> tuple[str, dict[str, Any]]:
    name = type(value).__name__
    if name == "_InverseTransform":
        return _INVERSE, {"transform": value.inv}
    if getattr(torch.distributions, name, None) is not type(value):
        raise Error(f"{name} is not a class of torch.distributions, and an export holds none of your code. {_FIX}")
    try:
        arguments = _arguments(value)
        copy = rebuilt(name, arguments)
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(f"This {name} cannot be exported, as its arguments cannot be read back: {error}. {_FIX}") from None
    if isinstance(value, Distribution):
        own, copied = (seeds.sample_from(law, _TRIAL_DRAWS, torch.tensor(0)) for law in (value, copy))
        if own.shape != copied.shape or not torch.allclose(own, copied):
            raise Error(f"This {name} cannot be exported, as it was changed after it was made. Make it anew.")
    return name, arguments


def rebuilt(name: str, arguments: dict[str, Any]) -> Any:
    return arguments["transform"].inv if name == _INVERSE else getattr(torch.distributions, name)(**arguments)


def _arguments(value: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(value)).parameters
    # Of alternatives such as probs and logits, the one that was given was set first.
    choices = [name for name, parameter in parameters.items() if parameter.default is None and name not in _ATTRIBUTES]
    given = [name for name in [*vars(value), *choices] if name in choices][:1]
    names = [name for name in parameters if name not in choices] + given
    return {name: getattr(value, _ATTRIBUTES.get(name, name)) for name in names}
