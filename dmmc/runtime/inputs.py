"""Brings arguments, as users write them, into the form that kernels take. Kernels check the values."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Site
from dmmc.runtime import faults
from dmmc.runtime.logits import Logits

Time = Tensor | float
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.float64, *HALVES)


def tensor(value: Any, name: str, python_floats: torch.dtype | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        array = np.array(value)
        converted = torch.from_numpy(array.astype(float) if array.dtype == object and value is not None else array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(
            f"{name} must be a tensor, an array or a list of numbers, not {type(value).__name__}: {error}"
        ) from None
    if converted.is_floating_point() and not isinstance(value, np.ndarray):
        return converted.to(python_floats or torch.get_default_dtype())
    return converted


def placement(net: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and float type of a network's weights, where it has any."""
    owner = getattr(net, "__self__", net)
    if isinstance(owner, torch.nn.Module):
        for weights in (owner.parameters(), owner.buffers()):
            for weight in weights:
                if weight.dtype in FLOATS:
                    return weight.device, weight.dtype
    return None, None


def site_shape(shape: tuple[int, ...], site: Site, name: str) -> tuple[int, ...]:
    """The shape without a vector site's own axis."""
    if site.d is None and shape:
        return shape
    if len(shape) < 2 or shape[-1] != site.d:
        wanted = "[batch, ...]" if site.d is None else f"[batch, ..., {site.d}]"
        raise Error(f"{name} has shape {list(shape)}, but data on {site.space} has shape {wanted}.")
    return shape[:-1]


def states(value: Any, site: Site, name: str, net: Any = None) -> Tensor:
    """Floats, or int64 tokens. An array or a list goes where the network's weights are, in their type."""
    x = value
    if not isinstance(value, Tensor):
        device, dtype = placement(net)
        x = tensor(value, name, dtype)
        x = x.to(device=device, dtype=dtype if x.is_floating_point() else None)
    if site.states:
        if x.is_floating_point() or x.is_complex():
            raise Error(f"{name} is {x.dtype}, but the states of {site.space} are integers. Convert it with .long().")
        return x if x.dtype == torch.int64 else x.long()
    if x.dtype not in FLOATS:
        raise Error(
            f"{name} is {x.dtype}, but {site.space} takes float32, float64, bfloat16 or float16. Integer data such "
            "as pixels needs dequantisation (add uniform noise in [0, 1)), or a Finite or Counts space."
        )
    return x


def states_like(value: Any, other: Tensor, site: Site, name: str) -> Tensor:
    x = states(tensor(value, name, other.dtype if other.is_floating_point() else None), site, name)
    if x.shape != other.shape:
        raise Error(f"{name} has shape {list(x.shape)}, but must match the data's {list(other.shape)}.")
    return x.to(other.device)


def network_output(out: Any, x: Tensor, site: Site) -> Any:
    """A tensor or, on a finite space, perhaps `Logits`. Elsewhere a row is too short to be worth putting off."""
    wanted = (*x.shape, len(site.moves) or site.states) if site.states else x.shape
    if isinstance(out, Logits) and site.states and not site.moves:
        _check_output(out, wanted)
        return out
    return output_of_shape(out, x, wanted)


def output_of_shape(out: Any, x: Tensor, wanted: tuple[int, ...]) -> Tensor:
    if isinstance(out, Logits):
        out = out.whole()
    elif not isinstance(out, Tensor):
        if not isinstance(out, np.ndarray | list | tuple) or any(isinstance(part, Tensor) for part in out):
            raise Error(
                f"The network must return a tensor, not {type(out).__name__}. Wrap it to pick the tensor out, as "
                "in `lambda x, t: net(x, t).sample`, or use dmmc.from_diffusers or dmmc.from_transformers."
            )
        out = tensor(out, "out", x.dtype if x.is_floating_point() else None).to(x.device)
    _check_output(out, wanted)
    return out


def _check_output(out: Tensor | Logits, wanted: tuple[int, ...]) -> None:
    if out.shape != wanted:
        raise Error(f"The network's output has shape {list(out.shape)}, but must have shape {list(wanted)}.")
    if out.dtype not in FLOATS:
        raise Error(f"The network's output is {out.dtype}; it must be float32, float64, bfloat16 or float16.")


def per_sample(value: Any, batch: int, name: str) -> Time:
    """One float for the whole batch, or a float tensor with one entry per sample."""
    if isinstance(value, float | numbers.Real):
        return float(value)
    times = tensor(value, name, torch.float64)
    if times.shape not in ((), (1,), (batch,)) or times.is_complex():
        raise Error(f"{name} must be a number or have shape [{batch}], one per sample, not {list(times.shape)}.")
    times = times if times.dtype in FLOATS[:2] else times.float()
    return times if times.shape == (batch,) else times.reshape(())


def network_time(t: Time, x: Tensor) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if isinstance(t, Tensor):
        return t.expand(x.shape[0]).to(x.device, dtype, copy=True)
    return torch.full(x.shape[:1], t, dtype=dtype, device=x.device)


def site_mask(mask: Any, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    given = tensor(mask, "mask")
    if given.dtype != torch.bool:
        faults.require(
            (given == 0) | (given == 1), "mask must hold booleans, or zeros and ones: true at the sites being modelled."
        )
    return broadcast(given.to(device=device, dtype=torch.bool), shape, "mask").contiguous()


def broadcast(value: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    try:
        return value.broadcast_to(shape)
    except RuntimeError:
        raise Error(f"{name} has shape {list(value.shape)}, which does not fit {list(shape)}.") from None


def working_type(*tensors: Tensor | Logits) -> torch.dtype:
    return torch.float64 if any(value.dtype == torch.float64 for value in tensors) else torch.float32


def narrowed(x: Tensor, dtype: torch.dtype, site: Site) -> Tensor:
    """Kernels keep a float32 state in its space. Rounding it to half precision must not take it out again."""
    if x.dtype == dtype and dtype not in HALVES:
        return x
    result = x.to(dtype)
    if dtype in HALVES and site.period:
        return result.masked_fill(result.float() >= site.period, 0)
    if dtype in HALVES and site.is_bounded and x.dtype != dtype:
        # Next to a wall, rounding goes inward.
        low, high = (result.new_full((), wall) for wall in (site.lower, site.upper))
        low = low.where(low.float() > site.lower, low.nextafter(high))
        high = high.where(high.float() < site.upper, high.nextafter(low))
        return result.where(result == x, result.clamp(low, high))
    if dtype == torch.float16:
        before, after = ((state > site.lower) & state.isfinite() for state in (x, result))
        faults.require(
            after | ~before, f"A state of {site.space} is past the range of float16. Use bfloat16 or float32."
        )
    return result


def state_type(dtype: torch.dtype, site: Site) -> torch.dtype:
    """What a kernel should write, for `narrowed` to make `dtype` of. bfloat16 has the range of float32."""
    direct = dtype not in HALVES or (dtype == torch.bfloat16 and not site.period and not site.is_bounded)
    return dtype if direct else torch.float32


def repeated(x: Tensor, copies: int) -> Tensor:
    """[..., width] as [..., copies, width]. On a CPU, copying an expanded view of so short an axis is far slower."""
    flat, width = x.reshape(-1, x.shape[-1]), x.shape[-1]
    if x.device.type != "cpu" or x.requires_grad or x.dtype == torch.bfloat16 or torch.compiler.is_compiling():
        return x[..., None, :].expand(*x.shape[:-1], copies, width).contiguous()
    return torch.from_numpy(flat.numpy().repeat(copies, axis=0)).view(*x.shape[:-1], copies, width)
