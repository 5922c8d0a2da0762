"""The driver: from a declaration to a `Model`.

declaration → transition law → scheme → kernel IR → (at first launch) Triton | Numba | PyTorch
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus.budget import Result, within_budget
from dmmc.errors import Error
from dmmc.ir.program import Choices, Program, Site
from dmmc.language.by_site import BySite
from dmmc.language.generator import Generator
from dmmc.language.product import Product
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
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel
from dmmc.schemes.chain_program import chain_program
from dmmc.schemes.counts import counts_program
from dmmc.schemes.dense_program import dense_program
from dmmc.schemes.gaussian_program import gaussian_program
from dmmc.schemes.potentials import adapted
from dmmc.schemes.sampled_program import sampled_program
from dmmc.schemes.shared_clock import shared_clock
from dmmc.schemes.wide import wide_program

MAX_PROPOSALS = 64
_MOST_CALLS = 40_000_000
_OBJECTIVES = ("auto", "incoming", "density_free", "logistic")
_SCHEMES: dict[type, Callable[..., Program]] = {
    GaussianLaw: gaussian_program,
    TargetRateLaw: chain_program,
    DenseLaw: dense_program,
    CountsLaw: counts_program,
    WideGaussianLaw: wide_program,
}


def compile(
    generator: Generator | Product,
    predict: Any = None,
    *,
    objective: Any = "auto",
    t_min: float | None = None,
    backend: str = "auto",
    proposals: int = 8,
) -> Model:
    """The loss and the sampler of a generator, for a network of your own.

    Args:
        generator: The forward process.
        predict: What the network returns. For a Gaussian law or its image: "noise" (the default), "score",
            "data", "velocity" or "flow". For a finite chain: "data" (the default) or "log_ratio". For another
            diffusion: "score". For any process, and the only choice with continuous jumps: "potential".
        objective: "incoming" needs a transition density, and is the default where there is one. "density_free"
            needs none. "logistic", the default for continuous jumps, has the same minimiser and is bounded below.
        t_min: Training covers [t_min, horizon]. By default, the time at which the noise starts to matter.
        backend: "triton", "numba" or "torch"; "auto" picks the fastest for the tensors' device.
        proposals: At how many jumps a potential is rated: per sample in training, and per site in a step.

    For a `Product`, `predict` and `objective` may be dicts by part.
    """
    if isinstance(generator, Product):
        return _product(generator, predict, objective, t_min=t_min, backend=backend, proposals=proposals)
    if not isinstance(generator, Generator):
        raise Error(f"compile takes a dmmc.Generator, not {type(generator).__name__}.")
    choices = _choices(predict, objective, t_min, proposals)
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
    return Model(program, backend, generator.reference, generator.auxiliary | means)


def _in_bounded_time(stage: Callable[[], Result]) -> Result:
    if (result := within_budget(stage, _MOST_CALLS)) is None:
        raise Error(
            "This generator is too intricate to compile: sympy passed its limit of work. Simplify its expressions, "
            "put their numbers in a dmmc.Table, or use a smaller site."
        )
    return result


def _product(product: Product, predict: Any, objective: Any, **options: Any) -> Model:
    for choice in (predict, objective):
        if isinstance(choice, dict) and not set(choice) <= set(product.parts):
            raise Error(f"{choice} must have entries among the product's parts, {', '.join(product.parts)}.")
    parts = {}
    for name, part in product.parts.items():
        own = [c.get(name, auto) if isinstance(c, dict) else c for c, auto in ((predict, None), (objective, "auto"))]
        try:
            parts[name] = compile(part, own[0], objective=own[1], **options)
        except Error as error:
            raise Error(f"In the part {name!r}: {error}") from None
    return ProductModel(shared_clock([part.program for part in parts.values()]), parts, options["backend"])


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


def _choices(predict: Any, objective: Any, t_min: Any, proposals: Any) -> Choices:
    if not isinstance(predict, str | None):
        raise Error(f"predict must be a name such as 'noise' or 'data', not {predict!r}.")
    if objective not in _OBJECTIVES:
        raise Error(f"objective={objective!r} is not known. Use one of {', '.join(_OBJECTIVES)}.")
    if t_min is not None and not isinstance(t_min, numbers.Real):
        raise Error(f"t_min must be a number, not {t_min!r}.")
    if not (isinstance(proposals, numbers.Integral) and int(proposals) in range(2, MAX_PROPOSALS + 1, 2)):
        raise Error(f"proposals must be an even number from 2 to the limit of {MAX_PROPOSALS}, not {proposals!r}.")
    return Choices(
        predict, None if objective == "auto" else objective, None if t_min is None else float(t_min), int(proposals)
    )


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
