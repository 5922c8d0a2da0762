"""The HTML page, notebooks, and LaTeX for declarations that are long or awkwardly named."""

import ast
import base64
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import sympy as sp
from matplotlib.image import imread

import dmmc
from dmmc import Parameter, t
from dmmc.cli import main
from dmmc.display import latex, web
from dmmc.picture import picture

R = dmmc.Real()
WAVES = sum(sp.sin(k * R.x) / k**2 for k in range(1, 9))
NAME = '</math><script>a</script>&lt; $\\input{x}%"""\né中'
LONG = {
    "inside a function": lambda: dmmc.Generator(R, sp.tanh(WAVES), 2 + sp.cos(WAVES)),
    "cases": lambda: dmmc.Generator(R, sp.Piecewise((WAVES, R.x < 0), (-R.x, True)), 1),
    "wordy": lambda: dmmc.Generator(
        R,
        -Parameter("mean_reversion_speed", 2) * (R.x - Parameter("LONG TERM MEAN OF THE PROCESS", 1)),
        Parameter("diffusion coefficient of the medium", 1) * Parameter("W" * 120, 2),
    ),
    "product": lambda: dmmc.Product(**{NAME + "M" * 90: dmmc.Generator(R, -Parameter(NAME, 1) * R.x, 1)}),
}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text, self.formulas = set(), [], "", ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
        self.formulas += data * self.lasttag.startswith("m")


def test_show_writes_a_page_that_needs_nothing_else(tmp_path):
    assert main(["show", "variance_preserving", "-o", str(tmp_path / "out.html")]) == 0
    source = (tmp_path / "out.html").read_text(encoding="utf-8")
    page, model = Page(source), dmmc.compile(dmmc.processes.variance_preserving())
    assert not re.search(r"https?:|url\(|@import|<script|<link", source)
    assert "∂xlogφt" in page.formulas
    assert all(model.source(backend).strip() in page.text for backend in ("triton", "numba", "torch"))
    (image,) = page.links
    assert imread(io.BytesIO(base64.b64decode(image.removeprefix("data:image/png;base64,")))).std() > 0.1


def test_the_picture_follows_the_law():
    model = dmmc.compile(dmmc.processes.masking(5), backend="torch")
    shades = picture(model).axes[0].collections[0].get_array() ** (1 / 0.6)
    np.testing.assert_allclose(shades[4] / shades.sum(0), np.linspace(0, 1, shades.shape[1]) ** 2, atol=0.03)


def test_names_stay_text_in_the_page_and_its_kernels():
    generator = dmmc.Product(**{NAME: dmmc.Generator(R, -Parameter(NAME, [1, 2]) * R.x, 1)})
    page = Page(dmmc.derive(generator).html())
    assert "script" not in page.tags and len(page.links) == 1
    assert NAME.replace("\n", "\\n") + ": Generator" in page.text
    assert "</math><script>a</script>&lt;" in page.formulas and "中" in page.formulas
    for backend in ("triton", "numba", "torch"):
        assert "script>" not in ast.unparse(ast.parse(dmmc.compile(generator).source(backend)))


def test_a_generator_that_cannot_be_compiled_still_has_its_formulas():
    page = Page(dmmc.derive(dmmc.Generator(R, diffusion=sp.Function("g")(t) ** 2)).html())
    assert "g(t)2" in page.formulas and "undefined function" in page.text and not page.links


def test_notebooks_show_declarations():
    generator = dmmc.processes.masking(5)
    assert r"L f &= \frac{f(4) - f(x)}{1 - t}" in generator._repr_latex_()
    shown = dmmc.Product(**{"a}$b": generator})._repr_latex_()
    assert r"$$\mathrm{a\}\$b}\colon \textbf{Generator}$$" in shown and "Adjoint" not in shown


def test_a_law_is_shown_without_nested_integrals():
    assert "m_t(4) = α_t ∫_0^t 1/(α_u (1 − u) (c(u) + 1)) du" in dmmc.derive(dmmc.processes.gidd(5)).text()


def test_denominators_that_cancel_are_not_shown():
    x = (E := dmmc.Interval(0, 1)).x
    drift, diffusion = x * (1 - x) * (1 - 2 * x - sp.log(x / (1 - x))) / 2, x**2 * (1 - x) ** 2
    assert (
        "L* 1 = 3 x² − 3 x − log(x/(1 − x)) (2 x − 1)/2 + 1\n"
        in dmmc.derive(dmmc.Generator(E, drift, diffusion)).text()
    )


def test_a_schedule_that_sympy_has_rearranged_is_still_one_schedule():
    beta = Parameter("beta", 0.1 + 19.9 * t)
    text = dmmc.derive(dmmc.Generator(R, sp.factor_terms(-beta * R.x / 2 - beta), beta)).text()
    assert re.findall(r"β\(t\) = .*", text) == ["β(t) = 19.9 t + 0.1"]


def test_cases_that_are_broken_over_lines_stay_one_factor():
    forward = " ".join(dmmc.derive(LONG["cases"]()).text().split("L f = ")[1].split("\n\n")[0].split())
    assert re.match(r"\[.sin\(x\) .* 1{x < 0} − x · 1{x ≥ 0}\] . ∂_x f", forward), forward


@pytest.fixture(scope="module")
def derivations():
    catalogue = {name: getattr(dmmc.processes, name) for name in dmmc.processes.__all__}
    return {name: dmmc.derive(declare()) for name, declare in (catalogue | LONG).items()}


def test_every_formula_is_typeset_and_no_line_is_overfull(derivations, tmp_path):
    for name, derivation in derivations.items():
        assert name == "product" or not re.search(r"\\|\dpt|&", Page(web.render(derivation._appendix)).formulas), name
    if not shutil.which("pdflatex"):
        pytest.skip("the rest needs TeX")
    for width in (latex.PAGE_WIDTH, 345):
        body = "".join(derivation.latex(width) for derivation in derivations.values())
        preamble = rf"\documentclass{{article}}\usepackage{{amsmath, amssymb}}\textwidth={width}pt\raggedright"
        (tmp_path / "all.tex").write_text(rf"{preamble}\allowdisplaybreaks\begin{{document}}{body}\end{{document}}")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert run.returncode == 0, run.stdout
        assert not re.findall("Overfull.*", run.stdout), width
