"""What each of a dense chain's kernels needs of the law, and the matrix products around the loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dmmc.ir.program import Program
from dmmc.runtime.backends import Layouts
from dmmc.runtime.dense.law import Law
from dmmc.runtime.dense.passage import Passage

# A start that leads to x less often than this is taken not to lead there: the law has few digits left below it.
LEAST_LIKELIHOOD = 1e-250
TINY = 1e-290


class Call:
    """One launch, on a part of the batch. There is a method for each kernel."""

    def __init__(
        self,
        program: Program,
        launch: Callable[..., dict[str, Tensor]],
        law: Law,
        given: dict[str, Any],
        layouts: Layouts,
        backend: str | None,
        passages: dict[str, Passage],
    ) -> None:
        self.program, self.launch, self.law, self.given, self.layouts = program, launch, law, given, layouts
        self.backend, self.passages = backend, passages
        # The checked x₀ and x_t. A kernel that reads one alone has it under both names.
        self.source: Tensor = given["source" if "source" in given else "target"]
        self.target: Tensor = given.get("target", self.source)
        self.of_data = program.predict == "data"

    def corrupt(self) -> dict[str, Tensor]:
        return self._run("corrupt", chances=self._passage(None, "now").rows(self.source))

    def start(self) -> dict[str, Tensor]:
        passage = self._passage(None, "now")
        if self.given["informed"]:
            return self._run("start", chances=passage.rows(self.given["origin"]))
        return self._run("start", chances=self.law.uninformed(passage).expand(*self.source.shape, -1))

    def log_transition(self) -> dict[str, Tensor]:
        return self._run("log_transition", chance=self._passage(None, "now").entries(self.source, self.target))

    def loss(self) -> dict[str, Tensor]:
        passage, x = self._passage(None, "now"), self.target
        if self.of_data:
            passage.expect(x)
        law = passage.rows(self.source)
        here = law.gather(-1, x[..., None])
        reached = here > LEAST_LIKELIHOOD
        rate, ratio = self.law.incoming(x, self.given["now"]) * reached, law / here.where(reached, 1)
        if not self.of_data:
            return self._run("loss", rate=rate, ratio=ratio)

        # ŝ(y) = Σ q(x₀) p(y | x₀)/p(x | x₀)
        likelihood = passage.rows(x, transposed=True)
        belief = self._belief(likelihood, reached)
        weights = belief / likelihood.clamp(min=LEAST_LIKELIHOOD)
        estimate = passage.times(weights).clamp(min=TINY)
        wanted = dict(self.layouts)
        if "gradient" in wanted:
            wanted["gradient"] = estimate.shape, torch.float64
        results = self._run("loss", wanted, out=estimate.log(), rate=rate, ratio=ratio)
        if "gradient" in wanted:
            pull = weights * passage.times(results["gradient"] / estimate, transposed=True)
            results["gradient"] = (pull - belief * pull.sum(-1, keepdim=True)).to(self.layouts["gradient"][1])
        return results

    def step(self) -> dict[str, Tensor]:
        """By Bayes' rule, the chance of x_s = y is φ_s(y) p(x_t | y), up to a factor."""
        x = self.target
        if not self.of_data:
            return self._run("step", chances=self._ratio_chances())
        belief = self._belief(self._passage(None, "now").rows(x, transposed=True), None)
        x0 = self._run("step", chances=belief, seed=self.given["seed"] ^ 1)["xs"]
        x0 = x0 if self.given.get("mask") is None else x0.where(self.given["mask"], 0)
        before = self._passage(None, "then").rows(x0)
        return self._run("step", chances=before * self._passage("then", "now").rows(x, transposed=True))

    def _ratio_chances(self) -> Tensor:
        law, x, now, then = self.law, self.target[..., None], self.given["now"], self.given["then"]
        logs = self.given["out"].double().scatter(-1, x, 0.0).where(law.possible, -math.inf)
        decoding = (then <= 0)[:, None, None]
        if law.connected:
            passage = self._passage("then", "now")
            passage.expect(x)
            phi = (logs - logs.amax(-1, keepdim=True)).exp()
            # log φ is extrapolated from t + (t − s), through t, to s. Unlike an inverse of the law, that is stable.
            before = phi * (phi / passage.times(phi).clamp(min=TINY))
            chances = before * passage.rows(self.target, transposed=True)
        else:
            # Training teaches only the ratios of states one jump away, so a step makes one jump at most.
            rate = law.incoming(self.target, now)
            chances = (now - then)[:, None, None] * rate * logs.where(rate > 0, 0).exp()
            chances = chances.scatter(-1, x, (1 - chances.sum(-1, keepdim=True)).clamp(min=0))
            if decoding.any() and not law.is_data.all():
                stuck = decoding & ((chances * law.is_data).sum(-1, keepdim=True) == 0)
                paths = self._passage("then", "now").rows(self.target, transposed=True)
                chances = chances.where(~stuck, paths * logs.where(paths > 0, 0).exp())
        return chances.where(law.is_data | ~decoding, 0)

    def _belief(self, likelihood: Tensor, counted: Tensor | None) -> Tensor:
        """The network's law of x₀, over the states that can be data and lead to x. It is flat where not `counted`."""
        logits = self.given["out"].double().where(self.law.is_data & (likelihood > LEAST_LIKELIHOOD), -math.inf)
        if self.given.get("mask") is not None:
            logits = logits.where(self.given["mask"][..., None], 0)
        belief: Tensor = (logits if counted is None else logits.where(counted, 0)).softmax(-1)
        return belief

    def _passage(self, earlier: str | None, later: str) -> Passage:
        if (key := f"{earlier} to {later}") not in self.passages:
            self.passages[key] = self.law.between(self.given[earlier] if earlier else None, self.given[later])
        return self.passages[key]

    def _run(self, kernel: str, layouts: Layouts | None = None, **added: Tensor) -> dict[str, Tensor]:
        reads, given = self.program.reads, self.given | added
        given = {name: value for name, value in given.items() if reads(kernel, name)}
        return self.launch(kernel, self.source.shape, self.source.device, given, layouts or self.layouts, self.backend)
