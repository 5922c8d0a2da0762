"""Writes the derivation of one generator as a document, in the order of a paper's appendix."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from dmmc.calculus import losses
from dmmc.calculus.operators import Operators
from dmmc.display import latex, spelling, terminal, wide
from dmmc.display.document import Block, Document, Equation, Paragraph, Section, Side
from dmmc.display.notation import Notation, without_nesting
from dmmc.language.exact import expressions
from dmmc.language.generator import Generator
from dmmc.language.spaces import Counts, Discrete, Finite, Interval, Positive, Simplex
from dmmc.language.symbols import Parameter, Schedule, Table, t
from dmmc.laws.base import Law, Statement

MAX_WRITTEN_DIMENSION = 3  # past it, operators are shown in vector notation and not by coordinates
MAX_LISTED_ENTRIES = 16
MAX_TABLE_SIDE = 8

# For each of the appendix's own letters, the ones to use if the declaration has taken it.
_LETTERS = {"f": "vwψ", "g": "wρψ", "u": "aψξ", "h": "ωζξ", "c": "γνμ", "κ": "τΔε", "r": "nmρ"}


def appendix(generator: Generator, transition: Law, reference: Law) -> Document:
    writer = _Writer(generator)
    sections = {
        "Generator": writer.generator(),
        "Adjoint and carré du champ": writer.adjoint(),
        "Backward process": writer.backward(),
        "Doob transform and path density": writer.doob(),
        "Loss": writer.loss(),
        "Transition law": writer.law(transition),
        "Reference law": writer.law(reference),
        "Error bound": writer.error_bound(),
    }
    return Document(f"Derivation on {writer.space}", [Section(*section) for section in sections.items()])


def declaration(generator: Generator) -> Document:
    """The first section alone, which needs no law."""
    return Document(f"Generator on {generator.space}", [Section("Generator", _Writer(generator).generator())])


def side_by_side(parts: dict[str, Document]) -> Document:
    """The document of a product, from those of its parts."""
    names = [piece for name in parts for piece in (spelling.label(name), ", ")][:-1]
    summary = (
        " move independently, so the generator, its adjoint, the backward generator and the loss are each "
        "the sum of the parts' own. In those the model and the marginal are functions of the whole state."
    )
    sections = [Section("Product", [Paragraph(("The parts ", *names, summary))])]
    for name, part in parts.items():
        sections += [section._replace(part=name) for section in part.sections]
    return Document("Derivation for a product", sections)


class _Writer:
    def __init__(self, generator: Generator) -> None:
        self.declared, self.space, self.wide = generator, generator.space, wide.terms_of(generator)
        if self.wide is None:
            self.operators = Operators(generator)
            self.terms = sp.Tuple(generator.drift, generator.diffusion, generator.jump, generator.horizon)
            self.has_drift, self.has_diffusion = (any(e != 0 for e in term) for term in self.terms[:2])
        else:
            self.terms = sp.Tuple(self.wide.factors(), generator.horizon)
            self.has_drift, self.has_diffusion = bool(self.wide.drift), True
        self.has_jumps = generator.jump != 0
        self.by_coordinates = len(self.space.xs) <= MAX_WRITTEN_DIMENSION
        self.notation = Notation(self.space, in_targets=not self._is_translation_invariant())
        named = self.terms.atoms(Parameter, Schedule, Table, AppliedUndef)
        taken = {spelling.name(item.name).text for item in named}
        self.letters = {own: next((c for c in own + others if c not in taken), own) for own, others in _LETTERS.items()}
        self.f, self.g, self.u, self.h, self.phi, self.p = (
            sp.Function(self.letters.get(name, name))(*self.space.free_xs) for name in [*"fguh", "phi_t", "p_t"]
        )

    def generator(self) -> list[Block]:
        declared = self.declared
        blocks: list[Block] = [
            self.prose(
                f"A site takes values in ${self._domain()}$. Time runs from the data at $t = 0$ to noise at "
                "$t = T$, and $p_t$ is the marginal. The forward process is declared by"
            )
        ]
        if self.wide is None:
            blocks += self.matrix("b", declared.drift) * self.has_drift
            blocks += self.matrix("D", declared.diffusion) * self.has_diffusion
        else:
            blocks += wide.declaration(self.wide, self.space)
        blocks += [self.equation("k(x→y)", declared.jump)] * self.has_jumps
        blocks.append(self.equation("T", declared.horizon))
        if definitions := self._definitions():
            blocks += [self.prose("with"), *definitions]
        notes = " The rate at $y = x$ plays no part." * isinstance(self.space, Discrete)
        notes += " Here $χ$ is 1 for $|y − x| < 1$ and 0 otherwise." * (
            declared.compensated and not self.by_coordinates
        )
        notes += " Integrals are principal values where they need to be." * (self.has_jumps and not notes)
        compensation = " − χ (y − x)·∇f" * declared.compensated
        general = self.parts("b·∇f", "½ D:∇²f", f"∫ (f(y) − f(x){compensation}) k(x→y) dy")
        forward = self.derived(lambda: self.operators.forward(self.f), general)
        return [*blocks, self.prose(f"{notes} Its generator is".strip()), self.equation("L f", forward)]

    def adjoint(self) -> list[Block]:
        small_jumps = "+ ∇·(g ∫ χ (y − x) k(x→y) dy)" * self.declared.compensated
        adjoint = self.parts("−∇·(b g)", "½ ∇²:(D g)", "∫ (k(y→x) g(y) − k(x→y) g(x)) dy", small_jumps)
        carre = self.parts("", "∇u·D∇f", "∫ (u(y) − u(x)) (f(y) − f(x)) k(y→x) dy", "− (L*1) u f")
        gain = []
        if self.by_coordinates or not self.has_jumps:
            value = self.parts("−∇·b", "½ ∇²:D", "") if self.wide else self.operators.adjoint(sp.S.One)
            gain = [self.equation("L* 1", value)]
        return [
            self.prose("The marginals solve $∂_t p_t = L* p_t$, where"),
            self.equation("L* g", self.derived(lambda: self.operators.adjoint(self.g), adjoint)),
            *gain,
            self.prose("The adjoint's carré du champ, $Γ*(u, f) = L*(u f) − u L* f − f L* u$, is"),
            self.equation("Γ*(u, f)", self.derived(lambda: self.operators.carre_du_champ(self.u, self.f), carre)),
        ]

    def backward(self) -> list[Block]:
        blocks: list[Block] = [
            self.prose(
                "A positive model $φ_t$ of $p_t$ gives the backward generator $K f = L* f + Γ*(φ_t, f)/φ_t$. "
                "At forward time $t$ its terms are"
            )
        ]
        if self.by_coordinates:
            drift, _, jump = self.operators.backward(self.phi)
            blocks += self.matrix("b̄", sp.ImmutableMatrix([drift])) * any(e != 0 for e in sp.Matrix([drift]))
        else:
            small_jumps = "∫ χ (y − x) (k̄(x→y) + k(x→y)) dy" * self.declared.compensated
            drift, jump = self.parts("−b", "∇·D + D ∇log φ_t", small_jumps), "k(y→x) φ_t(y)/φ_t(x)"
            blocks += [self.equation("b̄", drift)] * bool(drift)
        blocks += [self.equation("D̄", "D")] * self.has_diffusion
        blocks += [self.equation("k̄(x→y)", jump)] * self.has_jumps
        general = self.parts("", "∇log η·D∇f", "∫ (ŝ(y) − r(y)) (f(y) − f(x)) k(y→x) dy")
        gap = self.derived(lambda: self.operators.gap(self.phi, self.p, self.f), general)
        return [
            *blocks,
            self.prose(
                "With $φ_t = p_t$ it is the true reversal $L̃$. Write $η = φ_t/p_t$"
                + ", $ŝ(y) = φ_t(y)/φ_t(x)$, $r(y) = p_t(y)/p_t(x)$" * self.has_jumps
                + ", and $Γ̃$ for the carré du champ of $L̃$. The gap between the two is $Γ̃(η, f)/η$:"
            ),
            self.equation("K f − L̃ f", self.in_ratios(gap)),
        ]

    def doob(self) -> list[Block]:
        compensation = " − χ (y − x)·∇f" * self.declared.compensated
        general = self.parts("b·∇f", "∇log h·D∇f + ½ D:∇²f", f"∫ ((f(y) − f(x)) h(y)/h(x){compensation}) k(x→y) dy")
        return [
            self.prose(
                "For a positive $h$, the transform $L^h f = L(h f)/h − c f$ conserves mass if $c = L h/h$. Then"
            ),
            self.equation("L^h f", self.derived(lambda: self.operators.doob(self.h, self.f), general)),
            self.prose("For any $c$, the density of the new path law $P^h$ against the old one is"),
            self.equation("dP^h/dP", "h_T(x_T)/h_0(x_0) · exp(−∫_0^T (c + ∂_t log h_t)(x_t) dt)"),
            self.prose("$K$ is the transform of $L̃$ by $η$."),
        ]

    def loss(self) -> list[Block]:
        energy = "½ ∇log η·D∇log η"
        general = {
            "outgoing": self.parts("", energy, "∫ (r(y)/ŝ(y) − log(r(y)/ŝ(y)) − 1) k(x→y) dy"),
            "incoming": self.parts("", energy, "∫ (ŝ(y) − r(y) + r(y) log(r(y)/ŝ(y))) k(y→x) dy"),
            "density_free": self.parts(
                "",
                "½ ∇log φ_t·D∇log φ_t + ∇·(D∇log φ_t)",
                "∫ ((ŝ(y) − 1) k(y→x) + log ŝ(y) k(x→y)) dy",
                "+ L*1",
            ),
        }
        outgoing, incoming, density_free = (
            self.in_ratios(self.derived(partial(self._loss, form), general[form])) for form in general
        )
        if self.has_jumps:
            second: list[Block] = [
                self.prose("That form needs $p_t > 0$. The incoming form has the same mean, and allows zeros:"),
                self.equation("I_{in}", incoming),
            ]
        else:
            second = [self.prose("Without jumps, the incoming form $I_{in}$ is the same.")]
        return [
            self.prose(
                "The KL divergence from the true backward paths to the model's, started alike, is "
                "$𝔏 = ∫_0^T 𝔼 I_{out} dt$, with the outgoing form $I_{out} = η L(1/η) + L log η$:"
            ),
            self.equation("I_{out}", outgoing),
            *second,
            self.prose(
                "Putting the transition law $p_t(x | x_0)$ for $p_t(x)$ changes the mean by a constant. The "
                "density-free form $J = L* φ_t/φ_t + L log φ_t$ needs only samples of $x_t$:"
            ),
            self.equation("J", density_free),
            self.prose(
                "It gives $𝔏 = ∫_0^T 𝔼 J dt + H(p_T) − H(p_0)$, where $H$ is the entropy"
                + ", provided that no term arises at the wall" * isinstance(self.space, Positive | Interval | Simplex)
                + "."
            ),
        ]

    def _loss(self, form: str) -> sp.Expr:
        return losses.FORMS[form](self.operators, self.phi, self.p)

    def law(self, law: Law) -> list[Block]:
        blocks: list[Block] = [Paragraph((law.rule,)), *(Equation((s,)) for s in law.statements())]
        for formula in without_nesting(law.formulas()):
            label = Statement(formula.latex, formula.text)
            is_matrix = isinstance(formula.value, sp.MatrixBase)
            blocks += self.matrix(label, formula.value) if is_matrix else [self.equation(label, formula.value)]
        return blocks

    def error_bound(self) -> list[Block]:
        return [
            self.prose(
                "Let $q$ be the law of the samples, drawn from $q_0$ by a solver of order $r$ with step $κ$. "
                "Its error is at most the sum of a truncation, an estimation and a numerical term:"
            ),
            self.equation("KL(p_0 ‖ q) ≲ KL(p_T ‖ q_0) + 𝔏 + T κ^r"),
            self.prose("Over forward paths started at $x_0$, the likelihood is bounded by"),
            self.equation("−log q(x_0) ≤ 𝔼 ∫_0^T J dt − 𝔼 log q_0(x_T)"),
        ]

    def written(self, source: str) -> Statement:
        relettered = re.sub(r"(?<![a-zA-Z])[fguhcκr](?![a-zA-Z])", lambda m: self.letters[m[0]], source)
        return spelling.written(relettered)

    def prose(self, source: str) -> Paragraph:
        """Sentences with mathematics between dollar signs."""
        return Paragraph(tuple(self.written(part) if i % 2 else part for i, part in enumerate(source.split("$"))))

    def equation(self, *sides: str | Side) -> Equation:
        return Equation(tuple(self.written(s) if isinstance(s, str) else self.notation(s) for s in sides))

    def parts(self, drift: str, diffusion: str, jumps: str, last: str = "") -> tuple[Statement, ...]:
        """The terms of a formula in vector notation that this generator has. `last` brings its own sign."""
        present = (drift * self.has_drift, diffusion * self.has_diffusion, jumps * self.has_jumps)
        terms = ["+ " * (i > 0) + term for i, term in enumerate(filter(None, present))]
        return tuple(map(self.written, terms + [last] * bool(last)))

    def derived(self, by_coordinates: Callable[..., sp.Expr], in_vectors: Side) -> Side:
        return by_coordinates() if self.by_coordinates else in_vectors

    def in_ratios(self, expr: Side) -> Side:
        """With ŝ(y) for φ(y)/φ(x) and r(y) for p(y)/p(x). Outside a score, both occur only in ratios."""
        if not isinstance(expr, sp.Expr):
            return expr
        values = {score: score for score in expr.atoms(sp.Derivative)}
        for density, ratio in ((self.phi, "ŝ"), (self.p, self.letters["r"])):
            values |= {value: sp.Function(ratio)(*value.args) for value in expr.atoms(density.func)}
            values[density] = sp.S.One
        return expr.xreplace(values)

    def matrix(self, name: str | Statement, value: sp.MatrixBase) -> list[Block]:
        """A matrix whole if it fits on a line, and otherwise its non-zero entries."""
        label = self.written(name) if isinstance(name, str) else name
        if value.shape == (1, 1):
            return [self.equation(label, value[0])]
        if value.is_square and value == value[0] * sp.eye(value.rows):
            return [self.equation(label, value[0] * sp.Symbol("I"))]
        if max(value.shape) <= MAX_TABLE_SIDE and _fits(self.notation(value)):
            return [self.equation(label, value)]
        if value.cols == 1 and (entry := self.notation.vector(list(value), "_i")) is not None:
            return [self.equation(_entry_name(label, "i"), entry)]
        symmetric = value == value.T
        places = [(i, j) for (i, j) in sorted(value.todok()) if i <= j or not symmetric]
        blocks: list[Block] = []
        for i, j in places[:MAX_LISTED_ENTRIES]:
            index = f"{i + 1},{j + 1}" if value.cols > 1 else f"{i + 1}"
            blocks.append(self.equation(_entry_name(label, index), value[i, j]))
        if len(places) > MAX_LISTED_ENTRIES:
            blocks.append(self.prose(f"and {len(places) - MAX_LISTED_ENTRIES} more entries."))
        return blocks

    def _definitions(self) -> list[Block]:
        """What each name in the declaration stands for, schedules first since they may use parameters."""
        # Rewriting can leave one schedule in several forms, and the shortest is shown.
        forms = sorted(sp.ordered(self.terms.atoms(Schedule)), key=lambda s: -sp.count_ops(s.args[1].expr))
        schedules = {s.name: Schedule(s.args[0], s.args[1], t) for s in forms}
        at_time_t = [schedules[name] for name in sorted(schedules)]
        parameters = sorted(self.terms.atoms(Parameter), key=str)
        blocks: list[Block] = [self.equation(s, s.written_out()) for s in at_time_t]
        blocks += [self.equation(p, p.value) for p in parameters if p.array is None]
        for p in (p for p in parameters if p.array is not None):
            size = " × ".join(map(str, p.array.shape))
            text = f" one value per site, in an array of {size} numbers from {p.array.min():g} to {p.array.max():g}."
            blocks.append(Paragraph((spelling.name(p.name), text)))
        for table in sorted(self.terms.atoms(Table), key=str):
            label, array = spelling.name(table.name), table.array
            small = max(array.shape) <= MAX_TABLE_SIDE
            values = expressions(array.round(4).reshape(-1, array.shape[-1]), table.name) if small else None
            if values is not None and _fits(values):
                blocks.append(Equation((label, values)))
            else:
                blocks.append(Paragraph((label, f" a table of {' × '.join(map(str, array.shape))} numbers.")))
        return blocks

    def _domain(self) -> str:
        if isinstance(self.space, Counts):
            return r"\{0, 1, 2, …\}"
        if isinstance(self.space, Finite):
            return rf"\{{0, …, {self.space.n - 1}\}}"
        if isinstance(self.space, Simplex):
            return f"Δ^{{{len(self.space.free_xs)}}}"
        line = "(0, ∞)" if isinstance(self.space, Positive) else "ℝ"
        if isinstance(self.space, Interval):
            line = f"[{float(self.space.lower):g}, {float(self.space.upper):g}]"
        return line if self.space.d is None else f"{line}^{{{self.space.d}}}"

    def _is_translation_invariant(self) -> bool:
        shift = sp.Dummy(real=True)
        moved = self.declared.jump.xreplace({s: s + shift for s in self.space.xs + self.space.ys})
        return not (moved.has(shift) or isinstance(self.space, Positive | Interval))


def _entry_name(matrix: Statement, index: str) -> Statement:
    bracketed = "({})" if "_" in matrix.text else "{}"
    return Statement(f"{bracketed.format(matrix.latex)}_{{{index}}}", f"{bracketed.format(matrix.text)}_{index}")


def _fits(matrix: Any) -> bool:
    return terminal.width(matrix) < 0.8 and max(latex.width(matrix.row(i)) for i in range(matrix.rows)) < 0.7
