"""A warm start does no work twice. Races, crashes and damage to the cache may cost time, and nothing else."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import dmmc
from dmmc import disk, pipeline
from dmmc.language import fingerprint, validation

SCRIPT = """
import json, sys, torch, dmmc
from dmmc.language import validation
probed, check = [], validation._check_terms
validation._check_terms = lambda terms: probed.append(check(terms))
parts = {"image": dmmc.processes.variance_preserving(), "label": dmmc.processes.masking(5)}
model = dmmc.compile(dmmc.Product(**parts), backend="numba").parts["image"]
drawn = model.corrupt(torch.ones(3), 0.5, generator=torch.Generator().manual_seed(0)).tolist()
slow = {"dmmc.pipeline", "dmmc.laws", "dmmc.schemes", "numba", "scipy", "torch._dynamo"} & set(sys.modules)
print(json.dumps({"drawn": drawn, "work": sorted(slow) + ["validation"] * bool(probed)}))
"""
# Dies where the first write of machine code is complete but for its rename.
CRASH = """
import os
replace = os.replace
os.replace = lambda draft, path: os._exit(9) if "machine_code" in str(path) else replace(draft, path)
"""


def start(folder, script=SCRIPT, **environment):
    environment = os.environ | {"DMMC_CACHE": str(folder)} | environment
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)


def result(process):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return json.loads(printed)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A cache that two processes filled at once, and what they drew."""
    folder = tmp_path_factory.mktemp("raced")
    first, second = map(result, [start(folder, PYTHONHASHSEED=seed) for seed in "12"])
    assert first["drawn"] == second["drawn"]
    assert {"validation", "dmmc.pipeline", "numba"} <= {*first["work"], *second["work"]}
    return folder, first["drawn"]


def test_a_second_process_validates_derives_compiles_and_writes_nothing(raced):
    folder, drawn = raced
    before = files(folder)
    assert result(start(folder, PYTHONHASHSEED="3")) == {"drawn": drawn, "work": []}
    assert files(folder) == before
    assert not list(folder.rglob("*.tmp"))


def test_damage_and_then_a_crash_while_mending_it_leave_a_usable_cache(raced, tmp_path):
    folder, drawn = shutil.copytree(raced[0], tmp_path / "cache"), raced[1]
    damaged = {path: path.read_bytes()[: path.stat().st_size // 2] for path in files(folder)}
    for path, content in damaged.items():
        path.write_bytes(content)
    assert start(folder, CRASH + SCRIPT).wait() == 9
    assert result(start(folder))["drawn"] == drawn
    assert all(len(path.read_bytes()) > len(content) for path, content in damaged.items())


def test_a_cache_that_cannot_be_written_is_done_without(raced, tmp_path):
    (tmp_path / "file").touch()
    assert result(start(tmp_path / "file" / "cache"))["drawn"] == raced[1]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DMMC_CACHE", str(tmp_path))
    return tmp_path


def test_an_entry_that_is_altered_or_misplaced_is_not_recalled(own_cache):
    disk.keep("kind", "a" * 64, b"content")
    assert disk.recall("kind", "a" * 64) == b"content"
    (path,) = files(own_cache)
    shutil.copy(path, path.with_stem("b" * 64))
    assert disk.recall("kind", "b" * 64) is None
    for content in (path.read_bytes().replace(b"content", b"context"), b""):
        path.write_bytes(content)
        assert disk.recall("kind", "a" * 64) is None


@pytest.mark.parametrize("limit", [("MOST_ENTRIES", 3), ("MOST_BYTES", 400)])
def test_the_oldest_entries_make_room_and_other_files_stay(own_cache, monkeypatch, limit):
    monkeypatch.setattr(disk, *limit)
    (own_cache / "kind").mkdir()
    (own_cache / "kind" / "notes.entry").write_text("mine")
    for digit in "01234":
        disk.keep("kind", digit * 64, bytes(100))
        os.utime(own_cache / "kind" / f"{digit * 64}.entry", (int(digit),) * 2)
    assert sorted(path.name[0] for path in files(own_cache)) == ["2", "3", "4", "n"]


def test_each_choice_has_its_own_program_and_a_back_end_shares_it(own_cache, monkeypatch):
    calls, derived = [], pipeline.derived
    monkeypatch.setattr(pipeline, "derived", lambda *arguments: calls.append(1) or derived(*arguments))
    choices = [{}, {"predict": "log_ratio"}, {"t_min": 0.25}, {"backend": "torch"}]
    models = [dmmc.compile(dmmc.processes.uniform(5), **options) for options in choices * 2]
    assert len(calls) == 3
    assert (models[5].predict, models[6].t_min, models[7].backend) == ("log_ratio", 0.25, "torch")


def test_a_refusal_is_never_remembered_as_a_pass(own_cache):
    for _ in range(2):
        with pytest.raises(dmmc.Error, match="negative"):
            dmmc.Generator(dmmc.Real(), diffusion=-1)


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(own_cache, monkeypatch):
    monkeypatch.setattr(fingerprint, "_source_digest", lambda: "upgraded")
    assert not validation.source_is_unchanged()
    dmmc.compile(dmmc.processes.masking(5))
    assert not files(own_cache)
