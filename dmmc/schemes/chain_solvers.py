"""The solvers' kernels for a chain whose rate depends on the target only.

An output tells what the other sites say of this one, whichever state the site was in. That gives a φ at any time, and
so by Bayes' rule the law of a step from any state, which is exact while the other sites say the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, column_pick, column_sum, lift, named, uniform
from dmmc.ir.ops import Kind
from dmmc.schemes.chain import Marginal, softmax_terms
from dmmc.schemes.chain_steps import ChainSteps
from dmmc.schemes.discrete import LEAD, SEEN

_EARLIER = Buffer("earlier", Kind.FLOAT, Level.SAMPLE)[0]
_PREVIOUS_SEEN = Buffer("previous_seen", Kind.INT, Level.ROW)[0]
_GUIDED = Buffer("guided", Kind.FLOAT, Level.CONSTANT, default=0.0)[0] > 0
_ByState = Callable[[Node], Node]


class _Instant(NamedTuple):
    time: Node
    law: Marginal


class _Call(NamedTuple):
    """An output, and the state and time that it was made at. It is not `known` at a state that nothing jumps to."""

    out: Buffer
    seen: Node
    at: _Instant
    known: Node


class _Chances(NamedTuple):
    """The law of a step from x: `scale` · `weight`(y) for a jump to y, and the chance to `stay`."""

    weight: _ByState
    scale: Node
    stay: Node


class ChainSolvers:
    """With predict="data" no output makes a jump likelier than a bound that the law gives, so most rows read no logits.

    Under a potential, which sets the input "guided", there is no such bound.
    """

    def __init__(self, steps: ChainSteps) -> None:
        self.steps, self.chain, self.states, self.x = steps, steps.chain, steps.states, steps.x
        self.now, self.then = _Instant(steps.clock.t, steps.now), _Instant(steps.clock.s, steps.then)
        self.of_data = self.chain.predict == "data"
        self.guided = _GUIDED & self.of_data
        self.previous = Buffer("previous", Kind.FLOAT, Level.ROW, self.states.n)
        self.present = _Call(self.chain.out, self.x, self.now, lift(True))
        self.chance = uniform(0)

    def kernels(self) -> list[Kernel]:
        kernels = [self._leap(), self._multistep()]
        if self.of_data:
            law = self._chances(self.present)
            summary = "One backward step from t to s, under a potential."
            kernels.append(self._drawn("guided", summary, law.scale * law.weight(COLUMN), law.stay))
        if self.states.can_be_revised:
            kernels.append(self._retract())
        return kernels

    def _leap(self) -> Kernel:
        steps, phi = self.steps, self._phi(self.present, self.now)
        inflow = named("inflow", (self.now.time - self.then.time) * self.states.mass(steps.now.rate, self.x))
        weight, unit = self._tilted(lambda y: fn.where(fn.equal(y, self.x), 0.0, phi(y)))
        stays = self.chance * phi(self.x) * unit >= inflow * column_sum(weight(COLUMN))
        xs = fn.where(stays, self.x, column_pick(weight(COLUMN), uniform(1)))
        summary = "Euler's step on the backward rates, with one jump at most."
        return steps.backward("leap", summary, self._may_jump(inflow), xs)

    def _multistep(self) -> Kernel:
        """The law by "out", plus "lead" times its difference from the law by the "previous" output."""
        time = named("earlier", fn.minimum(_EARLIER, self.steps.clock.last))
        last = self._call(self.previous, _PREVIOUS_SEEN, _Instant(time, self.chain.marginal(time, "earlier")))
        new, old = self._chances(self._call(self.chain.out, SEEN, self.now)), self._chances(last)
        lead = named("lead", fn.where(last.known & fn.finite(old.scale), LEAD, 0.0))
        jumps = (1 + lead) * new.scale * new.weight(COLUMN)
        jumps = jumps - fn.where(lead > 0, lead * old.scale, 0.0) * old.weight(COLUMN)
        stay = (1 + lead) * new.stay - fn.where(lead > 0, lead * old.stay, 0.0)
        summary = "One backward step from t to s, by the last two outputs."
        return self._drawn("multistep", summary, fn.maximum(jumps, 0.0), fn.maximum(stay, 0.0))

    def _retract(self) -> Kernel:
        """A step jumped from x to "seen" by the "previous" output. Undoes it by as much as "multistep" cuts off."""
        last, call = self._call(self.previous, _PREVIOUS_SEEN, self.now), self._call(self.chain.out, SEEN, self.then)
        old, new = (law.scale * law.weight(call.seen) for law in map(self._chances, (last, call)))
        xs = fn.where(self.chance * LEAD * old < LEAD * old - (1 + LEAD) * new, self.x, call.seen)
        active = self.chain.working & last.known & call.known
        return self.steps.backward("retract", "Takes back a jump that the next output rules against.", active, xs, SEEN)

    def _call(self, out: Buffer, state: Node, at: _Instant) -> _Call:
        seen = named("seen", fn.where((state >= 0) & (state < self.states.n), state, 0))
        return _Call(out, seen, at, self.states.mass(at.law.m, seen) > 0)

    def _may_jump(self, inflow: Node) -> Node:
        unbounded = self.guided | (not self.of_data)
        return (
            self.chain.working
            & (self.steps.m_x > 0)
            & (fn.where(unbounded, 0.0, self.chance * self.steps.m_x) < inflow)
        )

    def _drawn(self, name: str, summary: str, jumps: Node, stay: Node) -> Kernel:
        leave = named("leave", column_sum(jumps))
        stays = (self.chance * (leave + stay) >= leave) & (stay > 0)
        xs = fn.where(stays, self.x, column_pick(jumps, uniform(1)))
        return self.steps.backward(name, summary, self._may_jump(self.steps.arrived), xs)

    def _chances(self, call: _Call) -> _Chances:
        """The chance of x_s = y is φ_s(y) p(x | y), up to a factor."""
        steps, phi = self.steps, self._phi(call, self.then)

        def allowed(y: Node) -> Node:
            return fn.where(steps.decoding & ~self.states.is_data(y), 0.0, phi(y))

        weight, unit = self._tilted(lambda y: fn.where(fn.equal(y, self.x), 0.0, allowed(y)))
        stay = (steps.kept + steps.arrived) * allowed(self.x) * unit
        total = named("normaliser", stay + steps.arrived * column_sum(weight(COLUMN)))
        return _Chances(weight, named("scale", steps.arrived / total), named("stay", stay / total))

    def _tilted(self, weight: _ByState) -> tuple[_ByState, Node]:
        """The columns' weights times h(y)/h(x), in a unit that keeps them in range, and 1 in that unit."""
        factors, peak = softmax_terms(self.steps.tilt, weight(COLUMN) > 0, least_peak=-1e30)

        def tilted(y: Node) -> Node:
            return weight(y) * fn.where(self.guided & (y is COLUMN), factors, 1.0)

        return tilted, fn.where(self.guided, fn.exp(fn.minimum(-peak, 600.0)), 1.0)

    def _phi(self, call: _Call, at: _Instant) -> _ByState:
        return self._phi_of_data(call, at) if self.of_data else self._phi_of_ratios(call, at)

    def _phi_of_data(self, call: _Call, at: _Instant) -> _ByState:
        """Noises the network's belief, less the evidence of the site's own state."""
        states, law = self.states, call.at.law
        evidence = named("evidence", fn.log1p(law.alpha / fn.where(call.known, states.mass(law.m, call.seen), 1.0)))

        def logit(y: Node) -> Node:
            return fn.where(call.known, call.out[y], 0.0) - fn.where(fn.equal(y, call.seen), evidence, 0.0)

        terms, peak = softmax_terms(logit(COLUMN), states.is_data(COLUMN))
        signal = named("signal", at.law.alpha / column_sum(terms))

        def phi(y: Node) -> Node:
            term = terms if y is COLUMN else fn.where(states.is_data(y), fn.exp(logit(y) - peak), 0.0)
            return signal * term + states.mass(at.law.m, y)

        return phi

    def _phi_of_ratios(self, call: _Call, at: _Instant) -> _ByState:
        """Undoes the noise between the two times, as the first-order step does."""
        states = self.states
        _, gained = self.steps.between(*call.at, *at)

        def logit(y: Node) -> Node:
            return fn.where(call.known & ~fn.equal(y, call.seen), call.out[y], 0.0)

        others = states.is_possible(COLUMN) & ~fn.equal(COLUMN, call.seen)
        terms, peak = softmax_terms(logit(COLUMN), others, least_peak=-60.0)
        own = fn.exp(-peak)
        whole = named("whole", own + column_sum(terms))

        def phi(y: Node) -> Node:
            term = fn.where(fn.equal(y, call.seen), own, terms) if y is COLUMN else fn.exp(logit(y) - peak)
            return term if at is call.at else fn.maximum(term - states.mass(gained, y) * whole, 1e-12 * term)

        return phi
