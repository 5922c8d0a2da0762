"""Ready declarations, written with the public DSL alone. Each is a function that returns a `Generator`."""

from dmmc.processes.chains import masking, uniform
from dmmc.processes.diffusions import geometric_brownian, variance_preserving

__all__ = ["geometric_brownian", "masking", "uniform", "variance_preserving"]
