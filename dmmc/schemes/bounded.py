"""The kernels of a `BoundedLaw`, given how it is drawn, how it is stepped back, and its density if it has one."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import NamedTuple

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.gradient import gradient
from dmmc.ir.kernel import Check, Kernel, Output
from dmmc.ir.matrix import Vector, half_square, minus
from dmmc.ir.nodes import Dice, Node, lift, named, table
from dmmc.ir.program import Site
from dmmc.ir.rounds import Rounds
from dmmc.language.symbols import with_values
from dmmc.laws.bounded import BoundedLaw
from dmmc.lower.flow import Instant, LoweredFlow
from dmmc.schemes.common import MASK, Clock, loss_outputs, row_output
from dmmc.schemes.dynamics import select
from dmmc.schemes.sites import Sites


class Drawn(NamedTuple):
    state: Vector
    rounds: Rounds | None = None


class Density(NamedTuple):
    """log p(x_t | x₀) and its gradient in x_t; the diagonal of √D at x_t; and each coordinate's noise so far."""

    value: Node
    score: Vector
    root: Vector
    noise: Vector
    rounds: Rounds | None = None


class BoundedScheme(abc.ABC):
    # Series and differences of large numbers need float64.
    wide = True

    def __init__(self, law: BoundedLaw, site: Site) -> None:
        self.site, self.sites, self.flow = site, Sites(site), LoweredFlow(law.flow)
        self.clock = Clock(self.flow.end_time, self.flow.last_time)
        self.now, self.then = self.flow.at(self.clock.t), self.flow.at(self.clock.s)

    @abc.abstractmethod
    def noised(self, x0: Vector, passage: Instant, dice: Dice) -> Drawn:
        """The state after a stretch of time with these moments."""

    @abc.abstractmethod
    def stepped(self, x: Vector, score: Vector, dice: Dice) -> Drawn:
        """x_s. The step to time 0 decodes: it adds no noise."""

    def density(self, xt: Vector, x0: Vector) -> Density | None:
        return None

    def kernels(self) -> list[Kernel]:
        density = self.density(self.sites.load("xt"), self.sites.load("x0"))
        return [
            self._corrupt(),
            self._forward(),
            self._step(),
            *([] if density is None else self._with_density(density)),
        ]

    def slopes(self, value: Node) -> Vector:
        """The gradient in x_t."""
        return gradient(value, lift(1.0), self.sites.buffer("xt"), tuple(map(lift, range(self.sites.size))))

    def _kernel(
        self, name: str, summary: str, outputs: tuple[Output, ...], checks: tuple[Check, ...], rounds: Rounds | None
    ) -> Kernel:
        return Kernel(name, summary, outputs, checks, MASK, wide_rows=self.wide, rounds=rounds)

    def _corrupt(self) -> Kernel:
        sites, x0 = self.sites, self.sites.load("x0")
        state, rounds = self.noised(x0, self.now, Dice())
        xt = select(self.clock.t > 0, sites.off_walls(state), x0)
        checks = (*self.clock.from_zero, sites.inside("x0"), sites.noised_fits(xt))
        return self._kernel(
            "corrupt", "Draws x_t from its transition law.", (row_output("xt", xt, x0),), checks, rounds=rounds
        )

    def _forward(self) -> Kernel:
        sites, x, now, then = self.sites, self.sites.load("xt"), self.now, self.then
        carry = self.flow.between(self.clock.t, self.clock.s)[0]
        shift, covariance = minus(now.shift, carry(then.shift)), now.covariance - carry @ then.covariance @ carry.T
        state, rounds = self.noised(x, now._replace(signal=carry, shift=shift, covariance=covariance), Dice())
        xs = sites.off_walls(state)
        checks = (*self.clock.backward, sites.inside("xt"), sites.noised_fits(xs))
        return self._kernel("forward", "The forward process from s to t.", (row_output("xs", xs, x),), checks, rounds)

    def _step(self) -> Kernel:
        sites, x = self.sites, self.sites.load("xt")
        state, rounds = self.stepped(x, sites.load("out"), Dice())
        xs = sites.off_walls(state)
        checks = (*self.clock.backward, sites.inside("xt"), sites.stepped_fits(xs, causes=sites.load("out")))
        return self._kernel("step", "One backward step from t to s.", (row_output("xs", xs, x),), checks, rounds=rounds)

    def _with_density(self, density: Density) -> list[Kernel]:
        sites, message = self.sites, "At t = {value} the noise has not reached every direction. Use a later time."
        noisy = Check(fn.every(entry > 0 for entry in density.noise), "t", message)
        checks = (*self.clock.after_zero, noisy, sites.inside("x0"), sites.inside("xt"))
        errors = zip(density.root, sites.load("out"), density.score, strict=True)
        scaled = tuple(root * (out - named("score", score)) for root, out, score in errors)
        integrand = named("integrand", half_square(scaled), "e.D.e / 2, with e the error in the score")
        losses = loss_outputs(integrand, sites.buffer("out"), by_column=False)
        values = (row_output("values", (density.value,)),)
        return [
            self._kernel(
                "loss", "The incoming form per site, and its gradient.", losses, checks, rounds=density.rounds
            ),
            Kernel(
                "log_transition", "log p(x_t | x_0) per site.", values, checks, wide_rows=True, rounds=density.rounds
            ),
        ]


def numbers(constants: Iterable[sp.Expr]) -> list[float]:
    return [float(with_values(constant)) for constant in constants]


def held(name: str, values: Iterable[float]) -> Vector:
    """Numbers that depend on parameters go in a table, so that they are no part of the generated code."""
    buffer = table(name, list(values))
    return tuple(buffer[i] for i in range(buffer.width))


def pulled(x: Node, move: Node) -> Node:
    """(√x + `move`/√x)², a step in the coordinate where the noise is even.

    At the wall that would magnify any error in a score's pole, so a move far larger than x counts linearly.
    """
    reach = fn.minimum(abs(move) / fn.maximum(x, 1e-300), 3.0)
    return abs(x + 2 * move + reach * abs(move))
