"""`dmmc.check`, declared transition laws, and auxiliary coordinates."""

import math
from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import ks_limit
from scipy import linalg, stats
from torch.distributions import Categorical, Normal, Uniform

import dmmc
from dmmc import Generator, processes, t
from dmmc.checking import report as checker
from dmmc.cli import main

R, V = dmmc.Real(), dmmc.Finite(4)
x, x0 = R.x, R.x0


def normal(mean, variance):
    return sp.exp(-((x - mean) ** 2) / (2 * variance)) / sp.sqrt(2 * sp.pi * variance)


# Beneš's process: a Brownian motion, Doob-transformed by cosh.
BENES = sp.cosh(x) / sp.cosh(x0) * sp.exp(-t / 2) * normal(x0, t)


def status_of(report):
    return {finding.name: finding.status for finding in report.findings}


def test_a_process_that_remembers_gets_a_note_and_a_bad_reference_fails():
    report = dmmc.check(Generator(V, jump=0.3))
    assert report and status_of(report)["reference"] == "note"
    assert f"{math.exp(-1.2):.2g}" in str(report)
    assert dmmc.check(Generator(V, jump=3, reference=Categorical(torch.ones(4))))
    assert (
        status_of(dmmc.check(Generator(V, jump=3, reference=Categorical(torch.arange(1.0, 5)))))["reference"]
        == "FAILED"
    )


@pytest.mark.parametrize(
    ("declared", "compiled"),
    [
        (Generator(R, -x, 1), Generator(R, -x, 1.3)),
        (Generator(R, -x, jump=sp.exp(-((R.y - x) ** 2))), Generator(R, -x, jump=2 * sp.exp(-((R.y - x) ** 2)))),
        (Generator(V, jump=2), Generator(V, jump=2.01)),
    ],
)
def test_a_wrong_law_fails_and_shows_where(monkeypatch, declared, compiled):
    monkeypatch.setattr(checker, "compile", lambda _, predict: dmmc.compile(compiled, predict))
    monkeypatch.setattr(checker, "recovery", lambda *_: checker.Finding("recovery", "skipped", ""))
    report = dmmc.check(declared)
    assert not report and status_of(report)["forward equation"] == "FAILED"
    assert "largest at t = " in " ".join(str(report).split())


def test_parameters_by_site_and_wide_sites_are_checked():
    speed = dmmc.Parameter("speed", np.array([[2.0], [12.0]]))
    statuses = status_of(dmmc.check(Generator(R, -speed * x / 2, speed)))
    assert (statuses["speed = 2: reference"], statuses["speed = 12: reference"]) == ("note", "ok")
    assert "FAILED" not in statuses.values()
    assert status_of(dmmc.check(processes.geometric_brownian(np.eye(40) + 0.01)))["forward equation"] == "skipped"
    assert status_of(dmmc.check(processes.geometric_brownian(np.eye(6) + 0.1)))["recovery"] == "ok"


def test_too_few_steps_fail_the_recovery(monkeypatch):
    def hasty(generator, predict):
        program = dmmc.compile(generator, predict).program
        return dmmc.Model(replace(program, pace=replace(program.pace, steps=2)))

    monkeypatch.setattr(checker, "compile", hasty)
    assert status_of(dmmc.check(processes.variance_preserving()))["recovery"] == "FAILED"


def test_the_command_prints_the_report_and_sets_the_status(tmp_path, capsys):
    spec = tmp_path / "spec.py"
    spec.write_text("import dmmc\ng = dmmc.processes.masking(5)\nboth = dmmc.Product(a=g, b=g)")
    assert main(["check", str(spec)]) == 0
    assert "b: recovery" in capsys.readouterr().out
    spec.write_text("import dmmc\nE = dmmc.Finite(3)\ng = dmmc.Generator(E, jump=1, transition=E.x * 0 + dmmc.t)")
    assert main(["check", str(spec)]) == 1
    assert "forward equation at x = " in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Generator(R, -x, 2, transition=normal(x0 * sp.exp(-t), 1 - sp.exp(-2 * t))),
        lambda: Generator(
            V, jump=1, transition=sp.exp(-4 * t) * sp.KroneckerDelta(V.x, V.x0) + (1 - sp.exp(-4 * t)) / 4
        ),
    ],
)
def test_a_right_transition_is_accepted(declare):
    assert dmmc.compile(declare()).objective == "incoming"


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (normal(x0 * sp.exp(-t), 1 - sp.exp(-t)), "forward equation at x = .* t = "),
        (normal(0, 1), "unit mass at E.x0"),
        (2 * normal(x0 * sp.exp(-t), 1 - sp.exp(-2 * t)), "has 2 near"),
        (normal(R.y, t), "E.y"),
        (Normal(0.0, 1.0), "sympy expression"),
    ],
)
def test_a_wrong_transition_is_refused(transition, message):
    with pytest.raises(dmmc.Error, match=message):
        dmmc.compile(Generator(R, -x, 2, transition=transition))


def test_a_declared_density_serves_where_none_is_derived():
    model = dmmc.compile(Generator(R, sp.tanh(x), 1, transition=BENES), backend="torch")
    assert (model.predict, model.objective) == ("score", "incoming")
    start, xt = torch.tensor([0.3, -1.0]).double(), torch.tensor([1.0, 40.0]).double()
    expected = (xt.cosh() / start.cosh()).log() - 0.25 + Normal(start, 0.5**0.5).log_prob(xt)
    torch.testing.assert_close(model.log_transition(xt, start, 0.5), expected)
    score = xt.tanh() - (xt - start) / 0.5
    torch.testing.assert_close(model.integrand(score + 3, start, xt, 0.5), torch.full_like(xt, 4.5))


def test_damped_langevin_integrates_out_its_velocity():
    model, points = dmmc.compile(processes.damped_langevin(), backend="torch"), np.array([[1e-5, 0.05], [-2e-5, -0.13]])
    law = stats.multivariate_normal(cov=[[2.566416e-10, 1.606015e-6], [1.606015e-6, 0.01007679]], allow_singular=True)
    drawn = model.corrupt(torch.zeros(200_000, dtype=torch.float64), 1e-5).numpy()
    np.testing.assert_allclose(np.cov(drawn.T), law.cov, rtol=0.015)
    # Van Loan's block exponential gives the covariance to all digits.
    slope = np.array([[0, 16], [-4, -16]])
    block = linalg.expm(np.block([[-slope, np.diag([0, 8])], [np.zeros((2, 2)), slope.T]]) * 1e-5)
    covariance = block[2:, 2:].T @ (block[:2, 2:] + np.diag([0, float(Normal(0.0, 0.1).scale) ** 2]) @ block[2:, 2:])
    np.testing.assert_allclose(covariance, law.cov, rtol=1e-6)
    quadratic = np.einsum("pi,ij,pj->p", points, np.linalg.inv(covariance), points)
    expected = -(quadratic + np.log(np.linalg.det(2 * np.pi * covariance))) / 2
    np.testing.assert_allclose(model.log_transition(points, np.zeros(2), 1e-5), expected, rtol=1e-5)


@pytest.mark.parametrize("start", [Normal(0.5, 0.2), Uniform(-0.3, 0.3)])
def test_the_user_passes_and_receives_only_the_data(start):
    E = dmmc.Real(2)
    v, position = E.x
    generator = Generator(E, [-4 * position - 16 * v, 16 * v], sp.diag(8, 0), auxiliary={v: start})
    model, data = dmmc.compile(generator), torch.cat([0.2 * torch.randn(3000) - 1, 0.3 * torch.randn(7000) + 2])
    assert model.has_density == isinstance(start, Normal)
    assert model.corrupt(data[:5].view(1, 5), 0.1).shape == (1, 5, 2)
    assert stats.kstest(
        model.corrupt(data, 0.0)[:, 0], lambda v: start.cdf(torch.tensor(v)).numpy()
    ).statistic < ks_limit(10_000)
    if not model.has_density:
        return
    net = dmmc.MLP(model, data)
    dmmc.fit(model, net, data, steps=1500, lr=1e-2, progress=False)
    samples = model.sample(net, (3000,))
    assert samples.shape == (3000,)
    assert stats.ks_2samp(samples, data).statistic < ks_limit(3000) + 0.01


def test_auxiliary_refusals():
    E = dmmc.Real(2)
    for auxiliary in (dict.fromkeys(E.x, Normal(0.0, 1.0)), {E.x[1]: 0.1}, [E.x[1]]):
        with pytest.raises(dmmc.Error, match="auxiliary"):
            Generator(E, diffusion=1, auxiliary=auxiliary)


def test_compilation_gives_up_rather_than_hang(monkeypatch):
    monkeypatch.setattr("dmmc.pipeline._MOST_CALLS", 1000)
    with pytest.raises(dmmc.Error, match="too intricate"):
        dmmc.compile(Generator(R, -(x**5), 1 + t * x**2))
