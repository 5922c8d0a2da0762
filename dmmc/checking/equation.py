"""How well the compiled law solves ∂p/∂t = L*p: by its density on a discrete space, and else by its samples."""

from __future__ import annotations

import numpy as np
import sympy as sp
import torch

from dmmc.checking.finding import Finding, listed, measured
from dmmc.checking.toy import Toy
from dmmc.jumps.measure import JumpMeasure
from dmmc.jumps.probes import CUTOFF, dice_in, thrown
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.symbols import t
from dmmc.runtime.model import Model

_NAME = "forward equation"
_TIMES = (0.1, 0.35, 0.7)
_MOST_PAIRS, _MOST_COUNT = 2**21, 2048
_DRAWS = 40_000
_SIMPSON = np.array([1, 4, 2, 4, 1]) / 12


def by_density(generator: Generator, model: Model, toy: Toy) -> Finding:
    """Inflow less outflow against the change in p, relative to the size of all three."""
    space, states, worst = generator.space, np.arange(_MOST_COUNT if model.site.moves else model.site.states), (0.0, "")
    for start in toy.points[::2].tolist():
        for time in model.horizon * np.array(_TIMES):
            step, tokens = 1e-5 * time, torch.from_numpy(states).expand(3, -1)
            times = torch.tensor([time - step, time, time + step])
            before, now, after = model.log_transition(tokens, torch.full_like(tokens, start), times).exp().numpy()
            x = np.argsort(-now)[
                : min(int((now > 1e-9 * now.max()).sum()), max(4, _MOST_PAIRS // len(states) // 16)), None
            ]
            arriving, leaving = (
                np.where(x == states, 0, evaluate(generator.jump, {t: time, space.x: source, space.y: target}))
                for source, target in ((states, x), (x, states))
            )
            x = x[:, 0]
            inflow, outflow, change = arriving @ now, leaving.sum(1) * now[x], (after - before)[x] / (2 * step)
            errors = np.abs(change - inflow + outflow) / (inflow + outflow + now[x] / model.horizon)
            worst = max(worst, (float(errors.max()), f"t = {time:.3g}, x0 = {start}, x = {x[errors.argmax()]}"))
    return measured(_NAME, worst[0], 1e-4, "relative residual", worst[1])


def by_samples(generator: Generator, model: Model, toy: Toy) -> Finding:
    """E f(x_t) must change by ∫ E L f, for waves f = exp(iξ·x) as long as x_t is wide. The unit is a standard error."""
    jumps = JumpMeasure(generator) if generator.jump != 0 else None
    space, random, worst = generator.space, np.random.default_rng(0), (0.0, "")
    site = model.site
    x0 = toy.points[2].expand(_DRAWS, *toy.points.shape[1:])
    for middle in model.horizon * np.array(_TIMES):
        times = middle * np.linspace(0.85, 1.15, len(_SIMPSON))
        clouds = [
            model.corrupt(x0, time, generator=torch.Generator().manual_seed(i)).reshape(_DRAWS, -1).numpy()
            for i, time in enumerate(times)
        ]
        widths = np.subtract(*np.quantile(clouds[2], [0.9, 0.1], axis=0))
        for _ in range(3):
            xi = random.choice([-1.5, 1.5], len(widths)) * random.uniform(0.5, 2) / np.where(widths > 0, widths, 1)
            xi = xi / np.sqrt(len(xi))
            if model.site.period:
                turn = 2 * np.pi / model.site.period
                xi = turn * np.sign(xi) * np.ceil(np.abs(xi) / turn)
            # At a reflecting wall only a function with no slope there obeys the equation: a standing wave.
            waves, origin = [xi], 0.0
            if site.is_bounded and not site.simplex:
                turn, origin = np.pi / (site.upper - site.lower), site.lower
                xi = turn * np.ceil(np.abs(xi) / turn) * (np.arange(len(xi)) == random.integers(len(xi)))
                waves = [xi, -xi]
            terms = [
                sum(sign * np.exp(1j * (cloud - origin) @ k) for k in waves)
                for sign, cloud in ((1, clouds[-1]), (-1, clouds[0]))
            ]
            for weight, time, cloud in zip(_SIMPSON, times, clouds, strict=True):
                points = {t: time, CUTOFF: 0.05 / np.abs(xi).sum(), **dict(zip(space.xs, cloud.T, strict=True))}
                flow = sum(
                    _symbol(generator, jumps, points, k, random) * np.exp(1j * (cloud - origin) @ k) for k in waves
                )
                terms.append(-weight * (times[-1] - times[0]) * flow)
            error = np.sqrt(sum(np.var(term) for term in terms) / _DRAWS) + 2e-4
            residual = abs(sum(np.mean(term) for term in terms)) / error
            worst = max(worst, (float(residual), f"t = {middle:.3g}, x0 = {listed(x0[0].view(-1))}, ξ = {listed(xi)}"))
    return measured(_NAME, worst[0], 5, "residual of E exp(iξ·x), in standard errors:", worst[1])


def _symbol(
    generator: Generator, jumps: JumpMeasure | None, points: dict, xi: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """L f/f at each point, with one draw per component for the integral over jumps."""
    drift, diffusion, waves = generator.drift, generator.diffusion, sp.Matrix(xi)
    symbol = np.zeros(_DRAWS, complex)
    if jumps is not None:
        drift, diffusion = drift + jumps.drift, diffusion + jumps.diffusion
        dice = dice_in(jumps.drift, *(value for c in jumps.components for value in c.shape.draw.values()))
        points = points | thrown(dice, random.uniform(size=(len(dice), _DRAWS)))
        for component in jumps.components:
            drawn = points | {z: evaluate(value, points) for z, value in component.shape.draw.items()}
            pairs = zip(generator.space.xs, component.term.displacement, strict=True)
            phase = evaluate(waves.dot([jumps.chart.moved(x, z) - x for x, z in pairs]), drawn)
            symbol += evaluate(component.rate * component.acceptance, drawn) * np.expm1(1j * phase)
    return symbol + 1j * evaluate(waves.dot(drift), points) - evaluate(waves.dot(diffusion * waves), points) / 2
