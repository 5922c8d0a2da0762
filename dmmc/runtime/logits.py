"""Network outputs on a finite space that are worked out only at the rows that a kernel needs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Logits:
    """Stands for a tensor of this `shape`, [..., states], with a row per site."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def rows(self, index: Tensor) -> Tensor:
        """[len(index), states], for the sites at these flat positions."""
        raise NotImplementedError

    def whole(self) -> Tensor:
        return self.rows(torch.arange(self.shape[:-1].numel(), device=self.device)).view(self.shape)


class Mapped(Logits):
    """`function` of the rows of `sources`, which it gets in float32 or wider and may overwrite."""

    def __init__(self, function: Callable[..., Tensor], *sources: Tensor | Logits) -> None:
        self._function, self._sources = function, sources
        self.shape, self.device = sources[0].shape, sources[0].device
        self.dtype = torch.promote_types(sources[0].dtype, torch.float32)

    def rows(self, index: Tensor) -> Tensor:
        return self._function(*(rows_of(source, index).to(self.dtype) for source in self._sources))


def rows_of(output: Tensor | Logits, index: Tensor) -> Tensor:
    if isinstance(output, Logits):
        return output.rows(index)
    return output[torch.unravel_index(index, output.shape[:-1])]
