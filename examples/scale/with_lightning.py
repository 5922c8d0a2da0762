"""python examples/scale/with_lightning.py, or the same under torchrun"""

from __future__ import annotations

import os
from collections.abc import Sequence

import lightning
import task
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dmmc


class Diffusion(lightning.LightningModule):
    """As a submodule, the model has its reference law saved in Lightning's checkpoints."""

    def __init__(self, model: dmmc.Model, net: nn.Module) -> None:
        super().__init__()
        self.model, self.net = model, net

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return task.loss(self.model, self.net, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.net.parameters(), task.LEARNING_RATE)


def main(argv: Sequence[str] | None = None) -> None:
    options, model, net, data = task.setup(argv)
    devices = os.environ.get("LOCAL_WORLD_SIZE", "auto")  # torchrun sets it
    trainer = lightning.Trainer(max_epochs=options.epochs, devices=devices, default_root_dir=options.output.parent)
    trainer.fit(Diffusion(model, net), DataLoader(data, task.BATCH_SIZE, shuffle=True))
    if trainer.is_global_zero:
        task.finish(model, net, options.output)


if __name__ == "__main__":
    main()
