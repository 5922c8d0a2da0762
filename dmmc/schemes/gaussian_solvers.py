"""The kernels of a Gaussian law's higher-order solvers, its corrector and its guidance."""

from __future__ import annotations

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.matrix import Matrix, Vector, minus, plus
from dmmc.ir.nodes import Buffer, Level, lift, named, normal
from dmmc.ir.ops import Kind
from dmmc.ir.program import TYPICAL_SCALE
from dmmc.lower.flow import Instant
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.gaussian import GaussianScheme
from dmmc.schemes.multistep import combined, weights
from dmmc.schemes.predictions import mixing
from dmmc.schemes.turning import Turning

_EARLIER = Buffer("earlier", Kind.FLOAT, Level.SAMPLE)[0]
# With less signal than this, z_t tells so little of z₀ that no potential can tilt it.
_LEAST_SIGNAL = 1e-7


class GaussianSolvers(GaussianScheme):
    def solver_kernels(self, mixes_predictions: bool, turning: Turning | None) -> list[Kernel]:
        kernels = [self._flow(turning), self._forward(), *([self._multistep()] if mixes_predictions else [])]
        return kernels if self.predict == "score" else [*kernels, self._tilted()]

    def _moving(self, name: str, summary: str, z: Vector, *others: Output) -> Kernel:
        xs = self.declared(z)
        checks = (
            *self.clock.backward,
            self._has_density(self.factor),
            self.sites.inside("xt"),
            self.sites.moved_fits(xs),
        )
        return Kernel(name, summary, (row_output("xs", xs, self.sites.load("xt")), *others), checks, MASK)

    def _inputs(self) -> tuple[Vector, Vector]:
        """y = z_t − m_t, and the network's output."""
        return minus(self.natural("xt"), self.now.shift), self._in_natural_terms(self.sites.load("out"))

    def _frame(self, instant: Instant, name: str) -> Matrix:
        spread = (instant.signal @ instant.signal.T).map(lambda entry: TYPICAL_SCALE**2 * entry)
        return (instant.covariance + spread).cholesky().named(name, "the deviation of typical Gaussian data")

    def _flow(self, turning: Turning | None) -> Kernel:
        """The probability flow in X = M⁻¹y, where MMᵀ is the covariance that Gaussian data of a typical scale has.

        Such data stands still in X, so the linear part is exact, and X′ is bounded at both ends of time.
        """
        then, _ = self._moments(self.clock.s, "s")
        frame, last_frame, (y, out) = self._frame(self.now, "frame_t"), self._frame(then, "frame_s"), self._inputs()
        whiten = frame.inverse()
        settling = mixing(self.now, frame) @ whiten
        half_noise = self.now.noise.map(lambda entry: 0.5 * entry)
        if turning is not None:
            whiten, last_frame = turning.at(self.clock.t).T @ whiten, last_frame @ turning.at(self.clock.s)
            settling = whiten @ half_noise @ whiten.T @ whiten
        pull = whiten @ half_noise @ self.factor.inverse().T
        of_state = (pull @ self.prediction.noise.first - settling).named("of_state")
        of_out = (pull @ self.prediction.noise.second).named("of_out")
        slope = tuple(named("slope", entry) for entry in plus(of_state(y), of_out(out)))
        z = plus(then.shift, last_frame(plus(whiten(y), combined(weights("weight"), slope, self.sites))))
        return self._moving("flow", "An Adams step of the probability flow.", z, row_output("latest", slope))

    def _multistep(self) -> Kernel:
        """The bridge to a weighted mean of the predictions of z₀, after mending the last step with the newest one."""
        then, _ = self._moments(self.clock.s, "s")
        before, earlier_factor = self._moments(_EARLIER, "earlier")

        def bridge(late: Instant, factor: Matrix, early: Instant, carry: Matrix) -> tuple[Matrix, Matrix, Matrix]:
            """How the early state follows the late one, z₀, and the late noise."""
            link = early.covariance @ (factor.inverse() @ carry).T
            keep = link @ factor.inverse()
            return keep, early.signal - keep @ late.signal, link

        between, t = self.flow.between, self.clock.t
        keep, gain, link = bridge(self.now, self.factor, then, between(t, self.clock.s)[0])
        mend = keep @ bridge(before, earlier_factor, self.now, between(_EARLIER, t)[0])[1]
        spread = (then.covariance - link @ link.T).cholesky().named("spread", "the deviation of the bridge")
        y, out = self._inputs()
        back, (from_y, from_out) = between(t, lift(0.0))[1], self.prediction.noise
        of_state, of_out = self.prediction.data or (
            back @ (Matrix.identity(self.size) - self.factor @ from_y),
            -back @ self.factor @ from_out,
        )
        data = tuple(named("data", entry) for entry in plus(of_state(y), of_out(out)))
        z = plus(
            then.shift,
            keep.named("keep")(y),
            gain.named("gain")(combined(weights("weight")[:-1], data, self.sites)),
            mend.named("mend")(combined(weights("correction"), data, self.sites)),
            spread(tuple(map(normal, range(self.size)))),
        )
        return self._moving("multistep", "An exponential Adams step from t to s.", z, row_output("latest", data))

    def _forward(self) -> Kernel:
        then, _ = self._moments(self.clock.s, "s")
        carry = self.flow.between(self.clock.t, self.clock.s)[0].named("carry")
        spread = (self.now.covariance - carry @ then.covariance @ carry.T).cholesky().named("spread")
        kept = carry(minus(self.natural("xt"), then.shift))
        z = plus(self.now.shift, kept, spread(tuple(map(normal, range(self.size)))))
        return self._moving("forward", "The forward process from s to t.", z)

    def _tilted(self) -> Kernel:
        """The output that stands for φh, given the `tilt` ∇log h."""
        tilt = Matrix.diagonal(self.of_state("xt", lambda g, x: 1 / g.diff(x)))(self.sites.load("tilt"))
        # With y fixed, ε changes by −Lᵀ tilt, and Φz₀ by −L times that.
        of_data, of_noise = self.prediction.target
        back = self.flow.between(self.clock.t, lift(0.0))[1]
        if back.is_diagonal():
            back = back.map(lambda entry: fn.where(abs(entry) < 1 / _LEAST_SIGNAL, entry, 0.0))
        else:  # its large entries cancel against each other, so they stay or go together
            kept = fn.every(abs(entry) < _LEAST_SIGNAL**-4 for entry in back.entries())
            kept &= (self.clock.t < self.clock.last) if self.flow.numbers.singular else True
            back = back.map(lambda entry: fn.where(kept, entry, 0.0))
        of_signal = self.now.slope if self.predict == "flow" else of_data @ back
        response = ((of_signal @ self.factor - of_noise) @ self.factor.T).named("response")
        outputs = (row_output("tilted", plus(self.sites.load("out"), response(tilt))),)
        return Kernel("tilted", "The network's output under a potential.", outputs, self.clock.after_zero, MASK)
