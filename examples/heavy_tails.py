"""Learns Student's t with 1.5 degrees of freedom, whose variance is infinite, by α-stable and by Gaussian noise.

From a Gaussian start no horizon is long enough: KL(p_T ‖ q₀) is infinite. A stable start has the tails to give.

python examples/heavy_tails.py -o heavy_tails.png
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sympy as sp
import torch
from matplotlib.figure import Figure
from scipy import stats

import dmmc
from dmmc import t

TRUTH = stats.t(1.5)
LEVELS = (0.99, 0.999)


def processes(alpha: float) -> dict[str, dmmc.Generator]:
    """Both start sampling from their stationary laws, as such models usually do."""
    E, beta = dmmc.Real(), 0.1 + 19.9 * t
    unit = sp.gamma(1 + alpha) * sp.sin(sp.pi * alpha / 2) / sp.pi
    stable = dmmc.Generator(E, drift=-beta * E.x / alpha, jump=beta * unit * abs(E.y - E.x) ** (-1 - alpha))
    return {"α-stable": stable, "Gaussian": dmmc.Generator(E, drift=-beta * E.x / 2, diffusion=beta)}


def learn(process: dmmc.Generator, data: torch.Tensor, options: argparse.Namespace) -> np.ndarray:
    model = dmmc.compile(process)
    net = dmmc.MLP(model, data, width=24, depth=2)
    dmmc.fit(model, net, data, steps=options.steps, batch_size=2048, lr=1e-2)
    # A model that has seen no data starts from the stationary law, where `fit` would calibrate a better start.
    return dmmc.compile(process).sample(net, (options.samples,), progress=True).numpy()


def picture(samples: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    bulk, tails = figure.subplots(1, 2)
    bins, sizes = np.linspace(-8, 8, 81), np.geomspace(0.5, 2000, 80)
    bulk.plot(bins, TRUTH.pdf(bins), "k--", label="Student's t, ν = 1.5")
    tails.loglog(sizes, 2 * TRUTH.sf(sizes), "k--")
    for name, drawn in samples.items():
        bulk.stairs(np.histogram(drawn, bins)[0] / len(drawn) / (bins[1] - bins[0]), bins, label=name, lw=1.5)
        tails.loglog(sizes, 1 - np.searchsorted(np.sort(np.abs(drawn)), sizes) / len(drawn))
    bulk.set(xlabel="$x$", ylabel="density", title="Bulk")
    tails.set(xlabel="$r$", ylabel="$P(|x| > r)$", title="Tails", ylim=(1e-5, 1))
    bulk.legend(frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Learns heavy-tailed data by α-stable and by Gaussian noise.")
    parser.add_argument("--alpha", type=float, default=1.5)
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default="heavy_tails.png")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)
    data = torch.distributions.StudentT(1.5).sample((1_000_000,))

    samples = {name: learn(process, data, options) for name, process in processes(options.alpha).items()}
    picture(samples).savefig(options.output, dpi=150)
    print(f"{'':10}{'KS':>8}{'99%':>9}{'99.9%':>9}")
    print(f"{'true':18}", *(f"{value:8.2f}" for value in TRUTH.ppf(LEVELS)))
    for name, drawn in samples.items():
        distance = stats.kstest(drawn, TRUTH.cdf).statistic
        print(f"{name:10}{distance:8.4f}", *(f"{value:8.2f}" for value in np.quantile(drawn, LEVELS)))


if __name__ == "__main__":
    main()
