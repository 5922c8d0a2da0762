"""An export gives the live model's results without dmmc, and writing one destroys nothing."""

import importlib
import os
import shutil
import subprocess
import sys

import export_calls
import numpy as np
import pytest
import sympy as sp
import torch
from torch.distributions import Laplace, LogNormal

import dmmc
from dmmc import cli, processes, t
from dmmc.runtime.export import bundle, folder

R, R2, P = dmmc.Real(), dmmc.Real(2), dmmc.Positive()
AWKWARD = '"""\n```\n# <b>β</b> {0}\r'
# A product holds one process of each family, so that few packages need importing.
DECLARATIONS = {
    "gaussian": lambda: dmmc.Product(
        by_site=processes.variance_preserving([0.1, 0.2], 20),
        wide=processes.geometric_brownian(np.eye(20) + 0.1),
        given=dmmc.Generator(P, volatility=P.x, reference=LogNormal(0.0, 3.0)),
    ),
    "chains": lambda: dmmc.Product(**{AWKWARD: processes.masking(5)}, dense=processes.ordinal(6)),
    "others": lambda: dmmc.Product(
        interval=processes.reflected(),
        square_root=processes.cox_ingersoll_ross(),
        simplex=processes.wright_fisher(),
        stable=processes.alpha_stable(),
        simulated=dmmc.Generator(R, -(R.x**3), 1 + sp.sin(t) ** 2),
    ),
    "counts": processes.blackout,
    "integrated_out": processes.damped_langevin,
    "drawn": lambda: dmmc.Generator(R2, [R2.x[1], -R2.x[1]], 1, auxiliary={R2.x[1]: Laplace(0.0, 0.3)}),
}


def contents(root):
    return {path.relative_to(root).as_posix(): path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports packages from `tmp_path`, and forgets them afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name: importlib.invalidate_caches() or importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if (tmp_path / name.partition(".")[0]).is_dir() and module is not None:
            del sys.modules[name]


def test_every_family_runs_moved_renamed_and_pickled_with_only_torch_and_numpy(tmp_path):
    expected = {}
    for name, declare in DECLARATIONS.items():
        model = dmmc.compile(declare(), backend="torch")
        model.calibrate(export_calls.data(model)).export(tmp_path / "first place" / "package")
        (tmp_path / "first place" / "package").rename(tmp_path / name)
        expected[name] = export_calls.results(model)
    # Here the choice of a back end is left to the export, which finds no Numba.
    dmmc.compile(processes.masking(5), backend="numba").export(tmp_path / "unchosen")
    expected["unchosen"] = export_calls.results(dmmc.compile(processes.masking(5), backend="torch"))
    subprocess.run([sys.executable, export_calls.__file__, tmp_path, *expected], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, rtol=0, atol=0)
    assert f"\n    {AWKWARD!r}: " in (tmp_path / "chains" / "README.md").read_text(encoding="utf-8")


def test_the_bundle_names_neither_dmmc_nor_sympy_in_an_import():
    lines = [line.split() for source in bundle.sources().values() for line in source.splitlines()]
    modules = {words[1].split(".")[0] for words in lines if len(words) > 1 and words[0] in ("from", "import")}
    assert "torch" in modules
    assert not modules & {"dmmc", "sympy"}


def test_exports_run_beside_each_other_and_dmmc_on_every_back_end(tmp_path, imported, target):
    def drawn(model):
        x0 = torch.zeros(40, 2, dtype=torch.int64, device=target.device)
        return model.corrupt(x0, 0.5, generator=torch.Generator().manual_seed(0))

    live = [dmmc.compile(processes.masking(n), backend=target.backend) for n in (5, 6)]
    live[0].export(tmp_path / "one")
    live[1].export(tmp_path / "two")
    for model, package in zip(live, map(imported, ("one", "two")), strict=True):
        assert torch.equal(drawn(package.load(target.backend)), drawn(model))
        with pytest.raises(package.Error, match="x0"):
            package.model.corrupt([[99]], 0.5)


def test_the_command_writes_a_package_that_takes_projected_and_exports_itself(tmp_path, imported, capsys):
    assert cli.main(["compile", "masking", "-o", str(tmp_path / "made"), "--t-min", "0.125"]) == 0
    package = imported("made")
    assert package.model.t_min == 0.125
    assert (tmp_path / "made/kernels/for_triton.py").read_text(encoding="utf-8").count("@triton.jit") > 2
    model, hidden, weight = package.load("torch"), torch.randn(1, 4, 3), torch.randn(50257, 3)
    x0, xt = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 50256, 50256, 4]])
    whole = model.loss(lambda *_: hidden @ weight.T, x0, t=0.5, xt=xt)
    torch.testing.assert_close(model.loss(lambda *_: package.Projected(hidden, weight), x0, t=0.5, xt=xt), whole)
    package.model.export(tmp_path / "again")
    assert imported("again").model.source("numba") == model.source("numba")


def test_a_damaged_model_is_refused(tmp_path, imported):
    path = dmmc.compile(processes.masking(5)).export(tmp_path / "damaged") / "model.zip"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(Exception, match=r"model\.zip is missing or damaged"):
        imported("damaged")


@pytest.mark.parametrize("place", ["file", "file/package", "", None])
def test_what_cannot_be_a_folder_is_refused(tmp_path, place):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(dmmc.Error, match="folder"):
        dmmc.compile(processes.masking(5)).export(place and tmp_path / place)
    assert contents(tmp_path) == {"file": b"mine"}


OLD = {"same.py": b"same", "changed.py": b"old", "inner/dropped.py": b"old"}
NEW = {"same.py": b"same", "changed.py": b"new", "deep/er/added.py": b"new"}


def test_an_export_replaces_its_own_files_and_keeps_the_others(tmp_path):
    folder.write(tmp_path, OLD | {"edited.py": b"old"})
    mine = dict.fromkeys(["edited.py", "inner/notes.txt"], b"mine")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    folder.write(tmp_path, NEW)
    assert {k: v for k, v in contents(tmp_path).items() if v and k != folder.MANIFEST} == NEW | mine


@pytest.mark.parametrize(
    ("name", "cause"), [("changed.py", "edited"), ("deep/er/added.py", "not written"), (folder.MANIFEST, "list")]
)
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name, cause):
    folder.write(tmp_path, OLD)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(dmmc.Error, match=cause):
        folder.write(tmp_path, NEW)
    assert contents(tmp_path) == before


def test_nothing_is_written_or_removed_through_a_link(tmp_path):
    folder.write(tmp_path / "package", OLD)
    (tmp_path / "package/inner").rename(tmp_path / "elsewhere")
    (tmp_path / "package/inner").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(dmmc.Error, match="link"):
        folder.write(tmp_path / "package", {"inner/added.py": b"new"})
    folder.write(tmp_path / "package", NEW)
    assert contents(tmp_path / "elsewhere") == {"dropped.py": b"old"}


@pytest.mark.parametrize("point", range(4))
@pytest.mark.parametrize("exists", [True, False])
def test_an_export_that_fails_changes_nothing_and_one_that_is_killed_can_be_redone(
    tmp_path, monkeypatch, point, exists
):
    package, killed, renames, replace = tmp_path / "in" / "package", tmp_path / "killed", iter(range(99)), os.replace

    def failing(*paths):
        if next(renames) == point:
            shutil.copytree(package, killed)
            raise KeyboardInterrupt
        replace(*paths)

    (tmp_path / "in").mkdir()
    if exists:
        folder.write(package, OLD)
    before = contents(tmp_path / "in")
    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        folder.write(package, NEW)
    assert contents(tmp_path / "in") == before
    folder.write(killed, dict.fromkeys(NEW, b"newer"))
    assert (killed / "changed.py").read_bytes() == b"newer"
