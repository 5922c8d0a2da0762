"""Noising by simulation, for a generator with no known transition law.

Each site keeps its own clock. It moves by Heun steps that shorten where the drift is stiff, and stops a step at the
exact time of a jump. A pure jump process with constant rates is thereby simulated without error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy as sp

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Check, Kernel
from dmmc.ir.matrix import Vector, plus
from dmmc.ir.nodes import Dice, Node, Value, lift, named
from dmmc.ir.rounds import MAX_ROUNDS, Variables, iterate
from dmmc.jumps.measure import Component
from dmmc.jumps.terms import product
from dmmc.language.symbols import t
from dmmc.schemes.common import MASK, row_output
from dmmc.schemes.dynamics import Dynamics, Values, chosen, select

LEAST_STEPS = 128
_MOST_CHANGE = 0.1
_MOST_STEPS_FOR_NOISE = 1024
# Between reflecting walls, the noise of a step then spans a twentieth of the width.
_WALL_UNREST = 20


def simulated_noising(dynamics: Dynamics) -> Kernel:
    sites, dice, time = dynamics.sites, Dice(), dynamics.clock.t
    components, x0 = dynamics.jumps.components, sites.load("x0")
    names = [f"x_{i + 1}" for i in range(dynamics.size)]
    cutoff = dynamics.cutoff(time, 0.5 * time, fewest=64, most=2048)
    total_rate = sp.Add(*(component.rate for component in components))
    guarded = not all(component.is_exact for component in components)
    covered = product(component.assurance.covered for component in components)

    def advance(now: Variables) -> tuple[Mapping[str, Value], Node]:
        x, left, changed = tuple(now[name] for name in names), now["left"], {}
        step, start = left, time - left
        if dynamics.moves or total_rate.has(t):
            step = named("step", fn.minimum(left, _longest_step(dynamics, x, start, time, cutoff, dice)))
        if components:
            rate = named("rate", dynamics.at(x, start + 0.5 * step, cutoff)(total_rate), "of candidate jumps")
            due = now["wait"] < rate * step
            changed["wait"] = fn.where(due, -fn.log(dice.uniform()), now["wait"] - rate * step)
            step = fn.where(due, now["wait"] / rate, step)
        if dynamics.moves:
            x = _moved(dynamics, x, start + 0.5 * step, step, cutoff, dice)
        if components:
            z, taken, overshoots = _candidate(dynamics, dynamics.at(x, start + step, cutoff, dice), dice)
            if guarded:
                changed["astray"] = (due & overshoots) | (dynamics.at(x, start)(covered) < 1)
            x = select(due & taken, dynamics.jumped(x, z), x)
        changed |= {"left": left - step, **dict(zip(names, x, strict=True))}
        return changed, (step < left) & sites.contains(x) & ~changed.get("astray", lift(False))

    first: dict[str, Value] = {"left": time, **dict(zip(names, x0, strict=True))}
    first |= {"wait": -fn.log(dice.uniform())} if components else {}
    first |= {"astray": False} if guarded else {}
    rounds, final = iterate(first, MASK & (time > 0) & sites.contains(x0), advance)
    xt = tuple(final[name] for name in names)
    finishes = Check(
        ~rounds.unfinished,
        "x0",
        f"From x0 = {{value}} {{place}} the forward process needs more than the limit of {MAX_ROUNDS} steps: it "
        "explodes, or is too stiff there. Lower its rates or the horizon, or scale the data.",
    )
    fits = [envelope_check(~final["astray"], components)] if guarded else []
    checks = (*dynamics.clock.from_zero, sites.inside("x0"), *fits, finishes, sites.noised_fits(xt))
    outputs = (row_output("xt", xt),)
    return Kernel(
        "corrupt", "Simulates the forward process up to t.", outputs, checks, wide_rows=dynamics.wide, rounds=rounds
    )


def envelope_check(holds: Node, components: Sequence[Component]) -> Check:
    covered = sp.And(*(component.assurance.covered for component in components))
    return Check(
        holds,
        "x0",
        "From x0 = {value} {place} the forward process reaches a state or time at which the jump kernel has outgrown "
        f"its envelope, so jumps would be lost{'' if covered == sp.true else f' (the envelope holds for {covered})'}. "
        "Scale the data to about unit size, or write the kernel as a sum of terms that each keep their shape as "
        "their centre and width move, times bounded factors.",
    )


def _candidate(dynamics: Dynamics, values: Values, dice: Dice) -> tuple[Vector, Node, Node]:
    """Draws from a component picked by its rate: the displacement, whether it is taken, whether it breaks its bound."""
    components = dynamics.jumps.components
    picks = chosen(values.each(component.rate for component in components), dice)
    z, chance, overshoots = (lift(0.0),) * dynamics.size, lift(1.0), lift(False)
    for number, (component, pick) in enumerate(zip(components, picks, strict=True)):
        own, acceptance = dynamics.throw(component, values)
        z, chance = select(pick | (number == 0), own, z), fn.where(pick | (number == 0), acceptance, chance)
        overshoots |= pick & (acceptance > component.assurance.ceiling)
    return z, lift(True) if chance.equals(1) else dice.uniform() < chance, overshoots


def _longest_step(dynamics: Dynamics, x: Vector, start: Node, end: Node, cutoff: Node, dice: Dice) -> Node:
    step = end / LEAST_STEPS
    if dynamics.singular:
        step = fn.minimum(step, _MOST_CHANGE * (dynamics.end_time - start))
    values = dynamics.at(x, fn.minimum(start + 0.5 * step, end), cutoff, dice)
    # Where the noise changes its own size quickly, as near a wall, steps shorten too, but not without end.
    unrest = lift(0.0)
    for i, (coordinate, stretch) in enumerate(zip(dynamics.xs, dynamics.stretches, strict=True)):
        if (variance := dynamics.noise[i, i]).has(coordinate):
            unrest += values((variance.diff(coordinate) * stretch) ** 2) / (values(variance) + 1e-30)
        if dynamics.reflecting:
            unrest += _WALL_UNREST / float(dynamics.space.upper - dynamics.space.lower) ** 2 * values(variance)
    rate = values(dynamics.stiffness) + fn.minimum(2 * unrest, _MOST_CHANGE * _MOST_STEPS_FOR_NOISE / end) * (
        not unrest.equals(0)
    )
    return step if rate.equals(0) else fn.where(rate * step > _MOST_CHANGE, _MOST_CHANGE / rate, step)


def _moved(dynamics: Dynamics, x: Vector, time: Node, step: Node, cutoff: Node, dice: Dice) -> Vector:
    values, drift = dynamics.at(x, time, cutoff, dice), dynamics.in_step_coordinates(list(dynamics.drift))
    diffusion = dynamics.noise_at(values)
    root = diffusion.cholesky()
    noise = tuple(named("noise", fn.sqrt(step) * entry) for entry in root(tuple(dice.normal() for _ in x)))
    slopes = values.each(drift)
    guess = dynamics.stepped(x, plus(noise, (step * slope for slope in slopes)), diffusion)
    later = dynamics.at(guess, time, cutoff, dice).each(drift)
    means = (a if a is b else 0.5 * (a + b) for a, b in zip(slopes, later, strict=True))
    return dynamics.stepped(x, plus(noise, (step * slope for slope in means)), diffusion)
