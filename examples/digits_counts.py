"""Trains blackout diffusion on scikit-learn's digits, whose pixels are counts of ink from 0 to 16.

pip install -e ".[examples]"
python examples/digits_counts.py -o digits_counts.png
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import sympy as sp
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dmmc

MOST_INK = 16


class Ink(nn.Module):
    """Guesses the share of each pixel's missing room that held ink, and turns that into the ratio φ(x + 1)/φ(x)."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first = nn.Linear(2 * 64 + 8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(3)
        )
        self.last = nn.Linear(width, 64)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        alive, log_odds = (-t[:, None]).exp(), -t[:, None].expm1().log()
        phases = log_odds * t.new_tensor([0.125, 0.25, 0.5, 1])
        hidden = self.first(torch.cat([x / (1 + MOST_INK * alive) * 2, x > 0, phases.sin(), phases.cos()], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        log_lost = nn.functional.logsigmoid(self.last(hidden)) + (MOST_INK - x).log()
        return (log_lost + log_odds - (x + 1).log())[..., None]


def picture(digits: Tensor, columns: int = 12) -> Image.Image:
    tiles = nn.functional.pad(digits.view(-1, columns, 8, 8), (1, 1, 1, 1))
    sheet = 255 - tiles.transpose(1, 2).reshape(-1, 10 * columns) * 255 // MOST_INK
    return Image.fromarray(sheet.repeat_interleave(6, 0).repeat_interleave(6, 1).byte().numpy())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("digits_counts.png"))
    parser.add_argument("--steps", type=int, default=4000, help="training steps")
    options = parser.parse_args(arguments)

    E = dmmc.Counts()
    model = dmmc.compile(dmmc.Generator(E, jump=E.x * sp.KroneckerDelta(E.y, E.x - 1), horizon=15))
    torch.manual_seed(0)
    net = Ink()
    dmmc.fit(model, net, torch.tensor(load_digits().data).long(), steps=options.steps, batch_size=192)
    picture(model.sample(net, (72, 64))).save(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
