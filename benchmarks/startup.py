"""`python -m benchmarks.startup`: seconds from a declaration to its first loss and gradient, past `import torch`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import torch


def first_loss(name: str) -> float:
    start = time.perf_counter()
    import dmmc

    model = dmmc.compile(getattr(dmmc.processes, name)())
    site, weight = model.data_site, torch.ones((), requires_grad=True)
    x0 = (
        torch.ones(4, 16, dtype=torch.int64)
        if site.states
        else torch.full((4, 16, *[site.d] * bool(site.d)), 1 / (site.d or 2))
    )  # type: ignore[list-item]

    def net(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        if model.predict == "potential":
            return weight * x.sin().flatten(1).sum(1)
        return weight * torch.ones(*x.shape, len(site.moves) or site.states) if site.states else weight * x.sin()

    model.loss(net, x0).backward()
    return time.perf_counter() - start


def main() -> None:
    if len(sys.argv) > 1:
        print(f"{first_loss(sys.argv[1]):.1f}")
        return
    from dmmc import processes

    print("| Process | Empty cache, s | Filled cache, s |\n|---|--:|--:|")
    for name in processes.__all__:
        with tempfile.TemporaryDirectory() as cache:
            command, environment = (
                [sys.executable, "-m", "benchmarks.startup", name],
                os.environ | {"DMMC_CACHE": cache},
            )
            cold, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        print(f"| `{name}` | {cold} | {warm} |", flush=True)


if __name__ == "__main__":
    main()
