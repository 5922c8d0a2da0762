"""Losses and steps on 4×256 tokens over 50,257 states, half of them noised. There is no network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from flow_matching.loss import MixturePathGeneralizedKL
from flow_matching.path import MixtureDiscreteProbPath
from flow_matching.path.scheduler import PolynomialConvexScheduler
from flow_matching.solver import MixtureDiscreteEulerSolver
from torch import Tensor

import dmmc
from benchmarks.formulas import masked_cross_entropy, score_entropy
from benchmarks.timing import Case, Peer, eager_and_compiled

BATCH, LENGTH, STATES = 4, 256, 50257
MASK = STATES - 1
PATH = MixtureDiscreteProbPath(PolynomialConvexScheduler(n=1.0))


def _problem(model: dmmc.Model, time: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x0, t = torch.randint(MASK, (BATCH, LENGTH)), torch.full((BATCH,), time)
    logits = torch.randn(BATCH, LENGTH, STATES)
    return logits, x0, model.corrupt(x0, t), t


def _with_gradient(logits: Tensor, *rest: Tensor) -> Callable[[Callable[..., Any]], object]:
    return lambda loss: torch.autograd.grad(loss(logits, *rest), logits)


def _ours(model: dmmc.Model) -> Callable[..., Tensor]:
    return lambda logits, x0, xt, t: model.loss(lambda x, t: logits, x0, t=t, xt=xt)


def masked_loss(default_allocator: bool) -> Case:
    model = dmmc.compile(dmmc.processes.masking(STATES))
    logits, *rest = _problem(model, 0.5)
    logits[..., MASK] = -30  # the peers know of no reserved state
    run = _with_gradient(logits.requires_grad_(), *rest)

    def generalised_kl(logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor) -> Any:
        return MixturePathGeneralizedKL(PATH)(logits, x0, xt, 1 - t)

    torch.testing.assert_close(_ours(model)(logits, *rest), masked_cross_entropy(logits, *rest))
    targets = (2, 2) if default_allocator else (3, 4)
    peers = [
        Peer("`F.cross_entropy`", eager_and_compiled(masked_cross_entropy, run), targets[0]),
        Peer("`MixturePathGeneralizedKL`", eager_and_compiled(generalised_kl, run), targets[1]),
    ]
    return Case("1. masked loss and gradient", lambda: run(_ours(model)), peers)


def uniform_loss(default_allocator: bool) -> Case:
    model = dmmc.compile(dmmc.processes.uniform(STATES), "log_ratio")
    log_ratios, *rest = _problem(model, 0.725)
    run = _with_gradient(log_ratios.requires_grad_(), *rest)

    torch.testing.assert_close(_ours(model)(log_ratios, *rest), score_entropy(log_ratios, *rest), rtol=1e-4, atol=0)
    spare = torch.zeros_like(log_ratios)
    peers = [
        Peer("tight PyTorch", eager_and_compiled(score_entropy, run), None if default_allocator else 2),
        Peer(
            "one copy of the logits, into a tensor at hand",
            {"eager": lambda: spare.copy_(log_ratios.detach())},
            None if default_allocator else 0.67,
        ),
    ]
    return Case("2. uniform score entropy and gradient", lambda: run(_ours(model)), peers)


def masked_step() -> Case:
    model = dmmc.compile(dmmc.processes.masking(STATES))
    logits, _, xt, _ = _problem(model, 0.5)
    t, s = 0.5, 0.5 - 1 / 128

    def tight(logits: Tensor, xt: Tensor) -> Tensor:
        rows = ((xt == MASK) & (torch.rand(xt.shape) < (t - s) / t)).flatten().nonzero()[:, 0]
        running = logits.flatten(0, 1).index_select(0, rows)[:, :MASK].softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(running, torch.rand(len(rows), 1) * running[:, -1:])
        return xt.flatten().index_put((rows,), drawn[:, 0]).view_as(xt)

    def solver(softmax: Callable[..., Any]) -> object:
        # Its last step only draws from the network's law, so counting two whole steps favours it.
        grid = torch.tensor([1 - t, 1 - s, 1 - s + 1 / 128])
        return MixtureDiscreteEulerSolver(lambda x, t: softmax(logits), PATH, STATES).sample(xt, None, time_grid=grid)

    compiled = torch.compile(tight, dynamic=True)
    peers = [
        Peer("`MixtureDiscreteEulerSolver`", {"eager": lambda: solver(lambda z: z.softmax(-1))}, 1000, steps=2),
        Peer(
            "tight, jump decided first",
            {"eager": lambda: tight(logits, xt), "compiled": lambda: compiled(logits, xt)},
            3,
        ),
    ]
    return Case("3. masked step, 1 of 128", lambda: model.step(logits, xt, t, s), peers)
