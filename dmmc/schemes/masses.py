"""Measures on a finite space that have the shape of a target-only rate: ρ_t, m_t and their like.

Such a measure is a few numbers per sample: one per special state, and one per share of the ordinary states.
What the declaration makes zero is a literal zero here, and so drops out of the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Node, lift, table
from dmmc.laws.target_rate import TargetRateLaw

_MOST_COMPARISONS = 4


class States:
    """The states of a chain: which are special, reserved or jumped to. `rates` is ρ's numbers at many times."""

    def __init__(self, law: TargetRateLaw, reserved: tuple[int, ...], rates: np.ndarray) -> None:
        self.n, self.special, self.shares, self.reserved = law.space.n, law.special, law.shares, reserved
        self.ordinary = np.setdiff1d(np.arange(self.n), self.special)
        self.weights = [None if share.weights is None else table("weights", share.weights) for share in self.shares]
        self.profiles = np.zeros((rates.shape[1], self.n))
        self.profiles[np.arange(len(self.special)), self.special] = 1
        for row, share in zip(self.profiles[len(self.special) :], self.shares, strict=True):
            row[self.ordinary] = 1 if share.weights is None else share.weights[self.ordinary]
        self.targets = np.flatnonzero(np.abs(rates).max(axis=0) @ np.abs(self.profiles) > 0)
        # A site that leaves a mask is final, and no later output says anything of it.
        self.can_be_revised = len(self.targets) > 1 and not set(self.targets) <= set(reserved)
        # A state far rarer than the others has a ratio that float32 cannot tell from zero.
        first_rates = rates[0] @ self.profiles
        self.reachable_at_once = bool((first_rates > 1e-12 * first_rates.max()).all())

    def among(self, state: Node, states: Sequence[int] | np.ndarray) -> Node:
        if len(states) == self.n:
            return lift(True)
        if len(states) <= _MOST_COMPARISONS:
            return fn.some(fn.equal(state, int(other)) for other in states)
        return table("members", np.isin(np.arange(self.n), states))[state] > 0

    def is_data(self, state: Node) -> Node:
        return ~self.among(state, self.reserved)

    def is_possible(self, state: Node) -> Node:
        """Whether x_t can be this state at all."""
        return ~self.among(state, np.setdiff1d(self.reserved, self.targets))

    def mass(self, measure: Vector, state: Node, data_only: bool = False) -> Node:
        """The measure of `state`. With `data_only` the result need not be right for a reserved state."""
        parts = zip(measure[len(self.special) :], self.weights, strict=True)
        value = fn.total(factor if weights is None else factor * weights[state] for factor, weights in parts)
        if any(weights is not None for weights in self.weights) and len(self.weights) > 1:
            value = fn.maximum(value, 0.0)  # shares of both signs can round to below zero
        for special, own in zip(self.special, measure, strict=False):
            if not (data_only and special in self.reserved):
                value = fn.where(fn.equal(state, special), own, value)
        return value

    def _ordinary_total(self, measure: Vector) -> Node:
        parts = zip(measure[len(self.special) :], self.shares, strict=True)
        return fn.total(factor * float(share.total) for factor, share in parts)

    def total(self, measure: Vector) -> Node:
        return fn.total([*measure[: len(self.special)], self._ordinary_total(measure)])

    def draw(self, measure: Vector, keep: Node, fraction: Node) -> Node:
        """A state drawn from `measure`, or −1 with relative weight `keep`. No state of zero mass is drawn."""
        ordinary_mass = self._ordinary_total(measure)
        threshold = fraction * (self.total(measure) + keep)
        options = [*zip(map(lift, self.special), measure, strict=False), (lift(-1), keep)]
        state, start = self._draw_ordinary(measure, threshold), ordinary_mass
        for option, mass in options:
            state = fn.where((mass > 0) & (threshold >= start), option, state)
            start = start + mass
        return state

    def _draw_ordinary(self, measure: Vector, threshold: Node) -> Node:
        factors = measure[len(self.special) :]
        if not factors:
            return lift(-1)
        if self.weights == [None]:
            rank = fn.where(
                threshold < (len(self.ordinary) - 1) * factors[0],
                threshold / factors[0],
                len(self.ordinary) - 1,
            )
            state = fn.truncate(rank)
            for special in self.special:
                state = state + fn.where(state >= special, 1, 0)
            return state
        support = np.intersect1d(self.targets, self.ordinary)
        profiles = self.profiles[len(self.special) :, support]
        starts = [table("cumulative", np.append(0, np.cumsum(row)[:-1])) for row in profiles]

        def starts_before(index: Node) -> Node:
            return fn.total(f * start[index] for f, start in zip(factors, starts, strict=True)) <= threshold

        rank = fn.last_true(starts_before, len(support))
        return rank if len(support) == self.n else fn.truncate(table("support", support)[rank])
