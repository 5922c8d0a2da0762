"""The file from which `fit` resumes. It is one `torch.save` dict of plain data, laid out as in docs/training.md."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dmmc.errors import Error
from dmmc.training import settings

FORMAT = 1


class Checkpoint:
    """A file that is there is read at once, and is not written over unless it belongs to this very run."""

    def __init__(self, path: Any, model: nn.Module, net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"checkpoint must be the path of a file, not {path!r}.")
        if any(isinstance(module, DistributedDataParallel) for module in net.modules()):
            raise Error(
                "checkpoint= is for one process, and under DistributedDataParallel every rank would write the file. "
                "Call model.loss in a loop of your own, and save from one rank."
            )
        self._path = Path(path).expanduser().resolve()
        self._holders: dict[str, Any] = {"model": model, "net": net, "optimizer": optimizer}
        self._found = _read(self._path) if self._path.exists() else {}
        self.seed: int | None = self._found.get("seed")

    def resume(self, seed: int, wanted: dict[str, Any]) -> list[float]:
        """Puts back the state that was saved, if any was, and returns the losses so far."""
        self.seed, self._settings = seed, wanted
        found, self._found = self._found, {}
        if not found:
            return []
        if changes := settings.changes(found["settings"], wanted):
            raise Error(
                f"{self._path} is the checkpoint of another run: {'; '.join(changes)}. Repeat that run's call to "
                "resume it, or name another file to start afresh."
            )
        for name, holder in self._holders.items():
            holder.load_state_dict(found[name])
        return list(found["losses"])

    def save(self, losses: list[float]) -> None:
        """Whenever the process dies, the file is a whole checkpoint: the last one, or this one."""
        content = {"dmmc_fit_format": FORMAT, "settings": self._settings, "seed": self.seed, "losses": losses}
        content |= {name: holder.state_dict() for name, holder in self._holders.items()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(f".{self._path.name}.dmmc-draft")
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)


def _read(path: Path) -> dict[str, Any]:
    refusal = f"{path} is not a checkpoint of dmmc.fit, or is damaged. It was left as it is: name another file."
    try:
        found = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a foreign file fails in many ways
        raise Error(refusal) from error
    if not (isinstance(found, dict) and "dmmc_fit_format" in found):
        raise Error(refusal)
    if found["dmmc_fit_format"] > FORMAT:
        raise Error(f"{path} has format {found['dmmc_fit_format']}, newer than this dmmc's {FORMAT}. Upgrade dmmc.")
    return found
