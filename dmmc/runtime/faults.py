"""Reports failed checks from a GPU, without making the host wait for it.

The first check to fail fills in a record on the device, and raises a flag in pinned host memory. Each later launch
reads the flag, which costs no wait, and only a raised flag makes the host fetch the record.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dmmc.emit.triton_checks import RECORD_WORDS, Rule
from dmmc.errors import Error
from dmmc.runtime import tracing

LATE_DEVICES = set() if os.environ.get("DMMC_CHECK_NOW") == "1" else {"cuda"}
_OWNER = os.getpid()


class Ticket(NamedTuple):
    """What the host needs to put a record into words. Row numbers run over sites of this `shape`."""

    rules: tuple[Rule, ...]
    shape: tuple[int, ...]


_numbers = itertools.count(1)  # 0 stands for no fault
_tickets: dict[int, Ticket] = {}


@functools.cache
def ticket(rules: tuple[Rule, ...], shape: tuple[int, ...]) -> int:
    _tickets[number := next(_numbers)] = Ticket(rules, shape)
    return number


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_late(device: torch.device) -> bool:
    """Whether the host must not read results from this device."""
    return device.type in LATE_DEVICES or is_capturing(device)


class Log:
    """One device's record and flag. Both keep their addresses, so a replayed CUDA graph reports here too."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.record = torch.zeros(RECORD_WORDS, dtype=torch.int64, device=device)
            self.flag = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._device, self._seen = device, self.flag.numpy()

    def take(self, wait: bool) -> str | None:
        """The message of a failed check, once. Unless told to `wait`, it may miss one that is under way."""
        if not (wait or self._seen[0]) or is_capturing(self._device):
            return None
        self._wait()
        if not self._seen[0]:
            return None
        words = self.record.cpu().numpy().copy()
        self.record.zero_()
        self._wait()
        self._seen[0] = 0
        return _message(words)

    def poll(self, wait: bool = False) -> None:
        if (message := self.take(wait)) is not None:
            raise Error(f"{message} (This is from an earlier call. Set DMMC_CHECK_NOW=1 to stop at that call.)")

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


_logs: dict[torch.device, Log] = {}


def log_of(device: torch.device) -> Log:
    if device not in _logs:
        _logs[device] = Log(device)
    return _logs[device]


def wait_for_checks() -> None:
    """Waits for the input checks that are under way on GPUs, and raises `Error` if one has failed."""
    for log in list(_logs.values()):
        log.poll(wait=True)


@atexit.register
def _report_unseen() -> None:
    if os.getpid() == _OWNER:  # a forked child cannot use its parent's GPU
        wait_for_checks()


def require(holds: Tensor, message: str) -> None:
    """Raises `Error` unless all of `holds` is true: at once on a CPU, and at a later call on a GPU."""
    (_traced_require if torch.compiler.is_dynamo_compiling() else _require)(holds.all(), message)


def _require(holds: Tensor, message: str) -> None:
    if not is_late(holds.device):
        if not holds:
            raise Error(message)
        return
    log = log_of(holds.device)
    log.poll()
    claim = log.record[:1]
    claim.masked_fill_((claim == 0) & ~holds, ticket((Rule(message.replace("{", "{{").replace("}", "}}")),), ()))
    log.flag.copy_(claim, non_blocking=True)


_traced_require = tracing.effect(_require)


def _message(words: np.ndarray) -> str:
    entry = _tickets[words[0]]
    rule = entry.rules[words[1]]
    numbers = words[rule.word : rule.word + rule.width].view(np.float64).astype(rule.dtype).tolist()
    value = numbers[0] if len(numbers) == 1 else numbers or "[...]"
    place = [int(index) for index in np.unravel_index(words[2], entry.shape)]
    return rule.message.format(value=value, place=f"at index {place}")
