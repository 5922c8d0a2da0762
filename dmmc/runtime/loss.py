"""Joins the fused loss kernel to autograd, and draws and weighs training times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.errors import Error
from dmmc.runtime import backends, faults, inputs, seeds, tracing
from dmmc.runtime.launch import Launcher, is_traced

# A law of times may leave out this share of the horizon at either end, as Uniform(1e-3, 1) does.
_UNCOVERED_ENDS = 1.001e-3


@dataclass
class LossCall:
    """A launch of a loss kernel, less the network's output. It gives a total if `summed`, else a value per site."""

    launcher: Launcher
    kernel: str
    shape: tuple[int, ...]
    inputs: dict[str, Any]
    dtype: torch.dtype
    summed: bool

    def run(self, out: Tensor, value: bool, gradient: bool, **changed: Any) -> tuple[Tensor, ...]:
        layouts = self._value_layout() if value else {}
        if gradient:
            layouts["gradient"] = out.shape, out.dtype
        results = self.launcher(self.kernel, self.shape, out.device, self.inputs | changed | {"out": out}, layouts)
        return tuple(results[name] for name in layouts)

    def _value_layout(self) -> dict[str, Any]:
        return {"total": ((), self.dtype)} if self.summed else {"values": (self.shape, self.dtype)}

    def __call__(self, out: Tensor) -> Tensor:
        if is_traced(out.device):
            call = self.launcher.key, self.kernel, self.shape, out.device, {**self.inputs, "out": out}
            (value,) = tracing.launch(*call, self._value_layout(), fused=True).values()
            return value
        others = any(isinstance(value, Tensor) and value.requires_grad for value in self.inputs.values())
        if out.requires_grad and torch.is_grad_enabled() and not others:
            fused: Tensor = _Fused.apply(out, self)
            return fused
        return self.run(out, value=True, gradient=False)[0]


class _Fused(torch.autograd.Function):
    """A total's gradient is written in the same pass as its value, for the usual upstream gradient of 1.

    Any other upstream gradient runs the kernel again. Rescaling instead would come too late for a float16
    gradient, which a loss scale is there to keep from underflowing. The host cannot see a GPU's upstream gradient
    without waiting, so there a kernel looks and rescales, and a float16 gradient is left to the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, call: LossCall) -> Tensor:
        ctx.is_late = faults.is_late(out.device)
        rescalable = (
            out.dtype != torch.float16 and backends.resolved(call.launcher.backend, out.device.type) == "triton"
        )
        value, *ctx.ready = call.run(out, value=True, gradient=call.summed and (rescalable or not ctx.is_late))
        ctx.call = call
        # Saving the inputs lets autograd notice if one is overwritten before the backward pass.
        ctx.names = [name for name, v in call.inputs.items() if isinstance(v, Tensor) and not v.is_inference()]
        ctx.save_for_backward(out, *(call.inputs.pop(name) for name in ctx.names))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        # With no reference to the gradient left here, autograd need not copy it.
        if ctx.ready and not torch.is_grad_enabled():
            if ctx.is_late:
                from dmmc.runtime.backends.on_triton import rescaled

                return rescaled(ctx.ready.pop().contiguous(), upstream), None
            if upstream.item() == 1:
                return ctx.ready.pop(), None
        ctx.ready.clear()
        out, *saved = ctx.saved_tensors
        changed = dict(zip(ctx.names, saved, strict=True))
        if ctx.call.summed:
            changed["scale"] = changed.get("scale", ctx.call.inputs.get("scale")) * upstream.double()
        else:
            changed["upstream"] = upstream
        return ctx.call.run(out, value=False, gradient=True, **changed)[0], None


def check_loss_options(reduction: Any, t: Any, xt: Any, times: Any, weight: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise Error(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if (xt is not None and t is None) or (times is not None and t is not None):
        raise Error("xt needs the time t at which it was drawn, and a fixed t leaves nothing for times to draw.")
    if not (weight is None or callable(weight)):
        raise Error(f"weight must be a function of t, not {type(weight).__name__}.")


def weighted(factor: Any, weight: Callable[[Tensor], Any] | None, t: inputs.Time, x0: Tensor) -> Any:
    """`factor` times the user's weight at `t`. None stands for 1."""
    if weight is None:
        return factor
    own = inputs.per_sample(weight(inputs.network_time(t, x0)), len(x0), "weight(t)")
    return own if factor is None else factor * own


def draw_times(
    launcher: Launcher, batch: int, device: torch.device, seed: Tensor, law: Distribution | None
) -> tuple[Tensor, Tensor]:
    """Stratified times, and the weights that make a mean over them estimate the integral over time."""
    layouts = dict.fromkeys(("t", "weight" if law is None else "level"), ((batch,), torch.float64))
    drawn = launcher("times", (batch,), device, {"seed": seed, "count": float(batch)}, layouts)
    if law is None:
        return drawn["t"], drawn["weight"]
    t_min, horizon = launcher.program.t_min, launcher.program.horizon
    _check_covers(law, t_min, horizon)
    try:
        t = law.icdf(drawn["level"])
    except NotImplementedError:
        t = seeds.sample_from(law, (batch,), seed)
    density, t = law.log_prob(t).exp().double().to(drawn["t"].device), t.double().to(drawn["t"].device)
    counted = (t >= t_min) & (t > 0) & (t <= float(np.float32(horizon))) & (density > 0)
    return torch.where(counted, t, drawn["t"]), torch.where(counted, 1 / density, 0)


def _check_covers(law: Any, t_min: float, horizon: float) -> None:
    if not isinstance(law, Distribution) or law.batch_shape + law.event_shape != () or law.support.is_discrete:  # type: ignore[union-attr]
        raise Error(f"times must be a continuous torch.distributions law of one number, not {law!r}.")
    margin = _UNCOVERED_ENDS * horizon
    probes = torch.linspace(t_min + margin, horizon - margin, 16)
    with torch.no_grad():
        inside = law.support.check(probes).all()  # type: ignore[union-attr]
        if not (inside and (law.log_prob(probes) > -torch.inf).all()):
            raise Error(
                f"times must have a density on all of [{t_min:g}, {horizon:g}], or the estimate is biased. To train "
                "on part of that range, compile with a larger t_min, or pass a weight that is zero elsewhere."
            )
