"""Rule of last resort on a continuous space: simulate the generator."""

from __future__ import annotations

from dmmc.laws.base import Formula
from dmmc.laws.sampled import SampledLaw


class SimulatedLaw(SampledLaw):
    def explain(self, reasons: list[str]) -> None:
        """`reasons` are why the other rules did not apply."""
        self.rule = (
            f"No transition law is known: {'; '.join(reasons)}. So the forward process is simulated, and training "
            f"uses a density-free loss.{self.samplers()}"
        )

    def formulas(self) -> list[Formula]:
        return self.total_rate()
