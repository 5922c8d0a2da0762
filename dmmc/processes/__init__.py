"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.chains import masking, uniform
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
    "edm",
    "geometric_brownian",
    "jump_diffusion",
    "masking",
    "rectified_flow",
    "sub_variance_preserving",
    "torus_jumps",
    "uniform",
    "variance_exploding",
    "variance_preserving",
]
