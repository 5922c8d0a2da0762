"""`derive`: everything that follows from a declared generator."""

from __future__ import annotations

import functools
import numbers
from typing import Any, overload

import sympy as sp

from dmmc.calculus import arguments, losses
from dmmc.calculus.operators import Operators, Triplet
from dmmc.display import latex, terminal
from dmmc.display.appendix import appendix, declaration, side_by_side
from dmmc.display.document import Document
from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.product import Product
from dmmc.laws import rules
from dmmc.laws.base import Reference, Transition

_NARROWEST = 345  # the article class's own width


@overload
def derive(generator: Generator) -> Derivation: ...
@overload
def derive(generator: Product) -> ProductDerivation: ...
def derive(generator: Generator | Product) -> Derivation | ProductDerivation:
    """The calculus of `generator`. Nothing is computed until it is asked for."""
    if isinstance(generator, Product):
        return ProductDerivation(generator)
    if not isinstance(generator, Generator):
        raise Error(f"derive takes a dmmc.Generator, not {type(generator).__name__}. Declare one first.")
    return Derivation(generator)


class _Shown:
    generator: Any

    @functools.cached_property
    def _appendix(self) -> Document:
        raise NotImplementedError

    def _declaration(self) -> Document:
        raise NotImplementedError

    def latex(self, width: float = latex.PAGE_WIDTH) -> str:
        """The whole derivation as LaTeX, for a paper that loads amsmath and amssymb and has lines of `width` points."""
        if not (isinstance(width, numbers.Real) and width >= _NARROWEST):
            raise Error(f"width is that of a line in points, and must be at least {_NARROWEST}, not {width!r}.")
        return latex.fragment(self._appendix, width)

    def html(self) -> str:
        """A page that needs no network: the derivation, a picture of the forward process, and the kernels."""
        from dmmc.page import page  # it compiles the generator, and deriving does not otherwise need torch

        return page(self.generator, self._appendix)

    def document(self) -> str:
        """`latex()` as a complete file that pdflatex builds."""
        return latex.standalone(self._appendix)

    def text(self) -> str:
        """The whole derivation for a terminal."""
        return terminal.render(self._appendix)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"derive({self.generator!r})"

    def _repr_latex_(self) -> str:
        return latex.notebook(self._appendix)

    def declaration_in_notebook(self) -> str:
        return latex.notebook(self._declaration())


class Derivation(_Shown):
    """The operators, laws and losses of one generator.

    Arguments are sympy expressions in `E.x` and `dmmc.t`; one that is left out is an undefined function
    of that name. Results are sympy expressions, on which `subs`, `doit` and `evalf` work.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def forward(self, f: Any = None) -> sp.Expr:
        """L f."""
        return self._operators.forward(self._function(f, "f"))

    def adjoint(self, f: Any = None) -> sp.Expr:
        """L* f. The marginals solve ∂p/∂t = L* p."""
        return self._operators.adjoint(self._function(f, "f"))

    def carre_du_champ(self, u: Any = None, f: Any = None) -> sp.Expr:
        """Γ*(u, f) = L*(uf) − u L*f − f L*u."""
        return self._operators.carre_du_champ(self._function(u, "u"), self._function(f, "f"))

    def backward(self, phi: Any = None) -> Triplet:
        """The drift, diffusion and jump rate of K f = L* f + Γ*(φ, f)/φ, at forward time t.

        The rate is from `E.x` to `E.y`. With φ = p, K is the true reversal L̃.
        """
        return self._operators.backward(self._density(phi, "phi"))

    def loss(self, phi: Any = None, p: Any = None, form: str = "outgoing") -> sp.Expr:
        """The integrand of the path-space KL divergence.

        Args:
            phi: The model's density, up to a factor.
            p: The marginal or the transition density.
            form: "outgoing" is η L(1/η) + L log η with η = φ/p, and needs p > 0. "incoming" has the same
                mean, and also holds where p has zeros. "density_free" is L*φ/φ + L log φ, and ignores p.
        """
        if not isinstance(form, str) or form not in losses.FORMS:
            raise Error(f"form must be one of {', '.join(map(repr, losses.FORMS))}, not {form!r}.")
        return losses.FORMS[form](self._operators, self._density(phi, "phi"), self._density(p, "p"))

    def gap(self, phi: Any = None, p: Any = None, f: Any = None) -> sp.Expr:
        """K f − L̃ f: how far the backward generator for φ is from the true reversal, for p."""
        return self._operators.gap(self._density(phi, "phi"), self._density(p, "p"), self._function(f, "f"))

    def doob(self, h: Any = None, f: Any = None, rate: Any = None) -> sp.Expr:
        """L(hf)/h − rate·f. By default rate = Lh/h, which conserves mass."""
        killing = None if rate is None else self._function(rate, "rate")
        return self._operators.doob(self._density(h, "h"), self._function(f, "f"), killing)

    @functools.cached_property
    def transition(self) -> Transition:
        """The law of x_t given x₀, and the rule that gave it."""
        return rules.transition_law(self.generator)

    @functools.cached_property
    def reference(self) -> Reference:
        """The law q₀ that sampling starts from, and the rule that gave it."""
        return rules.reference_law(self.generator, self.transition)

    @functools.cached_property
    def _operators(self) -> Operators:
        return Operators(self.generator)

    @functools.cached_property
    def _appendix(self) -> Document:
        return appendix(self.generator, self.transition, self.reference)

    def _declaration(self) -> Document:
        return declaration(self.generator)

    def _function(self, value: Any, name: str) -> sp.Expr:
        return arguments.function(value, name, self.generator.space)

    def _density(self, value: Any, name: str) -> sp.Expr:
        return arguments.density(value, name, self.generator.space)


class ProductDerivation(_Shown):
    """The derivation of each part, by name: `d["image"].backward()`."""

    def __init__(self, product: Product) -> None:
        self.generator, self.parts = product, {name: Derivation(part) for name, part in product.parts.items()}

    def __getitem__(self, name: str) -> Derivation:
        return self.parts[name]

    @functools.cached_property
    def _appendix(self) -> Document:
        return side_by_side({name: part._appendix for name, part in self.parts.items()})

    def _declaration(self) -> Document:
        return side_by_side({name: part._declaration() for name, part in self.parts.items()})
