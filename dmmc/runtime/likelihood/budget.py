"""`Model.error_budget`: KL(data ‖ samples) ≤ truncation + estimation + numerical, term by term."""

from __future__ import annotations

import itertools
import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime.likelihood.bound import DRAWS_PER_END, require_numbers
from dmmc.runtime.likelihood.evaluation import Evaluation, Tensors, checked_count
from dmmc.runtime.likelihood.part import Call
from dmmc.runtime.likelihood.report import ErrorBudget, Figure
from dmmc.runtime.likelihood.truncation import tail_index, truncation


@torch.no_grad()
def error_budget(evaluation: Evaluation, entropy: Any, draws: Any) -> ErrorBudget:
    grid, draws, entropy = evaluation.grid, checked_count(draws, "draws"), _checked_entropy(entropy)
    repeats = math.ceil(draws / (len(grid) - 1))
    ends = max(repeats, draws // DRAWS_PER_END)
    if evaluation.batch < 2:
        raise Error(
            "error_budget averages over the data, so x0 needs at least 2 samples, and does best with thousands."
        )
    x0 = evaluation.clean()
    last = evaluation.noised(x0, evaluation.start, evaluation.seeds())
    truncated = truncation(evaluation, x0, last)
    estimation = evaluation.prior(x0, last) - truncated + evaluation.log_completion(x0) - (entropy or 0.0)
    numerical, by_step = evaluation.zeros(), []
    for s, t in itertools.pairwise(reversed(grid)):
        strata = evaluation.strata(max(s, evaluation.t_min), max(t, evaluation.t_min), repeats)
        costs = torch.stack([_step(evaluation, t, s, stratum, repeats) for stratum in strata]).mean(0)
        estimation, numerical = estimation + costs[0], numerical + costs[1]
        by_step.append(costs.mean(1).tolist())
    for _ in range(ends):
        costs = _decoding(evaluation, grid[-2]) / ends
        estimation, numerical = estimation + costs[0], numerical + costs[1]
        by_step[0] = np.add(by_step[0], costs.mean(1).tolist())
    # Steps can also cover up for a poor network. An error is a size, and the total is a bound either way.
    sign = -1 if numerical.mean() < 0 else 1
    numerical = sign * numerical
    total = truncated + estimation + numerical
    require_numbers(total)

    parts = evaluation.parts.values()
    has_density, has_steps = all(p.has_density for p in parts), all(p.has_step_cost for p in parts)
    offset = "" if entropy is not None else ", plus the data's entropy"
    index = tail_index(evaluation, x0)
    return ErrorBudget(
        truncation=_figure(truncated, "upper bound" if has_density and index is None else "estimate"),
        estimation=_figure(estimation, f"estimate{offset}"),
        numerical=_figure(numerical, "estimate"),
        total=_figure(total, ("upper bound" if has_steps else "estimate") + offset),
        times=np.array(grid),
        by_step=np.array(by_step[::-1]) * [1, sign],
        entropy=entropy,
        tail_index=index,
    )


def _step(evaluation: Evaluation, t: float, s: float, stratum: tuple[float, float], strata: int) -> Tensor:
    """[2, batch]: what the backward process costs from t to s, going by one stratum, and what a step adds to that."""
    x0, seeds, parts = evaluation.clean(), evaluation.seeds(), evaluation.parts
    live, control = dict.fromkeys(parts, evaluation.zeros()), evaluation.zeros()
    if t > evaluation.t_min:
        live, control = evaluation.integral(x0, *stratum, seeds)
    # A last step that has a decoder is scored with that.
    known = [name for name, part in parts.items() if (part.has_step_cost if s else part.has_decoder)]
    stepped = evaluation.scored(lambda part, *given: part.step_cost(*given, t, s), known if s else [], x0, t, seeds)
    extra = {name: stepped.get(name, 0.0) - strata * live[name] for name in known}
    if t > evaluation.t_min and len(known) < len(parts):
        extra |= _freezing(evaluation, [name for name in parts if name not in known], x0, t, s)
    return torch.stack([strata * (evaluation.total(live) + control), evaluation.total(extra)])


def _decoding(evaluation: Evaluation, t: float) -> Tensor:
    """[2, batch]: what decoding from t_min costs, and what decoding from t instead adds."""
    x0, seeds = evaluation.clean(), evaluation.seeds()
    live = evaluation.decoder(x0, seeds)
    known = [name for name, part in evaluation.parts.items() if part.has_decoder and t != evaluation.t_min]
    stepped = evaluation.scored(lambda part, *given: part.decoding(*given, t), known, x0, t, seeds)
    extra = evaluation.total({name: cost - live[name] for name, cost in stepped.items()})
    return torch.stack([evaluation.total(live) + evaluation.control_of_ends(x0, seeds), extra])


def _freezing(evaluation: Evaluation, names: list[str], x0: Tensors, t: float, s: float) -> Tensors:
    """The path KL from holding the network's output over a step. It grows along the step, and is read halfway."""
    parts, middle = evaluation.parts, (t + s) / 2
    xt = evaluation.noised(x0, t, evaluation.seeds())
    frozen = evaluation.networks(xt)
    moved = {n: part.stepper.with_network(frozen[n], xt[n], t, middle, part.seed()) for n, part in parts.items()}
    live = evaluation.networks(moved, evaluation.t_min)
    return {
        n: (t - s) * parts[n].freezing(Call(frozen[n], xt[n], t), Call(live[n], moved[n], middle), x0[n]) for n in names
    }


def _figure(values: Tensor, kind: str) -> Figure:
    return Figure(float(values.mean()), float(values.std()) / math.sqrt(len(values)), kind)


def _checked_entropy(entropy: Any) -> float | None:
    if isinstance(entropy, Tensor | np.ndarray) and math.prod(entropy.shape) == 1:
        entropy = entropy.item()
    if entropy is not None and not (isinstance(entropy, numbers.Real) and math.isfinite(entropy)):
        raise Error(f"entropy must be the data's entropy in nats per sample, as a finite number, not {entropy!r}.")
    return None if entropy is None else float(entropy)
