"""Jumps on the 2-torus at 65,536 points with 8 proposals each, and α-stable noising of images. There is no network."""

from __future__ import annotations

import torch
from scipy.stats import levy_stable
from torch import Tensor

import dmmc
from benchmarks import formulas
from benchmarks.diffusion import IMAGES
from benchmarks.formulas import ALPHA, PROPOSALS, fixed_potential
from benchmarks.timing import Case, Peer, eager_and_compiled

POINTS = 65_536


def torus_loss() -> Case:
    model = dmmc.compile(dmmc.processes.torus_jumps()).eval()
    x0, here, there = torch.rand(POINTS, 2), torch.randn(POINTS), torch.randn(POINTS, PROPOSALS)
    outputs = here.requires_grad_(), there.requires_grad_()

    ways = eager_and_compiled(formulas.torus_loss, lambda f: torch.autograd.grad(f(x0, *outputs)[0], outputs))  # type: ignore[index]
    return Case(
        "7. torus noising, proposals, loss and gradient",
        lambda: torch.autograd.grad(model.loss(fixed_potential(here, there), x0), outputs),
        [Peer("tight PyTorch", ways, 2)],
    )


def torus_step() -> Case:
    model = dmmc.compile(dmmc.processes.torus_jumps())
    xt, here, there, size = torch.rand(POINTS, 2), torch.randn(POINTS), torch.randn(POINTS, PROPOSALS), 1 / 256

    net = fixed_potential(here, there)
    peer = Peer("tight PyTorch", eager_and_compiled(formulas.torus_step, lambda f: f(xt, here, there, size)), 2)
    return Case("7. torus proposals and step", lambda: model.step(net, xt, 0.5, 0.5 - size), [peer])


def stable_noising() -> Case:
    model = dmmc.compile(dmmc.processes.alpha_stable(ALPHA))
    x0, t = torch.randn(IMAGES), torch.rand(IMAGES[0])

    def with_scipy() -> Tensor:
        signal, scale = formulas.stable_scales(t)
        return signal * x0 + scale * torch.from_numpy(levy_stable.rvs(ALPHA, 0, size=IMAGES)).float()

    peers = [
        Peer("`scipy.stats.levy_stable`", {"eager": with_scipy}, 10),
        Peer("tight PyTorch", eager_and_compiled(formulas.stable_noising, lambda f: f(x0, t)), 2),
    ]
    return Case("8. α-stable noising", lambda: model.corrupt(x0, t), peers)
