"""The backward process under any potential on the unit torus, solved spectrally, and a sampler's error against it."""

import itertools

import numpy as np
import torch
from scipy.integrate import solve_ivp

from oracles.checks import seeded

SIZE = 24
# Runs end well before 0, whose step decodes.
START, END = 2.0, 1.0


def backward_law(d, potential, drift, diffusion, jumps=()):
    """The points of a grid, and their masses at `END` from the uniform law at `START`.

    `drift` and `diffusion` give nested lists over the coordinates. `jumps` lists (axis, cells, rate at the origin).
    """
    x = np.array(np.meshgrid(*[np.arange(SIZE) / SIZE] * d, indexing="ij"))
    waves = 2j * np.pi * np.array(np.meshgrid(*[np.fft.fftfreq(SIZE, 1 / SIZE)] * d, indexing="ij"))
    b, D = drift(*x), diffusion(*x)

    def slope(field, axis):
        return np.fft.ifftn(waves[axis] * np.fft.fftn(field)).real

    def change(elapsed, flat):
        p, total = flat.reshape(x[0].shape), 0
        log = potential(torch.tensor(x.reshape(d, -1).T), torch.tensor(START - elapsed)).numpy().reshape(p.shape)
        for i in range(d):
            reversed_drift = sum(D[i][j] * slope(log, j) + slope(D[i][j] + 0 * p, j) for j in range(d)) - b[i]
            total += slope(sum(slope(D[i][j] * p, j) for j in range(d)) / 2 - reversed_drift * p, i)
        for axis, cells, rate in jumps:
            flux = p * np.roll(rate(*x) * np.exp(log), cells, axis) / np.exp(log)
            total += np.roll(flux, -cells, axis) - flux
        return total.ravel()

    solved = solve_ivp(change, (0, START - END), np.full(SIZE**d, SIZE**-d), rtol=1e-6, atol=1e-9)
    return x.reshape(d, -1).T, solved.y[:, -1]


def first_waves(x, masses=None):
    """The means of the longest waves."""
    x, d = torch.as_tensor(x).reshape(len(x), -1), x.shape[1] if x.ndim > 1 else 1
    numbers = [k for k in itertools.product((-1, 0, 1), repeat=d) if k > (0,) * d]
    phases = 2 * torch.pi * x @ torch.tensor(numbers, dtype=x.dtype).T
    values = torch.cat([phases.cos(), phases.sin()], 1)
    return values.mean(0).numpy() if masses is None else masses @ values.numpy()


def errors(model, net, shape, law, solver, counts):
    """For each count of equal steps, how far the longest waves are from those of `law`."""
    start = torch.quasirandom.SobolEngine(law[0].shape[1]).draw(shape[0]).view(shape)
    options = {"solver": solver, "start": start, "start_time": START, "generator": seeded()}

    def error(count):
        # Jumps lag the grid by about half of the next step, so that one is tiny.
        states = model.trajectory(net, shape, steps=[*np.linspace(START, END, count + 1), END - 1e-6], **options)
        return np.linalg.norm(first_waves(next(x for t, x in states if t == END)) - first_waves(*law))

    return np.array([error(count) for count in counts])
