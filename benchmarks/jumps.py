"""Jumps on the 2-torus at 65,536 points with 8 proposals each, and α-stable noising of images. There is no network."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.stats import levy_stable
from torch import Tensor

import dmmc
from benchmarks.diffusion import IMAGES
from benchmarks.timing import Case, Peer, eager_and_compiled

POINTS, PROPOSALS, RATE, WIDTH = 65_536, 8, 16, 0.15
ALPHA = 1.8


def _proposals(x: Tensor) -> Tensor:
    z = WIDTH * torch.randn(len(x), PROPOSALS // 2, 2)
    y = torch.cat([x[:, None] + z, x[:, None] - z], dim=1)
    return y - y.floor()


def _potential(here: Tensor, there: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Stands in for a network, at no cost."""
    flat = there.view(-1)
    return lambda x, t: here if len(x) == POINTS else flat if len(x) == len(flat) else flat[: len(x)]


def torus_loss() -> Case:
    model = dmmc.compile(dmmc.processes.torus_jumps()).eval()
    x0, here, there = torch.rand(POINTS, 2), torch.randn(POINTS), torch.randn(POINTS, PROPOSALS)
    outputs = here.requires_grad_(), there.requires_grad_()

    def tight(x0: Tensor, here: Tensor, there: Tensor) -> tuple[Tensor, Tensor]:
        count = torch.poisson(RATE * torch.rand(len(x0), 1))
        xt = x0 + WIDTH * count.sqrt() * torch.randn_like(x0)
        return RATE * F.softplus(there - here[:, None]).mean(), _proposals(xt - xt.floor())

    ways = eager_and_compiled(tight, lambda f: torch.autograd.grad(f(x0, *outputs)[0], outputs))  # type: ignore[index]
    return Case(
        "7. torus noising, proposals, loss and gradient",
        lambda: torch.autograd.grad(model.loss(_potential(here, there), x0), outputs),
        [Peer("tight PyTorch", ways, 2)],
    )


def torus_step() -> Case:
    model = dmmc.compile(dmmc.processes.torus_jumps())
    xt, here, there, size = torch.rand(POINTS, 2), torch.randn(POINTS), torch.randn(POINTS, PROPOSALS), 1 / 256

    def tight(xt: Tensor, here: Tensor, there: Tensor) -> Tensor:
        targets = _proposals(xt)
        running = (there - here[:, None]).exp().cumsum(1) * (size * RATE / PROPOSALS)
        passed = (running < torch.rand(len(xt), 1) * running[:, -1:].clamp(min=1)).sum(1)
        target = targets.gather(1, passed.clamp(max=PROPOSALS - 1)[:, None, None].expand(-1, 1, 2))[:, 0]
        return torch.where(passed[:, None] < PROPOSALS, target, xt)

    net = _potential(here, there)
    peer = Peer("tight PyTorch", eager_and_compiled(tight, lambda f: f(xt, here, there)), 2)
    return Case("7. torus proposals and step", lambda: model.step(net, xt, 0.5, 0.5 - size), [peer])


def stable_noising() -> Case:
    model = dmmc.compile(dmmc.processes.alpha_stable(ALPHA))
    x0, t = torch.randn(IMAGES), torch.rand(IMAGES[0])

    def scales(t: Tensor) -> tuple[Tensor, Tensor]:
        exposure = (0.1 * t + 9.95 * t**2)[:, None, None, None]
        return torch.exp(-exposure / ALPHA), (-torch.expm1(-exposure)) ** (1 / ALPHA)

    def with_scipy() -> Tensor:
        signal, scale = scales(t)
        return signal * x0 + scale * torch.from_numpy(levy_stable.rvs(ALPHA, 0, size=IMAGES)).float()

    def tight(x0: Tensor, t: Tensor) -> Tensor:
        """The formula of Chambers, Mallows and Stuck."""
        signal, scale = scales(t)
        angle, wait = math.pi * (torch.rand_like(x0) - 0.5), -torch.rand_like(x0).log()
        size = ((1 - ALPHA) * (((1 - ALPHA) * angle).cos() / wait).log() - angle.cos().log()) / ALPHA
        return signal * x0 + scale * (ALPHA * angle).sin() * size.exp()

    peers = [
        Peer("`scipy.stats.levy_stable`", {"eager": with_scipy}, 10),
        Peer("tight PyTorch", eager_and_compiled(tight, lambda f: f(x0, t)), 2),
    ]
    return Case("8. α-stable noising", lambda: model.corrupt(x0, t), peers)
