"""The rates of a dense chain, as plain data. Its law needs matrix products, which stay outside the kernels."""

from __future__ import annotations

from dataclasses import dataclass, field

# Between two knots every rate is, to about 1e-10, a polynomial in time with this many coefficients.
RATE_TERMS = 12


@dataclass(frozen=True, eq=False)
class DenseRates:
    """k_t = Σ_k f_k(t) Q_k. `matrices` holds the Q_k as float64 [k, x, y], with zero diagonals.

    The kernel "rates" gives the f_k or, where there are no `matrices`, k_t itself. Without `knots` there is one
    term, and the kernel "clock" gives its ∫f. `possible` flags, a byte each, the states that x_t can be.
    `connected` says that jumps arrive from so many states that training teaches a network all ratios that matter.
    """

    matrices: bytes = field(repr=False)
    knots: tuple[float, ...] = field(repr=False)
    possible: bytes = field(repr=False)
    connected: bool
