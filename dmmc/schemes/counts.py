"""Kernels for counts: x_t = Binomial(x₀, α) + Poisson(m), the survivors and the arrivals.

Given x₀ and x, let J be the mean number of arrivals and D that of first units that have died. Then
p(x − 1)/p(x) = J/m and p(x + 1)/p(x) = (m + D α/(1 − α))/(x + 1). A network's ratios tell its J and D likewise.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel, Output
from dmmc.ir.nodes import Buffer, Dice, Level, Node, Value, lift, named
from dmmc.ir.ops import Kind
from dmmc.ir.program import Pace, Program, Site
from dmmc.ir.rounds import Rounds, Variables, iterate
from dmmc.laws.counts import CountsLaw
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes import tallies
from dmmc.schemes.common import MASK, Clock, loss_outputs, on_modelled_sites, row_output
from dmmc.schemes.discrete import FIRST_NOISE, ORIGIN, X0, XT, CheckedStates, bregman
from dmmc.schemes.times import first_time, mesh, time_kernel

_TINY = 1e-300
_STEPS = 1024
# Sampling starts no later than where this share of the first units is left.
_FAINTEST = 1e-7


class _Instant(NamedTuple):
    alive: Node
    dead: Node
    arrived: Node
    birth: Node
    death: Node


class _Survivors(NamedTuple):
    """Given x₀ and x: their likeliest number, by how much their mean exceeds it, and 1 over its chance."""

    mode: Node
    excess: Node
    spread: Node
    rounds: Rounds | None


class CountsScheme:
    def __init__(self, flow: LoweredFlow, site: Site) -> None:
        self.flow, self.site, self.clock = flow, site, Clock(flow.end_time, flow.last_time)
        self.births, self.deaths = -1 in site.moves, 1 in site.moves
        self.states = CheckedStates(site.states, site.space)
        self.x0, self.x = fn.floor(self.states.x0), fn.floor(self.states.xt)
        self.out = Buffer("out", Kind.FLOAT, Level.ROW, len(site.moves))

    def kernels(self) -> list[Kernel]:
        checks = self.states.x0_checks
        return [
            self._noising("corrupt", self.x0, checks),
            self._noising("start", fn.floor(ORIGIN), ()),
            self._log_transition(),
            self._loss(),
            self._step(),
            self._kernel("natural", "Data, checked.", (row_output("origin", (X0,)),), checks, None),
        ]

    def _kernel(
        self, name: str, summary: str, outputs: tuple[Output, ...], checks: tuple[Check, ...], rounds: Rounds | None
    ) -> Kernel:
        if rounds is not None:
            message = "The counts {place} spread over more than the limit of 65,535. Use a continuous space."
            checks = (*checks, on_modelled_sites(~rounds.unfinished, "t", message))
        return Kernel(name, summary, outputs, checks, MASK, wide_rows=True, rounds=rounds)

    def _at(self, time: Node, name: str) -> _Instant:
        instant = self.flow.at(time)
        arrived, dead = (fn.maximum(value, 0.0) for value in instant.shift)
        return _Instant(
            named(f"alpha_{name}", instant.signal[0, 0], f"x_{name} = Binomial(x0, alpha) + Poisson(m)"),
            named(f"dead_{name}", dead, "1 - alpha"),
            named(f"m_{name}", arrived),
            *instant.forcing,
        )

    def _noising(self, name: str, origin: Node, checks: tuple[Check, ...]) -> Kernel:
        law = self._at(self.clock.exact, "t")
        parts = {"survivors": tallies.binomial(origin, law.alive, law.dead)} if self.deaths else {}
        parts |= {"arrivals": tallies.poisson(law.arrived)} if self.births else {}
        rounds, drawn = tallies.draws(parts, MASK, Dice())
        xt = fn.truncate(drawn.get("survivors", origin) + drawn.get("arrivals", 0.0))
        checks = (*self.clock.from_zero, *checks)
        return self._kernel(name, "Draws x_t from its law.", (row_output("xt", (xt,), (X0,)),), checks, rounds)

    def _survivors(self, law: _Instant) -> _Survivors:
        x0, x = self.x0, self.x
        if not (self.births and self.deaths):
            return _Survivors(x if self.deaths else x0, lift(0.0), lift(1.0), None)
        # One more survivor multiplies the chance by (x₀ − k)(x − k)/(odds (k + 1)), which passes 1 at this root.
        odds = named("odds", fn.minimum(law.dead * law.arrived / fn.maximum(law.alive, _TINY), 1e100))
        gap = fn.sqrt((x0 - x) * (x0 - x) + odds * (2 * (x0 + x) + odds + 4))
        root = 2 * (x0 * x - odds) / fn.maximum(x0 + x + odds + gap, _TINY)
        mode = named("mode", fn.minimum(fn.maximum(fn.floor(root) + 1, 0.0), fn.minimum(x0, x)))
        tally = tallies.Tally(mode, lift(1.0), odds, lambda k, odds: ((x0 - k) * (x - k), odds * (k + 1)))

        def advance(now: Variables) -> tuple[dict[str, Value], Node]:
            distance = now["distance"] + 1
            above, below = tallies.outward(tally, distance, now["above"], now["below"])
            sums = {"spread": now["spread"] + above + below, "moment": now["moment"] + distance * (above - below)}
            return {"distance": distance, "above": above, "below": below, **sums}, above + below > 1e-17

        first = {"distance": 0.0, "above": 1.0, "below": 1.0, "spread": 1.0, "moment": 0.0}
        rounds, final = iterate(first, MASK, advance)
        return _Survivors(mode, final["moment"] / final["spread"], final["spread"], rounds)

    def _log_transition(self) -> Kernel:
        law = self._at(self.clock.exact, "t")
        survivors = self._survivors(law)
        value = fn.log(survivors.spread)
        if self.deaths:
            value = value + tallies.log_binomial(survivors.mode, self.x0, law.alive, law.dead)
        if self.births:
            value = value + tallies.log_poisson(self.x - survivors.mode, law.arrived)
        checks = (*self.clock.from_zero, *self.states.x0_checks, *self.states.xt_checks)
        outputs = (row_output("values", (value,)),)
        return self._kernel("log_transition", "log p(x_t | x_0) per site.", outputs, checks, survivors.rounds)

    def _loss(self) -> Kernel:
        """Σ_y k(y→x) (ŝ − r + r log(r/ŝ)) over y = x ± 1. It is zero where x₀ cannot have led to x."""
        law, x0, x = self._at(self.clock.t, "t"), self.x0, self.x
        mode, excess, _, rounds = self._survivors(law)
        reached = ((x <= x0) | (law.arrived > 0)) & ((x >= x0) | (law.dead > 0))
        ratios = {
            -1: (x - mode - excess) / fn.maximum(law.arrived, _TINY),
            1: (law.arrived + law.alive / fn.maximum(law.dead, _TINY) * (x0 - mode - excess)) / (x + 1),
        }
        rates = {-1: fn.where(x > 0, law.birth, 0.0), 1: law.death * (x + 1)}
        integrand = lift(0.0)
        for column, move in enumerate(self.site.moves):
            counted = reached & (rates[move] > 0)
            term = bregman(fn.where(counted, self.out[column], 0.0), fn.where(counted, ratios[move], 1.0), 1e-200)
            integrand = integrand + rates[move] * term
        outputs = loss_outputs(named("integrand", integrand, "the incoming form"), self.out, by_column=False)
        checks = (*self.clock.after_zero, *self.states.x0_checks, *self.states.xt_checks)
        return self._kernel("loss", "The incoming form per site, and its gradient.", outputs, checks, rounds)

    def _step(self) -> Kernel:
        """Takes away who arrived after s, and brings back who died after s. It is exact where J and D are certain.

        A Poisson leap would have the same mean, but would overshoot the data's largest count.
        """
        now, then, x, dice = self._at(self.clock.t, "t"), self._at(self.clock.s, "s"), self.x, Dice()
        kept = named("kept", self.flow.between(self.clock.t, self.clock.s)[0][0, 0], "alpha_t / alpha_s")
        estimates = {move: fn.exp(self.out[column]) for column, move in enumerate(self.site.moves)}
        parts, limit = {}, float(self.site.states)

        def thinned(units: Node, chance: Node, most: Value) -> tallies.Tally:
            """A binomial with mean `units` · `chance`, of at most `most` trials."""
            trials = fn.floor(fn.minimum(units, most) + dice.uniform())
            chance = fn.minimum(fn.maximum(chance, 0.0) * fn.maximum(units / fn.maximum(most, 1.0), 1.0), 1.0)
            return tallies.binomial(trials, chance, 1 - chance)

        usable = lift(True)
        if self.births:
            arrivals = named("arrivals", fn.where(x > 0, now.arrived * estimates[-1], 0.0), "J")
            late = 1 - kept * then.arrived / fn.maximum(now.arrived, _TINY)
            usable = usable & fn.finite(arrivals)
            parts["leaving"] = thinned(fn.where(usable, arrivals, 0.0), late, x)
        if self.deaths:
            supply = (x + 1) * estimates[1]
            usable = usable & fn.finite(supply)
            supply = fn.where(usable, supply, 0.0)
            gone = fn.maximum(supply - now.arrived, 0.0) * (now.dead / fn.maximum(now.alive, _TINY))
            gone = named("gone", fn.minimum(gone, 1e200), "D")
            fall = fn.where(then.alive < 0.5, then.alive - now.alive, now.dead - then.dead)
            parts["returning"] = thinned(gone, fall / fn.maximum(now.dead, _TINY), limit)
            if self.births:
                share = fn.minimum(supply / fn.maximum(now.arrived, _TINY), 1.0)
                parts["passing"] = tallies.poisson(share * then.arrived * fn.maximum(1 - kept, 0.0))
        rounds, drawn = tallies.draws(parts, MASK, dice)
        xs = x - drawn.get("leaving", 0.0) + drawn.get("returning", 0.0) + drawn.get("passing", 0.0)
        checks = (
            *self.clock.backward,
            *self.states.xt_checks,
            on_modelled_sites(usable, "out", "The network's output {place} is not usable: it holds NaN or +inf."),
            on_modelled_sites(
                xs < limit, "out", f"The network's output {{place}} takes a count past the limit of {int(limit) - 1}."
            ),
        )
        outputs = (row_output("xs", (fn.truncate(xs),), (XT,)),)
        return self._kernel("step", "One backward step from t to s.", outputs, checks, rounds)


def counts_program(law: CountsLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    if predict not in (None, "log_ratio"):
        raise Error(f"predict={predict!r} does not apply to Counts. Use 'log_ratio' or 'potential'.")
    site = Site(site.space, states=site.states, moves=law.moves)
    flow = LoweredFlow(law.flow)
    numbers = flow.numbers
    times = mesh(flow.end_time, numbers.singular)
    alive = np.exp(numbers.at(numbers.exponent, times)[:, 0])
    arrived, dead = np.maximum(numbers.at(numbers.shift, times)[..., 0], 0).T
    noise = np.maximum.accumulate(dead + arrived)
    t_min = first_time(times, noise >= FIRST_NOISE * min(1, noise[-1]), t_min)

    # A count of N is decided between α = 1/N and 1 − 1/N, evenly in the log odds. Most steps suit N up to 1,000.
    effort = sum(
        weight * (np.log1p(noise / floor) - np.log((alive + floor) / (1 + floor)))
        for weight, floor in ((1.0, 1e-3), (0.15, 1e-6))
    )
    effort = np.maximum.accumulate(effort) + 1e-9 * times / times[-1]
    kernels = [*CountsScheme(flow, site).kernels(), time_kernel(times, effort, t_min)]
    last = max(1, np.count_nonzero(alive >= _FAINTEST))
    pace = Pace((0.0, *times[:last].tolist()), (0.0, *effort[:last].tolist()), _STEPS)
    # From 1 rather than 0, the law differs by the first unit's survival, times the Poisson law's largest mass.
    peaks = [math.exp(int(m) * math.log(max(m, _TINY)) - m - math.lgamma(int(m) + 1)) for m in arrived[:last]]
    memory = (1.0, *(alive[:last] * peaks).tolist())
    return Program(site, "log_ratio", flow.end_time, t_min, {k.name: k for k in kernels}, pace, memory)
