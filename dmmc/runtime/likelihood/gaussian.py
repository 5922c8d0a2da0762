"""The part of a Gaussian law or its image, z_t = Φ z₀ + m + L ε, where all but the network is in closed form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dmmc.runtime.likelihood.continuous import ContinuousPart
from dmmc.runtime.likelihood.normals import log_mixture, normal_log_density
from dmmc.runtime.network import Network
from dmmc.runtime.wide import WideCalls

Map = Callable[[Tensor], Tensor]


class Instant(NamedTuple):
    """The law and the generator at one time, as maps of rows [batch, sites, d]. An output implies the noise
    `from_state`(z − m) + `from_out`(output)."""

    signal: Map
    unsignal: Map
    factor: Map
    whiten: Map
    whiten_transposed: Map
    slope: Map
    noise: Map
    from_state: Map
    from_out: Map
    shift: Tensor | float
    forcing: Tensor


class GaussianPart(ContinuousPart):
    """Its decoder is normal, about the z₀ that the network predicts, with the precision that z at t_min has."""

    has_step_cost = True

    def decoding(self, network: Network, x0: Tensor, xt: Tensor, t: float) -> Tensor:
        (z0, stretch, _), (axes, covariance) = self._geometry(x0), self._decoder
        miss = self._miss(network, z0, xt, t)[..., axes]
        return self.summed((stretch[..., axes].log().sum(-1) - _by_site(miss, covariance)).view(self.shape))

    def step_cost(self, network: Network, x0: Tensor, xt: Tensor, t: float, s: float) -> Tensor:
        """A step is the bridge to the predicted z₀. Two bridges differ by what z_s tells of z₀ beyond z_t."""
        miss = self._miss(network, self._geometry(x0)[0], xt, t)
        early, late = (now.whiten(now.signal(miss)).square().sum(-1) for now in (self._at(s), self._at(t)))
        return self.summed((early - late).view(self.shape)) / 2

    def log_derived_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        """Once whitened, a cell of the sketch has the mean Wμ and the covariance I + WCWᵀ, where W = L⁻¹Φ."""
        sketch, now = self.sketch(), self._at(self.start)
        if sketch is not None and sketch.positions > 1 and self.mask is not None:
            return super().log_derived_reference(x, x0)
        z, stretch, _ = self._geometry(x)
        seen, sight = now.whiten(z - now.shift), self._matrix(lambda z0: now.whiten(now.signal(z0)))
        volume = self._matrix(now.whiten).diagonal(dim1=1, dim2=2).log().sum(-1) - stretch.log().sum(-1)
        if sketch is None:
            return self.summed((volume - 0.5 * (seen.square() + math.log(2 * math.pi)).sum(-1)).view(self.shape))
        if sketch.positions > 1:
            seen, sight = seen.flatten(1)[:, None], torch.block_diag(*sight.expand(sketch.positions, -1, -1))[None]
        identity = torch.eye(seen.shape[-1]).to(seen)
        means, covariances = sketch.means.to(seen), sketch.covariances.to(seen)
        # Sites that see the start alike share a mixture. Only parameters by site make them differ.
        views, kinds = sight.unique(dim=0, return_inverse=True)
        total = seen.new_empty(seen.shape[:2])
        for kind, view in enumerate(views):
            sites = slice(None) if len(views) == 1 else kinds == kind
            mixture = replace(sketch, means=means @ view.T, covariances=identity + view @ covariances @ view.T)
            total[:, sites] = log_mixture(mixture, seen[:, sites].flatten(0, 1)).view(len(seen), -1)
        return self.summed((volume + total / sketch.positions).view(self.shape))

    def noise(self, x0: Tensor, seed: Tensor) -> Tensor:
        """The ε that `noised` uses with this seed, at any time."""
        given = {"x0": x0, "mask": self.mask, "t": self.t_min, "seed": seed}
        layouts = dict.fromkeys(("xt", "noise"), (x0.shape, x0.dtype))
        return self.launch("corrupt", self.shape, self.device, given, layouts)["noise"]

    def clarity(self, t: float) -> Tensor:
        """log |det L⁻¹Φ|, per sample. It falls at the mean rate of a network that predicts no noise."""
        now = self._at(t)
        logs = torch.linalg.slogdet(self._matrix(lambda z0: now.whiten(now.signal(z0))))[1]
        if self.mask is None:
            return (logs.mean() * math.prod(self.shape[1:])).expand(self.shape[0])
        return self.summed(logs.expand(self.shape[0], math.prod(self.shape[1:])).reshape(self.shape))

    def from_sketch(self, origin: Tensor, informed: bool, x0: Tensor) -> Tensor:
        return self.from_flow(self.rows(origin))

    def to_flow(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z, stretch, _ = self._geometry(x)
        return z, -stretch.log().sum((1, 2))

    def from_flow(self, u: Tensor) -> Tensor:
        return self._convert("from_natural", {"natural": self.unrowed(u)}, ("xt",))[0]

    def flow_start(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        (z0, log_slope), now = self.to_flow(x0), self._at(self.t_min)
        shrinkage = torch.linalg.slogdet(self._matrix(now.signal))[1].expand(z0.shape[1]).sum()
        return now.signal(z0) + now.shift, log_slope + shrinkage

    def velocity(self, out: Tensor, x: Tensor, t: float) -> Tensor:
        now = self._at(t)
        z, noise = self._implied_noise(now, out, x)
        return now.slope(z) + now.forcing + now.noise(now.whiten_transposed(noise)) / 2

    @functools.cached_property
    def _decoder(self) -> tuple[list[int], Tensor]:
        """The axes that it draws, and its covariance."""
        axes = [axis for axis in range(self.site.d or 1) if axis not in self.auxiliary.integrated_out]
        now = self._at(self.t_min)
        sight = self._matrix(lambda z0: now.whiten(now.signal(z0)))[..., axes]
        return axes, torch.linalg.inv(sight.mT @ sight)

    def _miss(self, network: Network, z0: Tensor, xt: Tensor, t: float) -> Tensor:
        """The predicted z₀, less the true one."""
        out, now = self.stepper.output(network, xt, t), self._at(t)
        if self.program.predict == "data":
            return self.rows(out) - z0
        z, noise = self._implied_noise(now, out, xt)
        return now.unsignal(z - now.shift - now.factor(noise)) - z0

    def _implied_noise(self, now: Instant, out: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        (z, stretch, stretch_slope), out = self._geometry(x), self.rows(out)
        if self.program.predict in ("score", "potential"):
            out = out * stretch + stretch_slope
        return z, now.from_state(z - now.shift) + now.from_out(out)

    def _geometry(self, x: Tensor) -> list[Tensor]:
        """z = g(x), h = 1/g′ and h′, as rows."""
        found = self._convert("geometry", {"xt": self.filled(x)}, ("state", "stretch", "stretch_slope"))
        return [self.rows(values) for values in found]

    def _convert(self, kernel: str, given: dict[str, Tensor], names: tuple[str, ...]) -> list[Tensor]:
        (x,) = given.values()
        rows = x.shape if self.program.coupling is not None or not self.site.d else x.shape[:-1]
        found = self.launch(kernel, rows, self.device, given, dict.fromkeys(names, (x.shape, torch.float64)), "torch")
        return [found[name] for name in names]

    def _matrix(self, linear: Map) -> Tensor:
        """[sites or 1, d, d]."""
        return linear(torch.eye(self.site.d or 1, dtype=torch.float64, device=self.device)[:, None]).permute(1, 2, 0)

    def _at(self, t: float) -> Instant:
        return self._ends[t] if t in (self.t_min, self.start) else self._instant(t)

    @functools.cached_property
    def _ends(self) -> dict[float, Instant]:
        return {t: self._instant(t) for t in (self.t_min, self.start)}

    def _instant(self, t: float) -> Instant:
        if self.program.coupling is not None:
            return self._wide_at(t)
        d, shape = self.site.d or 1, (1, *self.shape[1:]) if self.program.by_site else (1,)
        names = ("signal", "factor", "slope", "noise", "from_state", "from_out")
        layouts = dict.fromkeys(names, ((*shape, d * d), torch.float64))
        layouts |= dict.fromkeys(("shift", "forcing"), ((*shape, d), torch.float64))
        found = self.launch("gaussian_law", shape, self.device, {"t": t}, layouts, "torch")
        matrices = {name: found[name].view(-1, d, d) for name in names}
        matrices["unsignal"], matrices["whiten"] = (torch.linalg.inv_ex(matrices[n])[0] for n in ("signal", "factor"))
        matrices["whiten_transposed"] = matrices["whiten"].mT
        maps = {name: functools.partial(_times, matrix) for name, matrix in matrices.items()}
        return Instant(**maps, shift=found["shift"].view(-1, d), forcing=found["forcing"].view(-1, d))

    def _wide_at(self, t: float) -> Instant:
        calls = self.launch.stages
        assert isinstance(calls, WideCalls)
        law = calls.law(self.device)
        now = law.at(t, calls.coupling.last_time)
        prediction = calls.prediction(law, now)
        return Instant(
            signal=now.signal,
            unsignal=lambda y: now.signal.inverse()(y),
            factor=lambda noise: law.mix(now.factor(noise)),
            whiten=lambda y: now.whiten(law.unmix(y)),
            whiten_transposed=lambda noise: law.unmix(now.whiten.T(noise), True),
            slope=now.slope,
            noise=lambda score: now.noise_rate * (score @ law.noise),
            from_state=prediction.from_state or torch.zeros_like,
            from_out=prediction.from_out,
            shift=0.0 if now.shift is None else now.shift,
            forcing=law.pushes(now),
        )


def _times(matrix: Tensor, rows: Tensor) -> Tensor:
    if len(matrix) > 1:
        return (matrix * rows[..., None, :]).sum(-1)
    return rows * matrix[0] if matrix.numel() == 1 else rows @ matrix[0].T


def _by_site(gaps: Tensor, covariance: Tensor) -> Tensor:
    """The normal log density of `gaps` [batch, sites, size], with a `covariance` for each site or one for all."""
    if len(covariance) == 1:
        return normal_log_density(gaps.flatten(0, 1), covariance[0]).view(gaps.shape[:2])
    return normal_log_density(gaps.transpose(0, 1), covariance).T.contiguous()
