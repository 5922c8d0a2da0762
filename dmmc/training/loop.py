"""`fit`: a plain training loop around `Model.loss`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from dmmc.errors import Error
from dmmc.runtime import inputs, seeds
from dmmc.runtime.model import Model
from dmmc.training.arguments import require_counts, require_model
from dmmc.training.batches import read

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
    """
    _check_options(model, steps, batch_size, lr, generator)
    weights = _trainable(net)
    device, dtype = inputs.placement(net)
    optimizer = torch.optim.Adam(weights, lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _share_of_peak(step, steps))
    losses: list[float] = []

    def placed(x: Any) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    with _seeded_by(generator), _training(net):
        source = read(data, model)
        model.calibrate(source.preview())
        with tqdm(total=steps, desc="training", disable=not progress) as bar:
            for step, batch in zip(range(steps), source.batches(batch_size), strict=False):
                x0 = {name: placed(x) for name, x in batch.items()} if isinstance(batch, dict) else placed(batch)
                loss = model.loss(net, x0, weight=weight, generator=generator)
                losses.append(_differentiate(loss, weights, step))
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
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
    if not (math.isfinite(value) and math.isfinite(length)):
        raise Error(
            f"The loss is not finite at step {step + 1} (it is {value:g}, its gradient's norm {length:g}), "
            "so that step was not taken. Lower lr, or check the network's output."
        )
    return value


def _share_of_peak(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def _seeded_by(generator: torch.Generator | None) -> contextlib.AbstractContextManager[None]:
    """Dropout and data loaders know only the global generators, which are seeded, then put back."""
    if generator is None:
        return contextlib.nullcontext()
    return seeds._global_seed(int(seeds.draw(generator, 1, generator.device)))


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
