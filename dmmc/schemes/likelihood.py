"""The kernels that likelihoods need beyond those of training and sampling."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Matrix, Vector
from dmmc.ir.nodes import Dice, named
from dmmc.language.walls import Wall
from dmmc.schemes.common import MASK, loss_outputs, row_output
from dmmc.schemes.dynamics import Dynamics
from dmmc.schemes.gaussian import GaussianScheme
from dmmc.schemes.motion import motion_loss, training_cutoff
from dmmc.schemes.proposals import Proposals
from dmmc.schemes.weighted import jump_loss

_WALL_LAYER = 0.05  # of the width, at the horizon


def gaussian_likelihood_kernels(scheme: GaussianScheme) -> list[Kernel]:
    now, (from_state, from_out) = scheme.now, scheme.prediction.noise
    matrices = {"signal": now.signal, "factor": scheme.factor, "slope": now.slope, "noise": now.noise}
    matrices |= {"from_state": from_state, "from_out": from_out}
    law = [row_output(name, matrix.entries()) for name, matrix in matrices.items()]
    law += [row_output("shift", now.shift), row_output("forcing", now.forcing)]
    geometry = (
        row_output("state", scheme.natural("xt")),
        row_output("stretch", scheme.of_state("xt", lambda g, x: 1 / g.diff(x))),
        row_output("stretch_slope", scheme.of_state("xt", lambda g, x: (1 / g.diff(x)).diff(x))),
    )
    declared = row_output("xt", scheme.declared(scheme.sites.load("natural")))
    return [
        Kernel(
            "gaussian_law", "The law's matrices, and those from an output to its noise.", tuple(law), wide_rows=True
        ),
        Kernel("geometry", "z = g(x), with h = 1/g' and its derivative.", geometry),
        Kernel("from_natural", "x, given z.", (declared,)),
    ]


def wide_likelihood_kernels(kernels: list[Kernel]) -> list[Kernel]:
    """A wide site has both changes of variable already, as stages of other calls."""
    names = {"conditioning": "geometry", "noised": "from_natural"}
    return [replace(kernel, name=names[kernel.name], checks=()) for kernel in kernels if kernel.name in names]


def sampled_likelihood_kernels(dynamics: Dynamics, objective: str) -> list[Kernel]:
    """A kernel called bound_NAME stands in for NAME where the training loss is no bound."""
    kernels = [_flux(dynamics)] if dynamics.moves else []
    if dynamics.moves and objective != "incoming" and any(map(_is_pole, dynamics.walls)):
        kernels.append(_refusal_at_a_pole(dynamics))
    elif dynamics.moves and objective != "incoming" and dynamics.reflecting:
        kernels.append(_motion_between_walls(dynamics))
    if objective == "logistic":
        time, cutoff = dynamics.clock.t, training_cutoff(dynamics)
        propose = Proposals(dynamics).kernel("propose", time, cutoff, training=True, logistic=False)
        kernels += [replace(kernel, name=f"bound_{kernel.name}") for kernel in (propose, jump_loss("density_free"))]
    return kernels


def _flux_terms(dynamics: Dynamics, score: Vector) -> tuple[Vector, Vector]:
    """b − ½∇·D and Ds. The probability flux is p times the first, less half of the second."""
    diffusion = dynamics.diffusion
    values = dynamics.at(dynamics.sites.load("xt"), dynamics.clock.t, training_cutoff(dynamics), Dice())
    drift = values.each(dynamics.flow_drift)
    return drift, Matrix(dynamics.size, lambda i, j: values(diffusion[i, j]))(score)


def _flux(dynamics: Dynamics) -> Kernel:
    drift, pull = _flux_terms(dynamics, dynamics.sites.load("out"))
    outputs = row_output("drift", drift), row_output("pull", pull)
    return Kernel("flux", "b - div(D)/2, and D times a score.", outputs, (), MASK, wide_rows=dynamics.wide)


def _is_pole(wall: Wall) -> bool:
    return bool(np.allclose(wall.order, 1, atol=1e-3) and np.median(wall.power) < -1e-3)


def _refusal_at_a_pole(dynamics: Dynamics) -> Kernel:
    message = (
        f"The density of this process is infinite on a wall of {dynamics.space}, and it has no known transition law. "
        "The bound is then a difference of two infinite terms, which draws cannot estimate. Strengthen the inward "
        "drift at that wall to half the slope of D or more, give a transition=, or use model.log_prob."
    )
    never = Check(dynamics.clock.t < 0, "t", message)
    return replace(motion_loss(dynamics), name="bound_motion_loss", checks=(never,))


def _motion_between_walls(dynamics: Dynamics) -> Kernel:
    """The density-free form with no taper, plus what integrating by parts leaves on each wall.

    That term is the density on the wall times the inward part of Ds − b + ½∇·D. It is read from a thin layer, with a
    weight that is exact for a linear profile. The layer thins as √t, to stay well within the noise.
    """
    unwalled = copy.copy(dynamics)
    unwalled.reflecting = []
    interior, sites, space = motion_loss(unwalled), dynamics.sites, dynamics.space
    out, x = sites.buffer("out", 2), sites.load("xt")
    drift, pull = _flux_terms(dynamics, tuple(out[i] for i in range(dynamics.size)))
    width = 2 * float(space.neutral - space.lower)
    layer = named("layer", _WALL_LAYER * width * fn.sqrt(dynamics.clock.t * (1 / dynamics.end_time)))
    terms = []
    for wall in dynamics.reflecting:
        depth = (x[wall.axis] - float(wall.place)) * wall.inward / layer
        inflow = wall.inward * (pull[wall.axis] - drift[wall.axis])
        terms.append(fn.where(depth < 1, (4 - 6 * depth) / layer * inflow, 0.0))
    on_walls = loss_outputs(fn.total(terms), out, by_column=False, signed=True)[0]
    values = row_output("values", (interior.outputs[0].values[0] + on_walls.values[0],))
    summary = "The density-free form of drift and diffusion per site, with its term on the walls."
    return replace(interior, name="bound_motion_loss", summary=summary, outputs=(values,))
