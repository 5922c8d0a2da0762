"""The loss of `Logits`. For `Projected` it is three matrix products, on the rows that have a loss."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime.backends import Layouts, host
from dmmc.runtime.inputs import HALVES
from dmmc.runtime.launch import Launcher
from dmmc.runtime.logits import Logits, Projected, rows_of
from dmmc.runtime.selection import ActiveRows, Given, Selection
from dmmc.runtime.tracing import untraced

Gradients = list[Tensor | None]
_PER_SITE = ("x0", "xt", "mask", "upstream")


@untraced
def loss_of_logits(launcher: Launcher, shape: tuple[int, ...], out: Logits, given: Given, layouts: Layouts) -> Tensor:
    """The loss kernel's one output in `layouts`: its "total", or its "values"."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    # The backward pass may read these again, by when the caller may have reused them.
    given = {**given, **{name: value.clone() for name, value in tensors.items()}, "out": out}
    kind = ActiveRows if launcher.program.rates is None else _Windows
    selection = kind(launcher, "loss", shape, out.device, given, layouts)
    if isinstance(out, Projected) and not any(given[name].requires_grad for name in tensors):
        fused: Tensor = _FusedProjection.apply(out.hidden, out.weight, out.bias, selection, torch.is_grad_enabled())
        return fused
    (value,) = selection.results().values()
    if not selection.chunks():  # every parameter still gets a gradient, as an optimiser and DDP expect
        value = value + out.rows(torch.zeros(0, dtype=torch.int64, device=out.device)).sum()
    return value


class _Windows(Selection):
    """A dense chain's modelled rows. Its law is worked out per sample, so a chunk keeps its rows in their places."""

    def __init__(
        self,
        launcher: Launcher,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Given,
        layouts: Layouts,
    ) -> None:
        super().__init__(shape, device, given, layouts)
        self._launcher, self._kernel, self._sites = launcher, kernel, math.prod(shape[1:])
        # Checked all at once, since a window would count a faulty state's index from its own start.
        checked = {name: given.get(name) for name in ("x0", "xt", "t", "mask")}
        launcher.run(f"before_{kernel}", shape, device, checked, {"target": (shape, torch.int64)}, "torch")

    def chunks(self) -> Sequence[Tensor]:
        """Each lies within one sample, or else within as many whole ones as fit."""
        if not math.prod(self.shape):
            return ()
        size, mask = self.chunk_rows(), self.given.get("mask")
        places = torch.arange(math.prod(self.shape), device=self.device).view(-1, self._sites)
        windows = [part for samples in places.split(max(1, size // self._sites)) for part in samples.split(size, 1)]
        chunks = [part.flatten() if mask is None else part[mask.flatten()[part]] for part in windows]
        return [chunk for chunk in chunks if len(chunk)]

    def run(self, chunk: Tensor, rows: Mapping[str, Tensor], layouts: Layouts, **changed: Any) -> dict[str, Tensor]:
        samples, sites = chunk // self._sites, chunk % self._sites
        window = slice(int(samples[0]), int(samples[-1]) + 1), slice(int(sites.min()), int(sites.max()) + 1)
        shape = tuple(axis.stop - axis.start for axis in window)
        places = samples - window[0].start, sites - window[1].start
        given = self.given | changed
        for name, value in given.items():
            if isinstance(value, Tensor) and value.ndim:
                given[name] = value.reshape(self.shape[0], -1)[window] if name in _PER_SITE else value[window[0]]
        given |= {
            name: value.new_zeros(*shape, value.shape[1]).index_put_(places, value) for name, value in rows.items()
        }
        found = self._launcher(self._kernel, shape, self.device, given, self.resized(layouts, shape))
        return {name: value[places] if value.ndim else value for name, value in found.items()}


class _FusedProjection(torch.autograd.Function):
    """A total's gradients are formed in the same pass as its value, and scaled by the upstream gradient later.

    Values per site wait for their upstream gradients, and compute the logits again. So does float16, whose
    gradient would underflow before a loss scale reached it.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, selection: Selection, tracked: bool
    ) -> Tensor:
        at_once = tracked and "total" in selection.layouts and selection.lazy["out"].dtype != torch.float16
        results = selection.blank()
        wanted = [at_once and needed for needed in ctx.needs_input_grad[:3]]
        gradients = _sweep(hidden, weight, bias, selection, results, wanted)
        ctx.selection, ctx.ready = selection, gradients if at_once else None
        ctx.save_for_backward(hidden, weight, bias)
        (value,) = results.values()
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, selection, wanted = ctx.saved_tensors, ctx.selection, ctx.needs_input_grad[:3]
        gradients, ctx.ready = ctx.ready, None  # with no reference left here, autograd need not copy them
        if torch.is_grad_enabled() and selection.chunks():
            gradients = _differentiable_gradients(tensors, selection, wanted, upstream)
        elif gradients is None:
            summed = "total" in selection.layouts
            changed = {"scale": selection.given["scale"] * upstream.double()} if summed else {"upstream": upstream}
            hidden, weight, bias = tensors
            gradients = _sweep(hidden, weight, bias, selection, {}, wanted, **changed)
        elif not (upstream.is_cpu and upstream.item() == 1):
            gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return *gradients, None, None


def _differentiable_gradients(
    tensors: Sequence[Any], selection: Any, wanted: Sequence[bool], upstream: Tensor
) -> Gradients:
    """For second derivatives. Views keep each tensor's own gradient apart, where one was computed from another."""
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    again = copy.copy(selection)
    again.lazy = {"out": selection.lazy["out"].with_tensors(*views)}
    (value,) = again.results().values()
    found = iter(torch.autograd.grad(value, list(itertools.compress(views, wanted)), upstream, create_graph=True))
    return [next(found) if needed else None for needed in wanted]


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    selection: Selection,
    results: dict[str, Tensor],
    wanted: Sequence[bool],
    **changed: Any,
) -> Gradients:
    """One pass over the chunks. It fills in `results`, and returns the `wanted` gradients of the three tensors."""
    out, chunks = selection.lazy["out"], selection.chunks()
    dtype, wide = out.dtype, torch.promote_types(out.dtype, torch.float32)
    layouts = {name: selection.layouts[name] for name in results}
    if any(wanted):
        layouts["gradient"] = out.shape, dtype
    of_hidden = hidden.new_zeros(hidden.shape) if wanted[0] else None
    of_weight = _empty(weight.shape, wide, out.device) if wanted[1] else None
    of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
    if of_weight is not None and not chunks:
        of_weight.zero_()

    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    buffer = _empty((max(map(len, chunks), default=0), len(weight)), dtype, out.device)
    with torch.autocast(out.device.type, enabled=False):
        for number, chunk in enumerate(chunks):
            states, logits = rows_of(hidden, chunk).to(dtype), buffer[: len(chunk)]
            if bias is None:
                torch.mm(states, weight.T, out=logits)
            else:
                torch.addmm(bias, states, weight.T, out=logits)
            found = selection.run(chunk, {"out": logits}, layouts, **changed)
            selection.enter(results, chunk, found)
            if not any(wanted):
                continue
            slopes = found.pop("gradient").view(logits.shape)
            if of_hidden is not None:
                of_hidden.flatten(0, -2).index_copy_(0, chunk, (slopes @ weight).to(hidden.dtype))
            if of_weight is not None:
                _accumulate(of_weight, slopes.T, states, first=not number)
            if of_bias is not None:
                of_bias += slopes.sum(0, dtype=wide)
            del slopes  # before the next chunk's are allocated
    return [of_hidden, of_weight, of_bias]


def _accumulate(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Adds `left @ right` to a total, which the `first` product overwrites. Half precision would round chunks away."""
    if left.dtype not in HALVES:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return host.allocate(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
