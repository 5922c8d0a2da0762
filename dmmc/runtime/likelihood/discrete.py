"""The parts on `Finite` and `Counts`.

Where a token is never re-entered, or counts only die, the forward process can end in a state that sampling never
starts from: a token that is still unmasked, say. That would make the bound infinite, so there the forward process is
conditioned on ending elsewhere. Its backward rates given x₀ stay the same, and so does the integrand.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.runtime.dense.call import LEAST_LIKELIHOOD
from dmmc.runtime.dense.launcher import DenseCalls
from dmmc.runtime.inputs import Time
from dmmc.runtime.likelihood.part import Call, Part, log_density
from dmmc.runtime.likelihood.passages import TargetPassage
from dmmc.runtime.logits import Logits, rows_of
from dmmc.runtime.network import Network
from dmmc.runtime.objectives import Estimate

_MOST_REDRAWS = 1000
_CHUNK_ENTRIES = 2**21


class DiscretePart(Part):
    has_decoder = False
    _stranding: tuple[Tensor, Tensor] | None = None

    def noised(self, x0: Tensor, t: Time, seed: Tensor) -> Tensor:
        xt = super().noised(x0, t, seed)
        pending = self.stranded(x0)
        for _ in range(_MOST_REDRAWS):
            if not pending.any():
                return xt
            pending = pending & (self.uniforms(self.shape) >= self.escape(x0, xt, t))
            xt = super().noised(x0, t, self.seed()).where(pending, xt) if pending.any() else xt
        raise Error(
            f"From x0 = {x0[pending][0].item()} the process almost never reaches a state that sampling starts from, "
            "so the model gives it next to no probability. Call model.calibrate(data), or lengthen the horizon."
        )

    def log_noising(self, xt: Tensor, x0: Tensor, t: float) -> Tensor:
        return self.summed(self.log_transition(xt, x0, t) - self.log_escape(x0))

    def log_escape(self, x0: Tensor) -> Tensor | float:
        """The log of the chance of what each site is conditioned on."""
        stranded = self.stranded(x0)
        return self.escape(x0, x0, 0.0).log().where(stranded, 0) if stranded.any() else 0.0

    def stranded(self, x0: Tensor) -> Tensor:
        """The sites that are conditioned."""
        if self._stranding is None or self._stranding[0] is not x0:
            states, law = self.filled(x0), self.reference.law
            logs = self.log_masses(states) if law is None else log_density(law, states, states.shape)
            found = logs == -math.inf
            found = found & self.only_leaves(states) if found.any() else found
            self._stranding = x0, found if self.mask is None else found & self.mask
        return self._stranding[1]

    def log_derived_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        return self.summed(self.log_masses(x if self.mask is None else x.where(self.mask, 0)))

    def freezing(self, frozen: Call, live: Call, x0: Tensor) -> Tensor:
        """The loss's Bregman divergence between the two outputs, in which x₀ cancels."""
        old, new = (_whole(self.stepper.output(*call)).double() for call in (frozen, live))
        loss = self.incoming(live.x if self.site.moves else x0, live.x, live.t)
        value, slope = loss.run(new, value=True, gradient=True)
        linear = (slope * (old - new)).where(slope != 0, 0).sum(-1)
        divergence = loss.run(old, value=True, gradient=False)[0] - value - linear
        # A token's ratios are to its own state, so they cannot be compared across a jump.
        return self.summed(divergence if self.site.moves else divergence.where(frozen.x == live.x, 0))

    def rate(self, network: Network, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        if self.program.predict == "potential":
            return super().rate(network, x0, xt, t)
        given = {"x0": x0, "xt": xt, "t": t, "mask": self.mask, "weight": None, "scale": 1.0}
        return self.summed(Estimate(self.launch, network, self.shape, given, self.generator, summed=False)())

    def survival(self, x: Tensor, t: Time) -> Tensor:
        """The chance that a state which is only ever left lasts from t to the start of sampling."""
        return (self.log_transition(x, x, self.start) - self.log_transition(x, x, t)).exp().nan_to_num(0.0).clamp(max=1)

    def log_masses(self, x: Tensor) -> Tensor:
        """Of the derived reference, per site."""
        raise NotImplementedError

    def only_leaves(self, x0: Tensor) -> Tensor:
        raise NotImplementedError

    def escape(self, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        """The chance that a stranded site goes from x_t to where sampling can start."""
        raise NotImplementedError


class FinitePart(DiscretePart):
    """With logits of the data, the sampler's own steps and decoder are scored."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_decoder = self.has_step_cost = self.program.predict == "data"
        self._is_data = torch.ones(self.site.states, dtype=torch.bool, device=self.device)
        self._is_data[list(self.site.reserved)] = False
        stages = self.launch.stages
        self._dense = stages.law(self.device) if isinstance(stages, DenseCalls) else None
        self._last = self._passage(0.0, self.start)

    def informative(self, x0: Tensor, xt: Tensor, t: Time) -> tuple[Tensor, Tensor | float]:
        """Under masking one site, chosen at random, is always masked. The sum over masked sites becomes their mean."""
        if self._mask_token is None:
            return xt, 1.0
        batch = len(xt)
        modelled = (torch.ones_like(xt, dtype=torch.bool) if self.mask is None else self.mask).view(batch, -1)
        ranks = modelled.cumsum(1)
        forced = modelled & (ranks == (self.uniforms((batch,))[:, None] * ranks[:, -1:]).long() + 1)
        xt = xt.masked_fill(forced.view(self.shape), self._mask_token)
        chances = (self.log_transition(torch.full_like(xt, self._mask_token), x0, t) - self.log_escape(x0)).exp()
        return xt, (ranks[:, -1] / self.summed((1 / chances).where(xt == self._mask_token, 0))).nan_to_num(0.0)

    def decoding(self, network: Network, x0: Tensor, xt: Tensor, t: float) -> Tensor:
        passage = self._passage(0.0, t)

        def surprise(logits: Tensor, start: Tensor, x: Tensor) -> Tensor:
            allowed = self._is_data
            if not isinstance(passage, TargetPassage):
                allowed = allowed & (passage.rows(x, transposed=True) > LEAST_LIKELIHOOD)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).where(allowed, -math.inf)
            return -logits.log_softmax(-1).take_along_dim(start[..., None], -1)[..., 0]

        return self._over_rows(surprise, passage, network.output(xt, t), x0, xt)

    def step_cost(self, network: Network, x0: Tensor, xt: Tensor, t: float, s: float) -> Tensor:
        """A step draws x₀ from the network's law, and then x_s from the bridge between that and x_t."""
        now, then, between = self._passage(0.0, t), self._passage(0.0, s), self._passage(s, t)
        then.expect(xt)

        def divergence(logits: Tensor, start: Tensor, x: Tensor) -> Tensor:
            likelihood = now.rows(x, transposed=True)
            belief = logits.double().where(self._is_data & (likelihood > LEAST_LIKELIHOOD), -math.inf).softmax(-1)
            guess = then.times(belief / likelihood.clamp(min=LEAST_LIKELIHOOD)).clamp(min=1e-300)
            truth = then.rows(start) / likelihood.take_along_dim(start[..., None], -1)
            return torch.xlogy(truth * between.rows(x, transposed=True), truth / guess).sum(-1)

        return self._over_rows(divergence, now, network.output(xt, t), x0, xt)

    def log_masses(self, x: Tensor) -> Tensor:
        return _by_position(self._reference_masses.log(), x)

    def only_leaves(self, x0: Tensor) -> Tensor:
        if isinstance(self._last, TargetPassage):
            return self._last.mass[x0] == 0
        columns = self._last.rows(torch.arange(self.site.states, device=self.device)[None], transposed=True)[0]
        return (columns.clone().fill_diagonal_(0) <= LEAST_LIKELIHOOD).all(1)[x0]  # type: ignore[no-any-return]

    def escape(self, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        return 1 - self.survival(x0, t) * (xt == x0)

    @functools.cached_property
    def _reference_masses(self) -> Tensor:
        """[positions or 1, states]."""
        if (sketch := self.sketch()) is not None:
            masses = self._last.times(sketch.frequencies.to(self.device)[None])[0]
        elif self._dense is not None:
            masses = self._dense.uninformed(self._last)[0]
        else:
            masses = self._last.mass[None] / self._last.mass.sum()
        return masses.clamp(min=0)  # type: ignore[no-any-return]

    @functools.cached_property
    def _mask_token(self) -> int | None:
        """The one state that is jumped to, if it is never data."""
        targets = self._last.mass.nonzero()[:, 0].tolist() if isinstance(self._last, TargetPassage) else []
        return targets[0] if len(targets) == 1 and targets[0] in self.site.reserved else None

    def _passage(self, s: float, t: float) -> Any:
        if self._dense is not None:
            earlier, later = torch.tensor([[s], [t]], dtype=torch.float64, device=self.device)
            return self._dense.between(earlier if s else None, later)
        passage = TargetPassage.until(self.launch, t, self.device)
        return passage.since(TargetPassage.until(self.launch, s, self.device)) if s else passage

    def _over_rows(self, cost: Any, passage: Any, out: Tensor | Logits, x0: Tensor, xt: Tensor) -> Tensor:
        """Sums `cost`(logits, x₀, x_t), a chunk at a time, over the sites that may have jumped."""
        active = torch.ones_like(xt, dtype=torch.bool) if self.mask is None else self.mask
        if isinstance(passage, TargetPassage):
            active = active & (passage.mass[xt.where(active, 0)] > 0)
        values = torch.zeros(xt.numel(), dtype=torch.float64, device=self.device)
        for index in active.flatten().nonzero()[:, 0].split(max(1, _CHUNK_ENTRIES // self.site.states)):
            if len(index):
                rows = rows_of(out, index), x0.flatten()[index], xt.flatten()[index]
                values[index] = cost(*(row[None] for row in rows))[0].double()
        return self.summed(values.view(self.shape))


class CountsPart(DiscretePart):
    def log_masses(self, x: Tensor) -> Tensor:
        (origins, frequencies), (distinct, places) = self._origins, x.unique(return_inverse=True)
        shape = (len(distinct), len(origins))
        given = {"x0": origins.expand(shape), "xt": distinct[:, None].expand(shape), "t": self.start}
        logs = self.launch("log_transition", shape, self.device, given, {"values": (shape, torch.float64)})["values"]
        return _by_position(torch.stack([(logs + row.log()).logsumexp(1) for row in frequencies]), places)

    def only_leaves(self, x0: Tensor) -> Tensor:
        return torch.full_like(x0, self.site.moves == (1,), dtype=torch.bool)

    def escape(self, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        """That no more units survive than the reference's largest count."""
        (origins, frequencies), stranded = self._origins, self.stranded(x0)
        most = (origins * (frequencies > 0)).amax(1).expand(len(xt), xt[0].numel()).reshape(xt.shape)
        units, chance, most = (v[stranded][:, None] for v in (xt, self.survival(torch.ones_like(xt), t), most))
        kept = torch.arange(int(most.max()) + 1, dtype=torch.float64, device=self.device)
        lost = (units - kept).clamp(min=0)
        logs = torch.xlogy(kept, chance) + torch.special.xlog1py(lost, -chance)
        logs = logs + (units.double() + 1).lgamma() - (kept + 1).lgamma() - (lost + 1).lgamma()
        chances = logs.exp().where(kept <= units.minimum(most), 0).sum(1)
        return torch.ones_like(xt, dtype=torch.float64).masked_scatter(stranded, chances)

    @functools.cached_property
    def _origins(self) -> tuple[Tensor, Tensor]:
        """The counts that the reference's forward process starts from, and their chances by position."""
        sketch = self.sketch() if self.reference.law is None else None
        if sketch is None:
            return torch.tensor([0], device=self.device), torch.ones(1, 1, dtype=torch.float64, device=self.device)
        return sketch.values.to(self.device), sketch.frequencies.to(self.device)


def _by_position(table: Tensor, columns: Tensor) -> Tensor:
    """Each site's entry of `table`, which has a row per position or one for all."""
    positions = torch.arange(len(table), device=table.device)
    return table[positions, columns.reshape(len(columns), -1)].view(columns.shape)


def _whole(out: Tensor | Logits) -> Tensor:
    return out.whole() if isinstance(out, Logits) else out
