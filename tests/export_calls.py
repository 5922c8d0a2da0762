"""Every call of a model from fixed seeds. As a script, it makes them on exports, with dmmc and its helpers absent."""

import importlib
import pickle
import sys

import torch

ABSENT = ("dmmc", "scipy", "numba", "llvmlite", "triton", "tqdm", "platformdirs", "matplotlib")


def each(model, make):
    return {name: make(name, part) for name, part in model.parts.items()} if hasattr(model, "parts") else make(0, model)


def data(model):
    def make(_, part):
        site, uniform = part.data_site, torch.rand(24, 2, generator=torch.Generator().manual_seed(0))
        if site.states:
            return (3 * uniform).long()
        x = 0.1 + 0.8 * (uniform[..., None] * torch.arange(1, site.d + 1) % 1 if site.d else uniform)
        return x / x.sum(-1, keepdim=True) if site.simplex else x

    return each(model, make)


def results(model):
    weight, x0 = torch.tensor(0.1, requires_grad=True), data(model)

    def output(x, part):
        if part.predict == "potential":
            return weight * x.sin().flatten(1).sum(1)
        columns = len(part.site.moves) or part.site.states
        return weight * (x[..., None] + torch.arange(columns) if columns else x).sin()

    def net(x, t):
        return each(model, lambda name, part: output(x[name] if name else x, part))

    def seeded():
        return torch.Generator().manual_seed(1)

    loss, xt = model.loss(net, x0, generator=seeded()), model.corrupt(x0, 0.5, generator=seeded())
    shape = each(model, lambda name, _: (x0[name] if name else x0).shape)
    found = {"loss": loss.detach(), "gradient": torch.autograd.grad(loss, weight), "xt": xt}
    found["sample"] = model.sample(net, shape, steps=model.times()[:3], generator=seeded())
    if model.has_density:
        found["log_transition"] = model.log_transition(xt, x0, 0.5)
        found["nll"] = model.nll(net, x0, draws=2, generator=seeded()).clone()
    return found


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(ABSENT))
    folder, *names = sys.argv[1:]
    sys.path.insert(0, folder)
    models = {name: pickle.loads(pickle.dumps(importlib.import_module(name).model)) for name in names}
    torch.save({name: results(model) for name, model in models.items()}, f"{folder}/results.pt")
