"""The coordinate z = ∫ dx/√D, in which a diffusion's noise no longer depends on its state."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import sympy as sp

from dmmc.calculus.budget import within_budget
from dmmc.calculus.integrals import agree, antiderivative, is_tame, shortest
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_points
from dmmc.language.spaces import Continuous, Simplex
from dmmc.language.symbols import Coordinate, t
from dmmc.laws.base import NoMatch

Z = Coordinate("z", real=True)


class Change(NamedTuple):
    """z = `forward`(x) and x = `inverse`(Z): a rising map of one coordinate's range onto the real line."""

    x: sp.Symbol
    forward: sp.Expr
    inverse: sp.Expr


def natural_coordinate(variance: sp.Expr, x: sp.Symbol, space: Continuous, end_time: float) -> Change:
    """The change for a coordinate whose diagonal entry of D is `variance`. Constant factors are left out."""
    if isinstance(space, Simplex):
        raise NoMatch("")
    if space.is_bounded and (logit := _logit(variance, x, space, end_time)) is not None:
        return logit
    if variance == 0:
        return Change(x, sp.log(x), sp.exp(Z)) if space.is_orthant else Change(x, x, Z)
    others = (t, *(other for other in space.xs if other != x))
    profile = sp.factor_terms(variance).as_independent(x, as_Add=False)[1]
    if profile.has(*others) and is_tame(profile):
        profile = (within_budget(lambda: sp.factor(profile)) or profile).as_independent(x, as_Add=False)[1]
    if profile.has(*others):
        raise NoMatch(f"the diffusion of {x} is not a function of time multiplied by one of {x} alone")
    magnitudes = np.geomspace(0.01, 10, 13)
    points = {x: magnitudes if space.is_orthant else np.concatenate([-magnitudes, magnitudes])}
    if space.is_bounded:
        points = {x: np.linspace(float(space.lower), float(space.upper), 16)[1:-1]}
    slope = shortest(1 / sp.sqrt(profile))
    slope = slope.replace(
        sp.Abs, lambda u: u * int(np.sign(evaluate(u, points)[0])) if _one_sign(u, points) else sp.Abs(u)
    )
    forward = antiderivative(slope, x, points)
    if forward is None:
        raise NoMatch(f"the coordinate ∫ dx/√({profile}) has no closed form on all of {space}")
    forward = min(forward, _as_one_logarithm(forward), key=lambda form: form.count(x))
    for inverse in _inverses(forward, x):
        line = {Z: np.linspace(-9.5, 9.5, 20)}
        inside = np.all((evaluate(inverse, line) > float(space.lower)) & (evaluate(inverse, line) < float(space.upper)))
        if inside and agree(forward.subs(x, inverse), Z, line) and agree(inverse.subs(Z, forward), x, points):
            return Change(x, forward, inverse)
    raise NoMatch(f"z = {forward} does not map {space} onto the real line, with an inverse in closed form")


def _logit(variance: sp.Expr, x: sp.Symbol, space: Continuous, end_time: float) -> Change | None:
    """The log odds, if √D ∝ (x − lo)(hi − x). Written out, it has the same scale on every interval."""
    below, above = x - space.lower, space.upper - x
    ratio = variance / (below * above) ** 2
    points = {symbol: values[:64] for symbol, values in probe_points(space, end_time).items()}
    if not agree(ratio, ratio.xreplace({x: space.neutral}), points):
        return None
    return Change(x, sp.log(below) - sp.log(above), space.lower + (space.upper - space.lower) / (1 + sp.exp(-Z)))


def _one_sign(expr: sp.Expr, points: dict[sp.Symbol, np.ndarray]) -> bool:
    return len(set(np.sign(evaluate(expr, points)))) == 1


def _as_one_logarithm(forward: sp.Expr) -> sp.Expr:
    """x + log(1 − e⁻ˣ) as log(eˣ − 1), which mentions x once and so is easy to invert."""
    if not (forward.is_Add and is_tame(forward)):
        return forward
    return within_budget(lambda: sp.log(sp.expand(sp.exp(forward)))) or forward


def _inverses(forward: sp.Expr, x: sp.Symbol) -> list[sp.Expr]:
    """Candidates for x as a function of Z."""
    left, right = forward, Z
    undo = {sp.log: sp.exp, sp.exp: sp.log, sp.asinh: sp.sinh, sp.sinh: sp.asinh}
    while left != x and left.count(x) == 1:
        constant, rest = left.as_independent(x, as_Add=left.is_Add)
        if left.is_Add or left.is_Mul:
            left, right = rest, right - constant if left.is_Add else right / constant
        elif left.func in undo:
            left, right = left.args[0], undo[left.func](right)
        else:
            break
    if left == x:
        return [right]
    unknown = sp.Dummy()
    equation = left.subs(x, unknown) - right
    roots = within_budget(lambda: sp.solve(equation, unknown, check=False, simplify=False)) if is_tame(left) else None
    return [root for root in roots or () if not root.has(sp.I, sp.LambertW)]
