"""Turns the signal-to-noise ratios of a Gaussian law into its choices of times."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dmmc.errors import Error
from dmmc.ir.kernel import Kernel
from dmmc.ir.program import Pace, Program, Site
from dmmc.schemes.times import FAINTEST_SIGNAL, time_kernel

_FIRST_NOISE = 2e-3

NO_DENSITY = partial(
    Error,
    "The noise never reaches some direction of the space, so x_t has no density and no score. "
    "Add diffusion there, or couple it to a noisy coordinate through the drift.",
)
HIDDEN_NOISE = partial(
    Error, "predict='flow' needs noise in every direction at all times, or it hides ε. Use 'noise' or 'data'."
)


def too_early(t_min: float) -> Error:
    return Error(f"At t_min = {t_min:g} the noise has not reached every direction. Raise t_min.")


def is_loud(deviation: np.ndarray) -> np.ndarray:
    """From [times, coordinates], whether the noise has started to matter in some coordinate."""
    return np.asarray((deviation >= np.minimum(_FIRST_NOISE, 0.01 * deviation.max(axis=0))).any(axis=1))


def is_full_rank(matrices: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.maximum(np.einsum("...ii->...i", matrices), 1e-300))
    return np.linalg.eigvalsh(matrices / scale[..., None, :] / scale[..., None])[..., 0] > 1e-11


def program(
    site: Site, predict: str, kernels: list[Kernel], times: np.ndarray, ratios: np.ndarray, end: float, singular: bool
) -> Program:
    """`times` start at t_min. `ratios` has a column per principal direction, the clearest first."""
    t_min = float(times[0])
    ratios = np.maximum(ratios, 1e-12 * ratios[:, :1] + 1e-300)
    # The loss per unit of log-ratio is about 1 where the signal dominates, and for a good network small elsewhere.
    effort = -(0.25 * np.log(ratios) + 0.75 * np.log(np.hypot(1, ratios))).sum(axis=1)
    named = {kernel.name: kernel for kernel in (*kernels, time_kernel(times, effort, t_min))}
    if singular:
        last = max(1, int(np.count_nonzero(ratios[:, 0] >= FAINTEST_SIGNAL)) - 1)
        times, ratios = times[: last + 1].copy(), ratios[: last + 1]
        times[-1] = end if predict in ("data", "velocity") else times[-1]
    # The total variation between the laws from z₀ = 0 and from the worst z₀ within 1 of it.
    memory = tuple(math.erf(ratio / math.sqrt(8)) for ratio in ratios[:, 0])
    return Program(site, predict, end, t_min, named, _pace(times, ratios), memory)


def _pace(times: np.ndarray, ratios: np.ndarray) -> Pace:
    # Steps crowd where data of unit scale has its detail; the logarithm still resolves every other scale.
    need = 0.5 * ratios / (1 + ratios) ** 1.5 + 0.1 / (1 + ratios) + 0.02
    # The error of a step in one direction spills into the fainter ones, whose detail is still being drawn.
    need = np.maximum.accumulate(need[:, ::-1], axis=1)[:, ::-1]
    strides = ((need[1:] + need[:-1]) / 2 * np.maximum(-np.diff(np.log(ratios), axis=0), 0)).sum(axis=1)
    progress = np.append(0, np.cumsum(strides)) + 1e-6 * times / times[-1]
    return Pace(tuple(times.tolist()), tuple(progress.tolist()))
