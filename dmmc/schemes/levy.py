"""Exact noising for a `LevyLaw`: one round per jump, then one draw of everything Gaussian and stable."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Matrix, Vector, plus
from dmmc.ir.nodes import Dice, Level, Node, Value, lift, named
from dmmc.ir.rounds import MAX_ROUNDS, Rounds, Variables, iterate
from dmmc.jumps.probes import dice_in
from dmmc.language.symbols import t
from dmmc.laws.levy import LevyLaw, StablePart
from dmmc.lower.flow import LoweredFlow
from dmmc.lower.functions import interpolated
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.dynamics import Dynamics, chosen, select
from dmmc.schemes.simulation import envelope_check
from dmmc.schemes.times import mesh

# The chance of no jump must be a normal float32.
_MOST_INVERTED = 80


def levy_noising(law: LevyLaw, dynamics: Dynamics) -> Kernel:
    return _Noising(law, dynamics).kernel()


def _counted(expected: Node, dice: Dice) -> tuple[Rounds, Variables]:
    """A Poisson count by inversion, whose rounds need no random number."""

    def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
        count = now["count"] + 1
        chance = now["chance"] * expected / count
        # Rounding may leave a remainder that no later term can use up.
        again = (now["left"] > chance) & ((chance > 1e-12) | (count < expected))
        return {"count": count, "chance": chance, "left": now["left"] - chance}, again

    none = fn.exp(-expected)
    left = dice.uniform() - none
    return iterate({"count": 0.0, "chance": none, "left": left}, MASK & (left > 0), advance)


class _Noising:
    def __init__(self, law: LevyLaw, dynamics: Dynamics) -> None:
        self.law, self.dynamics, self.size, self.dice = law, dynamics, dynamics.size, Dice()
        self.flow, self.time = LoweredFlow(law.motion.flow), dynamics.clock.t
        self.total_rate = sp.Add(*(component.rate for component in law.finite))
        # The sum of Gaussian jumps is Gaussian: rounds need only add up its moments.
        self.gaussian = [
            c.is_exact and c.shape.spread is not None and len(c.term.free) == self.size for c in law.finite
        ]
        self.slots = [(i, j) for i in range(self.size) for j in range(i + 1)]

    def kernel(self) -> Kernel:
        dynamics, sites, dice = self.dynamics, self.dynamics.sites, self.dice
        x0, instant = sites.load("x0"), self.flow.at(dynamics.clock.exact)
        logarithmic = dynamics.jumps.chart.logarithmic
        parts = [instant.shift, instant.signal.named("alpha")(tuple(map(fn.log, x0)) if logarithmic else x0)]
        covariance, rounds = instant.covariance.named("variance"), None
        fits: list[Check] = []
        if self.law.finite:
            rounds, mean, spread, overshoots = self._jumps()
            fits += [] if overshoots.equals(0) else [envelope_check(overshoots < 1, self.law.finite)]
            parts.append(mean)
            covariance += spread
        parts.append(covariance.cholesky().named("sigma")(tuple(dice.normal() for _ in x0)))
        z = plus(*parts, *map(self._stable, self.law.stable))
        xt = sites.wrapped(tuple(map(fn.exp, z)) if logarithmic else z)
        return Kernel(
            "corrupt",
            "Draws x_t from its transition law.",
            (row_output("xt", xt, x0),),
            (*dynamics.clock.from_zero, sites.inside("x0"), *fits, sites.noised_fits(xt)),
            MASK,
            wide_rows=dynamics.singular or bool(self.law.stable and sites.site.period),
            rounds=rounds,
        )

    def _jumps(self) -> tuple[Rounds, Vector, Matrix, Node]:
        """The mean and covariance of the jumps' sum, and how many candidates broke their bound.

        Candidates come at unit rate on the clock Λ(t) = ∫R.
        """
        dynamics, dice, size = self.dynamics, self.dice, self.size
        times = np.append(0, mesh(dynamics.end_time, dynamics.singular))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        inner = times[:-1, None] + np.diff(times)[:, None] * (nodes + 1) / 2
        rates = dynamics.typical(self.total_rate, inner.ravel()).reshape(inner.shape)
        counts = np.append(0, np.cumsum(rates @ weights / 2 * np.diff(times)))
        if not counts[-1] < MAX_ROUNDS / 2:
            raise Error(f"A site makes {counts[-1]:.3g} jumps by the horizon, past the limit of {MAX_ROUNDS // 2}.")
        steady = None if self.total_rate.has(t) else dynamics.at((), self.time)(self.total_rate)
        expected = named("expected", interpolated(self.time, times, counts) if steady is None else steady * self.time)

        def contribution(level: Node) -> dict[str, Node]:
            when = interpolated(level, counts, times) if steady is None else level / steady
            return self._one_jump(fn.minimum(when, self.time))

        # Sums that stay zero need no variable, and where every jump adds the same, a count serves for all.
        sample = contribution(-fn.log(Dice().uniform()))
        alike = all(value.level < Level.ROW for value in sample.values())
        summed = ["count"] if alike else [name for name, value in sample.items() if not value.equals(0)]

        def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
            added = {"count": lift(1.0)} if alike else contribution(now["level"])
            level = now["level"] - fn.log(dice.uniform())
            return {"level": level} | {name: now[name] + added[name] for name in summed}, level < expected

        if alike and counts[-1] < _MOST_INVERTED:
            rounds, final = _counted(expected, dice)
        else:
            first = -fn.log(dice.uniform())
            rounds, final = iterate({"level": first} | dict.fromkeys(summed, 0.0), MASK & (first < expected), advance)
        sums = {name: final["count"] * value if alike else final.get(name, lift(0.0)) for name, value in sample.items()}
        mean = tuple(sums[f"mean_{i}"] for i in range(size))
        return rounds, mean, Matrix(size, lambda i, j: sums[f"spread_{max(i, j)}_{min(i, j)}"]), sums["overshoots"]

    def _one_jump(self, when: Node) -> dict[str, Node]:
        """What a jump at this time adds to the mean and covariance at t."""
        dynamics, dice, size, components = self.dynamics, self.dice, self.size, self.law.finite
        values = dynamics.at((), when, dice=dice)
        mean, spread, overshoots = (lift(0.0),) * size, (lift(0.0),) * size**2, lift(False)
        picks = chosen(values.each(component.rate for component in components), dice)
        for component, pick, gaussian in zip(components, picks, self.gaussian, strict=True):
            if gaussian:
                centre = [z.xreplace(dict.fromkeys(dice_in(z), sp.S.Zero)) for z in component.shape.draw.values()]
                z, spread = values.each(centre), select(pick, values.each(component.shape.spread), spread)
            else:
                z, chance = dynamics.throw(component, values)
                overshoots |= pick & (chance > component.assurance.ceiling)
                pick = pick if component.is_exact else pick & (dice.uniform() < chance)
            mean = select(pick, z, mean)
        carry = self.flow.between(self.time, when)[0]
        covariance = carry @ Matrix(size, lambda i, j: spread[i * size + j]) @ carry.T
        means = {f"mean_{i}": entry for i, entry in enumerate(carry(mean))}
        spreads = {f"spread_{i}_{j}": covariance[i, j] for i, j in self.slots}
        return means | spreads | {"overshoots": fn.where(overshoots, 1.0, 0.0)}

    def _stable(self, part: StablePart) -> Vector:
        """A normal whose variance is twice a positive (α/2)-stable variable, which Kanter's formula draws."""
        dice, half = self.dice, self.dynamics.at((), self.time)(part.index / 2)
        # Just where a schedule sets in, its integral may round to below 0.
        shift = fn.maximum(LoweredFlow(part.flow).at(self.dynamics.clock.exact).shift[0], 0.0)
        log_scale = named("log_scale", fn.log(shift) / (2 * half))
        u, wait = dice.uniform(), -fn.log1p(-dice.uniform())
        if len(part.axes) == 1:
            # One coordinate needs no normal: Chambers, Mallows and Stuck's formula, at the angle π(1 − u)/2.
            turn, cosine = half * (1 - u), fn.sinpi(0.5 * u)
            inverse = 1 / (wait * cosine)
            ratio = fn.sinpi(0.5 - abs(0.5 - half) * (1 - u)) * inverse
            power = fn.exp(log_scale + (0.5 / half - 1) * fn.log(ratio))
            size = named("size", fn.sinpi(fn.minimum(turn, 1 - turn)) * (wait * inverse) * power)
            signed = fn.where(dice.uniform() < 0.5, -size, size)
            return tuple(signed if axis in part.axes else lift(0.0) for axis in range(self.size))
        # The angle is π(1 − u). Each sine takes the nearer end of (0, π), so that a small one keeps its digits.
        whole, first, second = (fn.sinpi(fn.minimum(a * (1 - u), (1 - a) + a * u)) for a in (lift(1.0), half, 1 - half))
        power = fn.exp(log_scale + (1 - half) / (2 * half) * fn.log(second / (wait * whole)))
        size = named("size", fn.sqrt(2 * first / whole) * power)
        return tuple(size * dice.normal() if axis in part.axes else lift(0.0) for axis in range(self.size))
