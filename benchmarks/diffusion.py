"""Steps and losses on 64×3×64×64 images and on 2-D geometric Brownian paths. There is no network."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torchsde
from diffusers import DDPMScheduler
from torch import Tensor

import dmmc
from benchmarks.formulas import noise_matching
from benchmarks.timing import Case, Peer, eager_and_compiled

IMAGES = (64, 3, 64, 64)
SIGMA = torch.tensor([[2.0, 0], [1, 2]])


def gaussian_step() -> Case:
    model = dmmc.compile(dmmc.processes.variance_preserving())
    noise, xt = torch.randn(IMAGES), torch.randn(IMAGES)
    scheduler = DDPMScheduler(clip_sample=False)
    scheduler.set_timesteps(1000)
    ways = eager_and_compiled(lambda noise, xt: scheduler.step(noise, 500, xt).prev_sample, lambda f: f(noise, xt))
    return Case("4. Gaussian step", lambda: model.step(noise, xt, 0.501, 0.5), [Peer("`DDPMScheduler.step`", ways, 8)])


def score_matching() -> Case:
    model = dmmc.compile(dmmc.processes.variance_preserving())
    x0, out = torch.randn(IMAGES), torch.randn(IMAGES, requires_grad=True)

    ways = eager_and_compiled(noise_matching, lambda f: torch.autograd.grad(f(out, x0)[0], out))  # type: ignore[index]
    return Case(
        "5. noising, score matching and gradient",
        lambda: torch.autograd.grad(model.loss(lambda x, t: out, x0), out),
        [Peer("plain PyTorch", ways, 5)],
    )


class _BackwardSde:
    """Backward geometric Brownian motion, with drift D·score + ∇·D, where x·score is a fixed tensor."""

    noise_type, sde_type = "general", "ito"

    def __init__(self, scaled_score: Tensor, compiled: bool) -> None:
        covariance = SIGMA @ SIGMA.T
        divergence = covariance.sum(1) + covariance.diagonal()

        def coefficients(t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * (scaled_score @ covariance + divergence), x[:, :, None] * SIGMA

        self.f_and_g = torch.compile(coefficients, dynamic=False) if compiled else coefficients


def geometric_step(paths: int, target: float) -> Case:
    model = dmmc.compile(dmmc.processes.geometric_brownian(SIGMA))
    out, start, steps, size = torch.randn(paths, 2), torch.rand(paths, 2) + 0.5, 16, 2.0**-8
    grid = [0.5 - size * i for i in range(steps + 1)]

    def ours() -> Tensor:
        x = start
        for t, s in itertools.pairwise(grid):
            x = model.step(out, x, t, s)
        return x

    def theirs(sde: _BackwardSde) -> Any:
        return lambda: torchsde.sdeint(sde, start, torch.tensor([0, steps * size]), method="euler", dt=size)

    ways = {name: theirs(_BackwardSde(out, name == "compiled")) for name in ("eager", "compiled")}
    return Case(f"6. geometric Brownian step, {paths:,} paths", ours, [Peer("`torchsde`", ways, target, steps)], steps)
