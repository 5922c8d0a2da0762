"""What each of two ranks does for test_distributed.py, which judges what they write down."""

import contextlib
import datetime
import importlib.util
import sys
import traceback
from pathlib import Path

import sympy as sp
import torch
from torch import distributed, nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import dmmc
from dmmc.processes import masking, variance_preserving

EXAMPLES = Path(__file__).parents[1] / "examples" / "scale"
R = dmmc.Real()
HOPS = dmmc.Generator(R, -R.x, 1, sp.exp(-((R.y - R.x) ** 2)))
MASK = torch.arange(4) < torch.tensor([1, 1, 4, 3])[:, None]
# Each is a generator, what its network predicts, and a mask.
CASES = {
    "noise": (variance_preserving(), "noise", MASK),
    "tokens": (masking(5), "data", MASK),
    "one rank has only padding": (masking(5), "data", MASK & (torch.arange(4) > 1)[:, None]),
    "a potential's gradient": (variance_preserving(), "potential", MASK),
    "a potential's divergence and jumps": (HOPS, "potential", MASK),
}


class Net(nn.Module):
    """It has a buffer, which DDP broadcasts before each call, and a last bias, which no derivative in x depends on."""

    def __init__(self, predict):
        super().__init__()
        self.shape = {"noise": (-1, 4), "data": (-1, 4, 5), "potential": (-1,)}[predict]
        outputs = {"noise": 4, "data": 20, "potential": 1}[predict]
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)).double()
        self.register_buffer("scale", torch.linspace(0.5, 1, 8).double())

    def forward(self, x, t):
        return self.layers[2](self.layers[:2](x.double() + t[:, None]) * self.scale).view(self.shape)


def compiled(generator, predict=None):
    return dmmc.compile(generator, predict, backend="torch")


def gradients(rank, generator, predict, mask):
    """Those of two steps, from half the batch under DDP and from all of it alone. Each sample has its own noise."""
    model, found = compiled(generator, predict), {}
    for kind, rows in {"shared": slice(2 * rank, 2 * rank + 2), "alone": slice(4)}.items():
        torch.manual_seed(0)
        net, t = Net(predict), torch.tensor([0.2, 0.4, 0.9, 0.8])
        x0 = torch.randint(4, (4, 4)) if predict == "data" else torch.randn(4, 4).double()
        called = DDP(net) if kind == "shared" else net
        for step in range(2):
            noise = [torch.Generator().manual_seed(4 * step + row) for row in range(4)]
            options = {"mask": mask[rows], "t": t[rows], "generator": noise[rows]}
            if kind == "shared":
                (model.loss(called, x0[rows], reduction="sum", **options) * 2 / mask.sum()).backward()
            else:
                model.loss(called, x0, **options).backward()
        found[kind] = torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in net.parameters()])
    return found


def noise(rank):
    torch.manual_seed(0)
    seen, model = [], compiled(variance_preserving())
    model.loss(lambda x, t: seen.extend([x, t]) or x, torch.zeros(8, 4))
    return seen


def calibration(rank, alone=lambda model, net, x0: None, steps=3, uneven=False):
    """The ranks' data lie apart. Between steps, rank 0 does something by itself."""
    torch.manual_seed(rank)
    model, net = compiled(variance_preserving()), Net("noise")
    replica, x0 = DDP(net), torch.randn(32, 4) + 20 * rank
    with Join([replica]) if uneven else contextlib.nullcontext():
        for _ in range(steps + uneven * rank):
            if rank == 0:
                alone(model, net, x0)
            model.loss(replica, x0).backward()
    drawn = model.sample(lambda x, t: 0 * x, (500, 4), steps=[1e-2], generator=torch.Generator().manual_seed(0))
    return {"state": model.get_extra_state(), "far": (drawn.mean(1) > 10).float().mean().item()}


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = Net("noise")

    def forward(self, x, t):
        return {"image": self.image(x["image"], t)}


def product(rank):
    model = compiled(dmmc.Product(image=variance_preserving()))
    model.loss(DDP(Both()), {"image": torch.randn(32, 4) + 20 * rank}).backward()
    return model.parts["image"].get_extra_state()


def example(engine, folder):
    task = importlib.import_module("task")
    made = task.setup(["--epochs", "3", "-o", str(folder / f"{engine}.pt")])
    setup, task.setup = task.setup, lambda argv: made
    try:
        importlib.import_module(f"with_{engine}").main()
    finally:
        task.setup = setup
    return {"model": made[1].state_dict(), "net": made[2].state_dict()}


def main(folder):
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = distributed.get_rank()
    sys.path.insert(0, str(EXAMPLES))
    jobs = {name: (gradients, rank, *case) for name, case in CASES.items()} | {
        "default noise": (noise, rank),
        "calibrates": (calibration, rank),
        "validates alone": (calibration, rank, lambda model, net, x0: model.loss(net, x0)),
        "calibrates alone": (calibration, rank, lambda model, net, x0: model.calibrate(x0)),
        "is left in eval mode": (calibration, rank, lambda model, net, x0: model.eval()),
        "uneven": (calibration, rank, lambda *_: None, 2, True),
        "product": (product, rank),
    }
    engines = ["ddp", *filter(importlib.util.find_spec, ["accelerate", "lightning"])]
    jobs |= {engine: (example, engine, folder) for engine in engines}
    results = {}
    for name, (job, *arguments) in jobs.items():
        try:
            results[name] = job(*arguments)
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
