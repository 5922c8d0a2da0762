"""Finds the laws of a generator by trying each rule in turn."""

from __future__ import annotations

from dmmc.language.generator import Generator
from dmmc.laws.base import NoMatch, Reference, Transition
from dmmc.laws.counts import CountsLaw
from dmmc.laws.declared import verify
from dmmc.laws.dense import DenseLaw
from dmmc.laws.gaussian import GaussianLaw
from dmmc.laws.images import ImagesLaw
from dmmc.laws.levy import LevyLaw
from dmmc.laws.simulated import SimulatedLaw
from dmmc.laws.square_root import SquareRootLaw
from dmmc.laws.target_rate import TargetRateLaw
from dmmc.laws.wide import WideGaussianLaw
from dmmc.laws.wright_fisher import JacobiLaw, WrightFisherLaw

RULES = (
    WideGaussianLaw,
    GaussianLaw,
    TargetRateLaw,
    DenseLaw,
    CountsLaw,
    ImagesLaw,
    SquareRootLaw,
    JacobiLaw,
    WrightFisherLaw,
    LevyLaw,
    SimulatedLaw,
)


class UnknownLaw(Transition):
    def __init__(self, reasons: list[str]) -> None:
        self.rule = f"No transition law is known: {'; '.join(reasons)}."


def transition_law(generator: Generator) -> Transition:
    if generator.transition is not None:
        verify(generator)
    reasons: list[str] = []
    for rule in RULES if generator.wide is None else (WideGaussianLaw,):
        try:
            law = rule(generator)
            if isinstance(law, SimulatedLaw):
                law.explain(reasons)
            return law
        except NoMatch as mismatch:
            reasons += [reason for reason in [str(mismatch)] if reason and reason not in reasons]
    return UnknownLaw(reasons)


def reference_law(generator: Generator, transition: Transition) -> Reference:
    if generator.reference is not None:
        return Reference(f"Given in the declaration: {generator.reference}.")
    return transition.reference()
