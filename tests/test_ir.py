"""Random IR programs, run on every back end, against the same formulas under autograd."""

import math
import pickle
import random

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import assert_frequencies
from scipy import stats

from dmmc.ir import functions as fn
from dmmc.ir.gradient import gradient
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.nodes import COLUMN, Buffer, Dice, Level, column_peak, column_pick, column_sum, lift
from dmmc.ir.ops import Kind
from dmmc.ir.program import Pace, Program, Site
from dmmc.ir.rounds import iterate
from dmmc.language import numeric
from dmmc.lower.expressions import Lowering
from dmmc.runtime.launch import Launcher

TIME = Buffer("t", Kind.FLOAT, Level.SAMPLE)[0]
# Each step is written twice: on nodes, and on tensors.
STEPS = [
    (lambda a, b: a * b + a, lambda a, b: a * b + a),
    (lambda a, b: a - (b - a), lambda a, b: 2 * a - b),
    (lambda a, b: a / (2 + b * b), lambda a, b: a / (2 + b**2)),
    (lambda a, b: fn.exp(-abs(a)) * b, lambda a, b: (-a.abs()).exp() * b),
    (lambda a, b: fn.log1p(a * a) - fn.sqrt(1 + b * b), lambda a, b: (1 + a**2).log() - (1 + b**2).sqrt()),
    (
        lambda a, b: fn.expm1mx(fn.sin(a)) + fn.expm1(fn.cos(b)),
        lambda a, b: a.sin().exp() - a.sin() + b.cos().exp() - 2,
    ),
    (
        lambda a, b: fn.where(a < b, -a, fn.log(1 + b * b)),
        lambda a, b: torch.where(a < b, -a, (1 + b**2).log()),
    ),
]


def run(target, kernel, shape, inputs, layouts):
    backend, device = target
    program = Program(Site(""), "", 1.0, 0.0, {kernel.name: kernel}, Pace((), ()), ())
    results = Launcher(program, backend)(kernel.name, shape, torch.device(device), inputs, layouts)
    return {name: result.cpu() for name, result in results.items()}


def output(name, value, width=1):
    return Output(Buffer(name, value.kind, Level.ROW, width), (value,))


@pytest.mark.parametrize(("seed", "columns"), [(0, 3), (1, 37), (2, 700), (3, 2500)])
def test_values_and_gradients_match_autograd(target, seed, columns):
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    data = torch.randn(2, 9, columns, dtype=torch.float64, generator=generator, requires_grad=True)
    index = torch.randint(columns, (2, 9), generator=generator)
    time = torch.rand(2, dtype=torch.float64, generator=generator)
    out, own = Buffer("out", Kind.FLOAT, Level.ROW, columns), Buffer("index", Kind.INT, Level.ROW)[0]

    def combine(first, second):
        on_nodes, on_tensors = choose(STEPS)
        return on_nodes(first[0], second[0]), on_tensors(first[1], second[1])

    column = (out[COLUMN], data)
    row = combine((out[own], data.gather(-1, index[..., None])), (TIME, time[:, None, None]))
    for _ in range(2):
        column = combine(combine(column, row), column)
        others = fn.where(fn.equal(COLUMN, own), 0.0, column[0]), column[1].scatter(-1, index[..., None], 0.0)
        row = combine((column_sum(others[0]) / columns, others[1].mean(-1, keepdim=True)), row)
    (slope,) = gradient(row[0], lift(3.0), out, (COLUMN,))
    kernel = Kernel("random", "", (output("value", row[0]), output("slope", slope, columns)), columns=columns)
    layouts = {"value": ((2, 9, 1), torch.float64), "slope": (data.shape, torch.float64)}

    found = run(
        target,
        pickle.loads(pickle.dumps(kernel)),
        (2, 9),
        {"out": data.detach(), "index": index, "t": time},
        layouts,
    )

    torch.testing.assert_close(found["value"], row[1].detach(), rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(found["slope"], torch.autograd.grad(3 * row[1].sum(), data)[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("columns", [6, 300, 5000])
def test_pick_never_takes_a_column_of_zero_weight(target, columns):
    weights = torch.zeros(6, columns)
    weights[:4, [1, columns - 2]] = torch.tensor([0.25, 0.75])
    weights[5, 2] = math.nan
    fractions = torch.tensor([0, 0.2499, 0.25, 1 - 2.0**-53, 0.5, 0.5], dtype=torch.float64)
    picked = column_pick(Buffer("out", Kind.FLOAT, Level.ROW, columns)[COLUMN], TIME)
    kernel = Kernel("pick", "", (output("picked", picked),), columns=columns, wide_rows=True)
    found = run(target, kernel, (6,), {"out": weights, "t": fractions}, {"picked": ((6,), torch.int64)})
    assert found["picked"].tolist() == [1, 1, columns - 2, columns - 2, -1, -1]


def test_peak_orders_negative_numbers_and_infinities(target):
    rows = torch.tensor([[-3.0, -1, -2] * 4, [-math.inf, -5e37, -math.inf] * 4, [-1e-3, 2e-3, 0] * 4])
    kernel = Kernel(
        "top", "", (output("top", column_peak(Buffer("out", Kind.FLOAT, Level.ROW, 12)[COLUMN])),), columns=12
    )
    assert run(target, kernel, (3,), {"out": rows}, {"top": ((3,), torch.float32)})["top"].equal(rows.amax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_keep_their_digits_and_their_edges(target, dtype):
    sizes = torch.logspace(-15, 1.9, 400, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, 1e30, -1e30, 1e-30, -math.inf, math.nan], dtype=dtype)])
    value = Buffer("x", Kind.FLOAT, Level.ROW)[0]
    names = ("exp", "expm1", "expm1mx", "log", "log1p")
    kernel = Kernel("functions", "", tuple(output(name, value.apply(name)) for name in names))

    found = run(target, kernel, x.shape, {"x": x}, dict.fromkeys(names, (x.shape, dtype)))

    wide = x.double()
    series = sum(wide**k / math.gamma(k + 1) for k in range(2, 25))
    expected = {name: getattr(wide, name)() for name in names if name != "expm1mx"}
    expected["expm1mx"] = torch.where(wide.abs() < 1, series, wide.expm1() - wide)
    # A GPU's exponential loses digits in proportion to its argument.
    ulps = 200 if target[1] == "cuda" or target[0] == "torch" else 40
    for name in names:
        tolerance = torch.finfo(dtype).eps * (ulps if name == "expm1mx" or target[1] == "cuda" else 8)
        torch.testing.assert_close(found[name], expected[name].to(dtype), rtol=tolerance, atol=2e-38, equal_nan=True)


def test_zero_terms_vanish_and_slow_factors_leave_the_inner_loop():
    x = Buffer("x", Kind.FLOAT, Level.ROW)[0]
    assert (x * (TIME - TIME) + fn.exp(x) * 0).equals(0)
    assert fn.where(lift(False) & (x < 1), x, TIME) is TIME
    assert (x * TIME / fn.exp(TIME)).args[1] is x


def test_rounds_go_on_until_each_row_is_done(target):
    dice, rate = Dice(), Buffer("rate", Kind.FLOAT, Level.ROW)[0]

    def advance(now):
        wait = now["wait"] - fn.log(dice.uniform()) / rate
        return {"wait": wait, "count": now["count"] + fn.where(wait < TIME, 1, 0)}, wait < TIME

    rounds, final = iterate({"wait": 0.0, "count": 0}, rate > 0, advance)
    kernel = pickle.loads(pickle.dumps(Kernel("poisson", "", (output("count", final["count"]),), rounds=rounds)))
    rates, times = torch.tensor([0.0, 3.0]).repeat(2, 1500), torch.tensor([1.0, 4.0])
    given = {"rate": rates, "t": times, "seed": torch.tensor(5)}
    counts = run(target, kernel, rates.shape, given, {"count": (rates.shape, torch.int64)})["count"]
    assert not counts[:, ::2].any()
    for row, mean in zip(counts[:, 1::2], (3, 12), strict=True):
        assert_frequencies(row, stats.poisson.pmf(range(60), mean))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_accepted_function_matches_numpy(target, dtype):
    x = sp.Symbol("x", real=True)
    unary = [f for f in numeric.FUNCTIONS if issubclass(f, sp.Function) and f not in (sp.Mod, sp.KroneckerDelta)]
    expressions = [f(x) for f in unary if f is not sp.DiracDelta] + [sp.Mod(x, 3), sp.Max(x, 1, -x), sp.sin(1000 * x)]
    values = torch.tensor([[-9.3, -1.7, -0.75, -0.01, 1e-4, 0.3, 0.875, 1.5, 7.9, 21.0]], dtype=torch.float32).to(dtype)
    nodes = tuple(map(Lowering({x: Buffer("x", Kind.FLOAT, Level.ROW)[0]}).value, expressions))
    kernel = Kernel("functions", "", (Output(Buffer("all", Kind.FLOAT, Level.ROW, len(nodes)), nodes),))
    found = run(target, kernel, (1, 10), {"x": values}, {"all": ((10, len(nodes)), dtype)})["all"]
    for expression, column in zip(expressions, found.T.numpy(), strict=True):
        expected = numeric.evaluate(expression, {x: values[0].double().numpy()})
        known = np.isfinite(expected) & ((values[0] > 0).numpy() | (not expression.has(sp.loggamma, sp.factorial)))
        rtol = 1e-11 if dtype == torch.float64 else 2e-3 if expression == sp.sin(1000 * x) else 3e-5
        np.testing.assert_allclose(column[known], expected[known], rtol, atol=1e-30, err_msg=str(expression))
