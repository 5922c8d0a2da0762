"""Turns the signal-to-noise ratios of a Gaussian law into its choices of times."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dmmc.errors import Error
from dmmc.ir.kernel import Kernel
from dmmc.ir.program import TYPICAL_SCALE, Dial, Pace, Program, Site
from dmmc.schemes.times import FAINTEST_SIGNAL, dial, time_kernel

_FIRST_NOISE = 2e-3
# Below this share of signal even float64 rounds a prediction of the data out of the flow.
_FAINTEST_DATA = 1e-9
# The progress that a radian of turning counts for. All else comes to about 5.
_TURNING = 0.3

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
    site: Site,
    predict: str,
    kernels: list[Kernel],
    times: np.ndarray,
    ratios: np.ndarray,
    end: float,
    singular: bool,
    turned: np.ndarray,
    is_tabulated: bool = False,
) -> Program:
    """`times` start at t_min. `ratios` has a column per principal direction, the clearest first.

    `turned` is the angle through which the flow has turned the axes by each time, which its kernel takes exactly if it
    `is_tabulated`.
    """
    t_min = float(times[0])
    ratios = np.maximum(ratios, 1e-12 * ratios[:, :1] + 1e-300)
    # The loss per unit of log-ratio is about 1 where the signal dominates, and for a good network small elsewhere.
    effort = -(0.25 * np.log(ratios) + 0.75 * np.log(np.hypot(1, ratios))).sum(axis=1)
    named = {kernel.name: kernel for kernel in (*kernels, time_kernel(times, effort, t_min))}

    def last_above(least: float) -> int:
        return max(1, int(np.count_nonzero(ratios[:, 0] >= least)) - 1)

    tells_of_data = predict in ("data", "velocity") or (predict == "flow" and singular)
    informed = float(times[last_above(_FAINTEST_DATA if tells_of_data else FAINTEST_SIGNAL)])
    if singular:
        last = last_above(FAINTEST_SIGNAL)
        times, ratios, turned = times[: last + 1].copy(), ratios[: last + 1], turned[: last + 1]
        informed = math.inf if tells_of_data else informed
    clock = _dial(times, ratios, turned * (not is_tabulated), informed)
    if singular and predict in ("data", "velocity"):
        times[-1] = end
    # The total variation between the laws from z₀ = 0 and from the worst z₀ within 1 of it.
    memory = tuple(math.erf(ratio / math.sqrt(8)) for ratio in ratios[:, 0])
    return Program(
        site, predict, end, t_min, named, _pace(times, ratios, turned), memory, solver="multistep", dial=clock
    )


def _dial(times: np.ndarray, ratios: np.ndarray, turned: np.ndarray, informed: float) -> Dial:
    """The angle between typical data and its noised state, and what the flow's kernel leaves of the turning."""
    squares = (TYPICAL_SCALE * ratios) ** 2
    signal, noise = (squares / (1 + squares)).mean(axis=1), (1 / (1 + squares)).mean(axis=1)
    first = float(np.arctan2(np.sqrt(noise[0]), np.sqrt(signal[0])))
    return dial(times, _TURNING * turned - np.arctan2(np.sqrt(signal), np.sqrt(noise)), first, informed, signal / noise)


def _pace(times: np.ndarray, ratios: np.ndarray, turned: np.ndarray) -> Pace:
    # Steps crowd where typical data has its detail; the logarithm still resolves every other scale.
    need = ratios / (1 + TYPICAL_SCALE * ratios) ** 1.7 + 0.04
    # The error of a step in one direction spills into the fainter ones, whose detail is still being drawn.
    need = np.maximum.accumulate(need[:, ::-1], axis=1)[:, ::-1]
    strides = ((need[1:] + need[:-1]) / 2 * np.maximum(-np.diff(np.log(ratios), axis=0), 0)).mean(axis=1)
    progress = np.append(0, np.cumsum(strides)) + _TURNING * turned + 1e-6 * times / times[-1]
    return Pace(tuple(times.tolist()), tuple(progress.tolist()), ratios=tuple(ratios[:, 0].tolist()))
