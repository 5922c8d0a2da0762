"""Trains reflected diffusion on scikit-learn's digits, whose pixels lie in [0, 16], and draws its samples.

python examples/digits_interval.py -o digits.png
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

import dmmc

ROWS, COLUMNS = 6, 12


def reflected_pixels() -> dmmc.Generator:
    """Brownian motion between black and white. Half of the pixels start on a wall."""
    sigma = dmmc.Parameter("sigma", 0.5 * 40**dmmc.t)
    return dmmc.Generator(dmmc.Interval(0, 16), diffusion=(sigma**2).diff(dmmc.t))


def draw(data: Tensor, samples: Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, title, images in zip(figure.subplots(1, 2), ("data", "samples"), (data, samples), strict=True):
        tiles = torch.nn.functional.pad(images[: ROWS * COLUMNS].view(ROWS, COLUMNS, 8, 8), (1, 1, 1, 1))
        axes.imshow(tiles.transpose(1, 2).reshape(10 * ROWS, 10 * COLUMNS), cmap="gray_r", vmin=0, vmax=16)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("digits_interval.png"))
    parser.add_argument("--steps", type=int, default=4000, help="training steps")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    digits = load_digits()
    data = torch.tensor(digits.data, dtype=torch.float32)

    model = dmmc.compile(reflected_pixels(), t_min=0.05)
    net = dmmc.MLP(model, data, width=256, depth=2)
    dmmc.fit(model, net, data, steps=options.steps, batch_size=256)
    samples = model.sample(net, (500, 64))

    draw(data, samples, options.output)
    votes = KNeighborsClassifier(5).fit(digits.data, digits.target).predict_proba(samples.numpy())
    print(f"Pixels lie in [{samples.min():.3g}, {samples.max():.3g}].")
    print(f"For {(votes.max(1) == 1).mean():.0%} of the samples, the 5 nearest real digits agree on a label.")
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
