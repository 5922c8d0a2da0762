"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.chains import masking, uniform
from dmmc.processes.diffusions import geometric_brownian, variance_preserving
from dmmc.processes.jumps import alpha_stable, jump_diffusion, torus_jumps

__all__ = [
    "alpha_stable",
    "geometric_brownian",
    "jump_diffusion",
    "masking",
    "torus_jumps",
    "uniform",
    "variance_preserving",
]
