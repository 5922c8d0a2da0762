"""What a dense chain's solvers need of its law: the chances of each state after one of their steps."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor

from dmmc.runtime.dense.call import LEAST_LIKELIHOOD, TINY, Call

_PER_SITE = ("out", "seen", "previous", "previous_seen", "mask")


class Steps(Call):
    """The network saw the state "seen" for "out", and "previous_seen" for "previous". "tilt" is log h(y)/h(x).

    An output gives a φ at any time, and so by Bayes' rule the law of a step from any state.
    """

    def forward(self) -> dict[str, Tensor]:
        return self._run("forward", chances=self._passage("then", "now").rows(self.target))

    def guided(self) -> dict[str, Tensor]:
        return self._run("guided", chances=self._chances("out", self.target, "now"))

    def leap(self) -> dict[str, Tensor]:
        x, now = self.target[..., None], self.given["now"]
        rate = (now - self.given["then"])[:, None, None] * self.law.incoming(self.target, now)
        logs = self._noised("out", self.target, "now", "now").log() if self.of_data else self.given["out"].double()
        jumps = rate * (logs + self.given.get("tilt", 0)).where(rate > 0, 0).exp()
        return self._run("leap", chances=jumps.scatter(-1, x, (1 - jumps.sum(-1, keepdim=True)).clamp(min=0)))

    def multistep(self) -> dict[str, Tensor]:
        """The law by "out", plus "lead" times its difference from the law by the "previous" output."""
        seen, lead = self._state("previous_seen"), self.given["lead"]
        new, old = self._chances("out", self._state("seen"), "now"), self._chances("previous", seen, "past")
        known = self._is_trained(seen, "past") & old.sum(-1, keepdim=True).isfinite()
        extrapolated = new + lead * (new - old)
        return self._run("multistep", chances=extrapolated.clamp(min=0).where(known, new))

    def retract(self) -> dict[str, Tensor]:
        """A step jumped to "seen" by the "previous" output. Undoes it by as much as `multistep` cuts off."""
        doubtful, seen = self.given["mask"], self._state("seen")[..., None]
        kept = torch.ones_like(seen, dtype=torch.float64)
        if doubtful.any():
            kept[doubtful] = self._only(doubtful)._chance_of_keeping()[0]
        chances = kept.new_zeros(*doubtful.shape, self.law.n).scatter_(-1, self.target[..., None], 1 - kept)
        return self._run("retract", chances=chances.scatter_add_(-1, seen, kept))

    def _only(self, sites: Tensor) -> Steps:
        """These sites as one sample, which they can be since a solver's times are the same for all."""
        few = copy.copy(self)
        few.given = self.given | {name: self.given[name][sites][None] for name in _PER_SITE}
        few.target = self.target[sites][None]
        return few

    def _chance_of_keeping(self) -> Tensor:
        seen, before, lead = self.given["seen"], self.given["previous_seen"], self.given["lead"]
        ratio = self._chances("out", seen, "then") / self._chances("previous", before, "now")
        known = self._is_trained(seen, "then") & self._is_trained(before, "now")
        kept: Tensor = (1 + lead) / lead * ratio.gather(-1, seen[..., None])
        return kept.nan_to_num(1).clamp(max=1).where(known, 1)

    def _state(self, name: str) -> Tensor:
        state: Tensor = self.given[name]
        return state if self.given.get("mask") is None else state.where(self.given["mask"], 0)

    def _is_trained(self, seen: Tensor, time: str) -> Tensor:
        """The loss has no term at a state that nothing jumps to."""
        return self.law.incoming(seen, self.given[time]).amax(-1, keepdim=True) > 0

    def _chances(self, output: str, seen: Tensor, made: str) -> Tensor:
        """The law of x_s by an output that was `made` at that time: φ_s(y) p(x_t | y), normalised."""
        phi = self._noised(output, seen, made, "then") if self.of_data else self._denoised(output, seen, made)
        chances = phi * self._passage("then", "now").rows(self.target, transposed=True)
        if "tilt" in self.given:
            return torch.where(chances == 0, -math.inf, chances.log() + self.given["tilt"]).softmax(-1)
        return chances / chances.sum(-1, keepdim=True)

    def _noised(self, output: str, seen: Tensor, made: str, time: str) -> Tensor:
        """Σ q(x₀) p(y | x₀)/p(seen | x₀): the belief, less the evidence of the site's own state, noised to `time`."""
        evidence, passage = self._passage(None, made).rows(seen, transposed=True), self._passage(None, time)
        allowed = self.law.is_data & (evidence > LEAST_LIKELIHOOD)
        logits = self.given[output].double().where(allowed, -math.inf)
        if self.given.get("mask") is not None:
            logits = logits.where(self.given["mask"][..., None], 0)
        passage.expect(seen)
        return passage.times(logits.softmax(-1) / evidence.clamp(min=LEAST_LIKELIHOOD)).clamp(min=0)

    def _denoised(self, output: str, seen: Tensor, made: str) -> Tensor:
        """log φ is extrapolated to s as in the first-order step."""
        logs = self.given[output].double().scatter(-1, seen[..., None], 0.0).where(self.law.possible, -math.inf)
        phi: Tensor = logs.softmax(-1)
        if made != "then":
            passage = self._passage("then", made)
            passage.expect(seen)
            phi = phi * (phi / passage.times(phi).clamp(min=TINY))
        return phi.where(self.law.is_data | (self.given["then"] > 0)[:, None, None], 0)
