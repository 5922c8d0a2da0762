"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.chains import blackout, gidd, masking, ordinal, uniform
from dmmc.processes.diffusions import geometric_brownian, variance_preserving
from dmmc.processes.jumps import alpha_stable, jump_diffusion, torus_jumps

__all__ = [
    "alpha_stable",
    "blackout",
    "geometric_brownian",
    "gidd",
    "jump_diffusion",
    "masking",
    "ordinal",
    "torus_jumps",
    "uniform",
    "variance_preserving",
]
