"""Jump rates on a discrete space: special targets become terms, and the rest one sum over y ≠ x."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.kernel import Kernel
from dmmc.calculus.rewrites import constant_and_rest, is_undefined, replaced, tidy, where
from dmmc.calculus.roots import Root, roots
from dmmc.calculus.state_sum import StateSum
from dmmc.language.exact import rational
from dmmc.language.numeric import evaluate
from dmmc.language.spaces import Discrete
from dmmc.language.symbols import Entry, t, with_values

_TESTS = (sp.KroneckerDelta, sp.Eq, sp.Ne)
_PROBED_COUNTS = 2**16


class _Special(NamedTuple):
    """A state that a test singles out, and by how much its rate exceeds the generic one."""

    state: sp.Expr
    exists: Any
    excess: sp.Expr


class DiscreteKernel(Kernel):
    def __init__(self, space: Discrete, jump: sp.Expr) -> None:
        for test in jump.atoms(*_TESTS):
            if test.args[0] - test.args[1] in (space.x - space.y, space.y - space.x):
                jump = _assuming(jump, test, equal=False)
        super().__init__(space, jump)
        (self.x,), (self.y,), self.n = self.xs, self.ys, space.n
        self._outgoing, self._incoming = self._split(self.outgoing_rate), self._split(self.incoming_rate)

    def integral(self, outgoing: sp.Expr = sp.S.Zero, incoming: sp.Expr = sp.S.Zero) -> sp.Expr:
        (out_rate, out_specials), (in_rate, in_specials) = self._outgoing, self._incoming
        terms = [self._term(special, outgoing) for special in out_specials]
        terms += [self._term(special, incoming) for special in in_specials]
        if out_rate == in_rate:
            terms.append(self._sum(out_rate * (outgoing + incoming), out_rate))
        elif out_rate.has(self.y) and in_rate.has(self.y):
            terms.append(self._sum(out_rate * outgoing + in_rate * incoming, sp.Tuple(out_rate, in_rate)))
        else:
            terms += [self._sum(out_rate * outgoing, out_rate), self._sum(in_rate * incoming, in_rate)]
        return tidy(sp.Add(*terms))

    def _split(self, rate: sp.Expr) -> tuple[sp.Expr, list[_Special]]:
        """The generic rate and the special states, by k = k|δ=0 + δ · (k|δ=1 − k|δ=0) for each test δ."""
        for test in sp.ordered(rate.atoms(*_TESTS)):
            states = self._solutions(*test.args)
            if states is None:
                continue
            generic = _assuming(rate, test, equal=False)
            excess = _assuming(rate, test, equal=True) - generic
            specials = [_Special(*root, tidy(replaced(excess, {self.y: root.value}))) for root in states]
            if not any(is_undefined(special.excess) for special in specials):
                generic, more = self._split(generic)
                return generic, specials + more
        return rate, []

    def _solutions(self, left: sp.Expr, right: sp.Expr) -> list[Root] | None:
        """The states y for which left = right."""
        for cyclic, other in ((left, right), (right, left)):
            if isinstance(cyclic, sp.Mod) and cyclic.args[1] == self.n and not other.has(self.y):
                slope = cyclic.args[0].diff(self.y)
                if slope in (1, -1, self.n - 1):
                    state = (other - cyclic.args[0].subs(self.y, 0)) * (1 if slope == 1 else -1)
                    return [Root(sp.Mod(state, self.n), self._is_state(other))]
        found = roots(left - right, self.y)
        if found is None or not all(root.value.is_real for root in found):
            return None
        return [Root(value, exists & self._is_state(value)) for value, exists in found]

    def _is_state(self, value: sp.Expr) -> Any:
        return sp.And(value >= 0, self.n == sp.oo or value < self.n, sp.Eq(sp.floor(value), value))

    def _term(self, special: _Special, weight: sp.Expr) -> sp.Expr:
        state, exists, excess = special
        value = excess * replaced(weight, {self.y: state})
        if not state.has(self.x) and not is_undefined(on_diagonal := replaced(excess, {self.x: state})):
            value -= sp.KroneckerDelta(self.x, state) * on_diagonal * replaced(weight, {self.y: self.x})
        else:
            exists &= sp.Ne(state, self.x)
        return where(self._reduced(exists), value)

    def _reduced(self, condition: Any) -> Any:
        """`condition` as a range of x, if that is what it comes to on this space."""
        if condition in (sp.true, sp.false) or condition.has(t):
            return condition
        bounded = self.n != sp.oo
        if not bounded and any(abs(number) > _PROBED_COUNTS // 4 for number in with_values(condition).atoms(sp.Number)):
            return condition
        n = self.n if bounded else _PROBED_COUNTS
        holds = np.flatnonzero(evaluate(condition, {self.x: np.arange(n)}))
        if len(holds) in (0, n):
            return sp.S(bool(len(holds)))
        first, last = int(holds[0]), int(holds[-1])
        if condition.free_symbols != {self.x} or last - first >= len(holds):
            return condition
        return sp.And(self.x >= first, sp.true if last == n - 1 else self.x <= last)

    def _sum(self, summand: sp.Expr, rates: sp.Basic) -> sp.Expr:
        """Σ over y ≠ x. Where the rates are finite at y = x, that term is subtracted and not skipped."""
        if not summand.has(self.y):
            return summand if summand == 0 else (self.n - 1) * summand
        y = sp.Dummy("y", integer=True, nonnegative=True)
        scale, shape = constant_and_rest(replaced(summand, {self.y: y}), y)
        limit = (y, 0, self.n - 1)
        if self._may_be_singular(rates) or is_undefined(diagonal := replaced(shape, {y: self.x})):
            return scale * StateSum(where(sp.Ne(y, self.x), shape), limit)
        return scale * (_closed_if_simple(StateSum(shape, limit)) - diagonal)

    def _may_be_singular(self, rates: sp.Basic) -> bool:
        """On the diagonal alone, that is; which takes a function of both x and y."""
        harmless = (sp.Tuple, sp.Add, sp.Mul, sp.exp, sp.Abs, Entry)
        return any(
            not (isinstance(node, harmless) or (node.is_Pow and node.exp.is_Integer and node.exp > 0))
            for node in sp.preorder_traversal(rates)
            if node.has(self.x) and node.has(self.y)
        )


def _assuming(expr: sp.Expr, test: sp.Basic, *, equal: bool) -> sp.Expr:
    if isinstance(test, sp.KroneckerDelta):
        return expr.xreplace({test: sp.Integer(equal)})
    return expr.xreplace({test: sp.S(equal == isinstance(test, sp.Eq))})


def _closed_if_simple(total: StateSum) -> sp.Expr:
    """A sum of known numbers is worth writing as one if it is a simple one, as a table's total of 1 is."""
    if total.free_symbols or total.atoms(AppliedUndef) or total.limits[0][2] == sp.oo:
        return total
    if total.function.is_polynomial(*total.variables):
        return sp.summation(total.function, *total.limits)
    if not isinstance(total.function, Entry):
        return total
    value = rational(float(total.evalf()))
    return value if value.q <= 1000 else total
