"""State spaces. A space describes one site: a pixel, a token, a small vector."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any

import sympy as sp

from dmmc.errors import Error
from dmmc.language.columns import column
from dmmc.language.exact import expression
from dmmc.language.symbols import Coordinate, positive_number, with_values

MAX_DIMENSION = 1024
MAX_STATES = 2**24
MAX_COUNT = 2**31 - 1


def _integer(value: Any, name: str, lowest: int, highest: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not lowest <= number <= highest:
        raise Error(f"{name} must be an integer from {lowest} to the limit of {highest}, not {value!r}.")
    return number


class Space:
    """`x` is the state, `y` a jump's target and `x0` the start: symbols, or columns of `d` symbols.

    `xs`, `ys` and `x0s` hold the same symbols as tuples, with one entry on a scalar space.
    """

    def __init__(self, d: int | None, **assumptions: bool) -> None:
        self.d = d

        def coordinates(stem: str) -> tuple[Coordinate, ...]:
            names = [stem] if d is None else [f"{stem}_{i + 1}" for i in range(d)]
            return tuple(Coordinate(name, **assumptions) for name in names)

        self.xs, self.ys, self.x0s = map(coordinates, ("x", "y", "x0"))
        self.x, self.y, self.x0 = (
            symbols[0] if d is None else column(symbols) for symbols in (self.xs, self.ys, self.x0s)
        )

    @property
    def free_xs(self) -> tuple[Coordinate, ...]:
        """The coordinates that can vary independently."""
        return self.xs

    def in_free_coordinates(self, expr: Any) -> Any:
        return expr


class Continuous(Space):
    """A box in `d` dimensions; every coordinate lies between `lower` and `upper`."""

    lower: sp.Expr = -sp.oo
    upper: sp.Expr = sp.oo
    period: sp.Expr = sp.S.Zero

    def __init__(self, d: int | None = None) -> None:
        if d is not None:
            d = _integer(d, "The site dimension d", 1, MAX_DIMENSION)
        super().__init__(d, **{"positive" if self.lower >= 0 else "real": True})

    def scalar(self) -> Continuous:
        """The space of one coordinate."""
        space = copy.copy(self)
        Continuous.__init__(space)
        return space

    @property
    def is_bounded(self) -> bool:
        return bool(self.upper.is_finite)

    @property
    def is_orthant(self) -> bool:
        return self.lower == 0 and not self.is_bounded

    @property
    def neutral(self) -> sp.Expr:
        """Each coordinate of a state that is far from every wall."""
        return (self.lower + self.upper) / 2 if self.is_bounded else sp.Integer(self.is_orthant)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.d or ''})"


class Real(Continuous):
    """A real number or, with `d`, a vector of them."""


class Positive(Continuous):
    """A positive number or, with `d`, a point of the positive orthant."""

    lower = sp.S.Zero


class Interval(Continuous):
    """A number from `lo` to `hi` or, with `d`, a vector of them. Its walls reflect, and data may lie on them."""

    def __init__(self, lo: Any, hi: Any, d: int | None = None) -> None:
        fix = "For an unbounded range use dmmc.Real or dmmc.Positive."
        try:
            self.lower, self.upper = (with_values(expression(end, "An end of an Interval")) for end in (lo, hi))
        except Error as error:
            raise Error(f"{error} {fix}") from None
        if not (all(end.is_number and end.is_real for end in (self.lower, self.upper)) and self.lower < self.upper):
            raise Error(f"An Interval needs finite numbers with lo < hi, not lo = {lo} and hi = {hi}. {fix}")
        super().__init__(d)

    def __repr__(self) -> str:
        return f"Interval({self.lower}, {self.upper}{f', {self.d}' * bool(self.d)})"


class Simplex(Continuous):
    """`d` probabilities. Terms and data have `d` entries, and derivatives are taken in the first `d` − 1."""

    lower, upper = sp.S.Zero, sp.S.One

    def __init__(self, d: int) -> None:
        super().__init__(_integer(d, "The number of probabilities d", 2, MAX_DIMENSION))

    @property
    def neutral(self) -> sp.Expr:
        return sp.Rational(1, len(self.xs))

    @property
    def free_xs(self) -> tuple[Coordinate, ...]:
        return self.xs[:-1]

    def in_free_coordinates(self, expr: Any) -> Any:
        return expr.subs(self.xs[-1], 1 - sp.Add(*self.free_xs))


class Torus(Continuous):
    """A number in [0, period) or, with `d`, a vector of them. A jump's y − x is its displacement before wrapping.

    Functions on it are periodic functions on the whole line, so it has no walls.
    """

    def __init__(self, d: int | None = None, period: Any = 1) -> None:
        super().__init__(d)
        self.period = positive_number(period, "period")

    def __repr__(self) -> str:
        return f"Torus({', '.join([str(self.d)] * bool(self.d) + [f'period={self.period}'] * (self.period != 1))})"


class Discrete(Space):
    """One of the `n` integers from 0 up, where `n` may be infinite."""

    n: Any

    def __init__(self) -> None:
        super().__init__(None, integer=True, nonnegative=True)


class Counts(Discrete):
    """One of 0, 1, 2, …"""

    n = sp.oo

    def __repr__(self) -> str:
        return "Counts()"


class Finite(Discrete):
    """One of the states 0 … n−1. `reserved` lists those that are never data, such as a mask."""

    def __init__(self, n: int, reserved: Iterable[int] | None = None) -> None:
        super().__init__()
        self.n: int = _integer(n, "The number of states n", 2, MAX_STATES)
        self.reserved: tuple[int, ...] | None = None
        if reserved is not None:
            if isinstance(reserved, str) or not isinstance(reserved, Iterable):
                raise Error(f"reserved must be a list of states, such as [{self.n - 1}], not {reserved!r}.")
            self.reserved = tuple(sorted({_integer(s, "A reserved state", 0, self.n - 1) for s in reserved}))
            if len(self.reserved) == self.n:
                raise Error("reserved lists every state; leave at least one for the data.")

    def __repr__(self) -> str:
        reserved = "" if self.reserved is None else f", reserved={list(self.reserved)}"
        return f"Finite({self.n}{reserved})"
