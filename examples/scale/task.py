"""What the three training scripts share: masked diffusion on padded runs of digits, such as 7 8 9 0."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.utils.data import TensorDataset

import dmmc

DIGITS, LENGTH = 10, 8
BATCH_SIZE, LEARNING_RATE = 64, 3e-3


class Denoiser(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(DIGITS + 1, 16),
            nn.Flatten(),
            nn.Linear(16 * LENGTH, width),
            nn.SiLU(),
            nn.Linear(width, LENGTH * (DIGITS + 1)),
            nn.Unflatten(1, (LENGTH, DIGITS + 1)),
        )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(x)


def setup(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dmmc.Model, nn.Module, TensorDataset]:
    """Every rank may use the same seed: dmmc still gives each its own noise."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("-o", "--output", type=Path, default="runs.pt")
    torch.manual_seed(0)
    tokens = (torch.randint(DIGITS, (4096, 1)) + torch.arange(LENGTH)) % DIGITS
    mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (len(tokens), 1))
    # The padding is shown as the mask token, and is neither noised nor scored.
    data = TensorDataset(tokens.where(mask, DIGITS), mask)
    return parser.parse_args(argv), dmmc.compile(dmmc.processes.masking(DIGITS + 1)), Denoiser(), data


def loss(model: dmmc.Model, net: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    """This rank's term in the mean over all ranks' modelled sites.

    The engines average the ranks' gradients. With a mean on each rank, a site would count for more where there are few.
    """
    sites = mask.sum().float()
    if distributed.is_initialized():
        distributed.all_reduce(sites)
        sites /= distributed.get_world_size()
    return model.loss(net, tokens, mask=mask, reduction="sum") / sites


def finish(model: dmmc.Model, net: nn.Module, output: Path) -> None:
    """For one rank alone, with the network unwrapped."""
    torch.save({"model": model.state_dict(), "net": net.state_dict()}, output)
    samples = model.sample(net, (256, LENGTH), steps=64)
    print(f"Digits that follow the one before: {(samples.diff() % DIGITS == 1).float().mean():.1%}")
