"""The program of a wide Gaussian law. Its kernels work on one coordinate at a time, and products stay outside them.

Each call of a model starts with the kernel of its own name, which checks the inputs, takes them to the Gaussian
coordinate and draws any noise. "noised", "stepped" and "moved" lead back.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from dmmc.ir.coupling import Coupling
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.nodes import Buffer, Level, Node, normal
from dmmc.ir.ops import Kind
from dmmc.ir.program import Program, Site
from dmmc.laws.change_of_variable import Z
from dmmc.laws.series import SeriesFlow
from dmmc.laws.tabulation import Tabulation
from dmmc.laws.wide import WideGaussianLaw
from dmmc.lower.expressions import lower, parameter_nodes
from dmmc.lower.flow import LoweredFlow, last_time
from dmmc.schemes import gaussian_times as timing
from dmmc.schemes.common import MASK, Clock, loss_outputs, row_output
from dmmc.schemes.gaussian_program import checked_prediction
from dmmc.schemes.likelihood import wide_likelihood_kernels
from dmmc.schemes.sites import Sites
from dmmc.schemes.times import first_time, mesh

_DIRECTIONS = 8


def wide_program(law: WideGaussianLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    predict = checked_prediction(predict, law.is_independent, t_min)
    if predict == "flow" and not timing.is_full_rank(law.noise[None])[0]:
        raise timing.HIDDEN_NOISE()
    scalar = LoweredFlow(law.schedules()) if law.is_isotropic else None
    series = None if law.is_isotropic else SeriesFlow(law)
    # A scalar process like the average coordinate gives the shape of the law between the times that are probed.
    guide = scalar.numbers if scalar else Tabulation(law.schedules(law.slope.trace() / len(law.slope)))
    singular = (series.numbers if series else guide).singular
    times, ratios = _ratios(law, guide, series, mesh(law.end_time, singular), t_min)
    if predict == "flow" and not (guide.at(guide.noise, times[:-1])[:, 0, 0] > 0).all():
        raise timing.HIDDEN_NOISE()
    clock = Clock(law.end_time, last_time(law.end_time, singular))
    kernels = _coordinate_kernels(law, site, clock) + ([_moments(scalar, clock), _energy()] if scalar else [])
    kernels += wide_likelihood_kernels(kernels)
    forcing = np.array(list(law.forcing.values())).reshape(-1, len(law.noise))
    coupling = Coupling(law.noise, forcing, series.series() if series else None, predict, clock.last_time, singular)
    program = timing.program(site, predict, kernels, times, ratios, law.end_time, singular, 0 * times)
    if series and not series.is_diagonal:
        # A dense drift turns the state. The bridge is exact in that, but the flow would need d² numbers per time.
        program = replace(program, solver="euler", dial=None)
    return replace(program, coupling=coupling)


def density_free(program: Program) -> Kernel:
    """The first stage of that loss is the same as for the incoming form."""
    return replace(program.kernels["conditioning"], name="motion_loss", active=MASK)


def _ratios(
    law: WideGaussianLaw, guide: Tabulation, series: SeriesFlow | None, times: np.ndarray, t_min: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Times from t_min on, and the signal-to-noise ratios of a few principal directions at each."""
    size = len(law.noise)

    def scalar(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return guide.at(guide.signal, at)[:, 0, 0], np.sqrt(np.maximum(guide.at(guide.covariance, at)[:, 0, 0], 0))

    def spread(time: float) -> bool:
        covariance = law.noise if series is None else series.at(time)[2]
        full = (covariance > 0).all() if covariance.ndim == 1 else timing.is_full_rank(covariance[None])[0]
        return bool(full and scalar(np.array([time]))[1][0] > 0)

    if not spread(times[-1]):
        raise timing.NO_DENSITY()
    first = first_time(times, timing.is_loud(scalar(times)[1][:, None] * np.sqrt(law.noise.diagonal().max())), t_min)
    while not spread(first):
        if t_min is not None:
            raise timing.too_early(t_min)
        first = min(float(f"{2 * first:.2g}"), (first + times[-1]) / 2)
    times = np.append(first, times[times > first])

    def exact(time: float) -> np.ndarray:
        if series is None:
            signal, deviation = scalar(np.array([time]))
            return signal / deviation / np.sqrt(np.linalg.eigvalsh(law.noise))  # type: ignore[no-any-return]
        signal, _, covariance = series.at(time)
        if series.is_diagonal:
            return np.sort(signal / np.sqrt(covariance))[::-1]
        whitened = np.linalg.solve(np.linalg.cholesky(covariance), signal)
        return np.sqrt(np.maximum(np.linalg.eigvalsh(whitened @ whitened.T)[::-1], 0))

    count = 1 if series is None else 96 if series.is_diagonal else int(np.clip(2**29 // size**3, 2, 96))
    probes = np.unique(np.linspace(0, len(times) - 1, count).astype(int))
    signal, deviation = scalar(times)
    logs = np.log(np.maximum(signal, 1e-300) / deviation)
    found = np.array([exact(times[probe]) for probe in probes])[:, np.linspace(0, size - 1, _DIRECTIONS).astype(int)]
    gaps = np.log(np.maximum(found, 1e-7 * found[:, :1] + 1e-300)) - logs[probes, None]
    ratios = np.exp(logs[:, None] + np.array([np.interp(np.arange(len(times)), probes, gap) for gap in gaps.T]).T)
    return times, ratios


def _coordinate_kernels(law: WideGaussianLaw, site: Site, clock: Clock) -> list[Kernel]:
    sites, change = Sites(replace(site, d=None)), law.change
    parameters = parameter_nodes([change.forward])
    (x0,), (xt,), (z,) = map(sites.load, ("x0", "xt", "natural"))
    stretch = 1 / change.forward.diff(change.x)

    def at(expr: sp.Expr, x: Node) -> tuple[Node]:
        return (lower(expr, change.x, x, parameters),)

    origin, noise = row_output("origin", at(change.forward, x0)), row_output("noise", (normal(0),))
    state = (
        row_output("state", at(change.forward, xt)),
        row_output("stretch", at(stretch, xt), at(sp.S.One, xt)),
        row_output("stretch_slope", at(stretch.diff(change.x), xt)),
        row_output("stretch_curve", at(stretch.diff(change.x, 2), xt)),
    )
    x = (lower(change.inverse, Z, z, parameters),)
    clean, noised = sites.inside("x0"), sites.inside("xt")
    stages: dict[str, tuple[tuple[object, ...], tuple[Check, ...]]] = {
        "natural": ((origin,), (clean,)),
        "corrupt": ((origin, noise), (*clock.from_zero, clean)),
        "start": ((noise,), clock.from_zero),
        "loss": ((origin, *state), (*clock.after_zero, clean, noised)),
        "loss_from_noise": ((origin, *state), clock.after_zero),
        "log_transition": ((origin, *state), (*clock.after_zero, clean, noised)),
        "conditioning": (state, (*clock.after_zero, noised)),
        **dict.fromkeys(("step", "flow", "forward"), ((*state, noise), (*clock.backward, noised))),
        "tilted": (state, (*clock.after_zero, noised)),
    }
    summary = "One coordinate as z = g(x), with h = 1/g' and its derivatives, before any matrix product."
    kernels = [Kernel(name, summary, outputs, checks, MASK) for name, (outputs, checks) in stages.items()]  # type: ignore[arg-type]
    summary = "One coordinate back from z, after the matrix products."
    return [
        *kernels,
        Kernel("noised", summary, (row_output("xt", x, (x0,)),), (sites.noised_fits(x),), MASK),
        Kernel("stepped", summary, (row_output("xs", x, (xt,)),), (sites.stepped_fits(x),), MASK),
        Kernel("moved", summary, (row_output("xs", x, (xt,)),), (sites.moved_fits(x),), MASK),
    ]


def _moments(flow: LoweredFlow, clock: Clock) -> Kernel:
    now = flow.at(clock.exact)
    values = (now.signal[0, 0], now.covariance[0, 0], now.slope[0, 0], now.noise[0, 0], *now.shift, *now.forcing)
    summary = "The scalar signal and variance, the rates a and n, then each forcing's response and rate."
    return Kernel("moments", summary, (row_output("values", values),), wide_rows=True)


def _energy() -> Kernel:
    out, noise = (Buffer(name, Kind.FLOAT, Level.ROW) for name in ("out", "noise"))
    error = out[0] - noise[0]
    outputs = loss_outputs(0.5 * error * error, out, by_column=False)
    return Kernel(
        "energy", "Half the squared error in one coordinate of the noise, and its gradient.", outputs, (), MASK
    )
