"""Reads what a user wrote for a wide site, entry by entry or as tables, into `WideTerms`."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.columns import numbers_of
from dmmc.language.exact import expression, expressions
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times, refuse_where
from dmmc.language.products import Dot, Multiplies
from dmmc.language.spaces import Positive, Real, Space
from dmmc.language.symbols import Parameter, Table, t
from dmmc.language.validation import check_names, check_symbols
from dmmc.language.wide import RULE, NotSeparable, Piece, WideTerms, one_schedule

_MOST_FORMS = 24
ONE = sp.S.One


def declared_wide(
    space: Space, drift: Any, diffusion: Any, volatility: Any, jump: sp.Expr, end_time: float
) -> WideTerms:
    try:
        if jump != 0:
            raise NotSeparable("it jumps")
        terms = wide_terms(space, drift, diffusion, volatility, end_time)
    except NotSeparable as reason:
        raise Error(f"This generator on {space} is past a limit: {reason}. {RULE}.") from None
    check_names(terms.factors())
    return terms


def wide_terms(space: Space, drift: Any, diffusion: Any, volatility: Any, end_time: float) -> WideTerms:
    if not isinstance(space, Real | Positive):
        raise NotSeparable(f"the space is {space}")
    if volatility is not None and not (isinstance(diffusion, int | float | sp.Expr) and diffusion == 0):
        raise Error("Give diffusion or volatility, not both: diffusion = volatility·volatilityᵀ.")
    noise = diffusion if volatility is None else volatility

    def read(keeps_parameters: bool) -> WideTerms:
        reader = _Reader(space, keeps_parameters, end_time)
        return WideTerms(reader.drift(drift), *reader.noise(noise, is_root=volatility is not None))

    try:
        return read(keeps_parameters=True)
    except NotSeparable:
        return read(keeps_parameters=False)  # there may be too many to keep as symbols


class _Term(NamedTuple):
    """A number, times a rate, times a function of each of some coordinates, and perhaps times a `Dot`."""

    number: float
    rate: sp.Expr = ONE
    forms: tuple[tuple[int, sp.Expr], ...] = ()
    dot: Dot | None = None

    def times(self, other: _Term) -> _Term:
        forms = dict(self.forms)
        for index, form in other.forms:
            forms[index] = forms[index] * form if index in forms else form
        if len(forms) > 2 or not (self.dot is None or other.dot is None):
            raise NotSeparable("a term multiplies several coordinates")
        dot = other.dot if self.dot is None else self.dot
        return _Term(self.number * other.number, self.rate * other.rate, tuple(forms.items()), dot)


class _Reader:
    def __init__(self, space: Space, keeps_parameters: bool, end_time: float) -> None:
        self.space, self.size, self.keeps_parameters, self.end_time = space, len(space.xs), keeps_parameters, end_time
        self.places = {x: i for i, x in enumerate(space.xs)}
        self.name = "drift"
        self.sums: dict[Any, tuple[float, sp.Expr]] = {}
        self.terms = functools.cache(self._terms)

    def drift(self, drift: Any) -> list[Piece]:
        entries = self._entries(drift)
        if isinstance(entries, sp.MatrixBase) and entries.shape not in ((self.size, 1), (1, self.size)):
            raise Error(f"drift has shape {entries.shape}, but on {self.space} it must have {self.size} entries.")
        pieces = self._pieces(entries.flat() if entries.is_Matrix else [entries] * self.size)
        return [Piece(*key, numbers) for key, numbers in pieces.items() if numbers.any()]

    def noise(self, value: Any, is_root: bool) -> tuple[sp.Expr, sp.Expr, np.ndarray]:
        """The rate, the profile and the matrix of D."""
        self.name = "volatility" if is_root else "diffusion"
        pieces = self._matrix_pieces(value, is_root)
        profiles = {own**2 if is_root else own for _, own in pieces}
        if len(profiles) > 1:
            raise NotSeparable(f"the coordinates do not enter the {self.name} alike")
        terms = [(rate, numbers) for (rate, _), numbers in pieces.items()]
        rate, matrix = one_schedule(terms, self.end_time, self.name) if terms else (ONE, np.zeros(1))
        if rate == 0 or not matrix.any():
            raise Error("The generator has no noise: give a diffusion or a volatility that is not zero.")
        if is_root:
            return rate**2, profiles.pop(), matrix @ matrix.T
        rate, matrix = (-rate, -matrix) if matrix.trace() < 0 else (rate, matrix)
        points = {t: probe_times(self.end_time, 4096)}
        refuse_where(evaluate(rate, points) < 0, "diffusion is not positive semi-definite{at}.", rate, points)
        return rate, profiles.pop(), _checked_covariance(matrix)

    def _entries(self, value: Any) -> Any:
        if isinstance(value, Multiplies):
            raise Error(f"{self.name} must be a column. Multiply the Table by E.x.")
        return value if isinstance(value, sp.MatrixBase) else expressions(value, self.name)

    def _pieces(self, column: Iterable[sp.Expr]) -> dict[tuple[sp.Expr, ...], np.ndarray]:
        """By (rate, own, other). Where `other` is 1 the numbers are a vector."""
        pieces: dict[tuple[sp.Expr, ...], np.ndarray] = {}
        inner = functools.cache(self._pieces)
        for i, entry in enumerate(column):
            for number, rate, forms, dot in self._summands(entry, split=True):
                others = dict(forms)
                own = others.pop(i, ONE)
                if len(others) + (dot is not None) > 1:
                    raise NotSeparable("a term of the drift multiplies several coordinates")
                if dot is None:
                    j, other = others.popitem() if others else (None, ONE)
                    numbers = _slot(pieces, (rate, own, other), (self.size,) * (1 + (j is not None)))
                    numbers[i if j is None else (i, j)] += number
                    continue
                row = number * dot.args[0].array[int(dot.args[1])]
                for (later, form, other), values in inner(dot.args[2]).items():
                    if other != 1 and form != 1:
                        raise NotSeparable("a term of the drift multiplies several coordinates")
                    share = row * values if other == 1 and form != 1 else row @ values
                    _slot(pieces, (rate * later, own, form * other), (self.size, *share.shape))[i] += share
        return pieces

    def _matrix_pieces(self, value: Any, is_root: bool) -> dict[tuple[sp.Expr, ...], np.ndarray]:
        """By (rate, form): the form is h for a volatility, and h² for a diffusion."""
        pieces: dict[tuple[sp.Expr, ...], np.ndarray] = {}
        if isinstance(value, Multiplies):
            scaled = value.scaled()
            numbers = self._shaped(scaled.table.array, is_root)
            (rate, own, rows), (later, other, columns) = map(self._diagonal, (scaled.left, scaled.right))
            if other != (1 if is_root else own):
                raise NotSeparable(f"the {self.name} is not scaled by the state as diag(h(x)) σ is")
            return {(rate * later, own * other): rows[:, None] * numbers * columns}
        if not isinstance(value, sp.Basic | sp.MatrixBase) and (numbers := numbers_of(value)) is not None:
            return {(ONE, ONE): Table(self.name, self._shaped(numbers, is_root)).array}
        value = self._entries(value)
        shape = self._shaped(value, is_root).shape if value.is_Matrix else (self.size, self.size)
        entries = value.todok() if value.is_Matrix else {(i, i): value for i in range(self.size)}
        for (i, j), entry in entries.items():
            for number, rate, forms, dot in self._summands(entry, split=False):
                others = dict(forms)
                own = others.pop(i, ONE)
                other = ONE if is_root or i == j else others.pop(j, ONE)
                if others or dot is not None or not (is_root or i == j or own == other):
                    raise NotSeparable(f"entry ({i + 1}, {j + 1}) of the {self.name} depends on other coordinates")
                _slot(pieces, (rate, own * other), shape)[i, j] += number
        return {key: numbers for key, numbers in pieces.items() if numbers.any()}

    def _shaped(self, matrix: Any, is_root: bool) -> Any:
        if matrix.shape[0] != self.size or not (is_root or matrix.shape[1] == self.size):
            wanted = f"have {self.size} rows" if is_root else f"be a scalar or of shape ({self.size}, {self.size})"
            raise Error(f"{self.name} has shape {matrix.shape}, but on {self.space} it must {wanted}.")
        return matrix

    def _diagonal(self, factors: Sequence[sp.Expr]) -> tuple[sp.Expr, sp.Expr, np.ndarray]:
        """The rate and the form that the factors share, and their numbers."""
        found: dict[sp.Expr, dict[sp.Expr, np.ndarray]] = defaultdict(dict)
        for i, factor in enumerate(factors):
            for term in self._summands(factor, split=False):
                if term.dot is not None or dict(term.forms).keys() - {i}:
                    raise NotSeparable(f"row {i + 1} of the {self.name} depends on other coordinates")
                _slot(found[dict(term.forms).get(i, ONE)], term.rate, (len(factors),))[i] += term.number
        if len(found) != 1:
            raise NotSeparable(f"the coordinates do not enter the {self.name} alike")
        form, terms = found.popitem()
        rate, numbers = one_schedule(list(terms.items()), self.end_time, self.name)
        return rate, form, numbers

    def _summands(self, entry: sp.Expr, split: bool) -> Iterator[_Term]:
        """Unless `split`, a sum in time alone, or in one coordinate alone, stays whole."""
        summands = sp.Add.make_args(entry)
        if not split and entry.is_Add:
            symbols = entry.free_symbols
            if not symbols & self.places.keys():
                summands = [entry]
            elif len(symbols) == 1:
                summands = [sp.factor_terms(entry)]
        for summand in summands:
            number, rest = summand.as_coeff_Mul()
            if not np.isfinite(value := float(number)):
                raise Error(f"{self.name} is not real and finite.")
            for term in self.terms(rest, split) if value else ():
                yield _Term(value * term.number, *term[1:])

    def _terms(self, expr: sp.Expr, split: bool) -> list[_Term]:
        if isinstance(expr, Dot):
            return [_Term(1.0, dot=expr)]
        if expr.is_Mul:
            terms = [_Term(1.0)]
            for factor in expr.args:
                terms = [a.times(b) for a in terms for b in self.terms(factor, split)]
            return terms
        # Listing a Dot's symbols takes a pass over the site.
        if expr.is_Add and any(isinstance(f, Dot) for term in expr.args for f in sp.Mul.make_args(term)):
            return list(self._summands(expr, split))
        symbols = expr.free_symbols
        moving = symbols & self.places.keys()
        if expr.is_Add and moving and (split or len(moving) > 1 or t in symbols):
            return list(self._summands(expr, True))
        if expr.is_Add and not moving:
            # Sympy multiplies a number into a sum, so each entry of β(t) A has its own multiple of β(t).
            weights = {rest: float(number) for rest, number in expr.as_coefficients_dict().items()}
            first = weights[min(weights, key=sp.default_sort_key)]
            shape = frozenset((rest, f"{weight / first:.12g}") for rest, weight in weights.items())
            scale, known = self.sums.setdefault(shape, (first, expr))
            if known != expr:
                return [_Term(first / scale).times(term) for term in self.terms(known, split)]
        if len(moving) > 1 or (moving and t in symbols):
            raise NotSeparable(f"the {self.name} is not linear in a function of each coordinate")
        expr = expression(expr, self.name)
        check_symbols(expr, self.name, self.space, tuple(moving))
        if moving:
            x = moving.pop()
            return [_Term(1.0, ONE, ((self.places[x], expr.xreplace({x: self.space.xs[0]})),))]
        points = {t: probe_times(self.end_time, 256)}
        values = evaluate(expr, points)
        refuse_where(~np.isfinite(values), self.name + " is not real and finite{at}.", expr, points)
        if any(parameter.array is not None for parameter in expr.atoms(Parameter)):
            raise NotSeparable("a parameter varies by site")
        return [_Term(1.0, expr) if t in symbols or (symbols and self.keeps_parameters) else _Term(float(values[0]))]


def _slot(pieces: dict[Any, np.ndarray], key: Any, shape: tuple[int, ...]) -> np.ndarray:
    if key not in pieces:
        if len(pieces) == _MOST_FORMS:
            raise NotSeparable(f"its terms have more than {_MOST_FORMS} different forms")
        pieces[key] = np.zeros(shape)
    return pieces[key]


def _checked_covariance(matrix: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scaled = matrix / np.where(scale > 0, scale, 1) / np.where(scale > 0, scale, 1)[:, None]
    if np.abs(scaled - scaled.T).max() > 1e-6:
        raise Error("diffusion is not symmetric. For σ with D = σσᵀ, use volatility=.")
    try:
        np.linalg.cholesky(scaled + 1e-9 * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        lowest = np.linalg.eigvalsh(matrix)[0]
        raise Error(f"diffusion is not positive semi-definite: it has a negative eigenvalue ({lowest:.4g}).") from None
    return (matrix + matrix.T) / 2  # type: ignore[no-any-return]
