"""Binomial and Poisson laws in the IR: their masses, and exact draws that walk outward from the mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.nodes import Dice, Node, Value, lift, table
from dmmc.ir.rounds import Rounds, Variables, iterate

_TABULATED = 256
_LOG_FACTORIALS = table("log_factorials", (math.lgamma(k + 1) for k in range(_TABULATED)))
_TINY = 1e-300


class Tally(NamedTuple):
    """A law on the counts: its mode, the mass there, and a parameter.

    `growth` takes k and the parameter to p(k + 1)/p(k), as a numerator and a denominator.
    """

    mode: Node
    peak: Node
    parameter: Node
    growth: Callable[[Node, Node], tuple[Node, Node]]


def _log_factorial(k: Node) -> Node:
    """A table and a short series make a kernel a fraction as long as the general log Γ does."""
    small = (k >= 0) & (k < _TABULATED)
    z = fn.where(small, 1.0, k + 1)
    series = (z - 0.5) * fn.log(z) - z + 0.5 * math.log(2 * math.pi) + (1 / 12 - 1 / (360 * z * z)) / z
    return fn.where(small, _LOG_FACTORIALS[fn.truncate(fn.where(small, k, 0.0))], series)


def _log_power(base: Node, count: Node) -> Node:
    return fn.where(count > 0, count * fn.log(base), 0.0)


def log_binomial(k: Node, n: Node, chance: Node, rest: Node) -> Node:
    """`rest` is 1 − `chance`, given apart so that each keeps its digits when small."""
    ways = _log_factorial(n) - _log_factorial(n - k) - _log_factorial(k)
    return fn.where((k >= 0) & (k <= n), ways + _log_power(chance, k) + _log_power(rest, n - k), -math.inf)


def log_poisson(k: Node, mean: Node) -> Node:
    return fn.where(k >= 0, _log_power(mean, k) - mean - _log_factorial(k), -math.inf)


def binomial(n: Node, chance: Node, rest: Node) -> Tally:
    mode = fn.minimum(fn.floor((n + 1) * chance), n)
    peak = fn.exp(log_binomial(mode, n, chance, rest))
    return Tally(mode, peak, n, lambda k, n: ((n - k) * chance, (k + 1) * rest))


def poisson(mean: Node) -> Tally:
    mode = fn.floor(mean)
    return Tally(mode, fn.exp(log_poisson(mode, mean)), mean, lambda k, mean: (mean, k + 1))


def outward(tally: Tally, distance: Node, above: Node, below: Node) -> tuple[Node, Node]:
    """The masses at `distance` above and below the mode, from those one nearer. Past either end they are zero."""
    up, over = tally.growth(tally.mode + distance - 1, tally.parameter)
    under, down = tally.growth(tally.mode - distance, tally.parameter)
    return above * up / fn.maximum(over, _TINY), below * down / fn.maximum(under, _TINY)


def draws(tallies: Mapping[str, Tally], active: Node, dice: Dice) -> tuple[Rounds, dict[str, Node]]:
    """One draw from each law, by inversion. The number of rounds is of the order of the law's deviation."""
    first: dict[str, Value] = {"distance": 0.0}
    for name, tally in tallies.items():
        first |= {name: tally.mode, f"{name}_left": dice.uniform() - tally.peak}
        first |= {f"{name}_above": tally.peak, f"{name}_below": tally.peak}
        # These may be random themselves, and unless carried would be drawn anew in each round.
        first |= {f"{name}_mode": tally.mode, f"{name}_parameter": tally.parameter}

    def advance(now: Variables) -> tuple[dict[str, Value], Node]:
        distance, again = now["distance"] + 1, lift(False)
        changed: dict[str, Value] = {"distance": distance}
        for name, given in tallies.items():
            tally, left = (
                given._replace(mode=now[f"{name}_mode"], parameter=now[f"{name}_parameter"]),
                now[f"{name}_left"],
            )
            above, below = outward(tally, distance, now[f"{name}_above"], now[f"{name}_below"])
            rest = left - above - below
            found = tally.mode + fn.where(left <= above, distance, -distance)
            changed |= {name: fn.where((left > 0) & (rest <= 0), found, now[name]), f"{name}_left": rest}
            changed |= {f"{name}_above": above, f"{name}_below": below}
            # Rounding may leave the masses short of 1, and that much then goes to the mode.
            again = again | ((rest > 0) & (above + below > 1e-18))
        return changed, again

    rounds, final = iterate(first, active, advance)
    return rounds, {name: final[name] for name in tallies}
