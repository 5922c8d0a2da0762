"""A continuous site in kernels: loading it, testing that it lies in its space, and keeping it there."""

from __future__ import annotations

import math

from dmmc.ir import functions as fn
from dmmc.ir.kernel import DOUBLE, Check
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Buffer, Level, Node
from dmmc.ir.ops import Kind
from dmmc.ir.program import Site
from dmmc.schemes.common import on_modelled_sites

# Data that was computed in float32 may be this share of its size past a wall.
_ROUNDING = 2.0**-23
# Probabilities in bfloat16 add up to 1 no better than this.
_TOTAL_TOLERANCE = 2.0**-7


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
            return fn.every((v >= 0) & (v <= site.period * (1 + _ROUNDING)) for v in x)
        if site.is_bounded and site.closed:
            lower, upper = site.lower - abs(site.lower) * _ROUNDING, site.upper + abs(site.upper) * _ROUNDING
            total = [abs(fn.total(x) - 1) <= _TOTAL_TOLERANCE] * site.simplex
            return fn.every([*total, *((v >= lower) & (v <= upper) for v in x)])
        return fn.every(fn.finite(v) if math.isinf(site.lower) else (v > site.lower) & (v < site.upper) for v in x)

    def inside(self, name: str) -> Check:
        site = self.site
        rule = "finite" if math.isinf(site.lower) else f"finite and above {site.lower:g}"
        rule = f"in [0, {site.period:g}), so wrap it with %" if site.period else rule
        if site.is_bounded:
            rule = f"between {site.lower:g} and {site.upper:g}" + ", and a site's must add up to 1" * site.simplex
            rule += "" if site.closed else ". This process never leaves a wall, so move the data off the walls"
        message = f"{name} is {{value}} {{place}}, outside {site.space}: every value must be {rule}."
        return on_modelled_sites(self.contains(self.load(name)), name, message)

    def noised_fits(self, xt: Vector) -> Check:
        message = "At t = {value} the state is past the range of its dtype. Use float64, or less noise."
        return on_modelled_sites(self.contains(xt), "t", message)

    def stepped_fits(self, xs: Vector, subject: str = "out", causes: Vector = ()) -> Check:
        """`causes` must be finite too, where a step could hide that they are not."""
        return on_modelled_sites(
            fn.every([self.contains(xs), *map(fn.finite, causes)]),
            subject,
            "The network's output {value} {place} gives a state that is not finite, or is past the range of "
            "its dtype. Check the network, and that `predict` names what it returns.",
        )

    def moved_fits(self, xs: Vector) -> Check:
        """For a kernel that some launches give no output to."""
        message = (
            "From {value} {place} a step leads to a state that is not finite, or is past the range of its dtype. Check "
            "the network's output, and that `predict` names what it returns."
        )
        return on_modelled_sites(self.contains(xs), "xt", message)

    def off_walls(self, x: Vector) -> Vector:
        """A state that would round onto a wall, where a score can be infinite, rounds to the inside instead."""
        site = self.site

        def margin(wall: float) -> Node:
            return fn.where(DOUBLE, max(abs(wall) * 2.0**-52, 1e-300), max(abs(wall) * _ROUNDING, 1e-37))

        if site.lower > -math.inf:
            x = tuple(fn.maximum(v, site.lower + margin(site.lower)) for v in x)
        if site.is_bounded and not site.simplex:
            x = tuple(fn.minimum(v, site.upper - margin(site.upper)) for v in x)
        return x

    def wrapped(self, x: Vector) -> Vector:
        """The point of the space that `x` stands for: modulo a torus's period, or mirrored in walls."""
        site, period = self.site, self.site.period
        if site.simplex:
            scale = 1 / fn.total(map(abs, x))
            return self.off_walls(tuple(abs(v) * scale for v in x))
        if site.is_bounded:
            span = 2 * (site.upper - site.lower)
            gaps = (v - site.lower for v in x)
            folded = (site.lower + abs(gap - span * fn.floor(gap * (1 / span) + 0.5)) for gap in gaps)
            kept = (fn.where((v > site.lower) & (v < site.upper), v, image) for v, image in zip(x, folded, strict=True))
            return self.off_walls(tuple(kept))
        if not period:
            return x
        rests = (v - period * fn.floor(v * (1 / period)) for v in x)
        # What would round to the period, in any precision down to float32, is the point 0.
        return tuple(fn.where((rest < 0) | (rest > period * (1 - 2.0**-23)), 0.0, rest) for rest in rests)
