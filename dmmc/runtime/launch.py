"""Runs a program's kernels: picks the back end and the variant, compiles it once, and explains a failed check."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from dmmc.emit.printer import Variant
from dmmc.errors import Error
from dmmc.ir.kernel import FAULT, UNIFORMS, Kernel
from dmmc.ir.nodes import Level
from dmmc.ir.ops import Kind
from dmmc.ir.program import Program
from dmmc.runtime import backends, faults, tracing
from dmmc.runtime.backends import Compiled, Inputs, Layouts
from dmmc.runtime.by_site import SiteParameters
from dmmc.runtime.dense.launcher import DenseCalls
from dmmc.runtime.wide_solvers import WideSolvers

# With fewer sites than this per sample, a CPU does better with vectors across samples than within one.
_FEW_SITES = 8
_PER_SITE = ("mask", "upstream")
_CPU = torch.device("cpu")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_traced(device: torch.device) -> bool:
    """Whether `torch.compile` is recording this launch. On Apple GPUs, whose results lie on two devices, it cannot."""
    return torch.compiler.is_dynamo_compiling() and device.type != "mps"


def _moved(name: str, value: Tensor, device: torch.device) -> Tensor:
    if value.is_cpu and faults.is_capturing(device):
        raise Error(
            f"The {name} is on the CPU, so a CUDA graph would replay one value of it for ever. Keep inputs on "
            f"{device}, and use its default generator or one of its own."
        )
    # CUDA has read pageable memory by the time a copy returns, so there is nothing to wait for.
    return value.to(device, non_blocking=device.type == "cuda" and value.is_cpu and not value.is_pinned())


def variant_of(kernel: Kernel, inputs: Inputs, layouts: Layouts, per_row: bool = False) -> Variant:
    """A float, or a tensor with no axes, is one value for the whole batch."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    shared = [name for name in inputs if name not in tensors or not tensors[name].ndim]
    double = any(dtype == torch.float64 for _, dtype in layouts.values())
    kernel = kernel.specialised(layouts, inputs, shared, double)
    dtypes = {name: _name(tensors[name].dtype) if name in tensors else "float64" for name in inputs}
    for output in kernel.outputs:
        summed = output.buffer.level == Level.CONSTANT
        dtypes[output.buffer.name] = "float64" if summed else _name(layouts[output.buffer.name][1])
    wide = double or any(
        dtypes[b.name] == "float64" for b in kernel.buffers() if b.level == Level.ROW and b.kind == Kind.FLOAT
    )
    return Variant(kernel, dtypes, "float64" if wide else "float32", per_row)


class Launcher:
    def __init__(self, program: Program, backend: str) -> None:
        self.program, self.backend = program, backends.checked_name(backend, "auto")
        self._kernels = program.kernels | {UNIFORMS.name: UNIFORMS}
        self._compiled: dict[Any, tuple[Compiled, list[str]]] = {}
        self._by_site = SiteParameters(program) if program.by_site else None
        self.key = tracing.register(self)
        # Where a law needs matrix products, each call is several kernels with those in between.
        staging = DenseCalls if program.rates is not None else WideSolvers if program.coupling is not None else None
        self.stages = staging and staging(program, self._run_kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, (self.program, self.backend)

    def __call__(
        self,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Any],
        layouts: Layouts,
        backend: str | None = None,
    ) -> dict[str, Tensor]:
        """`run`, which `torch.compile` takes as one operator."""
        if is_traced(device) and all(v is None or isinstance(v, (Tensor, float, int)) for v in given.values()):
            return tracing.launch(self.key, kernel, shape, device, given, layouts, backend)
        return self.run(kernel, shape, device, given, layouts, backend)

    @tracing.untraced
    def run(
        self,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Tensor | float | None],
        layouts: Layouts,
        backend: str | None = None,
    ) -> dict[str, Tensor]:
        """Runs over sites of this `shape`, and returns the outputs that `layouts` gives a shape and dtype.

        If an input needs a gradient, the PyTorch back end runs, and autograd follows it.
        """
        if device.type == "mps":
            # Coefficients need float64, which Apple GPUs lack.
            results = self.run(kernel, shape, _CPU, given, layouts, backend)
            return {name: t if t.dtype == torch.float64 else t.to(device) for name, t in results.items()}
        if not math.prod(shape):
            return {name: torch.zeros(size, dtype=dtype, device=device) for name, (size, dtype) in layouts.items()}
        if kernel in self.program.by_coordinate:
            return self._by_coordinate(kernel, shape, device, given, layouts, backend)
        return (self.stages or self._run_kernel)(kernel, shape, device, given, layouts, backend)

    def _run_kernel(
        self,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Tensor | float | None],
        layouts: Layouts,
        backend: str | None = None,
    ) -> dict[str, Tensor]:
        batch, sites, backend = shape[0], math.prod(shape[1:]), backend or self.backend
        inputs: dict[str, Any] = {}
        key: list[Any] = [kernel, device]
        for name, value in given.items():
            if isinstance(value, Tensor):
                inputs[name] = (value if value.device == device else _moved(name, value, device)).contiguous()
                key += name, value.dtype, not value.ndim
                if value.requires_grad and torch.is_grad_enabled():
                    backend = "torch"
            elif value is not None:
                inputs[name] = value
                key += (name,)
        if "seed" in inputs and inputs["seed"].ndim:
            return self._one_by_one(kernel, shape, device, inputs, layouts)
        if self._by_site is not None:
            runs, inputs = self._by_site.regrouped(kernel, shape, device, inputs)
            batch, sites = batch * runs, sites // runs
        key.append(sites < _FEW_SITES)
        for name, (_, dtype) in layouts.items():
            key += name, dtype
        entry = self._compiled.get(identity := (backend, *key))
        if entry is None:
            entry = self._compiled[identity] = self._compile(kernel, backend, device, inputs, layouts, sites)
        compiled, repeated = entry
        spread = (
            inputs | {name: torch.stack([inputs[name]] * sites, dim=1) for name in repeated}
            if repeated and sites > 1
            else inputs
        )
        outputs = compiled(batch, sites, spread, layouts, shape)
        return self._explain(kernel, shape, batch, device, inputs, layouts) if outputs is None else outputs

    def _compile(
        self, name: str, backend: str, device: torch.device, inputs: Inputs, layouts: Layouts, sites: int
    ) -> tuple[Compiled, list[str]]:
        """The compiled variant, and the inputs that it wants once per row rather than once per sample."""
        launch, kernel = backends.choose(backend, device.type), self._kernels[name]
        variant = variant_of(kernel, inputs, layouts)
        repeated = [buffer.name for buffer in variant.kernel.buffers() if buffer.level == Level.SAMPLE]
        if launch.prefers_rows and sites < _FEW_SITES and repeated:
            return launch(variant_of(kernel, inputs, layouts, per_row=True), device), repeated
        return launch(variant, device), []

    def _by_coordinate(
        self,
        kernel: str,
        shape: tuple[int, ...],
        device: torch.device,
        given: Mapping[str, Any],
        layouts: Layouts,
        backend: str | None,
    ) -> dict[str, Tensor]:
        """Each coordinate is a row of its own. A site's value is the sum of its coordinates'."""
        rows = (*shape, self.program.site.d or 1)
        spread = {name: given[name][..., None].expand(rows) for name in _PER_SITE if given.get(name) is not None}
        layouts = {name: (rows if name == "values" else size, dtype) for name, (size, dtype) in layouts.items()}
        results = self._run_kernel(kernel, rows, device, {**given, **spread}, layouts, backend)
        return {name: value.sum(-1) if name == "values" else value for name, value in results.items()}

    def _one_by_one(
        self, kernel: str, shape: tuple[int, ...], device: torch.device, inputs: Inputs, layouts: Layouts
    ) -> dict[str, Tensor]:
        """With a seed per sample each runs as a batch of its own, so it cannot depend on the others."""
        single = {name: ((1, *size[1:]), dtype) for name, (size, dtype) in layouts.items()}
        results = []
        for i in range(shape[0]):
            own = {name: v[i : i + 1] if isinstance(v, Tensor) and v.ndim else v for name, v in inputs.items()}
            results.append(self._run_kernel(kernel, (1, *shape[1:]), device, own | {"seed": own["seed"][0]}, single))  # type: ignore[index]
        return {name: torch.cat([result[name] for result in results]) for name in layouts}

    def _explain(
        self, name: str, shape: tuple[int, ...], batch: int, device: torch.device, inputs: Inputs, layouts: Layouts
    ) -> NoReturn:
        """A kernel tells only that some check failed. The PyTorch back end finds which, and where."""
        variant = variant_of(self._kernels[name], inputs, layouts)
        diagnosis = Variant(variant.kernel.diagnosis(), {**variant.dtypes, FAULT: "int64"}, variant.work)
        launch = backends.choose("torch", device.type)(diagnosis, device)
        with torch.no_grad():
            found = launch(batch, math.prod(shape) // batch, inputs, {FAULT: (shape, torch.int64)}, shape)
        assert found is not None
        codes = found[FAULT]
        if not codes.any():
            raise Error(f"A value in {name} is at the very edge of its dtype's range. Use float64.")
        first = int(codes[codes > 0].min())
        check, place = variant.kernel.checks[first - 1], (codes == first).nonzero()[0].tolist()
        value: Any = inputs[check.subject]
        if isinstance(value, Tensor):
            # With parameters by site, a time is repeated for each run of sites.
            value = value[:: batch // shape[0]] if value.shape == (batch,) else value
            value = value[tuple(place[: value.ndim])].tolist()
        raise Error(check.message.format(value=value, place=f"at index {place}"))
