"""Kernels for finite chains whose rate depends on the target only: p(y | x₀) = α δ(y, x₀) + m(y).

Only a state that can be jumped to has a loss or can be left backward, and rows that hold any other skip their
logits. Sums over y are split into the row's own states x and x₀, taken in float64, and the generic rest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel, Output
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, column_peak, column_sum, lift, named, uniform
from dmmc.ir.ops import Kind
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes.common import MASK, Clock, loss_outputs, row_output
from dmmc.schemes.discrete import INFORMED, ORIGIN, X0, CheckedStates, bregman
from dmmc.schemes.masses import States

_SERIES_RANGE = 2.0**-7


class Marginal(NamedTuple):
    alpha: Node
    m: Vector
    rate: Vector


class ChainScheme:
    def __init__(self, states: States, flow: LoweredFlow, space: str, predict: str) -> None:
        self.states, self.flow, self.predict = states, flow, predict
        self.clock = Clock(flow.end_time, flow.last_time)
        self.out = Buffer("out", Kind.FLOAT, Level.ROW, states.n)
        self.now = self.marginal(self.clock.t, "t")
        checked = CheckedStates(states.n, space, states.is_data)
        self.x0, self.xt, self.x0_checks, self.xt_checks = checked.x0, checked.xt, checked.x0_checks, checked.xt_checks
        # On the rows that do any work, x is a target; where there is one target, x is known.
        self.x = lift(int(states.targets[0])) if len(states.targets) == 1 else self.xt
        self.x_is_data = states.is_data(self.x) & (not set(states.targets) <= set(states.reserved))
        self.working = MASK & (fn.equal(self.xt, self.x) if len(states.targets) == 1 else True)

    def kernels(self) -> list[Kernel]:
        return [
            self._noising("corrupt", X0, lift(1.0), self.x0_checks),
            self._noising("start", ORIGIN, INFORMED, ()),
            self._loss(),
            self._log_transition(),
            self.kernel("natural", "Data, checked.", (row_output("origin", (X0,)),), self.x0_checks, MASK),
        ]

    def kernel(
        self, name: str, summary: str, outputs: tuple[Output, ...], checks: tuple[Check, ...], active: Node
    ) -> Kernel:
        return Kernel(name, summary, outputs, checks, named("active", active), self.states.n, wide_rows=True)

    def marginal(self, time: Node, name: str) -> Marginal:
        instant = self.flow.at(time)
        alpha = named(f"alpha_{name}", instant.signal[0, 0], f"p_{name}(y | x0) = alpha [y = x0] + m(y)")
        return Marginal(alpha, tuple(named(f"m_{name}", m) for m in instant.shift), instant.forcing)

    def _noising(self, name: str, origin: Node, keep: Node, checks: tuple[Check, ...]) -> Kernel:
        law = self.marginal(self.clock.exact, "t")
        drawn = named("drawn", self.states.draw(law.m, keep * law.alpha, uniform(0)), "-1 keeps the start")
        outputs = (row_output("xt", (fn.where(drawn < 0, origin, drawn),), (X0,)),)
        return self.kernel(name, "Draws x_t from its transition law.", outputs, (*self.clock.from_zero, *checks), MASK)

    def _log_transition(self) -> Kernel:
        law = self.marginal(self.clock.exact, "t")
        value = fn.log(self.states.mass(law.m, self.xt) + fn.where(fn.equal(self.xt, self.x0), law.alpha, 0.0))
        checks = (*self.clock.from_zero, *self.x0_checks, *self.xt_checks)
        return self.kernel(
            "log_transition", "log p(x_t | x_0) per site.", (row_output("values", (value,)),), checks, MASK
        )

    def _loss(self) -> Kernel:
        """ρ(x) Σ_{y≠x} (ŝ − r + r log(r/ŝ)), with r(y) = p(y | x₀)/p(x | x₀)."""
        rate = named("rate", self.states.mass(self.now.rate, self.x), "of jumps into x")
        m_x = named("m_x", self.states.mass(self.now.m, self.x))
        same = self.x_is_data & fn.equal(self.x, self.x0)
        p_x = named("p_x", m_x + fn.where(same, self.now.alpha, 0.0), "p(x | x0)")
        divergence = (self._data_divergence if self.predict == "data" else self._ratio_divergence)(m_x, p_x, same)
        outputs = loss_outputs(named("integrand", rate * divergence, "the incoming form"), self.out, by_column=True)
        checks = (*self.clock.after_zero, *self.x0_checks, *self.xt_checks)
        active = self.working & (rate > 0) & (m_x > 0)
        return self.kernel("loss", "The incoming form per site, and its gradient.", outputs, checks, active)

    def _data_divergence(self, m_x: Node, p_x: Node, same: Node) -> Node:
        """Σ r (u − 1 − log u), with u = ŝ/r. Given the network's law q over x₀, u = `level` · (1 + w) at a generic y.

        Once the start is nearly forgotten the loss is of order α², so no term here is of a lower order.
        """
        states, (alpha, m, _) = self.states, self.now
        terms, peak = softmax_terms(self.out[COLUMN], states.is_data(COLUMN))
        own = lift(0.0)
        # Summing the others apart from x and x₀ keeps 1 − q exact at both, however sure the network is.
        if not self.x_is_data.equals(False):
            terms = fn.where(self.x_is_data & fn.equal(COLUMN, self.x), 0.0, terms)
            own = fn.exp(fn.where(self.x_is_data, self.out[self.x], -math.inf) - peak)
        if self.x.op == "literal":  # m is zero at every other state, which leaves a cross-entropy
            total = named("normaliser", own + column_sum(terms))
            surprise = peak + fn.log(total) - self.out[self.x0]
            return alpha / m_x * fn.where(same, column_sum(terms) / total, surprise - own / total)

        terms = fn.where(fn.equal(COLUMN, self.x0), 0.0, terms)
        start, others = fn.where(same, 0.0, fn.exp(self.out[self.x0] - peak)), column_sum(terms)
        total = named("normaliser", own + start + others)
        through_x, through_rest = own / total / (alpha + m_x), (start + others) / total / m_x
        level = named("level", p_x * (through_x + through_rest))
        excess = named("excess", alpha * fn.where(same, through_rest, -through_x), "level - 1")
        gain = named("gain", alpha * p_x / (m_x * level * total))
        m_0 = fn.where(same, 0.0, states.mass(m, self.x0, data_only=True))
        generic = (states.total(m) - m_x - m_0) * _divergence(excess, fn.log(level)) + excess * gain * others
        generic = generic + column_sum(_surplus(gain, terms, states.mass(m, COLUMN, data_only=True)))

        p_0 = alpha + m_0
        log_u0 = fn.where(
            m_0 > 0,
            fn.log((fn.where(m_0 > 0, m_0, 1.0) * level + alpha * start / total) / p_0),
            self.out[self.x0] - peak - fn.log(total),
        )
        at_start = p_0 * _divergence((m_0 * excess - alpha * (own + others) / total) / p_0, log_u0)
        return (generic + fn.where(same, 0.0, at_start)) / p_x

    def _ratio_divergence(self, m_x: Node, p_x: Node, same: Node) -> Node:
        states, (alpha, m, _) = self.states, self.now
        generic = states.is_possible(COLUMN) & ~fn.equal(COLUMN, self.x) & ~fn.equal(COLUMN, self.x0)
        ratio = states.mass(m, COLUMN) / p_x if self.x.op != "literal" else lift(0.0)
        columns = column_sum(fn.where(generic, self._bregman(fn.where(generic, self.out[COLUMN], 0.0), ratio), 0.0))
        start = fn.where(same, 0.0, self.out[self.x0])
        return columns + fn.where(same, 0.0, self._bregman(start, (alpha + states.mass(m, self.x0, True)) / p_x))

    def _bregman(self, log_estimate: Node, ratio: Node) -> Node:
        """ŝ − r + r log(r/ŝ)."""
        if self.states.reachable_at_once:
            return ratio * fn.expm1mx(log_estimate - fn.log(ratio))
        return bregman(log_estimate, ratio, 1e-30)


def softmax_terms(logit: Node, allowed: Node, least_peak: float = -math.inf) -> tuple[Node, Node]:
    """exp(logit − peak) per column, zero where not `allowed` whatever the logit is there, and the peak."""
    logit = fn.where(allowed, logit, -math.inf)
    peak = column_peak(logit)
    peak = named("peak", peak if math.isinf(least_peak) else fn.maximum(peak, least_peak))
    return fn.exp(logit - peak), peak


def _divergence(excess: Node, logarithm: Node) -> Node:
    """u − 1 − log u, from u − 1 where u is near 1, and from log u where it is near 0."""
    return fn.expm1mx(fn.where(excess > -0.5, fn.log1p(fn.maximum(excess, -0.5)), logarithm))


def _surplus(gain: Node, term: Node, mass: Node) -> Node:
    """m (w − log(1 + w)) for w = gain · term/m, by its series where the two would cancel. The mass may be zero."""
    w = fn.minimum(gain / fn.maximum(mass, 1e-30), 1e37) * term
    small = fn.minimum(w, _SERIES_RANGE)
    series = small * small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5))))
    return fn.where(w < _SERIES_RANGE, mass * series, gain * term - mass * fn.log1p(w))
