"""Assembles the program of a Gaussian law: its kernels, and its choices of times."""

from __future__ import annotations

import math

import numpy as np

from dmmc.errors import Error
from dmmc.ir.program import Pace, Program, Site
from dmmc.laws.gaussian import GaussianLaw
from dmmc.laws.tabulation import Tabulation
from dmmc.lower.expressions import NotLowerable
from dmmc.schemes.gaussian import GaussianScheme
from dmmc.schemes.predictions import PREDICTIONS
from dmmc.schemes.times import FAINTEST_SIGNAL, first_time, mesh, time_kernel

MAX_COUPLED = 8
_FIRST_NOISE = 2e-3


def gaussian_program(law: GaussianLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    predict = "noise" if predict is None else predict
    if predict not in PREDICTIONS:
        raise Error(f"predict={predict!r} does not apply to a Gaussian law. Use one of {', '.join(PREDICTIONS)}.")
    independent = not law.flow.is_coupled and all(
        law.flow.noise[i, j] == 0 for i in range(law.flow.size) for j in range(i)
    )
    if not independent and law.flow.size > MAX_COUPLED:
        raise Error(f"{site.space} couples {law.flow.size} coordinates, past the limit of {MAX_COUPLED}.")
    if predict == "velocity" and not independent:
        raise Error(
            "predict='velocity' needs independent coordinates, each with its own α and σ. Use 'noise' or 'flow'."
        )
    if t_min == 0:
        raise Error("t_min must be above 0 for a diffusion, whose loss diverges there. Leave it out for the default.")
    try:
        scheme = GaussianScheme(law, site, predict)
        kernels = scheme.kernels()
    except NotLowerable as error:
        raise Error(f"The change of variable uses {error}, which cannot be compiled.") from None

    numbers = scheme.flow.numbers
    times = mesh(law.flow.end_time, numbers.singular)
    signal, covariance, noise = (numbers.at(f, times) for f in (numbers.signal, numbers.covariance, numbers.noise))
    deviation = np.sqrt(np.maximum(np.einsum("tii->ti", covariance), 0))
    spread = _is_full_rank(covariance)
    if not spread[-1]:
        raise Error(
            "The noise never reaches some direction of the space, so x_t has no density and no score. "
            "Add diffusion there, or couple it to a noisy coordinate through the drift."
        )
    loud = (deviation >= np.minimum(_FIRST_NOISE, 0.01 * deviation.max(axis=0))).any(axis=1)
    first = first_time(times, spread & loud, t_min)
    # Where the noise sets in late, the default must not be rounded to before that.
    rounded_away = t_min is None and not _is_full_rank(numbers.at(numbers.covariance, np.array([first])))[0]
    t_min = float(times[(spread & loud).argmax()]) if rounded_away else first
    times = np.append(t_min, times[times > t_min])
    signal, covariance, noise = (numbers.at(f, times) for f in (numbers.signal, numbers.covariance, numbers.noise))
    if not _is_full_rank(covariance).all():
        raise Error(f"At t_min = {t_min:g} the noise has not reached every direction. Raise t_min.")
    if predict == "flow" and not _is_full_rank(noise[:-1]).all():
        raise Error("predict='flow' needs noise in every direction at all times, or it hides ε. Use 'noise' or 'data'.")

    # The signal-to-noise ratio of each principal direction, which falls with time.
    ratios = np.linalg.svd(np.linalg.solve(np.linalg.cholesky(covariance), signal), compute_uv=False)
    ratios = np.maximum(ratios, 1e-12 * ratios[:, :1] + 1e-300)
    # The loss per unit of log-ratio is about 1 where the signal dominates, and for a good network small elsewhere.
    effort = -(0.25 * np.log(ratios) + 0.75 * np.log(np.hypot(1, ratios))).sum(axis=1)
    kernels.append(time_kernel(times, effort, t_min))
    pace, memory = _pace(numbers, times, ratios, needs_signal=predict not in ("data", "velocity"))
    return Program(site, predict, law.flow.end_time, t_min, {kernel.name: kernel for kernel in kernels}, pace, memory)


def _is_full_rank(matrices: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.maximum(np.einsum("tii->ti", matrices), 1e-300))
    return np.linalg.eigvalsh(matrices / scale[:, None] / scale[..., None])[:, 0] > 1e-11


def _pace(
    numbers: Tabulation, times: np.ndarray, ratios: np.ndarray, needs_signal: bool
) -> tuple[Pace, tuple[float, ...]]:
    if numbers.singular:
        last = max(1, int(np.count_nonzero(ratios[:, 0] >= FAINTEST_SIGNAL)) - 1)
        times, ratios = times[: last + 1].copy(), ratios[: last + 1]
        times[-1] = times[-1] if needs_signal else numbers.flow.end_time
    # Steps crowd where data of unit scale has its detail; the logarithm still resolves every other scale.
    need = 0.5 * ratios / (1 + ratios) ** 1.5 + 0.1 / (1 + ratios) + 0.02
    # The error of a step in one direction spills into the fainter ones, whose detail is still being drawn.
    need = np.maximum.accumulate(need[:, ::-1], axis=1)[:, ::-1]
    strides = ((need[1:] + need[:-1]) / 2 * np.maximum(-np.diff(np.log(ratios), axis=0), 0)).sum(axis=1)
    progress = np.append(0, np.cumsum(strides)) + 1e-6 * times / times[-1]
    # The total variation between the laws from z₀ = 0 and from the worst z₀ within 1 of it.
    memory = tuple(math.erf(ratio / math.sqrt(8)) for ratio in ratios[:, 0])
    return Pace(tuple(times.tolist()), tuple(progress.tolist())), memory
