"""The flow, the forward step and the tilt of a wide Gaussian law. `schemes/gaussian_solvers.py` has the formulas."""

from __future__ import annotations

from dataclasses import replace

from dmmc.ir.program import MOST_PAST_CALLS, TYPICAL_SCALE
from dmmc.runtime.wide import Values, WideCalls
from dmmc.runtime.wide_law import Moments, WideLaw


class WideSolvers(WideCalls):
    def _moments(self, law: WideLaw, values: Values) -> tuple[Moments, Moments]:
        return law.at(values["t"], self.coupling.last_time), law.at(values["s"], self.coupling.last_time)

    def _flow(self, law: WideLaw, values: Values) -> Values:
        now, then = self._moments(law, values)
        variance = TYPICAL_SCALE**2 * self.d / law.mix.entries.square().sum()
        frame, last_frame = (
            replace(at, covariance=at.covariance + at.signal @ at.signal.T * variance) for at in (now, then)
        )
        y = now.centred(values["state"])
        position = frame.whiten(law.unmix(y))
        slopes = {f"weight_{age}": values.get(f"past_{age}") for age in range(1, MOST_PAST_CALLS + 1)}
        results = {}
        if "out" in values:
            # Near a horizon where rates blow up the two terms cancel to many digits.
            pull = frame.whiten @ now.noise @ now.whiten.T * 0.5
            noise = self._predicted_noise(law, now, y.double(), self._output(values).double())
            slope = pull(noise) - (frame.mixing @ frame.whiten)(law.unmix(y.double()))
            slopes["weight_0"] = results["latest"] = slope.to(y.dtype)
        moved = sum((values[name] * slope for name, slope in slopes.items() if name in values), position)
        return results | {"natural": then.shifted(law.mix(last_frame.factor(moved)))}

    def _forward(self, law: WideLaw, values: Values) -> Values:
        now, then = self._moments(law, values)
        carry = law.between(now, then)[0]
        spread = (now.covariance + carry @ then.covariance @ carry.T * -1).root()
        return {"natural": now.shifted(carry(then.centred(values["state"])) + law.mix(spread(values["noise"])))}

    def _tilted(self, law: WideLaw, values: Values) -> Values:
        now = law.at(values["t"], self.coupling.last_time)
        prediction, noise = self.prediction(law, now), -now.factor.T(law.mix(values["tilt"] * values["stretch"], True))
        out = values["out"] + prediction.of_noise(noise) if prediction.of_noise else values["out"]
        if prediction.of_data:
            out = out - prediction.of_data(law.between(now, law.at(0.0))[1](law.mix(now.factor(noise))))
        return {"tilted": out}
