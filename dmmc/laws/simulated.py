"""Rule of last resort on a continuous space: simulate the generator."""

from __future__ import annotations

from dmmc.laws.base import Formula
from dmmc.laws.sampled import SampledLaw


class SimulatedLaw(SampledLaw):
    def explain(self, reasons: list[str]) -> None:
        """`reasons` are why the other rules did not apply."""
        declared = self.generator.transition is not None and not self.jumps.components
        loss = "the declared density, which solves the forward equation" if declared else "a density-free loss"
        self.rule = (
            f"No transition law is {'derived' if declared else 'known'}: {'; '.join(reasons)}. "
            f"So the forward process is simulated, and training uses {loss}.{self.samplers()}"
        )

    def formulas(self) -> list[Formula]:
        return self.total_rate()
