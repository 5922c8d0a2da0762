"""The derivation reads as a person would write it, in LaTeX and in a terminal."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import sympy as sp

import dmmc
from dmmc import t
from dmmc.display import spelling

R, R2, P2, V = dmmc.Real(), dmmc.Real(2), dmmc.Positive(2), dmmc.Finite(30522, reserved=[103])
SMALL, BIG = dmmc.Finite(4), dmmc.Positive(16)
beta = dmmc.Parameter("beta", 0.1 + 19.9 * t)
width, hop, far = dmmc.Parameter("sigma_max", 0.5), R2.y - R2.x, BIG.y - BIG.x
AWKWARD = "a$b\\input{x} %&#_^~\n\x1b[2J中"
RANDOM = np.random.default_rng(0)

GENERATORS = {
    "vp": dmmc.Generator(R, -beta * R.x / 2, beta),
    "gbm": dmmc.Generator(P2, volatility=sp.diag(*P2.x) * sp.Matrix([[2, 0], [1, 2]])),
    "masking": dmmc.Generator(V, jump=sp.KroneckerDelta(V.y, 103) / (1 - t)),
    "uniform": dmmc.Generator(V, jump=beta / V.n),
    "geometric": dmmc.processes.uniform(),
    "dense": dmmc.Generator(SMALL, jump=dmmc.Table("Q", RANDOM.random((4, 4)))[SMALL.x, SMALL.y]),
    "singular": dmmc.Generator(SMALL, jump=1 / abs(SMALL.x - SMALL.y) + sp.KroneckerDelta(SMALL.y, SMALL.x + 1)),
    "jump diffusion": dmmc.Generator(
        R, -R.x, 1, sp.exp(-((R.y - R.x) ** 2) / (2 * width**2)) / sp.sqrt(2 * sp.pi * width**2)
    ),
    "stable": dmmc.Generator(R, jump=abs(R.y - R.x) ** -2.8, compensated=True),
    "hops": dmmc.Generator(R2, jump=sp.exp(-hop.dot(hop))),
    "unspecified": dmmc.Generator(R, -sp.Function("f")(t) * R.x, sp.Function("g")(t) ** 2),
    "awkward": dmmc.Generator(R, -dmmc.Parameter(AWKWARD, 2) * R.x, 1),
    "large": dmmc.Generator(
        BIG,
        -BIG.x,
        jump=sp.exp(-far.dot(far)),
        volatility=sp.diag(*BIG.x) * sp.Matrix(RANDOM.random((16, 16)).round(1)),
        compensated=True,
    ),
}
DERIVATIONS = {name: dmmc.derive(generator) for name, generator in GENERATORS.items()}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("vp", "β(t) = 19.9 t + 0.1"),
        ("vp", "L f = −β(t) x/2 · ∂_x f + β(t)/2 · ∂_x² f"),
        ("vp", "b̄ = β(t) x/2 + β(t) ∂_x log φ_t"),
        ("vp", "I_out = β(t)/2 · (∂_x log φ_t − ∂_x log p_t)²"),
        ("gbm", "L f = 2 x_1² ∂_1² f + 2 x_1 x_2 ∂_1 ∂_2 f + 5 x_2²/2 · ∂_2² f"),
        ("vp", "σ_t² = 1 − exp(−∫_0^t β(s) ds)"),
        ("gbm", "L* 1 = 11"),
        ("masking", "L f = (f(103) − f(x))/(1 − t)"),
        ("masking", "L* 1 = (30522 δ(x, 103) − 1)/(1 − t)"),
        ("masking", "I_in = 1/(1 − t) · δ(x, 103) ∑_y (ŝ(y) − r(y) + r(y) log(r(y)/ŝ(y)))"),
        ("uniform", "L* 1 = 0"),
        ("geometric", "m_t(y) = (1 − exp(σ_min − σ(t)))/50257"),
        ("dense", "L* g = ∑_y (Q(y, x) g(y) − Q(x, y) g(x))"),
        ("singular", "L f = 1{x ≤ 2} (f(x + 1) − f(x)) + ∑_(y ≠ x) (f(y) − f(x))/|x − y|"),
        ("jump diffusion", "k(x→y) = 1/(√(2 π) σ_max) · exp(−(y − x)²/(2 σ_max²))"),
        ("jump diffusion", "L* 1 = 1"),
        ("stable", "L f = ∫ 1/|z|^2.8 · (f(x + z) − f(x) − z · 1{|z| < 1} ∂_x f) dz"),
        ("hops", "L f = ∫ exp(−|z|²) (f(x + z) − f(x)) dz"),
        ("unspecified", "L v = −f(t) x ∂_x v + g(t)²/2 · ∂_x² v"),
        ("large", "b_i = −x_i"),
        ("large", "L f = b·∇f + ½ D:∇²f + ∫ (f(y) − f(x) − χ (y − x)·∇f) k(x→y) dy"),
    ],
)
def test_formulas_are_reduced(name, line):
    assert line in [row.strip() for row in str(DERIVATIONS[name]).splitlines()]


def test_latex_shows_the_same_formulas():
    assert r"L f &= \frac{f(103) - f(x)}{1 - t}" in DERIVATIONS["masking"].latex()
    vp = DERIVATIONS["vp"].latex()
    assert r"\beta(t) &= 19.9\, t + 0.1" in vp
    assert r"\partial_{x} \log \varphi_{t}" in vp
    assert vp.count("19.9") == 1


@pytest.mark.parametrize("name", GENERATORS)
def test_every_document_is_complete_well_formed_and_bounded(name):
    d = DERIVATIONS[name]
    latex, text = d.latex(), d.text()
    for topic in ("Adjoint", "Backward", "Doob", "Loss", "Transition law", "Reference law", "Error bound"):
        assert topic in latex and topic in text and topic in d._repr_latex_()
    assert d.transition.rule.split()[-1] in text
    assert latex in d.document() and d.document().isascii() and len(latex) < 12_000
    assert not re.search(r"Dummy|Piecewise|Derivative|Subs|\\xi|cases|(?<![\d.])1\.0(?!\d)|[-+] 0(?![.\d])", latex)
    for row in latex.replace(r"\{", "").replace(r"\}", "").splitlines():
        assert row.count("{") == row.count("}")
        assert row.count(r"\left") == row.count(r"\right")
    assert all(character.isprintable() for character in text.replace("\n", ""))
    assert name == "awkward" or max(map(len, text.splitlines())) <= 104


def test_a_long_right_side_is_broken_without_losing_a_term():
    drift = sum(sp.sin(k * R.x) / k**2 for k in range(1, 25))
    d = dmmc.derive(dmmc.Generator(R, drift, 1))
    forward = d.text().split("L f = ")[1].split("\n\n")[0]
    assert len(forward.splitlines()) > 2 and forward.count("sin(") == 24
    assert max(map(len, d.text().splitlines())) <= 104
    assert d.latex().count(r"\biggl(") == d.latex().count(r"\biggr)") > 0


@pytest.mark.parametrize(
    ("given", "latex", "text"),
    [
        ("beta", r"\beta", "β"),
        ("σ_max", r"\sigma_{\mathrm{max}}", "σ_max"),
        ("x0", "x_{0}", "x_0"),
        ("x0_2", "x_{0,2}", "x_0,2"),
        ("rate", r"\mathrm{rate}", "rate"),
        ("50% {a}", r"\mathrm{50\%\ \{a\}}", "50% {a}"),
        (r"\input", r"\mathrm{\backslash input}", r"\input"),
    ],
)
def test_names_stay_text(given, latex, text):
    assert (spelling.name(given).latex, spelling.name(given).text) == (latex, text)


@pytest.mark.parametrize(
    ("number", "text"),
    [("199/10", "19.9"), ("1/10", "0.1"), ("1e-8", "1e-8"), ("0.15915494309189535", "0.159155")]
    + [(fraction, None) for fraction in ("1/2", "3/4", "200/9", "1/256000", "30522")],
)
def test_numbers_are_decimals_where_a_person_would_write_one(number, text):
    decimal = spelling.decimal(sp.Rational(number))
    assert (decimal and decimal.text) == text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
@pytest.mark.parametrize("name", GENERATORS)
def test_pdflatex_builds_the_document_within_its_margins(name, tmp_path):
    (tmp_path / "derivation.tex").write_text(DERIVATIONS[name].document())
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "derivation"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout
    assert name == "awkward" or "Overfull" not in run.stdout
