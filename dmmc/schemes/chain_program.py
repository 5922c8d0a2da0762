"""Assembles the program of a target-only chain: its kernels, and its choices of times."""

from __future__ import annotations

import numpy as np

from dmmc.ir.program import Pace, Program, Site
from dmmc.laws.target_rate import TargetRateLaw
from dmmc.lower.flow import LoweredFlow
from dmmc.schemes.chain import ChainScheme
from dmmc.schemes.chain_solvers import ChainSolvers
from dmmc.schemes.chain_steps import ChainSteps
from dmmc.schemes.discrete import FIRST_NOISE, absorbing_question, finite_prediction
from dmmc.schemes.masses import States
from dmmc.schemes.times import FAINTEST_SIGNAL, first_time, mesh, time_kernel


def chain_program(law: TargetRateLaw, site: Site, predict: str | None, t_min: float | None) -> Program:
    predict = finite_prediction(predict)
    flow = LoweredFlow(law.flow)
    numbers = flow.numbers
    times = mesh(flow.end_time, numbers.singular)
    states = States(law, site.reserved, numbers.at(numbers.forcing, times)[..., 0])
    if len(states.targets) == 1 and law.space.reserved is None:
        raise absorbing_question(site, states.targets[0])
    exposure = np.maximum(-numbers.at(numbers.exponent, times)[:, 0], 0)  # −log α
    jumped = -np.expm1(-exposure)
    t_min = first_time(times, jumped >= FIRST_NOISE * jumped[-1], t_min)
    # A site's loss has a second moment near α′²/(1 − α), and the best density is its root. An error in the
    # ratios, unlike one in the data, still costs at the full rate once the start is forgotten.
    slowness = 0.1 * (predict == "log_ratio")
    chain = ChainScheme(states, flow, site.space, predict)
    steps = ChainSteps(chain)
    kernels = [*chain.kernels(), *steps.kernels(), *ChainSolvers(steps).kernels()]
    kernels.append(time_kernel(times, np.sqrt(jumped) + slowness * exposure, t_min))

    last = max(1, np.count_nonzero(exposure <= -np.log(FAINTEST_SIGNAL)))
    # Where noise looks like data, it may be unclear to the end which site is wrong, and the rates then grow as 1/t.
    # Steps crowd there, down to about t_min.
    effort = np.sqrt(jumped + FIRST_NOISE) - np.sqrt(FIRST_NOISE) if states.can_be_revised else jumped
    times, progress = np.append(0, times[:last]), np.append(0, (effort + slowness * exposure)[:last])
    memory = np.append(1, np.exp(-exposure[:last]))
    if predict == "data":
        times[-1], memory[-1] = flow.end_time, np.exp(-exposure[-1])
    pace = Pace(tuple(times.tolist()), tuple((np.maximum.accumulate(progress) + 1e-9 * times / times[-1]).tolist()))
    solver = "multistep" if states.can_be_revised else "euler"
    named = {kernel.name: kernel for kernel in kernels}
    return Program(site, predict, flow.end_time, t_min, named, pace, tuple(memory.tolist()), solver=solver)
