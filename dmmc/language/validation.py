"""Rejects ill-formed mathematics, and shows a point where it fails.

Signs and limits are probed numerically on a fixed grid: that is quick, and cannot hang as a proof can.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc import disk
from dmmc.errors import Error
from dmmc.language.by_site import BySite, at_site
from dmmc.language.chain_checks import check_chain
from dmmc.language.continuous_checks import check_continuous
from dmmc.language.fingerprint import fingerprint, source_is_unchanged
from dmmc.language.probing import Terms
from dmmc.language.spaces import Continuous, Discrete, Space
from dmmc.language.symbols import Parameter, Schedule, Table, t


def validate(terms: Terms) -> None:
    """Terms that have passed before, in any process, are not probed again."""
    key = fingerprint(terms)
    if key is None or disk.recall("valid", key) is None:
        _check_terms(terms)
        if key and source_is_unchanged():
            disk.keep("valid", key, b"")


def _check_terms(terms: Terms) -> None:
    space = terms.space
    check_symbols(terms.drift, "drift", space, space.xs)
    check_symbols(terms.diffusion, "diffusion", space, space.xs)
    check_symbols(terms.jump, "jump", space, space.xs + space.ys)
    everything = sp.Tuple(terms.drift, terms.diffusion, terms.jump)
    check_names(everything)
    if abstract := everything.atoms(AppliedUndef):
        # An unspecified schedule has a derivation, but no values to probe.
        for function in abstract:
            if function.args != (t,):
                raise Error(f"{function} is an undefined function, which cannot be compiled. Write it out.")
        return
    for case in BySite(everything).probes():
        drift, diffusion, jump = at_site(everything, case)
        try:
            _check_values(terms._replace(drift=drift, diffusion=diffusion, jump=jump))
        except Error as error:
            if not case:
                raise
            where = ", ".join(f"{name} = {float(number):g}" for name, number in case.items())
            raise Error(f"At the sites where {where}: {error}") from None


def _check_values(terms: Terms) -> None:
    space = terms.space
    if isinstance(space, Discrete):
        noisy = check_chain(terms, space)
    else:
        assert isinstance(space, Continuous)
        noisy = check_continuous(terms, space)
    if not noisy:
        raise Error("The generator has no noise: give a diffusion, a volatility or a jump rate that is not zero.")


def check_symbols(expr: Any, name: str, space: Space, allowed: tuple[sp.Symbol, ...]) -> None:
    """Refuses symbols other than `allowed`, `dmmc.t` and parameters."""
    for symbol in sorted(expr.free_symbols - {t, *allowed}, key=str):
        if isinstance(symbol, Parameter):
            continue
        if symbol in space.ys + space.x0s:
            raise Error(f"{name} depends on {symbol}: E.y belongs in jump alone, and E.x0 in no term. Use E.x.")
        if symbol.name == "t":
            fix = "Use dmmc.t for time."
        elif symbol.name[0] in "xy":
            fix = f"Use E.x for the state and E.y for a jump's target, where E is this {space}."
        else:
            fix = f"Give it a value with dmmc.Parameter({symbol.name!r}, value)."
        raise Error(f"{name} holds the stray symbol {symbol.name!r}. {fix}")


def check_names(everything: sp.Tuple) -> None:
    schedules = {s.args[:2] for s in everything.atoms(Schedule)}
    if len(schedules) > len(dict(schedules)):  # sympy.factor and its kin may have rearranged one copy's definition
        schedules = {(name, sp.expand(definition.expr)) for name, definition in schedules}
    named = everything.atoms(Parameter, Table) | schedules
    names = Counter((item[0] if isinstance(item, tuple) else item).name for item in named)
    for name, count in sorted(names.items()):
        if count > 1:
            raise Error(f"The name {name!r} stands for {count} different values. Give each its own name.")
