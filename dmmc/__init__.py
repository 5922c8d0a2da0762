"""dmmc: the denoising Markov model compiler.

Names are imported on first use, so that deriving does not wait for torch, nor a kernel for sympy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dmmc import processes
    from dmmc.adapters.denoiser import from_diffusers
    from dmmc.adapters.masked_lm import from_transformers
    from dmmc.checking.report import check
    from dmmc.compiler import compile
    from dmmc.derivation import Derivation, derive
    from dmmc.errors import Error
    from dmmc.language.columns import diag
    from dmmc.language.generator import Generator
    from dmmc.language.product import Product
    from dmmc.language.spaces import Counts, Finite, Interval, Positive, Real, Simplex, Torus
    from dmmc.language.symbols import Parameter, Table, t
    from dmmc.runtime.faults import wait_for_checks
    from dmmc.runtime.logits import Projected
    from dmmc.runtime.model import Model
    from dmmc.training.loop import fit
    from dmmc.training.mlp import MLP
    from dmmc.training.times import fit_times

_HOMES = {
    "adapters.denoiser": ["from_diffusers"],
    "adapters.masked_lm": ["from_transformers"],
    "compiler": ["compile"],
    "derivation": ["Derivation", "derive"],
    "errors": ["Error"],
    "language.columns": ["diag"],
    "language.generator": ["Generator"],
    "checking.report": ["check"],
    "language.product": ["Product"],
    "language.spaces": ["Counts", "Finite", "Interval", "Positive", "Real", "Simplex", "Torus"],
    "language.symbols": ["Parameter", "Table", "t"],
    "runtime.faults": ["wait_for_checks"],
    "runtime.logits": ["Projected"],
    "runtime.model": ["Model"],
    "training.loop": ["fit"],
    "training.mlp": ["MLP"],
    "training.times": ["fit_times"],
}
__all__ = [
    "MLP", "Counts", "Derivation", "Error", "Finite", "Generator", "Interval", "Model", "Parameter", "Positive",
    "Product", "Projected", "Real", "Simplex", "Table", "Torus", "check", "compile", "derive", "diag", "fit",
    "fit_times", "from_diffusers", "from_transformers", "processes", "t", "wait_for_checks",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "processes":
        return importlib.import_module("dmmc.processes")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"dmmc.{home}"), name))
    raise AttributeError(f"module 'dmmc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
