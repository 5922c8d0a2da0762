"""What every scheme shares: the inputs' names, the checks on times, and how a loss is reduced."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.gradient import gradient
from dmmc.ir.kernel import Check, Output
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, lift, named, table
from dmmc.ir.ops import Kind

MASK = Buffer("mask", Kind.BOOL, Level.ROW, default=True)[0]
_WEIGHT = Buffer("weight", Kind.FLOAT, Level.SAMPLE, default=1.0)[0]
_UPSTREAM = Buffer("upstream", Kind.FLOAT, Level.ROW, default=1.0)[0]
_SCALE = Buffer("scale", Kind.FLOAT, Level.CONSTANT, default=1.0)[0]
_T, _S = (Buffer(name, Kind.FLOAT, Level.SAMPLE)[0] for name in "ts")

# A horizon that went through float32 may come back this much larger.
_ROUNDING = 1 + 2.0**-23


class Clock:
    """The times of a launch. `t` and `s` stop at `last_time`, where rates are still finite; `exact` does not."""

    def __init__(self, end_time: float, last_time: float) -> None:
        self.last_time = last_time
        ends = table("horizon", (end_time, last_time))  # the horizon may be a parameter
        end, self.last = ends[0], ends[int(last_time != end_time)]
        self.exact = named("t", fn.minimum(_T, end))
        self.t, self.s = named("t", fn.minimum(_T, self.last)), named("s", fn.minimum(_S, self.last))
        in_range = (_T >= 0) & (_T <= end * _ROUNDING)
        self.from_zero = (Check(in_range, "t", f"t = {{value}} is outside the time range [0, {end_time:g}]."),)
        self.after_zero = (
            *self.from_zero,
            Check(_T > 0, "t", "t must be above 0, where the law is a single point. Use model.t_min or later."),
        )
        self.backward = (
            *self.after_zero,
            Check((_S >= 0) & (_S < _T), "s", "s = {value} must lie in [0, t): a step goes back in time."),
        )


def on_modelled_sites(holds: Node, subject: str, message: str) -> Check:
    """Prompts and padding may hold anything."""
    return Check(~MASK | holds, subject, message)


def row_output(name: str, values: tuple[Node, ...], idle: tuple[Node, ...] = ()) -> Output:
    return Output(Buffer(name, values[0].kind, Level.ROW, len(values)), values, idle)


def loss_outputs(integrand: Node, out: Buffer, by_column: bool, signed: bool = False) -> tuple[Output, ...]:
    """The weighted integrand per site and in total, and its gradient in the network's output."""
    weight = _SCALE * _WEIGHT
    # Unless it is `signed` the integrand is a divergence, and below zero lies only rounding error.
    value = weight * (integrand if signed else fn.maximum(integrand, 0.0))
    entries = (COLUMN,) if by_column else tuple(map(lift, range(out.width)))
    slopes = gradient(integrand, weight * _UPSTREAM, out, entries)
    return (
        row_output("values", (value,)),
        Output(Buffer("total", Kind.FLOAT, Level.CONSTANT), (value,)),
        Output(Buffer("gradient", Kind.FLOAT, Level.ROW, out.width), slopes),
    )
