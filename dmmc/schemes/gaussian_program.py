"""Assembles the program of a Gaussian law on a narrow site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dmmc.errors import Error
from dmmc.ir.program import Program, Site
from dmmc.laws.gaussian import GaussianLaw
from dmmc.lower.expressions import NotLowerable
from dmmc.schemes import gaussian_times as timing
from dmmc.schemes.gaussian_solvers import GaussianSolvers
from dmmc.schemes.likelihood import gaussian_likelihood_kernels
from dmmc.schemes.predictions import PREDICTIONS
from dmmc.schemes.times import FAINTEST_SIGNAL, first_time, mesh
from dmmc.schemes.turning import Turning, turned

MAX_COUPLED = 8
# Where one direction keeps this much more signal than another, a prediction of z₀ has no digits left for both.
_MOST_UNEVEN = 1e3
# A network's times are float32, which tells few of them apart within this share of a late onset.
_CLOSEST = 4e-6


def checked_prediction(predict: str | None, independent: bool, t_min: float | None) -> str:
    predict = "noise" if predict is None else predict
    if predict not in PREDICTIONS:
        raise Error(f"predict={predict!r} does not apply to a Gaussian law. Use one of {', '.join(PREDICTIONS)}.")
    if predict == "velocity" and not independent:
        raise Error(
            "predict='velocity' needs independent coordinates, each with its own α and σ. Use 'noise' or 'flow'."
        )
    if t_min == 0:
        raise Error("t_min must be above 0 for a diffusion, whose loss diverges there. Leave it out for the default.")
    return predict


def gaussian_program(law: GaussianLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    independent = not law.flow.is_coupled and all(
        law.flow.noise[i, j] == 0 for i in range(law.flow.size) for j in range(i)
    )
    predict = checked_prediction(predict, independent, t_min)
    if not independent and law.flow.size > MAX_COUPLED:
        raise Error(
            f"{site.space} couples {law.flow.size} coordinates, past the limit of {MAX_COUPLED}. That limit is lifted "
            "if the drift and the diffusion are each a constant matrix times one scalar schedule."
        )
    try:
        scheme = GaussianSolvers(law, site, predict)
        kernels = scheme.kernels() + gaussian_likelihood_kernels(scheme)
    except NotLowerable as error:
        raise Error(f"The change of variable uses {error}, which cannot be compiled.") from None

    def at(name: str, times: np.ndarray) -> np.ndarray:
        """[times, cases, size, size], with a case for each value of the parameters that vary by site."""
        return np.stack([case.at(getattr(case, name), times) for case in scheme.flow.cases], axis=1)

    def spread(name: str, times: np.ndarray) -> np.ndarray:
        return np.asarray(timing.is_full_rank(at(name, times)).all(axis=1))

    singular = scheme.flow.numbers.singular
    times = mesh(law.flow.end_time, singular)
    onset = _onset(lambda times: np.einsum("tcii->t", at("covariance", times)), times)
    if onset:
        times = np.union1d(times, onset + np.geomspace(_CLOSEST * onset, 0.5 * (times[-1] - onset), 200))
    variances = np.einsum("tcii->tci", at("covariance", times))[..., law.data_axes]
    deviation = np.sqrt(np.maximum(variances, 0)).reshape(len(times), -1)
    reached = spread("covariance", times)
    if not reached[-1]:
        raise timing.NO_DENSITY()
    reached &= timing.is_loud(deviation) & (times > onset * (1 + _CLOSEST / 2))
    first = first_time(times, reached, t_min)
    # Where the noise sets in late, the default must not be rounded.
    rounded_away = t_min is None and (onset or not spread("covariance", np.array([first]))[0])
    t_min = float(times[reached.argmax()]) if rounded_away else first
    times = np.append(t_min, times[times > t_min])
    if not spread("covariance", times).all():
        raise timing.too_early(t_min)
    if predict == "flow" and not spread("noise", times[:-1]).all():
        raise timing.HIDDEN_NOISE()

    # The signal-to-noise ratio of each principal direction, which falls with time.
    whitened = np.linalg.solve(np.linalg.cholesky(at("covariance", times)), at("signal", times))
    ratios = -np.sort(-np.linalg.svd(whitened, compute_uv=False).reshape(len(times), -1))
    signals = np.linalg.svd(at("signal", times[ratios[:, 0] >= min(FAINTEST_SIGNAL, ratios[0, 0])]), compute_uv=False)
    is_even = bool((signals.max(axis=(1, 2)) <= _MOST_UNEVEN * signals.min(axis=(1, 2))).all())
    angle = np.max([0 * times if independent else turned(case, times) for case in scheme.flow.cases], axis=0)
    tabulated = not (independent or scheme.flow.by_site)
    # Where the drift mixes coordinates, as under momentum, splitting does better than mixing predictions.
    kernels += scheme.solver_kernels(
        is_even and not law.flow.is_coupled, Turning(scheme.flow.numbers, times) if tabulated else None
    )
    program = timing.program(site, predict, kernels, times, ratios, law.flow.end_time, singular, angle, tabulated)
    return replace(program, by_site=scheme.flow.by_site)


def _onset(variance: Callable[[np.ndarray], np.ndarray], times: np.ndarray) -> float:
    """The time until which there is no noise at all."""
    least = 1e-18 * min(variance(times).max(), 1.0)
    if times[np.argmax(variance(times) > least)] < 1e-3 * times[-1]:
        return 0.0
    for _ in range(5):
        loud = max(1, int(np.argmax(variance(times) > least)))
        times = np.linspace(times[loud - 1], times[loud], 64)
    return float(times[0])
