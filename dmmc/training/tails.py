"""Weights that shape a potential's far tails, and nothing else.

Tails hold so little of the loss that, in weights shared with the bulk, their gradient drowns in its noise. Adam
scales each weight's steps by that weight's own gradients, so these learn at the usual pace.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

_RISES = (2.0, 2.7, 3.4, 4.1, 4.8, 5.6, 6.5)
_LEVELS = 5


class Tails(nn.Module):
    """For each number and side, a smooth staircase in asinh of the standardised state, at a few levels of time."""

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.heights = nn.Parameter(torch.zeros(numbers * 2 * len(_RISES), _LEVELS))

    def forward(self, features: Tensor, share: Tensor) -> Tensor:
        """`features` is [batch, numbers], and `share` the time on a scale from 0 to 1."""
        sides = torch.stack([features, -features], dim=-1)[..., None]
        stairs = torch.sigmoid(5 * (sides - features.new_tensor(_RISES))).flatten(1).to(self.heights.dtype)
        # Each level also acts at all earlier times, which have few draws of their own.
        reach = (1 - (_LEVELS - 1) * share[:, None] + torch.arange(_LEVELS, device=share.device)).clamp(0, 1)
        return (stairs @ self.heights * reach).sum(1)
