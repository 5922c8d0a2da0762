"""The atoms of a declaration: coordinates, time, parameters, named schedules and tables."""

from __future__ import annotations

import hashlib
import operator
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import expression


class Coordinate(sp.Symbol):
    """A symbol that dmmc owns. Its class keeps it apart from a user's `Symbol` of the same name."""

    __slots__ = ()


t = Coordinate("t", positive=True)
_SCHEDULE_TIME = Coordinate("τ", positive=True)


def _checked_name(name: Any, owner: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise Error(f"A {owner}'s name must be a non-empty string, not {name!r}.")
    return name


class Parameter(sp.Symbol):
    """A symbol that has a value. It stays a symbol in the formulas.

    A value that depends on `dmmc.t` names a schedule: `Parameter("beta", 0.1 + 19.9 * t)` shows as β(t).
    """

    __slots__ = ("value",)
    value: sp.Expr

    def __new__(cls, name: str, value: Any) -> Any:
        label = f"Parameter {_checked_name(name, 'Parameter')!r}"
        value = expression(value, label)
        strays = [s for s in value.free_symbols if s != t and not isinstance(s, Parameter)]
        if strays:
            raise Error(
                f"{label} depends on {min(map(str, strays))}; its value must be a number, "
                "or an expression in dmmc.t and other parameters."
            )
        if value.has(t):
            return Schedule(sp.core.symbol.Str(name), sp.Lambda(_SCHEDULE_TIME, value.subs(t, _SCHEDULE_TIME)), t)
        number = with_values(value).evalf()
        if not (number.is_Number and number.is_finite):
            raise Error(f"{label} has the value {value}, which is not a real, finite number.")
        sign = {"positive": True} if number > 0 else {"negative": True} if number < 0 else {"real": True}
        parameter = sp.Symbol.__xnew__(cls, name, **sign)
        parameter.value = with_values(value)
        return parameter

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.value), {}

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.value)

    def _eval_evalf(self, prec: int) -> sp.Expr:
        return self.value._evalf(prec)


class Schedule(sp.Expr):
    """A named function of time, or its derivative of some order. `doit` writes out its definition."""

    is_commutative = True
    is_real = True

    def __new__(cls, name: sp.Basic, definition: sp.Lambda, time: sp.Expr, order: int = 0) -> Any:
        return sp.Expr.__new__(cls, name, definition, sp.S(time), sp.S(order))

    @property
    def name(self) -> str:
        return str(self.args[0].name)

    @property
    def time(self) -> sp.Expr:
        return self.args[2]

    @property
    def order(self) -> int:
        return int(self.args[3])

    def written_out(self) -> sp.Expr:
        """The definition at this time; schedules that it is built from stay named."""
        definition = self.args[1]
        return definition.expr.diff((definition.variables[0], self.order)).subs(definition.variables[0], self.time)

    def doit(self, **hints: Any) -> sp.Expr:
        return self.written_out().doit(**hints)

    def _eval_evalf(self, prec: int) -> sp.Expr | None:
        return self.written_out()._evalf(prec) if self.time.is_number else None

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        if not self.time.has(symbol):
            return self.func(self.args[0], self.args[1], self.time, self.order).doit().diff(symbol)
        return self.func(*self.args[:3], self.order + 1) * self.time.diff(symbol)

    def _sympystr(self, printer: Any) -> str:
        return f"{self.name}{'′' * self.order}({printer.doprint(self.time)})"

    def _latex(self, printer: Any) -> str:
        name = printer._print(sp.Symbol(self.name)) + "'" * self.order
        return rf"{name}\left({printer._print(self.time)}\right)"


class Table(sp.Atom):
    """Numbers in an expression: `Table("pi", array)[E.y]` or `Table("Q", array)[E.x, E.y]`."""

    __slots__ = ("_digest", "array", "name")
    _iterable = False
    name: str
    array: np.ndarray
    _digest: str

    def __new__(cls, name: str, array: Any) -> Any:
        label = f"Table {_checked_name(name, 'Table')!r}"
        try:
            given = np.asarray(array.tolist() if hasattr(array, "tolist") else array)
            if given.dtype.kind not in "biufO":
                raise TypeError(f"its entries are of type {given.dtype}")
            values = given.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise Error(f"{label} must be a rectangular array of real numbers: {error}.") from None
        if values.ndim not in (1, 2) or not values.size:
            raise Error(f"{label} must be a non-empty vector or matrix, not of shape {values.shape}.")
        if not np.isfinite(values).all():
            raise Error(f"{label} is not finite at index {np.argwhere(~np.isfinite(values))[0].tolist()}.")
        values.flags.writeable = False
        table = sp.Atom.__new__(cls)
        table.name, table.array = name, values
        table._digest = f"{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.array

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self._digest

    def __getitem__(self, indices: Any) -> sp.Expr:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) != self.array.ndim:
            raise Error(
                f"Table {self.name!r} has shape {self.array.shape}, so it takes {self.array.ndim} "
                f"indices, not {len(indices)}."
            )
        return Entry(self, *(expression(index, f"An index of Table {self.name!r}") for index in indices))

    def _sympystr(self, printer: Any) -> str:
        return self.name


class Entry(sp.Expr):
    """One entry of a `Table`. It becomes a number once its indices are integers within the table."""

    is_commutative = True
    is_real = True

    def __new__(cls, table: Table, *indices: sp.Expr) -> Any:
        indices = tuple(map(sp.S, indices))
        if all(i.is_Integer and 0 <= i < size for i, size in zip(indices, table.array.shape, strict=True)):
            return expression(table.array[tuple(map(operator.index, indices))], table.name)
        return sp.Expr.__new__(cls, table, *indices)

    @property
    def table(self) -> Table:
        return self.args[0]

    @property
    def indices(self) -> tuple[sp.Expr, ...]:
        return self.args[1:]

    def _sympystr(self, printer: Any) -> str:
        return f"{self.table.name}[{', '.join(map(printer.doprint, self.indices))}]"

    def _latex(self, printer: Any) -> str:
        name = printer._print(sp.Symbol(self.table.name))
        return rf"{name}\left({', '.join(map(printer._print, self.indices))}\right)"


class Slot(sp.Expr):
    """`Slot(table, value)` is the last index at which a rising table is at most `value`, or else 0."""

    is_commutative = True
    is_integer = True

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        return sp.S.Zero


def written_out(expr: Any) -> Any:
    """`expr` with every named schedule replaced by its definition."""
    while schedules := expr.atoms(Schedule):
        expr = expr.xreplace({schedule: schedule.written_out() for schedule in schedules})
    return expr


def with_values(expr: Any) -> Any:
    """`expr` with schedules written out and every parameter replaced by its value."""
    expr = written_out(expr)
    return expr.xreplace({parameter: parameter.value for parameter in expr.atoms(Parameter)})


def positive_number(value: Any, name: str) -> sp.Expr:
    """An exact constant, which may hold parameters."""
    constant = expression(value, name)
    number = with_values(constant)
    if not (number.is_number and number.is_positive):
        raise Error(f"{name} must be a positive number, not {value}.")
    return constant
