"""`Model.log_prob`: the log density of the law that a diffusion's probability flow carries the reference to."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime import inputs
from dmmc.runtime.likelihood import ode
from dmmc.runtime.likelihood.bound import require_numbers
from dmmc.runtime.likelihood.continuous import ContinuousPart
from dmmc.runtime.likelihood.evaluation import Evaluation, Tensors, checked_count
from dmmc.runtime.network import differentiating

_MOST_EXACT_NUMBERS, _PROBES = 64, 4
_TOLERANCE = 1e-5
_MOST_ORIGINS, _SETTLED_VARIANCE = 256, 1e-7


def log_prob(evaluation: Evaluation, probes: Any, tolerance: Any) -> Tensor:
    flow = _Flow(evaluation)
    dtypes = [data.dtype for data in evaluation.data.values()]
    if tolerance is None:
        # No step is short enough to get below the rounding of the network's own output.
        tolerance = max(_TOLERANCE, *(torch.finfo(dtype).eps / 8 for dtype in dtypes))
    if not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1):
        raise Error(f"tolerance must be a number between 0 and 1, such as 1e-5, not {tolerance!r}.")
    value = flow.log_density(None if probes is None else checked_count(probes, "probes"), float(tolerance))
    require_numbers(value)
    return value.to(torch.float64 if torch.float64 in dtypes else torch.float32)


class _Flow:
    """Its state is [batch, size + 1]: the coordinates of every part, then the log of the volume gained so far."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._parts: dict[str, ContinuousPart] = {}
        for name, part in evaluation.parts.items():
            if not isinstance(part, ContinuousPart) or "jump_loss" in part.program.kernels:
                raise Error(
                    f"log_prob follows a diffusion's probability flow, and this process jumps on {part.site.space}. "
                    "Use model.nll, which bounds the likelihood of any process."
                )
            self._parts[name] = part
            part.most_origins, part.settled_variance = _MOST_ORIGINS, _SETTLED_VARIANCE

    def log_density(self, probes: int | None, tolerance: float) -> Tensor:
        evaluation = self._evaluation
        x0 = evaluation.clean()
        with torch.no_grad():
            evaluation.noised(x0, 0.0, evaluation.seeds())  # checks the data
        coordinates, log_slope = self._start(x0)
        self._shapes = {name: u.shape for name, u in coordinates.items()}
        self._dtypes = {name: x.dtype for name, x in x0.items()}
        u = torch.cat([own.flatten(1) for own in coordinates.values()], dim=1)
        self._probes = self._draw_probes(u.shape[1], probes)
        self._require_derivatives(u)

        # In log t the early times, where the data's detail lies, take no more steps than the late ones.
        first, last = math.log(evaluation.t_min), math.log(evaluation.start)
        y = ode.solve(self._field, torch.cat([u, u.new_zeros(len(u), 1)], dim=1), first, last, tolerance)
        x = self._states(y[:, :-1])
        unslope = evaluation.total({name: part.to_flow(x[name])[1] for name, part in self._parts.items()})
        return evaluation.total(evaluation.log_reference(x, x0)) - unslope + y[:, -1] * u.shape[1] + log_slope

    def _start(self, x0: Tensors) -> tuple[Tensors, Tensor]:
        """The coordinates at t_min, and what to add to their log density for that of the data."""
        evaluation, t = self._evaluation, self._evaluation.t_min
        starts = {name: part.flow_start(x0[name]) for name, part in self._parts.items()}
        if hidden := [name for name, part in self._parts.items() if part.auxiliary.integrated_out]:
            # A coordinate with no value at time 0 gets one from the forward process, and is weighed out by Bayes' rule.
            xt = evaluation.noised(x0, t, evaluation.seeds())
            networks = evaluation.networks(xt)
            for name in hidden:
                part, (u, log_slope) = self._parts[name], self._parts[name].to_flow(xt[name])
                cost = part.decoding(networks[name], x0[name], xt[name], t) + part.log_noising(xt[name], x0[name], t)
                starts[name] = u, log_slope - cost
        log_slope = evaluation.total({name: own for name, (_, own) in starts.items()})
        return {name: u for name, (u, _) in starts.items()}, log_slope - evaluation.log_completion(x0)

    def _draw_probes(self, size: int, count: int | None) -> Tensor:
        """[count, batch or 1, size]: vectors v whose vvᵀ add up to the identity, exactly or on average."""
        part = self._evaluation.first
        if size <= (_MOST_EXACT_NUMBERS if count is None else count):
            return torch.eye(size, dtype=torch.float64, device=part.device)[:, None]
        count = count or _PROBES
        signs = 2 * (part.uniforms((part.shape[0], count, size)) < 0.5).double() - 1
        return signs.transpose(0, 1) / math.sqrt(count)

    def _states(self, u: Tensor) -> Tensors:
        pieces = u.split([shape[1:].numel() for shape in self._shapes.values()], dim=1)
        pairs = zip(self._parts.items(), pieces, strict=True)
        return {name: part.from_flow(own.reshape(self._shapes[name])) for (name, part), own in pairs}

    def _outputs(self, states: Tensors, t: float) -> Tensors:
        shown = {name: inputs.narrowed(x, self._dtypes[name], self._parts[name].site) for name, x in states.items()}
        networks = self._evaluation.networks(shown)
        return {
            name: networks[name].score(shown[name], t, part.program.predict == "potential")
            for name, part in self._parts.items()
        }

    def _require_derivatives(self, u: Tensor) -> None:
        """A network that hides from autograd would silently lose its share of the divergence."""
        t = (self._evaluation.t_min + self._evaluation.start) / 2

        def outputs(u: Tensor) -> Tensor:
            return torch.cat([out.flatten() for out in self._outputs(self._states(u), t).values()])

        with differentiating(u.detach()) as (tracked, _):
            next(iter(self._evaluation.networks({}).values())).slope(outputs, tracked, keep_graph=False)

    def _field(self, log_time: float, y: Tensor) -> Tensor:
        """The volume is kept per number, so that it counts in a step's error as one more of them."""
        t = min(math.exp(log_time), self._evaluation.start)
        with differentiating(y) as (tracked, keep_graph):
            states = self._states(tracked[:, :-1])
            outputs = self._outputs(states, t)
            rates = [part.velocity(outputs[name], states[name], t).flatten(1) for name, part in self._parts.items()]
            velocity, divergence = torch.cat(rates, dim=1), self._evaluation.zeros()
            for probe in self._probes if velocity.requires_grad else ():
                along = probe.clone().expand_as(velocity)
                (bend,) = torch.autograd.grad(
                    velocity, tracked, along, retain_graph=True, create_graph=keep_graph, materialize_grads=True
                )
                divergence = divergence + (bend[:, :-1] * along).sum(1)
        return t * torch.cat([velocity, divergence[:, None] / velocity.shape[1]], dim=1)
