"""`Model`: the compiled loss and sampler of a process."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.errors import Error
from dmmc.ir.program import Pace, Program
from dmmc.runtime import faults, inputs, seeds, tracing
from dmmc.runtime.auxiliary import Auxiliary
from dmmc.runtime.grids import USUAL_SITES, time_grid, widened
from dmmc.runtime.inputs import Time
from dmmc.runtime.launch import Launcher
from dmmc.runtime.layout import checked_shape
from dmmc.runtime.likelihood import bound, budget, flow
from dmmc.runtime.likelihood.evaluation import Evaluation
from dmmc.runtime.likelihood.part import Piece
from dmmc.runtime.likelihood.report import ErrorBudget
from dmmc.runtime.loss import check_loss_options, draw_times, weighted
from dmmc.runtime.network import Network
from dmmc.runtime.objectives import Estimate, scored
from dmmc.runtime.reference import Reference
from dmmc.runtime.sampling import Part, Request, Walk
from dmmc.runtime.seeds import Generators
from dmmc.runtime.sketch import Mixture
from dmmc.runtime.solvers import available
from dmmc.runtime.source import source
from dmmc.runtime.steering import Steering
from dmmc.runtime.stepping import Stepper


class Model(torch.nn.Module):
    """A process, compiled. It holds no network: `net` is any callable `net(x, t, **net_kwargs)`.

    Times are floats, or tensors of shape [batch]. `mask` is true at the sites being modelled; the others stay
    clean and are not scored. `generator` is a `torch.Generator`, or a list with one per sample.
    """

    def __init__(
        self,
        program: Program,
        backend: str = "auto",
        reference: Distribution | None = None,
        auxiliary: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.program, self.site = program, program.site
        self.arguments = {"program": program, "reference": reference, "auxiliary": auxiliary}  # what an export stores
        self.launch = Launcher(program, backend)
        self._auxiliary = Auxiliary(self.site, auxiliary or {})
        self.data_site = self._auxiliary.data_site
        self._reference = Reference(self.launch, reference)

    @property
    def predict(self) -> str:
        return self.program.predict

    @property
    def objective(self) -> str:
        return self.program.objective

    @property
    def t_min(self) -> float:
        return self.program.t_min

    @property
    def horizon(self) -> float:
        return self.program.horizon

    @property
    def backend(self) -> str:
        return self.launch.backend

    @property
    def has_density(self) -> bool:
        """Whether `log_transition` and `integrand` apply."""
        return "log_transition" in self.program.kernels and not self._auxiliary.is_drawn

    @property
    def solvers(self) -> Any:
        """The names of the solvers that apply, the default first."""
        return sorted(available(self.program), key=lambda name: name != self.program.solver)

    def extra_repr(self) -> str:
        return f"{self.site.space}, predict={self.predict!r}, t_min={self.t_min:g}, backend={self.backend!r}"

    def get_extra_state(self) -> Tensor:
        return self._reference.calibration.state()

    def set_extra_state(self, state: Tensor) -> None:
        self._reference.calibration.load(state)

    def forward(self, net: Callable[..., Any], x0: Any, **options: Any) -> Tensor:
        """The same as `loss`."""
        return self.loss(net, x0, **options)

    def loss(
        self,
        net: Callable[..., Any],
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
        check_loss_options(reduction, t, xt, times, weight)
        network = Network(net, self.site, net_kwargs)
        x0, shape = self.start(x0, generator, net)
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
            hard_to_recover = x0.dtype in inputs.HALVES or x0.requires_grad or self.program.coupling is not None
            keep_noise = "loss_from_noise" in self.program.kernels and hard_to_recover
            given |= self._corrupt(x0, shape, given["t"], mask, seed, keep_noise)

        given["weight"] = weighted(given["weight"], weight, given["t"], x0)
        if reduction == "mean":
            count = max(1, math.prod(shape)) if mask is None else mask.sum().clamp(min=1).double()
            given["scale"] = 1 / count
        result = Estimate(self.launch, network, shape, given, generator, summed=reduction != "none")()
        if self._reference.law is None:
            self._reference.calibration.observe(x0, shape, mask, net, self.training, result)
        return result

    @tracing.untraced
    def sample(
        self,
        net: Callable[..., Any],
        shape: Any,
        *,
        steps: Any = None,
        solver: Any = None,
        known: Any = None,
        mask: Any = None,
        generator: Generators = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        progress: bool | None = None,
        net_kwargs: dict[str, Any] | None = None,
        **steering: Any,
    ) -> Any:
        """Samples of this `shape`, from the backward process.

        Args:
            steps: The number of network calls, the final decoding included, or their decreasing times.
            solver: One of `solvers`. By default the first, which is the best stochastic one.
            known: The values of the sites where `mask` is false.
            device: By default the network's, or else that of `known`; likewise `dtype`.
            progress: Whether to show a progress bar.
            steering: `corrector`, `inpaint`, `guidance` and `unconditional`, `potential`, `temperature`, `top_p`,
                `top_k`, `start` and `start_time`, `ignores_time`.
        """
        given = (steps, solver, known, mask, generator, device, dtype, progress, net_kwargs)
        with torch.no_grad():
            walk = self._walk(Request(net, shape, Steering.of(steering), *given))
            collections.deque(walk, maxlen=0)
            faults.wait_for_checks()
            return self._data_of(walk)

    @torch.no_grad()
    def trajectory(self, net: Callable[..., Any], shape: Any, **options: Any) -> Iterator[tuple[Any, Any]]:
        """Yields (t, x) from the first state to the samples, at t = 0. It takes the options of `sample`."""
        named = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
        walk = self._walk(Request(net, shape, Steering.of(options), **named))
        for t in walk:
            if isinstance(t, float) and t == 0:
                faults.wait_for_checks()
            yield t, self._data_of(walk)

    def part(self, request: Request, pace: Pace, grid: list[float]) -> Part:
        """The start of `sample`, for a model that takes its steps beside others'."""
        return Part(self._reference, self._auxiliary, request, pace, grid)

    def _walk(self, request: Request) -> Walk:
        pace = self.pace(request.shape)
        part = self.part(request, pace, time_grid(pace, self.horizon, request.steps, request.steering.start_time))
        return Walk({None: part}, lambda net, kwargs: {None: Network(net, self.site, kwargs, part.dtype)}, request)

    def _data_of(self, walk: Walk) -> Any:
        return walk.parts[None].data()

    def times(self, steps: Any = None, shape: Any = None) -> list[float]:
        """The falling times that `sample` steps through for this `shape`, down to 0. They also suit `step`."""
        return time_grid(self.pace(shape), self.horizon, steps)

    def pace(self, shape: Any = None) -> Pace:
        """How steps are spread over time, for samples of this shape."""
        return widened(self.program.pace, [(self.program.pace, self.loudness(shape))])

    def loudness(self, shape: Any) -> float:
        """The largest size that a sample of this shape can have in one direction, in the law's own coordinate."""
        sites = USUAL_SITES
        if shape is not None:
            sites = math.prod(inputs.site_shape(checked_shape(shape), self.data_site, "shape")[1:])
        sketch = self._reference.calibration.sketch() if self.program.pace.ratios else None
        return math.sqrt(sites) * max(1.0, sketch.deviation() if isinstance(sketch, Mixture) else 0.0)

    def memory(self) -> float:
        """How far a site's law at the horizon is from the uncalibrated reference, in total variation."""
        return self._reference.memory(self.times(1)[0])

    def calibrate(self, x0: Any, *, mask: Any = None) -> Model:
        """Fits the reference law to this data's law at the horizon, in place of any earlier fit."""
        x0, shape = self.start(x0, torch.Generator().manual_seed(0))
        self._reference.calibration.fit(x0, shape, inputs.site_mask(mask, shape, x0.device))
        return self

    def corrupt(self, x0: Any, t: Any, *, mask: Any = None, generator: Generators = None) -> Tensor:
        """A draw of x_t given x₀."""
        x0, shape = self.start(x0, generator)
        t, mask = inputs.per_sample(t, shape[0], "t"), inputs.site_mask(mask, shape, x0.device)
        return self._corrupt(x0, shape, t, mask, seeds.draw(generator, shape[0], x0.device), keep_noise=False)["xt"]

    def log_transition(self, xt: Any, x0: Any, t: Any) -> Tensor:
        """log p(x_t | x₀) per site."""
        self._require_density("log_transition", "log_transition")
        x0, shape = self.start(x0)
        xt, t = inputs.states_like(xt, x0, self.site, "xt"), inputs.per_sample(t, shape[0], "t")
        dtype = inputs.working_type(x0, xt, *([t] if self.site.states and isinstance(t, Tensor) else []))
        given = {"x0": x0, "xt": xt, "t": t}
        return self.launch("log_transition", shape, x0.device, given, {"values": (shape, dtype)})["values"]

    def integrand(self, out: Any, x0: Any, xt: Any, t: Any) -> Tensor:
        """The incoming form per site, constants included, so never negative. It is differentiable in `out`.

        With predict="potential", `out` is the network itself.
        """
        self._require_density("integrand", "loss")
        x0, shape = self.start(x0)
        xt, t = inputs.states_like(xt, x0, self.site, "xt"), inputs.per_sample(t, shape[0], "t")
        if self.predict == "potential":
            out = Stepper(self.launch, self._reference, shape, None).derived_output(self._potential(out), xt, t)
        out, given = inputs.network_output(out, x0, self.site), {"x0": x0, "xt": xt, "t": t}
        return scored(self.launch, "loss", shape, out, given, summed=False, data=x0)

    def step(self, out: Any, xt: Any, t: Any, s: Any, *, mask: Any = None, generator: Generators = None) -> Tensor:
        """One first-order backward step from t to s < t, given the network's output at t. To s = 0 it decodes.

        With predict="potential", `out` is the network itself, since one value of a potential says nothing.
        """
        xt = inputs.states(xt, self.site, "xt")
        shape = inputs.site_shape(xt.shape, self.site, "xt")
        site, batch = self.site, shape[0]
        stepper = Stepper(self.launch, self._reference, shape, inputs.site_mask(mask, shape, xt.device))
        t, s = inputs.per_sample(t, batch, "t"), inputs.per_sample(s, batch, "s")
        x = xt.to(inputs.state_type(xt.dtype, site)) if xt.dtype in inputs.HALVES else xt
        seed = seeds.draw(generator, batch, xt.device)
        if self.program.predict == "potential":
            with torch.no_grad():
                xs = stepper.with_network(self._potential(out, xt.dtype), x.contiguous(), t, s, seed)
        else:
            out = inputs.network_output(out, xt, site)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not site.states):
                xs = stepper.with_output(out, x, t, s, seed)
        return xs if x is xt else inputs.narrowed(xs, xt.dtype, site)

    def nll(
        self,
        net: Callable[..., Any],
        x0: Any,
        *,
        draws: int = 64,
        levels: Any = None,
        span: Any = None,
        mask: Any = None,
        generator: Generators = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> bound.Bound:
        """An upper bound on −log q(x₀), in nats per sample, with `.standard_error`, `.bits_per_dim` and `.perplexity`.

        Args:
            draws: At how many times the network is called on each sample.
            levels: Dequantises integers from 0 to `levels` − 1, and bounds their probability.
            span: The range (low, high) that the levels were spread over in training; by default a bounded space's.
        """
        return bound.nll(Evaluation(self, net, x0, mask, generator, net_kwargs, levels, span), draws)

    def log_prob(
        self,
        net: Callable[..., Any],
        x0: Any,
        *,
        probes: int | None = None,
        tolerance: float | None = None,
        generator: Generators = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        """A diffusion's probability-flow log density, per sample. It is differentiable in x₀ and in the network.

        Args:
            probes: How many random vectors estimate the divergence. By default it is exact up to 64 numbers.
            tolerance: The error allowed in each step of the flow.
        """
        return flow.log_prob(Evaluation(self, net, x0, None, generator, net_kwargs), probes, tolerance)

    def error_budget(
        self,
        net: Callable[..., Any],
        x0: Any,
        *,
        steps: Any,
        entropy: float | None = None,
        draws: int = 64,
        mask: Any = None,
        generator: Generators = None,
        net_kwargs: dict[str, Any] | None = None,
    ) -> ErrorBudget:
        """The truncation, estimation and numerical error of `sample(steps=steps, solver="euler")`, in nats per sample.

        Args:
            entropy: The data's, in nats per sample. Without it the estimation error is known up to that constant.
            draws: The least number of times at which each sample is scored. Every step has at least one.
        """
        return budget.error_budget(Evaluation(self, net, x0, mask, generator, net_kwargs, steps=steps), entropy, draws)

    def pieces(self, x0: Any, mask: Any) -> dict[str, Piece]:
        """By part, what a likelihood needs of the process and its data."""
        return {"": Piece(self.launch, self._reference, self._auxiliary, x0, mask)}

    def members(self, net: Any, state: dict[str, Tensor]) -> Mapping[str, Any]:
        """By part, the network as a function of that part alone, with the others at `state`."""
        return {"": net}

    def source(self, backend: str) -> str:
        """The generated noising, loss and step kernels, for "triton", "numba" or "torch"."""
        return source(self.program, backend)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a package that runs without dmmc, whose `model` has these calls and this calibration."""
        from dmmc.runtime.export.package import export  # which imports this module

        return export(self, folder)

    def start(self, x0: Any, generator: Generators = None, net: Any = None) -> tuple[Tensor, tuple[int, ...]]:
        """The state at time 0 for this data, with any auxiliary coordinates, and the shape of its sites."""
        x = inputs.states(x0, self.data_site, "x0", net)
        shape = inputs.site_shape(x.shape, self.data_site, "x0")
        return self._auxiliary.completed(x, generator), shape

    def _corrupt(
        self, x0: Tensor, shape: tuple[int, ...], t: Time, mask: Tensor | None, seed: Tensor, keep_noise: bool
    ) -> dict[str, Tensor]:
        """With the noise kept, the loss need not recover it from a rounded x_t."""
        layouts = {"xt": (x0.shape, inputs.state_type(x0.dtype, self.site))}
        if keep_noise:
            layouts["noise"] = x0.shape, inputs.working_type(x0)
        drawn = self.launch("corrupt", shape, x0.device, {"x0": x0, "mask": mask, "t": t, "seed": seed}, layouts)
        return drawn | {"xt": inputs.narrowed(drawn["xt"], x0.dtype, self.site)}

    def _potential(self, net: Any, dtype: torch.dtype | None = None) -> Network:
        if not callable(net):
            raise Error(
                "With predict='potential', pass the network itself in place of its output: dmmc needs the "
                "potential's gradient, or its values at other states."
            )
        return Network(net, self.site, None, dtype)

    def _require_density(self, call: str, kernel: str) -> None:
        if not self.has_density or kernel not in self.program.kernels:
            raise Error(
                f"{call} needs a transition density, and none is known for this process. model.corrupt draws from "
                "its law, and model.loss(net, x0, t=t, xt=xt, reduction='none') gives its own integrand."
            )
