"""Assembles the program of a chain on counts: its kernels, and its choices of times."""

from __future__ import annotations

import math

import numpy as np

from dmmc.errors import Error
from dmmc.ir.program import Pace, Program, Site
from dmmc.laws.counts import CountsLaw
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes.count_steps import CountSteps
from dmmc.schemes.counts import TINY, CountsScheme
from dmmc.schemes.discrete import FIRST_NOISE
from dmmc.schemes.times import first_time, mesh, time_kernel

_STEPS = 1024
# Sampling starts no later than where this share of the first units is left.
_FAINTEST = 1e-7


def counts_program(law: CountsLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    if predict not in (None, "log_ratio"):
        raise Error(f"predict={predict!r} does not apply to Counts. Use 'log_ratio' or 'potential'.")
    site = Site(site.space, states=site.states, moves=law.moves)
    flow = LoweredFlow(law.flow)
    numbers = flow.numbers
    times = mesh(flow.end_time, numbers.singular)
    alive = np.exp(numbers.at(numbers.exponent, times)[:, 0])
    arrived, dead = np.maximum(numbers.at(numbers.shift, times)[..., 0], 0).T
    noise = np.maximum.accumulate(dead + arrived)
    t_min = first_time(times, noise >= FIRST_NOISE * min(1, noise[-1]), t_min)

    # A count of N is decided between α = 1/N and 1 − 1/N, evenly in the log odds. Most steps suit N up to 1,000.
    effort = sum(
        weight * (np.log1p(noise / floor) - np.log((alive + floor) / (1 + floor)))
        for weight, floor in ((1.0, 1e-3), (0.15, 1e-6))
    )
    effort = np.maximum.accumulate(effort) + 1e-9 * times / times[-1]
    scheme = CountsScheme(flow, site)
    kernels = [*scheme.kernels(), *CountSteps(scheme).kernels(), time_kernel(times, effort, t_min)]
    last = max(1, np.count_nonzero(alive >= _FAINTEST))
    pace = Pace((0.0, *times[:last].tolist()), (0.0, *effort[:last].tolist()), _STEPS)
    # From 1 rather than 0, the law differs by the first unit's survival, times the Poisson law's largest mass.
    peaks = [math.exp(int(m) * math.log(max(m, TINY)) - m - math.lgamma(int(m) + 1)) for m in arrived[:last]]
    memory = (1.0, *(alive[:last] * peaks).tolist())
    named = {kernel.name: kernel for kernel in kernels}
    return Program(site, "log_ratio", flow.end_time, t_min, named, pace, memory, solver="multistep")
