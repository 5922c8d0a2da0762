"""`Generator`: the declaration of a forward Markov process."""

from __future__ import annotations

import copy
import functools
from typing import Any

import sympy as sp

from dmmc.errors import Error
from dmmc.language.exact import MAX_WRITTEN_OUT, expression, expressions
from dmmc.language.notebook import ShownInNotebooks
from dmmc.language.probing import Terms
from dmmc.language.spaces import Discrete, Real, Space, Torus
from dmmc.language.symbols import positive_number
from dmmc.language.validation import check_symbols, validate
from dmmc.language.wide import WideTerms
from dmmc.language.wide_reader import declared_wide


class Generator(ShownInNotebooks):
    """The generator of one site's forward process, which acts on every site of a tensor independently.

        L f = b·∇f + ½ D:∇²f + ∫ (f(y) − f(x) − χ (y−x)·∇f) k(x→y) dy

    Args:
        space: The site's space; its `x` and `y` and `dmmc.t` are the symbols to write with.
        drift: b. On a vector space a scalar stands for every coordinate.
        diffusion: D. On a vector space a scalar means D·I.
        jump: k, the rate from `E.x` to `E.y`: a density in y on a continuous space, a rate on a finite
            one, where its value at y = x is ignored.
        volatility: σ with D = σσᵀ, in place of `diffusion`.
        compensated: Whether χ is 1 for |y−x| < 1. Otherwise χ = 0.
        horizon: The end T of forward time.
        reference: A `torch.distributions` law of one site to start sampling from.
        transition: The density p(x | x₀) at time t, in `E.x`, `E.x0` and `dmmc.t`. It is checked against the
            forward equation, and serves where no rule derives one.
        auxiliary: Coordinates that the data lacks, each with a `torch.distributions` law at time 0, as in
            `{E.x[1]: Normal(0, 0.1)}`.

    Whatever the space, `drift` is kept as a column and `diffusion` as a square matrix. A site of more than 16
    coordinates keeps `wide` instead, and writes those two out when they are asked for.
    """

    wide: WideTerms | None = None

    def __init__(
        self,
        space: Space,
        drift: Any = 0,
        diffusion: Any = 0,
        jump: Any = 0,
        *,
        volatility: Any = None,
        compensated: bool = False,
        horizon: Any = 1,
        reference: Any = None,
        transition: Any = None,
        auxiliary: Any = None,
    ) -> None:
        if not isinstance(space, Space):
            raise Error(f"The first argument must be a space, such as dmmc.Real(), not {space!r}.")
        if not isinstance(compensated, bool):
            raise Error(f"compensated must be True or False, not {compensated!r}.")
        self.space = space
        self.jump = _scalar(expressions(jump, "jump"))
        self.compensated = compensated and not isinstance(space, Discrete)
        self.horizon = positive_number(horizon, "horizon")
        self.reference = _reference(reference, space)
        self.transition = _transition(transition, space)
        self.auxiliary = _auxiliary(auxiliary, space)
        self.end_time = float(self.horizon)
        if len(space.xs) > MAX_WRITTEN_OUT:
            self.wide = declared_wide(space, drift, diffusion, volatility, self.jump, self.end_time)
            return
        self.drift = _column(expressions(drift, "drift"), space)
        self.diffusion = _diffusion(expressions(diffusion, "diffusion"), volatility, space)
        validate(Terms(space, self.drift, self.diffusion, self.jump, self.end_time))

    @functools.cached_property
    def drift(self) -> sp.ImmutableMatrix:
        assert self.wide is not None
        return self.wide.drift_entries(self.space)

    @functools.cached_property
    def diffusion(self) -> sp.ImmutableMatrix:
        assert self.wide is not None
        return self.wide.diffusion_entries(self.space)

    def without_jumps(self, added_drift: sp.MatrixBase) -> Generator:
        """The motion between jumps, unwrapped. It need not be a valid declaration by itself: it may have no noise."""
        motion = copy.copy(self)
        motion.drift, motion.jump, motion.compensated = self.drift + added_drift, sp.S.Zero, False
        if isinstance(self.space, Torus):
            motion.space = Real(self.space.d)
        return motion

    def __repr__(self) -> str:
        if self.wide is not None:
            return f"Generator({self.space}, coupled by constant matrices, horizon={self.horizon})"
        terms = {"drift": self.drift, "diffusion": self.diffusion}
        parts = [
            f"{name}={term[0] if self.space.d is None else term.tolist()}"
            for name, term in terms.items()
            if any(entry != 0 for entry in term)
        ]
        parts += [f"jump={self.jump}"] * (self.jump != 0) + ["compensated=True"] * self.compensated
        return f"Generator({self.space}, {', '.join(parts)}, horizon={self.horizon})"


def _scalar(jump: Any) -> sp.Expr:
    if jump.is_Matrix and jump.shape != (1, 1):
        raise Error(
            f"jump must be one scalar rate from E.x to E.y, but has shape {jump.shape}. "
            'For a matrix of rates write dmmc.Table("Q", array)[E.x, E.y].'
        )
    return jump[0] if jump.is_Matrix else jump


def _column(drift: Any, space: Space) -> sp.ImmutableMatrix:
    size = len(space.xs)
    if not drift.is_Matrix:
        return sp.ImmutableMatrix([drift] * size)
    if drift.shape not in ((size, 1), (1, size)):
        raise Error(f"drift has shape {drift.shape}, but on {space} it must have {size} entries.")
    return drift.reshape(size, 1)


def _diffusion(diffusion: Any, volatility: Any, space: Space) -> sp.ImmutableMatrix:
    size = len(space.xs)
    if volatility is not None:
        if diffusion != 0:
            raise Error("Give diffusion or volatility, not both: diffusion = volatility·volatilityᵀ.")
        volatility = expressions(volatility, "volatility")
        if volatility.is_Matrix and volatility.rows != size:
            raise Error(f"volatility has shape {volatility.shape}, but on {space} it must have {size} rows.")
        diffusion = volatility * volatility.T if volatility.is_Matrix else volatility**2
    if not diffusion.is_Matrix:
        return sp.ImmutableMatrix(sp.diag(*[diffusion] * size))
    if diffusion.shape != (size, size):
        raise Error(
            f"diffusion has shape {diffusion.shape}, but on {space} it must be a scalar or of shape "
            f"({size}, {size}). For a diagonal matrix write sympy.diag(...)."
        )
    return diffusion


def _reference(reference: Any, space: Space) -> Any:
    if reference is None:
        return None
    from torch.distributions import Distribution  # declaring and deriving do not otherwise need torch

    if not isinstance(reference, Distribution):
        raise Error(f"reference must be a torch.distributions law of one site, not {reference!r}.")
    shape = tuple(reference.batch_shape + reference.event_shape)
    if shape not in ((), (len(space.xs),)):
        raise Error(f"reference draws values of shape {shape}, which is not one site of {space}.")
    return reference


def _transition(transition: Any, space: Space) -> sp.Expr | None:
    if transition is None:
        return None
    density = expression(transition, "transition")
    check_symbols(density, "transition", space, space.xs + space.x0s)
    return density


def _auxiliary(auxiliary: Any, space: Space) -> dict[int, Any]:
    """By axis."""
    if auxiliary is None:
        return {}
    from torch.distributions import Distribution

    if not (isinstance(auxiliary, dict) and set(auxiliary) < set(space.xs)):
        raise Error(
            "auxiliary must be a dict from some, but not all, of the coordinates E.x[i] to their laws at time 0."
        )
    for x, law in auxiliary.items():
        if not isinstance(law, Distribution) or law.batch_shape + law.event_shape != ():
            raise Error(f"The auxiliary {x} needs a torch.distributions law of one number, not {law!r}.")
    return {space.xs.index(x): law for x, law in auxiliary.items()}
