"""Writes docs/gallery.md and its pictures: `make gallery`."""

from __future__ import annotations

import inspect
import re
from pathlib import Path

import dmmc
from dmmc.picture import picture

HERE = Path(__file__).parent
# Vocabularies small enough to draw.
ARGUMENTS = {name: {"n": 12} for name in ("masking", "uniform", "gidd")}
SECTIONS = ("Generator", "Backward process", "Transition law")
INTRODUCTION = """# Gallery

The declarations in `dmmc.processes`, with part of what `dmmc show NAME` derives from each. A picture shows how the law
of the first coordinate moves on from four points, with time on a square-root scale. `make gallery` writes this page.
"""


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
        model = dmmc.compile(declare(**ARGUMENTS.get(name, {})))
        picture(model).savefig(HERE / "gallery" / f"{name}.png", dpi=80)
        page.append(f"## {name}\n\n```python\n{inspect.getsource(declare)}```\n\n{formulas(declare())}\n")
        page.append(f"![The forward process of {name}](gallery/{name}.png)\n")
    (HERE / "gallery.md").write_text("\n".join(page), encoding="utf-8")


if __name__ == "__main__":
    main()
