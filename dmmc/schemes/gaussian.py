"""Kernels for Gaussian laws and their images. All work is done in the Gaussian coordinate z = g(x)."""

from __future__ import annotations

import math
from collections.abc import Callable

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Matrix, Vector, half_square, minus, plus
from dmmc.ir.nodes import Buffer, Level, Node, named, normal, table
from dmmc.ir.ops import Kind
from dmmc.ir.program import LEAST_SIGNAL_KEPT, Site
from dmmc.language.symbols import written_out
from dmmc.laws.change_of_variable import Z
from dmmc.laws.gaussian import GaussianLaw
from dmmc.lower.expressions import lower, parameter_nodes
from dmmc.lower.flow import Instant, LoweredFlow
from dmmc.schemes.common import MASK, Clock, loss_outputs, row_output
from dmmc.schemes.predictions import PREDICTIONS, Linear
from dmmc.schemes.sites import Sites


class GaussianScheme:
    def __init__(self, law: GaussianLaw, site: Site, predict: str) -> None:
        self.changes, self.sites, self.predict, self.size = law.changes, Sites(site), predict, law.flow.size
        terms = [
            law.flow.slope,
            law.flow.forcing,
            law.flow.noise,
            *(change.forward for change in law.changes),
        ]
        self.parameters = parameter_nodes(map(written_out, terms))
        self.flow = LoweredFlow(law.flow, self.parameters)
        self.clock = Clock(self.flow.end_time, self.flow.last_time)
        variances = [law.integrated_out.get(axis, (0, 0))[1] for axis in range(self.size)]
        held = table("start_variances", variances)
        self.start_covariance = Matrix.diagonal([held[i] if variance else 0.0 for i, variance in enumerate(variances)])
        self.now, self.factor = self._moments(self.clock.t, "t")
        self.prediction = PREDICTIONS[predict](self.now, self.factor)
        self.out = Buffer("out", Kind.FLOAT, Level.ROW, self.size)

    def kernels(self) -> list[Kernel]:
        z0, reads_data = self.natural("x0"), self.predict not in ("noise", "score")
        return [
            self._noising("corrupt", z0, (self.sites.inside("x0"),), self.sites.load("x0")),
            self._noising("start", self.sites.load("origin"), (), self.sites.load("x0")),
            self._loss("loss_from_noise", self.sites.load("noise"), (self.sites.inside("x0"),) * reads_data),
            self._loss("loss", self._implied_noise(self.now, self.factor), self._pair_checks(self.factor)),
            self._step(),
            self._log_transition(),
            Kernel(
                "natural",
                "The Gaussian coordinate of data.",
                (row_output("origin", z0),),
                (self.sites.inside("x0"),),
                MASK,
            ),
            self._conditioning(),
        ]

    def _moments(self, time: Node, name: str) -> tuple[Instant, Matrix]:
        """The law at a time, and the lower Cholesky factor L of its covariance."""
        instant = self.flow.at(time)
        instant = instant._replace(
            signal=instant.signal.named(f"alpha_{name}", f"z_{name} = alpha z_0 + shift + sigma noise"),
            shift=tuple(named(f"shift_{name}", entry) for entry in instant.shift),
            covariance=(instant.covariance + instant.signal @ self.start_covariance @ instant.signal.T).named(
                f"variance_{name}"
            ),
        )
        return instant, instant.covariance.cholesky().named(f"sigma_{name}")

    def of_state(self, name: str, function: Callable[[sp.Expr, sp.Symbol], sp.Expr]) -> Vector:
        """`function(g, x)` for each coordinate, at the input called `name`."""
        pairs = zip(self.changes, self.sites.load(name), strict=True)
        return tuple(lower(function(c.forward, c.x), c.x, value, self.parameters) for c, value in pairs)

    def natural(self, name: str) -> Vector:
        return self.of_state(name, lambda g, x: g)

    def declared(self, z: Vector) -> Vector:
        return tuple(lower(c.inverse, Z, value, self.parameters) for c, value in zip(self.changes, z, strict=True))

    def _has_density(self, factor: Matrix) -> Check:
        holds = fn.every(pivot > 0 for pivot in factor.pivots())
        return Check(holds, "t", "At t = {value} the noise has not reached every direction. Use a later time.")

    def _pair_checks(self, factor: Matrix) -> tuple[Check, ...]:
        return self._has_density(factor), self.sites.inside("x0"), self.sites.inside("xt")

    def _implied_noise(self, instant: Instant, factor: Matrix) -> Vector:
        deviation = minus(minus(self.natural("xt"), instant.signal(self.natural("x0"))), instant.shift)
        return tuple(named("noise", entry) for entry in factor.inverse()(deviation))

    def _noising(self, name: str, z0: Vector, checks: tuple[Check, ...], clean: Vector) -> Kernel:
        instant, factor = self._moments(self.clock.exact, "t")
        noise = tuple(normal(i) for i in range(self.size))
        xt = self.declared(plus(instant.shift, instant.signal(z0), factor(noise)))
        outputs = row_output("xt", xt, clean), row_output("noise", noise)
        return Kernel(
            name,
            "Draws x_t from its transition law.",
            outputs,
            (*self.clock.from_zero, *checks, self.sites.noised_fits(xt)),
            MASK,
        )

    def _in_natural_terms(self, out: Vector) -> Vector:
        """A score is declared in x, where it is g′ times the score in z, plus g″/g′ for the change of volume."""
        if self.predict != "score":
            return out
        scales = self.of_state("xt", lambda g, x: 1 / g.diff(x))
        volumes = self.of_state("xt", lambda g, x: g.diff(x, 2) / g.diff(x) ** 2)
        return minus(Matrix.diagonal(scales)(out), volumes)

    def _loss(self, name: str, noise: Vector, checks: tuple[Check, ...]) -> Kernel:
        """½ eᵀDe, where the error in the score is e = −L⁻ᵀ(ε̂ − ε), and ε̂ is linear in the output."""
        target = _apply(self.prediction.target, self.natural("x0"), noise)
        error = minus(self._in_natural_terms(self.sites.load("out")), target)
        metric = self.now.noise.cholesky().T @ self.factor.inverse().T @ self.prediction.noise.second
        scaled = metric.named("metric", "sqrt(D) times the score per unit of output")(error)
        integrand = named("integrand", half_square(scaled), "e.D.e / 2, with e the error in the score")
        outputs = loss_outputs(integrand, self.out, by_column=False)
        return Kernel(
            name,
            "The incoming form per site, and its gradient.",
            outputs,
            (*self.clock.after_zero, *checks),
            MASK,
        )

    def _signal_then(self, then: Instant, forward: Matrix, back: Matrix) -> Linear:
        """The map from (y, output) to Φ_s ẑ₀."""
        if self.prediction.data is not None:
            return Linear(*(then.signal @ part for part in self.prediction.data))
        if self.predict != "flow":
            # With no signal left at t, a noise says nothing of z₀, and the neutral start stands in for it.
            kept = [entry > LEAST_SIGNAL_KEPT for entry in forward.pivots()] if forward.is_diagonal() else None
            early = self.clock.t < self.clock.last if self.flow.numbers.singular else True
            informed = [fn.every([k] if kept else []) & early for k in kept or forward.pivots()]
            whole = back
            back = Matrix(self.size, lambda i, j: fn.where(informed[j], whole[i, j], 0.0))
        from_y, from_out = self.prediction.noise
        return Linear(back @ (Matrix.identity(self.size) - self.factor @ from_y), -back @ self.factor @ from_out)

    def _step(self) -> Kernel:
        """Draws z_s from the bridge between the predicted z₀ and z_t, which is exact in the affine part."""
        then, _ = self._moments(self.clock.s, "s")
        forward, back = self.flow.between(self.clock.t, self.clock.s)
        link = (then.covariance @ forward.T @ self.factor.inverse().T).named("link", "Cov(z_s, noise_t | z_0)")
        signal = self._signal_then(then, forward, back)
        from_state = (signal.first + link @ self.prediction.noise.first).named("from_state")
        from_out = (signal.second + link @ self.prediction.noise.second).named("from_out")
        spread = (then.covariance - link @ link.T).cholesky().named("spread", "the deviation of the bridge")
        y, out = minus(self.natural("xt"), self.now.shift), self._in_natural_terms(self.sites.load("out"))
        xs = self.declared(plus(then.shift, from_state(y), from_out(out), spread(tuple(map(normal, range(self.size))))))
        checks = (
            *self.clock.backward,
            self._has_density(self.factor),
            self.sites.inside("xt"),
            self.sites.stepped_fits(xs),
        )
        return Kernel(
            "step", "One backward step from t to s.", (row_output("xs", xs, self.sites.load("xt")),), checks, MASK
        )

    def _log_transition(self) -> Kernel:
        instant, factor = self._moments(self.clock.exact, "t")
        normaliser = fn.total([0.5 * self.size * math.log(2 * math.pi), *map(fn.log, factor.pivots())])
        volume = fn.total(self.of_state("xt", lambda g, x: sp.expand_log(sp.log(g.diff(x)))))
        value = volume - half_square(self._implied_noise(instant, factor)) - normaliser
        checks = (*self.clock.after_zero, *self._pair_checks(factor))
        return Kernel(
            "log_transition",
            "log p(x_t | x_0) per site.",
            (row_output("values", (value,)),),
            checks,
            wide_rows=True,
        )

    def _conditioning(self) -> Kernel:
        """The exact output for data with z₀ ~ N(mean, diag(scale²)), so that a network need only correct it.

        The output is `base` + `gain` · correction, where an ideal correction has unit variance.
        """
        mean, scale = self.sites.load("mean"), Matrix.diagonal(self.sites.load("deviation"))
        whiten = self.factor.inverse()
        sight = whiten @ self.now.signal @ scale
        seen = whiten(minus(minus(self.natural("xt"), self.now.shift), self.now.signal(mean)))
        doubt = (Matrix.identity(self.size) + sight.T @ sight).cholesky().inverse().T
        pull = (doubt @ doubt.T @ sight.T)(seen)
        base = _apply(self.prediction.target, plus(mean, scale(pull)), minus(seen, sight(pull)))
        gain = (self.prediction.target.first @ scale - self.prediction.target.second @ sight) @ doubt
        if self.predict == "score":
            slopes = Matrix.diagonal(self.of_state("xt", lambda g, x: g.diff(x)))
            base, gain = (
                plus(slopes(base), self.of_state("xt", lambda g, x: g.diff(x, 2) / g.diff(x))),
                slopes @ gain,
            )
        # A network sees what z_t tells of z₀, whitened: its axes then keep their meaning as the drift turns the state.
        information = sight.T @ sight
        root = (information + Matrix.diagonal([1e-10 * entry + 1e-60 for entry in information.pivots()])).cholesky()
        features = ((Matrix.identity(self.size) + root.T @ root).cholesky().inverse() @ root.inverse() @ sight.T)(seen)
        clarity = 0.5 * fn.log(fn.total((sight.T @ sight).pivots()) / self.size + 1e-8)
        outputs = (
            row_output("features", features),
            row_output("clarity", (clarity,)),
            row_output("base", base),
            row_output("gain", gain.entries()),
        )
        checks = (*self.clock.after_zero, self.sites.inside("xt"))
        return Kernel(
            "conditioning",
            "Whitened inputs and output scales for a network.",
            outputs,
            checks,
            wide_rows=True,
        )


def _apply(linear: Linear, first: Vector, second: Vector) -> Vector:
    return plus(linear.first(first), linear.second(second))
