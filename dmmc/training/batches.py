"""Reads training data, whether it is one array of samples or an iterable of batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Site
from dmmc.runtime import inputs
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel

# A preview is enough to estimate moments from, and small enough to copy in float64.
_PREVIEW_NUMBERS = 2**22
_PREVIEW_BATCHES = 512


class Data:
    """Checked data on a space, from a source that is read once for `preview` and `batches` together."""

    def __init__(self, source: Any, site: Site) -> None:
        self._source, self._site = source, site
        self._samples: Tensor | None = None
        self.is_array = _is_array(source)
        if self.is_array:
            self._samples = _checked(source, site)
            self._head = [_subset(self._samples)]
        elif isinstance(source, Iterable) and not isinstance(source, str | bytes | dict):
            self._first_pass = self._one_pass()
            self._head = list(_first_batches(self._first_pass))
        else:
            raise Error(
                f"data must be a tensor, an array, a list or an iterable of batches, not "
                f"{type(source).__name__}. Wrap a Dataset in a DataLoader."
            )
        if not self._head:
            raise Error("data yields no batch. If it is an iterator, something has already used it up.")

    @property
    def is_ragged(self) -> bool:
        """Whether the shape of a sample differs between batches."""
        return len({batch.shape[1:] for batch in self._head}) > 1

    def preview(self) -> Tensor:
        """All the samples, or some if there are many. Of ragged data, each site counts as a sample."""
        if self.is_ragged:
            return torch.cat([batch.flatten(0, -2 if self._site.d else -1) for batch in self._head])
        return torch.cat(self._head)

    def first(self) -> list[Tensor]:
        """An array whole, or else the first batch. There is one tensor for each part of the model."""
        return [self._head[0] if self._samples is None else self._samples]

    def batches(self, size: int) -> Iterator[Tensor]:
        """Random batches of `size` from an array, or an iterable's own, for as long as it starts again."""
        while self._samples is not None:
            yield self._samples[torch.randint(len(self._samples), (size,), device=self._samples.device)]
        yield from _passes(itertools.chain(self._head, self._first_pass), self._one_pass)

    def _one_pass(self) -> Iterator[Tensor]:
        for batch in self._source:
            if _holds_tensors(batch):
                if len(batch) != 1:
                    raise Error(
                        f"A batch of data holds {len(batch)} tensors, but one is modelled. Leave out "
                        "the others, or pass them as net_kwargs to model.loss in a loop of your own."
                    )
                (batch,) = batch
            yield _checked(batch, self._site)


def _holds_tensors(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Tensor) and first.ndim > 0


def _is_array(source: Any) -> bool:
    """A list of tensors, such as `list(loader)`, is a list of batches. Any other list holds samples."""
    if isinstance(source, list | tuple):
        return not (source and (_holds_tensors(source) or _holds_tensors(source[0])))
    return hasattr(source, "__array__")


def _subset(samples: Tensor) -> Tensor:
    most = max(1, _PREVIEW_NUMBERS // samples[0].numel())
    if len(samples) <= most:
        return samples
    chosen = torch.randint(len(samples), (most,), generator=torch.Generator().manual_seed(0), device="cpu")
    return samples[chosen]


def _first_batches(batches: Iterator[Tensor]) -> Iterator[Tensor]:
    numbers = 0
    for batch in itertools.islice(batches, _PREVIEW_BATCHES):
        yield batch
        if (numbers := numbers + batch.numel()) >= _PREVIEW_NUMBERS:
            return


class ProductData:
    """As `Data`, for a dict of arrays with one sample per row, or an iterable of dicts that are batches."""

    def __init__(self, source: Any, sites: Mapping[str, Site]) -> None:
        self._source, self._sites, self.is_array = source, sites, isinstance(source, Mapping)
        self._first_pass = map(
            self._checked, source if isinstance(source, Iterable) and not isinstance(source, Mapping) else [source]
        )
        self._head = list(itertools.islice(self._first_pass, _PREVIEW_BATCHES // 8))
        if not self._head:
            raise Error("data yields no batch. If it is an iterator, something has already used it up.")

    @property
    def is_ragged(self) -> bool:
        return any(len({batch[name].shape[1:] for batch in self._head}) > 1 for name in self._sites)

    def preview(self) -> dict[str, Tensor]:
        return {
            name: Data(
                [batch[name] for batch in self._head] if len(self._head) > 1 else self._head[0][name], site
            ).preview()
            for name, site in self._sites.items()
        }

    def first(self) -> list[Tensor]:
        return list(self._head[0].values())

    def batches(self, size: int) -> Iterator[dict[str, Tensor]]:
        while self.is_array:
            rows = torch.randint(len(next(iter(self._head[0].values()))), (size,), device="cpu")
            yield {name: samples[rows] for name, samples in self._head[0].items()}
        yield from _passes(itertools.chain(self._head, self._first_pass), lambda: map(self._checked, self._source))

    def _checked(self, batch: Any) -> dict[str, Tensor]:
        if not (isinstance(batch, Mapping) and set(self._sites) <= set(batch)):
            raise Error(f"data must be a dict with the entries {', '.join(self._sites)}, or an iterable of such dicts.")
        tensors = {name: _checked(batch[name], site) for name, site in self._sites.items()}
        if len({len(x) for x in tensors.values()}) > 1:
            raise Error(f"The entries of data must be equally long, not { {k: len(x) for k, x in tensors.items()} }.")
        return tensors


def read(source: Any, model: Model) -> Data | ProductData:
    if isinstance(model, ProductModel):
        return ProductData(source, {name: part.data_site for name, part in model.parts.items()})
    return Data(source, model.data_site)


def _passes(first: Iterator[Any], again: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Pass after pass, until one is empty."""
    yield from first
    while (batch := next(following := again(), None)) is not None:
        yield batch
        yield from following


def _checked(value: Any, site: Site) -> Tensor:
    x = inputs.tensor(value, "data", torch.float64).detach()
    if not x.numel():
        raise Error(f"data is empty: it has shape {list(x.shape)}.")
    inputs.site_shape(x.shape, site, "data")
    return inputs.states(x, site, "data")
