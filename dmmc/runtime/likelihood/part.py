"""One process's share of a likelihood bound. Subclasses say what its kind of transition law allows.

    −log q(x₀) ≤ E[log_noising(x_T) − log_reference(x_T)] + ∫ E[rate] dt + E[decoding]

Every term is a float64 tensor with one value per sample.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.runtime import inputs, seeds
from dmmc.runtime.auxiliary import Auxiliary
from dmmc.runtime.inputs import Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.layout import Layout
from dmmc.runtime.loss import LossCall
from dmmc.runtime.network import Network
from dmmc.runtime.reference import Reference
from dmmc.runtime.seeds import Generators
from dmmc.runtime.stepping import Stepper

# A law that is given on the line is wrapped onto a torus from this many periods on either side.
_WINDINGS = 32


class Piece(NamedTuple):
    """A compiled process with its data and mask, as the user gave them."""

    launcher: Launcher
    reference: Reference
    auxiliary: Auxiliary
    x0: Any
    mask: Any


class Part:
    """`shape` is that of the sites. Sampling starts at the time `start`, and decodes from `t_min`."""

    # Whether `log_noising` is the transition density. If not, it cancels against a constant in `rate`.
    has_density = True
    # Without `decoding`, the decoder is the backward process itself, with the network held at t_min.
    has_decoder = True
    # Whether `step_cost` is known. If not, `freezing` estimates what a step adds.
    has_step_cost = False

    def __init__(
        self,
        piece: Piece,
        shape: tuple[int, ...],
        device: torch.device,
        start: float,
        t_min: float,
        generator: Generators,
    ) -> None:
        self.launch, self.reference, self.auxiliary = piece.launcher, piece.reference, piece.auxiliary
        self.program, self.site = self.launch.program, self.launch.program.site
        self.shape, self.device, self.start, self.t_min, self.generator = shape, device, start, t_min, generator
        self.mask = inputs.site_mask(piece.mask, shape, device)
        self.stepper = Stepper(self.launch, self.reference, shape, self.mask)
        # A model that cannot sample defines no law, and says so here in the same words.
        self.draw_reference((1, *shape[1:]))

    @property
    def reference_is_fitted(self) -> bool:
        return False

    def noised(self, x0: Tensor, t: Time, seed: Tensor) -> Tensor:
        given = {"x0": x0, "mask": self.mask, "t": t, "seed": seed}
        return self.launch("corrupt", self.shape, self.device, given, {"xt": (x0.shape, x0.dtype)})["xt"]

    def informative(self, x0: Tensor, xt: Tensor, t: Time) -> tuple[Tensor, Tensor | float]:
        """`xt` moved to where the terms are not zero, and the importance weight that undoes that."""
        return xt, 1.0

    def rate(self, network: Network, x0: Tensor, xt: Tensor, t: Time) -> Tensor:
        return self.summed(self.incoming(x0, xt, t).run(self.stepper.output(network, xt, t), True, False)[0])

    def log_noising(self, xt: Tensor, x0: Tensor, t: float) -> Tensor:
        """Without a mask, the batch may be any size."""
        return self.summed(self.log_transition(xt, x0, t))

    def log_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        """The log density of the law that sampling starts from, or a random lower bound on it."""
        if self.reference.law is None:
            return self.log_derived_reference(x, x0)
        if not self.site.period:
            return self.summed(log_density(self.reference.law, x, self.shape))
        law, turns = self.reference.law, self.site.period * torch.arange(-_WINDINGS, _WINDINGS + 1)
        # A law of whole sites is wound along the diagonal alone, which leaves a lower bound.
        axes = self.shape if law.event_shape else x.shape
        images = torch.stack([log_density(law, x + turn, axes) for turn in turns.tolist()]).logsumexp(0)
        return self.summed(images.reshape(*self.shape, -1).sum(-1))

    def log_derived_reference(self, x: Tensor, x0: Tensor) -> Tensor:
        raise NotImplementedError

    def decoding(self, network: Network, x0: Tensor, xt: Tensor, t: float) -> Tensor:
        """−log of the chance, or the density, that a last step from t gives x₀."""
        raise NotImplementedError

    def step_cost(self, network: Network, x0: Tensor, xt: Tensor, t: float, s: float) -> Tensor:
        """The KL from the law of x_s given x_t and x₀ to that of `Model.step`, for s above 0."""
        raise NotImplementedError

    def freezing(self, frozen: Call, live: Call, x0: Tensor) -> Tensor:
        """The KL per unit of time between two backward processes: with the network `live`, and as it was earlier."""
        raise NotImplementedError

    def incoming(self, x0: Tensor, xt: Tensor, t: Time) -> LossCall:
        given = {"x0": x0, "xt": xt, "t": t, "mask": self.mask}
        dtype = torch.float64 if self.site.states else xt.dtype
        return LossCall(self.launch, "loss", self.shape, given, dtype, summed=False)

    def log_transition(self, xt: Tensor, x0: Tensor, t: Time) -> Tensor:
        """Per site. Prompts and padding may hold anything, so a valid state stands in for them."""
        shape = xt.shape[:-1] if self.site.d else xt.shape
        given = {"x0": self.filled(x0), "xt": self.filled(xt), "t": t}
        return self.launch("log_transition", shape, self.device, given, {"values": (shape, torch.float64)})["values"]

    def filled(self, x: Tensor) -> Tensor:
        if self.mask is None:
            return x
        site = self.site
        if site.states:
            inside: float = min(set(range(len(site.reserved) + 1)) - set(site.reserved))
        elif site.is_bounded:
            inside = 1 / (site.d or 1) if site.simplex else (site.lower + site.upper) / 2
        else:
            inside = site.period / 2 or 1.0
        return x.where(self.mask[..., None] if site.d else self.mask, inside)

    def summed(self, values: Tensor) -> Tensor:
        """Over each sample's modelled sites."""
        values = values if self.mask is None else values.view(self.shape).where(self.mask, 0)
        return values.reshape(len(values), -1).sum(1, dtype=torch.float64)

    def seed(self) -> Tensor:
        return seeds.draw(self.generator, self.shape[0], self.device)

    def uniforms(self, shape: tuple[int, ...]) -> Tensor:
        layouts = {"values": (shape, torch.float64)}
        return self.launch("uniforms", shape, self.device, {"seed": self.seed()}, layouts)["values"]

    def draw_reference(self, sites: tuple[int, ...]) -> Tensor:
        """On the CPU, and the same at every call."""
        shape, seed = (*sites, self.site.d) if self.site.d else sites, torch.arange(3, device="cpu")
        layout = Layout(shape, sites, seed.device, torch.int64 if self.site.states else torch.float64)
        return self.reference.draw(layout, self.start, seed)

    def sketch(self) -> Any:
        """The data's sketch as sampling would use it for this shape, or None."""
        sketch = self.reference.calibration.sketch()
        fits = sketch is None or sketch.positions in (1, math.prod(self.shape[1:]))
        return sketch if fits or sketch is None else sketch.pooled()


class Call(NamedTuple):
    """A network, and where it is called."""

    network: Network
    x: Tensor
    t: float


def log_density(law: Distribution, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`law.log_prob` in float64, summed to this `shape`. It is −∞ outside the support."""
    like = seeds.sample_from(law, (), torch.tensor(0))
    points = x.to(like)
    inside = law.support.check(points)  # type: ignore[union-attr]
    safe = points.where(inside.reshape(*inside.shape, *[1] * len(law.event_shape)), like)
    values: Tensor = law.log_prob(safe).where(inside, -math.inf)
    return values.reshape(*shape, -1).sum(-1).to(x.device, torch.float64)
