"""What every law offers to the derivation that displays it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import sympy as sp


class Formula(NamedTuple):
    """One displayed equation: its left side in LaTeX and in plain text, and its right side."""

    latex: str
    text: str
    value: sp.Basic


@dataclass(frozen=True)
class Statement:
    """The shape of a law, such as x_t = α x₀ + σ ε, in LaTeX and in plain text."""

    latex: str
    text: str


class Law:
    """A transition or reference law. `rule` says, in a plain sentence, which structure gave it."""

    rule: str

    def statements(self) -> list[Statement]:
        return []

    def formulas(self) -> list[Formula]:
        """The quantities that the statements mention, with parameters and schedules kept as symbols."""
        return []

    def __repr__(self) -> str:
        lines = [self.rule, *(s.text for s in self.statements())]
        return "\n".join(lines + [f"{formula.text} = {formula.value}" for formula in self.formulas()])


class Reference(Law):
    """The law q₀ from which sampling starts."""

    def __init__(self, rule: str, *statements: Statement, formulas: Iterable[Formula] = ()) -> None:
        self.rule, self._statements, self._formulas = rule, list(statements), list(formulas)

    def formulas(self) -> list[Formula]:
        return self._formulas

    def statements(self) -> list[Statement]:
        return self._statements


class Transition(Law):
    """The law of x_t given x₀. A rule is a subclass that takes a `Generator`, or raises `NoMatch`."""

    def reference(self) -> Reference:
        return Reference("None can be derived without a transition law.")


class NoMatch(Exception):
    """A rule does not apply. The message completes the sentence "No transition law is known: …"."""
