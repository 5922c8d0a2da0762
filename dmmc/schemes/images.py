"""Kernels for a Gaussian that is wrapped round a torus, or folded between walls."""

from __future__ import annotations

import math

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Dice, Node, named
from dmmc.ir.program import Site
from dmmc.laws.images import ImagesLaw
from dmmc.lower.flow import Instant
from dmmc.schemes.bounded import BoundedScheme, Density, Drawn, held, numbers

# Variances, in squared periods. At the first, five images and three harmonics both leave out under 1e-13.
_SWITCH, _UNIFORM = 0.1, 4.0


class ImagesScheme(BoundedScheme):
    wide = False

    def __init__(self, law: ImagesLaw, site: Site) -> None:
        super().__init__(law, site)
        (self.period,) = held("period", numbers([law.period]))
        self.variances = tuple(named("variance", entry) for entry in self.now.covariance.pivots())

    def noised(self, x0: Vector, passage: Instant, dice: Dice) -> Drawn:
        parts = zip(x0, passage.shift, passage.covariance.pivots(), strict=True)
        return Drawn(self.sites.wrapped(tuple(x + shift + self._noise(variance, dice) for x, shift, variance in parts)))

    def stepped(self, x: Vector, score: Vector, dice: Dice) -> Drawn:
        """The bridge from the predicted start, on the unwrapped line."""
        moved = []
        for i, (late, early) in enumerate(zip(self.variances, self.then.covariance.pivots(), strict=True)):
            gap = named("gap", fn.maximum(late - early, 0.0))
            noise = self._noise(fn.where(self.clock.s > 0, gap * early / fn.maximum(late, 1e-300), 0.0), dice)
            moved.append(x[i] + (self.then.shift[i] - self.now.shift[i]) + gap * score[i] + noise)
        return Drawn(self.sites.wrapped(tuple(moved)))

    def density(self, xt: Vector, x0: Vector) -> Density:
        logs, site = [], self.site
        for x, start, shift, variance in zip(xt, x0, self.now.shift, self.variances, strict=True):
            gap = x - start - shift
            if site.period:
                logs.append(self._wrapped_normal(gap - self.period * fn.floor(gap / self.period + 0.5), variance))
                continue
            below, above = ((x - wall) + (start - wall) for wall in (site.lower, site.upper))
            direct, mirrored = (
                self._wrapped_normal(u, variance) for u in (gap, fn.where(below < -above, below, above))
            )
            logs.append(direct + fn.log1p(fn.exp(mirrored - direct)))
        value = fn.total(logs)
        return Density(value, self.slopes(value), tuple(map(fn.sqrt, self.now.noise.pivots())), self.variances)

    def _noise(self, variance: Node, dice: Dice) -> Node:
        """More variance would change nothing in the law, and would cost digits in wrapping."""
        return fn.sqrt(fn.minimum(fn.maximum(variance, 0.0), _UNIFORM * self.period * self.period)) * dice.normal()

    def _wrapped_normal(self, gap: Node, variance: Node) -> Node:
        """The log density, for a gap of at most half a period."""
        u, v = gap / self.period, variance / (self.period * self.period)
        nearest = [fn.exp((side - 0.5) / v) for side in (u, -u)]
        others = fn.total(image * (1 + image * fn.exp(-1 / v)) for image in nearest)
        images = fn.log1p(others) - 0.5 * u * u / v - 0.5 * fn.log(2 * math.pi * v)
        wave, rate = fn.cos(2 * math.pi * u), -2 * math.pi**2 * fn.maximum(v, _SWITCH)
        waves = (wave, 2 * wave * wave - 1, wave * (4 * wave * wave - 3))
        series = fn.log1p(fn.total(2 * fn.exp(k * k * rate) * term for k, term in enumerate(waves, start=1)))
        return fn.where(v < _SWITCH, images, series) - fn.log(self.period)
