"""Every ready process: its law, sampling with an exact network, and the back ends."""

import ast
import inspect
import math

import numpy as np
import pytest
import torch
from oracles.catalogue import CATALOGUE, simulated
from oracles.checks import ks_limit, seeded
from scipy import stats

import dmmc

COUNT = 8000


def declared(name):
    return getattr(dmmc.processes, name)(**CATALOGUE[name][0])


def starts(name, count):
    start = torch.tensor(np.array(CATALOGUE[name][1]))
    return start.expand(count, *start.shape)


def check_law(name, tmp_path):
    found = dmmc.compile(declared(name), backend="torch").corrupt(starts(name, 4 * COUNT), CATALOGUE[name][2])
    found, expected = (x.reshape(len(x), -1) for x in (found.numpy(), simulated(name, COUNT)))
    # Each coordinate, and one that mixes them.
    for direction in (*np.eye(found.shape[1]), np.resize([1, -0.7, 0.3], found.shape[1])):
        distance = stats.ks_2samp(*((x @ direction).round(9) for x in (found, expected))).statistic
        assert distance < ks_limit(0.8 * COUNT)


def check_recovery(name, tmp_path):
    report = dmmc.check(declared(name))
    assert report, report
    assert [finding.status for finding in report.findings if finding.name == "recovery"] == ["ok"]


@pytest.mark.parametrize("check", [check_law, check_recovery])
@pytest.mark.parametrize("name", dmmc.processes.__all__)
def test_a_ready_process(name, check, tmp_path):
    check(name, tmp_path)


@pytest.mark.parametrize("name", dmmc.processes.__all__)
def test_back_ends_agree_on_a_ready_process(name, target):
    def results(backend, device):
        model, weight = dmmc.compile(declared(name), backend=backend), torch.ones((), dtype=torch.float64)
        time, columns = CATALOGUE[name][2], len(model.site.moves) or model.site.states

        def net(x, t):
            waves = weight.to(device) * (2 * math.pi * x.double()).cos()
            if model.predict == "potential":
                return waves.view(len(x), -1).sum(1)
            return waves[..., None] * torch.arange(1, columns + 1, device=device).cos() if columns else waves

        weight.requires_grad_()
        x0 = starts(name, 24).to(device)
        xt = model.corrupt(x0, time, generator=seeded())
        loss = model.loss(net, x0, t=time, xt=xt, generator=seeded())
        with torch.no_grad():
            xs = model.step(
                net if model.predict == "potential" else net(xt, None), xt, time, 0.9 * time, generator=seeded()
            )
        return [value.cpu() for value in (xt, loss, *torch.autograd.grad(loss, weight), xs)]

    if target == ("torch", "cpu"):
        pytest.skip("this is the reference")
    torch.testing.assert_close(results(*target), results("torch", "cpu"), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", dmmc.processes.__all__)
def test_a_ready_process_is_a_short_declaration(name):
    function = ast.parse(inspect.getsource(getattr(dmmc.processes, name))).body[0]
    assert function.end_lineno - function.body[0].end_lineno <= 10
