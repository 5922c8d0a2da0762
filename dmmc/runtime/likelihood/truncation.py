"""KL(p_T ‖ q₀) from a batch of data, and the heavy tails that make it infinite."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal, Normal

from dmmc.runtime.likelihood.continuous import DensityFreePart
from dmmc.runtime.likelihood.evaluation import Evaluation, Tensors
from dmmc.runtime.likelihood.gaussian import GaussianPart

# How many transition densities of one number may be computed in all, and in one launch.
_MOST_NUMBERS, _NUMBERS_PER_LAUNCH = 2**24, 2**19
_LEAST_PARTNERS = 16
_FITTED_NOISINGS = 8
_LEAST_FOR_TAILS = 200
# The variance is infinite below an index of 2, and Hill's estimate of a stable law's index runs high.
_HEAVY_INDEX = 2.5


def truncation(evaluation: Evaluation, x0: Tensors, last: Tensors) -> Tensor:
    """log p_T/q₀ at `last`, which was noised from `x0`."""
    reference = evaluation.log_reference(last, x0)
    total = evaluation.zeros()
    for name, part in evaluation.parts.items():
        if isinstance(part, DensityFreePart):
            gain = _log_fitted_marginal(part, x0[name], last[name]) - reference[name]
            # A fit that does no better than the reference itself shows no gap between the two laws.
            total = total + (gain if gain.mean() > 0 else 0.0)
    if names := [name for name, part in evaluation.parts.items() if part.has_density]:
        total = total + _log_marginal(evaluation, names, x0, last) - evaluation.total({n: reference[n] for n in names})
    return total


def _log_marginal(evaluation: Evaluation, names: list[str], x0: Tensors, last: Tensors) -> Tensor:
    """The mean of p(x_T | x₀) over the batch. With a sample's own start among them, its log is on average too high."""
    batch, total = evaluation.batch, evaluation.zeros() - math.inf
    for partners, log_shares in _partners(evaluation, [x0[name] for name in names]):
        logs = log_shares[:, None]
        for name in names:
            states = last[name].expand(len(partners), *last[name].shape).flatten(0, 1)
            values = evaluation.parts[name].log_noising(states, x0[name][partners.flatten()], evaluation.start)
            logs = logs + values.view(-1, batch)
        total = total.logaddexp(logs.logsumexp(0))
    return total


def _partners(evaluation: Evaluation, data: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """A few at a time, the starts [count, batch] that each sample is paired with, and the logs of their shares."""
    batch, device = evaluation.batch, evaluation.first.device
    own = torch.arange(batch, device=device)
    if any(part.mask is not None for part in evaluation.parts.values()):
        # Each sample has a law of its own, given its prompt.
        yield own[None], evaluation.zeros()[:1]
        return
    rows = torch.cat([x.reshape(batch, -1).double() for x in data], dim=1)
    count = min(batch, max(_LEAST_PARTNERS, _MOST_NUMBERS // rows.numel()))
    size = max(1, _NUMBERS_PER_LAUNCH // rows.numel())
    _, kinds, repeats = rows.unique(dim=0, return_inverse=True, return_counts=True)
    if len(repeats) <= count:
        examples = torch.zeros_like(repeats).scatter_reduce(0, kinds, own, "amax")
        for some, shares in zip(examples.split(size), (repeats.double() / batch).split(size), strict=True):
            yield some[:, None].expand(-1, batch), shares.log()
        return
    order = evaluation.first.uniforms((batch,)).argsort()  # the data may be sorted
    ranks = order.argsort()
    for shifts in own[:count].split(size):
        yield order[(ranks + shifts[:, None]) % batch], torch.full_like(shifts, -math.log(count), dtype=torch.float64)


def _log_fitted_marginal(part: DensityFreePart, x0: Tensor, last: Tensor) -> Tensor:
    """Each half of the batch is scored by a density fitted to the other half's states."""
    clouds = torch.stack([part.noised(x0, part.start, part.seed()) for _ in range(_FITTED_NOISINGS)], dim=1)
    odd = torch.arange(len(x0), device=part.device) % 2 == 1
    logs = []
    for half in (odd, ~odd):
        mask = None if part.mask is None else part.mask[half].repeat_interleave(_FITTED_NOISINGS, 0)
        if mask is not None and not mask.any():
            return part.log_reference(last, x0)
        logs.append(part.log_fitted(part.fitted_to(clouds[half].flatten(0, 1), mask), last))
    return torch.where(odd, logs[1], logs[0])


def tail_index(evaluation: Evaluation, x0: Tensors) -> float | None:
    """The α in P(|z| > r) ≈ r^−α, if some data under a Gaussian reference has tails that heavy."""
    indices = []
    for name, part in evaluation.parts.items():
        law = part.reference.law
        law = law.base_dist if isinstance(law, Independent) else law
        if isinstance(part, GaussianPart) and isinstance(law, Normal | MultivariateNormal | None):
            z = part.to_flow(x0[name])[0]
            z = z.flatten(0, 1) if part.mask is None else z[part.mask.view(z.shape[:2])]
            indices += [_hill(column) for column in z.T if len(z) >= _LEAST_FOR_TAILS]
    return min(indices) if indices and min(indices) < _HEAVY_INDEX else None


def _hill(values: Tensor) -> float:
    """Hill's estimate. A power law shows at two depths, and a far cluster at one alone, so the larger counts."""
    depth = math.ceil(1.5 * math.sqrt(len(values)))
    logs = (values - values.median()).abs().topk(depth + 1).values.log()
    estimates = [float(1 / (logs[:count].mean() - logs[count])) for count in (depth, depth // 3)]
    return max(estimates) if all(estimate > 0 for estimate in estimates) else math.inf
