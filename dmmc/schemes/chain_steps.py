"""The first-order steps of a chain whose rate depends on the target only: p(x_t | x_s) = α_{t|s} δ + m_{t|s}(x_t)."""

from __future__ import annotations

import math

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, column_pick, column_sum, lift, named, uniform
from dmmc.ir.ops import Kind
from dmmc.schemes.chain import ChainScheme, Marginal, softmax_terms
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.discrete import UNUSABLE, XT


class ChainSteps:
    """Under a potential h, the input "tilt" holds log h(y)/h(x)."""

    def __init__(self, chain: ChainScheme) -> None:
        self.chain, self.states, self.clock, self.x = chain, chain.states, chain.clock, chain.x
        self.now, self.then = chain.now, chain.marginal(self.clock.s, "s")
        self.kept, self.gained = self.between(self.clock.t, self.now, self.clock.s, self.then)
        self.m_x, self.arrived = self.states.mass(self.now.m, self.x), self.states.mass(self.gained, self.x)
        self.tilt = Buffer("tilt", Kind.FLOAT, Level.ROW, self.states.n, default=0.0)[COLUMN]
        self.decoding = self.clock.s <= 0

    def kernels(self) -> list[Kernel]:
        chain, of_data = self.chain, self.chain.predict == "data"
        step = self._data_step() if of_data else self._ratio_step()
        movable = row_output("values", (fn.where(self.states.among(chain.xt, self.states.targets), 1, 0),))
        is_masking = of_data and self.x.op == "literal" and self.x.data in self.states.reserved
        return [
            self.backward("step", "One backward step from t to s.", *step),
            self._forward(),
            chain.kernel("movable", "Flags the sites that a backward jump can leave.", (movable,), (), MASK),
            *([self._confidence()] if is_masking else []),
        ]

    def between(self, later: Node, after: Marginal, earlier: Node, before: Marginal) -> tuple[Node, Vector]:
        """α and m of the law from one time to a later one."""
        kept = named("kept", self.chain.flow.between(later, earlier)[0][0, 0], "alpha_t / alpha_s")
        return kept, tuple(named("gained", m - kept * m_before) for m, m_before in zip(after.m, before.m, strict=True))

    def backward(self, name: str, summary: str, active: Node, xs: Node, idle: Node = XT) -> Kernel:
        checks = (*self.clock.backward, *self.chain.xt_checks, Check(xs >= 0, "out", UNUSABLE))
        return self.chain.kernel(name, summary, (row_output("xs", (xs,), (idle,)),), checks, active)

    def _data_step(self) -> tuple[Node, Node]:
        """If the last jump came after s, x_s is a fresh draw given x₀. Most rows stay, and read no logits."""
        chain, chance = self.chain, uniform(0)
        fresh = named("fresh", self.states.draw(self.then.m, self.then.alpha, uniform(1)), "-1 stands for x0")
        active = chain.working & (chance * self.m_x < self.arrived) & ~fn.equal(fresh, self.x)
        x0 = named("x0", column_pick(softmax_terms(chain.out[COLUMN], self.states.is_data(COLUMN))[0], uniform(2)))
        # A site that began at x may never have jumped, which makes a late jump less likely.
        stays = chain.x_is_data & fn.equal(x0, self.x) & (chance * (self.now.alpha + self.m_x) >= self.arrived)
        return active, fn.where(stays | (fresh < 0) | (x0 < 0), x0, fresh)

    def _ratio_step(self) -> tuple[Node, Node]:
        """Undoes φ_t = α_{t|s} φ_s + m_{t|s} Σφ. An inexact network can imply a negative φ_s, which counts as zero."""
        chain, states, arrived = self.chain, self.states, self.arrived
        others = states.is_possible(COLUMN) & ~fn.equal(COLUMN, self.x)
        terms, peak = softmax_terms(chain.out[COLUMN], others, least_peak=-80.0)
        own = fn.exp(-peak)
        whole = named("whole", own + column_sum(terms))
        weights = terms
        if self.x.op != "literal":
            weights = fn.maximum(terms - states.mass(self.gained, COLUMN) * whole, 1e-12 * terms)
            weights = fn.where(self.decoding & ~states.is_data(COLUMN), 0.0, weights)
        leave = arrived * column_sum(weights)
        stay = (self.kept + arrived) * fn.maximum(own - arrived * whole, 0.0)
        stays = (uniform(0) * (leave + stay) >= leave) & ~(self.decoding & ~chain.x_is_data)
        return chain.working & (arrived > 0), fn.where(stays, self.x, column_pick(weights, uniform(1)))

    def _forward(self) -> Kernel:
        drawn = named("drawn", self.states.draw(self.gained, self.kept, uniform(0)), "-1 keeps the state")
        outputs = (row_output("xs", (fn.where(drawn < 0, XT, drawn),), (XT,)),)
        checks = (*self.clock.backward, *self.chain.xt_checks)
        return self.chain.kernel("forward", "The forward process from s to t.", outputs, checks, MASK)

    def _confidence(self) -> Kernel:
        terms, _ = softmax_terms(self.chain.out[COLUMN] + self.tilt, self.states.is_data(COLUMN))
        outputs = (row_output("values", (1 / column_sum(terms),), (lift(-math.inf),)),)
        summary = "The chance of the likeliest token, at each masked site."
        return self.chain.kernel("confidence", summary, outputs, self.chain.xt_checks, self.chain.working)
