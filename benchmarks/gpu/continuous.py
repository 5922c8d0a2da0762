"""Row 17: steps and losses on continuous sites in float32, beside eager PyTorch. There is no network."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import dmmc
from benchmarks import formulas
from benchmarks.gpu.bench import Bench
from benchmarks.timing import Case, Peer, Work

_TIME, _STEP = 0.5, 2.0**-8


def _model(generator: Any) -> dmmc.Model:
    return dmmc.compile(generator, backend="triton").eval()


def _eager(work: Work) -> Peer:
    return Peer("PyTorch", {"eager": work}, 3)


def gaussian_step(bench: Bench) -> Case:
    model, noise, xt = _model(dmmc.processes.variance_preserving()), *bench.normal(2, *bench.images)
    now, then = (math.exp(-formulas.exposure_at(time)) for time in (_TIME, _TIME - _STEP))
    kept = now / then

    def plain() -> Tensor:
        mean = (xt - (1 - kept) / math.sqrt(1 - now) * noise) / math.sqrt(kept)
        return mean + math.sqrt((1 - kept) * (1 - then) / (1 - now)) * torch.randn_like(xt)

    peers = _eager(plain), bench.copy(3 * xt.nbytes)
    return bench.case("17. Gaussian step", lambda: model.step(noise, xt, _TIME, _TIME - _STEP), *peers)


def score_matching(bench: Bench) -> Case:
    model, x0 = _model(dmmc.processes.variance_preserving()), bench.normal(*bench.images)
    out = bench.normal(*bench.images).requires_grad_()
    return bench.case(
        "17. noising, score matching and gradient",
        lambda: torch.autograd.grad(model.loss(lambda x, t: out, x0), out),
        _eager(lambda: torch.autograd.grad(formulas.noise_matching(out, x0)[0], out)),
        bench.copy(6 * x0.nbytes),  # x0 to xt, then out, x0 and xt to the gradient
    )


def geometric_step(bench: Bench) -> Case:
    sigma = [[2.0, 0], [1, 2]]
    model, root = _model(dmmc.processes.geometric_brownian(sigma)), torch.tensor(sigma, device=bench.device)
    out, logs = bench.normal(2, math.prod(bench.images), 2)
    xt, covariance = logs.exp(), root @ root.T
    divergence = covariance.sum(1) + covariance.diagonal()

    def euler() -> Tensor:
        return xt + xt * (_STEP * (out @ covariance + divergence) + _STEP**0.5 * torch.randn_like(xt) @ root.T)

    peers = _eager(euler), bench.copy(3 * xt.nbytes)
    return bench.case("17. geometric Brownian step", lambda: model.step(out, xt, _TIME, _TIME - _STEP), *peers)


def _torus(bench: Bench) -> tuple[dmmc.Model, Tensor, Tensor, Tensor]:
    points = math.prod(bench.images)
    x, here, there = (
        bench.normal(points, 2).frac().abs(),
        bench.normal(points),
        bench.normal(points, formulas.PROPOSALS),
    )
    return _model(dmmc.processes.torus_jumps()), x, here, there


def torus_loss(bench: Bench) -> Case:
    model, x0, here, there = _torus(bench)
    outputs = here.requires_grad_(), there.requires_grad_()
    return bench.case(
        "17. torus noising, proposals, loss and gradient",
        lambda: torch.autograd.grad(model.loss(formulas.fixed_potential(*outputs), x0), outputs),
        _eager(lambda: torch.autograd.grad(formulas.torus_loss(x0, *outputs)[0], outputs)),
    )


def torus_step(bench: Bench) -> Case:
    model, xt, here, there = _torus(bench)
    net, peer = formulas.fixed_potential(here, there), _eager(lambda: formulas.torus_step(xt, here, there, _STEP))
    return bench.case("17. torus proposals and step", lambda: model.step(net, xt, _TIME, _TIME - _STEP), peer)


def stable_noising(bench: Bench) -> Case:
    model, x0 = _model(dmmc.processes.alpha_stable(formulas.ALPHA)), bench.normal(*bench.images)
    t = torch.rand(len(x0), device=bench.device)
    return bench.case(
        "17. α-stable noising", lambda: model.corrupt(x0, t), _eager(lambda: formulas.stable_noising(x0, t))
    )
