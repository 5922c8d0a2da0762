"""The code in the README and the manual runs."""

import re
import sys
from pathlib import Path

import pytest

import dmmc

ROOT = Path(__file__).parents[1]


def run(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_the_readme_declares_inspects_trains_and_samples(capsys):
    names = run("README.md")
    assert "Backward process" in capsys.readouterr().out
    assert names["samples"].min() > 0
    assert names["samples"].mean(0).tolist() == pytest.approx([1.5, 3.5], abs=0.1)
    assert names["samples"].std(0).tolist() == pytest.approx([12**-0.5] * 2, abs=0.05)


def test_every_declaration_in_the_manual_compiles():
    generators = [value for value in run("docs/language.md").values() if isinstance(value, dmmc.Generator)]
    assert len(generators) == 4
    assert all(dmmc.compile(generator).has_density for generator in generators)


def test_the_export_in_the_manual_samples(monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    names = run("docs/export.md")
    assert names["samples"].shape == (8, 2)
    assert names["model"].get_extra_state().equal(names["live"].get_extra_state())


def test_the_page_on_networks_runs():
    for library in ("diffusers", "transformers"):
        pytest.importorskip(library)
    assert run("docs/networks.md")["images"].isfinite().all()


def test_the_tutorial_invents_checks_trains_and_writes_up_a_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("docs/tutorial.md")
    assert "simulated" in dmmc.derive(names["wandering"]).transition.rule and names["report"].ok
    assert 0 < names["samples"].min() < names["samples"].max() < 1
    assert names["is_low"].float().mean() == pytest.approx(0.3, abs=0.05)
    assert (names["is_low"][:, 0] == names["is_low"][:, 1]).float().mean() > 0.97
    assert r"\log(1 - x)" in (tmp_path / "shares.tex").read_text()


def test_the_page_on_sampling_runs():
    names = run("docs/sampling.md")
    for name, mean in {"samples": 0, "flowed": 0, "guided": 1.5, "edited": 0, "few": 0}.items():
        assert (float(names[name].mean()), float(names[name].std())) == pytest.approx((mean, 0.5), abs=0.04)


def test_the_page_on_training_learns_its_data():
    samples = run("docs/training.md")["samples"]
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((3, 0.5), abs=0.05)


@pytest.mark.parametrize("page", ["bounded", "derivation", "discrete", "gaussian", "gpu"])
def test_a_page_of_reference_runs(page):
    made = run(f"docs/{page}.md").values()
    assert any(isinstance(value, dmmc.Generator | dmmc.Derivation | dmmc.Model) for value in made)


def test_no_link_is_broken():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {link}#{anchor}"
