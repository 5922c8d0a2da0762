"""`fit` resumes to the result of an unbroken run, and leaves alone a file that is not its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

import dmmc
from dmmc.processes import masking, variance_preserving

DATA = (torch.arange(80).view(40, 2) * 37 % 64 - 32) / 16  # the same bits on every machine
VP = dmmc.compile(variance_preserving(), t_min=4.1e-5, backend="torch")
FORMAT_1 = Path(__file__).with_name("fit_format_1.pt")


class Stop(Exception):
    pass


class Net(nn.Module):
    def __init__(self, stop_at=None, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 2))
        self.stop_at, self.calls = stop_at, 0

    def forward(self, x, t):
        self.calls += 1
        if self.calls == self.stop_at:
            raise Stop
        return self.layers(x + t[:, None])


def run(checkpoint=None, *, model=VP, data=DATA, seed=0, stop_at=None, width=4, **options):
    torch.manual_seed(seed)
    net = Net(stop_at, width)
    options = {"steps": 12, "batch_size": 8, "checkpoint_every": 3, "progress": False} | options
    losses = dmmc.fit(model, net, data, checkpoint=checkpoint, **options)
    return {"losses": losses, "net": net.state_dict(), "model": model.state_dict()}, net.calls


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_result(tmp_path):
    file = tmp_path / "run.pt"
    killed = subprocess.run([sys.executable, __file__, file], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(list(tmp_path.iterdir())) == 2  # half of the next checkpoint lies beside the last whole one
    resumed, calls = run(file, seed=1)
    assert_same(resumed, run()[0])
    assert calls == 12 - 6
    assert list(tmp_path.iterdir()) == [file]
    assert run(file, seed=2)[1] == 0


def noisy_stream():
    level = torch.zeros(2)
    while True:
        yield (level := level + torch.randn(2)) + torch.randn(8, 2)


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(DATA, 8, shuffle=True),
        lambda: DataLoader(DATA, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
        noisy_stream,
    ],
)
def test_an_iterable_is_taken_up_where_it_was_left(data, tmp_path):
    with pytest.raises(Stop):
        run(tmp_path / "new" / "run.pt", data=data(), stop_at=11)
    resumed, calls = run(tmp_path / "new" / "run.pt", data=data(), seed=1)
    assert_same(resumed, run(data=data())[0])
    assert calls == 3


def test_a_product_resumes(tmp_path):
    model = dmmc.compile(dmmc.Product(point=variance_preserving(), label=masking(3)), backend="torch")
    data, results = {"point": DATA, "label": (DATA[:, 0] > 0).long()}, []
    for _ in range(2):
        net = dmmc.MLP(model, data, width=4, depth=1)
        losses = dmmc.fit(model, net, data, steps=2, batch_size=4, progress=False, checkpoint=tmp_path / "run.pt")
        results.append((losses, net.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"steps": 13}, "steps is 12, not 13"),
        (lambda: {"lr": 0.1}, "lr is 0.003, not 0.1"),
        (lambda: {"batch_size": 4}, "batch_size is 8, not 4"),
        (lambda: {"width": 5}, "net differs"),
        (lambda: {"data": DATA.flip(0)}, "data differs"),
        (lambda: {"weight": lambda t: t}, "weight differs"),
        (lambda: {"generator": torch.Generator().manual_seed(1)}, "generator differs"),
        (lambda: {"model": dmmc.compile(variance_preserving(), "data", backend="torch")}, "predict is 'noise'"),
        (lambda: {"model": dmmc.compile(variance_preserving(beta_max=21), backend="torch")}, "process differs"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(change, message, tmp_path):
    file = tmp_path / "run.pt"
    with pytest.raises(Stop):
        run(file, stop_at=2)
    before = file.read_bytes()
    with pytest.raises(dmmc.Error, match=message):
        run(file, **change())
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.write_text("notes"), "not a checkpoint"),
        (lambda file: torch.save(Net().state_dict(), file), "not a checkpoint"),
        (lambda file: file.write_bytes(FORMAT_1.read_bytes()[:2000]), "damaged"),
        (lambda file: torch.save({"dmmc_fit_format": 99}, file), "Upgrade dmmc"),
    ],
)
def test_any_other_file_is_refused_and_kept(write, message, tmp_path):
    write(file := tmp_path / "run.pt")
    before = file.read_bytes()
    with pytest.raises(dmmc.Error, match=message):
        run(file)
    assert file.read_bytes() == before


def test_ranks_may_not_share_a_checkpoint(tmp_path):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(dmmc.Error, match="one process"):
            dmmc.fit(VP, nn.parallel.DistributedDataParallel(Net()), DATA, checkpoint=tmp_path / "run.pt")
    finally:
        distributed.destroy_process_group()
    assert not list(tmp_path.iterdir())


def test_format_1_opens(tmp_path):
    """The file holds 6 steps of `run`, as an earlier release wrote them. It must never be renewed."""
    (file := tmp_path / "run.pt").write_bytes(FORMAT_1.read_bytes())
    resumed, calls = run(file)
    assert resumed["losses"][:6] == torch.load(FORMAT_1)["losses"]
    assert (len(resumed["losses"]), calls) == (12, 6)


if __name__ == "__main__":
    save = torch.save

    def die_halfway(content, file):
        save(content, file)
        if len(content["losses"]) == 9:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = die_halfway
    run(sys.argv[1])
