"""`python -m benchmarks.calls.cifar10`: how near 10 calls of a trained network land to the converged flow."""

from __future__ import annotations

import argparse

import torch
from diffusers import DDPMPipeline
from torch import Tensor

import dmmc
from benchmarks.calls.gaussian import peers, run_peer

_CALLS, _CONVERGED = 10, 120


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls.cifar10", description=__doc__)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    pipeline = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    net = dmmc.from_diffusers(pipeline.unet, pipeline.scheduler).eval()
    model, start = (
        net.matching_model(),
        torch.randn(options.images, 3, 32, 32, generator=torch.manual_seed(options.seed)),
    )

    def ours(calls: int) -> Tensor:
        return model.sample(net, start.shape, steps=calls, solver="ode", start=start, start_time=model.horizon)

    def theirs(scheduler: object, calls: int) -> Tensor:
        return run_peer(scheduler, calls, start, lambda x, timestep, _: pipeline.unet(x, timestep).sample)

    def report(name: str, x: Tensor) -> None:
        print(f"| {name} | {(x - converged).flatten(1).square().mean(1).sqrt().mean():.4f} |", flush=True)

    # The yardstick is the peer's own solution, so that it cannot favour dmmc.
    converged = theirs(dict(peers(thorough=False))["UniPC 3 linspace"], _CONVERGED)
    print(f"| Solver | Root mean square distance from UniPC at {_CONVERGED} calls |\n|---|--:|")
    report(f"dmmc, {_CALLS} calls", ours(_CALLS))
    report(f"dmmc, {4 * _CALLS} calls", ours(4 * _CALLS))
    for name, scheduler in peers(thorough=False):
        report(f"{name}, {_CALLS} calls", theirs(scheduler, _CALLS))


if __name__ == "__main__":
    main()
