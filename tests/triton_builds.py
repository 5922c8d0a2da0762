"""Builds Triton kernels ahead of time, with no GPU, and reports their spills and the widths of their loads.

By default it builds the kernels of a training step and a sampling step of each family for sm_90, and two families'
for the other targets too. With --all it builds every variant that calls launch, of every case, for every target.
Names of cases narrow either. It prints a line of JSON per build, and fails if a float32 kernel spills.

It runs as a script, because Triton cannot compile in a process that has its interpreter switched on.
"""

import argparse
import contextlib
import io
import json
import re
import sys
import tempfile
from unittest import mock

import numpy as np
import sympy as sp
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import dmmc
from dmmc import processes, t
from dmmc.emit.triton_printer import TritonPrinter
from dmmc.emit.triton_tiles import TIME_TILE
from dmmc.runtime import cache
from dmmc.runtime.backends import on_torch
from dmmc.runtime.backends.on_triton import RESCALE_TILE, build_options
from dmmc.runtime.source import main_variants
from dmmc.runtime.support import for_triton

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {
    "float32": "*fp32",
    "float64": "*fp64",
    "bfloat16": "*bf16",
    "float16": "*fp16",
    "int64": "*i64",
    "bool": "*u1",
}


def coupled():
    E = dmmc.Real(2)
    return dmmc.Generator(E, drift=sp.Matrix([[-3, t], [1, -9 * t]]) * E.x, diffusion=1 + t)


def weighted(n):
    E = dmmc.Finite(n, reserved=[0])
    weights = dmmc.Table("w", np.arange(n) % 3 / n)[E.y]
    return dmmc.Generator(E, jump=sp.KroneckerDelta(E.y, 0) / (1 - t) + sp.exp(sp.sin(3 * t)) * weights)


def simulated():
    E = dmmc.Real()
    return dmmc.Generator(E, E.x - E.x**3, 1 + E.x**2, sp.exp(-((E.y - E.x / 2) ** 4)))


CASES = {name: (getattr(processes, name), None) for name in processes.__all__} | {
    "score": (processes.geometric_brownian, "score"),
    "coupled": (coupled, "flow"),
    "wide": (lambda: processes.geometric_brownian(np.eye(20) + 0.1), "noise"),
    "by_site": (lambda: processes.variance_preserving(0.1, [10, 15, 20]), "noise"),
    "ratios": (processes.uniform, "log_ratio"),
    "weighted": (lambda: weighted(3000), "data"),
    "small": (lambda: weighted(6), "log_ratio"),
    "simulated": (simulated, "potential"),
}
# Left to --all: these differ from a case that is built only in their schedules or in a few lines.
ALIKE = {"edm", "rectified_flow", "sub_variance_preserving", "variance_exploding", "score", "by_site", "weighted"}
EVERY_TARGET_AND_DTYPE = {"variance_preserving", "masking"}


def launched_variants(model, every_dtype):
    """The variants that users' calls launch. The PyTorch back end is handed the same ones as Triton."""
    site, variants, build = model.site, [], on_torch.Launch.__init__

    def record(self, variant, device):
        variants.append(variant)
        build(self, variant, device)

    def loss(dtype, **options):
        out = torch.zeros(
            xt.shape + ((len(site.moves) or site.states,) if site.states else ()), dtype=dtype, requires_grad=True
        )

        def net(x, t):
            return x.flatten(1).sin().sum(1) * out.sum() if model.predict == "potential" else out

        model.loss(net, x0 if site.states else x0.to(dtype), **options).sum().backward()
        return net, net if model.predict == "potential" else out.detach()

    shape = (2, 3, model.data_site.d) if model.data_site.d else (2, 3)
    x0 = torch.ones(shape, dtype=torch.int64) if site.states else torch.full(shape, 1 / (site.d or 2))
    xt, mask = model.start(x0)[0], torch.ones(2, 3, dtype=torch.bool)
    with mock.patch.object(on_torch.Launch, "__init__", record):
        net, out = loss(torch.float32)
        loss(torch.float32, mask=mask, t=0.5, xt=xt, reduction="none")
        if model.has_density:
            model.log_transition(xt, x0, 0.5)
        model.calibrate(x0)
        for solver in model.solvers:
            model.sample(net, shape, solver=solver, steps=None if solver == "first_hitting" else model.times()[:4])
        if model.has_density:
            model.nll(net, x0, draws=1)
        model.step(out, xt, torch.tensor([0.5, 0.6]), 0.4, mask=mask)
        if not site.states:
            dmmc.MLP(model, model.sample(net, shape, steps=1))(xt, torch.tensor([0.5, 0.6]))
        if every_dtype:
            for dtype in (torch.bfloat16, torch.float16, torch.float64):
                model.step(loss(dtype)[1], xt if site.states else xt.to(dtype), 0.5, 0.4)
    return [variant for variant in variants if variant.kernel.name != "natural"]


def source_of(function, types, constants):
    """As a launch specialises it: tensors are aligned, and the count of rows is a round one."""
    signature = {argument: types.get(argument, "constexpr") for argument in function.arg_names}
    round_ones = [i for i, name in enumerate(signature) if name.endswith("_ptr") or name in ("rows", "count")]
    return ASTSource(function, signature, constants, {(i,): [["tt.divisibility", 16]] for i in round_ones})


def sources(variant, every_tile):
    """Each of the variant's functions, with its tile."""
    printer = TritonPrinter(variant)
    module, name = cache.load(f"{printer.header}\n\n{printer.source()}"), variant.kernel.name
    types = {pointer: POINTERS[variant.storage(buffer)] for buffer, pointer in printer.pointers.items()}
    types |= {"coefficients_ptr": "*fp64", "faults_ptr": "*i64", "flag_ptr": "*i64"}
    types |= dict.fromkeys(("ticket", "rows", "sites", "samples"), "i32")
    if printer.coefficients:
        yield source_of(getattr(module, f"{name}_coefficients"), types, {}), TIME_TILE
    tiles = {(printer.tile, True)}
    if every_tile:
        tiles |= {(printer.tile, not printer.per_sample), (printer.tile.fitted(1, None, 132), not printer.per_sample)}
    for tile, aligned in sorted(tiles):
        yield source_of(getattr(module, name), types, {"ROWS": tile.rows, "ALIGNED": aligned}), tile


def build(source, tile, label):
    target = TARGETS[label]
    with contextlib.redirect_stdout(io.StringIO()) as log:
        built = triton.compile(source, target=target, options=build_options(tile, target.backend == "cuda"))
    if target.backend == "hip":
        code = built.asm["amdgcn"]
        spills = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
        loads, stores = (len(re.findall(rf"(?:global|buffer)_{way}_dwordx[24]", code)) for way in ("load", "store"))
    else:
        spills = max(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue())))
        wide = r"\.global\S*\.(?:v4\.b32|v2\.b64)"
        loads, stores = (len(re.findall(way + wide, built.asm["ptx"])) for way in ("ld", "st"))
    return {"kernel": source.name, "target": label, "spills": spills, "vector_loads": loads, "vector_stores": stores}


def reports(case, everything):
    declare, predict = CASES[case]
    model, thorough = dmmc.compile(declare(), predict, backend="torch"), case in EVERY_TARGET_AND_DTYPE
    if everything:
        plans = [(variant, "mixed", TARGETS) for variant in launched_variants(model, thorough)]
    else:
        plans = [(variant, "float32", ["sm_90"]) for variant in main_variants(model.program)]
    if thorough or case == "ratios":
        halves = main_variants(model.program, torch.bfloat16)
        plans += [(variant, "bfloat16", TARGETS if thorough else ["sm_90"]) for variant in halves]
    for variant, dtype, targets in plans:
        for source, tile in sources(variant, everything):
            for label in targets:
                yield {"case": case, "dtype": dtype, "work": variant.work} | build(source, tile, label)
    if case == "masking":
        types = {"values_ptr": "*bf16", "factor_ptr": "*fp32", "count": "i32"}
        source = source_of(for_triton.rescale, types, {"BLOCK": RESCALE_TILE.rows})
        for label in TARGETS:
            yield {"case": case, "dtype": "bfloat16", "work": "float32"} | build(source, RESCALE_TILE, label)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--all", action="store_true")
    options, spilled = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        # Only the assembler's log tells of spills, and a cached kernel has none.
        triton.knobs.cache.dir = folder
        triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
        for case in options.cases or [case for case in CASES if options.all or case not in ALIKE]:
            for report in reports(case, options.all):
                print(json.dumps(report), flush=True)
                spilled += [report] * (report["work"] == "float32" and report["spills"] > 0)
    sys.exit(f"These spill: {spilled}" if spilled else 0)


if __name__ == "__main__":
    main()
