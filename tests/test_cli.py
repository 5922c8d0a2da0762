"""The command line, apart from the demo's run."""

import subprocess
import sys

import pytest

import dmmc
from dmmc.cli import main

HEADER = "import dmmc\nE = dmmc.Real()\n"
SPECS = {
    "one.py": HEADER + "ou = alias = dmmc.Generator(E, -E.x, 2)\nif __name__ == '__main__':\n    1 / 0\n",
    "two.py": HEADER + "from one import ou\nbrownian = dmmc.Generator(E, 0, 1)\n",
    "none.py": HEADER,
    "refused.py": HEADER + "g = dmmc.Generator(E, diffusion=-1)\n",
    "broken.py": HEADER + "g = missing\n",
    "unfinished.py": "g = (\n",
}


@pytest.fixture(autouse=True)
def _specs(tmp_path, monkeypatch):
    for name, source in SPECS.items():
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("one", None)


def ornstein_uhlenbeck():
    E = dmmc.Real()
    return dmmc.Generator(E, -E.x, 2)


@pytest.mark.parametrize(
    ("spec", "process"),
    [
        ("one.py", ornstein_uhlenbeck),
        ("two.py:ou", ornstein_uhlenbeck),
        ("two.py:brownian", lambda: dmmc.Generator(dmmc.Real(), 0, 1)),
        ("masking", dmmc.processes.masking),
    ],
)
def test_show_prints_the_derivation(spec, process, capsys):
    assert main(["show", spec]) == 0
    assert capsys.readouterr().out == dmmc.derive(process()).text() + "\n"


def test_show_writes_a_latex_document(tmp_path):
    assert main(["show", "one.py", "-o", "out.tex"]) == 0
    assert (tmp_path / "out.tex").read_text(encoding="utf-8") == dmmc.derive(ornstein_uhlenbeck()).document()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show absent.py -o out.tex", "no file absent.py"),
        ("show maskin", "masking"),
        ("show none.py", "declares no generator"),
        ("show two.py", "several generators: ou, brownian"),
        ("show two.py:E", "no generator called E"),
        ("show refused.py", "refused.py:3: "),
        ("show broken.py", "broken.py:3: NameError"),
        ("show unfinished.py", "SyntaxError"),
        ("show one.py -o out.pdf", "must end in .tex or .html"),
        ("show one.py -o absent/out.tex", "no folder absent"),
        ("demo -o out.txt", "must end in .png"),
    ],
)
def test_a_refusal_is_one_line(command, message, capsys, tmp_path):
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
    assert not list(tmp_path.glob("out.*"))


def test_bad_usage_returns_2(capsys):
    assert main([]) == 2
    assert "usage: dmmc" in capsys.readouterr().err


def test_show_needs_neither_torch_nor_a_unicode_console(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-X", "importtime", "-m", "dmmc", "show", "geometric_brownian"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sympy" in imported
    assert "torch" not in imported
