"""What dmmc's sums and integrals share."""

from __future__ import annotations

import functools
from typing import Any

import sympy as sp
from sympy.concrete.expr_with_limits import AddWithLimits

from dmmc.calculus.rewrites import without_floats


class Binder(AddWithLimits):
    """A sum or an integral over fresh dummies, equal to any other that differs only in their identity."""

    is_commutative = True

    def __new__(cls, function: sp.Expr, *limits: Any) -> Any:
        # sympy's own constructor would fold every Piecewise to the top and flatten nested integrals.
        if function == 0:
            return sp.S.Zero
        return sp.Expr.__new__(cls, sp.S(function), *(sp.Tuple(*limit) for limit in limits))

    @functools.cached_property
    def _depth(self) -> int:
        return 1 + max((inner._depth for inner in self.function.atoms(Binder)), default=0)

    @functools.cached_property
    def _renamed(self) -> tuple[sp.Basic, ...]:
        names = {
            variable: sp.Symbol(f"bound {self._depth}.{i}", **variable.assumptions0)
            for i, variable in enumerate(self.variables)
        }
        return tuple(arg.xreplace(names) for arg in self.args)

    def _hashable_content(self) -> tuple[sp.Basic, ...]:
        return self._renamed

    def _eval_subs(self, old: sp.Basic, new: sp.Basic) -> sp.Expr:
        if isinstance(old, sp.FunctionClass):  # sympy's own method fails on one
            return self.func(self.function.subs(old, new), *self.limits)
        # A rounded f(x) would not cancel f(x + z) as z → 0, and 2.0 would not index a table.
        return super()._eval_subs(old, without_floats(new) if isinstance(new, sp.Expr) else new)

    def _eval_expand_basic(self, **hints: Any) -> sp.Expr:
        """Stays whole: the terms of a convergent integrand can each diverge."""
        return self
