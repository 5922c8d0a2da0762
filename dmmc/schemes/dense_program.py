"""Assembles the program of a dense chain: its rates, its kernels, and its choices of times."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import ROW
from dmmc.ir.program import Pace, Program, Site
from dmmc.ir.rates import DenseRates
from dmmc.language.numeric import evaluate
from dmmc.language.probing import probe_times
from dmmc.language.symbols import t, written_out
from dmmc.laws.dense import DenseLaw
from dmmc.laws.flow import LinearFlow
from dmmc.laws.panels import panel_knots
from dmmc.lower.expressions import Lowering, parameter_nodes
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes.common import Clock, row_output
from dmmc.schemes.dense import dense_kernels
from dmmc.schemes.discrete import FIRST_NOISE, absorbing_question, finite_prediction
from dmmc.schemes.times import first_time, mesh, time_kernel

_MANY_NEIGHBOURS = 16
# Steps of one jump each must outnumber the jumps. Sampling then starts once a site has had this many.
_MOST_SINGLE_JUMPS = 2048
# A rate such as exp(−(x − y)²/t) has entries that no number of panels would follow to their last digits.
_NEGLIGIBLE = 1e-18
_PROBED_PAIRS, _PROBED_ROWS = 1024, 4


class _Survey:
    """The rates as numbers: `links` flags the jumps that ever happen, and `varying` gives rates that span the rest."""

    def __init__(self, law: DenseLaw) -> None:
        self.law, n = law, law.space.n
        self.matrices = [law.matrix(term.profile) for term in law.terms]
        times = probe_times(law.end_time, int(np.clip(2**22 // n**2, 6, 128)))
        self.links = np.zeros((n, n), dtype=bool)
        exits = []
        for matrix in self.matrices or (law.matrix(law.jump, time) for time in times):
            if not np.isfinite(matrix).all():
                source, target = np.argwhere(~np.isfinite(matrix))[0]
                raise Error(f"jump is not a real, finite rate at x = {source}, y = {target}.")
            self.links |= matrix != 0
            exits.append(matrix.sum(axis=1))
        self._exits = np.array(exits)
        # A few states, each the fastest to leave under some term or at some time, stand for all.
        self._fastest = np.unique([*np.abs(self._exits).argmax(axis=1), np.abs(self._exits).sum(axis=0).argmax()])
        if not law.terms:
            self._fastest = self._fastest[:: -(-len(self._fastest) // _PROBED_ROWS)]
            self._pairs = np.random.default_rng(0).permutation(np.argwhere(self.links))[:_PROBED_PAIRS].T

    def varying(self, times: np.ndarray) -> np.ndarray:
        law = self.law
        if law.terms:
            return np.stack([evaluate(term.rate, {t: times}) for term in law.terms], axis=-1)
        return evaluate(law.jump, {t: times[..., None], law.space.x: self._pairs[0], law.space.y: self._pairs[1]})

    def fastest(self, times: np.ndarray) -> np.ndarray:
        """The largest rate of leaving a state."""
        law, x, y = self.law, self._fastest[:, None], np.arange(self.law.space.n)
        if law.terms:
            return (self.varying(times) @ self._exits[:, self._fastest]).max(axis=-1)
        rates = evaluate(law.jump, {t: times[..., None, None], law.space.x: x, law.space.y: y})
        return np.where(x == y, 0, rates).sum(axis=-1).max(axis=-1)


def dense_program(law: DenseLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    predict, survey = finite_prediction(predict), _Survey(law)
    absorbing = np.flatnonzero(survey.links.any(axis=0) & ~survey.links.any(axis=1))
    if len(absorbing) and law.space.reserved is None:
        raise absorbing_question(site, int(absorbing[0]))
    clock, kernels, knots, times, exposure = (_steady if law.is_steady else _varying)(law, survey)

    possible = _reached(survey.links, site.reserved)
    sources = survey.links[possible][:, possible].sum(axis=0)
    connected = bool(sources.min() >= min(_MANY_NEIGHBOURS, possible.sum() - 1))
    # A steady chain's sign goes with its matrix, so that its clock runs forward.
    sign = -1 if law.is_steady and survey.matrices[0].sum() < 0 else 1
    matrices = b"".join((matrix if sign > 0 else -matrix).data for matrix in survey.matrices)
    rates = DenseRates(matrices, tuple(knots), possible.tobytes(), connected)

    t_min = first_time(times, exposure >= FIRST_NOISE * min(1, exposure[-1]), t_min)
    # How far a site has moved grows at first as the root of its jumps, and then matters only on a log scale.
    effort = np.arcsinh(np.sqrt(exposure))
    kernels += [*dense_kernels(site, clock), time_kernel(times, effort, t_min)]
    pace = _pace(times, exposure, effort, predict == "log_ratio", connected)
    named = {kernel.name: kernel for kernel in kernels}
    if predict == "log_ratio" and not connected:
        # Once a site has moved, its earlier ratios say nothing of its new neighbours.
        del named["multistep"], named["retract"]
    # As with masking, a later call makes up for little where every jump leads to a reserved state.
    is_revisable = np.delete(survey.links, list(site.reserved), axis=1).any()
    solver = "multistep" if "multistep" in named and is_revisable else "euler"
    return Program(site, predict, law.end_time, t_min, named, pace, (), rates=rates, solver=solver)


_Timing = tuple[Clock, list[Kernel], list[float], np.ndarray, np.ndarray]


def _steady(law: DenseLaw, survey: _Survey) -> _Timing:
    """The clock, the kernels of time, no knots, and a mesh of times with the fastest state's jumps up to each."""
    exits = survey.matrices[0].sum(axis=1)
    schedule = law.terms[0].rate * (-1 if exits.sum() < 0 else 1)
    zero = sp.ImmutableMatrix.zeros(1)
    flow = LoweredFlow(LinearFlow(zero, sp.ImmutableMatrix([schedule]), zero, law.end_time))
    clock, numbers = Clock(flow.end_time, flow.last_time), flow.numbers
    now = flow.at(clock.t)
    kernels = [
        Kernel("clock", "The schedule's integral.", (row_output("values", now.shift),), wide_rows=True),
        Kernel("rates", "The schedule.", (row_output("values", now.forcing),), wide_rows=True),
    ]
    times = mesh(flow.end_time, numbers.singular)
    exposure = np.abs(exits).max() * numbers.at(numbers.shift, times)[:, 0, 0]
    return clock, kernels, [], times, np.maximum.accumulate(np.maximum(exposure, 0))


def _varying(law: DenseLaw, survey: _Survey) -> _Timing:
    end, space = law.end_time, law.space
    near, nearer, last = np.abs(survey.varying(end * (1 - np.array([1e-9, 1e-12, 0.0]))))
    singular = bool(((nearer > 1.2 * near + 1e-3) | ~np.isfinite(last)).any())
    times = mesh(end, singular)
    widths = np.diff(times, prepend=0)
    exposure = np.cumsum(survey.fastest(times - widths / 2) * widths)
    last_time = end * (1 - singular * 2.0**-30)
    if singular and exposure[-1] > _MOST_SINGLE_JUMPS:
        # Past a pole this strong the rest of the way would take endless panels, for the last instant alone.
        count = np.count_nonzero((exposure <= _MOST_SINGLE_JUMPS) | (times <= 0.999 * end))
        times, exposure, last_time = times[:count], exposure[:count], float(times[count - 1])
    knots = panel_knots(survey.varying, survey.fastest, end, last_time, 0 if law.terms else _NEGLIGIBLE)

    clock = Clock(end, last_time)
    rates = [written_out(rate) for rate in [term.rate for term in law.terms] or [law.jump]]
    # Without terms a sample's rows are the n² pairs of states.
    line = fn.truncate((ROW + 0.5) / space.n)
    source, target = line - space.n * fn.truncate((line + 0.5) / space.n), ROW - space.n * line
    lowering = Lowering({t: clock.t, space.x: source, space.y: target, **parameter_nodes(rates)})
    values = tuple(lowering.value(rate) for rate in rates)
    if not law.terms:
        values = (fn.where(fn.equal(source, target), 0.0, values[0]),)
    kernel = Kernel("rates", "The rates, or their schedules.", (row_output("values", values),), wide_rows=True)
    return clock, [kernel], knots.tolist(), times, exposure


def _reached(links: np.ndarray, reserved: tuple[int, ...]) -> np.ndarray:
    reached = fresh = ~np.isin(np.arange(len(links)), reserved)
    while fresh.any():
        fresh = links[fresh].any(axis=0) & ~reached
        reached = reached | fresh
    return reached


def _pace(times: np.ndarray, exposure: np.ndarray, effort: np.ndarray, of_ratios: bool, connected: bool) -> Pace:
    progress, steps = effort / effort[-1], Pace.steps
    if of_ratios and not connected:
        count = max(2, np.count_nonzero(exposure <= _MOST_SINGLE_JUMPS))
        times, exposure, effort = times[:count], exposure[:count], effort[:count]
        progress = effort / effort[-1] + exposure / exposure[-1] + times / times[-1] / 4
        steps = int(np.clip(8 * exposure[-1], 2 * Pace.steps, 8 * _MOST_SINGLE_JUMPS))
    progress = progress + 1e-9 * times / times[-1]
    return Pace((0.0, *times.tolist()), (0.0, *progress.tolist()), steps)
