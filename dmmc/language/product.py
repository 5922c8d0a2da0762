"""`Product`: generators that run side by side on a dict of tensors."""

from __future__ import annotations

import math

from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.notebook import ShownInNotebooks


class Product(ShownInNotebooks):
    """`Product(image=g1, label=g2)` noises each entry of a dict by its own generator, on one clock."""

    def __init__(self, /, *unnamed: Generator, **parts: Generator) -> None:
        if unnamed or not parts:
            raise Error("Product takes generators by name, as in dmmc.Product(image=g1, label=g2).")
        for name, part in parts.items():
            if not isinstance(part, Generator):
                raise Error(f"The part {name!r} must be a dmmc.Generator, not {type(part).__name__}.")
        first = next(iter(parts.values()))
        if not all(math.isclose(part.end_time, first.end_time) for part in parts.values()):
            listed = ", ".join(f"{name} {part.end_time:g}" for name, part in parts.items())
            raise Error(
                f"The parts of a Product share one clock, but their horizons differ: {listed}. To run a process of "
                "horizon T in time 1, put T·t for t and multiply its drift, diffusion and jump by T."
            )
        self.parts, self.end_time = parts, first.end_time

    def __repr__(self) -> str:
        return f"Product({', '.join(f'{name}={part!r}' for name, part in self.parts.items())})"
