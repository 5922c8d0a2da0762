"""Gamma, non-central gamma and Dirichlet draws, as loops that can share one kernel's rounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Dice, Node, Value, lift
from dmmc.ir.rounds import Rounds, Variables, iterate


class Loop(NamedTuple):
    """`advance` gives new values, and whether to go on. It must leave its results alone once it is done."""

    first: Mapping[str, Value]
    advance: Callable[[Variables], tuple[Mapping[str, Value], Node]]
    result: Callable[[Variables], Vector]


def together(loops: Sequence[Loop], begin: Node) -> tuple[Rounds, list[Vector]]:
    """Runs the loops side by side until all are done."""

    def own(k: int, variables: Variables) -> Variables:
        return {name: variables[f"{name}_{k}"] for name in loops[k].first}

    def numbered(parts: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
        return {f"{name}_{k}": value for k, part in enumerate(parts) for name, value in part.items()}

    def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
        changes, flags = zip(*(loop.advance(own(k, now)) for k, loop in enumerate(loops)), strict=True)
        return numbered(changes), fn.some(flags)

    rounds, final = iterate(numbered([loop.first for loop in loops]), begin, advance)
    return rounds, [loop.result(own(k, final)) for k, loop in enumerate(loops)]


def _attempt(shape: Node, dice: Dice) -> tuple[Node, Node]:
    """Marsaglia and Tsang's candidate for a shape of at least 1, and whether it is accepted."""
    z, centre = dice.normal(), shape - 1 / 3
    lean = z / fn.sqrt(9 * centre)
    root = fn.where(lean > -1, 1 + lean, 1.0)
    loss = centre * fn.expm1mx(3 * fn.log1p(fn.where(lean > -1, lean, 0.0)))
    return centre * root * root * root, (lean > -1) & (fn.log(dice.uniform()) < 0.5 * z * z - loss)


def noncentral_gamma(shape: Node, centre: Node, dice: Dice) -> Loop:
    """The logarithm of Gamma(`shape` + Poisson(`centre`)), for any positive shape.

    If the Poisson process has a first arrival, what is left is a shifted normal squared plus Gamma(shape + ½).
    """

    def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
        value, accepted = _attempt(fn.where(now["rest"] > 0, shape + 1.5, shape + 1), dice)
        drawn = fn.where((now["drawn"] > 0) | ~accepted, now["drawn"], value)
        return {"drawn": drawn}, ~accepted & ~(now["drawn"] > 0)

    def result(final: Variables) -> Vector:
        arrived = final["rest"] > 0
        lowered = fn.log(final["drawn"]) + fn.log(dice.uniform()) / fn.where(arrived, shape + 0.5, shape)
        shifted = 0.5**0.5 * dice.normal() + fn.sqrt(fn.maximum(final["rest"], 1e-300))
        return (fn.where(arrived, fn.log(fn.exp(lowered) + shifted * shifted), lowered),)

    return Loop({"drawn": 0.0, "rest": centre + fn.log(dice.uniform())}, advance, result)


def dirichlet_mixture(weights: Vector, count: Node, shares: Vector, dice: Dice) -> Loop:
    """The logarithms of Gamma(`weights` + Multinomial(`count`, `shares`)), one entry after another.

    A binomial counts the uniforms below p. Drawing the one whose rank is near np, which has a beta law, settles all on
    one side of it and takes the square root of what is left to count. So a few rounds serve for any n.
    """
    size = len(shares)
    tails = [fn.total(shares[i:]) for i in range(size)]
    chances = [share / fn.maximum(tail, 1e-300) for share, tail in zip(shares, tails, strict=True)]

    def entry(values: Sequence[Node], index: Node) -> Node:
        found = values[-1]
        for i in reversed(range(len(values) - 1)):
            found = fn.where(index <= i, values[i], found)
        return found

    def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
        n, p, below, index = now["n"], now["p"], now["below"], now["index"]
        rank, shape = fn.maximum(fn.minimum(fn.floor(n * p + 0.5), n), 1.0), entry(weights, index) + below
        left, accepted = _attempt(fn.where(n > 0, rank, shape + 1), dice)
        right, also = _attempt(fn.maximum(n + 1 - rank, 1.0), dice)
        pivot, splits, ends = left / (left + right), (n > 0) & accepted & also, ~(n > 0) & accepted
        under, pool, last = pivot <= p, now["pool"] - below, index >= size - 2
        changed = {
            "n": fn.where(splits, fn.where(under, n - rank, rank - 1), fn.where(ends & ~last, pool, n)),
            "p": fn.where(
                splits,
                fn.where(under, p - pivot, p) / fn.where(under, 1 - pivot, pivot),
                fn.where(ends, entry(chances[1:], index), p),
            ),
            "below": fn.where(splits & under, below + rank, fn.where(ends, fn.where(last, pool, 0.0), below)),
            "pool": fn.where(ends, pool, now["pool"]),
            "index": fn.where(ends, index + 1, index),
        }
        value = fn.log(left) + fn.log(dice.uniform()) / shape
        changed |= {f"log{i}": fn.where(ends & fn.equal(index, i), value, now[f"log{i}"]) for i in range(size)}
        return changed, changed["index"] < size

    first = {"n": count, "p": chances[0], "below": lift(0.0), "pool": count, "index": lift(0.0)}
    logs = [f"log{i}" for i in range(size)]
    return Loop(first | dict.fromkeys(logs, lift(0.0)), advance, lambda final: tuple(final[name] for name in logs))


def normalised(logs: Vector) -> Vector:
    peak = logs[0]
    for entry in logs[1:]:
        peak = fn.maximum(entry, peak)
    masses = [fn.exp(entry - peak) for entry in logs]
    scale = 1 / fn.total(masses)
    return tuple(mass * scale for mass in masses)
