"""torchrun --standalone --nproc-per-node 2 examples/scale/with_ddp.py"""

from __future__ import annotations

import os
from collections.abc import Sequence

import task
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main(argv: Sequence[str] | None = None) -> None:
    options, model, net, data = task.setup(argv)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    replica = DistributedDataParallel(net.to(device))  # the model has no weights, so only the network is wrapped
    optimizer = torch.optim.Adam(replica.parameters(), task.LEARNING_RATE)
    sampler = DistributedSampler(data)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for tokens, mask in DataLoader(data, task.BATCH_SIZE, sampler=sampler):
            task.loss(model, replica, tokens.to(device), mask.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    if distributed.get_rank() == 0:
        task.finish(model, net, options.output)


if __name__ == "__main__":
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    distributed.destroy_process_group()
