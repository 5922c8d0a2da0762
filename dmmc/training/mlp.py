"""`MLP`: a small default network for vectors and short token sequences."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from dmmc.errors import Error
from dmmc.runtime import inputs
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel
from dmmc.training.arguments import require_counts, require_model
from dmmc.training.baselines import GaussianBaseline, TokenBaseline
from dmmc.training.batches import read
from dmmc.training.measured import MeasuredBaseline
from dmmc.training.walled import WalledBaseline

MAX_SIZE = 1024
MAX_COUNTS_SIZE = 4096
# Ratios are read off a full transition matrix for each sample.
MAX_RATIO_STATES = 128
_MOST_BLUR = 0.1
_FREQUENCIES = (0.125, 0.25, 0.5, 1.0, 2.0)


class MLP(nn.Module):
    """A residual perceptron `net(x, t)` for samples shaped like those of `data`, and for `model.predict`.

    It starts as the exact network for independent sites with the data's moments, or token frequencies, and
    learns a correction of order 1. So the data needs no standardising.

    Args:
        data: As for `fit`. A sample has at most 1,024 numbers, where a token counts as one per state. On Counts
            it has at most 4,096, where a site counts as one per value up to the data's largest.
        width: The size of the hidden layers. By default twice that of a sample, from 64 to 512.
        depth: The number of residual blocks.
    """

    def __init__(self, model: Model, data: Any, *, width: int | None = None, depth: int = 3) -> None:
        super().__init__()
        require_model(model)
        source = read(data, model)
        if source.is_ragged:
            raise Error("MLP needs samples of one shape, but the batches of data differ past their first axis.")
        preview: Any = source.preview()
        named = model.parts if isinstance(model, ProductModel) else {}
        self.names = sorted(named)
        parts = [(named[name], preview[name]) for name in self.names] or [(model, preview)]
        states = [part.start(samples, torch.Generator().manual_seed(0))[0] for part, samples in parts]
        self.layouts = [(part.site, state.shape[1:]) for (part, _), state in zip(parts, states, strict=True)]
        baselines = [_baseline(part, state) for (part, _), state in zip(parts, states, strict=True)]
        self.baselines, self.outputs = nn.ModuleList(baselines), [baseline.outputs for baseline in baselines]
        for part, samples in parts:
            if not part.site.states and part.data_site is part.site:
                _warn_if_blurred(part, samples)
        size = sum(baseline.size for baseline in baselines)
        width = min(max(64, 2 * size), 512) if width is None else width
        require_counts(width=width, depth=depth)
        self.first = nn.Linear(size + 2 * len(_FREQUENCIES) * len(parts), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(depth)
        )
        self.last = nn.Linear(width, sum(self.outputs))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.to(states[0].device)

    def forward(self, x: Any, t: Any) -> Any:
        views, seen = [], []
        states = [x[name] for name in self.names] if self.names else [x]
        for baseline, (site, shape), given in zip(self.baselines, self.layouts, states, strict=True):
            state = inputs.states(given, site, "x", self)
            if not state.ndim or state.shape[1:] != shape:
                wanted = ", ".join(map(str, ["batch", *shape]))
                raise Error(f"This MLP was built for data of shape [{wanted}], not {list(state.shape)}.")
            views.append(view := baseline(state, inputs.per_sample(t, len(state), "t")))
            phases = view.level[:, None] * view.level.new_tensor(_FREQUENCIES)
            seen += [view.features, phases.sin(), phases.cos()]
        hidden = self.first(torch.cat(seen, dim=1).to(self.first.weight))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        corrections = self.last(hidden).split(self.outputs, dim=1)
        outs = [view.corrected(correction.contiguous()) for view, correction in zip(views, corrections, strict=True)]
        return dict(zip(self.names, outs, strict=True)) if self.names else outs[0]


def _baseline(model: Model, samples: Tensor) -> TokenBaseline | GaussianBaseline | MeasuredBaseline | WalledBaseline:
    _check_size(model, samples)
    natural = _natural(model, samples)
    if model.site.states:
        return TokenBaseline(model.launch, natural)
    if "conditioning" in model.program.kernels and model.predict != "potential":
        return GaussianBaseline(model.launch, natural)
    return WalledBaseline(model, samples) if "walls" in model.program.kernels else MeasuredBaseline(model, samples)


def _natural(model: Model, samples: Tensor) -> Tensor:
    """The samples, checked, in the coordinate that the process's law is written in."""
    sites = inputs.site_shape(samples.shape, model.site, "data")
    layouts = {"origin": (samples.shape, torch.int64 if model.site.states else torch.float64)}
    return model.launch("natural", sites, torch.device("cpu"), {"x0": samples}, layouts, "torch")["origin"]


def _warn_if_blurred(model: Model, samples: Tensor) -> None:
    """No network learns detail finer than the noise at t_min, whose default suits data of scale 1."""
    noised = model.corrupt(samples, model.t_min, generator=torch.Generator().manual_seed(0))
    clean, noised = _natural(model, samples), _natural(model, noised)
    # A median, since a few sites may have jumped far. For normal noise it is two thirds of the deviation.
    blur = 1.5 * (noised - clean).abs().median(0).values / clean.std(0, correction=0)
    worst = float(blur.where(clean.amax(0) > clean.amin(0), 0).max())
    if worst > _MOST_BLUR:
        warnings.warn(
            f"At t_min = {model.t_min:g} the noise is {worst:.2g} times the data's spread, so samples "
            "will lack detail. Compile with a smaller t_min, or scale the data up.",
            stacklevel=3,
        )


def _check_size(model: Model, samples: Tensor) -> None:
    states, limit = model.site.states, MAX_SIZE
    if model.site.moves:
        states, limit = int(samples.max()) + 1, MAX_COUNTS_SIZE
    if (size := samples[0].numel() * (states or 1)) > limit:
        raise Error(
            f"A sample of shape {list(samples.shape[1:])} on {model.site.space} is {size:,} numbers, "
            f"past MLP's limit of {limit:,}. Use a network of your own, such as a U-Net or a transformer."
        )
    if model.predict == "log_ratio" and not model.site.moves and states > MAX_RATIO_STATES:
        raise Error(
            f"With predict='log_ratio' an MLP takes at most {MAX_RATIO_STATES} states, not {states}. "
            "Use predict='data'."
        )
