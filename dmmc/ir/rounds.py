"""Iteration within a kernel: each row updates a few variables, round after round, until it is done."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dmmc.ir.functions import where
from dmmc.ir.nodes import Level, Node, Value, lift, make

# A round's number goes into the upper bits of each random stream's 31.
STREAMS_PER_ROUND = 2**15
MAX_ROUNDS = 2**16 - 1

Variables = Mapping[str, Node]


@dataclass(frozen=True, eq=False)
class Rounds:
    """`variables` start at `first`, and take their `updated` values while the last of them is true.

    Random numbers in `updated` are drawn anew in each round. Elsewhere in the kernel a variable has its final value.
    """

    variables: tuple[Node, ...]
    first: tuple[Node, ...]
    updated: tuple[Node, ...]

    @property
    def unfinished(self) -> Node:
        """True of a row that is still not done after `MAX_ROUNDS`."""
        return self.variables[-1]

    def roots(self) -> list[Node]:
        return [*self.variables, *self.first, *self.updated]

    def mapped(self, image: Callable[[Node], Any]) -> Rounds:
        return Rounds(*(tuple(map(image, part)) for part in (self.variables, self.first, self.updated)))


def iterate(
    first: Mapping[str, Value], begin: Value, advance: Callable[[Variables], tuple[Mapping[str, Value], Node]]
) -> tuple[Rounds, Variables]:
    """Rows where `begin` holds repeat `advance`, which gives new values and whether to go on. Returns the variables."""
    starts = {name: lift(value) for name, value in [*first.items(), ("going", begin)]}
    variables = {name: make("carried", (), name, value.kind, Level.ROW) for name, value in starts.items()}
    changed, again = advance(variables)
    going = variables["going"]
    updated = [where(going, changed.get(name, variables[name]), variables[name]) for name in first]
    return Rounds(tuple(variables.values()), tuple(starts.values()), (*updated, going & again)), variables
