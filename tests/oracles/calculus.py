"""Differential equations and integrals over time, accurate near both ends of the range."""

import numpy as np
import torch
from scipy.integrate import OdeSolution, solve_ivp
from scipy.special import expit, logit

# Where rates blow up at the horizon, the oracles stop at this fraction of it.
NEARLY_ONE = 1 - 1e-6


def solution(derivative, start, horizon, singular):
    """The y with y′ = derivative(t, y) and y(0) = start, as a function of an array of times.

    The clock is log t, or logit t for a singular end, so that small values keep their relative accuracy.
    """
    to_clock, from_clock = (logit, expit) if singular else (np.log, np.exp)
    last = NEARLY_ONE if singular else 1.0

    def in_clock(clock, y):
        fraction = min(from_clock(clock), last)
        return derivative(horizon * fraction, y) * horizon * fraction * (1 - fraction * singular)

    # Later on, an entry may leave zero abruptly, which no purely relative tolerance would survive.
    knots, pieces = [to_clock(1e-26)], []
    for stop, atol in ((0.1, 1e-45), (last, 1e-14)):
        span = knots[-1], to_clock(stop)
        solved = solve_ivp(in_clock, span, start, "DOP853", rtol=1e-11, atol=atol, dense_output=True)
        assert solved.success, solved.message
        knots, pieces, start = [*knots, *solved.t[1:]], pieces + solved.sol.interpolants, solved.y[:, -1]
    whole = OdeSolution(knots, pieces)
    return lambda times: whole(to_clock(np.clip(np.asarray(times) / horizon, 1e-26, last))).T


def time_quadrature(start, horizon):
    """Nodes and weights for an integral over [start, horizon] whose integrand may be steep at either end."""
    edges = np.linspace(logit(max(start / horizon, 1e-14)), logit(NEARLY_ONE), 81)
    nodes, weights = np.polynomial.legendre.leggauss(6)
    half = np.diff(edges)[:, None] / 2
    fractions = expit(edges[:-1, None] + half * (1 + nodes))
    weights = half * weights * horizon * fractions * (1 - fractions)
    return torch.tensor(horizon * fractions.ravel()), torch.tensor(weights.ravel())


def distinct_times(t):
    """One float64 time per sample, or a single one if they are all the same."""
    t = torch.as_tensor(t, dtype=torch.float64).cpu().reshape(-1).numpy()
    return t[:1] if (t == t[0]).all() else t
