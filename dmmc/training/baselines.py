"""Exact networks for simple laws fitted to the data, which leave a trained network only the rest to learn.

A baseline maps (x_t, t) to a `View`. It runs the model's own kernels, so it suits any schedule and `predict`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dmmc.runtime import inputs
from dmmc.runtime.launch import Launcher

# Stands for log 0 in a logit, where −inf would make gradients NaN.
_IMPOSSIBLE = -80.0


class View(NamedTuple):
    """What a network sees, and how its answer becomes the output that the model expects."""

    features: Tensor  # [batch, size], of order 1
    level: Tensor  # [batch], the time on a logarithmic scale
    corrected: Callable[[Tensor], Tensor]  # takes [batch, outputs], of order 1; zeros give the baseline itself


class GaussianBaseline(nn.Module):
    """Takes each number of a sample to be an independent normal, in the process's Gaussian coordinate."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, launch: Launcher, natural: Tensor) -> None:
        super().__init__()
        self.launch, self.size = launch, natural[0].numel()
        self.outputs = self.size
        self.register_buffer("mean", natural.mean(0).to(torch.get_default_dtype()))
        self.register_buffer("deviation", natural.std(0, correction=0).to(torch.get_default_dtype()))

    def forward(self, x: Tensor, t: inputs.Time) -> View:
        site, dtype = self.launch.program.site, inputs.working_type(x)
        sites, d = inputs.site_shape(x.shape, site, "x"), site.d or 1
        given = {"xt": x, "t": t, "mean": self.mean.expand_as(x), "deviation": self.deviation.expand_as(x)}
        shapes = {"features": (len(x), self.size), "clarity": (len(x), self.size // d), "base": x.shape}
        is_wide = self.launch.program.coupling is not None
        shapes |= {} if is_wide else {"gain": (*sites, d, d)}
        layouts = {name: (shape, dtype) for name, shape in shapes.items()}
        found = self.launch("conditioning", sites, x.device, given, layouts)

        def corrected(correction: Tensor) -> Tensor:
            if is_wide:  # a gain of d × d numbers per site would be too large to write out
                moved = given | {"correction": correction}
                return self.launch("conditioning", sites, x.device, moved, {"base": layouts["base"]})["base"]
            # Not matmul, which autocast would round to half precision.
            return found["base"] + (found["gain"] * correction.view(*sites, 1, d)).sum(-1).view(x.shape)

        return View(found["features"], found["clarity"].mean(1), corrected)


class TokenBaseline(nn.Module):
    """Takes tokens to be independent, each with the frequencies of its position.

    A correction is added to the log frequencies, and so stands for what the other positions tell of this one.
    Counts are tokens from 0 to the largest in the data.
    """

    starts: Tensor
    log_prior: Tensor

    def __init__(self, launch: Launcher, tokens: Tensor) -> None:
        super().__init__()
        site = launch.program.site
        states = int(tokens.max()) + 1 if site.moves else site.states
        starts = tokens.new_tensor([state for state in range(states) if state not in site.reserved])
        counts = torch.stack([(tokens == start).sum(0) for start in starts], dim=-1)
        self.launch, self.size = launch, counts.numel()
        self.outputs = self.size
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("log_prior", (counts + 0.5).log().log_softmax(-1))

    def forward(self, x: Tensor, t: inputs.Time) -> View:
        program = self.launch.program
        likelihood = self._log_transitions(x, t)

        def corrected(correction: Tensor) -> Tensor:
            belief = self.log_prior + correction.view(likelihood.shape).to(likelihood.dtype)
            if program.predict == "log_ratio" and program.site.moves:
                there = [self._log_transitions((x + move).clamp(min=0), t) for move in program.site.moves]
                log_phi = torch.stack([(belief + logs).logsumexp(-1) for logs in (likelihood, *there)], dim=-1)
                return log_phi[..., 1:] - log_phi[..., :1]
            if program.predict == "log_ratio":
                return self._log_ratios(belief, x, t)
            if program.predict == "potential":
                return (belief + likelihood).logsumexp(-1).view(len(x), -1).sum(1)
            logits = likelihood.new_full((*x.shape, program.site.states), _IMPOSSIBLE)
            return logits.index_copy(-1, self.starts, belief + likelihood)

        level = (inputs.network_time(t, x) / program.horizon).clamp(min=1e-9).log()
        return View(likelihood.softmax(-1).flatten(1), level, corrected)

    def _log_transitions(self, xt: Tensor, t: inputs.Time) -> Tensor:
        """log p(x_t | x₀), with a last axis over the states that can be data."""
        xt, x0 = torch.broadcast_tensors(xt[..., None], self.starts)
        layouts = {"values": (xt.shape, inputs.working_type(self.log_prior))}
        found = self.launch("log_transition", xt.shape, xt.device, {"x0": x0, "xt": xt, "t": t}, layouts)
        return found["values"].clamp(min=_IMPOSSIBLE)

    def _log_ratios(self, belief: Tensor, x: Tensor, t: inputs.Time) -> Tensor:
        """log φ(y)/φ(x), with φ(y) = Σ belief(x₀) p(y | x₀)."""
        states = torch.arange(self.launch.program.site.states, device=x.device).expand(len(x), -1)
        beliefs = belief.softmax(-1).view(len(x), self.size // len(self.starts), len(self.starts))
        log_phi = (beliefs @ self._log_transitions(states, t).exp().mT).log().view(*x.shape, states.shape[1])
        return log_phi - log_phi.gather(-1, x[..., None])
