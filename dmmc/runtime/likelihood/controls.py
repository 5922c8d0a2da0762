"""Control variates for diffusions.

Where the noise is finer than the data's detail, no network can tell it from the data. The integrand is then nearly
the noise's own energy, whose mean is known and whose scatter is most of the bound's. Strata are drawn from t_min
upward, and how much to take out of each is decided by the same sample's earlier ones, so nothing is biased.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dmmc.runtime.likelihood.continuous import ContinuousPart
from dmmc.runtime.likelihood.gaussian import GaussianPart
from dmmc.runtime.likelihood.part import Part

# The weight that the strata so far keep when one is added.
_MEMORY = 0.6
# Taking the whole energy out pays while the network leaves this share of it unexplained.
_WORTHWHILE = 0.5


class Stratum(NamedTuple):
    """One draw of a part's integral from `low` to `high`: `value` is `weight` times the rate at `t`."""

    low: float
    high: float
    t: Tensor
    weight: Tensor
    x0: Tensor
    seed: Tensor
    value: Tensor


class Control:
    """What `stratum` and `ends` return is added to the bound, and in all has the mean 0. This one adds nothing."""

    _values: Tensor | float = 0.0
    _energies: Tensor | float = 0.0

    def stratum(self, drawn: Stratum) -> Tensor | float:
        return 0.0

    def ends(self, x0: Tensor, seed: Tensor) -> Tensor | float:
        """For the draw of the decoder that has this seed."""
        return 0.0

    def _unexplained(self, value: Tensor, energy: Tensor) -> Tensor:
        self._values, self._energies = _MEMORY * self._values + value, _MEMORY * self._energies + energy
        return (self._values / self._energies).nan_to_num(0.0).clamp(0, 1)


class _NoiseEnergy(Control):
    """If a share ρ of the noise's energy is unexplained, the best multiple to take out is ρ²."""

    def __init__(self, part: GaussianPart) -> None:
        self._part, self._multiples = part, [torch.ones((), device=part.device)]
        self._sites = part.summed(torch.ones(part.shape, device=part.device))
        self._clarity: tuple[float, Tensor] | None = None

    def stratum(self, drawn: Stratum) -> Tensor:
        part, known = self._part, self._clarity
        before = known[1] if known is not None and known[0] == drawn.low else part.clarity(drawn.low)
        self._clarity = drawn.high, part.clarity(drawn.high)
        mean = (before - self._clarity[1]).nan_to_num(0.0, 0.0, 0.0)
        excess = mean * self._excess(drawn.x0, drawn.seed)
        self._multiples.append(self._unexplained(drawn.value, mean + excess).square())
        return -self._multiples[-2] * excess

    def ends(self, x0: Tensor, seed: Tensor) -> Tensor:
        decoded = self._sites * ((self._part.site.d or 1) - len(self._part.auxiliary.integrated_out))
        return -self._multiples[:3][-1] * decoded / 2 * self._excess(x0, seed)

    def _excess(self, x0: Tensor, seed: Tensor) -> Tensor:
        """The mean square of the noise that this seed gives, less 1."""
        squares = self._part.noise(x0, seed).square().view(len(x0), -1)  # it is 0 at the sites that are not modelled
        return (squares.sum(1) / (self._part.site.d or 1) - self._sites) / self._sites.clamp(min=1)


class _EntropyGain(Control):
    """With no drift, the integral for a score of 0 is the entropy that the transition law gains.

    The one is swapped for the other up to a time of each sample's own. For a flat network nothing random is left.
    """

    def __init__(self, part: ContinuousPart) -> None:
        self._part = part
        self._until = torch.full(part.shape[:1], part.t_min, dtype=torch.float64, device=part.device)
        self._active = torch.ones_like(self._until, dtype=torch.bool)

    def stratum(self, drawn: Stratum) -> Tensor | float:
        part, active = self._part, self._active
        if not active.any():
            return 0.0
        xt = part.noised(drawn.x0, drawn.t, drawn.seed)
        rate = part.incoming(drawn.x0, xt, drawn.t).run(torch.zeros_like(xt), value=True, gradient=False)[0]
        energy = drawn.weight * part.summed(rate)
        self._until = self._until.masked_fill(active, drawn.high)
        self._active = active & ((self._unexplained(drawn.value, energy) > _WORTHWHILE) | (energy == 0))
        return -energy * active

    def ends(self, x0: Tensor, seed: Tensor) -> Tensor:
        part = self._part
        early, late = (part.log_transition(part.noised(x0, t, seed), x0, t) for t in (part.t_min, self._until))
        return part.summed(early - late)


def control_for(part: Part) -> Control:
    if isinstance(part, GaussianPart):
        return _NoiseEnergy(part)
    if isinstance(part, ContinuousPart) and part.has_density and part.is_driftless:
        return _EntropyGain(part)
    return Control()
