"""The driver: from a declaration to a `Model`.

declaration → (unless the cache has it) `pipeline` → Program → (at first launch) Triton | Numba | PyTorch

The laws and the schemes are imported only when there is something to derive.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from dmmc import disk
from dmmc.errors import Error
from dmmc.ir.program import Choices, Program
from dmmc.language.fingerprint import fingerprint, source_is_unchanged
from dmmc.language.generator import Generator
from dmmc.language.product import Product
from dmmc.runtime import archive
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel

MAX_PROPOSALS = 64
_OBJECTIVES = ("auto", "incoming", "density_free", "logistic")


def compile(
    generator: Generator | Product,
    predict: Any = None,
    *,
    objective: Any = "auto",
    t_min: float | None = None,
    backend: str = "auto",
    proposals: int = 8,
) -> Model:
    """The loss and the sampler of a generator, for a network of your own.

    Args:
        generator: The forward process.
        predict: What the network returns. For a Gaussian law or its image: "noise" (the default), "score",
            "data", "velocity" or "flow". For a finite chain: "data" (the default) or "log_ratio". For another
            diffusion: "score". For any process, and the only choice with continuous jumps: "potential".
        objective: "incoming" needs a transition density, and is the default where there is one. "density_free"
            needs none. "logistic", the default for continuous jumps, has the same minimiser and is bounded below.
        t_min: Training covers [t_min, horizon]. By default, the time at which the noise starts to matter.
        backend: "triton", "numba" or "torch"; "auto" picks the fastest for the tensors' device.
        proposals: At how many jumps a potential is rated: per sample in training, and per site in a step.

    For a `Product`, `predict` and `objective` may be dicts by part.
    """
    if isinstance(generator, Product):
        return _product(generator, predict, objective, t_min=t_min, backend=backend, proposals=proposals)
    if not isinstance(generator, Generator):
        raise Error(f"compile takes a dmmc.Generator, not {type(generator).__name__}.")
    choices = _choices(predict, objective, t_min, proposals)

    def derive() -> tuple[Program, dict[int, float]]:
        from dmmc.pipeline import derived

        return derived(generator, choices)

    program, means = _stored(fingerprint("program", _declared(generator), choices), derive)
    return Model(program, backend, generator.reference, generator.auxiliary | means)


def _declared(generator: Generator) -> Any:
    """All that a program depends on. The reference law goes straight to the model."""
    return vars(generator) | {"reference": None} if type(generator) is Generator else generator


def _stored(key: str | None, work: Callable[[], Any]) -> Any:
    """`work()`, from the cache if it is there. A first start reads it back too, so that all run the same numbers."""
    content = disk.recall("programs", key) if key else None
    if content is None:
        content = archive.dumps(work())
        if key and source_is_unchanged():
            disk.keep("programs", key, content)
    return archive.loads(content)


def _product(product: Product, predict: Any, objective: Any, **options: Any) -> Model:
    for choice in (predict, objective):
        if isinstance(choice, dict) and not set(choice) <= set(product.parts):
            raise Error(f"{choice} must have entries among the product's parts, {', '.join(product.parts)}.")
    parts = {}
    for name, part in product.parts.items():
        own = [c.get(name, auto) if isinstance(c, dict) else c for c, auto in ((predict, None), (objective, "auto"))]
        try:
            parts[name] = compile(part, own[0], objective=own[1], **options)
        except Error as error:
            raise Error(f"In the part {name!r}: {error}") from None

    def clock() -> Program:
        from dmmc.schemes.shared_clock import shared_clock

        return shared_clock([part.program for part in parts.values()])

    declared = [_declared(part) for part in product.parts.values()]
    chosen = [(part.predict, part.objective) for part in parts.values()]
    key = fingerprint("clock", declared, chosen, options["t_min"], options["proposals"])
    return ProductModel(_stored(key, clock), parts, options["backend"])


def _choices(predict: Any, objective: Any, t_min: Any, proposals: Any) -> Choices:
    if not isinstance(predict, str | None):
        raise Error(f"predict must be a name such as 'noise' or 'data', not {predict!r}.")
    if objective not in _OBJECTIVES:
        raise Error(f"objective={objective!r} is not known. Use one of {', '.join(_OBJECTIVES)}.")
    if t_min is not None and not isinstance(t_min, numbers.Real):
        raise Error(f"t_min must be a number, not {t_min!r}.")
    if not (isinstance(proposals, numbers.Integral) and int(proposals) in range(2, MAX_PROPOSALS + 1, 2)):
        raise Error(f"proposals must be an even number from 2 to the limit of {MAX_PROPOSALS}, not {proposals!r}.")
    return Choices(
        predict, None if objective == "auto" else objective, None if t_min is None else float(t_min), int(proposals)
    )
