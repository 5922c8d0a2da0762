"""Going past each limit in docs/limits.md gives an error that names it."""

import numpy as np
import pytest
import sympy as sp
import torch

import dmmc
from dmmc import Finite, Generator, Parameter, Real, processes, t

R = Real()
HOP = R.y - R.x


def compiled(space, **terms):
    return dmmc.compile(Generator(space, **{name: term(space) for name, term in terms.items()}), backend="torch")


def linear(slope):
    return compiled(Real(len(slope)), drift=lambda E: slope @ E.x, diffusion=lambda E: 1)


def ring(d):
    return np.eye(d, k=1) - np.eye(d, k=-1) - np.eye(d)


def by_site(count):
    beta = Parameter("scale", np.linspace(1, 2, count)) * sp.exp(sp.sin(5 * t))
    return dmmc.compile(Generator(R, -beta * R.x, beta))


def mlp(generator, data, predict=None):
    return dmmc.MLP(dmmc.compile(generator, predict, backend="torch"), data)


PAST = {
    "nodes": (lambda: Generator(R, diffusion=sp.Add(*(t**k for k in range(2000)))), "limit of 5000 nodes"),
    "coordinates": (lambda: Real(1025), "site dimension .* limit of 1024"),
    "coordinates written out": (
        lambda: compiled(Real(17), drift=lambda E: E.x.applyfunc(sp.tanh), diffusion=lambda E: 1),
        "more than 16 coordinates",
    ),
    "simplex": (lambda: processes.wright_fisher(17), "past a limit.*16"),
    "coupled coordinates": (
        lambda: compiled(Real(9), drift=lambda E: sp.Matrix(np.eye(9, k=1)) * E.x - t * E.x, diffusion=lambda E: 1),
        "limit of 8",
    ),
    "operators": (lambda: dmmc.derive(Generator(Real(65), diffusion=1)).forward(1), "limit of 64"),
    "stiff wide drift": (lambda: linear(100 * ring(512)), "too stiff.*limit of about 192"),
    "panels of a Gaussian law": (
        lambda: compiled(R, diffusion=lambda E: sp.exp(sp.sin(10**5 * t))),
        "limit of 4096 time panels",
    ),
    "values by site": (lambda: by_site(65), "limit of 64"),
    "states": (lambda: Finite(2**24 + 1), "number of states .* limit of 16777216"),
    "dense states": (lambda: compiled(Finite(4097), jump=lambda E: E.x + E.y), "limit of 4096"),
    "inseparable states": (lambda: compiled(Finite(1025), jump=lambda E: 1 / (1 + t + E.x)), "limit of 1024 states"),
    "panels of a chain": (
        lambda: compiled(Finite(3), jump=lambda E: 10**5 * (E.x + t * E.y)),
        "limit of 4096 time panels",
    ),
    "counts": (lambda: dmmc.compile(processes.blackout(), backend="torch").corrupt([2**31], 0.5), "2147483648"),
    "jump terms": (
        lambda: compiled(R, jump=lambda E: sum(sp.DiracDelta(HOP - k) for k in range(1, 34))),
        "limit of 32 terms",
    ),
    "jumps": (lambda: compiled(R, jump=lambda E: 20_000 * sp.exp(-(HOP**2))), "limit of 32767"),
    "jump tail": (lambda: compiled(R, jump=lambda E: (1 + HOP**2) ** -0.6), "no finite mass"),
    "proposals": (lambda: dmmc.compile(processes.torus_jumps(), proposals=66), "limit of 64"),
    "numbers of an MLP": (lambda: mlp(processes.edm(), torch.randn(4, 1025)), "limit of 1,024"),
    "counts of an MLP": (lambda: mlp(processes.blackout(), torch.full((4, 1), 4096)), "limit of 4,096"),
    "ratios of an MLP": (lambda: mlp(processes.uniform(129), torch.ones(4, 1).long(), "log_ratio"), "at most 128"),
}


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit(name):
    call, message = PAST[name]
    with pytest.raises(dmmc.Error, match=message):
        call()


def test_a_simulation_of_too_many_steps(monkeypatch):
    monkeypatch.setattr("dmmc.emit.torch_printer.MAX_ROUNDS", 200)  # all 65,535 would take a minute
    model = dmmc.compile(Generator(R, -(10**6) * sp.tanh(R.x), 1), backend="torch")
    with pytest.raises(dmmc.Error, match="limit of 65535 steps"):
        model.corrupt([0.0], 1.0)
