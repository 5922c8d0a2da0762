"""A log-potential's ratios on a discrete space, and the Doob transform: backward rates times h(y)/h(x)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime.inputs import Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.logits import Logits, Mapped
from dmmc.runtime.network import Network


def neighbours(network: Network, x: Tensor, t: Time, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The potential at each move of each site, laid out as log ratios are, and at x. Sites not `wanted` do not move."""
    site, flat = network.site, x.reshape(len(x), math.prod(x.shape[1:]))
    places = torch.arange(flat.shape[1], device=x.device).expand_as(flat)
    if wanted is not None and x.numel():
        wanted = wanted.reshape(flat.shape)
        places = wanted.argsort(dim=1, descending=True, stable=True)[:, : int(wanted.sum(1).max())]
    if site.moves:
        # From 0 there is no move down, and that ratio is ignored.
        targets = (flat.gather(1, places)[..., None] + x.new_tensor(site.moves)).clamp(min=0)
    else:
        targets = torch.arange(site.states, device=x.device).expand(*places.shape, -1)
    places, width = places[..., None].expand_as(targets), targets.shape[-1]
    there = network.at_targets(x, t, None if flat.shape[1] == 1 else places.flatten(1), targets.flatten(1)[..., None])
    here, there = network.potential(x, t), there.view(targets.shape)
    if wanted is not None and x.numel():
        still = here[:, None, None].expand(*flat.shape, width)
        there = still.scatter(1, places, there.to(here.dtype)).where(wanted[..., None], still)
    return there.view(*x.shape, width), here.view(-1, *[1] * x.ndim)


@dataclass
class Doob:
    """Guidance by `guide`, a log h, at the sites of `mask`.

    Ratios are multiplied by h's. A belief about the data is not turned into ratios for that: a step would have to
    undo the noise in them, and would magnify h's errors by the loss of signal. Its law is tilted by h instead.
    """

    launcher: Launcher
    guide: Network
    mask: Tensor | None

    def output(self, out: Any, x: Tensor, t: Time) -> Any:
        if self.launcher.program.predict != "log_ratio":
            return out
        ratios = self._log_ratios(x, t)
        return Mapped(torch.add, out, ratios) if isinstance(out, Logits) else out + ratios

    def tilt(self, x: Tensor, s: Time) -> dict[str, Any]:
        """Further inputs for a step that ends at s. With h there, it is exact for one site."""
        program = self.launcher.program
        if program.predict != "data":
            return {}
        # At 0 itself, h has no value at a state that is still noisy in part.
        first = max(program.t_min, 1e-9 * program.horizon)
        s = s.clamp(min=first) if isinstance(s, Tensor) else max(s, first)
        return {"tilt": self._log_ratios(x, s), "guided": 1.0}

    def _log_ratios(self, x: Tensor, t: Time) -> Tensor:
        wanted = self.mask
        if "movable" in self.launcher.program.kernels:
            given, layouts = {"xt": x, "mask": self.mask}, {"values": (x.shape, torch.int64)}
            wanted = self.launcher("movable", x.shape, x.device, given, layouts)["values"] > 0
        there, here = neighbours(self.guide, x, t, wanted)
        # Jumps at several sites at once can land where h is 0. No ratio exists there, and the sample goes on unguided.
        return (there - here).masked_fill_(here == -math.inf, 0)
