"""The kernels that a user's own transition density gives: its logarithm and, for a diffusion, the denoising loss."""

from __future__ import annotations

import sympy as sp

from dmmc.calculus.rewrites import log_derivative
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.matrix import Matrix, minus
from dmmc.ir.nodes import named
from dmmc.language.symbols import written_out
from dmmc.schemes.common import MASK, loss_outputs, row_output
from dmmc.schemes.dynamics import Dynamics


def declared_kernels(dynamics: Dynamics) -> list[Kernel]:
    sites, density = dynamics.sites, written_out(dynamics.declared.transition)
    start = dict(zip(dynamics.space.x0s, sites.load("x0"), strict=True))
    values = dynamics.at(sites.load("xt"), dynamics.clock.t).with_values(start)
    checks = (*dynamics.clock.after_zero, sites.inside("x0"), sites.inside("xt"))
    # An exponential factor is taken in its logarithm, where it cannot underflow.
    exponents = [factor.exp for factor in sp.Mul.make_args(density) if isinstance(factor, sp.exp)]
    rest = sp.Mul(*(factor for factor in sp.Mul.make_args(density) if not isinstance(factor, sp.exp)))
    outputs = (row_output("values", (fn.total([fn.log(values(rest)), *values.each(exponents)]),)),)
    kernels = [Kernel("log_transition", "log p(x_t | x_0) per site.", outputs, checks, wide_rows=True)]
    if dynamics.jumps.components:
        return kernels
    error = minus(sites.load("out"), values.each(log_derivative(density, x) for x in dynamics.xs))
    flow = Matrix(dynamics.size, lambda i, j: values(dynamics.diffusion[i, j]))(error)
    integrand = named("integrand", 0.5 * fn.total(a * b for a, b in zip(error, flow, strict=True)))
    losses = loss_outputs(integrand, sites.buffer("out"), by_column=False)
    return [
        *kernels,
        Kernel("loss", "The incoming form per site, and its gradient.", losses, checks, MASK, wide_rows=True),
    ]
