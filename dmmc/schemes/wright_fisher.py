"""Kernels for Wright–Fisher noise, on groups of shares: a simplex, or the two parts of an interval."""

from __future__ import annotations

from collections.abc import Sequence

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Dice, lift, named
from dmmc.ir.program import Site
from dmmc.laws.wright_fisher import JacobiLaw, WrightFisherLaw
from dmmc.lower.flow import Instant
from dmmc.lower.functions import FUNCTIONS
from dmmc.lower.lineages import lineages
from dmmc.schemes.bounded import BoundedScheme, Density, Drawn, held, numbers, pulled
from dmmc.schemes.common import MASK
from dmmc.schemes.dynamics import select
from dmmc.schemes.gamma_draws import dirichlet_mixture, noncentral_gamma, normalised, together
from dmmc.schemes.jacobi_density import JacobiDensity

# Before this the count of lineages, about 2/τ, is past the integers of float64.
_EARLIEST = 1e-15
_MOST_GROWTH = 30.0


class WrightFisherScheme(BoundedScheme):
    def __init__(self, law: WrightFisherLaw | JacobiLaw, site: Site) -> None:
        super().__init__(law, site)
        self.values = [numbers(group) for group in ([law.weights] if site.simplex else law.weights)]
        self.weights = [held("weights", group) for group in self.values]
        self.taus = tuple(named("tau", entry) for entry in self.now.shift)

    def groups(self, x: Vector) -> list[Vector]:
        return [tuple(fn.maximum(share, 0.0) for share in x)]

    def group_scores(self, score: Vector) -> list[Vector]:
        return [score]

    def state(self, groups: Sequence[Vector]) -> Vector:
        return groups[0]

    def noised(self, x0: Vector, passage: Instant, dice: Dice) -> Drawn:
        loops = [
            dirichlet_mixture(weights, lineages(sum(values), fn.maximum(tau, _EARLIEST), dice), shares, dice)
            for weights, values, tau, shares in zip(
                self.weights, self.values, passage.shift, self.groups(x0), strict=True
            )
        ]
        rounds, logs = together(loops, MASK & (self.clock.t > 0) & self.sites.contains(x0))
        return Drawn(self.state([normalised(group) for group in logs]), rounds)

    def stepped(self, x: Vector, score: Vector, dice: Dice) -> Drawn:
        """The backward drift is b + D∇log(φ/π). The first part is a forward step with a Poisson count of lineages.

        That step has the right behaviour at the walls, and leaves π as it is. It is shortened as a bridge's is.
        """
        loops, decoded = [], []
        for k, (shares, slopes) in enumerate(zip(self.groups(x), self.group_scores(score), strict=True)):
            weights, total, late, early = self.weights[k], fn.total(self.weights[k]), self.taus[k], self.then.shift[k]
            growth = fn.minimum(0.5 * total * (late - early), _MOST_GROWTH)
            bridge = fn.expm1(-total * early) / fn.minimum(fn.expm1(-total * late), -1e-300)
            scale = named("scale", fn.maximum(bridge * fn.expm1(growth) / total, 1e-150))
            # With this reach the mean is exact once the law is near π, however long the step.
            reach = named("reach", FUNCTIONS[sp.sinh](growth) * (1 / total + scale))
            gains = [share * slope + 1 - weight for share, slope, weight in zip(shares, slopes, weights, strict=True)]
            moved = [pulled(w, reach * (gain - w * fn.total(gains))) for w, gain in zip(shares, gains, strict=True)]
            decoded.append(tuple(entry * (1 / fn.total(moved)) for entry in moved))
            loops += [noncentral_gamma(a, share / scale, dice) for a, share in zip(weights, decoded[k], strict=True)]
        rounds, logs = together(loops, MASK)
        flat, size = tuple(log for (log,) in logs), len(self.weights[0])
        drawn = [normalised(flat[start : start + size]) for start in range(0, len(flat), size)]
        return Drawn(select(self.clock.s > 0, self.state(drawn), self.state(decoded)), rounds)


class JacobiScheme(WrightFisherScheme):
    @property
    def width(self) -> float:
        return self.site.upper - self.site.lower

    def groups(self, x: Vector) -> list[Vector]:
        gaps = ((value - self.site.lower, self.site.upper - value) for value in x)
        return [tuple(fn.maximum(gap * (1 / self.width), 1e-300) for gap in pair) for pair in gaps]

    def group_scores(self, score: Vector) -> list[Vector]:
        return [(self.width * slope, lift(0.0)) for slope in score]

    def state(self, groups: Sequence[Vector]) -> Vector:
        lower, upper = self.site.lower, self.site.upper
        return tuple(fn.where(low < high, lower + self.width * low, upper - self.width * high) for low, high in groups)

    def density(self, xt: Vector, x0: Vector) -> Density:
        here = self.groups(xt)
        parts = [JacobiDensity(*part) for part in zip(self.values, here, self.groups(x0), self.taus, strict=True)]
        rounds, sums = together([part.series() for part in parts], MASK)
        values, scores = [], []
        for i, (part, found) in enumerate(zip(parts, sums, strict=True)):
            early, stationary = part.early(), part.log_stationary()
            trusted, series, slope = part.from_series(found)
            values.append(stationary + fn.where(trusted, series, early) - fn.log(self.width))
            scores.append(self.slopes(stationary)[i] + fn.where(trusted, slope / self.width, self.slopes(early)[i]))
        root = tuple(
            self.width * fn.sqrt(rate * low * high) for rate, (low, high) in zip(self.now.forcing, here, strict=True)
        )
        return Density(fn.total(values), tuple(scores), root, self.taus, rounds)
