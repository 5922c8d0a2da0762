"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.auxiliary import damped_langevin
from dmmc.processes.bounded import cox_ingersoll_ross, jacobi, reflected, torus_brownian, wright_fisher
from dmmc.processes.chains import blackout, gidd, masking, ordinal, uniform
from dmmc.processes.diffusions import (
    edm,
    geometric_brownian,
    rectified_flow,
    sub_variance_preserving,
    variance_exploding,
    variance_preserving,
)
from dmmc.processes.jumps import alpha_stable, jump_diffusion, torus_jumps

__all__ = [
    "alpha_stable",
    "blackout",
    "cox_ingersoll_ross",
    "damped_langevin",
    "edm",
    "geometric_brownian",
    "gidd",
    "jacobi",
    "jump_diffusion",
    "masking",
    "ordinal",
    "rectified_flow",
    "reflected",
    "sub_variance_preserving",
    "torus_brownian",
    "torus_jumps",
    "uniform",
    "variance_exploding",
    "variance_preserving",
    "wright_fisher",
]
