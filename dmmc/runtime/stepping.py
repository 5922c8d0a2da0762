"""One backward step: a network call and a kernel or, for a potential, the jumps and then the motion between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime import inputs
from dmmc.runtime.bulk import needs_bulk
from dmmc.runtime.doob import Doob, neighbours
from dmmc.runtime.inputs import Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.network import Network
from dmmc.runtime.reference import Reference
from dmmc.runtime.selection import launch_rows


@dataclass
class Stepper:
    launcher: Launcher
    reference: Reference
    sites: tuple[int, ...]
    mask: Tensor | None
    guide: Network | None = None  # a log-potential, log h, which multiplies φ

    @property
    def doob(self) -> Doob | None:
        """The guide, on a discrete space."""
        return Doob(self.launcher, self.guide, self.mask) if self.guide and self.launcher.program.site.states else None

    def output(self, network: Network, x: Tensor, t: Time) -> Tensor:
        """What the step kernels read as "out"."""
        program = self.launcher.program
        if program.predict == "potential":
            return self.derived_output(network, x, t)
        out = network.output(x, t)
        if self.doob:
            return self.doob.output(out, x, t)
        if self.guide is None:
            return out
        tilt = self.guide.score(x, t, of_potential=True)
        if program.predict == "score":
            return out + tilt
        return self.launch("tilted", x, t, None, {"out": out, "tilt": tilt}, ("tilted",))["tilted"]

    def launch(
        self, kernel: str, x: Tensor, t: Time, s: Time | None, given: dict[str, Any], outputs: Iterable[str] = ("xs",)
    ) -> dict[str, Tensor]:
        """A kernel whose `outputs` are shaped like the state."""
        given = given | {"xt": x, "mask": self.mask, "t": t, "s": s}
        return self.launcher(kernel, self.sites, x.device, given, dict.fromkeys(outputs, (x.shape, x.dtype)))

    def forward(self, x: Tensor, t: float, s: float, seed: Tensor) -> Tensor:
        """The forward process, from x at the time s to the later t."""
        return self.launch("forward", x, t, s, {"seed": seed})["xs"]

    def with_output(self, out: Tensor | None, x: Tensor, t: Time, s: Time, seed: Tensor) -> Tensor:
        return self.jumped("step", out, x, t, s, seed)["xs"]

    def jumped(
        self, kernel: str, out: Any, x: Tensor, t: Time, s: Time, seed: Tensor, more: Any = (), layouts: Any = ()
    ) -> dict[str, Tensor]:
        """Runs a step's kernel, with any `more` inputs, for "xs" and any other outputs in `layouts`."""
        tilt = self.doob.tilt(x, s) if self.doob else {}
        given = {"out": out, "xt": x, "mask": self.mask, "t": t, "s": s, "seed": seed, **tilt, **dict(more)}
        kernel = "guided" if kernel == "step" and "tilt" in given else kernel
        return launch_rows(self.launcher, kernel, self.sites, x.device, given, dict(layouts, xs=(x.shape, x.dtype)))

    def with_network(self, network: Network, x: Tensor, t: Time, s: Time, seed: Tensor) -> Tensor:
        program = self.launcher.program
        if program.predict != "potential":
            return self.with_output(self.output(network, x, t), x, t, s, seed)
        if not x.numel():
            return x
        if "pick" in program.kernels:
            x = self._jump(network, x, t, s, seed)
        if "step" not in program.kernels:
            return x
        out = self.derived_output(network, x, t) if program.rates or program.reads("step", "out") else None
        return self.with_output(out, x, t, s, seed)

    def _every_site(self, batch: int, each: int, device: torch.device) -> Tensor | None:
        sites = math.prod(self.sites[1:])
        return None if sites == 1 else torch.arange(sites, device=device).repeat_interleave(each).expand(batch, -1)

    def derived_output(self, network: Network, x: Tensor, t: Time) -> Tensor:
        """A potential's score or, on a chain, all of its log ratios."""
        if not self.launcher.program.site.states:
            return network.score(x, t, of_potential=True)
        there, here = neighbours(network, x, t, self.mask)
        return there - here

    def candidates(self, x: Tensor, t: Time, s: Time, seed: Tensor, span: float | None = None) -> dict[str, Tensor]:
        """Each site's proposed "targets", and their "incoming" weights."""
        program, real = self.launcher.program, inputs.working_type(x)
        count, width = program.proposals, program.site.d or 1
        rows = (*self.sites, count // 2)
        given = {
            "xt": inputs.repeated(x.view(*self.sites, width), count // 2),
            "mask": None if self.mask is None else self.mask[..., None].expand(rows),
            "t": t,
            "s": s,
            "span": span,
            "seed": seed ^ 1,  # a key of its own for each kernel of the step
        }
        if needs_bulk(program):
            given |= self.reference.bulk(float(t.mean()) if isinstance(t, Tensor) else t)
        layouts = {"targets": ((*rows, 2, width), real), "incoming": ((*rows, 2), real)}
        return self.launcher("candidates", rows, x.device, given, layouts)

    def _jump(self, network: Network, x: Tensor, t: Time, s: Time, seed: Tensor) -> Tensor:
        """Every site rates proposals of its own with the others held still, and all jump at once."""
        program, batch, drawn = self.launcher.program, len(x), self.candidates(x, t, s, seed)
        count, width = program.proposals, program.site.d or 1
        places = self._every_site(batch, count, x.device)
        there = network.at_targets(x, t, places, drawn["targets"].view(batch, -1, width))
        given = {"out": there, "here": network.potential(x, t), "xt": x, "mask": self.mask, "t": t, "s": s}
        return self.launcher(
            "pick", self.sites, x.device, given | drawn | {"seed": seed ^ 2}, {"xs": (x.shape, x.dtype)}
        )["xs"]
