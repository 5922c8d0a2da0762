"""Assembles the program of a law that is known by its samples: its kernels, and its choices of times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import Buffer, Dice, Level, lift
from dmmc.ir.ops import Kind
from dmmc.ir.program import Choices, Dial, Pace, Program, Site
from dmmc.language.probing import refuse_where
from dmmc.laws.bounded import BoundedLaw
from dmmc.laws.images import ImagesLaw
from dmmc.laws.levy import LevyLaw
from dmmc.laws.sampled import SampledLaw
from dmmc.laws.square_root import SquareRootLaw
from dmmc.laws.stationary import Stationary
from dmmc.laws.wright_fisher import JacobiLaw, WrightFisherLaw
from dmmc.lower.functions import FUNCTIONS, interpolated
from dmmc.schemes.bounded import BoundedScheme, held
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.declared import declared_kernels
from dmmc.schemes.dynamics import Dynamics, select
from dmmc.schemes.images import ImagesScheme
from dmmc.schemes.levy import levy_noising
from dmmc.schemes.likelihood import sampled_likelihood_kernels
from dmmc.schemes.motion import motion_loss, motion_step, sampling_cutoff, training_cutoff
from dmmc.schemes.motion_solvers import motion_flow, motion_forward
from dmmc.schemes.proposals import Proposals
from dmmc.schemes.simulation import simulated_noising
from dmmc.schemes.square_root import SquareRootScheme
from dmmc.schemes.times import dial, first_time, mesh, time_kernel
from dmmc.schemes.weighted import jump_loss, jump_pick, multistep_pick
from dmmc.schemes.wright_fisher import JacobiScheme, WrightFisherScheme

_FIRST_NOISE, _FIRST_JUMPS = 3e-3, 1e-3
_FULL_VARIANCE = 4
# By here a thousandth of the slowest wave is left, and a network's errors outweigh its flow.
_UNIFORM_VARIANCE = 22
_STEPS_PER_WORK, _MOST_STEPS = 64, 2**14
_SCHEMES: dict[type, Callable[..., BoundedScheme]] = {
    ImagesLaw: ImagesScheme,
    JacobiLaw: JacobiScheme,
    SquareRootLaw: SquareRootScheme,
    WrightFisherLaw: WrightFisherScheme,
}


def sampled_program(law: SampledLaw, site: Site, choices: Choices) -> Program:
    site, has_jumps = replace(site, closed=site.is_bounded), bool(law.jumps.components)
    exact, by_coordinate = _exact_kernels(law, site) if isinstance(law, BoundedLaw) else ({}, ())
    predictions, objectives = (
        (["potential"], ["logistic", "density_free"]) if has_jumps else (["score", "potential"], ["density_free"])
    )
    kind = "a process that jumps on a continuous space" if has_jumps else "a diffusion with no transition density"
    dynamics = Dynamics(law, site)
    own = declared_kernels(dynamics) if law.generator.transition is not None and "loss" not in exact else []
    if "loss" in (*exact, *(kernel.name for kernel in own)):
        objectives, kind = ["incoming", *objectives], "a diffusion whose law is not Gaussian"
    predict, objective = choices.settled(predictions, objectives, kind)
    if choices.t_min == 0:
        raise Error("t_min must be above 0, where x_t is the data itself. Leave it out for the default.")

    kernels = list(exact.values())
    if not exact:
        kernels = [levy_noising(law, dynamics) if isinstance(law, LevyLaw) else simulated_noising(dynamics)]
    if not has_jumps:
        _refuse_absorption(dynamics)
    if site.is_bounded or isinstance(law, SquareRootLaw):
        kernels.append(_wall_powers(dynamics))
    kernels += _sketch_kernels(dynamics, law.stationary)
    if dynamics.moves:
        kernels += [motion_loss(dynamics)] if objective != "incoming" else []
        kernels += [] if exact else [motion_step(dynamics)]
    if not has_jumps:
        kernels += [motion_flow(dynamics), *([] if exact else [motion_forward(dynamics)])]
    elif dynamics.moves:
        # Under their own names they would pass for the whole process's flow and forward step.
        motions = (motion_flow(dynamics), motion_forward(dynamics))
        kernels += [replace(kernel, name=f"{kernel.name}_between_jumps") for kernel in motions]
    if has_jumps:
        proposals, clock = Proposals(dynamics), dynamics.clock
        propose = proposals.kernel(
            "propose", clock.t, training_cutoff(dynamics), training=True, logistic=objective == "logistic"
        )
        _, outgoing, incoming = (output.values for output in propose.outputs)
        kernels += [
            propose,
            proposals.kernel(
                "candidates", 0.5 * (clock.t + clock.s), sampling_cutoff(dynamics), training=False, logistic=False
            ),
            jump_loss(objective, endless=bool(law.jumps.singulars), symmetric=outgoing == incoming),
            jump_pick(dynamics.sites, clock, choices.proposals),
            multistep_pick(dynamics.sites, clock, choices.proposals),
        ]
    kernels += sampled_likelihood_kernels(dynamics, objective)
    t_min, pace, timing, clock_face = _times(dynamics, choices.t_min, isinstance(law, ImagesLaw))
    named = {kernel.name: kernel for kernel in (*kernels, *own, timing)}
    return Program(
        site,
        predict,
        dynamics.end_time,
        t_min,
        named,
        pace,
        (),
        objective,
        choices.proposals,
        dynamics.is_superlinear,
        by_coordinate=by_coordinate,
        solver="trapezoidal" if has_jumps else "multistep",
        dial=clock_face,
    )


def _exact_kernels(law: BoundedLaw, site: Site) -> tuple[dict[str, Kernel], tuple[str, ...]]:
    """Also the names of those that serve one coordinate at a time, which keeps their size apart from `d`."""
    single = law.of_one_coordinate()
    scheme = _SCHEMES[type(law)](single or law, replace(site, d=None) if single else site)
    kernels = {kernel.name: kernel for kernel in scheme.kernels()}
    return kernels, tuple(kernels) if single else ()


def _refuse_absorption(dynamics: Dynamics) -> None:
    for wall in dynamics.walls:
        refuse_where(
            wall.absorbs & wall.absorbs.all(),
            f"The process reaches a wall of {dynamics.space} and stays there{{at}}, so x_t has no density. Add a drift "
            "that points inward at that wall.",
            dynamics.xs[wall.axis],
            wall.points,
        )


def _wall_powers(dynamics: Dynamics) -> Kernel:
    """Near a wall every marginal is in proportion to gap^power, so a network's score needs that pole."""
    powers = np.zeros((2, dynamics.size))
    for wall in dynamics.walls:
        if np.allclose(wall.order, 1, atol=1e-3):
            powers[int(wall.inward < 0), wall.axis] = np.median(wall.power).round(5)
    outputs = (row_output("powers", held("powers", powers.ravel())),)
    return Kernel("walls", "The density's power of the distance to each lower wall, then each upper one.", outputs)


def _sketch_kernels(dynamics: Dynamics, stationary: Stationary | None) -> list[Kernel]:
    """To and from the coordinate that data is sketched in. On the line it is asinh x, which draws in heavy tails."""
    sites, dice, site = dynamics.sites, Dice(), dynamics.sites.site
    there, back = (fn.log, fn.exp) if site.is_orthant else (FUNCTIONS[sp.asinh], FUNCTIONS[sp.sinh])
    low, width = (site.lower, site.upper - site.lower) if site.is_bounded else (0.0, site.period)
    x0, origin = sites.load("x0"), sites.load("origin")
    neutral = (lift(float(dynamics.space.neutral)),) * sites.size
    if stationary is not None and stationary.is_uniform:
        neutral = tuple(low + width * dice.uniform() for _ in x0)
    elif stationary is not None and stationary.grid is not None and stationary.shares is not None:
        neutral = (interpolated(dice.uniform(), stationary.shares, stationary.grid),)
    informed = Buffer("informed", Kind.FLOAT, Level.CONSTANT)[0] > 0
    start = sites.wrapped(select(informed, origin if width else tuple(map(back, origin)), neutral))
    natural = x0 if width else tuple(map(there, x0))
    return [
        Kernel(
            "natural",
            "The coordinate that data is sketched in.",
            (row_output("origin", natural),),
            (sites.inside("x0"),),
            MASK,
        ),
        Kernel(
            "origin",
            "A start for the forward process: from the sketch, or else neutral.",
            (row_output("xt", start, x0),),
            (),
            MASK,
        ),
    ]


def _times(dynamics: Dynamics, t_min: float | None, saturates: bool) -> tuple[float, Pace, Kernel, Dial]:
    """Both choices follow how far a typical site has spread, and how many jumps and relaxations it has been through."""
    times = mesh(dynamics.end_time, dynamics.singular)
    times = times[times <= dynamics.clock.last_time]
    middles, widths = (times + np.append(0, times[:-1])) / 2, np.diff(times, prepend=0)

    def so_far(rate: sp.Expr) -> np.ndarray:
        return np.cumsum(dynamics.typical(rate, middles) * widths)

    jumps, unit = dynamics.jumps, float(dynamics.space.period or 1)
    if (site := dynamics.sites.site).is_bounded or saturates:
        unit = (site.period / 2 or site.upper - site.lower) / 4  # about the spread of data
    declared = [dynamics.declared.diffusion[i, i] / stretch**2 for i, stretch in enumerate(dynamics.stretches)]
    variance = np.max([so_far(entry) for entry in declared], axis=0) / unit**2
    unsettled = variance <= (_UNIFORM_VARIANCE if saturates else np.inf)
    if saturates:
        # Once a law is uniform, more noise changes nothing.
        variance = -_FULL_VARIANCE * np.expm1(-variance / _FULL_VARIANCE)
    spread, every, finite, relaxed = np.sqrt(variance), 0 * times, 0 * times, so_far(dynamics.stiffness)
    for component in jumps.components:
        count = component.efficiency * so_far(component.rate)  # of a singular one, the jumps past size 1
        every += count
        if component.singular is None:
            finite += count
        else:
            width = count ** (1 / dynamics.typical(component.singular.base_index, times[-1]))
            # Only a stable law keeps growing as a power of time; tempered jumps add up as a diffusion does.
            spread += (width if component.is_exact else np.minimum(width, np.sqrt(count))) / unit
    if not np.isfinite(spread + every + relaxed).all():
        raise Error("A rate is not finite before the horizon, or blows up too fast at t = 0.")

    loud = (spread >= min(_FIRST_NOISE, 0.01 * spread[-1] or np.inf)) | (
        every >= min(_FIRST_JUMPS, 0.01 * every[-1] or np.inf)
    )
    t_min = first_time(times, loud, t_min)
    age = np.hypot(spread, np.sqrt(every)) + 1e-300
    common, kept = np.arcsinh(age) + 1e-6 * times / times[-1], np.append(t_min, times[times > t_min])
    timing = time_kernel(times, common + 0.26 * np.log(age) + 0.1 * (relaxed + finite), t_min)
    work = np.ptp(np.interp(kept, times, common + 0.06 * np.log(age) + 0.1 * (relaxed + finite)))
    steps = int(np.clip(_STEPS_PER_WORK * work, Pace.steps, _MOST_STEPS))
    # Narrow modes form while the noise is about their size, whatever that is, so no step may shrink it by much.
    progress = np.interp(kept, times, common + 0.25 * np.log(age) + 0.05 * relaxed + 0.02 * finite)
    pace = Pace(tuple(kept.tolist()), tuple(progress.tolist()), steps, decodes_from_first=bool(jumps.components))
    unsettled &= times > t_min / 2
    clock_face = dial(times[unsettled], (np.arcsinh(2 * age) / 2 + 0.1 * relaxed)[unsettled])
    return t_min, pace, timing, replace(clock_face, informed=clock_face.times[-1] if saturates else np.inf)
