"""`check`, and the report that it returns."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dmmc.checking import equation
from dmmc.checking.finding import FAILED, NOTE, PASSED, SKIPPED, Finding
from dmmc.checking.recovery import recovery
from dmmc.checking.toy import toy_law
from dmmc.compiler import compile
from dmmc.errors import Error
from dmmc.language.by_site import BySite, at_site
from dmmc.language.exact import MAX_WRITTEN_OUT
from dmmc.language.generator import Generator
from dmmc.language.product import Product
from dmmc.language.spaces import Continuous
from dmmc.laws.rules import transition_law
from dmmc.runtime.model import Model
from dmmc.runtime.reference import MOST_MEMORY


@dataclass
class Report:
    """It is true if nothing failed, and prints as a table."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.status != FAILED for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(len(finding.name) for finding in self.findings)
        lines = []
        for name, status, detail, _ in self.findings:
            margin = f"{status:8}{name:{width}}  "
            lines.append(textwrap.fill(detail, 120, initial_indent=margin, subsequent_indent=" " * len(margin)))
        return "\n".join(lines)


def check(generator: Generator | Product) -> Report:
    """Tests a declaration numerically: its rates, its law, its reference, and sampling with an exact network."""
    if isinstance(generator, Product):
        return _of_each(generator.parts)
    if not isinstance(generator, Generator):
        raise Error(f"check takes a dmmc.Generator, not {type(generator).__name__}.")
    cases = BySite(generator.drift, generator.diffusion).probes() if generator.wide is None else [{}]
    if not cases[0]:
        return Report(list(_findings(generator)))
    sites = {}
    for case in (cases[0], cases[-1]):
        sites[", ".join(f"{name} = {float(value):g}" for name, value in case.items())] = site = copy.copy(generator)
        site.drift, site.diffusion = at_site(generator.drift, case), at_site(generator.diffusion, case)
    return _of_each(sites)


def _of_each(generators: dict[str, Generator]) -> Report:
    return Report(
        [f._replace(name=f"{name}: {f.name}") for name, own in generators.items() for f in check(own).findings]
    )


def _findings(generator: Generator) -> Iterator[Finding]:
    # Declaring it has probed these already, and would have raised an error that shows the point.
    yield Finding(
        "declaration", PASSED, "no rate is negative, D is positive semi-definite, and the process stays in its space"
    )
    is_continuous = isinstance(generator.space, Continuous)
    try:
        model = compile(generator, "potential" if is_continuous else None)
    except Error as error:
        yield Finding("law", FAILED, str(error))
        return
    yield Finding("law", PASSED, transition_law(generator).rule)
    if generator.wide is not None:
        yield Finding("forward equation", SKIPPED, f"it is tested on at most {MAX_WRITTEN_OUT} coordinates")
        if generator.reference is None:
            yield _reference(model, given=False)
        return
    toy, solves = toy_law(model.data_site), equation.by_samples if is_continuous else equation.by_density
    steps: dict[str, Callable[[], Finding]] = {
        "forward equation": lambda: solves(generator, model, toy),
        "reference": lambda: _reference(model, given=generator.reference is not None),
        "recovery": lambda: recovery(model, toy),
    }
    for name, step in steps.items():
        try:
            yield step()
        except Error as error:
            yield Finding(name, FAILED, str(error))


def _reference(model: Model, given: bool) -> Finding:
    distance = model.memory()
    kind = "given" if given else "default"
    detail = f"at the horizon the law is {distance:.2g} from the {kind} reference in total variation"
    if distance <= MOST_MEMORY:
        return Finding("reference", PASSED, f"{detail} (limit {MOST_MEMORY})", distance)
    if given:
        return Finding("reference", FAILED, f"{detail}, over the limit of {MOST_MEMORY}: samples will be off", distance)
    return Finding("reference", NOTE, f"{detail}, so sampling needs a calibrated model; training does that", distance)
