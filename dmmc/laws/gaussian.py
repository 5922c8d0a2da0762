"""Rule: affine drift and state-free diffusion, perhaps after a change of variable per coordinate."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dmmc.calculus.integrals import KINKS, shortest, with_stand_ins
from dmmc.language.by_site import BySite, at_site
from dmmc.language.generator import Generator
from dmmc.language.numeric import evaluate
from dmmc.language.spaces import Continuous
from dmmc.laws.base import Formula, NoMatch, Reference, Statement, Transition
from dmmc.laws.change_of_variable import Z, natural_coordinate
from dmmc.laws.flow import LinearFlow
from dmmc.laws.matching import matching_points


class GaussianLaw(Transition):
    """z = g(x) follows dz = (Az + c) dt + √D dW, so z_t is Gaussian about α z₀ + m with covariance σσᵀ."""

    def __init__(self, generator: Generator) -> None:
        space = generator.space
        if not isinstance(space, Continuous) or space.period or generator.jump != 0:
            raise NoMatch("")
        if any(kink.has(*space.xs) for kink in generator.drift.atoms(*KINKS)):
            raise NoMatch("the drift is not smooth, and so not affine")
        self.is_scalar = space.d is None
        self.changes = [
            natural_coordinate(generator.diffusion[i, i], x, space, generator.end_time) for i, x in enumerate(space.xs)
        ]
        if BySite(*(change.forward for change in self.changes)).parameters:
            raise NoMatch("the change of variable differs from site to site")
        self.is_image = any(change.forward != change.x for change in self.changes)
        self.flow = self._linear_flow(generator, space)
        self.data_axes = [axis for axis in range(len(space.xs)) if axis not in generator.auxiliary]
        # A normal start of an auxiliary coordinate only adds to the covariance: each axis's mean and variance.
        self.integrated_out = {
            axis: (float(law.loc), float(law.scale) ** 2)
            for axis, law in generator.auxiliary.items()
            if type(law).__name__ == "Normal" and not self.is_image
        }
        self.rule = (
            "After a change of variable the drift is affine and the diffusion is free of the state, so the law "
            "is the image of a Gaussian."
            if self.is_image
            else "The drift is affine and the diffusion is free of the state, so the law is Gaussian."
        )

    def _linear_flow(self, generator: Generator, space: Continuous) -> LinearFlow:
        """Reads A, c and D off Itô's formula at z = 0, then checks that they hold everywhere.

        L is fixed by its action on z and zzᵀ, so this check and the moment equations give ∂p/∂t = L*p.
        """
        size, xs = len(space.xs), space.xs
        slopes = [change.forward.diff(change.x) for change in self.changes]
        transport = [slopes[i] * generator.drift[i] for i in range(size)]
        correction = [slopes[i].diff(xs[i]) * generator.diffusion[i, i] / 2 for i in range(size)]
        drift = sp.Matrix(transport) + sp.Matrix(correction)
        noise = sp.Matrix(size, size, lambda i, j: slopes[i] * slopes[j] * generator.diffusion[i, j])
        origin = {change.x: change.inverse.subs(Z, 0) for change in self.changes}

        def at_origin(matrix: sp.Matrix) -> sp.ImmutableMatrix:
            return sp.ImmutableMatrix(matrix.applyfunc(lambda e: shortest(e.xreplace(origin)) if e.has(*xs) else e))

        slope = sp.Matrix(size, size, lambda i, j: drift[i].diff(xs[j]) / slopes[j])
        flow = LinearFlow(at_origin(slope), at_origin(drift), at_origin(noise), generator.end_time)
        points = matching_points(space, generator.end_time)

        cases = BySite(generator.drift, generator.diffusion).probes()

        def cancels(*terms: sp.Expr) -> bool:
            return all(vanishes([at_site(term, case) for term in terms]) for case in cases)

        def vanishes(terms: list[sp.Expr]) -> bool:
            values = np.array([evaluate(with_stand_ins(term), points) for term in terms])
            known = np.isfinite(values).all(axis=0)
            residual, scale = np.abs(values[:, known].sum(axis=0)), np.abs(values[:, known]).sum(axis=0)
            return bool(known.mean() > 0.5 and np.all(residual <= 1e-9 * (scale + np.median(scale))))

        where = f" in z = {', '.join(str(change.forward) for change in self.changes)}" * self.is_image
        for i in range(size):
            linear = [flow.slope[i, j] * self.changes[j].forward for j in range(size)]
            if not cancels(-transport[i], -correction[i], flow.forcing[i], *linear):
                raise NoMatch(f"the drift is not affine{where}")
            if not all(cancels(-noise[i, j], flow.noise[i, j]) for j in range(i + 1) if noise[i, j].has(*xs)):
                raise NoMatch(f"the diffusion depends on the state{where}")
        return flow

    def statements(self) -> list[Statement]:
        z = "z" if self.is_image else "x"
        shifted = any(entry != 0 for entry in self.flow.forcing)
        identity = "1" if self.is_scalar else "I"
        statements = [
            Statement(
                rf"{z}_t = \alpha_t {z}_0 {'+ m_t ' * shifted}+ \sigma_t \varepsilon, \quad "
                rf"\varepsilon \sim \mathcal{{N}}(0, {identity})",
                f"{z}_t = α_t {z}_0 {'+ m_t ' * shifted}+ σ_t ε,  ε ~ N(0, {identity})",
            )
        ]
        for axis, (mean, variance) in self.integrated_out.items():
            start = f"({mean:g}, {variance:.6g})"
            statements.append(
                Statement(
                    rf"(x_0)_{{{axis + 1}}} \sim \mathcal{{N}}{start} \text{{ is auxiliary, and integrated out}}",
                    f"(x_0)_{axis + 1} ~ N{start} is auxiliary, and integrated out",
                )
            )
        if self.flow.is_coupled:
            statements.append(
                Statement(
                    r"\dot\alpha = A\alpha, \quad "
                    + r"\dot m = Am + c, \quad " * shifted
                    + r"\dot\Sigma = A\Sigma + \Sigma A^\top + N, \quad \Sigma = \sigma\sigma^\top, \quad "
                    r"\alpha_0 = I, \quad \Sigma_0 = 0",
                    f"α′ = Aα,  {'m′ = Am + c,  ' * shifted}Σ′ = AΣ + ΣAᵀ + N,  Σ = σσᵀ,  α_0 = I,  Σ_0 = 0",
                )
            )
        return statements

    def formulas(self) -> list[Formula]:
        flow, moments = self.flow, self.flow.closed_form()
        if moments is None:
            listed = [("A", "A", flow.slope), ("c", "c", flow.forcing), ("N", "N", flow.noise)]
        else:
            square = (r"\sigma_t^2", "σ_t²") if self.is_scalar else (r"\sigma_t \sigma_t^\top", "σ_t σ_tᵀ")
            listed = [
                (r"\alpha_t", "α_t", moments.signal),
                ("m_t", "m_t", moments.shift),
                (*square, moments.covariance),
            ]
        if self.is_image:
            listed.insert(0, ("z", "z", sp.ImmutableMatrix([change.forward for change in self.changes])))
        return [
            Formula(latex, text, value[0] if self.is_scalar else value)
            for latex, text, value in listed
            if any(entry != 0 for entry in value)
        ]

    def reference(self) -> Reference:
        return mixture_reference(self.is_image, any(entry != 0 for entry in self.flow.forcing))


def mixture_reference(is_image: bool, is_shifted: bool) -> Reference:
    z, shift = "z" if is_image else "x", " + m_T" * is_shifted
    return Reference(
        "Sampling starts from a mixture of Gaussians fitted to the data, noised to the horizon. Before any data "
        "is seen the mixture is a point at the origin, which serves only if the process forgets its start.",
        Statement(
            rf"q_0({z}) = \sum_k w_k\, \mathcal{{N}}\big({z};\ \alpha_T \mu_k{shift},\ "
            r"\alpha_T C_k \alpha_T^\top + \sigma_T \sigma_T^\top\big)",
            f"q_0({z}) = Σ_k w_k N({z}; α_T μ_k{shift}, α_T C_k α_Tᵀ + σ_T σ_Tᵀ)",
        ),
    )
