"""Estimates of the objective at noised data, from a network's outputs, derivatives and values at proposed jumps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime import inputs, seeds
from dmmc.runtime.bulk import bulk_inputs, bulk_of, needs_bulk
from dmmc.runtime.launch import Launcher
from dmmc.runtime.logits import Logits
from dmmc.runtime.loss import LossCall
from dmmc.runtime.network import Network, differentiating
from dmmc.runtime.projected_loss import loss_of_logits
from dmmc.runtime.seeds import Generators

# A sample of up to this many numbers gets its divergence exactly, and a larger one from one random probe.
_MOST_EXACT_PROBES = 4


def scored(
    launcher: Launcher,
    kernel: str,
    shape: tuple[int, ...],
    out: Tensor | Logits,
    given: dict[str, Any],
    summed: bool,
    data: Tensor,
) -> Tensor:
    """A loss kernel's total if `summed`, else its value per site, in the precision of `out` and `data`."""
    dtype = inputs.working_type(out, data)
    if isinstance(out, Logits):
        layouts = {"total": ((), dtype)} if summed else {"values": (shape, dtype)}
        return loss_of_logits(launcher, shape, out, given, layouts)
    return LossCall(launcher, kernel, shape, dict(given), dtype, summed)(out)


@dataclass
class Estimate:
    """`given` holds x0, xt, t, mask, weight and scale. The result is a total if `summed`, else a value per site."""

    launcher: Launcher
    network: Network
    shape: tuple[int, ...]
    given: dict[str, Any]
    generator: Generators
    summed: bool

    def __post_init__(self) -> None:
        self.program, self.xt, self.t = self.launcher.program, self.given["xt"], self.given["t"]
        self.of_potential = self.program.predict == "potential"

    def __call__(self) -> Tensor:
        kernels = self.program.kernels
        parts = [self._motion()] if "motion_loss" in kernels else []
        parts += [self._jumps()] if "jump_loss" in kernels else []
        if parts:
            return sum(parts[1:], parts[0])
        out = self.network.score(self.xt, self.t, self.of_potential)
        return self._fused("loss_from_noise" if "noise" in self.given else "loss", self.shape, out, self.given)

    def _fused(self, kernel: str, shape: tuple[int, ...], out: Tensor, given: dict[str, Any]) -> Tensor:
        return scored(self.launcher, kernel, shape, out, given, self.summed, self.xt)

    def _seed(self) -> Tensor:
        return seeds.draw(self.generator, self.shape[0], self.xt.device)

    def _uniforms(self, shape: tuple[int, ...]) -> Tensor:
        layouts = {"values": (shape, torch.float64)}
        return self.launcher("uniforms", shape, self.xt.device, {"seed": self._seed()}, layouts)["values"]

    def _motion(self) -> Tensor:
        by_site = (*self.shape, self.program.site.d or 1)
        given = self.given | {"seed": self._seed() if self.program.reads("motion_loss", "seed") else None}
        if not self.program.reads("motion_loss", "out"):
            return self._fused("motion_loss", self.shape, self.xt.new_zeros(by_site).detach(), given)

        def score_at(x: Tensor) -> Tensor:
            return self.network.score(x, self.t, self.of_potential).reshape(by_site)

        with differentiating(self.xt) as (x, keep_graph):
            score, probes, outs = score_at(x), self._probes(by_site), []
            for probe in probes:
                bend = self.network.slope(lambda x, v=probe: score_at(x) * v, x, keep_graph, score * probe)  # type: ignore[misc]
                outs.append(torch.cat([score, bend.view(by_site).to(score.dtype)], dim=-1))
        given["scale"] = self.given["scale"] / len(probes)
        values = [
            self._fused("motion_loss", self.shape, out, given | {"probe": v})
            for out, v in zip(outs, probes, strict=True)
        ]
        return sum(values[1:], values[0])

    def _probes(self, by_site: tuple[int, ...]) -> list[Tensor]:
        """Vectors v whose vvᵀ is, on average, the identity on the modelled sites."""
        size, dtype, mask = math.prod(by_site[1:]), inputs.working_type(self.xt), self.given["mask"]
        if 0 < size <= _MOST_EXACT_PROBES:
            axes = math.sqrt(size) * torch.eye(size, dtype=dtype, device=self.xt.device)
            probes = [axis.view(by_site[1:]).expand(by_site) for axis in axes]
        else:
            probes = [torch.where(self._uniforms(by_site) < 0.5, -1.0, 1.0).to(dtype)]
        return probes if mask is None else [probe * mask[..., None] for probe in probes]

    def _jumps(self) -> Tensor:
        """Each pair of proposals moves one site, chosen at random, so the network's work does not grow with them."""
        site, xt, batch, sites = self.program.site, self.xt, self.shape[0], math.prod(self.shape[1:])
        if not batch * sites:
            return xt.new_zeros(() if self.summed else self.shape, dtype=inputs.working_type(xt))
        rows, width = (batch, self.program.proposals // 2), site.d or 1
        mask = None if self.given["mask"] is None else self.given["mask"].view(batch, sites)
        places = None if sites == 1 else self._places(rows, sites, mask)

        def chosen(x: Tensor) -> Tensor:
            x = x.reshape(batch, sites, width)
            return (
                inputs.repeated(x[:, 0], rows[1])
                if places is None
                else x.gather(1, places[..., None].expand(*rows, width))
            )

        given = {"xt": chosen(xt), "x0": chosen(self.given["x0"]) if site.states else None, "t": self.t}
        given |= {"seed": self._seed(), "mask": None if mask is None else mask.any(1, keepdim=True).expand(rows)}
        if needs_bulk(self.program):
            modelled = xt.detach().reshape(batch, sites, width)[... if mask is None else mask].reshape(-1, width)
            given |= bulk_inputs(*bulk_of(modelled[:0] if isinstance(self.generator, list | tuple) else modelled))
        real = inputs.working_type(xt)
        layouts: dict[str, Any] = {"targets": ((*rows, 2, width), xt.dtype if site.states else real)}
        layouts |= {
            name: ((*rows, 2), real) for name in ("outgoing", "incoming") if self.program.reads("jump_loss", name)
        }
        drawn = self.launcher("propose", rows, xt.device, given, layouts)
        targets = drawn.pop("targets")
        if self.program.objective == "incoming":
            drawn["outgoing"] = drawn["incoming"] * self._true_ratios(given, targets[..., 0])

        both = None if places is None else places.repeat_interleave(2, dim=1)
        there = self.network.at_targets(xt, self.t, both, targets.flatten(1, 2))
        gains = there - self.network.potential(xt, self.t)[:, None]
        weight, scale = self.given["weight"], self.given["scale"] / rows[1]
        if mask is None:
            scale = scale * sites
        else:
            weight = mask.sum(1).double() * (1.0 if weight is None else weight)
        values = self._fused("jump_loss", rows, gains, drawn | {"weight": weight, "scale": scale})
        if self.summed:
            return values
        per_site = values.sum(1) if places is None else values.new_zeros(batch, sites).scatter_add(1, places, values)
        return per_site.view(self.shape)

    def _places(self, rows: tuple[int, int], sites: int, mask: Tensor | None) -> Tensor:
        """Modelled sites, one from each of as many equal strata as there are pairs."""
        fractions = (self._uniforms(rows) + torch.arange(rows[1], device=self.xt.device)) / rows[1]
        if mask is None:
            return (fractions * sites).long().clamp(max=sites - 1)
        running = mask.cumsum(1)
        ranks = (fractions * running[:, -1:]).long().minimum(running[:, -1:] - 1)
        return torch.searchsorted(running, ranks + 1)

    def _true_ratios(self, given: dict[str, Any], targets: Tensor) -> Tensor:
        """p(y | x₀)/p(x | x₀) on a chain."""
        states = torch.cat([given["xt"], targets], dim=-1)
        mask = None if given["mask"] is None else given["mask"][..., None].expand_as(states)
        arguments = {"xt": states, "x0": given["x0"].expand_as(states), "t": self.t, "mask": mask}
        logs = self.launcher(
            "log_transition", states.shape, states.device, arguments, {"values": (states.shape, torch.float64)}
        )["values"]
        return (logs[..., 1:] - logs[..., :1]).exp().to(inputs.working_type(self.xt))
