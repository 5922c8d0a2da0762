"""Rows 15, 16 and 18: losses and steps on tokens in bfloat16, half of them noised."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dmmc
from benchmarks.formulas import masked_cross_entropy, score_entropy
from benchmarks.gpu.bench import Bench
from benchmarks.timing import Case, Peer


def _tokens(bench: Bench, model: dmmc.Model, time: float) -> tuple[Tensor, Tensor, Tensor]:
    x0 = torch.randint(bench.states - 1, bench.tokens, device=bench.device)
    t = torch.full(bench.tokens[:1], time, device=bench.device)
    return x0, model.corrupt(x0, t), t


def _logits(bench: Bench) -> Tensor:
    return bench.normal(*bench.tokens, bench.states, dtype=torch.bfloat16)


def _liger(bench: Bench, name: str, target: float, run: Callable[[Any], object]) -> list[Peer]:
    if not (bench.is_real and importlib.util.find_spec("liger_kernel")):
        return []
    loss = getattr(importlib.import_module("liger_kernel.transformers"), name)()
    return [Peer(f"`{name}`", {"eager": lambda: run(loss)}, target)]


def _loss_case(bench: Bench, name: str, model: dmmc.Model, time: float, tight: Callable[..., Tensor]) -> Case:
    logits, (x0, xt, t) = _logits(bench), _tokens(bench, model.eval(), time)
    is_masked, scored = bool(model.site.reserved), xt == bench.states - 1
    if is_masked:
        logits[..., -1] = -30  # the peers know of no reserved state

    def ours(logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor) -> Tensor:
        return model.loss(lambda x, t: logits, x0, t=t, xt=xt)

    def run(loss: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(loss(logits, x0, xt, t), logits)

    torch.testing.assert_close(ours(logits, x0, xt, t), tight(logits, x0, xt, t), rtol=1e-2, atol=0)
    logits.requires_grad_()
    peers = [Peer("tight PyTorch", bench.ways(tight, run), 2)]
    if is_masked:
        # Liger writes its gradient over the logits, so it gets its own.
        own, targets = logits.detach().flatten(0, 1).clone().requires_grad_(), x0.where(scored, -100).flatten()
        peers += _liger(bench, "LigerCrossEntropyLoss", 1, lambda loss: torch.autograd.grad(loss(own, targets), own))
    read = float(scored.float().mean()) if is_masked else 1
    return bench.case(name, lambda: run(ours), *peers, bench.copy((1 + read) * logits.nbytes))


def masked_loss(bench: Bench) -> Case:
    model = dmmc.compile(dmmc.processes.masking(bench.states), backend="triton")
    return _loss_case(bench, "15. masked loss and gradient", model, 0.5, masked_cross_entropy)


def uniform_loss(bench: Bench) -> Case:
    model = dmmc.compile(dmmc.processes.uniform(bench.states), "log_ratio", backend="triton")
    return _loss_case(bench, "15. uniform score entropy and gradient", model, 0.725, score_entropy)


def masked_step(bench: Bench) -> Case:
    model = dmmc.compile(dmmc.processes.masking(bench.states), backend="triton")
    logits, xt, mask, t, s = _logits(bench), _tokens(bench, model, 0.5)[1], bench.states - 1, 0.5, 0.5 - 1 / 128

    def gumbel(logits: Tensor, xt: Tensor) -> Tensor:
        scores = logits[..., :mask].float()
        drawn = (scores - (-torch.rand_like(scores).log()).log()).argmax(-1)
        return torch.where((xt == mask) & (torch.rand(xt.shape, device=xt.device) < (t - s) / t), drawn, xt)

    peer = Peer("Gumbel sampling over all rows", bench.ways(gumbel, lambda f: f(logits, xt)), 20)
    return bench.case("16. masked step, 1 of 128", lambda: model.step(logits, xt, t, s), peer)


def projected_loss(bench: Bench) -> Case:
    model = dmmc.compile(dmmc.processes.masking(bench.states), backend="triton").eval()
    x0, xt, t = _tokens(bench, model, 0.5)
    hidden = bench.normal(*bench.tokens, bench.width)
    weight, bias = bench.normal(bench.states, bench.width) / bench.width**0.5, bench.normal(bench.states)
    bias[-1] = -30
    leaves = hidden, weight, bias = [tensor.bfloat16().requires_grad_() for tensor in (hidden, weight, bias)]
    targets = x0.where(xt == bench.states - 1, -100).flatten()

    def ours(*layer: Tensor) -> Tensor:
        return model.loss(lambda x, t: dmmc.Projected(*layer), x0, t=t, xt=xt)

    def plain(*layer: Tensor) -> Tensor:
        return masked_cross_entropy(F.linear(*layer), x0, xt, t)

    def run(loss: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(loss(*leaves), leaves)

    def run_liger(loss: Any) -> object:
        return torch.autograd.grad(loss(weight, hidden.flatten(0, 1), targets, bias), leaves)

    torch.testing.assert_close(ours(*leaves), plain(*leaves), rtol=1e-2, atol=0)
    peers = [Peer("`Linear`, then `F.cross_entropy`", bench.ways(plain, run), 1.8)]
    peers += _liger(bench, "LigerFusedLinearCrossEntropyLoss", 1.8, run_liger)
    return bench.case("18. masked loss and gradients from the output layer", lambda: run(ours), *peers)
