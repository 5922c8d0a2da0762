"""Samples a toy law with its exact network, and measures how far the samples are from it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dmmc.checking.finding import SKIPPED, Finding, listed, measured
from dmmc.checking.smoothed import MAX_DIMENSION, Smoothed
from dmmc.checking.toy import Toy
from dmmc.runtime.model import Model

_NAME = "recovery"
_COUNT, _MOST_LOGITS = 4000, 2**24
_LIMIT = 0.05


def recovery(model: Model, toy: Toy) -> Finding:
    """`model` predicts data on a finite space, ratios on counts, and a potential elsewhere."""
    generator = torch.Generator().manual_seed(0)
    # At this tolerance a solver of second order needs few of its default steps.
    steps = model.program.pace.steps // (1 if model.program.solver == "euler" else 4)
    if model.has_density:
        model.calibrate(toy.draw(50_000, generator))
        size = max(1, min(_COUNT, _MOST_LOGITS // (model.site.states if model.predict == "data" else 1)))
        options = {"steps": 4 if model.predict == "data" else steps, "generator": generator, "dtype": torch.float64}
        shape, net = (size, *toy.points.shape[1:]), _exact(model, toy)
        samples = torch.cat([model.sample(net, shape, **options) for _ in range(min(6, _COUNT // size))])  # type: ignore[arg-type]
        nearest = torch.cdist(samples.double().view(len(samples), -1), toy.points.double().view(len(toy.points), -1))
        stray = nearest.amin(1) > 0.2 * torch.pdist(toy.points.double().view(len(toy.points), -1)).min()
        shares = torch.bincount(nearest.argmin(1)[~stray], minlength=len(toy.points)) / len(samples)
        errors = (shares - toy.weights).abs()
        where = f"x = {listed(toy.points[errors.argmax()].view(-1))}"
        return measured(_NAME, float(errors.max()), _LIMIT, "error in a toy point's share", where)
    if (model.site.d or 1) - model.site.simplex > MAX_DIMENSION or model.data_site is not model.site:
        return Finding(
            _NAME, SKIPPED, f"with no transition density it needs a grid, and so at most {MAX_DIMENSION} coordinates"
        )
    smoothed = Smoothed(model, toy, generator)
    shape = (_COUNT, *toy.points.shape[1:])
    samples = model.calibrate(smoothed.data).sample(smoothed, shape, steps=steps, generator=generator)
    columns = zip(*(x.view(len(x), -1).T.numpy() for x in (samples, smoothed.data)), strict=True)
    worst = (0.0, "")
    for axis, (found, wanted) in enumerate(columns):
        found = np.sort(found)
        gaps = np.abs(np.searchsorted(np.sort(wanted), found) / len(wanted) - (np.arange(_COUNT) + 0.5) / _COUNT)
        worst = max(worst, (float(gaps.max()), f"x{f'_{axis + 1}' * bool(model.site.d)} = {found[gaps.argmax()]:.4g}"))
    return measured(_NAME, worst[0], _LIMIT, "Kolmogorov–Smirnov distance from a toy law", worst[1])


def _exact(model: Model, toy: Toy) -> Callable[[Tensor, Tensor], Tensor]:
    def joint(x: Tensor, t: Tensor) -> Tensor:
        """log p(x₀) p(x | x₀), with a last axis over the toy's points."""
        starts = toy.points.expand(len(x), *toy.points.shape)
        states = x[:, None].expand(-1, len(toy.points), *x.shape[1:])
        return model.log_transition(states, starts, float(t[0])) + toy.weights.log()

    def net(x: Tensor, t: Tensor) -> Tensor:
        if model.predict == "data":
            logits = torch.full((len(x), model.site.states), -torch.inf)
            return logits.index_copy(1, toy.points, joint(x, t).float().clamp(min=-1e4))
        here = joint(x, t).logsumexp(1)
        if model.predict == "potential":
            return here
        there = [joint((x + move).clamp(min=0), t).logsumexp(1) for move in model.site.moves]
        return torch.stack(there, dim=1) - here[:, None]

    return net
