"""What `torch.compile` sees of dmmc: a few opaque operators. Eager calls never go through them."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.library import CustomOpDef, EffectType

from dmmc.runtime.backends import Layouts

Function = TypeVar("Function", bound=Callable[..., Any])

# An exported copy of the runtime has another name, and so operators of its own.
_NAMESPACE = f"dmmc_{zlib.crc32(__name__.encode()):08x}"
_keys = itertools.count()
_owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(owner: Any) -> str:
    """A key that stands for `owner` in a graph, which can hold text but no objects."""
    key = str(next(_keys))
    _owners[key] = owner
    return key


def owner_of(key: str) -> Any:
    return _owners[key]


def operator(function: Callable[..., Any], tag: torch.Tag | None = None) -> CustomOpDef:
    # Inductor's own CUDA graphs must go around these: they keep tables between calls, and do work on the host.
    name = f"{_NAMESPACE}::{function.__name__.strip('_')}"
    tags = [torch.Tag.cudagraph_unsafe, *([] if tag is None else [tag])]
    return torch.library.custom_op(name, function, mutates_args=(), tags=tags)


def effect(function: Callable[..., None]) -> CustomOpDef:
    """An operator that returns nothing, and stays in the graph all the same."""
    defined = operator(function)
    defined.register_fake(lambda *arguments: None)
    defined.register_effect(EffectType.ORDERED)
    return defined


def untraced(function: Function) -> Function:
    """`function`, kept out of `torch.compile`. Doing so imports Dynamo, which is slow if it is not in use."""
    hidden = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments, **options)

    return cast(Function, call)


def launch(
    key: str,
    kernel: str,
    shape: tuple[int, ...],
    device: torch.device,
    given: Mapping[str, Any],
    layouts: Layouts,
    backend: str | None = None,
    fused: bool = False,
) -> dict[str, Tensor]:
    """A call of the launcher with this `key`, as one node. A `fused` kernel can write its own gradient in "out"."""
    # As a product, a number that changes from call to call becomes an input of the graph and not a constant of it.
    inputs = {
        name: value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device=device) * value
        for name, value in given.items()
        if value is not None
    }
    likes = [torch.empty((), dtype=dtype, device=device).expand(size) for size, dtype in layouts.values()]
    names = " ".join(inputs), " ".join(layouts)
    results = _launch(key, kernel, backend, list(shape), *names, list(inputs.values()), likes, fused)
    return dict(zip(layouts, results, strict=True))


def _run(call: tuple[Any, ...], tensors: list[Tensor], likes: list[Tensor]) -> list[Tensor]:
    key, kernel, backend, shape, inputs, outputs = call
    given = dict(zip(inputs.split(), tensors, strict=True))
    layouts = {name: (like.shape, like.dtype) for name, like in zip(outputs.split(), likes, strict=True)}
    results = owner_of(key).run(kernel, tuple(shape), likes[0].device, given, layouts, backend)
    return [results[name].contiguous() for name in layouts]


def _autograd_allowed() -> Any:
    """An operator's body runs below autograd, which some calls use for work of their own."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def _empty(likes: list[Tensor]) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in likes]


@operator
def _launch(
    key: str,
    kernel: str,
    backend: str | None,
    shape: list[int],
    inputs: str,
    outputs: str,
    tensors: list[Tensor],
    likes: list[Tensor],
    fused: bool,
) -> list[Tensor]:
    with _autograd_allowed(), torch.no_grad():
        return _run((key, kernel, backend, shape, inputs, outputs), tensors, likes)


@operator
def _pull_back(
    key: str,
    kernel: str,
    backend: str | None,
    shape: list[int],
    inputs: str,
    outputs: str,
    tensors: list[Tensor],
    upstream: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    """The gradients in the `wanted` inputs, by running the launch again under autograd. Its seed is an input too."""
    with _autograd_allowed(), torch.enable_grad():
        tensors = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(tensors)]
        results = _run((key, kernel, backend, shape, inputs, outputs), tensors, upstream)
        total = sum((result * pull).sum() for result, pull in zip(results, upstream, strict=True))
        leaves = [tensors[i] for i in wanted]
        if not cast(Tensor, total).requires_grad:
            return [leaf.new_zeros(leaf.shape) for leaf in leaves]
        found = torch.autograd.grad(cast(Tensor, total), leaves, materialize_grads=True)
    return [gradient.detach().clone(memory_format=torch.contiguous_format) for gradient in found]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.call, tensors, _, ctx.fused = inputs
    ctx.wanted = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    key, kernel, backend, shape, inputs, outputs = ctx.call
    given = dict(zip(inputs.split(), ctx.saved_tensors, strict=True))
    if ctx.fused and [inputs.split()[i] for i in ctx.wanted] == ["out"]:
        if outputs == "total":
            given["scale"] = given.get("scale", 1.0) * upstream[0].double()
        else:
            given["upstream"] = upstream[0]
        out = given["out"]
        found = [*launch(key, kernel, shape, out.device, given, {"gradient": (out.shape, out.dtype)}, backend).values()]
    else:
        found = _pull_back(*ctx.call, list(given.values()), upstream, ctx.wanted)
    gradients = dict(zip(ctx.wanted, found, strict=True))
    return *[None] * len(ctx.call), [gradients.get(i) for i in range(len(inputs.split()))], [None] * len(upstream), None


_launch.register_fake(lambda *arguments: _empty(arguments[-2]))
_launch.register_autograd(_backward, setup_context=_save)
_pull_back.register_fake(lambda *arguments: _empty([arguments[-3][i] for i in arguments[-1]]))
