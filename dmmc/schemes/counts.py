"""Kernels for counts: x_t = Binomial(x₀, α) + Poisson(m), the survivors and the arrivals.

Given x₀ and x, let J be the mean number of arrivals and D that of first units that have died. Then
p(x − 1)/p(x) = J/m and p(x + 1)/p(x) = (m + D α/(1 − α))/(x + 1). A network's ratios tell its J and D likewise.
"""

from __future__ import annotations

from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel, Output
from dmmc.ir.nodes import Buffer, Dice, Level, Node, Value, lift, named
from dmmc.ir.ops import Kind
from dmmc.ir.program import Site
from dmmc.ir.rounds import Rounds, Variables, iterate
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes import tallies
from dmmc.schemes.common import MASK, Clock, loss_outputs, on_modelled_sites, row_output
from dmmc.schemes.discrete import ORIGIN, X0, CheckedStates, bregman

TINY = 1e-300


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
            self.kernel("natural", "Data, checked.", (row_output("origin", (X0,)),), checks, None),
        ]

    def kernel(
        self, name: str, summary: str, outputs: tuple[Output, ...], checks: tuple[Check, ...], rounds: Rounds | None
    ) -> Kernel:
        if rounds is not None:
            message = "The counts {place} spread over more than the limit of 65,535. Use a continuous space."
            checks = (*checks, on_modelled_sites(~rounds.unfinished, "t", message))
        return Kernel(name, summary, outputs, checks, MASK, wide_rows=True, rounds=rounds)

    def at(self, time: Node, name: str) -> _Instant:
        instant = self.flow.at(time)
        arrived, dead = (fn.maximum(value, 0.0) for value in instant.shift)
        return _Instant(
            named(f"alpha_{name}", instant.signal[0, 0], f"x_{name} = Binomial(x0, alpha) + Poisson(m)"),
            named(f"dead_{name}", dead, "1 - alpha"),
            named(f"m_{name}", arrived),
            *instant.forcing,
        )

    def noised(self, origin: Node, alive: Node, dead: Node, arrived: Node) -> tuple[Rounds, Node]:
        """A draw of Binomial(`origin`, `alive`) + Poisson(`arrived`)."""
        parts = {"survivors": tallies.binomial(origin, alive, dead)} if self.deaths else {}
        parts |= {"arrivals": tallies.poisson(arrived)} if self.births else {}
        rounds, drawn = tallies.draws(parts, MASK, Dice())
        return rounds, fn.truncate(drawn.get("survivors", origin) + drawn.get("arrivals", 0.0))

    def _noising(self, name: str, origin: Node, checks: tuple[Check, ...]) -> Kernel:
        law = self.at(self.clock.exact, "t")
        rounds, xt = self.noised(origin, law.alive, law.dead, law.arrived)
        checks = (*self.clock.from_zero, *checks)
        return self.kernel(name, "Draws x_t from its law.", (row_output("xt", (xt,), (X0,)),), checks, rounds)

    def _survivors(self, law: _Instant) -> _Survivors:
        x0, x = self.x0, self.x
        if not (self.births and self.deaths):
            return _Survivors(x if self.deaths else x0, lift(0.0), lift(1.0), None)
        # One more survivor multiplies the chance by (x₀ − k)(x − k)/(odds (k + 1)), which passes 1 at this root.
        odds = named("odds", fn.minimum(law.dead * law.arrived / fn.maximum(law.alive, TINY), 1e100))
        gap = fn.sqrt((x0 - x) * (x0 - x) + odds * (2 * (x0 + x) + odds + 4))
        root = 2 * (x0 * x - odds) / fn.maximum(x0 + x + odds + gap, TINY)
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
        law = self.at(self.clock.exact, "t")
        survivors = self._survivors(law)
        value = fn.log(survivors.spread)
        if self.deaths:
            value = value + tallies.log_binomial(survivors.mode, self.x0, law.alive, law.dead)
        if self.births:
            value = value + tallies.log_poisson(self.x - survivors.mode, law.arrived)
        checks = (*self.clock.from_zero, *self.states.x0_checks, *self.states.xt_checks)
        outputs = (row_output("values", (value,)),)
        return self.kernel("log_transition", "log p(x_t | x_0) per site.", outputs, checks, survivors.rounds)

    def _loss(self) -> Kernel:
        """Σ_y k(y→x) (ŝ − r + r log(r/ŝ)) over y = x ± 1. It is zero where x₀ cannot have led to x."""
        law, x0, x = self.at(self.clock.t, "t"), self.x0, self.x
        mode, excess, _, rounds = self._survivors(law)
        reached = ((x <= x0) | (law.arrived > 0)) & ((x >= x0) | (law.dead > 0))
        ratios = {
            -1: (x - mode - excess) / fn.maximum(law.arrived, TINY),
            1: (law.arrived + law.alive / fn.maximum(law.dead, TINY) * (x0 - mode - excess)) / (x + 1),
        }
        rates = {-1: fn.where(x > 0, law.birth, 0.0), 1: law.death * (x + 1)}
        integrand = lift(0.0)
        for column, move in enumerate(self.site.moves):
            counted = reached & (rates[move] > 0)
            term = bregman(fn.where(counted, self.out[column], 0.0), fn.where(counted, ratios[move], 1.0), 1e-200)
            integrand = integrand + rates[move] * term
        outputs = loss_outputs(named("integrand", integrand, "the incoming form"), self.out, by_column=False)
        checks = (*self.clock.after_zero, *self.states.x0_checks, *self.states.xt_checks)
        return self.kernel("loss", "The incoming form per site, and its gradient.", outputs, checks, rounds)
