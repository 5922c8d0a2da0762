"""`Model.nll`: an upper bound on −log q(x₀), with its standard error."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime import faults
from dmmc.runtime.likelihood.evaluation import Evaluation, checked_count

# The prior and the decoder vary far less than the integral, so they get this many times fewer draws.
DRAWS_PER_END = 8


class Bound(Tensor):
    """Nats per sample, of shape [batch]. It is an ordinary tensor, and what is computed from it has none of these.

    Attributes:
        standard_error: Of each entry, from the Monte Carlo draws. NaN with one draw.
        bits_per_dim: The batch's total in bits, over its number of modelled dimensions.
        perplexity: The exponential of the batch's total over its number of modelled sites.
        reference_is_fitted: Whether the reference law has no formula, so that a density fitted to it stood in.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    standard_error: Tensor
    bits_per_dim: float
    perplexity: float
    reference_is_fitted: bool

    def __deepcopy__(self, memo: Any) -> Bound:
        copied = self.clone().as_subclass(Bound)
        vars(copied).update(vars(self))
        return copied

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


@torch.no_grad()
def nll(evaluation: Evaluation, draws: Any) -> Bound:
    draws = checked_count(draws, "draws")
    strata = []
    for low, high in evaluation.strata(evaluation.t_min, evaluation.start, draws):
        values, control = evaluation.integral(evaluation.clean(), low, high, evaluation.seeds())
        strata.append(evaluation.total(values) + control)
    count = max(min(draws, 2), draws // DRAWS_PER_END)
    ends = [_ends(evaluation) / count for _ in range(count)]
    value = torch.stack(strata + ends).sum(0)
    require_numbers(value)

    sites = evaluation.sites()
    dimensions = evaluation.total({name: own * evaluation.data[name].dimension for name, own in sites.items()})
    is_double = any(data.dtype == torch.float64 for data in evaluation.data.values())
    dtype = torch.float64 if is_double else torch.float32
    bound = value.to(dtype).as_subclass(Bound)
    bound.standard_error = (_variance(strata) + _variance(ends)).sqrt().to(dtype)
    bound.bits_per_dim = float(value.sum() / dimensions.sum()) / math.log(2)
    bound.perplexity = float((value.sum() / evaluation.total(sites).sum()).exp())
    bound.reference_is_fitted = any(part.reference_is_fitted for part in evaluation.parts.values())
    return bound


def require_numbers(values: Tensor) -> None:
    """An infinite bound is an answer: the network rules the sample out."""
    faults.wait_for_checks()
    if (failed := values.isnan()).any():
        raise Error(
            f"The result for sample {int(failed.nonzero()[0, 0])} is NaN. Check that the network's output is finite "
            "at every time from model.t_min to the horizon, and that `predict` names what it returns."
        )


def _ends(evaluation: Evaluation) -> Tensor:
    x0, seeds = evaluation.clean(), evaluation.seeds()
    prior = evaluation.prior(x0, evaluation.noised(x0, evaluation.start, seeds))
    decoder = evaluation.total(evaluation.decoder(x0, seeds)) + evaluation.control_of_ends(x0, seeds)
    return prior + decoder + evaluation.log_completion(x0)


def _variance(terms: list[Tensor]) -> Tensor:
    """Of their sum. Each term is compared with its neighbours on both sides, which cancels a trend over the strata."""
    steps = torch.stack(terms).diff(dim=0)
    if not len(steps):
        return terms[0] * math.nan
    return (steps[0].square() + steps[-1].square()) / 2 + steps.diff(dim=0).square().sum(0) / 6
