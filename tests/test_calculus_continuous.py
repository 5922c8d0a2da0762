"""The calculus on continuous spaces, against its definitions, quadrature and Fourier symbols."""

import itertools
import math
import pickle

import mpmath
import numpy as np
import pytest
import sympy as sp
from scipy.integrate import quad
from sympy import DiracDelta as delta

import dmmc
from dmmc import t

R, P, R2 = dmmc.Real(), dmmc.Positive(), dmmc.Real(2)
x, z = R.x, R.y - R.x
TIME = 0.4


def at(expr, space, *point):
    return float(expr.subs({**dict(zip(space.xs, point, strict=True)), t: TIME}).evalf())


def close(found, expected, tolerance=1e-8):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def random_diffusion(seed):
    """A generator on Real(2) with a non-linear drift and a state-dependent, full volatility."""
    random = np.random.default_rng(seed)
    a, b = R2.x

    def term():
        c = random.integers(-9, 10, 4) / 10
        return c[0] + c[1] * a * t + c[2] * sp.sin(b) + c[3] * a * b

    drift, volatility = sp.Matrix([term(), term()]), sp.Matrix(2, 2, lambda i, j: term())
    return dmmc.derive(dmmc.Generator(R2, drift, volatility=volatility)), drift, volatility


@pytest.mark.parametrize("seed", range(3))
def test_a_diffusion_matches_finite_differences_and_its_adjoint(seed):
    d, drift, volatility = random_diffusion(seed)
    a, b = R2.x
    f, g = sp.sin(a + 2 * b) + a**2 * b, sp.exp(-((a - 0.5) ** 2) - b**2 + a * b / 2)

    def numeric(expr, module="numpy"):
        return sp.lambdify((a, b), expr.subs(t, TIME), module)

    point = (0.3, -0.7)
    first = [mpmath.diff(numeric(f, "mpmath"), point, n) for n in ((1, 0), (0, 1))]
    second = [[mpmath.diff(numeric(f, "mpmath"), point, (2 - i - j, i + j)) for j in (0, 1)] for i in (0, 1)]
    sigma = numeric(volatility)(*point)
    expected = numeric(drift)(*point)[:, 0] @ first + np.sum(sigma @ sigma.T * np.array(second)) / 2
    close(at(d.forward(f), R2, *point), float(expected))

    grid = np.meshgrid(*[np.linspace(-8, 8, 81)] * 2)
    close(numeric(d.forward(f) * g)(*grid).sum(), numeric(f * d.adjoint(g))(*grid).sum())


JUMPS = {
    "state-dependent": dmmc.Generator(R, -x, 1 + x**2, (2 + sp.sin(x)) * sp.exp(-((R.y - x / 2 - 1) ** 2))),
    "Laplace, compensated": dmmc.Generator(R, t * x, jump=sp.exp(-2 * abs(z - 0.3)) / (1 + x**2), compensated=True),
    "one-sided, infinite variation": dmmc.Generator(
        R, jump=sp.Heaviside(z) * (2 + sp.cos(x)) * sp.exp(-abs(z)) / abs(z) ** 2.5, compensated=True
    ),
    "atoms": dmmc.Generator(R, jump=(1 + x**2) * delta(R.y - 2 * x) + t * delta(z - 0.5), compensated=True),
    "positive": dmmc.Generator(P, 1 - P.x, P.x, P.x * sp.exp(-P.x * P.y - P.y), compensated=True),
}


@pytest.fixture(params=["diffusion", *JUMPS], scope="module")
def case(request):
    """A derivation, four positive functions, and a way to evaluate at a point."""
    d = random_diffusion(7)[0] if request.param == "diffusion" else dmmc.derive(JUMPS[request.param])
    space = d.generator.space
    a, b = space.xs[0], space.xs[-1]
    functions = (
        sp.exp(-(a**2) / 2) * (2 + sp.sin(b)),
        1 / (1 + (a - 1) ** 2 + b**4),
        sp.exp(-((a - 1) ** 2)) + sp.exp(-((b + t) ** 2) / 2),
        sp.exp(-3 * a**2 / 2 + b / 2),
    )
    return d, functions, lambda expr: at(expr, space, *(0.45, -0.3)[: len(space.xs)])


def test_carre_du_champ_and_doob_equal_their_definitions(case):
    d, (u, f, h, _), value = case
    adjoint = [value(d.adjoint(g)) for g in (u * f, f, u)]
    close(value(d.carre_du_champ(u, f)), adjoint[0] - value(u) * adjoint[1] - value(f) * adjoint[2])
    close(value(d.doob(h, f)), (value(d.forward(h * f)) - value(f * d.forward(h))) / value(h))
    close(value(d.doob(h, f, rate=u)), value(d.forward(h * f) / h) - value(u * f))


@pytest.mark.thinned
def test_gap_and_losses_equal_their_definitions(case):
    d, (_, f, phi, p), value = case

    def backward(density):
        return value(d.adjoint(f)) + value(d.carre_du_champ(density, f) / density)

    close(value(d.gap(phi, p, f)), backward(phi) - backward(p))
    eta = phi / p
    close(value(d.loss(phi, p)), value(eta * d.forward(1 / eta)) + value(d.forward(sp.log(eta))))
    free = value(d.adjoint(phi) / phi) + value(d.forward(sp.log(phi)))
    close(value(d.loss(phi, form="density_free")), free)


def test_the_triplet_generates_the_backward_operator(case):
    d, (_, f, phi, _), value = case
    drift, diffusion, jump = d.backward(phi)
    space, expected = d.generator.space, value(d.adjoint(f)) + value(d.carre_du_champ(phi, f) / phi)
    gradient = sp.Matrix([f]).jacobian(space.xs)
    assert isinstance(drift, sp.MatrixBase) == isinstance(diffusion, sp.MatrixBase) == (space.d is not None)
    found = value((gradient * sp.Matrix([drift]))[0] + (sp.Matrix([diffusion]) * sp.hessian(f, space.xs)).trace() / 2)
    if jump != 0:
        jumps = dmmc.Generator(space, jump=jump, compensated=d.generator.compensated)
        found += value(dmmc.derive(jumps).forward(f))
    close(found, expected)


def test_jump_operators_match_plain_quadrature():
    d = dmmc.derive(JUMPS["state-dependent"])
    f, point = sp.exp(-(x**2)), 0.7

    def k(a, b):
        return (2 + math.sin(a)) * math.exp(-((b - a / 2 - 1) ** 2))

    def gaussian(a):
        return math.exp(-(a**2))

    local = dmmc.derive(dmmc.Generator(R, -x, 1 + x**2))
    forward = quad(lambda b: (gaussian(b) - gaussian(point)) * k(point, b), -20, 20)[0]
    adjoint = quad(lambda b: k(b, point) * gaussian(b) - k(point, b) * gaussian(point), -20, 20)[0]
    close(at(d.forward(f) - local.forward(f), R, point), forward)
    close(at(d.adjoint(f) - local.adjoint(f), R, point), adjoint)


@pytest.mark.parametrize(
    ("generator", "pieces"),
    [
        (JUMPS["Laplace, compensated"], [-5, 0, 5]),
        (JUMPS["positive"], [0, 1, 6]),
        (dmmc.Generator(R, jump=JUMPS["atoms"].jump), [-9, -2, 0, 2, 9]),
    ],
)
@pytest.mark.thinned
def test_the_adjoint_is_adjoint(generator, pieces):
    d, space = dmmc.derive(generator), generator.space
    f, g = (space.x**2 * sp.exp(-((space.x - centre) ** 2)) for centre in (0, 0.5))
    difference = d.forward(f) * g - f * d.adjoint(g)
    nodes, weights = np.polynomial.legendre.leggauss(20)
    total = sum(
        weight * (b - a) / 2 * at(difference, space, round(a + (node + 1) * (b - a) / 2, 9))
        for a, b in itertools.pairwise(pieces)
        for node, weight in zip(nodes, weights, strict=True)
    )
    assert abs(total) < 1e-6


def test_the_three_forms_differ_by_constants_in_the_mean():
    d = dmmc.derive(dmmc.Generator(R, -x, 1 + x**2, (1 + x**2) * delta(R.y - x / 2 - 1)))
    p = sp.exp(-(x**2) / 2)
    grid = np.linspace(-12, 12, 961)

    def mean(phi, form):
        return np.sum(sp.lambdify(x, sp.powsimp(sp.expand(p * d.loss(phi, p, form))))(grid))

    for phi in (sp.exp(-((x - 1) ** 2) / 2), sp.exp(-(x**2) / 2 + sp.sin(x))):
        close(mean(phi, "incoming"), mean(phi, "outgoing"))
        close(mean(phi, "density_free") - mean(p, "density_free"), mean(phi, "outgoing"))
        assert mean(phi, "outgoing") > 1
    assert d.loss(p, p) == 0


def test_the_adjoint_of_one_is_not_zero_and_the_gap_does_not_use_it():
    d = dmmc.derive(dmmc.Generator(R, -x, 1 + x**2))
    assert dmmc.derive(dmmc.Generator(R, -x, 1)).adjoint(1) == 1
    phi, p, f = (sp.Function(name)(x) for name in ("phi", "p", "f"))
    residual = d.gap(phi, p, f) - d.carre_du_champ(phi / p, f) * p / phi
    assert sp.expand(residual.doit()) == 2 * f


@pytest.mark.parametrize("alpha", [0.6, 1, 1.8, 1.95])
@pytest.mark.parametrize("compensated", [False, True])
def test_a_stable_kernel_is_the_fractional_laplacian(alpha, compensated):
    scale = alpha * 2 ** (alpha - 1) * math.gamma((1 + alpha) / 2) / math.sqrt(math.pi) / math.gamma(1 - alpha / 2)
    kernel = scale * abs(z) ** (-1 - dmmc.Parameter("alpha", alpha))
    d = dmmc.derive(dmmc.Generator(R, jump=kernel, compensated=compensated))
    expected = -quad(lambda k: k**alpha * math.exp(-(k**2) / 2) * math.cos(0.3 * k), 0, 12, epsabs=1e-12)[0]
    for operator in (d.forward, d.adjoint):
        result = operator(sp.exp(-(x**2) / 2))
        close(at(result, R, 0.3), expected * math.sqrt(2 / math.pi))
    close(at(sp.expand(result), R, 0.3), expected * math.sqrt(2 / math.pi))
    assert d.adjoint(1) == 0


def test_kinks_and_narrow_far_peaks_are_found():
    kernels = {
        sp.exp(-abs(z)) / 2: 1 / (1 + 2**2),
        sp.Piecewise((50, abs(z - 7) < 0.01), (0, True)): np.exp(14j) * math.sin(0.02) / 0.02,
        sp.exp(-((z - 30) ** 2) / 0.02) / sp.sqrt(0.02 * sp.pi): np.exp(60j - 0.02),
    }
    for kernel, characteristic in kernels.items():
        result = dmmc.derive(dmmc.Generator(R, jump=kernel + delta(z - 1))).forward(sp.cos(2 * x))
        close(at(result, R, 0.3), (np.exp(0.6j) * (characteristic + np.exp(2j) - 2)).real)


def test_a_divergent_integral_gets_no_value():
    cauchy = dmmc.derive(dmmc.Generator(R, jump=1 / z**2))
    for f in (x**2, x**4):
        assert cauchy.forward(f).subs(x, 1).doit().evalf().has(sp.Integral)


def test_doit_closes_moments_and_keeps_parameters():
    width = dmmc.Parameter("w", 0.5)
    gaussian = dmmc.derive(dmmc.Generator(R, jump=sp.exp(-(z**2) / (2 * width**2)) / (sp.sqrt(2 * sp.pi) * width)))
    assert gaussian.forward(x**2).doit() == width**2
    assert sp.expand(gaussian.forward(gaussian.forward(x**4)).doit()) == 6 * width**4
    laplace = dmmc.derive(dmmc.Generator(R, jump=sp.exp(-abs(z))))
    assert laplace.forward(x**3).doit() == 12 * x


def test_an_undefined_function_can_be_filled_in_later():
    d = dmmc.derive(JUMPS["Laplace, compensated"])
    f, phi = sp.sin(x), sp.exp(-(x**2) * t)
    late = d.forward().subs(sp.Function("f"), sp.Lambda(x, f))
    close(at(late.doit(), R, 0.2), at(d.forward(f), R, 0.2))
    close(at(late.subs(x, 0.2).doit(), R, 0.2), at(d.forward(f), R, 0.2))
    late = d.backward().drift.subs(sp.Function("phi"), sp.Lambda((x, t), phi))
    close(at(late.doit(), R, 0.2), at(d.backward(phi).drift, R, 0.2))


def test_composition_differentiates_through_edges_and_walls():
    box = dmmc.derive(dmmc.Generator(R, 1, jump=sp.Piecewise((1, abs(R.y) < 1), (0, True))))
    # L x² = 2x + 2/3 − 2x², so L L x² = 2 − 4x − 4/3 − 4x + 4x².
    close(at(box.forward(box.forward(x**2)), R, 0.3), 2 / 3 - 8 * 0.3 + 4 * 0.3**2)
    reset = dmmc.derive(dmmc.Generator(P, 1, jump=sp.exp(-P.y)))
    # L x = 2 − x, so L L x = x − 2.
    close(at(reset.forward(reset.forward(P.x)), P, 0.3), 0.3 - 2)


def test_atoms_collapse_with_their_jacobian():
    f = sp.Function("f")
    doubling = dmmc.derive(dmmc.Generator(R, jump=3 * delta(R.y - 2 * x)))
    assert doubling.forward() == 3 * f(2 * x) - 3 * f(x)
    assert doubling.adjoint() == 3 * f(x / 2) / 2 - 3 * f(x)
    both_ways = dmmc.derive(dmmc.Generator(R, jump=delta(z**2 - 4)))
    assert both_ways.forward() == (f(x + 2) + f(x - 2) - 2 * f(x)) / 4
    upward = dmmc.derive(dmmc.Generator(P, jump=delta(P.y - P.x - 1))).adjoint(sp.log(P.x))
    assert [upward.subs(P.x, a) for a in (sp.S.Half, 3)] == [sp.log(2), sp.log(2) - sp.log(3)]

    (a, b), (c, e) = R2.x, R2.y
    shear = dmmc.derive(dmmc.Generator(R2, jump=delta(c - a - b) * delta(e - 3 * b)))
    assert shear.forward() == f(a + b, 3 * b) - f(a, b)
    assert shear.adjoint() == f(a - b / 3, b / 3) / 3 - f(a, b)


def test_vector_kernels_in_two_dimensions_and_along_one_axis():
    (a, b), step = R2.x, R2.y - R2.x
    wave = sp.cos(a + 2 * b)
    hops = dmmc.derive(dmmc.Generator(R2, jump=sp.exp(-step.dot(step) / 2) / (2 * sp.pi)))
    close(at(hops.forward(wave), R2, 0.1, 0.2), math.cos(0.5) * (math.exp(-2.5) - 1))
    along = dmmc.derive(dmmc.Generator(R2, jump=sp.exp(-abs(step[1])) * delta(step[0]) / 2))
    assert [len(part.limits) for part in along.adjoint().atoms(sp.Integral)] == [1]
    close(at(along.adjoint(wave), R2, 0.1, 0.2), math.cos(0.5) * (1 / 5 - 1))


def test_a_reset_has_a_finite_carre_du_champ_though_the_adjoint_of_one_is_infinite():
    d = dmmc.derive(dmmc.Generator(R, jump=sp.exp(-(R.y**2))))
    u = sp.exp(-(x**2))
    close(at(d.carre_du_champ(u, u), R, 0.5), at(d.adjoint(u**2), R, 0.5) - at(2 * u * d.adjoint(u), R, 0.5))


def test_results_are_values():
    d = dmmc.derive(JUMPS["state-dependent"])
    assert d.loss() == d.loss(form="outgoing") == pickle.loads(pickle.dumps(d.loss()))
    assert d.forward(x**2).free_symbols == {x}
    assert d.forward(2) == 0
    assert d.forward(0.1 * x * sp.Symbol("a")).atoms(sp.Float) == set()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.forward("x**2"), "strings are never evaluated"),
        (lambda d: d.adjoint(np.exp), "must be a sympy expression"),
        (lambda d: d.forward(sp.Matrix([x, x])), "scalar"),
        (lambda d: d.forward(sp.Symbol("x") ** 2), "Use E.x"),
        (lambda d: d.backward(sp.exp(x * sp.Symbol("t"))), "Use dmmc.t"),
        (lambda d: d.forward(P.x), "another space"),
        (lambda d: d.forward(math.nan), "finite"),
        (lambda d: d.backward(0), "nowhere positive"),
        (lambda d: d.loss(form="logistic"), "form must be one of"),
        (lambda d: dmmc.derive(d), "takes a dmmc.Generator"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(dmmc.Error, match=message):
        call(dmmc.derive(JUMPS["atoms"]))
