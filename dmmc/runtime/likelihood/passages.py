"""The law of a finite chain between two times, as rows, columns and products."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dmmc.runtime.launch import Launcher


@dataclass
class TargetPassage:
    """P[x, y] = α [x = y] + m[y], for rates that depend on the target alone. Its calls are those of a `Passage`."""

    alpha: Tensor
    mass: Tensor

    @staticmethod
    def until(launcher: Launcher, t: float, device: torch.device) -> TargetPassage:
        """It is read off the rows of two states that can be data."""
        site = launcher.program.site
        shape = (2, site.states)
        starts = [state for state in range(min(site.states, len(site.reserved) + 2)) if state not in site.reserved]
        first, second = starts[0], starts[-1]
        given = {"x0": torch.tensor([[first], [second]], device=device).expand(shape), "t": t}
        given["xt"] = torch.arange(site.states, device=device).expand(shape)
        rows = launcher("log_transition", shape, device, given, {"values": (shape, torch.float64)})["values"].exp()
        mass = rows[0].clone()
        mass[first] = rows[1, first] if first != second else 0.0
        return TargetPassage((rows[0, first] - mass[first]).clamp(min=0), mass)

    def since(self, earlier: TargetPassage) -> TargetPassage:
        kept = (self.alpha / earlier.alpha).nan_to_num(0.0)
        return TargetPassage(kept, (self.mass - kept * earlier.mass).clamp(min=0))

    def expect(self, states: Tensor) -> None:
        """Nothing is worth working out in advance."""

    def rows(self, states: Tensor, transposed: bool = False) -> Tensor:
        lines = (self.mass[states][..., None] if transposed else self.mass).expand(*states.shape, len(self.mass))
        return lines.scatter_add(-1, states[..., None], self.alpha.expand(*states.shape, 1))

    def times(self, v: Tensor) -> Tensor:
        return self.alpha * v + self.mass * v.sum(-1, keepdim=True)
