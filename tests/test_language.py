"""What a declaration means, and the declarations that are refused."""

import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.processes import P2, R2, P, R, delta
from torch.distributions import Normal

import dmmc
from dmmc import Finite, Generator, Parameter, Table, t

V = Finite(4)
HOP = R.y - R.x


def test_each_way_to_write_a_term_means_the_same():
    sigma, expected = [[2, 0], [1, 2]], sp.Matrix([[4, 2], [2, 5]])
    for form in (list, np.array, torch.tensor, sp.Matrix):
        assert Generator(R2, volatility=form(sigma)).diffusion == expected
        assert Generator(R2, form([1, 2]), 1).drift == sp.Matrix([1, 2])
    assert Generator(R2, diffusion=3).diffusion == 3 * sp.eye(2)
    assert Generator(R2, volatility=[1, 2]).diffusion == sp.Matrix([[1, 2], [2, 4]])


@pytest.mark.parametrize(("number", "exact"), [(0.1, "1/10"), (1 / 3, "1/3"), (0.1 + 0.2, "3/10"), (1e-7, "10**-7")])
def test_a_float_is_the_fraction_that_it_stands_for(number, exact):
    assert Generator(R, diffusion=number).diffusion[0] == sp.S(exact)


def test_a_parameter_stays_a_symbol_and_has_a_value():
    beta = Parameter("beta", 0.5)
    forward = dmmc.derive(Generator(R, -beta * R.x, 1)).forward(R.x)
    assert forward == -beta * R.x
    assert forward.subs(R.x, 3).evalf() == -1.5
    assert beta != Parameter("beta", 0.6)


def test_a_table_keeps_the_numbers_that_it_was_given():
    array = np.array([0.25, 0.75])
    table = Table("pi", array)
    array[0] = 9
    assert table[V.y].subs(V.y, 0) == sp.Rational(1, 4)


def test_a_declaration_survives_pickling():
    rate = Parameter("beta", Parameter("beta_0", 2) * t) * Table("pi", [1, 2, 3, 4])[V.y]
    copy = pickle.loads(pickle.dumps(Generator(V, jump=rate)))
    assert copy.jump == rate
    assert copy.space.y == V.y


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Generator(V, jump=V.y - 1), r"negative \(-1\) at y = 0"),
        (lambda: Generator(V, jump=0.9 - t), r"negative .* at t = 0\.9"),
        (lambda: Generator(V, jump=Table("Q", 1 - 2 * np.eye(4, k=2))[V.x, V.y]), "negative .* x = 0, y = 2"),
        (lambda: Generator(R, jump=HOP * sp.exp(-(HOP**2))), "negative .* x = .*, y = "),
        (lambda: Generator(R, diffusion=R.x), "not positive semi-definite.* x = -"),
        (lambda: Generator(R2, diffusion=[[1, 2], [2, 1]]), r"not positive semi-definite.*\(-1\)"),
        (lambda: Generator(R2, diffusion=[[1, 0.5], [0, 1]]), "not symmetric.*volatility="),
        (lambda: Generator(R2, [1, 2, 3], 1), "drift has shape .* 2 entries"),
        (lambda: Generator(R2, diffusion=sp.eye(3)), r"diffusion has shape \(3, 3\)"),
        (lambda: Generator(R2, volatility=sp.ones(3, 2)), "volatility has shape .* 2 rows"),
        (lambda: Generator(R2, diffusion=[[1, 0], [1]]), "unequal length"),
        (lambda: Generator(V, jump=np.ones((4, 4))), "dmmc.Table"),
        (lambda: Generator(V, jump=Table("pi", [1, 2, 3])[V.y]), "'pi' has shape .* 4 states"),
        (lambda: Generator(R, diffusion=1, volatility=1), "not both"),
        (lambda: Generator(R, diffusion=sp.Symbol("t")), "stray symbol 't'.*dmmc.t"),
        (lambda: Generator(R, -sp.Symbol("x"), 1), "stray symbol 'x'.*E.x"),
        (lambda: Generator(R, -P.x, 1), "stray symbol 'x'.*E.x"),
        (lambda: Generator(R, diffusion=sp.Symbol("beta")), "stray symbol 'beta'.*dmmc.Parameter"),
        (lambda: Generator(R, -R.y, 1), "E.y belongs in jump"),
        (lambda: Generator(R, "-x", 1), "drift is the string"),
        (lambda: Generator(R, np.sin, 1), "drift is a function"),
        (lambda: Generator(R, diffusion=torch.exp), "diffusion is a function"),
        (lambda: Generator(R, sp.Function("f")(R.x), 1), "undefined function"),
        (lambda: Generator(R, sp.sqrt(R.x), 1), "drift is not real and finite at x = -"),
        (lambda: Generator(R, diffusion=float("nan")), "not real and finite"),
        (lambda: Generator(R, Parameter("a", 1), Parameter("a", 2)), "'a' stands for 2 different values"),
        (lambda: Generator(P, diffusion=1), "leaves Positive.*diffusion does not vanish"),
        (lambda: Generator(P2, [0, -1], volatility=sp.diag(*P2.x)), "leaves Positive.*drift points outward.*x_2 = 0"),
        (lambda: Generator(P, jump=sp.DiracDelta(P.y - P.x + 1)), "jump leaves Positive"),
        (lambda: Generator(V, jump=delta(V.y, 4)), "state 4, which is outside"),
        (lambda: Generator(R, jump=abs(HOP) ** -3), "too many small jumps"),
        (lambda: Generator(R, jump=1 / (1 + abs(HOP))), "too many large jumps"),
        (lambda: Generator(V, drift=1, jump=1), "finite space has no drift"),
        (lambda: Generator(V, jump=sp.DiracDelta(V.y)), "Use sympy.KroneckerDelta"),
        (lambda: Generator(R, jump=delta(R.y, 1)), "Use sympy.DiracDelta"),
        (lambda: Generator(R, -R.x), "no noise"),
        (lambda: Generator(V, jump=delta(V.x, V.y)), "no noise"),
        (lambda: Generator(R, diffusion=1, horizon=0), "horizon must be a positive number"),
        (lambda: Generator(R, diffusion=1, reference="normal"), "reference must be a torch.distributions law"),
        (lambda: Generator(R2, diffusion=1, reference=Normal(torch.zeros(3), 1)), "not one site"),
        (lambda: Generator(dmmc.Real, diffusion=1), "must be a space"),
        (lambda: dmmc.Real(2.5), "must be an integer"),
        (lambda: Finite(1), "number of states"),
        (lambda: Finite(4, reserved=[4]), "reserved state"),
        (lambda: Finite(4, reserved=3), "must be a list"),
        (lambda: Finite(2, reserved=[0, 1]), "every state"),
        (lambda: Parameter("a", R.x), "depends on x"),
        (lambda: Parameter("", 1), "name"),
        (lambda: Table("Q", [1, np.inf]), r"not finite at index \[1\]"),
        (lambda: Table("Q", np.ones((2, 2)))[V.y], "takes 2 indices"),
    ],
)
def test_a_bad_declaration_is_refused(declare, message):
    with pytest.raises(dmmc.Error, match=message):
        declare()


@pytest.mark.parametrize(
    ("declare", "options", "message"),
    [
        (lambda: "vp", {}, "takes a dmmc.Generator"),
        (lambda: Generator(V, jump=delta(V.y, 3)), {}, r"absorbing.*reserved=\[3\].*reserved=\[\]"),
        (lambda: Generator(R, diffusion=sp.Function("g")(t)), {}, "undefined function.*dmmc.Parameter"),
        (lambda: Generator(R, diffusion=1 / t), {}, "blows up .* at t = 0"),
        (lambda: Generator(R2, diffusion=sp.diag(1, 0)), {}, "never reaches some direction"),
        (lambda: Generator(R, diffusion=1), {"predict": "log_ratio"}, "predict='log_ratio'"),
        (lambda: Generator(V, jump=1), {"predict": "noise"}, "predict='noise'"),
        (lambda: Generator(R2, diffusion=[[2, 1], [1, 2]]), {"predict": "velocity"}, "independent coordinates"),
        (lambda: Generator(R, diffusion=1), {"objective": "outgoing"}, "objective"),
        (lambda: Generator(R, diffusion=1), {"backend": "jax"}, "jax"),
        (lambda: Generator(R, diffusion=1), {"t_min": 2}, "t_min"),
        (lambda: Generator(R, diffusion=1), {"t_min": 0}, "t_min"),
    ],
)
def test_compile_refuses_what_it_cannot_run(declare, options, message):
    with pytest.raises(dmmc.Error, match=message):
        dmmc.compile(declare(), **options)
