"""accelerate launch examples/scale/with_accelerate.py, or the same under torchrun"""

from __future__ import annotations

from collections.abc import Sequence

import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader


def main(argv: Sequence[str] | None = None) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    options, model, net, data = task.setup(argv)
    optimizer = torch.optim.Adam(net.parameters(), task.LEARNING_RATE)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(data, task.BATCH_SIZE, shuffle=True))
    accelerator.register_for_checkpointing(model)  # so that save_state keeps the reference law
    for _ in range(options.epochs):
        for tokens, mask in loader:
            accelerator.backward(task.loss(model, net, tokens, mask))
            optimizer.step()
            optimizer.zero_grad()
    if accelerator.is_main_process:
        task.finish(model, accelerator.unwrap_model(net), options.output)


if __name__ == "__main__":
    main()
