"""What only a real GPU can show: that steps never wait for it, and that CUDA graphs replay them with fresh noise."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dmmc
from dmmc import processes
from dmmc.runtime import faults

FAMILIES = {
    "gaussian": processes.variance_preserving,
    "masking": lambda: processes.masking(4099),
    "uniform": lambda: processes.uniform(4099),
    "counts": processes.blackout,
    "bounded": processes.reflected,
}


@pytest.fixture(params=FAMILIES)
def problem(request, monkeypatch):
    """A model, its data, and a function that takes a training step and a sampling step."""
    monkeypatch.setattr(faults, "LATE_DEVICES", {"cuda"})
    model = dmmc.compile(FAMILIES[request.param]())
    columns, weight = len(model.site.moves) or model.site.states, torch.ones((), device="cuda", requires_grad=True)
    x0 = torch.randint(1, 9, (4, 64), device="cuda") if columns else torch.rand(4, 64, device="cuda")
    mask = torch.arange(64, device="cuda") > 3

    def net(x, t):
        return weight * (x[..., None] + torch.arange(columns, device="cuda") if columns else x).cos()

    def forward(t):
        with torch.no_grad():
            xt = model.corrupt(x0, t)
            xs = model.step(net(xt, t), xt, t, t / 2)
        return model(net, x0, mask=mask), xs

    def steps(t, forward=forward):
        loss, xs = forward(t)
        return loss.detach(), *torch.autograd.grad(loss / 3, weight), xs

    yield x0, forward, steps
    dmmc.wait_for_checks()


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(steps, t):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        steps(t)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = steps(t)
    return graph, results


@pytest.mark.gpu
def test_steps_do_not_wait(problem):
    steps = problem[2]
    steps(0.5)
    with no_waiting():
        losses = [steps(0.5 + i / 100)[0] for i in range(10)]
    assert torch.stack(losses).isfinite().all()


@pytest.mark.gpu
def test_a_replay_has_fresh_noise_and_reads_the_new_time(problem):
    steps, t = problem[2], torch.full((4,), 0.5, device="cuda")
    graph, results = captured(steps, t)
    losses = set()
    for seed, time in enumerate((0.5, 0.5, 0.8)):
        t.fill_(time)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(results, steps(t))
        graph.replay()
        losses.add(results[0].item())
        graph.replay()
        losses.add(results[0].item())
    assert len(losses) == 6


@pytest.mark.gpu
def test_a_replay_reports_bad_input(problem):
    x0, _, steps = problem
    graph, _ = captured(steps, torch.full((4,), 0.5, device="cuda"))
    x0[1, 7] = torch.nan if x0.is_floating_point() else -1
    graph.replay()
    with pytest.raises(dmmc.Error, match=r"x0 is .* at index \[1, 7\]"):
        dmmc.wait_for_checks()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_give_eager_values(problem, mode):
    _, forward, steps = problem
    torch._dynamo.reset()
    compiled, t = torch.compile(forward, fullgraph=True, mode=mode), torch.full((4,), 0.5, device="cuda")
    for seed in range(3):
        torch.manual_seed(seed)
        found = [result.clone() for result in steps(t, compiled)[:2]]
        torch.manual_seed(seed)
        torch.testing.assert_close(found, list(steps(t)[:2]), rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
def test_a_graph_refuses_a_generator_on_the_cpu():
    model, x0 = dmmc.compile(processes.variance_preserving()), torch.zeros(4, device="cuda")
    with pytest.raises(dmmc.Error, match="seed is on the CPU"):
        captured(lambda t: model.corrupt(x0, t, generator=torch.Generator()), 0.5)


def test_the_gpu_command_writes_its_table(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.gpu", "16", "--tiny", "--no-tests", "--output", tmp_path / "table.md"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    assert "| 16. masked step, 1 of 128 |" in (tmp_path / "table.md").read_text(encoding="utf-8")
