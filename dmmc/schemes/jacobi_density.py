"""The Jacobi transition density on the unit interval, over the stationary one.

Its series needs about 9/√τ terms, and cancels far in the tails. There an expansion in small τ takes over, which holds
up to the walls.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.matrix import Vector
from dmmc.ir.nodes import Node, Value, named, table
from dmmc.ir.rounds import Variables
from dmmc.lower.bessel import log_bessel
from dmmc.lower.functions import FUNCTIONS
from dmmc.schemes.bounded import held
from dmmc.schemes.gamma_draws import Loop

_MOST_TERMS = 1024
_FIRST_SERIES = 4e-3  # τ, for weights of about 1
_MOST_CANCELLATION = 1e-10


class JacobiDensity:
    """`here` and `start` are pairs: the distances to the lower wall and to the upper."""

    def __init__(self, weights: Sequence[float], here: Vector, start: Vector, tau: Node) -> None:
        self.values, self.here, self.start, self.tau = weights, here, start, tau
        a, c = weights
        log_beta = math.lgamma(a) + math.lgamma(c) - math.lgamma(a + c)
        *self.weights, self.log_beta, first = held("jacobi", [a, c, log_beta, _FIRST_SERIES / max(1, (a + c) / 4)])
        self.late = tau > first

    def log_stationary(self) -> Node:
        return fn.total((a - 1) * fn.log(gap) for a, gap in zip(self.weights, self.here, strict=True)) - self.log_beta

    def series(self) -> Loop:
        """The sum, its derivative, and the sum of its terms' sizes, by the polynomials' three-term recurrence."""
        recurrence, x, x0 = table("recurrence", _recurrence(*self.values)), self.here[0], self.start[0]

        def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
            centre, back, scale = (recurrence[3 * now["n"] + k] for k in range(3))
            p = ((x - centre) * now["p"] - back * now["p_last"]) * scale
            q = ((x0 - centre) * now["q"] - back * now["q_last"]) * scale
            dp = (now["p"] + (x - centre) * now["dp"] - back * now["dp_last"]) * scale
            decay = now["decay"] * now["ratio"]
            term, size = decay * q * p, now["size"] + abs(decay * q * p)
            changed = {"p": p, "q": q, "dp": dp, "p_last": now["p"], "q_last": now["q"], "dp_last": now["dp"]}
            changed |= {"sum": now["sum"] + term, "slope": now["slope"] + decay * q * dp, "size": size}
            changed |= {"n": now["n"] + 1, "decay": decay, "ratio": now["ratio"] * fn.exp(-self.tau)}
            # Two polynomials in a row have no common zero.
            reach = decay * (abs(p) + abs(now["p"])) * (abs(q) + abs(now["q"]))
            return changed, self.late & (reach > 1e-18 * size) & (now["n"] < _MOST_TERMS - 2)

        first: dict[str, Value] = dict.fromkeys(("p", "q", "sum", "size", "decay"), 1.0)
        first |= dict.fromkeys(("dp", "p_last", "q_last", "dp_last", "slope"), 0.0)
        first |= {"n": 0, "ratio": fn.exp(-0.5 * fn.total(self.weights) * self.tau)}
        return Loop(first, advance, lambda final: (final["sum"], final["slope"], final["size"]))

    def from_series(self, sums: Vector) -> tuple[Node, Node, Node]:
        """Whether the series can be trusted, its logarithm, and that one's derivative."""
        total, slope, size = sums
        trusted = named("trusted", self.late & (total > _MOST_CANCELLATION * size))
        total = fn.where(trusted, total, 1.0)
        return trusted, fn.log(total), slope / total

    def early(self) -> Node:
        """The logarithm for a small τ. In the angle 2 asin √x the process is a Brownian motion in a potential.

        Each wall's pole gives a Bessel function, and the smooth rest of the potential is averaged along the way.
        """
        tau, angles, origins = self.tau, _angles(self.here), _angles(self.start)
        gap, excess = angles[0] - origins[0], fn.total(self.weights) - 1
        terms = [self.log_beta + excess * excess * tau / 8 + 0.5 * fn.log(8 * math.pi / tau), -0.5 * gap * gap / tau]
        for side, (weight, angle, origin) in enumerate(zip(self.weights, angles, origins, strict=True)):
            stretch = fn.log(angle / fn.sqrt(self.here[side]) * (origin / fn.sqrt(self.start[side])) / (2 * tau))
            middle, half = 0.5 * (angle + origin), (angle - origin) / math.sqrt(12)
            potential = 0.5 * (_smooth_potential(middle - half) + _smooth_potential(middle + half))
            terms += [
                log_bessel(self.values[side] - 1, angle * origin / tau),
                (weight - 0.5) * (stretch - (weight - 1.5) * tau * potential),
            ]
        return fn.total(terms)


def _angles(gaps: Vector) -> Vector:
    """From each wall. The smaller one is computed, and so keeps its digits."""
    low = gaps[0] < gaps[1]
    small = 2 * FUNCTIONS[sp.atan](fn.sqrt(fn.where(low, *gaps) / fn.where(low, *gaps[::-1])))
    return fn.where(low, small, math.pi - small), fn.where(low, math.pi - small, small)


def _smooth_potential(angle: Node) -> Node:
    """1/(8 sin²(angle/2)) − 1/(2 angle²), up to π."""
    u = angle * angle
    return 1 / 24 + u * (1 / 480 + u * (1 / 12096 + u * (1 / 345600 + u * (1 / 10644480 + u * 4e-9))))


def _recurrence(a: float, c: float) -> np.ndarray:
    """Rows (centreₙ, bₙ, 1/bₙ₊₁) of x Pₙ = bₙ₊₁ Pₙ₊₁ + centreₙ Pₙ + bₙ Pₙ₋₁, for Pₙ orthonormal under Beta(a, c)."""
    n, total = np.arange(1.0, _MOST_TERMS + 1), a + c
    k = 2 * n + total - 2
    centres = np.append(a / total, 0.5 + 0.5 * (a - c) * (total - 2) / (k * (k + 2)))
    ratios = np.append(1, (n[1:] + total - 2) / (k[1:] - 1))
    links = np.append(0, np.sqrt(ratios * n * (n + a - 1) * (n + c - 1) / (k * k * (k + 1))))
    return np.stack([centres[:-1], links[:-1], 1 / links[1:]], axis=1).ravel()
