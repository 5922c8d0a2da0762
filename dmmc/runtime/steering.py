"""What a user may ask of a sampler beyond the plain backward process, and the networks that carry that out."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime.inputs import Time
from dmmc.runtime.logits import Logits, Mapped, own_copy
from dmmc.runtime.network import Network

# A token that is cut off gets this much less than the best. It is drawn only where no other can lead to the state.
_CUT = 1e4


@dataclass(frozen=True)
class Steering:
    """The further options of `Model.sample`, which docs/sampling.md explains."""

    corrector: int = 0
    inpaint: bool = False
    guidance: float | None = None
    unconditional: Mapping[str, Any] | None = None
    potential: Callable[..., Any] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    start: Any = None
    start_time: float | None = None
    ignores_time: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Steering:
        names = [field.name for field in fields(cls)]
        for name in options.keys() - names:
            raise Error(f"sample has no option {name!r}. Beside its named arguments it takes {', '.join(names)}.")
        return cls(**options)

    def __post_init__(self) -> None:
        self._require("corrector", numbers.Integral, lambda v: v >= 0, "a count of steps")
        self._require("temperature", numbers.Real, lambda v: 0 <= v < math.inf, "a number from 0 up")
        self._require("top_p", numbers.Real, lambda v: 0 < v <= 1, "above 0 and at most 1")
        self._require("top_k", numbers.Integral | None, lambda v: v >= 1, "a count of at least 1")
        self._require("guidance", numbers.Real | None, math.isfinite, "a number, of which 1 is no guidance")
        self._require("unconditional", Mapping | None, lambda v: True, "a dict of arguments for the network")
        self._require("potential", Callable | None, lambda v: True, "a function log_h(x, t)")  # type: ignore[operator]
        self._require("start_time", numbers.Real | None, math.isfinite, "one number for the whole batch")
        if (self.guidance is None) != (self.unconditional is None):
            raise Error(
                "guidance and unconditional go together: unconditional holds the network's arguments that replace "
                "those of net_kwargs when there is no condition, as in unconditional={'label': None}."
            )
        if (self.start is None) != (self.start_time is None):
            raise Error("start and start_time go together: start is a state at that time, as from model.corrupt.")

    def _require(self, name: str, kind: Any, holds: Callable[[Any], bool], wanted: str) -> None:
        value = getattr(self, name)
        if not (isinstance(value, kind) and (value is None or holds(value))):
            raise Error(f"{name} must be {wanted}, not {value!r}.")

    @property
    def sharpens(self) -> bool:
        return self.temperature != 1 or self.top_p != 1 or self.top_k is not None

    def calls(self, net_kwargs: dict[str, Any] | None) -> list[tuple[float, dict[str, Any]]]:
        """The network's arguments in each call that a step makes, and the weight of that call's output."""
        given = net_kwargs or {}
        if self.guidance is None or self.guidance == 1:
            return [(1.0, given)]
        return [(float(self.guidance), given), (1 - float(self.guidance), {**given, **(self.unconditional or {})})]


def has_token_logits(program: Program) -> bool:
    return bool(program.site.states) and program.predict == "data"


class Steered(Network):
    """A weighted sum of networks, whose logits may then be sharpened. Every kind of output is linear in log φ."""

    def __init__(self, terms: list[tuple[float, Network]], sharpening: Steering | None) -> None:
        self._weights, self._networks = zip(*terms, strict=True)
        self.site, self._sharpening = self._networks[0].site, sharpening

    def output(self, x: Tensor, t: Time) -> Any:
        outputs = [network.output(x, t) for network in self._networks]
        return Mapped(self._logits, *outputs) if self.site.states else self._sum(*outputs)

    def potential(self, x: Tensor, t: Time) -> Tensor:
        return self._sum(*(network.potential(x, t) for network in self._networks))

    def at_targets(self, x: Tensor, t: Time, places: Tensor | None, targets: Tensor) -> Tensor:
        return self._sum(*(network.at_targets(x, t, places, targets) for network in self._networks))

    def _sum(self, *outputs: Tensor) -> Tensor:
        if len(outputs) == 1:
            return outputs[0]
        wide = [out.to(torch.promote_types(out.dtype, torch.float32)) for out in outputs]
        total = functools.reduce(torch.add, (weight * out for weight, out in zip(self._weights, wide, strict=True)))
        # What a network rules out stays ruled out, though its weight be negative.
        return total.masked_fill(functools.reduce(torch.logical_or, map(torch.isneginf, wide)), -math.inf)

    def _logits(self, *outputs: Tensor) -> Tensor:
        logits, options = self._sum(*outputs), self._sharpening
        if options is None:
            return logits
        logits[:, list(self.site.reserved)] = -math.inf
        logits = logits - logits.amax(-1, keepdim=True)
        logits = logits / options.temperature if options.temperature else logits.where(logits == 0, logits - _CUT)
        if options.top_k is not None and options.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(int(options.top_k)).values[:, -1:], logits - _CUT)
        if options.top_p < 1:
            ordered = logits.sort(descending=True).values
            kept = (ordered.softmax(-1).cumsum(-1)[:, :-1] < options.top_p).sum(-1, keepdim=True)
            logits = logits.where(logits >= ordered.gather(-1, kept), logits - _CUT)
        return logits


def copying(net: Callable[..., Any]) -> Callable[..., Any]:
    """For a network whose output must outlast its next call, which may write to the same buffer."""
    return lambda *arguments, **kwargs: own_copy(net(*arguments, **kwargs))


class Remembering:
    """A network that ignores t, which is not called again until its input changes."""

    def __init__(self, net: Callable[..., Any]) -> None:
        self._net = net
        self._seen: list[Tensor] = []
        self._out: Tensor | Logits | None = None

    def __call__(self, x: Any, t: Tensor, /, **kwargs: Any) -> Any:
        state = list(x.values()) if isinstance(x, Mapping) else [x]
        if any(part.is_floating_point() for part in state):
            return self._net(x, t, **kwargs)
        if not (self._seen and all(a is b or torch.equal(a, b) for a, b in zip(state, self._seen, strict=True))):
            self._out = None  # the old logits need not outlive the new call
            self._seen, self._out = state, self._net(x, t, **kwargs)
        return self._out
