"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.bounded import cox_ingersoll_ross, jacobi, reflected, torus_brownian, wright_fisher
from dmmc.processes.chains import masking, uniform
from dmmc.processes.diffusions import geometric_brownian, variance_preserving
from dmmc.processes.jumps import alpha_stable, jump_diffusion, torus_jumps

__all__ = [
    "alpha_stable",
    "cox_ingersoll_ross",
    "geometric_brownian",
    "jacobi",
    "jump_diffusion",
    "masking",
    "reflected",
    "torus_brownian",
    "torus_jumps",
    "uniform",
    "variance_preserving",
    "wright_fisher",
]
