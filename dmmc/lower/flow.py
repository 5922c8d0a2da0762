"""A `LinearFlow` as IR: its closed form where that is accurate, and its tabulation otherwise."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.matrix import Matrix
from dmmc.ir.nodes import ROW, Node, lift, rewrite
from dmmc.language.by_site import BySite, Case, at_site
from dmmc.language.symbols import t
from dmmc.laws.flow import LinearFlow
from dmmc.laws.tabulation import Tabulation
from dmmc.lower.expressions import NotLowerable, lower, parameter_nodes, site_input
from dmmc.lower.tables import Instant, Tables, instant_of

__all__ = ["Instant", "LoweredFlow", "last_time"]

MAX_TABULATED_CASES = 64
_CASE = site_input("")


def last_time(end_time: float, singular: bool) -> float:
    """Where rates blow up at the horizon, a time just before it stands for the limit from the left."""
    return end_time * (1 - 2.0**-30 if singular else 1)


class LoweredFlow:
    """`at(time)` gives an `Instant`, and `between(later, earlier)` the propagators Φ_{t|s} and Φ_{s|t}.

    Where parameters vary by site, `cases` solves the flow at several sites, and `by_site` has the arrays that
    kernels read, by the names of their inputs.
    """

    def __init__(self, flow: LinearFlow, parameters: Mapping[sp.Symbol, Node] | None = None) -> None:
        flow = flow.written_out()
        rates = (flow.slope, flow.forcing, flow.noise)
        varying = BySite(*rates)

        def solved(cases: list[Case]) -> list[Tabulation]:
            return [Tabulation(flow.mapped(partial(at_site, case=case))) for case in cases]

        probes = varying.probes()
        self.cases = solved(probes)
        self.numbers = max(self.cases, key=lambda numbers: numbers.singular)
        self.size, self.end_time = flow.size, flow.end_time
        self.last_time = last_time(flow.end_time, self.numbers.singular)
        self.by_site = {site_input(p.name).name: p.array for p in varying.parameters}
        parameters = parameters or parameter_nodes(rates)
        self._tables: Tables | None = None
        moments = flow.closed_form()

        def closed_form(time: Node) -> Instant:
            assert moments is not None
            return instant_of([m.tolist() for m in (*moments, *rates)], lambda e: lower(e, t, time, parameters))

        self._at: Callable[[Node], Instant] = closed_form
        if moments is None or not all(map(partial(self._is_accurate, closed_form), self.cases, probes)):
            if varying.count > MAX_TABULATED_CASES:
                raise Error(
                    f"This law has no closed form, so it is tabulated for each value of its parameters. They take "
                    f"{varying.count} values across sites, past the limit of {MAX_TABULATED_CASES}. Use fewer."
                )
            cases = self.cases if varying.count == len(probes) else solved(varying.cases())
            self._tables = Tables(cases, fn.truncate(_CASE[0]) if self.by_site else lift(0))
            self._at = self._tables.at
            self.by_site |= {_CASE.name: varying.index.astype(float)} if self.by_site else {}

    def at(self, time: Node) -> Instant:
        return self._at(time)

    def between(self, later: Node, earlier: Node) -> tuple[Matrix, Matrix]:
        if self._tables is not None:
            return self._tables.between(later, earlier)
        pairs = list(zip(self.at(later).signal.pivots(), self.at(earlier).signal.pivots(), strict=True))
        return Matrix.diagonal([a / b for a, b in pairs]), Matrix.diagonal([b / a for a, b in pairs])

    def _is_accurate(self, closed_form: Callable[[Node], Instant], numbers: Tabulation, case: Case) -> bool:
        """Runs the lowered closed form, rounding errors and all, against the independent numerical solution."""
        try:
            instant = closed_form(ROW + 0.5)
        except NotLowerable:
            return False
        fractions = [0, 1e-7, 1e-5, 1e-3, 0.03, 0.21, 0.52, 0.83, 0.999, self.last_time / self.end_time, 1]
        times = self.end_time * np.array(fractions)
        entries = [*instant.signal.entries(), *instant.shift, *instant.covariance.entries()]
        given = {site_input(p.name)[0]: float(value) for p, value in case.items()}
        found = np.array([_values(entries, given | {ROW + 0.5: float(time)}) for time in times])
        signal, shift, covariance = (numbers.at(f, times) for f in (numbers.signal, numbers.shift, numbers.covariance))
        spread = np.sqrt(np.abs(np.einsum("tii->ti", covariance)))
        scales = [
            signal,
            np.maximum.accumulate(np.abs(shift[..., 0])) + spread,
            spread[:, None] * spread[..., None],
        ]
        expected, scale = (
            np.hstack([part.reshape(len(times), -1) for part in parts])
            for parts in ([signal, shift, covariance], scales)
        )
        # Near a singular end the times themselves are rounded, and at both ends the tables stop short.
        tolerance = np.array([0] + [1e-8] * (len(times) - 3) + [1e-4, 0])[:, None] * np.abs(scale)
        tolerance[0], tolerance[-1] = 1e-9 * np.abs(expected).max(axis=0), np.inf
        diagonal = found[:-1, : self.size**2 : self.size + 1]
        return bool(np.isfinite(found).all() and (np.abs(found - expected) <= tolerance).all() and (diagonal > 0).all())


def _values(nodes: list[Node], given: Mapping[Node, float]) -> list[float]:
    """Evaluates nodes by constant folding."""

    def rule(node: Node) -> Node:
        if node in given:
            return lift(given[node])
        if node.op == "load":
            return lift(struct.unpack_from("d", node.data.data, 8 * node.args[0].data)[0])
        return node

    image = rewrite(nodes, rule)
    return [image[node].data for node in nodes]
