"""`python -m benchmarks.projected [ROW ...]`: text through `Projected`, from the output layer and end to end."""

from __future__ import annotations

import argparse
import itertools
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from flow_matching.solver import MixtureDiscreteEulerSolver
from torch import Tensor
from transformers import DistilBertConfig, DistilBertForMaskedLM

import dmmc
from benchmarks.text import BATCH, LENGTH, PATH, STATES
from benchmarks.timing import Case, Peer, Work, eager_and_compiled, table_rows

WIDTH, BERT_MASK = 768, 103
_SAMPLING_ROUNDS = 3


def masked_loss(batch: int = BATCH, length: int = LENGTH, states: int = STATES, width: int = WIDTH) -> Case:
    """The loss and the gradients of hidden states, weight and bias, with half of the tokens masked."""
    model, mask = dmmc.compile(dmmc.processes.masking(states)), states - 1
    x0, t = torch.randint(mask, (batch, length)), torch.full((batch,), 0.5)
    xt, head = model.corrupt(x0, t), torch.nn.Linear(width, states)
    head.bias.data[mask] = -30  # the peer knows of no reserved state
    tensors = torch.randn(batch, length, width, requires_grad=True), head.weight, head.bias

    def ours(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return model.loss(lambda x, t: dmmc.Projected(hidden, weight, bias), x0, t=t, xt=xt)

    def linear_first(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = F.linear(hidden, weight, bias).flatten(0, 1)
        losses = F.cross_entropy(logits, torch.where(xt == mask, x0, -100).flatten(), reduction="none")
        return (losses.view_as(x0) / t[:, None]).mean()

    def run(loss: Callable[..., Any]) -> object:
        return torch.autograd.grad(loss(*tensors), tensors)

    torch.testing.assert_close(run(ours), run(linear_first))
    peer = Peer("`Linear`, then `F.cross_entropy`", eager_and_compiled(linear_first, run), 1.8)
    return Case("11. masked loss from the output layer", lambda: run(ours), [peer])


def peak_bytes(work: Work) -> int:
    """The most that the tensors which `work` makes hold at once, its results included."""
    work()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def loss_memory(batch: int = 32, length: int = LENGTH, **sizes: int) -> str:
    case = masked_loss(batch, length, **sizes)
    (peer,) = case.peers
    ours, (best, way) = peak_bytes(case.ours), min((peak_bytes(work), way) for way, work in peer.ways.items())
    return _row(
        f"11. peak memory at {batch * length:,} tokens, in MB", ours / 1e6, f"{peer.name} ({way})", best / 1e6, 4
    )


def sampling(length: int = 128, steps: int = 128, **sizes: int) -> Iterator[str]:
    """One sequence from DistilBERT. The work does not depend on the weights, so they are random."""
    bert = DistilBertForMaskedLM(DistilBertConfig(**sizes)).eval()
    bert.vocab_projector.bias.data[BERT_MASK] = -30
    states, net = bert.config.vocab_size, dmmc.from_transformers(bert)
    model = dmmc.compile(dmmc.processes.masking(states, BERT_MASK))
    solver = MixtureDiscreteEulerSolver(lambda x, t: bert(x).logits.softmax(-1), PATH, states)

    def ours(network: Callable[..., Any]) -> Work:
        return lambda: model.sample(network, (1, length), steps=steps, solver="euler")

    def theirs(count: int = steps) -> Tensor:
        return solver.sample(torch.full((1, length), BERT_MASK), None, time_grid=torch.linspace(0, 1, count + 1))

    # `net.ignores_time` lets the sampler keep an output while no token changes. A plain function hides that.
    works = [ours(net), ours(lambda x, t: net(x, t)), theirs]
    works[0]()
    theirs(2)
    # A run takes so long that a few rounds must do.
    rounds = [[1e3 * timeit.timeit(work, number=1) for work in works] for _ in range(_SAMPLING_ROUNDS)]
    reusing, calling, peer = map(statistics.median, zip(*rounds, strict=True))
    name = f"12. DistilBERT, {length} tokens in {steps} steps"
    yield _row(name, reusing, "`MixtureDiscreteEulerSolver` (eager)", peer, 3)
    yield _row(f"{name}, with a network call in each", calling, "`MixtureDiscreteEulerSolver` (eager)", peer, None)


def _row(name: str, ours: float, peer: str, theirs: float, target: float | None) -> str:
    verdict = "" if target is None else f"{target:g}×, {'met' if theirs / ours >= target else 'MISSED'}"
    return f"| {name} | {ours:,.0f} | {peer} | {theirs:,.0f} | {theirs / ours:.2f}× | {verdict} |"


def main() -> None:
    rows = {"11": lambda: table_rows(masked_loss()), "memory": lambda: [loss_memory()], "12": sampling}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.projected", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"which of {', '.join(rows)}; by default all")
    chosen = parser.parse_args().rows or list(rows)
    if not set(chosen) <= set(rows):
        parser.error(f"rows are {', '.join(rows)}")
    print("| Work | dmmc, ms | Peer, at its best | Peer, ms | Ratio | Target |\n|---|--:|---|--:|--:|---|")
    for row in chosen:
        torch.manual_seed(0)
        print(*rows[row](), sep="\n", flush=True)


if __name__ == "__main__":
    main()
