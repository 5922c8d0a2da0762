"""The generated code, as a user reads it."""

import ast
from pathlib import Path

import pytest
import sympy as sp

import dmmc

SHOWN = ["geometric_brownian", "masking", "uniform", "variance_preserving"]


@pytest.mark.parametrize("name", SHOWN)
def test_kernels_folder_is_current(name):
    shown = Path(__file__).parents[1] / "kernels" / f"{name}.py"
    assert shown.read_text() == dmmc.compile(getattr(dmmc.processes, name)()).source("triton"), "run make kernels"


@pytest.mark.parametrize("backend", ["triton", "numba", "torch"])
def test_a_name_cannot_become_code(backend):
    def code(name):
        rate = dmmc.Parameter(name, 3)
        generator = dmmc.Generator(E, jump=rate * dmmc.Table(name + "!", [0.5, 0.25, 0.25])[E.y])
        return ast.dump(ast.parse(dmmc.compile(generator).source(backend)))

    E = dmmc.Finite(3)
    assert code('"""\nimport os  # {0} \\ β\r') == code("plain")


def test_a_parameters_value_is_no_part_of_the_code():
    first, second = (dmmc.compile(dmmc.processes.variance_preserving(*ends)) for ends in ((0.1, 20), (0.3, 12)))
    assert first.source("numba") == second.source("numba")


def test_a_masking_loss_collapses_to_cross_entropy_however_it_is_written():
    E = dmmc.Finite(1000, reserved=[7])
    rate = sp.Piecewise((2 * dmmc.t / (1 - dmmc.t**2), sp.Eq(E.y, 7)), (0, True)) * (1 - sp.KroneckerDelta(E.x, 7))
    functions = ast.parse(dmmc.compile(dmmc.Generator(E, jump=rate)).source("triton")).body
    loss = ast.unparse(next(f for f in functions if getattr(f, "name", "") == "loss"))
    # One logarithm per row, of the softmax's normaliser, and none per column.
    assert (loss.count("tl.log("), loss.count("log1p(")) == (1, 0)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(dmmc.Error, match="triton, numba, torch"):
        dmmc.compile(dmmc.processes.masking(5)).source("cuda")
