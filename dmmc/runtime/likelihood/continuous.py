"""The parts on a continuous space whose law is not Gaussian: with a transition density, and without."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dmmc.runtime.inputs import Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.likelihood.charts import Chart
from dmmc.runtime.likelihood.fitted import MOST_JOINT_NUMBERS, Fitted, fitted
from dmmc.runtime.likelihood.part import Call, Part
from dmmc.runtime.network import Network
from dmmc.runtime.objectives import Estimate
from dmmc.runtime.reference import Reference

_FITTED_DRAWS = 2**15
_LEAST_TELLING_SITES = 4096
_SIMPLEX_TOLERANCE = 2.0**-7
_JUMP_KERNELS = ("propose", "jump_loss")
# What is worked out once for a model, without keeping it alive or entering its pickle.
_launchers: weakref.WeakKeyDictionary[Launcher, dict[Any, Launcher]] = weakref.WeakKeyDictionary()
_fits: weakref.WeakKeyDictionary[Reference, tuple[Any, Any, Fitted]] = weakref.WeakKeyDictionary()


class ContinuousPart(Part):
    """A diffusion with a transition density. Its decoder is the sampler's last step, blurred by the noise of t_min."""

    # The reference's density is averaged over so many starts at most, or until a site's value has this variance.
    most_origins, settled_variance = 64, 2e-4
    _origins: int | None = None

    @property
    def is_driftless(self) -> bool:
        """Whether b − ½∇·D is zero, so that the uniform law is stationary."""
        drift = next(output for output in self.program.kernels["flux"].outputs if output.buffer.name == "drift")
        return all(value.equals(0) for value in drift.values)

    def rows(self, x: Tensor) -> Tensor:
        """[batch, sites, d] in float64."""
        return x.reshape(len(x), -1, self.site.d or 1).double()

    def unrowed(self, rows: Tensor) -> Tensor:
        return rows.reshape(*self.shape, *rows.shape[2:] * bool(self.site.d))

    def decoding(self, network: Network, x0: Tensor, xt: Tensor, t: float) -> Tensor:
        decoded = self.stepper.with_output(self.stepper.output(network, xt, t), xt, t, 0.0, self.seed())
        return -self.log_noising(x0, decoded, self.t_min)

    def log_derived_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        """The reference is the mean of p(x | origin). The log of a mean over a few origins is on average lower."""
        sketch = self.sketch()
        jointly = sketch is not None and sketch.positions > 1

        def drawn() -> Tensor:
            values = self.log_transition(x, self.origin(x0.detach()), self.start)
            return self.summed(values) if jointly else values

        if self._origins is None:
            self._origins = self._enough_origins(drawn)
        total = functools.reduce(torch.logaddexp, (drawn() for _ in range(self._origins))) - math.log(self._origins)
        return total if jointly else self.summed(total)

    def _enough_origins(self, drawn: Callable[[], Tensor]) -> int:
        """Few do where the start is nearly forgotten. Two draws that are not used again tell, given enough sites."""
        if self.mask is not None or math.prod(self.shape) < _LEAST_TELLING_SITES:
            return self.most_origins
        with torch.no_grad():
            variance = float((drawn() - drawn()).square().mean().nan_to_num(math.inf)) / 2
        return math.ceil(min(self.most_origins, max(1.0, variance / self.settled_variance)))

    def origin(self, x0: Tensor) -> Tensor:
        """A start of the forward process that leads to the reference."""
        # A prompt tells of the other sites, but padding need not be a state at all.
        known = x0 if self.mask is None else x0.where(self._is_state(x0), self.filled(x0))
        drawn = self.reference.calibration.draw(self.shape, self.seed(), known, self.mask)
        origin = torch.zeros_like(x0) if drawn is None else drawn.reshape(x0.shape).to(x0)
        return self.from_sketch(origin, drawn is not None, x0)

    def from_sketch(self, origin: Tensor, informed: bool, x0: Tensor) -> Tensor:
        given = {"origin": origin, "informed": float(informed), "x0": x0, "mask": self.mask, "seed": self.seed()}
        return self.launch("origin", self.shape, self.device, given, {"xt": (x0.shape, x0.dtype)})["xt"]

    def freezing(self, frozen: Call, live: Call, x0: Tensor) -> Tensor:
        if "flux" not in self.program.kernels or not self.program.reads("flux", "out"):
            return torch.zeros(len(x0), dtype=torch.float64, device=self.device)
        error = self.stepper.output(*frozen) - self.stepper.output(*live)
        return self.summed((self.rows(error) * self._flux(error, live.x, live.t)[1]).sum(-1).view(self.shape)) / 2

    def to_flow(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates that the probability flow is integrated in, and log |du/dx| per sample."""
        u, log_slope = Chart(self.site).forward(self.rows(x))
        return u, log_slope.sum(1)

    def from_flow(self, u: Tensor) -> Tensor:
        return self.unrowed(Chart(self.site).inverse(u))

    def flow_start(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """Where the flow from x₀ is at t_min, and log |du/dx₀|."""
        return self.to_flow(x0)

    def velocity(self, out: Tensor, x: Tensor, t: float) -> Tensor:
        drift, pull = self._flux(out, x, t)
        return Chart(self.site).velocity(self.rows(x), drift - pull / 2)

    def _is_state(self, x: Tensor) -> Tensor:
        site, rows = self.site, self.rows(x)
        lower, upper = (0.0, site.period) if site.period else (site.lower, site.upper)
        inside = (rows >= lower) & (rows <= upper) if site.closed or site.period else (rows > lower) & (rows < upper)
        if site.simplex:
            inside = inside & ((rows.sum(-1, keepdim=True) - 1).abs() < _SIMPLEX_TOLERANCE)
        return self.unrowed(inside.all(-1, keepdim=True))

    def _flux(self, score: Tensor, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        seed = self.seed() if self.program.reads("flux", "seed") else None
        given = {"out": score, "xt": x, "t": t, "mask": self.mask, "seed": seed}
        layouts = dict.fromkeys(("drift", "pull"), (x.shape, torch.float64))
        found = self.launch("flux", self.shape, self.device, given, layouts, "torch")
        return self.rows(found["drift"]), self.rows(found["pull"])


class DensityFreePart(ContinuousPart):
    """Any process. Its rate is L*φ/φ + L log φ, whatever objective it trains with."""

    has_density = has_decoder = False

    @property
    def reference_is_fitted(self) -> bool:
        return self.reference.law is None and "log_transition" not in self.program.kernels

    def rate(self, network: Network, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        return self._estimate(self._launcher(self.program.kernels), network, xt, t, self.generator)

    def log_noising(self, xt: Tensor, x0: Tensor, t: float) -> Tensor:
        return torch.zeros(len(xt), dtype=torch.float64, device=self.device)

    def log_derived_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        if not self.reference_is_fitted:
            return super().log_derived_reference(x, x0)
        sketch, sites = self.reference.calibration.sketch(), math.prod(self.shape[1:])
        jointly = self.mask is None and sketch is not None and sketch.positions == sites > 1
        key, known = (self.start, sites if jointly else 1), _fits.get(self.reference)
        if known is None or known[0] is not sketch or known[1] != key:
            with torch.inference_mode(False):  # the fit outlives this call, and may later meet autograd
                draws = self.rows(self.draw_reference((_FITTED_DRAWS, key[1])))
                known = _fits[self.reference] = sketch, key, fitted(self.site, draws, jointly)
        return self.log_fitted(known[2], x)

    def fitted_to(self, states: Tensor, mask: Tensor | None) -> Fitted:
        rows = self.rows(states)
        rows = rows if mask is None else rows[mask.reshape(rows.shape[:2])][:, None]
        return fitted(self.site, rows.cpu(), rows[0].numel() <= MOST_JOINT_NUMBERS)

    def log_fitted(self, law: Fitted, x: Tensor) -> Tensor:
        return self.summed(law.log_density(self.rows(self.filled(x))).view(self.shape))

    def freezing(self, frozen: Call, live: Call, x0: Tensor) -> Tensor:
        """For jumps it is half the second difference of their loss, on the line from one network to the other."""
        total = super().freezing(frozen, live, x0)
        if "jump_loss" not in self.program.kernels:
            return total
        launcher, seed = self._launcher(_JUMP_KERNELS), int(self.seed().flatten()[0])
        for share, weight in ((1.0, 0.5), (0.0, -1.0), (-1.0, 0.5)):
            same_proposals = torch.Generator().manual_seed(seed)
            blend = _Blend(frozen, live, share)
            total = total + weight * self._estimate(launcher, blend, live.x, live.t, same_proposals)
        return total

    def _estimate(self, launcher: Launcher, network: Network, xt: Tensor, t: Time, generator: Any) -> Tensor:
        given = {"x0": None, "xt": xt, "t": t, "mask": self.mask, "weight": None, "scale": 1.0}
        return self.summed(Estimate(launcher, network, self.shape, given, generator, summed=False)())

    def _launcher(self, names: Collection[str]) -> Launcher:
        """For these kernels alone, each in the form that is a bound."""
        made, kernels = _launchers.setdefault(self.launch, {}), self.program.kernels
        if tuple(names) not in made:
            chosen = {name: kernels.get(f"bound_{name}", kernels[name]) for name in names}
            # Whether there are proposals from the bulk is read from the sampler's kernel.
            chosen |= {name: kernel for name, kernel in kernels.items() if name == "candidates"}
            program = replace(self.program, objective="density_free", kernels=chosen)
            made[tuple(names)] = Launcher(program, self.launch.backend)
        return made[tuple(names)]


class _Blend(Network):
    """A potential whose log ratio for each jump is `share` of the way from the live one to the frozen one."""

    def __init__(self, frozen: Call, live: Call, share: float) -> None:
        self.site, self._frozen, self._live, self._share = live.network.site, frozen, live, share

    def potential(self, x: Tensor, t: Time) -> Tensor:
        return x.new_zeros(len(x))

    def at_targets(self, x: Tensor, t: Time, places: Tensor | None, targets: Tensor) -> Tensor:
        site, (earlier, origin, then), now = self.site, self._frozen, self._live.network
        live = now.at_targets(x, t, places, targets) - now.potential(x, t)[:, None]
        if not self._share:
            return live
        moves = (origin - x).reshape(len(x), -1, site.d or 1)
        moved = targets + (moves if places is None else moves.take_along_dim(places[..., None], 1))
        moved = moved % site.period if site.period else moved
        inside = ((moved > site.lower) & (moved < site.upper)).all(-1, keepdim=True)
        frozen = earlier.at_targets(origin, then, places, moved.where(inside, targets))
        frozen = (frozen - earlier.potential(origin, then)[:, None]).where(inside[..., 0], live)
        return live + self._share * (frozen - live)
