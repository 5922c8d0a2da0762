"""`ProductModel`: several processes with one network, one clock and one loss."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Pace, Program
from dmmc.runtime import inputs, seeds
from dmmc.runtime.grids import time_grid, widened
from dmmc.runtime.likelihood.part import Piece
from dmmc.runtime.loss import check_loss_options, draw_times, weighted
from dmmc.runtime.model import Model
from dmmc.runtime.network import Member, Network
from dmmc.runtime.sampling import Part, Request, Walk
from dmmc.runtime.seeds import Generators

Tensors = dict[str, Tensor]


class _Joint:
    """The network at one state of all the parts. The parts that ask for just that output share one call."""

    def __init__(self, net: Any, state: Tensors, narrow: Callable[[str, Tensor], Tensor] = lambda _, x: x) -> None:
        if not callable(net):
            raise Error(f"net must be a callable net(x, t), given before the data, not {type(net).__name__}.")
        self.net, self.state, self.narrow = net, state, narrow
        self.outputs: Any = None

    def __call__(self, state: Tensors, t: Tensor, kwargs: dict[str, Any]) -> Any:
        return self.net({name: self.narrow(name, x) for name, x in state.items()}, t, **kwargs)


class _Member(Member):
    def __init__(self, joint: _Joint, name: str, rows: slice | None = None, copies: int = 1) -> None:
        self._joint, self._name, self._rows, self._copies = joint, name, rows, copies
        self.__wrapped__ = joint.net

    def enlarged(self, rows: slice, copies: int) -> _Member:
        return _Member(self._joint, self._name, rows, copies)

    def __call__(self, x: Tensor, t: Tensor, /, **kwargs: Any) -> Any:
        joint, name, state = self._joint, self._name, self._joint.state
        if x is state[name]:
            out = joint.outputs = joint(state, t, kwargs) if joint.outputs is None else joint.outputs
        elif self._rows is None:
            # A tensor made in inference mode cannot take part in a derivative.
            out = joint({key: v.clone() if v.is_inference() else v for key, v in state.items()} | {name: x}, t, kwargs)
        else:
            others = {key: v[self._rows].repeat_interleave(self._copies, 0) for key, v in state.items()}
            out = joint(others | {name: x}, t, kwargs)
        if isinstance(out, Tensor) and out.shape == x.shape[:1]:
            return out
        if not (isinstance(out, Mapping) and name in out):
            raise Error(f"The network must return a dict with the entries {', '.join(state)}, but has none for {name}.")
        return out[name]


class ProductModel(Model):
    """Its calls are those of `Model`, with a dict in place of each tensor, shape, mask and choice of `predict`.

    The network takes a dict and returns one. If every part predicts a potential, it may return one tensor for all.
    """

    def __init__(self, clock: Program, parts: Mapping[str, Model], backend: str) -> None:
        super().__init__(clock, backend)
        self.parts = dict(parts)
        for name, part in parts.items():
            # Any text may name a part, and a module's name has rules.
            self.add_module(f"part_{name.encode().hex()}", part)

    @property
    def predict(self) -> Any:
        return {name: part.predict for name, part in self.parts.items()}

    @property
    def objective(self) -> Any:
        return {name: part.objective for name, part in self.parts.items()}

    @property
    def has_density(self) -> bool:
        return all(part.has_density for part in self.parts.values())

    @property
    def solvers(self) -> Any:
        return {name: part.solvers for name, part in self.parts.items()}

    def extra_repr(self) -> str:
        return f"Product({', '.join(self.parts)}), t_min={self.t_min:g}"

    def loss(
        self,
        net: Callable[..., Any],
        x0: Any,
        *,
        mask: Any = None,
        t: Any = None,
        xt: Any = None,
        times: Any = None,
        weight: Callable[[Tensor], Any] | None = None,
        reduction: str = "mean",
        generator: Generators = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """The parts' losses added up. "mean" is over the modelled sites of all parts, and "none" gives a dict."""
        check_loss_options(reduction, t, xt, times, weight)
        data, masks = self._batch(x0, "x0", net), self._split(mask, "mask", optional=True)
        first, factor = next(iter(data.values())), None
        if t is None:
            seed = seeds.draw(generator, len(first), first.device)
            t, factor = draw_times(self.launch, len(first), first.device, seed, times)
        t = inputs.per_sample(t, len(first), "t")
        factor = weighted(factor, weight, t, first)
        state = self.corrupt(data, t, mask=masks, generator=generator) if xt is None else self._batch(xt, "xt", net)
        if reduction == "mean":
            count: Any = torch.zeros((), dtype=torch.float64, device=first.device)
            for name, part in self.parts.items():
                shape = inputs.site_shape(data[name].shape, part.data_site, name)
                own = inputs.site_mask(masks[name], shape, first.device)
                count = count + (math.prod(shape) if own is None else own.sum())
            factor = (1.0 if factor is None else factor) / count.clamp(min=1)
        joint = _Joint(net, state)
        options: dict[str, Any] = {"t": t, "generator": generator, "net_kwargs": net_kwargs}
        options |= {"weight": None if factor is None else lambda _: factor}
        options |= {"reduction": "none" if reduction == "none" else "sum"}
        values = self._each(
            lambda n, part: part.loss(_Member(joint, n), data[n], mask=masks[n], xt=state[n], **options)
        )
        return values if reduction == "none" else sum(values.values())

    def _walk(self, request: Request) -> Walk:
        """A part in `known` that has no entry in `mask` is held wholly at its value."""
        steering, pace = request.steering, self.pace(self._split(request.shape, "shape"))
        grid = time_grid(pace, self.horizon, request.steps, steering.start_time)
        own = {name: self._split(getattr(request, name), name, optional=True) for name in ("shape", "known", "mask")}
        own["mask"] = {n: False if v is None and own["known"][n] is not None else v for n, v in own["mask"].items()}
        by_part = request.solver is None or isinstance(request.solver, Mapping)
        own["solver"] = (
            self._split(request.solver, "solver", optional=True)
            if by_part
            else dict.fromkeys(self.parts, request.solver)
        )
        starts = self._split(steering.start, "start", optional=steering.start is None)

        def begun(name: str, model: Model) -> Part:
            changed = {argument: values[name] for argument, values in own.items()}
            asked = replace(request, steering=replace(steering, start=starts[name]), **changed)
            part = model.part(asked, model.pace(asked.shape), grid)
            if not part.solver.follows_grid:
                raise Error(f"solver={asked.solver!r} finds its own times, which the other parts cannot share.")
            return part

        def views(net: Any, kwargs: dict[str, Any]) -> dict[str, Network]:
            joint = _Joint(net, {name: part.x for name, part in parts.items()}, lambda n, x: parts[n].narrowed(x))
            return {name: Network(_Member(joint, name), model.site, kwargs) for name, model in self.parts.items()}

        parts = self._each(begun)
        self._require_one_batch({name: part.x for name, part in parts.items()}, "shape")
        return Walk(parts, views, request)

    def _data_of(self, walk: Walk) -> Any:
        return {name: part.data() for name, part in walk.parts.items()}

    def pace(self, shape: Any = None) -> Pace:
        shapes = self._split(shape, "shape", optional=shape is None)
        sizes = self._each(lambda name, part: part.loudness(shapes[name]))
        return widened(self.program.pace, [(part.program.pace, sizes[name]) for name, part in self.parts.items()])

    def memory(self) -> float:
        return max(part.memory() for part in self.parts.values())

    def calibrate(self, x0: Any, *, mask: Any = None) -> Model:
        data, masks = self._split(x0, "x0"), self._split(mask, "mask", optional=True)
        # Trying each on a copy first leaves all as they were if one part's data is refused.
        fitted = self._each(lambda n, part: copy.deepcopy(part).calibrate(data[n], mask=masks[n]).get_extra_state())
        self._each(lambda name, part: part.set_extra_state(fitted[name]))
        return self

    def corrupt(self, x0: Any, t: Any, *, mask: Any = None, generator: Generators = None) -> Any:
        data, masks = self._batch(x0, "x0"), self._split(mask, "mask", optional=True)
        return self._each(lambda name, part: part.corrupt(data[name], t, mask=masks[name], generator=generator))

    def log_transition(self, xt: Any, x0: Any, t: Any) -> Any:
        state, data = self._split(xt, "xt"), self._split(x0, "x0")
        return self._each(lambda name, part: part.log_transition(state[name], data[name], t))

    def integrand(self, out: Any, x0: Any, xt: Any, t: Any) -> Any:
        state, data = self._batch(xt, "xt"), self._split(x0, "x0")
        outs = self._outputs(out, state, t)
        return self._each(lambda name, part: part.integrand(outs[name], data[name], state[name], t))

    def step(self, out: Any, xt: Any, t: Any, s: Any, *, mask: Any = None, generator: Generators = None) -> Any:
        """`out` is the network's dict of outputs, or the network itself."""
        state, masks = self._batch(xt, "xt"), self._split(mask, "mask", optional=True)
        outs = self._outputs(out, state, t)
        return self._each(lambda n, part: part.step(outs[n], state[n], t, s, mask=masks[n], generator=generator))

    def pieces(self, x0: Any, mask: Any) -> dict[str, Piece]:
        data, masks = self._split(x0, "x0"), self._split(mask, "mask", optional=True)
        return {name: part.pieces(data[name], masks[name])[""] for name, part in self.parts.items()}

    def members(self, net: Any, state: Tensors) -> Mapping[str, Any]:
        joint = _Joint(net, state)
        return {name: _Member(joint, name) for name in self.parts}

    def source(self, backend: str) -> str:
        return "\n\n".join(f"# The part {name!a}\n{part.source(backend)}" for name, part in self.parts.items())

    def _outputs(self, out: Any, state: Tensors, t: Any) -> dict[str, Any]:
        if isinstance(out, Mapping) or not callable(out):
            return self._split(out, "out")
        joint, found = _Joint(out, state), {}
        for name, part in self.parts.items():
            member, time = _Member(joint, name), inputs.per_sample(t, len(state[name]), "t")
            direct = part.predict != "potential"
            found[name] = Network(member, part.site, None).output(state[name], time) if direct else member
        return found

    def _each(self, call: Callable[[str, Model], Any]) -> dict[str, Any]:
        results = {}
        for name, part in self.parts.items():
            try:
                results[name] = call(name, part)
            except Error as error:
                raise Error(f"In the part {name!r}: {error}") from None
        return results

    def _split(self, value: Any, argument: str, optional: bool = False) -> dict[str, Any]:
        value = {} if optional and value is None else value
        names = set(value) if isinstance(value, Mapping) else None
        if names is None or names - set(self.parts) or (not optional and names != set(self.parts)):
            given = type(value).__name__ if names is None else f"one with {', '.join(map(str, value))}"
            raise Error(f"{argument} must be a dict with the entries {', '.join(self.parts)}, not {given}.")
        return {name: value.get(name) for name in self.parts}

    def _batch(self, value: Any, argument: str, net: Any = None) -> Tensors:
        given = self._split(value, argument)
        tensors = self._each(lambda name, part: inputs.states(given[name], part.site, argument, net))
        self._require_one_batch(tensors, argument)
        return tensors

    def _require_one_batch(self, tensors: Tensors, argument: str) -> None:
        if len({x.shape[:1] for x in tensors.values()} - {()}) != 1 or not all(x.ndim for x in tensors.values()):
            listed = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
            raise Error(f"The entries of {argument} must share their first axis, the batch, but are {listed}.")
