"""`fit`: a plain training loop around `Model.loss`."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from dmmc.errors import Error
from dmmc.runtime import faults, inputs, seeds
from dmmc.runtime.model import Model
from dmmc.training import settings
from dmmc.training.arguments import require_counts, require_model
from dmmc.training.batches import read
from dmmc.training.checkpoint import Checkpoint

_WARM_UP_SHARE = 0.05
_LONGEST_GRADIENT = 1.0
_SHOWN_AVERAGE = 100


def fit(
    model: Model,
    net: nn.Module,
    data: Any,
    *,
    steps: int = 3000,
    batch_size: int = 512,
    lr: float = 3e-3,
    weight: Callable[[Tensor], Any] | None = None,
    generator: torch.Generator | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 500,
) -> list[float]:
    """Calibrates `model` on `data`, trains `net` in place with Adam, and returns the loss at each step.

    Args:
        data: Samples, as a tensor, an array or a list; or an iterable of batches, such as a DataLoader. For a
            `Product`, a dict of such samples, or an iterable of dicts.
        steps: The number of updates.
        batch_size: How many samples to draw at a time. An iterable's batches are taken as they come.
        lr: The peak learning rate, reached by a short warm-up and followed by a cosine decay to zero.
        weight: A function of t, as in `Model.loss`.
        generator: The only source of randomness, that of dropout and of a DataLoader's shuffling included.
        progress: Whether to show a progress bar.
        checkpoint: A file to save to, every `checkpoint_every` steps and at the end. If it exists, the same call
            goes on from it, to the result that an unbroken run would have.
    """
    _check_options(model, steps, batch_size, lr, generator)
    require_counts(checkpoint_every=checkpoint_every)
    weights = _trainable(net)
    device, dtype = inputs.placement(net)
    optimizer = torch.optim.Adam(weights, lr, betas=(0.9, 0.99))
    file = None if checkpoint is None else Checkpoint(checkpoint, model, net, optimizer)
    drawn = int(seeds.draw(generator, 1, torch.device("cpu")))
    seed = drawn if file is None or file.seed is None else file.seed

    def placed(x: Any) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    with seeds.global_seed(seed):
        source = read(data, model)
    losses: list[float] = []
    if file is not None:
        options = {"steps": int(steps), "batch_size": int(batch_size), "lr": float(lr)}
        seeded = {"generator": None if generator is None else drawn}
        losses = file.resume(seed, settings.of_run(model, net, source, weight) | options | seeded)
    if not losses:
        model.calibrate(source.preview())

    batches = source.batches(batch_size)
    with _training(net), tqdm(initial=len(losses), total=steps, desc="training", disable=not progress) as bar:
        # An iterable may keep any state of its own, so the one way back to its place is to read it again.
        for step in range(len(losses) if source.is_array or len(losses) == steps else 0, steps):
            # Dropout and loaders know only the global generators. With a seed per step, no state of theirs is saved.
            with seeds.global_seed(seed + step + 1):
                if (batch := next(batches, None)) is None:
                    break
                if step < len(losses):
                    continue
                x0 = {name: placed(x) for name, x in batch.items()} if isinstance(batch, dict) else placed(batch)
                losses.append(_differentiate(model.loss(net, x0, weight=weight), weights, step))
                optimizer.param_groups[0]["lr"] = lr * _share_of_peak(step, steps)
                optimizer.step()
                optimizer.zero_grad()
            # Saving after the first step finds an unwritable place before any work can be lost.
            if file is not None and (len(losses) in (1, steps) or len(losses) % checkpoint_every == 0):
                file.save(losses)
            recent = losses[-_SHOWN_AVERAGE:]
            bar.set_postfix(loss=sum(recent) / len(recent), refresh=False)
            bar.update()
    if len(losses) < steps:
        raise Error(
            f"data ran out after {len(losses)} of {steps} steps. Pass steps={len(losses)}, or an iterable "
            "that can start again, such as a DataLoader."
        )
    return losses


def _differentiate(loss: Tensor, weights: list[nn.Parameter], step: int) -> float:
    """Leaves a clipped, finite gradient on the weights, and returns the loss."""
    if not loss.requires_grad:
        raise Error("The network's output does not depend on its trainable weights, so fit cannot train it.")
    loss.backward()
    value, length = loss.item(), nn.utils.clip_grad_norm_(weights, _LONGEST_GRADIENT).item()
    faults.wait_for_checks()  # on a GPU, bad data would otherwise pass for a loss that has diverged
    if not (math.isfinite(value) and math.isfinite(length)):
        raise Error(
            f"The loss is not finite at step {step + 1} (it is {value:g}, its gradient's norm {length:g}), "
            "so that step was not taken. Lower lr, or check the network's output."
        )
    return value


def _share_of_peak(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


@contextlib.contextmanager
def _training(net: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in net.modules()}
    net.train().zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        net.zero_grad()
        for module, mode in modes.items():
            module.training = mode


def _trainable(net: Any) -> list[nn.Parameter]:
    if not isinstance(net, nn.Module):
        raise Error(
            f"net must be a torch.nn.Module, given before the data, not {type(net).__name__}: fit needs its "
            "weights. To adapt a network's call, wrap it in a Module with forward(x, t)."
        )
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    if not weights:
        raise Error(f"net, a {type(net).__name__}, has no weight that requires a gradient.")
    if any(weight.dtype == torch.float16 for weight in weights):
        raise Error("net has float16 weights, in which Adam divides by zero. Use float32 or bfloat16.")
    return weights


def _check_options(model: Any, steps: Any, batch_size: Any, lr: Any, generator: Any) -> None:
    require_model(model)
    require_counts(steps=steps, batch_size=batch_size)
    if not (isinstance(lr, numbers.Real) and 0 < float(lr) < math.inf):
        raise Error(f"lr must be a positive number, not {lr!r}.")
    if not isinstance(generator, torch.Generator | None):
        raise Error(
            f"generator must be one torch.Generator, not {type(generator).__name__}. Make one with "
            "torch.Generator().manual_seed(0)."
        )
