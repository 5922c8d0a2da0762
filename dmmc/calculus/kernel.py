"""The jump kernel as an integral operator. This is all that the calculus knows about a space."""

from __future__ import annotations

import abc

import sympy as sp

from dmmc.calculus.jump_integral import integral
from dmmc.calculus.rewrites import replaced
from dmmc.language.spaces import Continuous, Space


class Kernel(abc.ABC):
    """Integrates against k(x→y) and k(y→x). Weights are written in `ys`, which no result contains."""

    def __init__(self, space: Space, jump: sp.Expr) -> None:
        self.xs = space.xs
        self.ys = tuple(sp.Dummy(y.name, **y.assumptions0) for y in space.ys)
        self.outgoing_rate = jump.xreplace(dict(zip(space.ys, self.ys, strict=True)))
        self.incoming_rate = jump.xreplace(dict(zip(space.xs + space.ys, self.ys + self.xs, strict=True)))

    def at_target(self, expr: sp.Expr) -> sp.Expr:
        """f(y), given f(x)."""
        return replaced(expr, dict(zip(self.xs, self.ys, strict=True)))

    @abc.abstractmethod
    def integral(self, outgoing: sp.Expr = sp.S.Zero, incoming: sp.Expr = sp.S.Zero) -> sp.Expr:
        """∫ (outgoing · k(x→y) + incoming · k(y→x)) dy, in one piece where the halves could diverge."""


class ContinuousKernel(Kernel):
    """A density in y, perhaps with atoms, integrated over the displacement z = y − x.

    In z a singularity of the kernel stays at 0 as x moves, so results can be differentiated.
    """

    def __init__(self, space: Continuous, jump: sp.Expr) -> None:
        super().__init__(space, jump)
        self.lower, self.upper = space.lower, space.upper

    def integral(self, outgoing: sp.Expr = sp.S.Zero, incoming: sp.Expr = sp.S.Zero) -> sp.Expr:
        zs = [sp.Dummy(y.name.replace("y", "z"), real=True) for y in self.ys]
        targets = {y: x + z for x, y, z in zip(self.xs, self.ys, zs, strict=True)}
        limits = tuple((z, self.lower - x, self.upper - x) for x, z in zip(self.xs, zs, strict=True))
        products = [(self.outgoing_rate, outgoing), (self.incoming_rate, incoming)]
        return integral([(replaced(k, targets), replaced(weight, targets)) for k, weight in products], limits)


class NoJumps(Kernel):
    def at_target(self, expr: sp.Expr) -> sp.Expr:
        return expr

    def integral(self, outgoing: sp.Expr = sp.S.Zero, incoming: sp.Expr = sp.S.Zero) -> sp.Expr:
        return sp.S.Zero
