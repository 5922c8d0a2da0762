"""dmmc: the denoising Markov model compiler."""

from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.spaces import Finite, Positive, Real
from dmmc.language.symbols import Parameter, Table, t

__all__ = ["Error", "Finite", "Generator", "Parameter", "Positive", "Real", "Table", "t"]
