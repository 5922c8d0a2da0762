"""Samples a pretrained DDPM under a variance-preserving generator, with no training.

pip install -e ".[examples]"
python examples/cifar10.py -o cifar10.png
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMPipeline
from diffusers.utils import make_image_grid, numpy_to_pil
from torch import Tensor

import dmmc
from dmmc import t


def variance_preserving(beta_min: float, beta_max: float) -> dmmc.Generator:
    E = dmmc.Real()
    beta = beta_min + (beta_max - beta_min) * t
    return dmmc.Generator(E, drift=-beta * E.x / 2, diffusion=beta)


class Denoiser(torch.nn.Module):
    """A DDPM's U-Net as `net(x, t)`. Of its N timesteps, number i has the noise of t = (i + 1)/N."""

    def __init__(self, unet: Any, timesteps: int) -> None:
        super().__init__()
        self.unet, self.timesteps = unet, timesteps

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.unet(x, self.timesteps * t - 1).sample


def load(name: str) -> tuple[dmmc.Model, Denoiser]:
    pipeline = DDPMPipeline.from_pretrained(name, low_cpu_mem_usage=False)  # which would need accelerate
    schedule = pipeline.scheduler.config
    if (schedule.beta_schedule, schedule.prediction_type) != ("linear", "epsilon"):
        raise SystemExit(f"{name} must predict the noise on a linear schedule; declare its own process instead.")
    n = schedule.num_train_timesteps
    # A step lasts 1/n, so n times its variance is the rate at its middle; t = 0 and 1 lie half a step out.
    half_step = (schedule.beta_end - schedule.beta_start) / (n - 1) / 2
    process = variance_preserving(n * (schedule.beta_start - half_step), n * (schedule.beta_end + half_step))
    # The network never saw less noise than its first step's, so sampling decodes from there.
    return dmmc.compile(process, predict="noise", t_min=1 / n), Denoiser(pipeline.unet, n).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Samples a pretrained DDPM.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the picture to write")
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a name on the Hub, or a folder")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100, help="network calls")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    model, net = load(options.model)
    unet = net.to(options.device).unet.config
    shape = (options.images, unet.in_channels, unet.sample_size, unet.sample_size)
    generator = torch.Generator().manual_seed(options.seed)
    x = model.sample(net, shape, steps=options.steps, generator=generator, progress=True)

    images = numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy())
    rows = max(n for n in range(1, math.isqrt(len(images)) + 1) if len(images) % n == 0)
    make_image_grid(images, rows, len(images) // rows, resize=4 * unet.sample_size).save(options.output)
    print(f"Saved {len(images)} images to {options.output}")


if __name__ == "__main__":
    main()
