"""The "tight" peers: the catalogue's formulas in plain PyTorch, for any size and device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

PROPOSALS, RATE, WIDTH = 8, 16, 0.15
ALPHA = 1.8


def masked_cross_entropy(logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor) -> Tensor:
    targets = torch.where(xt == logits.shape[-1] - 1, x0, -100)
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses.view_as(x0) / t[:, None]).mean()


def score_entropy(log_ratios: Tensor, x0: Tensor, xt: Tensor, t: Tensor) -> Tensor:
    states, sigma, log_ratios = log_ratios.shape[-1], 1e-4 * 2e5 ** t[:, None], log_ratios.float()
    odds = 1 + states / torch.expm1(sigma - 1e-4)  # p(x0 | x0) / p(y | x0)
    at_x, at_x0 = (log_ratios.gather(-1, state[..., None])[..., 0] for state in (xt, x0))
    estimates, logs = log_ratios.exp().sum(-1) - at_x.exp(), log_ratios.sum(-1) - at_x
    kept = -(logs + (states - 1) * (1 + odds.log())) / odds
    moved = -logs - (odds - 1) * at_x0 - (states - 2) + odds * (odds.log() - 1)
    return (sigma * math.log(2e5) / states * (estimates + torch.where(xt == x0, kept, moved))).mean()


def exposure_at(t: Tensor | float) -> Tensor | float:
    return 0.1 * t + 9.95 * t**2


def noise_matching(out: Tensor, x0: Tensor) -> tuple[Tensor, Tensor]:
    t = 1e-5 + (1 - 1e-5) * torch.rand(len(x0), 1, 1, 1, device=x0.device)
    exposure, noise = exposure_at(t), torch.randn_like(x0)
    variance = -torch.expm1(-exposure)
    xt = torch.exp(-exposure / 2) * x0 + variance.sqrt() * noise
    return ((0.1 + 19.9 * t) / (2 * variance) * (out - noise).square()).mean(), xt


def fixed_potential(here: Tensor, there: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Stands in for a network, at no cost."""
    flat = there.view(-1)
    return lambda x, t: here if len(x) == len(here) else flat if len(x) == len(flat) else flat[: len(x)]


def _proposals(x: Tensor) -> Tensor:
    z = WIDTH * torch.randn(len(x), PROPOSALS // 2, 2, device=x.device)
    y = torch.cat([x[:, None] + z, x[:, None] - z], dim=1)
    return y - y.floor()


def torus_loss(x0: Tensor, here: Tensor, there: Tensor) -> tuple[Tensor, Tensor]:
    count = torch.poisson(RATE * torch.rand(len(x0), 1, device=x0.device))
    xt = x0 + WIDTH * count.sqrt() * torch.randn_like(x0)
    return RATE * F.softplus(there - here[:, None]).mean(), _proposals(xt - xt.floor())


def torus_step(xt: Tensor, here: Tensor, there: Tensor, size: float) -> Tensor:
    targets = _proposals(xt)
    running = (there - here[:, None]).exp().cumsum(1) * (size * RATE / PROPOSALS)
    passed = (running < torch.rand(len(xt), 1, device=xt.device) * running[:, -1:].clamp(min=1)).sum(1)
    target = targets.gather(1, passed.clamp(max=PROPOSALS - 1)[:, None, None].expand(-1, 1, 2))[:, 0]
    return torch.where(passed[:, None] < PROPOSALS, target, xt)


def stable_scales(t: Tensor) -> tuple[Tensor, Tensor]:
    exposure = exposure_at(t[:, None, None, None])
    return torch.exp(-exposure / ALPHA), (-torch.expm1(-exposure)) ** (1 / ALPHA)


def stable_noising(x0: Tensor, t: Tensor) -> Tensor:
    """The formula of Chambers, Mallows and Stuck."""
    signal, scale = stable_scales(t)
    angle, wait = math.pi * (torch.rand_like(x0) - 0.5), -torch.rand_like(x0).log()
    size = ((1 - ALPHA) * (((1 - ALPHA) * angle).cos() / wait).log() - angle.cos().log()) / ALPHA
    return signal * x0 + scale * (ALPHA * angle).sin() * size.exp()
