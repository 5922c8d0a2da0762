"""Models scikit-learn's digits together with their labels: Gaussian noise on the pixels, masking on the label.

python examples/digits_labelled.py -o digits.png
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import dmmc

COLUMNS, ROWS = 10, 6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Models digits together with their labels.")
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    parser.add_argument("--samples", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default="digits_labelled.png")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)
    pixels, labels = load_digits(return_X_y=True)
    data = {"image": (torch.tensor(pixels).float() + torch.rand(pixels.shape)) / 8.5 - 1, "label": torch.tensor(labels)}

    product = dmmc.Product(image=dmmc.processes.variance_preserving(), label=dmmc.processes.masking(11))
    model = dmmc.compile(product)
    net = dmmc.MLP(model, data, width=192, depth=2)
    # The likelihood spends most of its weight on the last bits of each pixel; this weight favours their shapes.
    dmmc.fit(model, net, data, steps=options.steps, batch_size=256, weight=lambda t: t / (t + 0.1))
    samples = model.sample(net, {"image": (options.samples, 64), "label": (options.samples,)})

    images, drawn = (samples["image"] + 1) * 8.5 - 0.5, samples["label"]
    read = KNeighborsClassifier().fit(pixels, labels).predict(images.numpy())
    print(
        f"A classifier reads {(read == drawn.numpy()).mean():.1%} of the images as the label that was drawn with them."
    )
    figure = Figure(figsize=(COLUMNS * 0.7, ROWS * 0.75), layout="constrained")
    for label, column in enumerate(figure.subplots(ROWS, COLUMNS).T):
        column[0].set_title(str(label))
        for axes, image in zip(column, images[drawn == label], strict=False):
            axes.imshow(image.view(8, 8), cmap="gray_r", vmin=0, vmax=16)
        for axes in column:
            axes.set_axis_off()
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
