"""The drift and diffusion of any generator: their part of the density-free loss, and of a backward step."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.gradient import gradient
from dmmc.ir.kernel import Kernel
from dmmc.ir.matrix import Matrix, Vector, plus
from dmmc.ir.nodes import Buffer, Dice, Level, Node, lift, named
from dmmc.ir.ops import Kind
from dmmc.schemes.common import MASK, loss_outputs, row_output
from dmmc.schemes.dynamics import Dynamics

_LAYER = 0.1  # of the width


def training_cutoff(dynamics: Dynamics) -> Node:
    time = dynamics.clock.t
    return dynamics.cutoff(time, 0.5 * time, fewest=16, most=1024)


def sampling_cutoff(dynamics: Dynamics, time: Node | None = None) -> Node:
    """It shrinks with the step, and leaves so few larger jumps that a step seldom needs two.

    A solver whose kernels cover different stretches of time gives them a `span` in the step's place.
    """
    clock, span = dynamics.clock, Buffer("span", Kind.FLOAT, Level.CONSTANT, default=0.0)[0]
    duration = fn.where(span > 0, span, clock.t - clock.s)
    return dynamics.cutoff(duration, 0.5 * (clock.t + clock.s) if time is None else time, fewest=0.02, most=0.04)


def _dot(first: Vector, second: Vector) -> Node:
    return fn.total(a * b for a, b in zip(first, second, strict=True))


def motion_loss(dynamics: Dynamics) -> Kernel:
    """½ s·Ds + ∇·(Ds) + L*1. The output is s, then ∇(v·s) for a `probe` v with E vvᵀ = I, which gives tr(D∇s)."""
    sites, size, diffusion = dynamics.sites, dynamics.size, dynamics.diffusion
    values = dynamics.at(sites.load("xt"), dynamics.clock.t, training_cutoff(dynamics), Dice())
    out = sites.buffer("out", 2)
    score, bend = (tuple(out[start + i] for i in range(size)) for start in (0, size))
    times_diffusion = Matrix(size, lambda i, j: values(diffusion[i, j])).named("diffusion")
    divergence = [dynamics.divergence(diffusion.row(i)) for i in range(size)]
    gain = dynamics.divergence([entry / 2 - drift for entry, drift in zip(divergence, dynamics.drift, strict=True)])
    linear = plus((0.5 * entry for entry in times_diffusion(score)), values.each(divergence))
    inner = _dot(linear, score) + _dot(times_diffusion(sites.load("probe")), bend)
    if dynamics.reflecting:
        taper = _taper(dynamics)
        slopes = gradient(taper, lift(1.0), sites.buffer("xt"), tuple(map(lift, range(size))))
        inner = taper * inner + _dot(slopes, times_diffusion(score))
    integrand = inner + named("gain", values(gain), "L*1")
    return Kernel(
        "motion_loss",
        "The density-free form of drift and diffusion per site, and its gradient.",
        loss_outputs(named("integrand", integrand), out, by_column=False, signed=True),
        (*dynamics.clock.after_zero, sites.inside("xt")),
        MASK,
        wide_rows=dynamics.wide,
    )


def _taper(dynamics: Dynamics) -> Node:
    """A weight h on the error in the score, which vanishes on reflecting walls and so leaves no term there.

    ½ h s·Ds + ∇·(hDs) has the exact score as its minimiser. Across a layer h has the mean 1, so its value differs from
    the unweighted one by the square of the layer's width, where the density is smooth.
    """
    space, x, taper = dynamics.space, dynamics.sites.load("xt"), lift(1.0)
    layer = 2 * _LAYER * float(space.neutral - space.lower)
    for wall in dynamics.reflecting:
        depth = (x[wall.axis] - float(wall.place)) * (wall.inward / layer)
        taper *= fn.where(depth < 1, depth * (4 - 3 * depth), 1.0)
    return named("taper", taper)


def motion_step(dynamics: Dynamics) -> Kernel:
    """An Euler–Maruyama step of the backward drift −b + ∇·D + Ds. The step to time 0 decodes: it adds no noise."""
    sites, clock, size, dice = dynamics.sites, dynamics.clock, dynamics.size, Dice()
    x, step = sites.load("xt"), named("step", clock.t - clock.s)
    values = dynamics.at(x, 0.5 * (clock.t + clock.s), sampling_cutoff(dynamics), dice)
    noise = dynamics.noise_at(values).named("diffusion")
    reversed_drift = [dynamics.divergence(dynamics.diffusion.row(i)) - dynamics.drift[i] for i in range(size)]
    pull = noise(Matrix.diagonal(values.each(dynamics.stretches))(sites.load("out")))
    moves = tuple(step * entry for entry in plus(values.each(dynamics.in_step_coordinates(reversed_drift)), pull))
    moves = tamed(dynamics, moves, step, noise)
    spread = named("spread", fn.where(clock.s > 0, fn.sqrt(step), 0.0))
    xs = dynamics.stepped(
        x, plus(moves, (spread * entry for entry in noise.cholesky()(tuple(dice.normal() for _ in x)))), noise
    )
    return Kernel(
        "step",
        "One backward step of drift and diffusion, from t to s.",
        (row_output("xs", xs, x),),
        (*clock.backward, sites.inside("xt"), sites.stepped_fits(xs, "out" if dynamics.has_diffusion else "xt")),
        MASK,
        wide_rows=dynamics.wide,
    )


def tamed(dynamics: Dynamics, moves: Vector, step: Node, noise: Matrix) -> Vector:
    if not dynamics.is_superlinear:
        return moves
    sizes = zip(dynamics.sites.load("xt"), noise.pivots(), strict=True)
    return tuple(map(_tamed, moves, (1 + fn.sqrt(abs(x)) + 4 * fn.sqrt(step * variance) for x, variance in sizes)))


def _tamed(move: Node, reach: Node) -> Node:
    """Euler's steps overshoot without bound on a drift that outgrows x. This changes a short step in fifth order."""
    square = (move / reach) * (move / reach)
    return fn.where(square > 1e8, fn.where(move < 0, -reach, reach), move / fn.sqrt(fn.sqrt(1 + square * square)))
