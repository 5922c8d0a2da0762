"""Runs the calls of a wide Gaussian law: a kernel per coordinate, then matrix products, and a kernel back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dmmc.ir.program import Program
from dmmc.runtime.backends import Layouts
from dmmc.runtime.operators import Diagonal
from dmmc.runtime.wide_law import Moments, WideLaw, as_float64

Values = dict[str, Any]
Map = Callable[[Tensor], Tensor]

_MOST_GROUPS, _LEAST_GROUPED = 16, 32
_ENTRIES_PER_CHUNK = 2**21
_PER_SAMPLE = ("t", "s", "weight", "weight_0", "weight_1", "weight_2")
_PER_COORDINATE = ("out", "origin", "noise", "probe", "mean", "deviation", "correction", "tilt", "past_1", "past_2")
_GEOMETRY = ("stretch", "stretch_slope")
# What each call takes from the kernel of its own name.
_STAGES = {
    "natural": ("origin",),
    "corrupt": ("origin", "noise"),
    "start": ("noise",),
    "loss": ("origin", "state"),
    "loss_from_noise": ("origin",),
    "motion_loss": ("state", *_GEOMETRY, "stretch_curve"),
    "log_transition": ("origin", "state", "stretch"),
    "conditioning": ("state",),
    "step": ("state", "noise"),
    "flow": ("state",),
    "forward": ("state", "noise"),
    "tilted": ("stretch",),
}


class Prediction(NamedTuple):
    """The ideal output is `of_data`(z₀) + `of_noise`(ε). An output implies ε = `from_state`(y) + `from_out`(output)."""

    of_data: Map | None
    of_noise: Map | None
    from_state: Map | None
    from_out: Map


class WideCalls:
    """Stands in for `launch`, which runs one kernel. Rows have the shape [batch, sites, d]."""

    def __init__(self, program: Program, launch: Callable[..., dict[str, Tensor]]) -> None:
        assert program.coupling is not None and program.site.d is not None
        self.program, self.coupling, self.d, self._launch = program, program.coupling, program.site.d, launch
        self._laws: dict[torch.device, WideLaw] = {}

    def __call__(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Any],
        layouts: Layouts,
        *rest: Any,
    ) -> dict[str, Tensor]:
        if name not in _STAGES:
            results = self._launch(name, shape, device, given, layouts, *rest)
            return self._shared_times(results, device) if name == "times" else results
        given = {key: v.to(device) if isinstance(v, Tensor) else v for key, v in given.items() if v is not None}
        law, rows, whole = self.law(device), (shape[0], math.prod(shape[1:]), self.d), (*shape, self.d)
        dtypes = [dtype for _, dtype in layouts.values()] + [given[key].dtype for key in ("x0", "xt") if key in given]
        # A covariance may be so ill-conditioned that float32 would lose its narrow directions.
        work = torch.float64 if law.is_dense or torch.float64 in dtypes else torch.float32
        passed: Values = {key: given[key] for key in ("x0", "xt", "t", "s", "seed") if key in given}
        if "mask" in given:
            passed["mask"] = given["mask"].view(*shape, 1).expand(whole)
        if name == "loss_from_noise" and self._is_scalar(layouts):
            return self._energy(law, whole, given | passed, layouts, *rest)
        wanted = _STAGES[name] + _GEOMETRY * (
            self.coupling.output == "score" and name not in ("corrupt", "start", "natural")
        )
        staged = self._launch(name, whole, device, passed, dict.fromkeys(wanted, (whole, work)), *rest)
        if name == "natural":
            return {"origin": staged["origin"].view(layouts["origin"][0]).to(layouts["origin"][1])}

        values = {key: given[key] for key in _PER_SAMPLE if key in given}
        values |= {key: value.view(rows) for key, value in staged.items()}
        if "mask" in given:
            values["mask"] = given["mask"].view(*rows[:2], 1)
        with torch.autocast(device.type, enabled=False):
            for key in _PER_COORDINATE:
                if key in given:
                    value = given[key].reshape(*rows[:2], -1).to(work)
                    values[key] = value.where(values["mask"], 0) if "mask" in values else value
            if name == "loss" and self._is_scalar(layouts):
                noise = self._implied_noise(law, law.at(given["t"], self.coupling.last_time), values)
                return self._energy(law, whole, given | passed | {"noise": noise.view(whole)}, layouts, *rest)
            if "loss" in name:
                results = self._losses(getattr(self, f"_{name}"), law, values, given, layouts)
            else:
                results = self._in_parts(getattr(self, f"_{name}"), law, values)
        if "natural" in results:
            last, output = ("stepped" if name == "step" else "moved", "xs") if "xs" in layouts else ("noised", "xt")
            passed = {key: passed[key] for key in ("x0", "xt", "t", "mask") if key in passed}
            passed |= {"natural": results["natural"].view(whole), "out": given.get("out")}
            results |= self._launch(last, whole, device, passed, {output: layouts[output]}, *rest)
        return {key: results[key].reshape(size).to(dtype) for key, (size, dtype) in layouts.items()}

    def _is_scalar(self, layouts: Layouts) -> bool:
        """Whether the loss is a multiple of the output's squared error, which one kernel sums and differentiates."""
        return self.coupling.series is None and self.coupling.output == "noise" and "values" not in layouts

    def _energy(self, law: WideLaw, whole: tuple[int, ...], given: Values, layouts: Layouts, *rest: Any) -> Values:
        now = law.at(given["t"], self.coupling.last_time)
        weight = (now.whiten @ now.noise @ now.whiten).entries.view(-1) * given.get("weight", 1.0)
        passed = {key: given.get(key) for key in ("out", "noise", "mask", "scale")}
        passed["weight"] = weight.expand(whole[0])
        passed["upstream"] = given["upstream"][..., None].expand(whole) if "upstream" in given else None
        return self._launch("energy", whole, given["out"].device, passed, layouts, *rest)

    def law(self, device: torch.device) -> WideLaw:
        def scalars(times: Tensor, width: int) -> Tensor:
            layouts = {"values": ((len(times), width), torch.float64)}
            return self._launch("moments", times.shape, device, {"t": times}, layouts)["values"]

        if device not in self._laws:
            with torch.inference_mode(False):  # its tensors may later meet autograd
                self._laws[device] = WideLaw(self.coupling, device, scalars)
        return self._laws[device]

    def _shared_times(self, drawn: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Each distinct time costs d³ under a dense drift, so a few, spread over the strata, serve a whole batch."""
        batch, count = len(drawn["t"]), max(1, min(_MOST_GROUPS, 2**28 // self.d**3))
        if self.d < _LEAST_GROUPED or batch <= count or not self.law(device).is_dense:
            return drawn
        chosen = torch.arange(batch, device=drawn["t"].device) % count * batch // count
        return {key: value[chosen] for key, value in drawn.items()}

    def _in_parts(self, call: Callable[[WideLaw, Values], Values], law: WideLaw, values: Values) -> Values:
        """Bounds the memory that a matrix per sample takes, and lets samples with equal times share one."""
        timed = [values[key] for key in "ts" if isinstance(values.get(key), Tensor) and values[key].ndim]
        if not (law.is_dense and timed):
            return call(law, values)
        distinct, groups = timed[0].detach().unique(return_inverse=True)
        grouped = (
            len(timed) == 1
            and len(distinct) <= _MOST_GROUPS
            and not timed[0].requires_grad
            and self.d >= _LEAST_GROUPED
        )
        order = groups.argsort(stable=True) if grouped else torch.arange(len(groups), device=groups.device)
        parts = []
        for part in order.split(groups.bincount().tolist() if grouped else max(1, _ENTRIES_PER_CHUNK // self.d**2)):
            own = {key: v[part] if isinstance(v, Tensor) and v.ndim else v for key, v in values.items()}
            own |= {key: own[key][0] for key in "ts" if grouped and values.get(key) is timed[0]}
            parts.append(call(law, own))
        return {key: torch.cat([part[key] for part in parts])[order.argsort()] for key in parts[0]}

    def _losses(self, call: Any, law: WideLaw, values: Values, given: Values, layouts: Layouts) -> Values:
        """The weighted integrand per site and in total, and its gradient in the network's output."""
        tracking = torch.is_grad_enabled()
        with torch.set_grad_enabled(tracking or "gradient" in layouts):
            if "gradient" in layouts and not (tracking and values["out"].requires_grad):
                values["out"] = values["out"].detach().requires_grad_()
            integrand = self._in_parts(call, law, values)["values"]
            weight = as_float64(given.get("weight", 1.0), integrand.device)
            weighted = integrand * (weight.view(-1, 1) * given.get("scale", 1.0)).to(integrand.dtype)
            weighted = weighted.where(values["mask"][..., 0], 0) if "mask" in values else weighted
            results = {"values": weighted, "total": weighted.sum(dtype=torch.float64)}
            if "gradient" in layouts:
                upstream = (
                    given["upstream"].reshape(weighted.shape) if "upstream" in given else torch.ones_like(weighted)
                )
                (results["gradient"],) = torch.autograd.grad(
                    weighted, values["out"], upstream.to(weighted.dtype), create_graph=tracking
                )
        return results if tracking else {key: value.detach() for key, value in results.items()}

    def prediction(self, law: WideLaw, now: Moments) -> Prediction:
        def whiten(y: Tensor) -> Tensor:
            return now.whiten(law.unmix(y))  # type: ignore[no-any-return]

        if self.coupling.output == "noise":
            return Prediction(None, lambda noise: noise, None, lambda out: out)
        if self.coupling.output == "score":
            return Prediction(
                None,
                lambda noise: -law.unmix(now.whiten.T(noise), True),
                None,
                lambda s: -now.factor.T(law.mix(s, True)),
            )
        if self.coupling.output == "data":
            return Prediction(lambda z0: z0, None, whiten, lambda z0: -whiten(now.signal(z0)))
        if self.coupling.output == "velocity":
            cosine, sine, unit = self._angle(law, now)
            return Prediction(sine * -1, cosine, sine @ unit, cosine)
        unmixing = now.mixing.inverse()
        return Prediction(
            lambda z0: now.slope(now.signal(z0)),
            lambda noise: law.mix(now.slope(now.factor(noise)) + now.factor(now.mixing(noise))),
            lambda y: -unmixing(whiten(now.slope(y))),
            lambda out: unmixing(whiten(out)),
        )

    def _angle(self, law: WideLaw, now: Moments) -> tuple[Diagonal, Diagonal, Diagonal]:
        """α and σ of independent coordinates over their joint length, and 1 over that length."""
        deviation = Diagonal(now.factor.entries * law.mix.entries)
        unit = (now.signal @ now.signal + deviation @ deviation).cholesky().inverse()
        return now.signal @ unit, deviation @ unit, unit

    def _output(self, values: Values) -> Tensor:
        """A score is declared in x. With h = 1/g′, the score in z is h times that, plus h′."""
        out: Tensor = values["out"]
        return out * values["stretch"] + values["stretch_slope"] if self.coupling.output == "score" else out

    def _corrupt(self, law: WideLaw, values: Values) -> Values:
        now = law.at(values["t"])
        factor = now.factor if not law.is_dense or (now.factor.pivots() > 0).all() else now.covariance.root()
        z = now.shifted(now.signal(values["origin"]) + law.mix(factor(values["noise"])))
        return {"natural": z, "noise": values["noise"]}

    _start = _corrupt

    def _implied_noise(self, law: WideLaw, now: Moments, values: Values) -> Tensor:
        return now.whiten(law.unmix(now.centred(values["state"]) - now.signal(values["origin"])))  # type: ignore[no-any-return]

    def _loss(self, law: WideLaw, values: Values) -> Values:
        """½ eᵀDe, where the error in the score is e = −(CL)⁻ᵀ(ε̂ − ε)."""
        now = law.at(values["t"], self.coupling.last_time)
        prediction, error = self.prediction(law, now), self._output(values)
        if prediction.of_data:
            error = error - prediction.of_data(values["origin"])
        if prediction.of_noise:
            noise = values["noise"] if "noise" in values else self._implied_noise(law, now, values)
            error = error - prediction.of_noise(noise)
        error = prediction.from_out(error)
        if not law.is_dense:
            return {"values": (now.whiten @ now.noise @ now.whiten * 0.5)(error.square()).sum(-1)}
        error = now.whiten.T(error)
        return {"values": 0.5 * (error * now.noise(error)).sum(-1).clamp(min=0)}

    _loss_from_noise = _loss

    def _motion_loss(self, law: WideLaw, values: Values) -> Values:
        """½ s·Ds + ∇·(Ds) + L*1, with D = n diag(h) N diag(h). The output is s, then ∇(v·s) for the probe v."""
        now, (score, bend) = law.at(values["t"], self.coupling.last_time), values["out"].chunk(2, dim=-1)
        h, slope, noise = values["stretch"], values["stretch_slope"], law.noise.to(score.dtype)
        natural = h * score + slope
        spread = 0.5 * natural * (natural @ noise) + h * bend * ((h * values["probe"]) @ noise)
        spread = spread + noise.diagonal() * h * (slope * score + 0.5 * values["stretch_curve"])
        drift = now.slope(values["state"]) + law.pushes(now).to(score.dtype)
        terms = now.noise_rate.to(score.dtype) * spread - slope * drift - now.slope.pivots().to(score.dtype)
        return {"values": terms.sum(-1)}

    def _log_transition(self, law: WideLaw, values: Values) -> Values:
        now = law.at(values["t"])
        terms = 0.5 * self._implied_noise(law, now, values).square() + values["stretch"].log()
        total = (terms.double() + now.factor.pivots().log()).sum(-1) + law.mix.log_determinant()
        return {"values": -total - 0.5 * self.d * math.log(2 * math.pi)}

    def _predicted_noise(self, law: WideLaw, now: Moments, y: Tensor, out: Tensor) -> Tensor:
        prediction = self.prediction(law, now)
        noise = prediction.from_out(out)
        return noise + prediction.from_state(y) if prediction.from_state else noise

    def _step(self, law: WideLaw, values: Values) -> Values:
        """Draws z_s from the bridge between the predicted z₀ and z_t, which is exact in the affine part."""
        now, then = (law.at(values[key], self.coupling.last_time) for key in "ts")
        forward, back = law.between(now, then)
        link = then.covariance @ (now.whiten @ forward).T
        spread = (then.covariance + link @ link.T * -1).root()
        y, out = now.centred(values["state"]), self._output(values)
        noise = self._predicted_noise(law, now, y, out)
        if self.coupling.output == "velocity":
            cosine, sine, unit = self._angle(law, now)
            out = (cosine @ unit)(y) - sine(out)
        if self.coupling.output in ("data", "velocity"):
            signal, pull = then.signal(out), link(noise)
        elif law.is_dense:
            signal, pull = back(y - now.factor(noise)), link(noise)
        else:
            signal, pull = back(y), (link + back @ now.factor * -1)(noise)
        return {"natural": then.shifted(signal + law.mix(pull + spread(values["noise"])))}

    def _conditioning(self, law: WideLaw, values: Values) -> Values:
        """The exact output for normal data with independent entries of C⁻¹z₀, moved by a `correction` of order 1."""
        now, mean, variance = law.at(values["t"], self.coupling.last_time), values["mean"], values["deviation"][:1] ** 2
        if law.is_dense:
            scale = variance.mean().sqrt()
        else:
            squares = law.unmix.entries.square()
            scale = (variance * squares if squares.ndim == 1 else variance.double() @ squares.T).sqrt()
        sight = now.whiten @ now.signal * scale
        seen = now.whiten(law.unmix(now.centred(values["state"]) - now.signal(mean)))
        doubt = (sight.T @ sight).plus_identity().cholesky().inverse(lower=True).T
        pull = doubt(doubt.T(sight.T(seen)) + values.get("correction", 0))
        prediction, base = self.prediction(law, now), torch.zeros_like(seen)
        if prediction.of_data:
            base = base + prediction.of_data(mean + law.mix(pull * scale.to(pull.dtype)))
        if prediction.of_noise:
            base = base + prediction.of_noise(seen - sight(pull))
        if self.coupling.output == "score":
            base = (base - values["stretch_slope"]) / values["stretch"]
        features = (sight @ sight.T).plus_identity().cholesky().inverse(lower=True)(seen)
        clarity = 0.5 * ((sight.T @ sight).pivots().mean(-1) + 1e-8).log()
        return {"features": features, "clarity": clarity.expand(seen.shape[:2]), "base": base}
