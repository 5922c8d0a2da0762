"""What is done with weighted proposals once the network has rated them: the jump loss, and picking a jump."""

from __future__ import annotations

import functools
import math

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Buffer, Dice, Level, Node, lift, named
from dmmc.ir.ops import Kind
from dmmc.schemes.common import MASK, Clock, loss_outputs, on_modelled_sites, row_output
from dmmc.schemes.dynamics import select
from dmmc.schemes.sites import Sites

_HERE = Buffer("here", Kind.FLOAT, Level.SAMPLE)[0]


def _pair(name: str) -> Buffer:
    return Buffer(name, Kind.FLOAT, Level.ROW, 2)


def _density_free(gain: Node, outgoing: Node, incoming: Node) -> Node:
    """ŝ k(y→x) − k(x→y) + log ŝ · k(x→y), which includes the jumps' part of L*1."""
    arriving, leaving = fn.where(incoming > 0, gain, 0.0), fn.where(outgoing > 0, gain, 0.0)
    return incoming * fn.expm1(arriving) + (incoming - outgoing) + outgoing * leaving


def _logistic(gain: Node, outgoing: Node, incoming: Node) -> Node:
    """softplus(log(ŝ k(y→x)/k(x→y))) k(x→y)."""
    odds = lift(1.0) if incoming is outgoing else incoming / outgoing
    counted = (outgoing > 0) & (odds > 0) & (odds < math.inf)
    logit = fn.where(counted, gain + fn.log(odds), 0.0)
    return fn.where(counted, outgoing * (fn.maximum(logit, 0.0) + fn.log1p(fn.exp(-abs(logit)))), 0.0)


def _incoming(gain: Node, outgoing: Node, incoming: Node) -> Node:
    """(ŝ − r + r log(r/ŝ)) k(y→x), where r k(y→x) takes the place of the outgoing weight."""
    known = outgoing > 1e-30 * incoming
    gain = fn.where(incoming > 0, gain, 0.0)
    excess = fn.where(known, gain - fn.log(outgoing / incoming), 0.0)
    return fn.where(known, outgoing * fn.expm1mx(excess), incoming * fn.exp(fn.where(known, 0.0, gain)))


OBJECTIVES = {"density_free": _density_free, "logistic": _logistic, "incoming": _incoming}


def jump_loss(objective: str, endless: bool = False, symmetric: bool = False) -> Kernel:
    """The output is log ŝ at a pair of proposals. With `endless` small jumps, a flat potential is made to cost 0."""
    out, outgoing, incoming = map(_pair, ("out", "outgoing", "incoming"))
    outgoing = incoming if symmetric else outgoing
    terms = [OBJECTIVES[objective](out[side], outgoing[side], incoming[side]) for side in range(2)]
    if endless and objective == "logistic":
        terms += [-_logistic(lift(0.0), outgoing[side], incoming[side]) for side in range(2)]
    outputs = loss_outputs(named("integrand", fn.total(terms)), out, by_column=False, signed=True)
    return Kernel("jump_loss", "The jumps' part of the loss at a pair of proposals, and its gradient.", outputs)


def jump_pick(sites: Sites, clock: Clock, count: int) -> Kernel:
    """Jumps to each of `count` proposals with the chance (t − s) · weight · ŝ, which is right for any count.

    Where those chances add up to more than 1, the site surely jumps, to a proposal in proportion to them.
    """
    weights, certain = _rated(count, clock.t - clock.s)
    x = sites.load("xt")
    xs = row_output("xs", select(*_picked(sites, weights, certain, Dice()), x), x)
    return Kernel("pick", "One backward step of the jumps.", (xs,), (_usable(weights),), MASK)


def multistep_pick(sites: Sites, clock: Clock, count: int) -> Kernel:
    """The jumps from t to s to second order: Adams and Bashforth's method, carried out on the law.

    That method lets this call's flux run on for a further time `lead`, and takes the excess back at the next call. So
    some jumps are only feigned: the site stays and sits out its next turn, and those that did jump have more `haste`
    in theirs, to stand for all. Each chance is linear in the proposals, so their number adds no bias.
    """
    haste, lead = Buffer("haste", Kind.FLOAT, Level.ROW, default=1.0)[0], Buffer("lead", Kind.FLOAT, Level.CONSTANT)[0]
    duration, dice = named("duration", clock.t - clock.s + lead), Dice()
    weights, certain = _rated(count, duration)
    hastened = [haste * weight for weight in weights]
    whole = fn.total(hastened)
    # Where the chances add up to more than 1 some flux is lost, and so much less is taken back.
    overflow = fn.where(whole > certain, whole / certain, 1.0)
    feigned = named("feigned", fn.maximum(1 - overflow * (1 - lead / duration), 0.0), "their share of the jumps")
    fires, target = _picked(sites, hastened, certain, dice)
    jumps, x = fires & (dice.uniform() > feigned), sites.load("xt")
    outputs = (
        row_output("xs", select(jumps, target, x), x),
        row_output("next_haste", (fn.where(jumps, 1 / (1 - feigned), fn.where(fires, 0.0, 1.0)),)),
    )
    return Kernel("multistep_pick", "A second-order step of the jumps.", outputs, (_usable(weights),), MASK)


def _rated(count: int, duration: Node) -> tuple[list[Node], Node]:
    """Each proposal's backward rate, and the one that is a sure jump in `duration`, on a scale that cannot overflow."""
    out, incoming = (Buffer(name, Kind.FLOAT, Level.ROW, count) for name in ("out", "incoming"))
    logs = [fn.where(incoming[k] > 0, out[k], -math.inf) for k in range(count)]
    peak = functools.reduce(fn.maximum, logs, lift(-1e30))
    certain = named("certain", fn.exp(_HERE - peak) * (count / 2 / duration), "the weight that is a sure jump")
    return [incoming[k] * fn.exp(value - peak) for k, value in enumerate(logs)], certain


def _picked(sites: Sites, weights: list[Node], certain: Node, dice: Dice) -> tuple[Node, Vector]:
    """Whether a proposal is picked, and its target."""
    whole, targets = named("whole", fn.total(weights)), sites.buffer("targets", len(weights))
    threshold = dice.uniform() * fn.maximum(certain, whole)
    picked, left = lift(0.0), whole
    for k, weight in enumerate(weights):
        picked, left = fn.where((weight > 0) & (threshold <= left), float(k), picked), left - weight
    start = named("start", fn.truncate(picked) * sites.size)
    return (whole > 0) & (threshold <= whole), tuple(targets[start + i] for i in range(sites.size))


def _usable(weights: list[Node]) -> Check:
    return on_modelled_sites(
        (fn.total(weights) < math.inf) & (_HERE < math.inf),
        "here",
        "The network's potential is NaN or +inf at the state {place}, where it is {value}, or at a jump from it.",
    )
