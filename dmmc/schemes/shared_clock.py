"""One law of training times and one grid of steps, for programs that run side by side."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmmc.ir.program import Pace, Program, Site
from dmmc.schemes.times import time_kernel


def shared_clock(programs: Sequence[Program]) -> Program:
    """Each part gets an equal share of the draws and of the steps. The result has no kernel but "times"."""
    quantiles = [
        np.frombuffer(buffer.data)
        for program in programs
        for buffer in program.kernels["times"].buffers()
        if buffer.data is not None
    ]
    t_min = min(program.t_min for program in programs)
    times = np.unique(np.concatenate(quantiles))
    effort = sum(np.interp(times, own, np.linspace(0, 1, len(own))) for own in quantiles)

    paces = [program.pace for program in programs]
    # Only chains can step to 0 itself, and sampling starts where every part can.
    first, last = t_min * any(pace.times[0] for pace in paces), min(pace.times[-1] for pace in paces)
    grid = np.unique(np.clip(np.concatenate([[first], *(pace.times for pace in paces)]), first, last))
    progress = 1e-6 * grid / last
    for pace in paces:
        progress += np.interp(grid, pace.times, pace.progress) / (pace.progress[-1] - pace.progress[0])
    decodes = any(pace.decodes_from_first for pace in paces)
    pace = Pace(tuple(grid.tolist()), tuple(progress.tolist()), max(pace.steps for pace in paces), decodes)
    kernels = {"times": time_kernel(times, np.asarray(effort), t_min)}
    return Program(Site("Product"), "", programs[0].horizon, t_min, kernels, pace, ())
