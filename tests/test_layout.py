"""Imports run one way, and heavy ones wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dmmc"
# What each layer may import, besides itself, dmmc.errors, dmmc.disk and the standard library.
ALLOWED = {
    "ir": set(),
    "emit": {"ir"},
    "runtime": {"ir", "emit", "torch", "numpy", "numba", "llvmlite", "triton", "tqdm", "matplotlib"},
    "language": {"dmmc", "sympy", "numpy", "mpmath", "scipy", "torch"},
    "calculus": {"language", "sympy", "numpy", "mpmath", "scipy"},
    "jumps": {"language", "calculus", "sympy", "numpy", "scipy"},
    "laws": {"language", "calculus", "jumps", "ir", "sympy", "numpy"},
    "lower": {"language", "laws", "ir", "sympy", "numpy", "scipy"},
    "schemes": {"language", "calculus", "jumps", "laws", "lower", "ir", "sympy", "numpy"},
    "display": {"language", "calculus", "laws", "sympy", "latex2mathml"},
    "checking": {"language", "jumps", "laws", "ir", "runtime", "compiler", "sympy", "numpy", "scipy", "torch"},
    "adapters": {"compiler", "processes", "language", "runtime", "sympy", "torch"},
    "processes": {"language", "sympy", "torch"},
    "training": {"ir", "runtime", "checking", "torch", "numpy", "scipy", "tqdm"},
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                is_part = name == "dmmc" and isinstance(node, ast.ImportFrom)
                yield node.names[0].name if is_part else name.removeprefix("dmmc.").split(".")[0]


@pytest.mark.parametrize("layer", sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")))
def test_imports_run_one_way(layer):
    found = {name for path in (PACKAGE / layer).rglob("*.py") for name in imported_by(path)}
    assert found - sys.stdlib_module_names - {layer, "errors", "disk"} <= ALLOWED[layer]


def test_everything_but_the_triton_back_end_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import dmmc
generator = dmmc.processes.masking(5)
dmmc.derive(generator).latex()
assert "torch" not in sys.modules
model = dmmc.compile(generator)
assert "triton.jit" in model.source("triton")
assert model.corrupt([[0, 1]], 1.0).tolist() == [[4, 4]]
try:
    dmmc.compile(generator, backend="triton").corrupt([[0, 1]], 1.0)
except dmmc.Error as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "not installed" in run.stdout, run.stderr
