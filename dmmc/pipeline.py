"""The symbolic work of `compile`: declaration → transition law → scheme → kernel IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.budget import Result, within_budget
from dmmc.errors import Error
from dmmc.ir.program import Choices, Program, Site
from dmmc.language.by_site import BySite
from dmmc.language.generator import Generator
from dmmc.language.spaces import MAX_COUNT, Continuous, Counts, Finite, Simplex, Space
from dmmc.laws.base import Transition
from dmmc.laws.counts import CountsLaw
from dmmc.laws.dense import DenseLaw
from dmmc.laws.gaussian import GaussianLaw
from dmmc.laws.rules import transition_law
from dmmc.laws.sampled import SampledLaw
from dmmc.laws.target_rate import TargetRateLaw
from dmmc.laws.wide import WideGaussianLaw
from dmmc.lower.expressions import NotLowerable
from dmmc.schemes.chain_program import chain_program
from dmmc.schemes.counts_program import counts_program
from dmmc.schemes.dense_program import dense_program
from dmmc.schemes.gaussian_program import gaussian_program
from dmmc.schemes.potentials import adapted
from dmmc.schemes.sampled_program import sampled_program
from dmmc.schemes.wide import wide_program

_MOST_CALLS = 40_000_000
_SCHEMES: dict[type, Callable[..., Program]] = {
    GaussianLaw: gaussian_program,
    TargetRateLaw: chain_program,
    DenseLaw: dense_program,
    CountsLaw: counts_program,
    WideGaussianLaw: wide_program,
}


def derived(generator: Generator, choices: Choices) -> tuple[Program, dict[int, float]]:
    """The program, and the mean of each auxiliary coordinate whose law its kernels integrate out."""
    terms = (generator.drift, generator.diffusion, generator.jump) if generator.wide is None else ()
    _require_values(*terms)
    law = _in_bounded_time(lambda: transition_law(generator))  # sympy: which rule applies, and its coefficients
    if not isinstance(law, GaussianLaw) and (varying := BySite(*terms).parameters):
        raise Error(
            f"Parameter {varying[0].name!r} varies by site, which needs a Gaussian law, or its image under one change "
            "of variable for all sites. Give it one value, or run a generator per channel in a dmmc.Product."
        )
    try:
        program = _in_bounded_time(lambda: _program(generator, law, choices))  # IR: no sympy from here on
    except NotLowerable as error:
        raise Error(f"The process needs {error}, which cannot be compiled. Write it with other functions.") from None
    means = {axis: mean for axis, (mean, _) in law.integrated_out.items()} if isinstance(law, GaussianLaw) else {}
    return program, means


def _in_bounded_time(stage: Callable[[], Result]) -> Result:
    if (result := within_budget(stage, _MOST_CALLS)) is None:
        raise Error(
            "This generator is too intricate to compile: sympy passed its limit of work. Simplify its expressions, "
            "put their numbers in a dmmc.Table, or use a smaller site."
        )
    return result


def _program(generator: Generator, law: Transition, choices: Choices) -> Program:
    site = _site(generator.space)
    if isinstance(law, SampledLaw):
        return sampled_program(law, site, choices)
    if type(law) not in _SCHEMES:
        raise Error(f"{law.rule} dmmc.derive still applies.")
    scheme = _SCHEMES[type(law)]
    if choices.predict != "potential" and choices.objective in (None, "incoming"):
        return scheme(law, site, choices.predict, choices.t_min)
    # The density-free forms need the output to be a derivative of something: a score, or a potential's ratios.
    if site.states:
        options = ["potential"], ["incoming", "density_free", "logistic"], f"objective={choices.objective!r} on a chain"
    else:
        options = ["score", "potential"], ["incoming", "density_free"], "a diffusion with that objective or prediction"
    predict, objective = choices.settled(*options)
    program = scheme(law, site, "log_ratio" if site.states else "score", choices.t_min)
    return adapted(program, generator, predict, objective, choices.proposals)


def _require_values(*terms: Any) -> None:
    for function in sp.Tuple(*terms).atoms(AppliedUndef):
        raise Error(
            f"{function} is an undefined function, which cannot be compiled. Give it a definition with "
            f"dmmc.Parameter({function.name!r}, expression in dmmc.t)."
        )


def _site(space: Space) -> Site:
    if isinstance(space, Finite):
        return Site(f"Finite({space.n})", states=space.n, reserved=space.reserved or ())
    if isinstance(space, Counts):
        return Site(repr(space), states=MAX_COUNT + 1)
    assert isinstance(space, Continuous)
    lower, upper, period = map(float, (space.lower, space.upper, space.period))
    return Site(repr(space), space.d, lower, period=period, upper=upper, simplex=isinstance(space, Simplex))
