"""Dormand and Prince's adaptive Runge–Kutta method, in operations that autograd can follow.

SciPy's cannot be followed, and an export has no library but torch and NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dmmc.errors import Error

_MOST_STEPS = 4096
# A ReLU network's divergence jumps, in some sample at almost every moment. Closing in on each jump would never end,
# so a step this short may be so many times less accurate.
_SHORT_SHARE, _SHORT_LENIENCE = 1 / 128, 1e3
_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
# The fifth-order weights less the fourth-order ones.
_ERROR = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def solve(field: Callable[[float, Tensor], Tensor], y: Tensor, start: float, stop: float, tolerance: float) -> Tensor:
    """y at `stop`, where y′ = `field`(time, y). Each row of y [batch, size] is held to `tolerance` at every step."""
    time, step, slope = start, (stop - start) / 16, field(start, y)
    short = _SHORT_SHARE * (stop - start)
    for _ in range(_MOST_STEPS):
        if time >= stop or not slope.isfinite().all():
            break
        end = min(time + step, stop)
        step, slopes, trial = end - time, [slope], y
        for node, weights in zip(_NODES, _STAGES, strict=True):
            trial = y + step * _combined(weights, slopes)
            slopes.append(field(min(time + node * step, end), trial))
        with torch.no_grad():
            allowed = tolerance * (1 + torch.maximum(y.abs(), trial.abs()))
            errors = (step * _combined(_ERROR, slopes) / allowed).square().mean(1).sqrt()
            error = float(errors.nan_to_num(1e10).max())
        if error <= (_SHORT_LENIENCE if step <= 1.001 * short else 1):
            time, y, slope = end, trial, slopes[-1]
        step = max(_resized(step, error), min(short, _resized(step, error / _SHORT_LENIENCE)))
        if step < 1e-13 * (stop - start):
            break
    if time < stop:
        raise Error(
            f"The probability flow cannot be followed to a tolerance of {tolerance:g}. Check that the network's output "
            "is finite and is not random (call net.eval()), or raise tolerance=."
        )
    return y


def _resized(step: float, error: float) -> float:
    return step * min(5.0, max(0.2, 0.9 * math.pow(error + 1e-10, -0.2)))


def _combined(weights: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    terms = [weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight]
    return sum(terms[1:], terms[0])
