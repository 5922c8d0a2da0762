"""Declarations share a key only if they are the same."""

import numpy as np
import pytest
import sympy as sp
import torch
from torch.distributions import Laplace, Normal

import dmmc
from dmmc import Finite, Generator, Parameter, Real, Table, t
from dmmc.language import fingerprint as module
from dmmc.language.fingerprint import fingerprint

R, R2, F, WIDE = Real(), Real(2), Finite(3), Real(20)
NEXT = 0.123456789 + 1e-15


def large(entry):
    """Its middle is left out when it is printed."""
    weights = np.ones(2000)
    weights[1000] = entry
    return Generator(Finite(2000), jump=Table("w", weights)[F.y])


def declarations():
    plain = [Generator(space, diffusion=1) for space in (R, Real(1), R2, dmmc.Torus(), dmmc.Torus(period=2))]
    return [
        *plain,
        *(Generator(dmmc.Interval(0, end), diffusion=1) for end in (1, 2)),
        *(Generator(R, diffusion=rate) for rate in (2, t, Parameter("t", 1), Parameter("b", t), Parameter("b", 2 * t))),
        *(Generator(R, diffusion=Parameter("b", v)) for v in (1, 0.123456789, NEXT, [1, 2], [2, 1], [[1], [2]])),
        *(Generator(R, diffusion=Parameter("b", t * Parameter("c", value))) for value in (1, 2)),
        Generator(R, 1, 2),
        Generator(R, 2, 1),
        Generator(R, diffusion=1, horizon=2),
        Generator(R, diffusion=1, compensated=True),
        Generator(R, diffusion=1, transition=sp.exp(-((R.x - R.x0) ** 2) / (2 * t)) / sp.sqrt(2 * sp.pi * t)),
        *(Generator(R2, diffusion=1, auxiliary={x: Normal(0.0, 1.0)}) for x in R2.x),
        *(Generator(R2, diffusion=1, auxiliary={R2.x[1]: law}) for law in (Normal(0.0, 1.00001), Laplace(0.0, 1.0))),
        *(Generator(Finite(3, reserved), jump=1) for reserved in (None, [], [0], [1])),
        *(Generator(F, jump=Table("Q", rates)[F.x, F.y]) for rates in (np.tri(3), np.tri(3).T)),
        Generator(F, jump=Table("Q", np.tri(3))[F.y, F.x]),
        *map(large, (1, 1 + 1e-15)),
        *(Generator(WIDE, diffusion=np.eye(20) + entry) for entry in (0.123456789, NEXT)),
    ]


def test_declarations_that_differ_in_anything_have_different_keys_and_equal_ones_share_theirs():
    keys = list(map(fingerprint, declarations()))
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert list(map(fingerprint, declarations())) == keys


def test_a_dummy_is_known_by_its_place():
    a, b, c = (sp.Dummy("r") for _ in range(3))
    assert fingerprint(a, b, a) == fingerprint(c, a, c) != fingerprint(a, b, b)


@pytest.mark.parametrize("version", [(module, "_SOURCE"), (module, "_SCIPY"), (sp, "__version__"), (np, "__version__")])
def test_the_key_covers_the_code(monkeypatch, version):
    before = fingerprint(t)
    monkeypatch.setattr(*version, "another")
    assert fingerprint(t) != before


def test_a_class_of_the_users_has_no_key_and_still_compiles():
    class Shifted(Laplace):
        def sample(self, shape):
            return super().sample(shape) + 100

    generator = Generator(R2, diffusion=1, auxiliary={R2.x[1]: Shifted(0.0, 1.0)})
    assert fingerprint(generator) is None
    assert dmmc.compile(generator, backend="torch").corrupt(torch.zeros(4), 0.5)[:, 1].min() > 50
