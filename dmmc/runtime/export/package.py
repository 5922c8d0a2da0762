"""What an exported package holds, and how it gets its model back."""

from __future__ import annotations

import keyword
import os
import textwrap
import zipfile
from pathlib import Path
from typing import Any

from dmmc.errors import Error
from dmmc.runtime import archive, backends
from dmmc.runtime.export import bundle
from dmmc.runtime.export.folder import write
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel

_DATA = "model.zip"
_INIT = '''\
"""A denoising Markov model, compiled by dmmc. See README.md."""

from .errors import Error
from .runtime.export.package import load
from .runtime.faults import wait_for_checks
from .runtime.logits import Projected

__all__ = ["Error", "Projected", "load", "model", "wait_for_checks"]

model = load()
'''
_README = """\
# A denoising Markov model

dmmc compiled this package. It holds a process's loss, sampler and reference law, and no network.

{summary}

It needs torch and NumPy. It is faster with Numba on a CPU, and with Triton on a GPU.
The folder may be moved or renamed. With its parent on Python's path:

```python
from {name} import model

model.loss(net, batch).backward()  # net is any callable net(x, t)
samples = model.sample(net, shape)
```

`help(model)` lists the other calls. `load(backend)` gives a new copy of the model, and every refusal is an `Error`.

| Path | Holds |
|---|---|
| `model.zip` | the compiled process and its calibration, as JSON and raw arrays |
| `kernels/` | the main kernels for each back end, to read; they are not imported |
| `runtime/`, `ir/`, `emit/` | dmmc's runtime, which prints and launches the kernels |
"""


def export(model: Model, folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise Error(f"folder must be the path of the package to write, not {folder!r}.")
    folder = Path(folder).expanduser()
    texts = bundle.sources() | {"README.md": _readme(model, folder.resolve().name)}
    for backend in backends.PRINTERS:
        path = f"kernels/for_{backend}.py"
        texts[path] = bundle.relocated(model.source(backend), path)
    # A back end that may be missing where the package runs is left to "auto", which picks it if it is there.
    backend = "torch" if model.backend == "torch" else "auto"
    stored = {"model": _described(model), "state": dict(model.state_dict()), "backend": backend}
    files = {name: text.encode() for name, text in texts.items()}
    files |= {_DATA: archive.dumps(stored, zipfile.ZIP_DEFLATED), "__init__.py": _INIT.encode()}
    try:
        write(folder, files)
    except OSError as error:
        raise Error(f"Cannot export to {folder}: {error}. Give a folder that can be written.") from error
    return folder


def load(backend: str | None = None) -> Model:
    """A new copy of the exported model. `backend` is "triton", "numba", "torch" or "auto"."""
    path = Path(__file__).parents[2] / _DATA
    try:
        stored = archive.loads(path.read_bytes())
    except (OSError, *archive.DAMAGE) as error:
        raise Error(f"{path} is missing or damaged: {error}. Copy or export the package again.") from error
    model = _rebuilt(stored["model"], backend or stored["backend"])
    model.load_state_dict(stored["state"])
    return model


def _described(model: Model) -> dict[str, Any]:
    if isinstance(model, ProductModel):
        return {"clock": model.program, "parts": {name: _described(part) for name, part in model.parts.items()}}
    return model.arguments


def _rebuilt(description: dict[str, Any], backend: str) -> Model:
    if "parts" in description:
        parts = {name: _rebuilt(part, backend) for name, part in description["parts"].items()}
        return ProductModel(description["clock"], parts, backend)
    return Model(**description, backend=backend)


def _readme(model: Model, name: str) -> str:
    parts = model.parts if isinstance(model, ProductModel) else {"model": model}
    # In an indented block and with its escapes, a user's name cannot become markup.
    summary = "\n".join(f"{key!r}: {part.site.space!r}, predict={part.predict!r}" for key, part in parts.items())
    importable = name.isidentifier() and not keyword.iskeyword(name)
    return _README.format(summary=textwrap.indent(summary, "    "), name=name if importable else "its_new_name")
