"""Row 9: the probability flow on a Gaussian process, beside diffusers' solvers, from the same noise."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import Tensor

import dmmc

# Weights, means and deviations. The solvers' constants were chosen on other mixtures.
LAWS = {
    "two modes": ([0.25, 0.75], [-1.3, 0.6], [0.2, 0.3]),
    "three modes": ([0.45, 0.2, 0.35], [-1.1, 0.2, 1.5], [0.3, 0.12, 0.2]),
    "four modes": ([0.15, 0.35, 0.3, 0.2], [-1.8, -0.7, 0.5, 1.4], [0.1, 0.2, 0.15, 0.1]),
}
_SPACINGS = (
    {},
    {"timestep_spacing": "trailing"},
    {"use_karras_sigmas": True},
    {"use_exponential_sigmas": True},
    {"use_beta_sigmas": True},
)
_QUANTILES = 4000


def peers(thorough: bool = True) -> Iterator[tuple[str, Any]]:
    """Each solver at each of its orders and spacings. If `thorough`, also with either last step."""
    kinds, ends = (DPMSolverMultistepScheduler, UniPCMultistepScheduler), ("zero", "sigma_min")[: 1 + thorough]
    for kind, order, spacing, end in itertools.product(kinds, (2, 3), _SPACINGS, ends):
        name = f"{kind.__name__.removesuffix('MultistepScheduler')} {order} {' '.join(spacing) or 'linspace'}"
        yield name, kind(solver_order=order, final_sigmas_type=end, **spacing)


def run_peer(scheduler: Any, calls: int, x: Tensor, noise: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """`noise` gets x, the timestep and σ/α."""
    with warnings.catch_warnings(action="ignore"):  # of NumPy's changes, from inside diffusers
        scheduler.set_timesteps(calls)
    for timestep, ratio in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        x = scheduler.step(noise(x, timestep, ratio), timestep, x).prev_sample
    return x


@dataclass
class Mixture:
    """Its exact network, on DDPM's schedule. The noise is a normal's quantiles, so there is no sampling error."""

    law: str

    def __post_init__(self) -> None:
        self.weights, self.means, self.deviations = torch.tensor(LAWS[self.law], dtype=torch.float64)
        self.levels = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5) / _QUANTILES
        self.start = torch.special.ndtri(self.levels)
        self._exposure = -float(DDPMScheduler().alphas_cumprod[-1].log())
        self.model = dmmc.compile(dmmc.processes.variance_preserving(0.1, 2 * self._exposure - 0.1))

    def noise(self, x: Tensor, ratio: Tensor) -> Tensor:
        gaps, variances = x[..., None] * (1 + ratio**2).sqrt() - self.means, self.deviations**2 + ratio**2
        belief = (self.weights.log() - (variances.log() + gaps**2 / variances) / 2).softmax(-1)
        return ratio * (belief * gaps / variances).sum(-1)

    def net(self, x: Tensor, t: Tensor) -> Tensor:
        return self.noise(x, (t[0] * (0.1 + (self._exposure - 0.1) * t[0])).expm1().sqrt())

    def error(self, x: Tensor) -> float:
        """The Kolmogorov–Smirnov distance."""
        found = torch.special.ndtr((x.flatten().sort().values[:, None] - self.means) / self.deviations) @ self.weights
        return float((found - self.levels).abs().max().nan_to_num(1))

    def peer(self, calls: int) -> float:
        start = self.start[:, None]
        return min(self.error(run_peer(peer, calls, start, lambda x, _, r: self.noise(x, r))) for _, peer in peers())

    def ours(self, calls: int, fitted: bool = False) -> float:
        options: dict[str, Any] = {"solver": "ode", "dtype": torch.float64, "steps": calls}
        if fitted:  # on noise of its own
            options["steps"] = dmmc.fit_times(self.model, self.net, 2048, generator=torch.manual_seed(0), **options)
        return self.error(self.model.sample(self.net, _QUANTILES, start=self.start, start_time=1.0, **options))
