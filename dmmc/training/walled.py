"""A baseline for a process with walls, measured on noised data. It serves scores and potentials."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dmmc.runtime import inputs
from dmmc.runtime.model import Model
from dmmc.training.baselines import View
from dmmc.training.measured import Times, noised

_NUMBERS, _FEWEST_DRAWS, _MOST_DRAWS = 2**14, 256, 4096


class WalledBaseline(nn.Module):
    """The density's powers of the distance to each wall, times a normal law that fades as the start is forgotten.

    Without those powers no smooth network has a finite loss where the density is infinite at a wall.
    """

    powers: Tensor
    profile: Tensor

    def __init__(self, model: Model, samples: Tensor) -> None:
        super().__init__()
        site, cpu, real = model.site, torch.device("cpu"), torch.get_default_dtype()
        self.site, self.times, self.is_potential = site, Times(model), model.predict == "potential"
        self.size, d = samples[0].numel(), site.d or 1
        self.outputs = 1 if self.is_potential else self.size
        powers = model.launch("walls", (1,), cpu, {}, {"powers": ((1, 2 * d), torch.float64)}, "torch")["powers"]
        self.register_buffer("powers", powers.view(2, d).repeat(1, self.size // d).to(real))

        generator, draws = torch.Generator().manual_seed(0), min(max(_NUMBERS // self.size, _FEWEST_DRAWS), _MOST_DRAWS)
        x0 = samples.cpu()[torch.randint(len(samples), (draws,), generator=generator)].double()
        anywhere = torch.rand(x0.shape, generator=generator, dtype=x0.dtype, device=cpu)
        anywhere = site.lower + (1 - anywhere) * (site.upper - site.lower if site.is_bounded else 2 * x0.mean())
        anywhere = anywhere / anywhere.sum(-1, keepdim=True) if site.simplex else anywhere
        rows = [self._measured(model, x0, anywhere, time) for time in self.times.grid]
        self.register_buffer("profile", torch.stack(rows).to(real))

    def _measured(self, model: Model, x0: Tensor, anywhere: Tensor, time: float) -> Tensor:
        """Each number's centre, log spread and log size of a correction; and how much of a start is left."""
        first, second = (noised(model, x0, time, seed).reshape(len(x0), -1) for seed in (0, 1))
        pair = torch.stack([anywhere.flatten(), noised(model, anywhere, time).flatten()])
        memory = torch.corrcoef(pair)[0, 1].square()
        noise = (first - second).var(0) / 2 + 1e-30
        variance = first.var(0).maximum(noise)
        # A score can be as sharp as the noise, but a density-free loss on that scale is too noisy to learn from.
        sharp = memory * (1 / noise - 0.9 / variance) + 1e-3 / variance
        gain = sharp if model.objective == "incoming" else (memory + 0.01) / variance
        return torch.cat([first.mean(0), variance.log() / 2, gain.log() / 2, memory.expand(self.size)])

    def forward(self, x: Tensor, t: inputs.Time) -> View:
        site, u = self.site, x.reshape(len(x), self.size).to(inputs.working_type(x))
        level, measured = self.times.look_up(self.profile, inputs.network_time(t, x))
        centre, log_spread, log_gain, memory = measured.chunk(4, dim=1)
        features = (u - centre) / log_spread.exp()
        signed = [u - site.lower, u - site.upper][: 1 + site.is_bounded]
        # A wall with no pole must stay out of the sums even for a state on it.
        gaps = [(power, gap.where(power != 0, 1)) for power, gap in zip(self.powers, signed, strict=False)]
        # With one wall, what is left in the end is a gamma law.
        fall = 0 if site.is_bounded else (1 - memory) * (self.powers[0] + 1) / centre

        def corrected(found: Tensor) -> Tensor:
            if self.is_potential:
                poles = sum(power * gap.abs().log() for power, gap in gaps)
                return found[:, 0] + (poles - fall * u - memory * features.square() / 2).sum(1)
            smooth = found * log_gain.exp() - fall - memory * features / log_spread.exp()
            return sum((power / gap for power, gap in gaps), smooth).view(x.shape)

        return View(features, level, corrected)
