"""The atoms of a declaration: coordinates, time, parameters, named schedules and tables."""

from __future__ import annotations

import hashlib
import operator
from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import expression, rational
from dmmc.language.products import Multiplies, Scaled


class Coordinate(sp.Symbol):
    """A symbol that dmmc owns. Its class keeps it apart from a user's `Symbol` of the same name."""

    __slots__ = ()


t = Coordinate("t", positive=True)
_SCHEDULE_TIME = Coordinate("τ", positive=True)


def _checked_name(name: Any, owner: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise Error(f"A {owner}'s name must be a non-empty string, not {name!r}.")
    return name


def _array_of(array: Any, label: str) -> tuple[np.ndarray, str]:
    """A read-only copy in float64, and a digest of it."""
    try:
        given = np.asarray(array if isinstance(array, np.ndarray) or not hasattr(array, "tolist") else array.tolist())
        if given.dtype.kind not in "biufO":
            raise TypeError(f"its entries are of type {given.dtype}")
        values = given.astype(np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise Error(f"{label} must be a rectangular array of real numbers: {error}.") from None
    if not np.isfinite(values).all():
        raise Error(f"{label} is not finite at index {np.argwhere(~np.isfinite(values))[0].tolist()}.")
    values.flags.writeable = False
    return values, f"{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"


class Parameter(sp.Symbol):
    """A symbol that has a value. It stays a symbol in the formulas.

    A value that depends on `dmmc.t` names a schedule: `Parameter("beta", 0.1 + 19.9 * t)` shows as β(t).

    An array gives each site its own value, and broadcasts against the shape of one sample's sites: [3, 1, 1] is one
    per channel of an image. It is kept as `array`, and `value` is then its largest entry.
    """

    __slots__ = ("_digest", "array", "value")
    value: sp.Expr
    array: Any
    _digest: str

    def __new__(cls, name: str, value: Any) -> Any:
        label = f"Parameter {_checked_name(name, 'Parameter')!r}"
        if isinstance(value, list | tuple) or (getattr(value, "ndim", 0) > 0 and not isinstance(value, sp.Basic)):
            array, digest = _array_of(value, label)
            if not array.size:
                raise Error(f"{label} is an empty array. Give it a value for each site.")
            return cls._made(name, rational(float(array.flat[np.abs(array).argmax()])), array, digest)
        value = expression(value, label)
        strays = [s for s in value.free_symbols if s != t and not isinstance(s, Parameter)]
        if strays:
            raise Error(
                f"{label} depends on {min(map(str, strays))}; its value must be a number, "
                "or an expression in dmmc.t and other parameters."
            )
        # A function of an array has no single value, so it is named as a schedule is.
        if value.has(t) or any(parameter.array is not None for parameter in value.atoms(Parameter)):
            return Schedule(sp.core.symbol.Str(name), sp.Lambda(_SCHEDULE_TIME, value.subs(t, _SCHEDULE_TIME)), t)
        number = with_values(value).evalf()
        if not (number.is_Number and number.is_finite):
            raise Error(f"{label} has the value {value}, which is not a real, finite number.")
        return cls._made(name, with_values(value))

    @classmethod
    def _made(cls, name: str, value: sp.Expr, array: np.ndarray | None = None, digest: str = "") -> Any:
        lowest, highest = (value.evalf(),) * 2 if array is None else (array.min(), array.max())
        sign = {"positive": True} if lowest > 0 else {"negative": True} if highest < 0 else {"real": True}
        parameter = sp.Symbol.__xnew__(cls, name, **sign)
        parameter.value, parameter.array, parameter._digest = value, array, digest
        return parameter

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.value if self.array is None else self.array), {}

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.value, self._digest)

    def _eval_evalf(self, prec: int) -> sp.Expr | None:
        return self.value._evalf(prec) if self.array is None else None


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


class Table(Multiplies, sp.Atom):
    """Numbers in an expression: `Table("pi", array)[E.y]` or `Table("Q", array)[E.x, E.y]`.

    On a vector space it is also a constant matrix: `Table("A", array) * E.x`, `beta * Table("D", array)` or
    `sympy.diag(*E.x) * Table("S", array)`.
    """

    __slots__ = ("_digest", "array", "name")
    _iterable = False
    name: str
    array: np.ndarray
    _digest: str

    def __new__(cls, name: str, array: Any) -> Any:
        label = f"Table {_checked_name(name, 'Table')!r}"
        values, digest = _array_of(array, label)
        if values.ndim not in (1, 2) or not values.size:
            raise Error(f"{label} must be a non-empty vector or matrix, not of shape {values.shape}.")
        table = sp.Atom.__new__(cls)
        table.name, table.array, table._digest = name, values, digest
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.array

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self._digest

    def scaled(self) -> Scaled:
        if self.array.ndim != 2:
            raise Error(f"Table {self.name!r} is a vector. Index it, or write sympy.Matrix(array) for a column.")
        return Scaled((sp.S.One,) * self.array.shape[0], self, (sp.S.One,) * self.array.shape[1])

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
    """`expr` with every named schedule replaced by its definition, and integrals of polynomials worked out."""
    while schedules := expr.atoms(Schedule):
        expr = expr.xreplace({schedule: schedule.written_out() for schedule in schedules})
    return expr.xreplace({integral: _worked_out(integral) for integral in expr.atoms(sp.Integral)})


def _worked_out(integral: sp.Integral) -> sp.Expr:
    (variable, *ends), *outer = integral.limits
    degree = sum(abs(power.exp) for power in integral.function.atoms(sp.Pow) if power.exp.is_Integer)
    endless = len(ends) != 2 or sp.Tuple(*ends).has(sp.oo, -sp.oo)
    if outer or endless or degree > 16 or not integral.function.is_polynomial(variable):
        return integral
    terms = sp.Poly(integral.function, variable).terms()
    return sp.Add(*(c * (ends[1] ** (k + 1) - ends[0] ** (k + 1)) / (k + 1) for (k,), c in terms))


def with_values(expr: Any) -> Any:
    """`expr` with schedules written out and every parameter replaced by its value."""
    expr = written_out(expr)
    return expr.xreplace({parameter: parameter.value for parameter in expr.atoms(Parameter)})


def positive_number(value: Any, name: str) -> sp.Expr:
    """An exact constant, which may hold parameters."""
    constant = expression(value, name)
    number = with_values(constant)
    if any(parameter.array is not None for parameter in constant.atoms(Parameter)):
        raise Error(f"{name} must be one number for all sites, but {value} varies by site.")
    if not (number.is_number and number.is_positive):
        raise Error(f"{name} must be a positive number, not {value}.")
    return constant
