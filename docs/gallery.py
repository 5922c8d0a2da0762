"""Writes docs/gallery.md and its pictures: `make gallery`."""

from __future__ import annotations

import inspect
import re
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import dmmc
from dmmc.checking.toy import toy_law

HERE = Path(__file__).parent
# Vocabularies small enough to draw.
ARGUMENTS = {name: {"n": 12} for name in ("masking", "uniform", "gidd")}
SECTIONS = ("Generator", "Backward process", "Transition law")
TIMES, DRAWS = 120, 6000
INTRODUCTION = """# Gallery

The declarations in `dmmc.processes`, with part of what `dmmc show NAME` derives from each. A picture shows how the law
of the first coordinate moves on from four points, with time on a square-root scale. `make gallery` writes this page.
"""


def picture(generator: dmmc.Generator) -> Figure:
    model, seed = dmmc.compile(generator), torch.Generator().manual_seed(0)
    x0, times = toy_law(model.data_site).draw(DRAWS, seed), model.horizon * np.linspace(0, 1, TIMES) ** 2
    clouds = np.array([model.corrupt(x0, time, generator=seed).reshape(DRAWS, -1)[:, 0].numpy() for time in times])
    if model.site.states:
        edges = np.arange(clouds.max() + 2) - 0.5
    else:
        low, high = np.quantile(clouds[: TIMES // 2], [0.002, 0.98 if model.site.is_orthant else 0.998])
        edges = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 81)
    counts = np.array([np.histogram(cloud, edges)[0] for cloud in clouds])
    figure = Figure(figsize=(5, 1.9), layout="constrained")
    axes = figure.subplots()
    columns = model.horizon * np.linspace(0, 1, TIMES + 1) ** 2
    axes.pcolormesh(columns, edges, (counts / counts.max(1, keepdims=True)).T ** 0.6, cmap="Blues", rasterized=True)
    axes.set_xscale("function", functions=(lambda t: np.sqrt(np.abs(t)), np.square))
    axes.set(xlabel="$t$", ylabel="$x$", xticks=model.horizon * np.array([0, 0.05, 0.25, 0.5, 1]))
    return figure


def formulas(generator: dmmc.Generator) -> str:
    sections = re.split(r"\\subsection\*\{(.*?)\}", dmmc.derive(generator).latex())[1:]
    blocks = []
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        equations = re.findall(r"\\begin\{align\*\}\n(.*?)\n\\end\{align\*\}", body, re.DOTALL)
        shown = {"Generator": equations[-1:], "Backward process": equations[:1]}.get(title, equations)
        if title in SECTIONS:
            blocks += [dmmc.derive(generator).transition.rule] * (title == "Transition law")
            blocks += [f"```math\n\\begin{{aligned}}\n{rows}\n\\end{{aligned}}\n```" for rows in shown]
    return "\n\n".join(blocks)


def main() -> None:
    (HERE / "gallery").mkdir(exist_ok=True)
    page = [INTRODUCTION, " · ".join(f"[{name}](#{name})" for name in dmmc.processes.__all__) + "\n"]
    for name in dmmc.processes.__all__:
        declare = getattr(dmmc.processes, name)
        picture(declare(**ARGUMENTS.get(name, {}))).savefig(HERE / "gallery" / f"{name}.png", dpi=80)
        page.append(f"## {name}\n\n```python\n{inspect.getsource(declare)}```\n\n{formulas(declare())}\n")
        page.append(f"![The forward process of {name}](gallery/{name}.png)\n")
    (HERE / "gallery.md").write_text("\n".join(page), encoding="utf-8")


if __name__ == "__main__":
    main()
