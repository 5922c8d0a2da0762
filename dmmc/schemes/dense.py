"""Kernels for a dense chain. Each takes, per site, a row or a column of the law, which the runtime works out."""

from __future__ import annotations

import numpy as np

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, column_pick, column_sum, named, table, uniform
from dmmc.ir.ops import Kind
from dmmc.ir.program import Site
from dmmc.schemes.common import MASK, Clock, loss_outputs, row_output
from dmmc.schemes.discrete import SEEN, UNUSABLE, X0, XT, CheckedStates, bregman

_STEPS = {
    "step": "Draws x_s, given its chances by Bayes' rule.",
    "guided": "Draws x_s, given its chances under a potential.",
    "multistep": "Draws x_s, given its chances by the last two outputs.",
    "retract": "Takes back a jump, given the chance of that.",
    "leap": "Draws x_s, given the chance of each single jump.",
    "forward": "Draws a later state from its row of the transition law.",
}


def dense_kernels(site: Site, clock: Clock) -> list[Kernel]:
    return [*_checks(site, clock), _loss(site.states), *_draws(site.states), _log_transition()]


def _checks(site: Site, clock: Clock) -> list[Kernel]:
    """These run first, since the runtime indexes matrices by the states."""
    reserved = table("reserved", np.isin(np.arange(site.states), site.reserved))
    states = CheckedStates(site.states, site.space, lambda state: reserved[state] < 1)
    both = (*states.x0_checks, *states.xt_checks)
    checks = {
        "corrupt": (*clock.from_zero, *states.x0_checks),
        "start": (),
        "log_transition": (*clock.from_zero, *both),
        "loss": (*clock.after_zero, *both),
        **dict.fromkeys(_STEPS, (*clock.backward, *states.xt_checks)),
    }
    outputs = (row_output("source", (states.x0,)), row_output("target", (states.xt,)))
    kernels = [Kernel(f"before_{name}", "The states, checked.", outputs, rules, MASK) for name, rules in checks.items()]
    return [*kernels, Kernel("natural", "Data, checked.", (row_output("origin", (X0,)),), states.x0_checks, MASK)]


def _loss(n: int) -> Kernel:
    """Σ_y k(y→x) (ŝ − r + r log(r/ŝ)), where the output is log ŝ."""
    out, rate, ratio = (Buffer(name, Kind.FLOAT, Level.ROW, n) for name in ("out", "rate", "ratio"))
    counted = rate[COLUMN] > 0
    term = rate[COLUMN] * bregman(fn.where(counted, out[COLUMN], 0.0), ratio[COLUMN], 1e-200)
    outputs = loss_outputs(named("integrand", column_sum(term), "the incoming form"), out, by_column=True)
    return Kernel("loss", "The incoming form per site, and its gradient.", outputs, (), MASK, n, wide_rows=True)


def _draws(n: int) -> list[Kernel]:
    drawn = named("drawn", column_pick(Buffer("chances", Kind.FLOAT, Level.ROW, n)[COLUMN], uniform(0)))
    usable = Check(drawn >= 0, "xt", UNUSABLE)

    def kernel(name: str, summary: str, output: str, idle: Node, *checks: Check) -> Kernel:
        return Kernel(name, summary, (row_output(output, (drawn,), (idle,)),), checks, MASK, n, wide_rows=True)

    return [
        kernel("corrupt", "Draws x_t from its row of the transition law.", "xt", X0),
        kernel("start", "Draws the first state from its row of the transition law.", "xt", X0),
        *(kernel(name, summary, "xs", SEEN if name == "retract" else XT, usable) for name, summary in _STEPS.items()),
    ]


def _log_transition() -> Kernel:
    value = fn.log(Buffer("chance", Kind.FLOAT, Level.ROW)[0])
    return Kernel("log_transition", "log p(x_t | x_0) per site.", (row_output("values", (value,)),), (), MASK)
