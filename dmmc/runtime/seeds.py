"""Seeds for the kernels' random numbers, drawn from the user's generator and from nothing else."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime import tracing

Generators = torch.Generator | Sequence[torch.Generator] | None

_RANK_STEP = 0x4F1BBCDCBFA53E0B  # 2⁶³ over the golden ratio, which spreads ranks evenly


def draw(generator: Generators, batch: int, device: torch.device, shape: tuple[int, ...] = ()) -> Tensor:
    """Seeds of this `shape`. Given one generator per sample, a last axis runs over the samples."""
    if generator is None:
        blank = torch.empty(shape, dtype=torch.int64, device=device)
        return _fresh(blank) if torch.compiler.is_dynamo_compiling() else _filled(blank)
    if isinstance(generator, torch.Generator):
        return torch.empty(shape, dtype=torch.int64, device=generator.device).random_(generator=generator)
    if not (isinstance(generator, list | tuple) and all(isinstance(g, torch.Generator) for g in generator)):
        raise Error(
            f"generator must be a torch.Generator, or a list with one per sample, not {type(generator).__name__}. "
            "Make one with torch.Generator().manual_seed(0)."
        )
    if len(generator) != batch:
        raise Error(f"generator lists {len(generator)} generators for a batch of {batch}. Give one per sample.")
    return (
        torch.stack([draw(g, 1, device, shape) for g in generator], dim=-1) if batch else draw(None, 0, device, shape)
    )


def _filled(seeds: Tensor) -> Tensor:
    seeds.random_()
    # Ranks usually share torch.manual_seed, yet must not share their noise.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        seeds ^= torch.distributed.get_rank() * _RANK_STEP % 2**63
    elif torch.utils.data.get_worker_info() is not None:  # a spawned worker is in no process group
        seeds ^= int(os.environ.get("RANK", 0)) * _RANK_STEP % 2**63
    return seeds


@functools.partial(tracing.operator, tag=torch.Tag.nondeterministic_seeded)
def _fresh(blank: Tensor) -> Tensor:
    """A compiler merges calls whose arguments are the same, but takes no two empty tensors to be."""
    return _filled(torch.empty_like(blank))


_fresh.register_fake(lambda blank: torch.empty_like(blank))


def sample_from(law: torch.distributions.Distribution, shape: tuple[int, ...], seed: Tensor) -> Tensor:
    """`law.sample(shape)`, which knows only the global generators, as a function of `seed`."""
    if seed.ndim:
        return torch.cat([sample_from(law, (1, *shape[1:]), own) for own in seed])
    with global_seed(int(seed)):
        return law.sample(torch.Size(shape))


@contextlib.contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seeds torch's global generators, and puts their states back afterward."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield
