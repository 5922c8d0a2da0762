"""`dmmc demo`: geometric Brownian motion learns laws on the positive orthant, and never leaves it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import sympy as sp
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import ks_2samp
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily, MultivariateNormal

import dmmc

POINTS = 100_000  # to train on, and as many held out
SAMPLES = 20_000

# Each component is (weight, mean, covariance). Some lie across a wall, so the density does not vanish there.
MIXTURES = {
    1: [(0.3, [0.5], [[0.36]]), (0.45, [3.0], [[0.16]]), (0.25, [6.0], [[0.64]])],
    2: [
        (0.3, [0.6, 0.6], [[0.3, 0.0], [0.0, 0.3]]),
        (0.25, [4.5, 0.7], [[0.6, 0.1], [0.1, 0.25]]),
        (0.2, [1.0, 4.5], [[0.35, -0.2], [-0.2, 0.5]]),
        (0.25, [4.2, 4.2], [[0.5, 0.35], [0.35, 0.5]]),
    ],
}


class Result(NamedTuple):
    held_out: np.ndarray
    samples: np.ndarray


def geometric_brownian(sigma: list[list[int]]) -> dmmc.Generator:
    """dX = diag(X) σ dW."""
    E = dmmc.Positive(len(sigma))
    return dmmc.Generator(E, volatility=sp.diag(*E.x) * sp.Matrix(sigma))


def run(output: Path, seed: int = 0) -> None:
    """Prints the derivation and the measured figures, and saves a picture to `output`."""
    line, plane = geometric_brownian([[2]]), geometric_brownian([[2, 0], [1, 2]])
    print(dmmc.derive(plane).text(), flush=True)
    torch.manual_seed(seed)
    results = learn(line, 1), learn(plane, 2)
    picture(*results).savefig(output, dpi=150)
    print(f"\nSaved samples beside data to {output}")


def learn(process: dmmc.Generator, d: int) -> Result:
    print(f"\n{d}-D: a mixture of {len(MIXTURES[d])} Gaussians, restricted to the positive orthant", flush=True)
    data, held_out = positive_draws(mixture(d), 2 * POINTS).chunk(2)

    model = dmmc.compile(process)
    net = dmmc.MLP(model, data, width=32)
    dmmc.fit(model, net, data, steps=2500, batch_size=2048, lr=1e-2)
    samples = model.sample(net, (SAMPLES, d), progress=True)

    outside = int((~(samples > 0).all(dim=1)).sum())
    distances = ks_2samp(samples, held_out, method="asymp").statistic
    print(f"  samples outside the orthant: {outside} of {SAMPLES}")
    print("  Kolmogorov-Smirnov distance from held-out data, by marginal:", *(f"{v:.4f}" for v in distances))
    return Result(held_out.numpy(), samples.numpy())


def mixture(d: int) -> Distribution:
    weights, means, covariances = map(torch.tensor, zip(*MIXTURES[d], strict=True))
    return MixtureSameFamily(Categorical(weights), MultivariateNormal(means, covariances))


def positive_draws(law: Distribution, count: int) -> Tensor:
    """Draws from `law` restricted to the positive orthant, by rejection."""
    kept = torch.empty(0, *law.event_shape)
    while len(kept) < count:
        drawn = law.sample((count,))
        kept = torch.cat([kept, drawn[(drawn > 0).all(dim=1)]])
    return kept[:count]


def picture(line: Result, plane: Result) -> Figure:
    # A bare Figure, unlike pyplot, never looks for a display.
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.suptitle("Geometric Brownian motion on the positive orthant")
    histograms, data, samples = figure.subplots(1, 3)
    bins = np.linspace(-0.5, 9, 96)
    histograms.hist(line.held_out, bins, density=True, color="C0", alpha=0.4, label="held-out data")
    histograms.hist(line.samples, bins, density=True, color="C1", histtype="step", lw=1.5, label="samples")
    histograms.set(title="1-D", xlabel="$x$", ylabel="density", xlim=(bins[0], bins[-1]))
    histograms.axvspan(bins[0], 0, color="0.9")
    histograms.legend(frameon=False)
    _scatter(data, plane.held_out[: len(plane.samples)], "C0", "2-D: held-out data")
    _scatter(samples, plane.samples, "C1", "2-D: samples")
    return figure


def _scatter(axes: Axes, points: np.ndarray, color: str, title: str) -> None:
    # The shaded margin lies outside the orthant, where a stray sample would show.
    axes.axvspan(-0.5, 0, color="0.9", zorder=0)
    axes.axhspan(-0.5, 0, color="0.9", zorder=0)
    axes.scatter(points[:, 0], points[:, 1], s=2, color=color, alpha=0.25, linewidths=0, rasterized=True)
    axes.set(title=title, xlabel="$x_1$", ylabel="$x_2$", xlim=(-0.5, 7.5), ylim=(-0.5, 7.5), aspect="equal")
