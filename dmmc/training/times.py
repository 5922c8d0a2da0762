"""`fit_times`: a grid of sampling times that suits one network and one budget of calls."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import optimize, special

from dmmc.errors import Error
from dmmc.runtime.model import Model

# The first guesses bend the default grid by these powers, since the error has several valleys.
_BENDS = (1.0, 1.5, 0.7)
_ROUNDS_PER_GUESS = 12
_LEAST_FINE_STEPS = 96
# SciPy's differences are relative to a parameter's size, so the parameters are kept far from 0.
_OFFSET, _REACH = 100.0, 8.0


def fit_times(
    model: Model,
    net: Callable[..., Any],
    shape: Any,
    steps: int,
    *,
    solver: Any = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> list[float]:
    """Falling times, to pass to `model.sample` as `steps`, with which `steps` calls of `net` do best.

    For a probability-flow `solver` they bring a batch of this `shape` nearest to a converged solution from the same
    noise, at a cost of up to 36 `steps`² calls. For another solver they even out the numerical error of
    `model.error_budget` on the model's own samples, at a cost of about 600 calls. `options` go to `model.sample`.
    """
    if not (isinstance(steps, numbers.Integral) and not isinstance(steps, bool) and steps >= 1):
        raise Error(f"steps must be the number of network calls, at least 1, not {steps!r}.")
    if not isinstance(generator, torch.Generator | None):
        raise Error(f"generator must be one torch.Generator, not {type(generator).__name__}.")
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))
    fine = max(_LEAST_FINE_STEPS, 4 * steps)

    def sampled(times: Any, solver: Any) -> Any:
        noise = torch.Generator().manual_seed(seed)
        return model.sample(net, shape, steps=times, solver=solver, generator=noise, **options)

    if isinstance(solver, str) and solver.startswith("ode"):
        target = _numbers(sampled(fine, "ode"))
        first = model.times(1, shape)[0] if options.get("start_time") is None else float(options["start_time"])
        return _nearest(model, shape, steps, first, lambda times: _numbers(sampled(times, solver)) - target)
    if unused := options.keys() - {"net_kwargs", "device", "dtype", "progress"}:
        raise Error(f"{min(unused)} can be fitted for only with solver='ode'. Fit without it, then sample with it.")
    scoring = {"net_kwargs": options.get("net_kwargs"), "generator": torch.Generator().manual_seed(seed + 1)}
    budget = model.error_budget(net, sampled(fine, solver), steps=2 * steps, draws=256, **scoring)
    return _evened(model, shape, budget.times, budget.by_step[:, 1])


def _numbers(samples: Any) -> np.ndarray:
    parts = samples.values() if isinstance(samples, dict) else [samples]
    return np.concatenate([part.double().flatten().cpu().numpy() for part in parts])


def _nearest(
    model: Model, shape: Any, steps: int, start: float, misses: Callable[[list[float]], np.ndarray]
) -> list[float]:
    pace = model.pace(shape)
    top = np.interp(start, pace.times, pace.progress)

    def times_of(logits: np.ndarray) -> list[float]:
        """The steps' shares of the way. The floor keeps two times apart."""
        shares = 0.999 * special.softmax(np.append(logits, 0)) + 0.001 / steps
        levels = top - shares.cumsum()[:-1] * (top - pace.progress[0])
        return [start, *np.interp(levels, pace.progress, pace.times).tolist(), 0.0]

    if steps == 1 or not (first := misses(times_of(np.zeros(steps - 1)))).any():
        return times_of(np.zeros(steps - 1))
    scale, fits = np.abs(first).mean(), []
    for bend in _BENDS:
        logits = np.log(-np.diff(np.linspace(1, 0, steps + 1) ** bend))
        # Absolute errors count, so that a few samples that fall into another mode do not outweigh the rest.
        fit = optimize.least_squares(
            lambda logits: misses(times_of(logits - _OFFSET)) / scale,
            logits[:-1] - logits[-1] + _OFFSET,
            bounds=(_OFFSET - _REACH, _OFFSET + _REACH),
            loss="soft_l1",
            f_scale=0.1,
            diff_step=0.02 / _OFFSET,
            max_nfev=_ROUNDS_PER_GUESS,
        )
        fits.append(fit)
    return times_of(min(fits, key=lambda fit: fit.cost).x - _OFFSET)


def _evened(model: Model, shape: Any, times: np.ndarray, errors: np.ndarray) -> list[float]:
    """A step's error grows as its length squared, so the best steps take equal shares of the errors' roots.

    Measured errors are noisy, so neighbours are pooled, and half of the default spacing stays.
    """
    pace = model.pace(shape)
    roots = np.sqrt(np.maximum(np.convolve(np.pad(errors, 1, "edge"), [0.25, 0.5, 0.25], "valid"), 0))
    effort = np.append(0, np.cumsum(roots + roots.mean() + 1e-300))
    progress = np.interp(times, pace.times, pace.progress)
    levels = np.interp(np.linspace(0, effort[-1], len(errors) // 2 + 1)[:-1], effort, progress)
    return [*np.interp(levels, pace.progress, pace.times).tolist(), 0.0]
