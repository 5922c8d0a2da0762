"""`Model`: the compiled loss and sampler of a process."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime import inputs, seeds
from dmmc.runtime.calibration import Calibration
from dmmc.runtime.inputs import Network, Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.loss import LossCall, draw_times
from dmmc.runtime.sampling import SOLVERS, Backward, time_grid
from dmmc.runtime.seeds import Generators
from dmmc.runtime.source import source


class Model(torch.nn.Module):
    """A process, compiled. It holds no network: `net` is any callable `net(x, t, **net_kwargs)`.

    Times are floats, or tensors of shape [batch]. `mask` is true at the sites being modelled; the others stay
    clean and are not scored. `generator` is a `torch.Generator`, or a list with one per sample.
    """

    objective = "incoming"

    def __init__(self, program: Program, backend: str = "auto", reference: Distribution | None = None) -> None:
        super().__init__()
        self.program, self.site = program, program.site
        self.launch = Launcher(program, backend)
        self._reference, self._calibration = reference, Calibration(self.launch)

    @property
    def predict(self) -> str:
        return self.program.predict

    @property
    def t_min(self) -> float:
        return self.program.t_min

    @property
    def horizon(self) -> float:
        return self.program.horizon

    @property
    def backend(self) -> str:
        return self.launch.backend

    def extra_repr(self) -> str:
        return f"{self.site.space}, predict={self.predict!r}, t_min={self.t_min:g}, backend={self.backend!r}"

    def get_extra_state(self) -> Tensor:
        return self._calibration.state()

    def set_extra_state(self, state: Tensor) -> None:
        self._calibration.load(state)

    def forward(self, net: Network, x0: Any, **options: Any) -> Tensor:
        """The same as `loss`."""
        return self.loss(net, x0, **options)

    def loss(
        self,
        net: Network,
        x0: Any,
        *,
        mask: Any = None,
        t: Any = None,
        xt: Any = None,
        times: Distribution | None = None,
        weight: Callable[[Tensor], Any] | None = None,
        reduction: str = "mean",
        generator: Generators = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        """An unbiased estimate of ∫ weight(t) E[integrand] dt over [t_min, horizon], in nats per site.

        Args:
            t: Fixes the time, and the result is then the integrand there.
            xt: With `t`, fixes the noised data too.
            times: A law to draw t from, which is corrected for.
            weight: A function of t, which changes the objective.
            reduction: "mean" over the modelled sites, "sum", or "none" for a value per site.
        """
        if reduction not in ("mean", "sum", "none"):
            raise Error(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        if (xt is not None and t is None) or (times is not None and t is not None):
            raise Error("xt needs the time t at which it was drawn, and a fixed t leaves nothing for times to draw.")
        if not callable(net) or not (weight is None or callable(weight)):
            raise Error("net must be a callable net(x, t), given before the data, and weight a function of t.")
        x0, shape = self._data(x0, "x0", net)
        mask = inputs.site_mask(mask, shape, x0.device)
        given: dict[str, Any] = {"x0": x0, "mask": mask, "weight": None, "scale": 1.0}
        seed = seeds.draw(generator, shape[0], x0.device) if xt is None else None
        if t is None:
            assert seed is not None
            given["t"], given["weight"] = draw_times(self.launch, shape[0], x0.device, seed, times)
        else:
            given["t"] = inputs.per_sample(t, shape[0], "t")
        if seed is None:
            given["xt"] = inputs.states_like(xt, x0, self.site, "xt")
        else:
            keep_noise = x0.dtype in inputs.HALVES or x0.requires_grad
            given |= self._corrupt(x0, shape, given["t"], mask, seed, keep_noise)

        if weight is not None:
            factor = inputs.per_sample(weight(inputs.network_time(given["t"], x0)), shape[0], "weight(t)")
            given["weight"] = factor if given["weight"] is None else given["weight"] * factor
        if reduction == "mean":
            count = max(1, math.prod(shape)) if mask is None else mask.sum().clamp(min=1).double()
            given["scale"] = 1 / count
        out = net(given["xt"], inputs.network_time(given["t"], x0), **(net_kwargs or {}))
        out = inputs.network_output(out, x0, self.site)
        kernel = "loss_from_noise" if "noise" in given else "loss"
        result = LossCall(self.launch, kernel, shape, given, inputs.working_type(out, x0), reduction != "none")(out)
        if self.training and self._calibration.is_open and self._reference is None:
            self._calibration.observe(x0, shape, mask)
        return result

    @torch.no_grad()
    def sample(
        self,
        net: Network,
        shape: Sequence[int] | int,
        *,
        steps: Any = None,
        solver: str | None = None,
        known: Any = None,
        mask: Any = None,
        generator: Generators = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        progress: bool | None = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        """Samples of this `shape`, from the backward process.

        Args:
            steps: The number of network calls, the final decoding included, or their decreasing times.
            solver: "euler", which repeats `step`.
            known: The values of the sites where `mask` is false.
            device: By default the network's, or else that of `known`; likewise `dtype`.
            progress: Whether to show a progress bar.
        """
        if solver is not None and solver not in SOLVERS:
            raise Error(f"solver={solver!r} is not available. Use one of {', '.join(SOLVERS)}.")
        if not callable(net):
            raise Error(f"net must be a callable net(x, t), not {type(net).__name__}.")
        grid = time_grid(self.program, steps)
        run = self._backward(net, shape, known, mask, device, dtype)
        drawn = seeds.draw(generator, run.shape[0], run.device, (len(grid) + 1,))
        if self._reference is None:
            start = run.start(self._calibration, grid[0], drawn[0], drawn[1])
        else:
            start = run.start_from(self._reference, drawn[0])
        return run.run(net, start, grid, drawn[2:], bool(progress), net_kwargs or {})

    def calibrate(self, x0: Any, *, mask: Any = None) -> Model:
        """Fits the reference law to this data's law at the horizon, in place of any earlier fit."""
        x0, shape = self._data(x0, "x0")
        self._calibration.fit(x0, shape, inputs.site_mask(mask, shape, x0.device))
        return self

    def corrupt(self, x0: Any, t: Any, *, mask: Any = None, generator: Generators = None) -> Tensor:
        """A draw of x_t given x₀."""
        x0, shape = self._data(x0, "x0")
        t, mask = inputs.per_sample(t, shape[0], "t"), inputs.site_mask(mask, shape, x0.device)
        return self._corrupt(x0, shape, t, mask, seeds.draw(generator, shape[0], x0.device), keep_noise=False)["xt"]

    def log_transition(self, xt: Any, x0: Any, t: Any) -> Tensor:
        """log p(x_t | x₀) per site."""
        x0, shape = self._data(x0, "x0")
        xt, t = inputs.states_like(xt, x0, self.site, "xt"), inputs.per_sample(t, shape[0], "t")
        dtype = inputs.working_type(x0, xt, *[t] * (bool(self.site.states) and isinstance(t, Tensor)))  # type: ignore[list-item]
        return self.launch(
            "log_transition", shape, x0.device, {"x0": x0, "xt": xt, "t": t}, {"values": (shape, dtype)}
        )["values"]

    def integrand(self, out: Any, x0: Any, xt: Any, t: Any) -> Tensor:
        """The incoming form per site, constants included, so never negative. It is differentiable in `out`."""
        x0, shape = self._data(x0, "x0")
        out = inputs.network_output(out, x0, self.site)
        given = {
            "x0": x0,
            "xt": inputs.states_like(xt, x0, self.site, "xt"),
            "t": inputs.per_sample(t, shape[0], "t"),
        }
        return LossCall(self.launch, "loss", shape, given, inputs.working_type(out, x0), summed=False)(out)

    def step(self, out: Any, xt: Any, t: Any, s: Any, *, mask: Any = None, generator: Generators = None) -> Tensor:
        """One first-order backward step from t to s < t, given the network's output at t. To s = 0 it decodes."""
        xt, shape = self._data(xt, "xt")
        site, device, batch = self.site, xt.device, shape[0]
        out, mask = inputs.network_output(out, xt, site), inputs.site_mask(mask, shape, device)
        given = {
            "out": out.detach() if site.states and out.requires_grad else out,
            "xt": xt,
            "mask": mask,
            "t": inputs.per_sample(t, batch, "t"),
            "s": inputs.per_sample(s, batch, "s"),
            "seed": seeds.draw(generator, batch, device),
        }
        xs = self.launch("step", shape, device, given, {"xs": (xt.shape, xt.dtype)})["xs"]
        return inputs.within_half_range(xs, site, mask)

    def source(self, backend: str) -> str:
        """The generated noising, loss and step kernels, for "triton", "numba" or "torch"."""
        return source(self.program, backend)

    def _data(self, value: Any, name: str, net: Any = None) -> tuple[Tensor, tuple[int, ...]]:
        x = inputs.states(value, self.site, name, net)
        return x, inputs.site_shape(x.shape, self.site, name)

    def _corrupt(
        self, x0: Tensor, shape: tuple[int, ...], t: Time, mask: Tensor | None, seed: Tensor, keep_noise: bool
    ) -> dict[str, Tensor]:
        """With the noise kept, the loss need not recover it from a rounded x_t."""
        layouts = {"xt": (x0.shape, x0.dtype)}
        if keep_noise:
            layouts["noise"] = x0.shape, inputs.working_type(x0)
        drawn = self.launch("corrupt", shape, x0.device, {"x0": x0, "mask": mask, "t": t, "seed": seed}, layouts)
        inputs.within_half_range(drawn["xt"], self.site, mask)
        return drawn

    def _backward(self, net: Network, shape: Any, known: Any, mask: Any, device: Any, dtype: Any) -> Backward:
        try:
            shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            raise Error(f"shape must be a tuple of integers, such as (1000, 2), not {shape!r}.") from None
        if min(shape, default=0) < 0:
            raise Error(f"shape must not be negative, but is {shape}.")
        sites = inputs.site_shape(shape, self.site, "shape")
        if (known is None) != (mask is None):
            raise Error("known and mask go together: sites where mask is false take their values from known.")
        places: list[tuple[Any, Any]] = [(device, dtype), inputs.placement(net)]
        if known is not None:
            known = inputs.broadcast(inputs.states(known, self.site, "known", net), shape, "known")
            places.append((known.device, known.dtype))
        places.append((torch.get_default_device(), torch.get_default_dtype()))
        device, found = (
            next(choice for choice in choices if choice is not None) for choices in zip(*places, strict=True)
        )
        if self.site.states:
            # A float dtype describes the network; tokens stay integers.
            found = dtype if dtype == torch.int32 else torch.int64
        elif found not in inputs.FLOATS:
            raise Error(f"dtype must be float32, float64, bfloat16 or float16 on {self.site.space}, not {found}.")
        device = torch.empty(0, device=device).device
        return Backward(self.launch, shape, sites, device, found, known, inputs.site_mask(mask, sites, device))
