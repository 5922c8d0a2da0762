"""The shape, device and type of the states that are sampled, and which of their sites are known."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Site
from dmmc.runtime import inputs


class Layout(NamedTuple):
    """States of `shape`, whose sites have the shape `sites`. Where `mask` is false they are those of `known`."""

    shape: tuple[int, ...]
    sites: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    known: Tensor | None = None
    mask: Tensor | None = None

    def with_known(self, x: Tensor) -> Tensor:
        if self.mask is None or self.known is None:
            return x
        return x.where(self.mask if x.ndim == self.mask.ndim else self.mask[..., None], self.known.to(x))


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise Error(f"shape must be a tuple of integers, such as (1000, 2), not {shape!r}.") from None
    if min(sizes, default=0) < 0:
        raise Error(f"shape must not be negative, but is {sizes}.")
    return sizes


def layout_of(site: Site, net: Any, shape: Any, known: Any, mask: Any, device: Any, dtype: Any) -> Layout:
    """The arguments of `Model.sample`, checked, with their defaults filled in."""
    shape = checked_shape(shape)
    sites = inputs.site_shape(shape, site, "shape")
    if (known is None) != (mask is None):
        raise Error("known and mask go together: sites where mask is false take their values from known.")
    places: list[tuple[Any, Any]] = [(device, dtype), inputs.placement(net)]
    if known is not None:
        known = inputs.broadcast(inputs.states(known, site, "known", net), shape, "known")
        places.append((known.device, known.dtype))
    places.append((torch.get_default_device(), torch.get_default_dtype()))
    device, found = (next(choice for choice in choices if choice is not None) for choices in zip(*places, strict=True))
    if site.states:
        # A float dtype describes the network; tokens stay integers.
        found = dtype if dtype == torch.int32 else torch.int64
    elif found not in inputs.FLOATS:
        raise Error(f"dtype must be float32, float64, bfloat16 or float16 on {site.space}, not {found}.")
    device = torch.empty(0, device=device).device
    return Layout(shape, sites, device, found, known, inputs.site_mask(mask, sites, device))
