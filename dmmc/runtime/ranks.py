"""Finds the ranks that train a network together, and gathers values from them."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


def in_lock_step(net: Any) -> distributed.ProcessGroup | None:
    """The ranks that are bound to make this call too, since DDP is about to average its gradient over them.

    Any other call may be one rank's alone, as validation often is, and waiting for the rest would hang it.
    """
    if not (distributed.is_available() and distributed.is_initialized() and torch.is_grad_enabled()):
        return None
    # DDP may wrap the network, or a module that calls the loss, as it does under Lightning.
    net = inspect.unwrap(net)
    wrappers = [
        DistributedDataParallel._get_active_ddp_module(),
        *(net.modules() if isinstance(net, nn.Module) else ()),
    ]
    ddp = next((module for module in wrappers if isinstance(module, DistributedDataParallel)), None)
    if ddp is None or not ddp.require_backward_grad_sync or ddp._join_config.enable:
        return None
    return ddp.process_group


def gathered(value: Any, group: distributed.ProcessGroup, beside: Tensor) -> list[Any]:
    """Each rank's `value`, in order of rank. NCCL sends it through the GPU that holds `beside`."""
    values: list[Any] = [None] * group.size()
    with torch.cuda.device_of(beside):
        distributed.all_gather_object(values, value, group)
    return values
