"""`StateSum`: a sum over the states of a discrete space."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import sympy as sp
from mpmath.libmp import prec_to_dps
from sympy.core.function import AppliedUndef

from dmmc.calculus.binder import Binder
from dmmc.calculus.rewrites import replaced
from dmmc.errors import Error
from dmmc.language.numeric import evaluate
from dmmc.language.symbols import with_values

MAX_WRITTEN_TERMS = 1024
_SERIES_TERMS = (128, 2**16)


class StateSum(Binder, sp.Sum):
    """A `Sum` that evaluates by enumeration. sympy's half-evaluates a δ and estimates by Euler–Maclaurin.

    `doit` writes out a short sum, and closes a long one if it is polynomial. `evalf` adds a long one in
    float64.
    """

    def doit(self, **hints: Any) -> sp.Expr:
        summand = self.function.doit(**hints) if hints.get("deep", True) else self.function
        limit = self.limits[0]
        state, first, last = limit
        if last - first < MAX_WRITTEN_TERMS:
            return _written_out(summand, limit)
        if not summand.atoms(AppliedUndef) and summand.is_polynomial(state):
            return sp.summation(sp.expand_mul(summand), limit)
        return self.func(summand, limit)

    def _eval_evalf(self, prec: int) -> sp.Expr | None:
        valued = with_values(self)
        if not isinstance(valued, StateSum):
            return valued.evalf(prec_to_dps(prec))
        _, first, last = limit = valued.limits[0]
        if last - first >= MAX_WRITTEN_TERMS:
            if valued.free_symbols or valued.atoms(AppliedUndef):
                return None
            if last == sp.oo:
                return _series(valued, prec)
            if (total := _in_float64(valued)) is not None:
                return sp.Float(total)
        return _written_out(valued.function, limit).evalf(prec_to_dps(prec))


def _series(total: StateSum, prec: int) -> sp.Expr | None:
    """A sum over all counts. Most have died out long before the terms run out, and sympy extrapolates the others."""
    state, first, _ = total.limits[0]
    for count in _SERIES_TERMS:
        half, whole = (_in_float64(StateSum(total.function, (state, first, first + k))) for k in (count // 2, count))
        if half and whole and abs(whole - half) <= 1e-15 * abs(whole):
            return sp.Float(whole)
    return sp.S.Zero if whole == 0 else sp.Sum(total.function, *total.limits)._eval_evalf(prec)


@functools.lru_cache(maxsize=256)  # evalf asks again at a higher precision when terms cancel
def _written_out(summand: sp.Expr, limit: sp.Tuple) -> sp.Expr:
    state, first, last = limit
    return sp.Add(*(replaced(summand, {state: sp.Integer(i)}) for i in range(first, last + 1)))


@functools.lru_cache(maxsize=256)
def _in_float64(total: StateSum) -> float | None:
    """None if the summand overflows, or is beyond what NumPy can evaluate."""
    state, first, last = total.limits[0]
    inner = {part: part.evalf() for part in total.function.atoms(StateSum) if not part.free_symbols}
    try:
        terms = evaluate(total.function.xreplace(inner), {state: np.arange(int(first), int(last) + 1)})
    except Error:
        return None
    return math.fsum(terms) if np.isfinite(terms).all() else None
