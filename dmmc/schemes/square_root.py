"""Kernels for the scaled non-central χ² law."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Dice, named
from dmmc.ir.program import Site
from dmmc.laws.square_root import SquareRootLaw
from dmmc.lower.bessel import log_bessel
from dmmc.lower.flow import Instant
from dmmc.schemes.bounded import BoundedScheme, Density, Drawn, held, numbers, pulled
from dmmc.schemes.common import MASK
from dmmc.schemes.dynamics import select
from dmmc.schemes.gamma_draws import noncentral_gamma, together

# Past this loss of signal in one step, rounding in a score would swamp the data that it implies.
_LEAST_SIGNAL_KEPT = 1e-8


class SquareRootScheme(BoundedScheme):
    def __init__(self, law: SquareRootLaw, site: Site) -> None:
        super().__init__(law, site)
        self.orders = [shape - 1 for shape in numbers(law.shapes)]
        self.shapes = held("shapes", numbers(law.shapes))
        self.scales = tuple(named("scale", entry) for entry in self.now.shift)

    def noised(self, x0: Vector, passage: Instant, dice: Dice) -> Drawn:
        return self._spread(passage.signal(x0), passage.shift, dice)

    def stepped(self, x: Vector, score: Vector, dice: Dice) -> Drawn:
        """The bridge of a Gaussian whose squared length is x. It is exact at the wall, and in the stationary law."""
        kept, centres, scales = self.flow.between(self.clock.t, self.clock.s)[0].pivots(), [], []
        for i, (late, early) in enumerate(zip(self.scales, self.then.shift, strict=True)):
            gap = named("gap", late - kept[i] * early)
            centre = pulled(x[i], gap * (x[i] * score[i] + 1 - self.shapes[i])) / kept[i]
            centres.append(fn.where(kept[i] > _LEAST_SIGNAL_KEPT, centre, kept[i] * x[i]))
            scales.append(gap * early / fn.maximum(late, 1e-300))
        drawn, rounds = self._spread(tuple(centres), tuple(scales), dice)
        decoded = (
            fn.where(alpha > _LEAST_SIGNAL_KEPT, c, value) for alpha, c, value in zip(kept, centres, x, strict=True)
        )
        return Drawn(select(self.clock.s > 0, drawn, tuple(decoded)), rounds)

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
