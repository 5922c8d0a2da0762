"""What the schemes of all discrete spaces share: their checked states, and the incoming form's summand."""

from __future__ import annotations

from collections.abc import Callable

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check
from dmmc.ir.nodes import Buffer, Level, Node, named
from dmmc.ir.ops import Kind
from dmmc.ir.program import Site
from dmmc.schemes.common import on_modelled_sites

X0, XT, ORIGIN = (Buffer(name, Kind.INT, Level.ROW)[0] for name in ("x0", "xt", "origin"))
INFORMED = Buffer("informed", Kind.FLOAT, Level.CONSTANT)[0]
# A multistep method adds this multiple of the change since the network's last call.
LEAD = Buffer("lead", Kind.FLOAT, Level.CONSTANT)[0]
# The state that an estimate is for, which need not be the one that a step starts from.
SEEN = Buffer("seen", Kind.INT, Level.ROW)[0]
UNUSABLE = "The network's output {place} is not usable: it holds NaN or +inf, or rules out every state."
PREDICTIONS = ("data", "log_ratio")
# The share of sites that have jumped by the default t_min.
FIRST_NOISE = 1e-5


class CheckedStates:
    """A state out of range is reported, and reads as 0, so that it is never used as an index."""

    def __init__(self, n: int, space: str, is_data: Callable[[Node], Node] | None = None) -> None:
        inside = {v: (v >= 0) & (v < n) for v in (X0, XT)}
        self.x0, self.xt = (named(v.data.name, fn.where(inside[v], v, 0)) for v in (X0, XT))
        outside = f"{{value}} {{place}}, outside {space}: states are 0 to {n - 1}."
        self.xt_checks: tuple[Check, ...] = (on_modelled_sites(inside[XT], "xt", f"xt is {outside}"),)
        self.x0_checks: tuple[Check, ...] = (on_modelled_sites(inside[X0], "x0", f"x0 is {outside}"),)
        if is_data is not None:
            message = "x0 is {value} {place}, a reserved state, which is never data. Leave such sites out with mask=."
            self.x0_checks += (on_modelled_sites(is_data(self.x0), "x0", message),)


def finite_prediction(predict: str | None) -> str:
    if predict not in (None, *PREDICTIONS):
        raise Error(f"predict={predict!r} does not apply to a finite chain. Use one of {', '.join(PREDICTIONS)}.")
    return predict or PREDICTIONS[0]


def absorbing_question(site: Site, state: int) -> Error:
    return Error(
        f"State {state} is absorbing: is it ever data? If it is a mask, declare "
        f"Finite({site.states}, reserved=[{state}]); if it is data, pass reserved=[]."
    )


def bregman(log_estimate: Node, ratio: Node, least: float) -> Node:
    """ŝ − r + r log(r/ŝ). A ratio below `least` counts as zero."""
    positive = ratio > least
    excess = fn.where(positive, log_estimate - fn.log(ratio), 0.0)
    return fn.where(positive, ratio * fn.expm1mx(excess), fn.exp(log_estimate))
