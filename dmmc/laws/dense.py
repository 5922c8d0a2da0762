"""Rule: any other finite chain. For σ(t) Q the law is exp(Q ∫σ); otherwise it solves the forward equation."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import time_integral
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.spaces import Finite
from dmmc.language.symbols import t
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.separation import products

MAX_DENSE_STATES = 4096
MAX_INSEPARABLE_STATES = 1024
_MAX_ENTRIES = 2**27


class DenseLaw(Transition):
    """`terms` sum to the rate. There are none if it is no short sum of schedules times fixed matrices."""

    def __init__(self, generator: Generator) -> None:
        space = generator.space
        if not isinstance(space, Finite):
            raise NoMatch("")
        if space.n > MAX_DENSE_STATES:
            raise NoMatch(
                f"any other rate needs a dense matrix, and {space.n} states are past the limit of {MAX_DENSE_STATES}"
            )
        self.space, self.jump, self.end_time = space, generator.jump, generator.end_time
        self.terms = products(self.jump, (space.x, space.y))
        if len(self.terms) * space.n**2 > _MAX_ENTRIES:
            self.terms = []
        if not self.terms and space.n > MAX_INSEPARABLE_STATES:
            raise NoMatch(
                f"past the limit of {MAX_INSEPARABLE_STATES} states, write it as a short sum of schedules f(t), each "
                "times a fixed rate"
            )
        self.is_steady = len(self.terms) == 1
        self.rule = (
            "The rate is a schedule times a fixed matrix, so the law is a matrix exponential."
            if self.is_steady
            else "The rate matrix changes shape with time, so the forward equation is solved numerically."
        )

    def matrix(self, rate: sp.Expr, time: float = 0.0) -> np.ndarray:
        """`rate` as [x, y], with a zero diagonal."""
        states = np.arange(self.space.n)
        values = evaluate(rate, {t: time, self.space.x: states[:, None], self.space.y: states})
        values = values.astype(float, order="C")  # programs store its bytes
        np.fill_diagonal(values, 0)
        return values

    def statements(self) -> list[Statement]:
        if self.is_steady:
            law = Statement(r"p_t(y \mid x_0) = \exp(\tau_t Q)_{x_0 y}", "p_t(y | x_0) = exp(τ_t Q)[x_0, y]")
        else:
            law = Statement(
                r"p_t(y \mid x_0) = (P_t)_{x_0 y}, \quad \partial_t P_t = P_t Q, \quad P_0 = I",
                "p_t(y | x_0) = P_t[x_0, y],  ∂_t P_t = P_t Q,  P_0 = I",
            )
        return [law, Statement(r"Q_{xx} = -\textstyle\sum_{y \neq x} Q_{xy}", "Q[x, x] = −Σ_{y≠x} Q[x, y]")]

    def formulas(self) -> list[Formula]:
        if not self.is_steady:
            return [Formula("Q_{xy}", "Q[x, y]", self.jump)]
        ((schedule, profile),) = self.terms
        return [
            Formula(r"\tau_t", "τ_t", time_integral(schedule, self.end_time)),
            Formula("Q_{xy}", "Q[x, y]", profile),
        ]

    def reference(self) -> Reference:
        return Reference(
            "Sampling starts from the data's frequencies, noised to the horizon. Before any data is seen they are "
            "taken to be uniform, which serves only if the chain has forgotten its start.",
            Statement(r"q_0(y) = \textstyle\sum_{x_0} p_0(x_0)\, p_T(y \mid x_0)", "q_0(y) = Σ p_0(x_0) p_T(y | x_0)"),
        )
