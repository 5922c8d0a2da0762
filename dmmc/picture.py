"""Draws a forward process: how the law of one coordinate moves on from a few points."""

from __future__ import annotations

import math

import numpy as np
import torch
from matplotlib.figure import Figure

from dmmc.checking.toy import toy_law
from dmmc.runtime.model import Model

_TIMES, _BINS = 120, 80
_DRAWS, _MOST_NUMBERS = 6000, 2**17


def picture(model: Model) -> Figure:
    """Time runs along a square-root scale, and each time has its own scale of shades."""
    clouds = _clouds(model)
    edges = _edges(model, clouds)
    counts = np.array([np.histogram(cloud, edges)[0] for cloud in clouds])
    shades = (counts / counts.max(1, keepdims=True).clip(min=1)).T ** 0.6
    figure = Figure(figsize=(5, 1.9), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(model.horizon * np.linspace(0, 1, _TIMES + 1) ** 2, edges, shades, cmap="Blues", rasterized=True)
    axes.set_xscale("function", functions=(lambda t: np.sqrt(np.abs(t)), np.square))
    axes.set(xlabel="$t$", ylabel="$x$", xticks=model.horizon * np.array([0, 0.05, 0.25, 0.5, 1]))
    return figure


def _clouds(model: Model) -> np.ndarray:
    """Draws of the first coordinate, as [times, draws]. Where parameters vary by site, the sites are pooled."""
    site, seed = model.data_site, torch.Generator().manual_seed(0)
    sites = np.broadcast_shapes(*(values.shape for values in model.program.by_site.values()))
    count = max(1, min(_DRAWS, _MOST_NUMBERS // (site.d or 1)) // math.prod(sites))
    x0 = toy_law(site).draw(count * math.prod(sites), seed).unflatten(0, (count, *sites))
    times = model.horizon * np.linspace(0, 1, _TIMES) ** 2
    clouds = (model.corrupt(x0, time, generator=seed).reshape(-1, model.site.d or 1)[:, 0] for time in times)
    return torch.stack(list(clouds)).numpy()


def _edges(model: Model, clouds: np.ndarray) -> np.ndarray:
    if model.site.states:
        states = int(clouds.max()) + 1
        return np.linspace(0, states, states + 1 if states <= 4 * _BINS else _BINS + 1) - 0.5
    if model.site.is_bounded:
        return np.linspace(model.site.lower, model.site.upper, _BINS + 1)
    low, high = np.quantile(clouds[: _TIMES // 2], [0.002, 0.98 if model.site.is_orthant else 0.998])
    return np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), _BINS + 1)
