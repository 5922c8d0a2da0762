"""A baseline for any process on a continuous space, measured on noised data. It serves scores and potentials."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from dmmc.runtime import inputs
from dmmc.runtime.bulk import bulk_of
from dmmc.runtime.model import Model
from dmmc.training.baselines import View
from dmmc.training.tails import Tails

_TIMES, _DRAWS = 32, 2048
_HARMONICS = 4
_HEAVY_REACH = 12
_WALL_STEEPNESS = 16


class Times:
    """The times at which noised data is measured, evenly spaced in log t."""

    def __init__(self, model: Model) -> None:
        self.first, self.span = math.log(model.t_min), math.log(model.program.pace.times[-1] / model.t_min)
        self.grid = [min(math.exp(self.first + self.span * k / (_TIMES - 1)), model.horizon) for k in range(_TIMES)]

    def look_up(self, profile: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The time on a logarithmic scale, and `profile` there, which has a row for each time of the grid."""
        share = ((t.log() - self.first) / self.span).clamp(0, 1)
        below = (share * (_TIMES - 1)).long().clamp(max=_TIMES - 2)
        between = (share * (_TIMES - 1) - below)[:, None].to(profile.dtype)
        return (share - 1) * self.span, profile[below].lerp(profile[below + 1], between)


def noised(model: Model, x0: Tensor, time: float, seed: int = 0) -> Tensor:
    given, sites = {"x0": x0, "t": time, "seed": torch.tensor(seed)}, inputs.site_shape(x0.shape, model.site, "data")
    return model.launch("corrupt", sites, x0.device, given, {"xt": (x0.shape, x0.dtype)}, "auto")["xt"]


class MeasuredBaseline(nn.Module):
    """Takes each number to be independent, about the centre and spread that noised data has at that time.

    Its tails are a normal's without jumps, exponential with them, and a power's where the noised data has such.
    On a torus it is uniform.
    """

    profile: Tensor
    is_heavy: Tensor
    extent: Tensor

    def __init__(self, model: Model, samples: Tensor) -> None:
        super().__init__()
        self.site, self.is_potential, self.jumps = (
            model.site,
            model.predict == "potential",
            "pick" in model.program.kernels,
        )
        self.times = Times(model)
        numbers = samples[0].numel()
        self.size = numbers * (2 * _HARMONICS if self.site.period else 1)
        self.outputs = 1 if self.is_potential else numbers
        generator = torch.Generator().manual_seed(0)
        x0 = samples.cpu()[torch.randint(len(samples), (_DRAWS,), generator=generator)].double()
        rows, reach, seen = [], 0.0, [self._natural(samples.cpu().double())]
        for time in self.times.grid:
            cloud = self._natural(noised(model, x0, time))
            seen.append(cloud)
            centre, spread = bulk_of(cloud)
            rows.append(torch.cat([centre, spread.log()]))
            reach = max(reach, float(((cloud - centre) / spread).abs().amax(0).median()))
        self.register_buffer("profile", torch.stack(rows).to(torch.get_default_dtype()))
        self.is_walled = model.program.is_superlinear
        self.register_buffer("extent", torch.stack(torch.cat(seen).aminmax(dim=0)).to(torch.get_default_dtype()))
        self.tails = Tails(numbers) if self.jumps and not self.site.period else None
        self.register_buffer("is_heavy", torch.tensor(self.jumps and reach > _HEAVY_REACH))

    def _natural(self, x: Tensor) -> Tensor:
        flat = x.reshape(len(x), math.prod(x.shape[1:])).to(inputs.working_type(x))
        return flat.log() if self.site.is_orthant else flat

    def forward(self, x: Tensor, t: inputs.Time) -> View:
        u, (level, measured) = self._natural(x), self.times.look_up(self.profile, inputs.network_time(t, x))
        if self.site.period:
            turn = 2 * math.pi / self.site.period
            phases = (u[..., None] * (turn * torch.arange(1, _HARMONICS + 1, device=x.device))).flatten(1)
            features = torch.cat([phases.sin(), phases.cos()], dim=1)
            return View(
                features, level, lambda found: found[:, 0] if self.is_potential else (turn * found).view(x.shape)
            )

        centre, log_spread = measured.chunk(2, dim=1)
        scale = (-log_spread).exp()
        features = (u - centre) * scale
        if self.is_heavy:
            features = features.asinh()

        def corrected(found: Tensor) -> Tensor:
            positive = self.site.is_orthant
            if not self.is_potential:
                score = (found - features) * scale - (self._wall(u, slope=True) if self.is_walled else 0)
                return ((score - 1) / u.exp() if positive else score).view(x.shape)
            fall = (
                (1 + features.square()).sqrt() * (2.5 if self.is_heavy else 1.5)
                if self.jumps
                else features.square() / 2
            )
            fall = fall + self._wall(u, slope=False) if self.is_walled else fall
            potential = found[:, 0] - (fall + u if positive else fall).sum(1)
            if self.is_heavy and self.tails is not None:
                return potential + self.tails(features, 1 + level / self.times.span)
            return potential

        return View(features, level, corrected)

    def _wall(self, u: Tensor, slope: bool) -> Tensor:
        """A steep rise past all that noised data reaches. No layer is trained there to outgrow a superlinear drift."""
        low, high = self.extent
        steepness = _WALL_STEEPNESS / (high - low)
        excess = steepness * (u - u.clamp(low, high))
        return 6 * steepness * excess**5 if slope else excess**6
