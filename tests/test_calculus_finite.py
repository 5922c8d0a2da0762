"""The calculus on finite spaces, against rate matrices in NumPy."""

import numpy as np
import pytest
import scipy.linalg
import sympy as sp
from sympy import KroneckerDelta as delta

import dmmc
from dmmc import t

N = 5
E = dmmc.Finite(N)
x, y = E.x, E.y
TIME = 0.3
RANDOM = np.random.default_rng(0)
DENSE, SPARSE = RANDOM.random((N, N)), RANDOM.random((N, N)) * (RANDOM.random((N, N)) < 0.5)
PI = np.array([0.1, 0.15, 0.2, 0.25, 0.3])

# Each rate is given twice: for dmmc, and as plain Python of (from, to).
CHAINS = {
    "dense": (dmmc.Table("Q", DENSE)[x, y] * (1 + t), lambda i, j: DENSE[i, j] * (1 + TIME)),
    "sparse, with a diagonal": (dmmc.Table("Q", SPARSE - 3 * np.eye(N))[x, y], lambda i, j: SPARSE[i, j]),
    "masking": (delta(y, 4) / (1 - t), lambda i, j: (j == 4) / (1 - TIME)),
    "uniform": (dmmc.Parameter("beta", 1 + 2 * t) / N, lambda i, j: (1 + 2 * TIME) / N),
    "target table": (dmmc.Table("pi", PI)[y], lambda i, j: PI[j]),
    "mask and uniform": (2 * delta(y, 1) + t * (1 - delta(y, 1)), lambda i, j: 2 if j == 1 else TIME),
    "singular diagonal": (1 / abs(x - y), lambda i, j: 1 / abs(i - j)),
    "singular under Min": (sp.Min(1, 2 / (x - y) ** 2), lambda i, j: min(1, 2 / (i - j) ** 2)),
    "singular at the special state": (
        sp.Piecewise((1 / x, sp.Eq(y, 0)), (0, True)),
        lambda i, j: 1 / i if j == 0 else 0,
    ),
    "birth and death": (
        2 * delta(y, x + 1) + x * delta(y, x - 1),
        lambda i, j: 2 * (j == i + 1) + i * (j == i - 1),
    ),
    "doubling": (delta(y, 2 * x) + delta(y, x + 1), lambda i, j: (j == 2 * i) + (j == i + 1)),
    "cycle": (delta(y, sp.Mod(x + 1, N)), lambda i, j: j == (i + 1) % N),
    "neighbours": (
        sp.Piecewise((1 + x, sp.Eq(abs(x - y), 1)), (0, True)),
        lambda i, j: (1 + i) * (abs(i - j) == 1),
    ),
    "off the diagonal": (sp.Piecewise((1 + y, sp.Ne(x, y)), (-7, True)), lambda i, j: 1 + j),
    "upward": (sp.Piecewise((1, y > x), (0, True)) + delta(x, 4), lambda i, j: (j > i) + (i == 4)),
    "singular but for a test": (
        sp.Piecewise((3, sp.Eq(y, 0)), (1 / y, True)),
        lambda i, j: 1 / j if j else 3,
    ),
}
U, F, PHI, P = (RANDOM.integers(1, 20, N) / 4 for _ in range(4))
u, f, phi, p = (dmmc.Table(name, array)[x] for name, array in {"u": U, "f": F, "phi": PHI, "p": P}.items())


def values(expr):
    return np.array([float(expr.subs({x: i, t: TIME}).evalf()) for i in range(N)])


def conservative(rates):
    rates = rates - np.diag(np.diag(rates))
    return rates - np.diag(rates.sum(axis=1))


def carre(matrix, a, b):
    return matrix @ (a * b) - a * (matrix @ b) - b * (matrix @ a)


def reversal(Q, density):
    """K f = L* f + Γ*(φ, f)/φ, as a matrix."""
    return np.stack([Q.T @ e + carre(Q.T, density, e) / density for e in np.eye(N)], axis=1)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def chain_of(name):
    jump, rate = CHAINS[name]
    rates = np.array([[rate(i, j) if i != j else 0 for j in range(N)] for i in range(N)], dtype=float)
    return dmmc.derive(dmmc.Generator(E, jump=jump)), conservative(rates)


@pytest.fixture(params=CHAINS, scope="module")
def chain(request):
    return chain_of(request.param)


def test_operators_are_the_matrix_and_its_transpose(chain):
    d, Q = chain
    close(values(d.forward(f)), Q @ F)
    close(values(d.adjoint(f)), Q.T @ F)
    close(values(d.adjoint(1)), Q.sum(axis=0))
    close(values(d.carre_du_champ(u, f)), carre(Q.T, U, F))


def test_operators_compose(chain):
    d, Q = chain
    close(values(d.forward(d.adjoint(f))), Q @ Q.T @ F)


def test_doit_and_subs_commute(chain):
    d, Q = chain
    result = d.adjoint(x**2 + 1)
    assert not result.doit().has(sp.Sum)
    close(values(result.doit()), Q.T @ (np.arange(N) ** 2 + 1))
    assert all(result.subs({x: i, t: sp.Rational(3, 10)}).doit().is_Rational for i in range(N))


def test_backward_gap_and_doob_equal_their_definitions(chain):
    d, Q = chain
    drift, diffusion, jump = d.backward(phi)
    rates = [[jump.subs({x: i, y: j, t: TIME}).evalf() if i != j else 0 for j in range(N)] for i in range(N)]
    assert drift == diffusion == 0
    close(conservative(np.array(rates, dtype=float)), reversal(Q, PHI))
    close(values(d.gap(phi, p, f)), (reversal(Q, PHI) - reversal(Q, P)) @ F)
    close(values(d.doob(u, f)), (Q @ (U * F) - F * (Q @ U)) / U)
    close(values(d.doob(u, f, rate=p)), Q @ (U * F) / U - P * F)


def test_losses_equal_their_definitions_and_differ_by_constants(chain):
    d, Q = chain
    eta = PHI / P
    outgoing, incoming, free = (values(d.loss(phi, p, form)) for form in ("outgoing", "incoming", "density_free"))
    close(outgoing, eta * (Q @ (1 / eta)) + Q @ np.log(eta))
    close(free, Q.T @ PHI / PHI + Q @ np.log(PHI))
    close(P @ incoming, P @ outgoing)
    entropy_production = -(Q.T @ P) @ np.log(P)
    close(P @ free + entropy_production, P @ outgoing)
    assert (incoming >= 0).all()
    close(values(d.loss(3 * p, p, "incoming")), 0)


def test_the_gap_needs_the_carre_du_champ_of_the_reversal():
    d, Q = chain_of("dense")
    gap, eta = values(d.gap(phi, p, f)), PHI / P
    close(gap, carre(reversal(Q, P), eta, F) / eta)
    assert np.abs(gap - carre(Q.T, eta, F) / eta).max() > 0.5


def test_only_the_outgoing_form_misses_the_marginal_where_the_transition_law_has_zeros():
    d, Q = chain_of("masking")
    data, transition = np.array([0.1, 0.2, 0.3, 0.4, 0]), scipy.linalg.expm(0.5 * Q)
    marginal = data @ transition
    tilt = sp.Symbol("tilt", real=True)
    model = dmmc.Table("marginal", marginal)[x] * sp.exp(tilt * delta(x, 2))

    def slope_at_the_marginal(form):
        mean = 0
        for start in range(4):
            loss = d.loss(model, dmmc.Table("given", transition[start])[x], form).subs(t, TIME)
            mean += sum(data[start] * transition[start, i] * loss.subs(x, i).doit() for i in (start, 4))
        return float(mean.diff(tilt).subs(tilt, 0))

    close([slope_at_the_marginal("incoming"), slope_at_the_marginal("density_free")], 0)
    assert abs(slope_at_the_marginal("outgoing")) > 0.05


@pytest.mark.parametrize("name", ["masking", "birth and death", "doubling", "cycle", "neighbours"])
def test_tests_on_the_target_collapse(name):
    d, _ = chain_of(name)
    assert not d.forward().has(sp.Sum)
    assert d.adjoint().has(sp.Sum) == (name == "masking")


def test_a_vocabulary_is_never_written_out():
    n = 256_000
    V = dmmc.Finite(n, reserved=[103])
    g = sp.Function("f")
    masking = dmmc.derive(dmmc.Generator(V, jump=delta(V.y, 103) / (1 - t)))
    assert masking.forward() == (g(103) - g(V.x)) / (1 - t)
    assert masking.adjoint(1).subs({V.x: 103, t: 0}) == n - 1
    assert sp.count_ops(masking.loss(form="incoming").doit()) < 50

    uniform = dmmc.derive(dmmc.Generator(V, jump=sp.Rational(1, n)))
    assert uniform.forward(V.x).doit() == sp.Rational(n - 1, 2) - V.x
    rough = np.random.default_rng(1).random(n)
    result = uniform.forward(dmmc.Table("f", rough)[V.x]).subs(V.x, 7)
    close(float(result.evalf()), rough.mean() - rough[7])


def test_a_sum_is_exact_to_any_precision():
    d, _ = chain_of("singular diagonal")
    exact = sum((sp.sqrt(j) - 1) / abs(j - 1) for j in (0, 2, 3, 4))
    assert abs(d.forward(sp.sqrt(x)).evalf(40, subs={x: 1}) - exact.evalf(40)) < 1e-38


def test_a_free_target_symbol_is_not_captured():
    d, Q = chain_of("dense")
    close(values(d.forward(delta(x, y)).subs(y, 2)), Q[:, 2])
    assert y not in d.forward().free_symbols
