"""Densities of bounded diffusions, from their textbook formulas and with none of the compiler's code."""

import mpmath
import numpy as np
from scipy import linalg, special, stats


def images(x, x0, variance, lo, hi, reflect):
    """The log density of a Gaussian that is wrapped onto [lo, hi), or reflected in its ends."""
    shifts = (hi - lo) * (1 + reflect) * np.arange(-400, 401)
    gaps = [x - x0] + [x + x0 - 2 * lo] * reflect
    terms = [stats.norm.logpdf(gap[..., None] + shifts, scale=np.sqrt(variance)) for gap in gaps]
    return special.logsumexp(np.concatenate(terms, axis=-1), axis=-1)


def square_root(x0, tau, kappa, theta, sigma):
    """The law of dx = κ(θ − x) dτ + σ√x dW."""
    scale = -(sigma**2) * np.expm1(-kappa * tau) / (4 * kappa)
    return stats.ncx2(4 * kappa * theta / sigma**2, x0 * np.exp(-kappa * tau) / scale, scale=scale)


def jacobi(x, x0, tau, a, c, digits=60):
    """The log density on [0, 1] and its derivative, by the whole series in high precision."""
    with mpmath.workdps(digits):
        x, x0, tau, a, c = map(mpmath.mpf, (x, x0, tau, a, c))
        total, slope, alpha, beta = 1 / mpmath.beta(a, c), 0, c - 1, a - 1
        for n in range(1, int(mpmath.sqrt(5 * digits / tau)) + 8):
            norm = mpmath.gammaprod([n + a, n + c], [n + a + c - 1, n + 1]) / (2 * n + a + c - 1)
            start = mpmath.jacobi(n, alpha, beta, 2 * x0 - 1)
            weight = mpmath.exp(-n * (n + a + c - 1) * tau / 2) * start / norm
            total += weight * mpmath.jacobi(n, alpha, beta, 2 * x - 1)
            slope += weight * (n + a + c - 1) * mpmath.jacobi(n - 1, c, a, 2 * x - 1)
        value = mpmath.log(total) + beta * mpmath.log(x) + alpha * mpmath.log(1 - x)
        return float(value), float(slope / total + beta / x - alpha / (1 - x))


def jacobi_moments(x0, tau, a, c, count=4):
    """E (x − x₀)ⁿ for n = 1 … count. The generator maps polynomials to polynomials of no higher degree."""
    generator = np.zeros((count + 1, count + 1))
    for n in range(1, count + 1):
        pairs = n * (n - 1) / 2
        generator[n, n] = -n * (a + c) / 2 - pairs
        generator[n, n - 1] = n * (a - (a + c) * x0) / 2 + pairs * (1 - 2 * x0)
        generator[n, max(n - 2, 0)] += pairs * x0 * (1 - x0)
    return linalg.expm(tau * generator)[1:, 0]
