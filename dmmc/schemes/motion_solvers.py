"""The kernels that second-order solvers are made of, for any drift and diffusion: the flow, and a forward step."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.matrix import Matrix, Vector, minus, plus
from dmmc.ir.nodes import Dice, Node, Value, named
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.dynamics import Dynamics, Values
from dmmc.schemes.motion import sampling_cutoff, tamed
from dmmc.schemes.multistep import combined, weights


def _scaled(factor: Value, vector: Vector) -> Vector:
    return tuple(factor * entry for entry in vector)


def _kernel(dynamics: Dynamics, name: str, summary: str, xs: Vector, *others: Output) -> Kernel:
    sites = dynamics.sites
    checks = (*dynamics.clock.backward, sites.inside("xt"), sites.moved_fits(xs))
    outputs = (row_output("xs", xs, sites.load("xt")), *others)
    return Kernel(name, summary, outputs, checks, MASK, wide_rows=dynamics.wide)


def motion_flow(dynamics: Dynamics) -> Kernel:
    """An Adams step along the probability flow b − ½∇·D − ½Ds, in the coordinates that steps are taken in."""
    sites, clock, x = dynamics.sites, dynamics.clock, dynamics.sites.load("xt")
    values = dynamics.at(x, clock.t, sampling_cutoff(dynamics, clock.t), Dice())
    noise = dynamics.noise_at(values).named("diffusion")
    own = [drift / stretch for drift, stretch in zip(dynamics.flow_drift, dynamics.stretches, strict=True)]
    pull = noise(Matrix.diagonal(values.each(dynamics.stretches))(sites.load("out")))
    slope = tuple(named("slope", entry) for entry in minus(values.each(own), _scaled(0.5, pull)))
    moves = tamed(dynamics, combined(weights("weight"), slope, sites), clock.t - clock.s, noise)
    xs = dynamics.stepped(x, moves, noise)
    return _kernel(dynamics, "flow", "An Adams step of the probability flow.", xs, row_output("latest", slope))


def motion_forward(dynamics: Dynamics) -> Kernel:
    """The forward motion from s to t, to weak second order.

    This is the Milstein–Talay step with differences in place of derivatives (Abdulle, Vilmart and Zygalakis, 2013).
    Where the noise does not depend on the state those differences cancel, which leaves Heun's step.
    """
    clock, size, dice, x = dynamics.clock, dynamics.size, Dice(), dynamics.sites.load("xt")
    step, drift = named("step", clock.t - clock.s), dynamics.in_step_coordinates(list(dynamics.drift))
    cutoff = sampling_cutoff(dynamics)

    def at(point: Vector) -> Values:
        return dynamics.at(point, 0.5 * (clock.t + clock.s), cutoff, dice)

    here = at(x)
    noise = dynamics.noise_at(here).named("diffusion")
    root, normals = noise.cholesky(), tuple(dice.normal() for _ in x)
    move = tamed(dynamics, _scaled(step, here.each(drift)), step, noise)
    kick = _scaled(fn.sqrt(step), root(normals))
    later = at(dynamics.stepped(x, plus(move, kick), noise)).each(drift)
    mean = _scaled(0.5, plus(move, tamed(dynamics, _scaled(step, later), step, noise)))

    if dynamics.noise.has(*dynamics.xs):
        signs = tuple(fn.where(dice.uniform() < 0.5, -1.0, 1.0) for _ in x)

        def roots(centre: Vector, offset: Vector) -> list[Matrix]:
            points = (dynamics.stepped(x, side(centre, offset), noise) for side in (plus, minus))
            return [dynamics.noise_at(at(point)).cholesky() for point in points]

        def iterated(q: int, r: int) -> Node:
            """Stands in for the double Itô integral of the noises q and r."""
            return 0.5 * step * (normals[q] * normals[r] + (-1.0 if q == r else -signs[q] if r < q else signs[r]))

        above, below = roots(_scaled(0.5, move), _scaled(fn.sqrt(0.5 * step), root(signs)))
        kick = _scaled(0.5 * fn.sqrt(step), (above + below)(normals))
        for r in range(size):
            above, below = roots(_scaled(0.0, x), root(tuple(iterated(q, r) for q in range(size))))
            kick = plus(kick, (0.5 * (above[i, r] - below[i, r]) for i in range(size)))
    xs = dynamics.stepped(x, plus(mean, kick), noise)
    return _kernel(dynamics, "forward", "The forward motion from s to t.", xs)
