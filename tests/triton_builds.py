"""Builds every Triton kernel of one process ahead of time, and prints a JSON report.

Given a name from dmmc.processes in place of a case, it builds the kernels of one training step and one sampling step.

It runs as a script, because Triton cannot compile in a process that has its interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import sympy as sp
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

import dmmc
from dmmc import processes, t
from dmmc.emit.triton_printer import TIME_TILE, TritonPrinter
from dmmc.runtime import cache
from dmmc.runtime.backends import on_torch
from dmmc.runtime.backends.on_triton import build_options
from dmmc.runtime.source import main_variants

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


CASES = {
    "vp": (processes.variance_preserving, "noise"),
    "gbm": (processes.geometric_brownian, "score"),
    "coupled": (coupled, "flow"),
    "wide": (lambda: processes.geometric_brownian(np.eye(20) + 0.1), "noise"),
    "by_site": (lambda: processes.variance_preserving(0.1, [10, 15, 20]), "noise"),
    "masked": (processes.masking, "data"),
    "ratios": (processes.uniform, "log_ratio"),
    "weighted": (lambda: weighted(3000), "data"),
    "small": (lambda: weighted(6), "log_ratio"),
    "simulated": (simulated, "potential"),
}


def launched_variants(model):
    """The variants that users' calls launch. The PyTorch back end is handed the same ones as Triton."""
    site, variants, build = model.site, [], on_torch.Launch.__init__

    def record(self, variant, device):
        variants.append(variant)
        build(self, variant, device)

    def loss(dtype, **options):
        out = torch.zeros(
            shape + ((len(site.moves) or site.states,) if site.states else ()), dtype=dtype, requires_grad=True
        )

        def net(x, t):
            return x.flatten(1).sin().sum(1) * out.sum() if model.predict == "potential" else out

        model.loss(net, x0 if site.states else x0.to(dtype), **options).sum().backward()
        return net, net if model.predict == "potential" else out.detach()

    shape = (2, 3, site.d) if site.d else (2, 3)
    x0, mask = (
        torch.ones(shape, dtype=torch.int64 if site.states else torch.float32),
        torch.ones(2, 3, dtype=torch.bool),
    )
    with mock.patch.object(on_torch.Launch, "__init__", record):
        net, out = loss(torch.float32)
        loss(torch.float32, mask=mask, t=0.5, xt=x0, reduction="none")
        if model.objective == "incoming":
            model.log_transition(x0, x0, 0.5)
        model.calibrate(x0).sample(net, shape, steps=1)
        model.step(out, x0, torch.tensor([0.5, 0.6]), 0.4, mask=mask)
        if not site.states:
            dmmc.MLP(model, x0 * torch.rand(shape))(x0, torch.tensor([0.5, 0.6]))
        if len(sys.argv) > 2:
            for dtype in (torch.bfloat16, torch.float16, torch.float64):
                model.step(loss(dtype)[1], x0 if site.states else x0.to(dtype), 0.5, 0.4)
    return [variant for variant in variants if variant.kernel.name != "natural"]


def builds(variant):
    """Each of the variant's functions, with its signature and constants as a launch would give them."""
    printer = TritonPrinter(variant)
    module, name = cache.load(f"{printer.header}\n\n{printer.source()}"), variant.kernel.name
    types = {pointer: POINTERS[variant.storage(buffer)] for buffer, pointer in printer.pointers.items()}
    types |= {
        "coefficients_ptr": "*fp64",
        "faults_ptr": "*i32",
        "rows": "i32",
        "sites": "i32",
        "samples": "i32",
    }
    functions = [(getattr(module, f"{name}_coefficients"), {}, TIME_TILE)] if printer.coefficients else []
    for aligned in (True, False) if printer.per_sample else (True,):
        functions.append((getattr(module, name), {"ROWS": printer.tile.rows, "ALIGNED": aligned}, printer.tile))
    for function, constants, tile in functions:
        signature = {argument: types.get(argument, "constexpr") for argument in function.arg_names}
        round_ones = [i for i, argument in enumerate(signature) if argument.endswith("_ptr") or argument == "rows"]
        attributes = {(i,): [["tt.divisibility", 16]] for i in round_ones}
        yield function.__name__, ASTSource(function, signature, constants, attributes), tile


def spills(built, target):
    if target.backend == "hip":
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", built.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernel.ptx")
        ptx.write_text(built.asm["ptx"])
        gpu = re.search(r"\.target (\w+)", built.asm["ptx"])[1]
        command = [
            get_ptxas(target.arch).path,
            "-v",
            f"--gpu-name={gpu}",
            ptx,
            "-o",
            ptx.with_suffix(".o"),
        ]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


if __name__ == "__main__":
    if sys.argv[1] in CASES:
        declare, predict = CASES[sys.argv[1]]
        variants = launched_variants(dmmc.compile(declare(), predict, backend="torch"))
    else:
        variants = main_variants(dmmc.compile(getattr(processes, sys.argv[1])()).program)
    report = []
    for variant in variants:
        for name, source, tile in builds(variant):
            for label, target in TARGETS.items():
                built = triton.compile(source, target=target, options=build_options(tile, target.backend == "cuda"))
                report.append({"kernel": name, "target": label, "work": variant.work, "spills": spills(built, target)})
    print(json.dumps(report))
