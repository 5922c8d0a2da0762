"""The backward process under way: the state of each part, and the loop over steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Pace
from dmmc.runtime import inputs, seeds, solvers
from dmmc.runtime.auxiliary import Auxiliary
from dmmc.runtime.layout import layout_of
from dmmc.runtime.network import Network
from dmmc.runtime.reference import MOST_MEMORY, Reference
from dmmc.runtime.seeds import Generators
from dmmc.runtime.solvers.masking import is_masking
from dmmc.runtime.steering import Remembering, Steered, Steering, copying, has_token_logits
from dmmc.runtime.stepping import Stepper

# Under a potential, the first state is picked from this many draws of the reference.
_STARTS = 64


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.sample`."""

    net: Any
    shape: Any
    steering: Steering
    steps: Any = None
    solver: Any = None
    known: Any = None
    mask: Any = None
    generator: Generators = None
    device: Any = None
    dtype: Any = None
    progress: bool | None = None
    net_kwargs: dict[str, Any] | None = None


class Part:
    """One process's state. `x` keeps float32 or better, since half precision would round steps away."""

    def __init__(
        self, reference: Reference, auxiliary: Auxiliary, request: Request, pace: Pace, grid: list[float]
    ) -> None:
        self._reference, self._auxiliary, self._generator = reference, auxiliary, request.generator
        self.program = program = reference.launcher.program
        given = (request.shape, request.known, request.mask, request.device, request.dtype)
        layout = layout_of(auxiliary.data_site, request.net, *given)
        if auxiliary.data_site != program.site:
            known = None if layout.known is None else auxiliary.completed(layout.known, request.generator)
            layout = layout._replace(shape=(*layout.sites, program.site.d or 1), known=known)
        wide = torch.promote_types(layout.dtype, torch.float32) if layout.dtype.is_floating_point else torch.int64
        self.dtype, self._layout = layout.dtype, layout._replace(dtype=wide)
        self.stepper = Stepper(reference.launcher, reference, layout.sites, layout.mask)

        name, steering = program.solver if request.solver is None else request.solver, request.steering
        self.solver = solvers.chosen(name, program)(name, self.stepper, grid, pace)
        if steering.corrector and "forward" not in program.kernels:
            raise Error("corrector needs a forward step between two times, which continuous jumps do not have.")
        if not self.solver.follows_grid and (steering.corrector or request.steps is not None):
            raise Error(f"solver={name!r} finds its own times, one per site, so it takes no steps and no corrector.")
        # Masking's network has seen clean sites beside masked ones, and tells their exact conditional law.
        self._inpaints = steering.inpaint and layout.mask is not None and not is_masking(program)
        self.x = self.drawn() if steering.start is None else self._given(steering.start)

    def seeds(self, *shape: int) -> Tensor:
        return seeds.draw(self._generator, self._layout.shape[0], self._layout.device, shape)

    def drawn(self) -> Tensor:
        return self._reference.draw(self._layout, self.solver.grid[0], self.seeds(3))

    def remembers_start(self) -> bool:
        return self._reference.memory(self.solver.grid[0]) > MOST_MEMORY

    def _given(self, start: Any) -> Tensor:
        layout = self._layout
        start = inputs.tensor(start, "start", layout.dtype if layout.dtype.is_floating_point else None)
        x = inputs.broadcast(inputs.states(start, self.program.site, "start"), layout.shape, "start")
        return layout.with_known(x.to(layout.device, layout.dtype)).contiguous()

    def show_known(self, t: float) -> None:
        """For a network that has never seen clean sites, the known ones get the noise of this time."""
        if self._inpaints and (layout := self._layout).mask is not None:
            given = {"x0": layout.with_known(self.x), "mask": ~layout.mask, "t": t, "seed": self.seeds()}
            layouts = {"xt": (layout.shape, layout.dtype)}
            self.x = self.stepper.launcher("corrupt", layout.sites, layout.device, given, layouts)["xt"]

    def narrowed(self, x: Tensor) -> Tensor:
        """A state as the network takes it."""
        return inputs.narrowed(x, self.dtype, self.program.site) if x.is_floating_point() else x

    def data(self) -> Tensor:
        return self._auxiliary.data_of(
            inputs.narrowed(
                self._layout.with_known(self.x) if self._inpaints else self.x, self.dtype, self.program.site
            )
        )

    def check_decoded(self) -> None:
        reserved, mask = self.program.site.reserved, self.stepper.mask
        if reserved and torch.isin(self.x if mask is None else self.x[mask], self.x.new_tensor(reserved)).any():
            raise Error("The first state holds a reserved state that no jump leads to, so no step can leave it.")


# Given a callable and its arguments, the `Network` that each part sees at the parts' present states.
Views = Callable[[Callable[..., Any], dict[str, Any]], Mapping[Any, Network]]


class Walk:
    """Steps all `parts` from the same states with the same call, which for a product is Lie's splitting.

    A solver's order comes from earlier calls, which saw every part move, so it carries over to the product.
    """

    def __init__(self, parts: Mapping[Any, Part], views: Views, request: Request) -> None:
        self.parts, self._views, self._request, self._steering = parts, views, request, request.steering
        self._first = next(iter(parts.values()))
        if self._steering.sharpens and not any(has_token_logits(part.program) for part in parts.values()):
            raise Error("temperature, top_p and top_k act on logits of the data: a Finite space and predict='data'.")
        if self._steering.inpaint and all(part.stepper.mask is None for part in parts.values()):
            raise Error("inpaint needs known and mask: sites where mask is false take their values from known.")
        net, timeless = request.net, self._steering.ignores_time
        timeless = callable(net) and (getattr(net, "ignores_time", False) if timeless is None else timeless)
        calls = self._steering.calls(request.net_kwargs)
        if len(calls) > 1 and callable(net):
            net = copying(net)
        self._calls = [(weight, Remembering(net) if timeless else net, kwargs) for weight, kwargs in calls]

    def __iter__(self) -> Iterator[float | Tensor]:
        """Yields the time of the parts' states, before the first step and after each."""
        steering, first = self._steering, self._first
        if steering.potential and steering.start is None and any(p.remembers_start() for p in self.parts.values()):
            self._tilt_start()
        count, grid = first.solver.count(first.x), first.solver.grid
        drawn = {name: part.seeds(count).unbind() for name, part in self.parts.items()}
        yield first.solver.time(0)
        for step in _counted(count, bool(self._request.progress)):
            for name, network in self._networks(first.solver.time(step)).items():
                part = self.parts[name]
                part.x = part.solver.advance(network, part.x, step, drawn[name][step])
            for _ in range(steering.corrector * (step + 1 < count)):
                self._correct(grid[step], grid[step + 1])
            if step + 1 < count:
                yield first.solver.time(step + 1)
        for part in self.parts.values():
            part.check_decoded()
        yield 0.0

    def _correct(self, t: float, s: float) -> None:
        """Forward and back again. The two generators add up to one that keeps the marginal, as Langevin's does."""
        for part in self.parts.values():
            part.x = part.stepper.forward(part.x, t, s, part.seeds())
        for name, network in self._networks(t).items():
            part = self.parts[name]
            part.x = part.stepper.with_network(network, part.x, t, s, part.seeds())

    def _networks(self, t: Any) -> Mapping[Any, Network]:
        steering = self._steering
        for part in self.parts.values():
            part.show_known(t)
        views = [(weight, self._views(net, kwargs)) for weight, net, kwargs in self._calls]
        if len(views) == 1 and not (steering.potential or steering.sharpens):
            return views[0][1]
        guides, networks = self._views(steering.potential, {}) if steering.potential else {}, {}
        for name, part in self.parts.items():
            terms = [(weight, view[name]) for weight, view in views]
            if part.program.predict == "potential":
                terms += [(1.0, guides[name])] if guides else []
            else:
                part.stepper.guide = guides.get(name)
            sharpens = steering.sharpens and has_token_logits(part.program)
            networks[name] = Steered(terms, steering if sharpens else None) if sharpens or terms[1:] else terms[0][1]
        return networks

    def _tilt_start(self) -> None:
        """The Doob transform starts from q₀h, and where the start is remembered h is not yet flat."""
        first, parts = self._first, self.parts
        assert self._steering.potential is not None
        kept, best, batch = {name: part.x for name, part in parts.items()}, None, first.x.shape[:1]
        for _ in range(_STARTS):
            for part in parts.values():
                part.x = part.drawn()
            guide = next(iter(self._views(self._steering.potential, {}).values()))
            layouts = {"values": (batch, torch.float64)}
            uniform = first.stepper.launcher("uniforms", batch, first.x.device, {"seed": first.seeds()}, layouts)
            merit = guide.potential(first.x, first.solver.grid[0]) - (-uniform["values"].log()).log()  # Gumbel's trick
            better = merit >= (best := merit if best is None else best.maximum(merit))
            kept = {n: p.x.where(better.view(-1, *[1] * (p.x.ndim - 1)), kept[n]) for n, p in parts.items()}
        for name, part in parts.items():
            part.x = kept[name]


def _counted(steps: int, progress: bool) -> Any:
    if not progress:
        return range(steps)
    from tqdm.auto import tqdm  # an export runs without it

    return tqdm(range(steps), desc="sampling")
