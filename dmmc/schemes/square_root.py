"""Kernels for the scaled non-central χ² law."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Dice, named
from dmmc.ir.program import Site
from dmmc.laws.square_root import SquareRootLaw
from dmmc.lower.bessel import log_bessel
from dmmc.schemes.bounded import BoundedScheme, Density, Drawn, held, numbers, pulled
from dmmc.schemes.common import MASK
from dmmc.schemes.dynamics import select
from dmmc.schemes.gamma_draws import noncentral_gamma, together


class SquareRootScheme(BoundedScheme):
    def __init__(self, law: SquareRootLaw, site: Site) -> None:
        super().__init__(law, site)
        self.orders = [shape - 1 for shape in numbers(law.shapes)]
        self.shapes = held("shapes", numbers(law.shapes))
        self.scales = tuple(named("scale", entry) for entry in self.now.shift)

    def noised(self, x0: Vector, dice: Dice) -> Drawn:
        return self._spread(self.now.signal(x0), self.scales, dice)

    def stepped(self, x: Vector, score: Vector, dice: Dice) -> Drawn:
        """The backward drift is b + D∇log(φ/π), where π has no flux. The first part is an exact forward step."""
        kept = self.flow.between(self.clock.t, self.clock.s)[0].pivots()
        scales = tuple(
            late - alpha * early for late, alpha, early in zip(self.scales, kept, self.then.shift, strict=True)
        )
        moved = tuple(
            pulled(x[i], 2 * scales[i] * (x[i] * score[i] + 1 - self.shapes[i]) + 2 * (1 - kept[i]) * x[i])
            for i in range(len(x))
        )
        centres = tuple(alpha * value for alpha, value in zip(kept, moved, strict=True))
        means = tuple(centre + a * scale for centre, a, scale in zip(centres, self.shapes, scales, strict=True))
        drawn, rounds = self._spread(centres, scales, dice)
        return Drawn(select(self.clock.s > 0, drawn, means), rounds)

    def density(self, xt: Vector, x0: Vector) -> Density:
        logs = []
        for x, centre, scale, shape, order in zip(
            xt, self.now.signal(x0), self.scales, self.shapes, self.orders, strict=True
        ):
            here, there = fn.sqrt(x / scale), fn.sqrt(centre / scale)
            power = (shape - 1) * fn.log(x) - shape * fn.log(scale)
            logs.append(power - (here - there) * (here - there) + log_bessel(order, 2 * here * there))
        value = fn.total(logs)
        root = tuple(fn.sqrt(2 * rate * x) for rate, x in zip(self.now.forcing, xt, strict=True))
        return Density(value, self.slopes(value), root, self.scales)

    def _spread(self, centres: Vector, scales: Vector, dice: Dice) -> Drawn:
        scales = tuple(fn.maximum(scale, 1e-150) for scale in scales)
        loops = [
            noncentral_gamma(a, centre / scale, dice)
            for a, centre, scale in zip(self.shapes, centres, scales, strict=True)
        ]
        rounds, logs = together(loops, MASK)
        return Drawn(tuple(scale * fn.exp(log) for scale, (log,) in zip(scales, logs, strict=True)), rounds)
