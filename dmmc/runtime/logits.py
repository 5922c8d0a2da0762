"""Network outputs on a finite space that are worked out only at the rows that a kernel needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from dmmc.errors import Error

# The entries in a chunk of rows that is large enough to hide the cost of its calls.
_CHUNK_ENTRIES = {"cpu": 2**22}
_CHUNK_ENTRIES_ELSEWHERE = 2**26
# With this many rows a matrix product is bound by arithmetic, and more would only take memory.
_AMPLE_ROWS = 1024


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

    def chunk_rows(self) -> int:
        """How many rows to ask for at a time."""
        return max(1, _CHUNK_ENTRIES.get(self.device.type, _CHUNK_ENTRIES_ELSEWHERE) // self.shape[-1])


class Mapped(Logits):
    """`function` of the rows of `sources`, which it gets in float32 or wider and may overwrite."""

    def __init__(self, function: Callable[..., Tensor], *sources: Tensor | Logits) -> None:
        self.function, self.sources = function, sources
        self.shape, self.device = sources[0].shape, sources[0].device
        self.dtype = torch.promote_types(sources[0].dtype, torch.float32)

    def rows(self, index: Tensor) -> Tensor:
        return self.function(*(rows_of(source, index).to(self.dtype) for source in self.sources))

    def chunk_rows(self) -> int:
        return max([Logits.chunk_rows(self), *(s.chunk_rows() for s in self.sources if isinstance(s, Logits))])


@dataclass(eq=False)
class Projected(Logits):
    """Stands for `F.linear(hidden, weight, bias)`. A network may return it in place of logits.

    Only the rows that matter are then computed, a chunk at a time. The product has the precision that
    `F.linear` would have where this is made, under autocast too.

    Args:
        hidden: [batch, ..., width], a vector per site.
        weight: [states, width], as in `torch.nn.Linear` and `torch.nn.Embedding`.
        bias: [states].
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        self._check()
        device = self.hidden.device.type
        self._autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.hidden.shape[:-1] + self.weight.shape[:1]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        own = torch.promote_types(self.hidden.dtype, self.weight.dtype)
        return own if self._autocast is None or own == torch.float64 else self._autocast

    def with_tensors(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Projected:
        """Other tensors, in this one's precision."""
        return _rebuilt((hidden, weight, bias), self._autocast)

    def rows(self, index: Tensor) -> Tensor:
        return self._linear(rows_of(self.hidden, index))

    def whole(self) -> Tensor:
        """The logits, all at once."""
        return self._linear(self.hidden)

    def chunk_rows(self) -> int:
        # Each chunk reads all of the weight, which costs little beside a chunk of its own size.
        return max(super().chunk_rows(), min(self.weight.shape[1], _AMPLE_ROWS))

    def _linear(self, hidden: Tensor) -> Tensor:
        if self._autocast == self.dtype:  # which keeps its cast of the weight from one call to the next
            with torch.autocast(self.device.type, self.dtype):
                return F.linear(hidden, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(self.device.type, enabled=False):
            return F.linear(hidden.to(self.dtype), self.weight.to(self.dtype), bias)

    def _check(self) -> None:
        hidden, weight, bias = self.hidden, self.weight, self.bias
        given = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
        for name, value in given.items():
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                found = value.dtype if isinstance(value, Tensor) else type(value).__name__
                raise Error(
                    f"Projected's {name} must be a float tensor, not {found}. For an output layer `head`, write "
                    "Projected(hidden, head.weight, head.bias)."
                )
            if value.device != hidden.device:
                raise Error(f"Projected's {name} is on {value.device}, but hidden is on {hidden.device}. Move it.")
        if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
            raise Error(
                f"Projected takes hidden as [..., width] and weight as [states, width], not {list(hidden.shape)} and "
                f"{list(weight.shape)}. Pass a [width, states] matrix as weight.T."
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise Error(f"Projected's bias must have shape [{len(weight)}], one per state, not {list(bias.shape)}.")


def _rebuilt(tensors: Iterable[Any], autocast: torch.dtype | None) -> Projected:
    projected = object.__new__(Projected)
    projected.hidden, projected.weight, projected.bias = tensors
    projected._autocast = autocast
    return projected


# Engines such as DistributedDataParallel and FSDP start their backward work from the tensors in a network's output.
register_pytree_node(Projected, lambda out: ([out.hidden, out.weight, out.bias], out._autocast), _rebuilt)


def buffer_of(output: Tensor | Logits) -> Tensor:
    """What a network wrote for this output, and may write again at its next call, as one in a CUDA graph does."""
    if isinstance(output, Mapped):
        return buffer_of(output.sources[0])
    return output.hidden if isinstance(output, Projected) else cast(Tensor, output)


def own_copy(output: Any) -> Any:
    """An output that no later call of the network can change."""
    if isinstance(output, Mapping):
        return {name: own_copy(part) for name, part in output.items()}
    if isinstance(output, Mapped):
        return Mapped(output.function, *map(own_copy, output.sources))
    if isinstance(output, Projected):
        return output.with_tensors(output.hidden.clone(), output.weight, output.bias)
    return output.clone() if isinstance(output, Tensor) else output


def rows_of(output: Tensor | Logits, index: Tensor) -> Tensor:
    """A copy of the rows at these flat positions."""
    if isinstance(output, Logits):
        return output.rows(index)
    if output.is_contiguous():
        return output.flatten(0, -2).index_select(0, index)
    places = []
    for size in reversed(output.shape[1:-1]):
        places.append(index % size)
        index = index // size
    return output[(index, *reversed(places))]


def window_of(output: Logits, start: int, stop: int, mask: Tensor | None) -> Tensor:
    """The rows from `start` to `stop`, with zeros where the whole output's `mask` is false."""
    if mask is None:
        return output.rows(torch.arange(start, stop, device=output.device))
    places = mask.flatten()[start:stop].nonzero()[:, 0].to(output.device)
    rows = output.rows(places + start)
    return rows.new_zeros(stop - start, rows.shape[1]).index_copy_(0, places, rows)
