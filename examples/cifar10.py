"""Samples a pretrained DDPM under the process of its scheduler, with no training.

pip install -e ".[examples]"
python examples/cifar10.py -o cifar10.png
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import DDPMPipeline
from diffusers.utils import make_image_grid, numpy_to_pil

import dmmc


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

    pipeline = DDPMPipeline.from_pretrained(options.model, low_cpu_mem_usage=False)  # which would need accelerate
    net = dmmc.from_diffusers(pipeline.unet, pipeline.scheduler).to(options.device)
    model, unet = net.matching_model(), pipeline.unet.config
    shape = (options.images, unet.in_channels, unet.sample_size, unet.sample_size)
    generator = torch.Generator().manual_seed(options.seed)
    x = model.sample(net, shape, steps=options.steps, generator=generator, progress=True)

    images = numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy())
    rows = max(n for n in range(1, math.isqrt(len(images)) + 1) if len(images) % n == 0)
    make_image_grid(images, rows, len(images) // rows, resize=4 * unet.sample_size).save(options.output)
    print(f"Saved {len(images)} images to {options.output}")


if __name__ == "__main__":
    main()
