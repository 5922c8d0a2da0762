"""The numbers that couple the coordinates of a wide site. Arrays are NumPy's, in float64."""

from __future__ import annotations

from typing import Any, NamedTuple


class Series(NamedTuple):
    """Φ, m and Σ as power series in A, about the starts of stretches of time. A diagonal matrix is a vector.

    On each panel between `knots`, `polynomials` give ∫a, a, n, each c_k, and then the weights of `powers`, `spreads`
    and `pushes`. `stretches` has each panel's stretch, and the last three fields the moments at its start.
    """

    knots: Any
    polynomials: Any
    stretches: Any
    powers: Any
    spreads: Any
    pushes: Any
    signals: Any
    shifts: Any
    covariances: Any


class Coupling(NamedTuple):
    """dz = (a(t) A z + c(t)·`forcing`) dt + √(n(t) `noise`) dW.

    Without a `series`, A is the identity, and the kernel "moments" has the scalar law that the Cholesky factor of
    `noise` spreads over the site. `output` is what the network's output stands for once a potential is differentiated.
    """

    noise: Any
    forcing: Any
    series: Series | None
    output: str
    last_time: float
    is_singular: bool
