"""The data whose likelihood is asked for, dequantised if it is levels of a continuous quantity."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from dmmc.errors import Error
from dmmc.ir.program import Site
from dmmc.runtime import inputs


class Data:
    """Level k of `levels` stands for the k-th of that many equal bins of `span`. `dtype` is what the network takes."""

    def __init__(self, x0: Any, site: Site, net: Any, levels: Any, span: Any) -> None:
        self.is_quantised = levels is not None
        if levels is None:
            if span is not None:
                raise Error("span is the range that levels are spread over, so it needs levels= too.")
            self.values = _states(x0, site, net)
            self.dtype = self.values.dtype
        else:
            self._low, self._width = _bins(site, levels, span)
            device, dtype = inputs.placement(net)
            self.values = _levels(x0, levels).to(None if isinstance(x0, Tensor) else device)
            self.dtype = dtype or torch.get_default_dtype()
        self.shape = inputs.site_shape(self.values.shape, site, "x0")
        self.dimension = (site.d or 1) - site.simplex
        if not self.values.numel():
            raise Error(f"x0 has shape {list(self.values.shape)}, so it holds no data to score.")

    @property
    def log_bin_volume(self) -> float:
        """Per site. A density times this volume is a probability."""
        return self.dimension * math.log(self._width) if self.is_quantised else 0.0

    def drawn(self, uniforms: Any) -> Tensor:
        """States in float32 or better. `uniforms`(shape) gives a place in each bin."""
        x = self.values
        if self.is_quantised:
            x = self._low + self._width * (x + uniforms(x.shape))
        return x.to(torch.promote_types(self.dtype, torch.float32)) if x.is_floating_point() else x


def _states(x0: Any, site: Site, net: Any) -> Tensor:
    if not site.states and not inputs.tensor(x0, "x0").is_floating_point():
        raise Error(
            f"x0 holds integers, but a density on {site.space} says nothing of their probability, and can give "
            "negative bits per dimension. They need dequantisation: pass nll the number of levels and the range that "
            "the network saw them in, as in levels=256, span=(-1, 1), or add uniform noise yourself."
        )
    return inputs.states(x0, site, "x0", net).contiguous()


def _levels(x0: Any, levels: int) -> Tensor:
    values = inputs.tensor(x0, "x0").double()
    if (wrong := ~((values >= 0) & (values < levels) & (values % 1 == 0))).any():
        raise Error(f"With levels={levels}, x0 must hold integers from 0 to {levels - 1}, not {values[wrong][0]:g}.")
    return values.contiguous()


def _bins(site: Site, levels: Any, span: Any) -> tuple[float, float]:
    """Where the first starts, and their width."""
    if site.states or site.simplex:
        raise Error(f"levels dequantises pixels and the like, which does not apply to {site.space}. Leave it out.")
    if not isinstance(levels, numbers.Integral) or isinstance(levels, bool) or int(levels) < 1:
        raise Error(f"levels must be a count, such as 256, not {levels!r}.")
    lower, upper = (0.0, site.period) if site.period else (site.lower, site.upper)
    ends = inputs.tensor((lower, upper) if span is None else span, "span", torch.float64).double()
    if ends.shape != (2,) or not (ends.isfinite().all() and lower <= ends[0] < ends[1] <= upper):
        raise Error(
            f"span must be the range (low, high) within {site.space} that the levels were spread over in training, "
            f"such as (-1, 1), not {span!r}."
        )
    return float(ends[0]), float(ends[1] - ends[0]) / int(levels)
