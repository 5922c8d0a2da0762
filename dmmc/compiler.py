"""The driver: from a declaration to a `Model`.

declaration → transition law → scheme → kernel IR → (at first launch) Triton | Numba | PyTorch
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.errors import Error
from dmmc.ir.program import Program, Site
from dmmc.language.generator import Generator
from dmmc.language.spaces import Continuous, Finite, Space
from dmmc.laws.gaussian import GaussianLaw
from dmmc.laws.rules import transition_law
from dmmc.laws.target_rate import TargetRateLaw
from dmmc.runtime.model import Model
from dmmc.schemes.chain_program import chain_program
from dmmc.schemes.gaussian_program import gaussian_program

_SCHEMES: dict[type, Callable[..., Program]] = {GaussianLaw: gaussian_program, TargetRateLaw: chain_program}


def compile(
    generator: Generator,
    predict: str | None = None,
    *,
    objective: str = "auto",
    t_min: float | None = None,
    backend: str = "auto",
) -> Model:
    """The loss and the sampler of a generator, for a network of your own.

    Args:
        generator: The forward process.
        predict: What the network returns. For a Gaussian law or its image: "noise" (the default), "score",
            "data", "velocity" or "flow". For a finite chain: "data" (the default) or "log_ratio".
        objective: "incoming", the form of the path loss that needs a transition law, or "auto".
        t_min: Training covers [t_min, horizon]. By default, the time at which the noise starts to matter.
        backend: "triton", "numba" or "torch"; "auto" picks the fastest for the tensors' device.
    """
    if not isinstance(generator, Generator):
        raise Error(f"compile takes a dmmc.Generator, not {type(generator).__name__}.")
    if objective not in ("auto", "incoming"):
        raise Error(f"objective={objective!r} is not available. Use 'incoming' or 'auto'.")
    if t_min is not None and not isinstance(t_min, numbers.Real):
        raise Error(f"t_min must be a number, not {t_min!r}.")
    if not isinstance(predict, str | None):
        raise Error(f"predict must be a name such as 'noise' or 'data', not {predict!r}.")
    _require_values(generator.drift, generator.diffusion, generator.jump)

    law = transition_law(generator)  # sympy: which rule applies, and the law's coefficients
    if type(law) not in _SCHEMES:
        raise Error(
            f"{law.rule} compile needs an affine drift with state-free diffusion, perhaps after a change of "
            "variable, or a finite chain whose rate depends on the target only. dmmc.derive still applies."
        )
    t_min = None if t_min is None else float(t_min)
    program = _SCHEMES[type(law)](law, _site(generator.space), predict, t_min)  # IR: no sympy from here on
    return Model(program, backend, generator.reference)


def _require_values(*terms: Any) -> None:
    for function in sp.Tuple(*terms).atoms(AppliedUndef):
        raise Error(
            f"{function} is an undefined function, which cannot be compiled. Give it a definition with "
            f"dmmc.Parameter({function.name!r}, expression in dmmc.t)."
        )


def _site(space: Space) -> Site:
    if isinstance(space, Finite):
        return Site(f"Finite({space.n})", states=space.n, reserved=space.reserved or ())
    assert isinstance(space, Continuous)
    return Site(repr(space), space.d, float(space.lower))
