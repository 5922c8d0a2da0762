"""Trains a pure jump process on the 2-torus, and draws its samples jumping into shape.

python examples/torus.py chessboard -o torus.png
"""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sympy as sp
import torch
from matplotlib.figure import Figure
from scipy.spatial import KDTree
from torch import Tensor

import dmmc

SHOWN_TIMES = (0.3, 0.1, 0.03, 0.01)


def hops(rate: float = 16, width: float = 0.15) -> dmmc.Generator:
    """Gaussian jumps, with no drift and no diffusion."""
    E = dmmc.Torus(2)
    z = E.y - E.x
    return dmmc.Generator(E, jump=rate * sp.exp(-z.dot(z) / (2 * width**2)) / (2 * sp.pi * width**2))


def chessboard(count: int) -> Tensor:
    row = torch.randint(4, (count,))
    column = 2 * torch.randint(2, (count,)) + row % 2
    return (torch.stack([row, column], dim=1) + torch.rand(count, 2)) / 4 % 1


def swiss_roll(count: int) -> Tensor:
    angle = 1.5 * math.pi * (1 + 2 * torch.rand(count, 1))
    return (0.5 + angle * torch.cat([angle.cos(), angle.sin()], dim=1) / 34 + 0.018 * torch.randn(count, 2)) % 1


def moons(count: int) -> Tensor:
    angle, side = math.pi * torch.rand(count, 1), 2 * torch.randint(2, (count, 1)) - 1
    points = side * torch.cat([angle.cos() - 0.5, angle.sin() - 0.25], dim=1)
    return (0.5 + 0.27 * (points + 0.07 * torch.randn(count, 2))) % 1


DATA = {"chessboard": chessboard, "swiss_roll": swiss_roll, "moons": moons}


def dark_shares(samples: Tensor) -> Tensor:
    """The share of the samples on each of the eight dark squares."""
    row, column = (4 * samples).long().T
    counts = torch.bincount(4 * row + column, minlength=16).view(4, 4)
    return counts[(torch.arange(4)[:, None] + torch.arange(4)) % 2 == 0] / len(samples)


def told_apart(samples: Tensor, held_out: Tensor) -> float:
    """How often a point's nearest neighbour is of its own kind. One half means that the two look alike."""
    points = torch.cat([samples, held_out]).double().numpy()
    is_sample = np.arange(len(points)) < len(samples)
    neighbours = KDTree(points, boxsize=1).query(points, k=2)[1][:, 1]
    return float(np.mean(is_sample == is_sample[neighbours]))


def picture(frames: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(2.3 * len(frames), 2.6), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(frames)), frames.items(), strict=True):
        axes.scatter(*points.T, s=1.5, linewidths=0, color="C0" if title == "data" else "C1")
        axes.set(title=title, xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect="equal")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a pure jump process on the 2-torus.")
    parser.add_argument("data", choices=DATA)
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    parser.add_argument("--samples", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default="torus.png")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)
    data, held_out = DATA[options.data](200_000), DATA[options.data](options.samples)

    model = dmmc.compile(hops())
    net = dmmc.MLP(model, data, width=48)
    # Edges are learnt from the few sites that have jumped early on, so early times get more weight.
    dmmc.fit(model, net, data, steps=options.steps, lr=1e-2, weight=lambda t: 1 / (t + 0.01))

    x = torch.rand(options.samples, 2)  # the uniform law is stationary, and all but reached by t = 1
    frames, waiting = {"t = 1": x}, list(SHOWN_TIMES)
    for t, s in itertools.pairwise(model.times()):
        x = model.step(net, x, t, s)
        if waiting and s <= waiting[0]:
            frames[f"t = {waiting.pop(0)}"] = x
    picture(frames | {"t = 0": x, "data": held_out}).savefig(options.output, dpi=150)

    if options.data == "chessboard":
        shares = dark_shares(x)
        print(
            f"On dark squares: {shares.sum():.2%}; worst error in a square's share: {(8 * shares - 1).abs().max():.1%}"
        )
    else:
        print(f"Told from held-out data by the nearest neighbour: {told_apart(x[:2000], held_out[:2000]):.1%}")


if __name__ == "__main__":
    main()
