"""The steps of a chain on counts, in terms of J, the arrivals among x, and D, the first units that have died."""

from __future__ import annotations

from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.nodes import Buffer, Dice, Level, Node, Value, lift, named
from dmmc.ir.ops import Kind
from dmmc.ir.rounds import Rounds
from dmmc.schemes import tallies
from dmmc.schemes.common import MASK, on_modelled_sites, row_output
from dmmc.schemes.counts import TINY, CountsScheme
from dmmc.schemes.discrete import LEAD, SEEN, XT

_DOWN, _UP = -1, 1
_PARTS = {_DOWN: "leaving", _UP: "returning"}
# By backward move: J for a move down, and for a move up the supply, (x + 1) φ(x + 1)/φ(x) = m + D α/(1 − α).
_Estimates = dict[int, Node]


class _Thinning(NamedTuple):
    """A binomial with mean `units` · `chance`, of at most `most` trials. Their number is rounded at random."""

    units: Node
    chance: Node
    most: Value

    def tally(self, dice: Dice) -> tallies.Tally:
        trials = fn.floor(fn.minimum(self.units, self.most) + dice.uniform())
        chance = self._chance_per_trial()
        return tallies.binomial(trials, chance, 1 - chance)

    def left(self, drawn: Node) -> Node:
        """The mean number of units that remain. The draw tells something of which way the trials were rounded."""
        trials = fn.minimum(self.units, self.most)
        fewer = fn.floor(trials)
        up = (trials - fewer) * (fewer + 1) * (1 - self._chance_per_trial())
        down = (1 - trials + fewer) * fn.maximum(fewer + 1 - drawn, 0.0)
        return (fewer + fn.where(down > 0, up / (up + down), 1.0) - drawn) * self._units_per_trial()

    def _units_per_trial(self) -> Node:
        return fn.maximum(self.units / fn.maximum(self.most, 1.0), 1.0)

    def _chance_per_trial(self) -> Node:
        return fn.minimum(fn.maximum(self.chance, 0.0) * self._units_per_trial(), 1.0)


class CountSteps:
    def __init__(self, counts: CountsScheme) -> None:
        self.counts, self.x, self.moves, clock = counts, counts.x, counts.site.moves, counts.clock
        self.now, self.then, self.width = counts.at(clock.t, "t"), counts.at(clock.s, "s"), clock.t - clock.s
        self.kept = named("kept", counts.flow.between(clock.t, clock.s)[0][0, 0], "alpha_t / alpha_s")
        ratios = {move: fn.exp(counts.out[column]) for column, move in enumerate(self.moves)}
        found = {
            move: (self.x + 1) * ratio if move == _UP else fn.where(self.x > 0, self.now.arrived * ratio, 0.0)
            for move, ratio in ratios.items()
        }
        self.usable = fn.every(map(fn.finite, found.values()))
        self.estimates = {
            move: named("supply" if move == _UP else "arrivals", fn.where(self.usable, value, 0.0))
            for move, value in found.items()
        }

    def kernels(self) -> list[Kernel]:
        step = self._backward("step", "One backward step from t to s.", *self._draws(self.estimates))
        return [step, self._multistep(), self._leap(), self._forward()]

    def _draws(self, estimates: _Estimates) -> tuple[Rounds, dict[str, Node]]:
        """Takes away who arrived after s, and brings back who died after s. It is exact where J and D are certain.

        A Poisson leap would have the same mean, but would overshoot the data's largest count.
        """
        dice = Dice()
        parts = {name: thinning.tally(dice) for name, thinning in self._thinnings(estimates).items()}
        if len(estimates) == 2:
            parts["passing"] = tallies.poisson(self._newcomers(estimates) * fn.maximum(1 - self.kept, 0.0))
        return tallies.draws(parts, MASK, dice)

    def _thinnings(self, estimates: _Estimates) -> dict[str, _Thinning]:
        now, then, parts = self.now, self.then, {}
        if _DOWN in estimates:
            late = 1 - self.kept * then.arrived / fn.maximum(now.arrived, TINY)
            parts["leaving"] = _Thinning(estimates[_DOWN], late, self.x)
        if _UP in estimates:
            gone = fn.maximum(estimates[_UP] - now.arrived, 0.0) * (now.dead / fn.maximum(now.alive, TINY))
            gone = named("gone", fn.minimum(gone, 1e200), "D")
            fall = fn.where(then.alive < 0.5, then.alive - now.alive, now.dead - then.dead)
            parts["returning"] = _Thinning(gone, fall / fn.maximum(now.dead, TINY), float(self.counts.site.states))
        return parts

    def _newcomers(self, estimates: _Estimates) -> Node:
        """The part of the supply at s that is due to arrivals: m, unless the network allows less."""
        return fn.minimum(estimates[_UP] / fn.maximum(self.now.arrived, TINY), 1.0) * self.then.arrived

    def _multistep(self) -> Kernel:
        """Extrapolates from what the last step "expected" the estimates to be here, if it left the state as it is."""
        expected = Buffer("expected", Kind.FLOAT, Level.ROW, len(self.moves))
        thinnings, extrapolated = self._thinnings(self.estimates), {}
        for column, (move, estimate) in enumerate(self.estimates.items()):
            # An overshoot may be for good, so a step extrapolates the less, the less it leaves to later ones.
            lead = LEAD * fn.maximum(1 - thinnings[_PARTS[move]].chance, 0.0)
            change = fn.where(fn.equal(SEEN, XT) & fn.finite(expected[column]), estimate - expected[column], 0.0)
            extrapolated[move] = fn.maximum(estimate + lead * change, 0.0)
        if _DOWN in extrapolated:
            extrapolated[_DOWN] = fn.where(self.x > 0, extrapolated[_DOWN], 0.0)
        rounds, drawn = self._draws(extrapolated)

        left = {name: thinning.left(drawn[name]) for name, thinning in thinnings.items()}
        carried = [left["leaving"] + drawn.get("passing", 0.0)] if "leaving" in left else []
        if "returning" in left:
            odds = self.then.alive / fn.maximum(self.then.dead, TINY)
            carried.append(self._newcomers(self.estimates) + left["returning"] * odds)
        summary = "One backward step, by the last two outputs."
        return self._backward("multistep", summary, rounds, drawn, row_output("carried", tuple(carried)))

    def _leap(self) -> Kernel:
        """Each move is made a Poisson number of times, since a large count needs many jumps in any step."""
        rates = {_DOWN: self.now.birth / fn.maximum(self.now.arrived, TINY), _UP: self.now.death}
        means = {_PARTS[move]: self.width * rates[move] * estimate for move, estimate in self.estimates.items()}
        # A mean past the limit on counts fails its check anyway, and would only take longer to draw.
        parts = {name: tallies.poisson(fn.minimum(mean, 2.0 * self.counts.site.states)) for name, mean in means.items()}
        rounds, drawn = tallies.draws(parts, MASK, Dice())
        if "leaving" in drawn:
            drawn["leaving"] = fn.minimum(drawn["leaving"], self.x + drawn.get("returning", 0.0))
        return self._backward("leap", "Euler's step on the backward rates.", rounds, drawn)

    def _forward(self) -> Kernel:
        counts, kept = self.counts, fn.minimum(self.kept, 1.0)
        gained = fn.maximum(self.now.arrived - kept * self.then.arrived, 0.0)
        rounds, xs = counts.noised(self.x, kept, 1 - kept, gained)
        checks = (*counts.clock.backward, *counts.states.xt_checks)
        outputs = (row_output("xs", (xs,), (XT,)),)
        return counts.kernel("forward", "The forward process from s to t.", outputs, checks, rounds)

    def _backward(self, name: str, summary: str, rounds: Rounds, drawn: dict[str, Node], *more: Output) -> Kernel:
        counts, limit, zero = self.counts, self.counts.site.states, lift(0.0)
        xs = self.x - drawn.get("leaving", zero) + drawn.get("returning", zero) + drawn.get("passing", zero)
        too_large = f"The network's output {{place}} takes a count past the limit of {limit - 1}."
        checks = (
            *counts.clock.backward,
            *counts.states.xt_checks,
            on_modelled_sites(self.usable, "out", "The network's output {place} is not usable: it holds NaN or +inf."),
            on_modelled_sites(xs < limit, "out", too_large),
        )
        return counts.kernel(name, summary, (row_output("xs", (fn.truncate(xs),), (XT,)), *more), checks, rounds)
