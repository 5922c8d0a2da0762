"""The user's network, and what is derived from it: a potential's score, and its values at proposed jumps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Site
from dmmc.runtime import inputs
from dmmc.runtime.inputs import Time

# Without gradients, an enlarged batch goes through the network in parts of about this many numbers.
_NUMBERS_PER_CALL = {"cpu": 2**16}
_NUMBERS_PER_CALL_ELSEWHERE = 2**21


class Member:
    """A network as one part of a larger state sees it. The other parts must grow with an enlarged batch."""

    def enlarged(self, rows: slice, copies: int) -> Callable[..., Any]:
        raise NotImplementedError


class Network:
    """`net` is called on states of type `dtype`, if that is given."""

    def __init__(self, net: Any, site: Site, kwargs: dict[str, Any] | None, dtype: torch.dtype | None = None) -> None:
        if not callable(net):
            raise Error(f"net must be a callable net(x, t), given before the data, not {type(net).__name__}.")
        self._net: Callable[..., Any] = net
        self.site, self._kwargs, self._dtype = site, kwargs or {}, dtype

    def output(self, x: Tensor, t: Time) -> Tensor:
        return inputs.network_output(self._call(x, t), x, self.site)

    def potential(self, x: Tensor, t: Time) -> Tensor:
        out = inputs.output_of_shape(self._call(x, t), x, x.shape[:1])
        return out if out.dtype == torch.float64 else out.float()

    def score(self, x: Tensor, t: Time, of_potential: bool) -> Tensor:
        if not of_potential:
            return self.output(x, t)
        with differentiating(x) as (tracked, keep_graph):
            return self.slope(lambda state: self.potential(state, t), tracked, keep_graph)

    def slope(
        self, function: Callable[[Tensor], Tensor], x: Tensor, keep_graph: bool, value: Tensor | None = None
    ) -> Tensor:
        """The gradient of the sum of `function`(x), whose `value` may be known already."""
        value = function(x) if value is None else value
        found = None
        if value.requires_grad:
            (found,) = torch.autograd.grad(
                value.sum(), x, create_graph=keep_graph, retain_graph=True, allow_unused=True
            )
        if found is not None:
            # An empty sum gives a zero gradient to weights, such as a last bias, that DDP would wait for in vain.
            return found + value[:0].sum() if keep_graph else found
        if not torch.equal(function((x.detach() * 1.03125).requires_grad_()).nan_to_num(), value.nan_to_num()):
            raise Error(
                "The network's output changes with x, but autograd finds no path from x to it. This process needs that "
                "derivative: write the network in torch operations, with no detach(), no_grad() or NumPy."
            )
        return torch.zeros_like(x)

    def at_targets(self, x: Tensor, t: Time, places: Tensor | None, targets: Tensor) -> Tensor:
        """The potentials, [batch, count], once site `places[:, k]` of each sample is set to `targets[:, k]`.

        `places` is None where a sample has one site.
        """
        batch, count = targets.shape[:2]
        t = inputs.network_time(t, x) if isinstance(t, Tensor) else t

        def rate(rows: slice, slots: slice) -> Tensor:
            chosen = inputs.narrowed(targets[rows, slots], x.dtype, self.site)
            size, copies = chosen.shape[:2]
            if places is not None:
                whole = x[rows].reshape(size, 1, -1, self.site.d or 1).expand(-1, copies, -1, -1)
                index = places[rows, slots, None, None].expand(-1, -1, 1, whole.shape[-1])
                chosen = whole.scatter(2, index, chosen.reshape(index.shape))
            times = inputs.repeated(t[rows, None], copies).flatten() if isinstance(t, Tensor) else t
            network = self
            if isinstance(self._net, Member):
                network = Network(self._net.enlarged(rows, copies), self.site, self._kwargs, self._dtype)
            return network.potential(chosen.reshape(size * copies, *x.shape[1:]), times).view(size, copies)

        if not batch * count:
            return x.new_zeros((batch, count), dtype=torch.float32)
        if not all(isinstance(value, int | float | str | None) for value in self._kwargs.values()):
            # Its other arguments may belong to the samples, so the network is shown the batch as it is.
            rows, slots = batch, 1
        elif torch.is_grad_enabled():
            rows, slots = batch, count
        else:
            most = max(64, _NUMBERS_PER_CALL.get(x.device.type, _NUMBERS_PER_CALL_ELSEWHERE) // math.prod(x.shape[1:]))
            rows, slots = max(1, most // count), min(most, count)
        parts = [
            _joined([rate(slice(i, i + rows), slice(k, k + slots)) for k in range(0, count, slots)], 1)
            for i in range(0, batch, rows)
        ]
        return _joined(parts, 0)

    def _call(self, x: Tensor, t: Time) -> Any:
        if self._dtype is not None and x.dtype != self._dtype and x.is_floating_point():
            x = inputs.narrowed(x, self._dtype, self.site)
        if torch.compiler.is_compiling() or x.is_inference():
            return self._net(x, inputs.network_time(t, x), **self._kwargs)
        version = x._version
        out = self._net(x, inputs.network_time(t, x), **self._kwargs)
        if x._version != version:
            raise Error("The network changed x in place, and dmmc still needs it. Let it work on x.clone().")
        return out


@contextlib.contextmanager
def differentiating(x: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """`x` under autograd, whatever the caller's mode, and whether the caller wants gradients too."""
    wanted = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        yield x if wanted and x.requires_grad else x.detach().clone().requires_grad_(), wanted


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
