"""A continuous site in kernels: loading it, testing that it lies in its space, and keeping it on a torus."""

from __future__ import annotations

import math

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Buffer, Level, Node
from dmmc.ir.ops import Kind
from dmmc.ir.program import Site
from dmmc.schemes.common import on_modelled_sites


class Sites:
    def __init__(self, site: Site) -> None:
        self.site, self.size = site, site.d or 1

    def buffer(self, name: str, count: int = 1) -> Buffer:
        return Buffer(name, Kind.FLOAT, Level.ROW, count * self.size)

    def load(self, name: str) -> Vector:
        return tuple(self.buffer(name)[i] for i in range(self.size))

    def contains(self, x: Vector) -> Node:
        site = self.site
        if site.period:
            # Data that was wrapped in float32 can round up to the period itself.
            return fn.every((v >= 0) & (v <= site.period * (1 + 2.0**-23)) for v in x)
        return fn.every(fn.finite(v) if math.isinf(site.lower) else (v > site.lower) & (v < math.inf) for v in x)

    def inside(self, name: str) -> Check:
        site = self.site
        rule = "finite" if math.isinf(site.lower) else f"finite and above {site.lower:g}"
        rule = f"in [0, {site.period:g}), so wrap it with %" if site.period else rule
        message = f"{name} is {{value}} {{place}}, outside {site.space}: every value must be {rule}."
        return on_modelled_sites(self.contains(self.load(name)), name, message)

    def noised_fits(self, xt: Vector) -> Check:
        message = "At t = {value} the state is past the range of its dtype. Use float64, or less noise."
        return on_modelled_sites(self.contains(xt), "t", message)

    def stepped_fits(self, xs: Vector, subject: str = "out") -> Check:
        return on_modelled_sites(
            self.contains(xs),
            subject,
            "The network's output {value} {place} gives a state that is not finite, or is past the range of "
            "its dtype. Check the network, and that `predict` names what it returns.",
        )

    def wrapped(self, x: Vector) -> Vector:
        period = self.site.period
        if not period:
            return x
        rests = (v - period * fn.floor(v * (1 / period)) for v in x)
        # What would round to the period, in any precision down to float32, is the point 0.
        return tuple(fn.where((rest < 0) | (rest > period * (1 - 2.0**-23)), 0.0, rest) for rest in rests)
