"""Coordinates that the process has and the data lacks, such as a velocity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.ir.program import Site
from dmmc.runtime import seeds
from dmmc.runtime.seeds import Generators


class Auxiliary:
    """`starts` gives each such axis its law at time 0 or, where the kernels integrate that law out, its mean."""

    def __init__(self, site: Site, starts: Mapping[int, Distribution | float]) -> None:
        self._site, self._starts = site, dict(starts)
        self._kept = [axis for axis in range(site.d or 0) if axis not in starts]
        self.drawn = {axis: start for axis, start in starts.items() if isinstance(start, Distribution)}
        self.integrated_out, self.is_drawn = set(starts) - set(self.drawn), bool(self.drawn)
        self.data_site = replace(site, d=len(self._kept) if len(self._kept) > 1 else None) if starts else site

    def completed(self, data: Tensor, generator: Generators) -> Tensor:
        if not self._starts:
            return data
        columns = dict(zip(self._kept, data.unbind(-1) if self.data_site.d else [data], strict=True))
        like = columns[self._kept[0]]
        for axis, start in self._starts.items():
            if isinstance(start, Distribution):
                seed = seeds.draw(generator, len(data), data.device)
                columns[axis] = seeds.sample_from(start, like.shape, seed).to(like)
            else:
                columns[axis] = torch.full_like(like, start)
        return torch.stack([columns[axis] for axis in sorted(columns)], dim=-1)

    def data_of(self, state: Tensor) -> Tensor:
        return state[..., self._kept if self.data_site.d else self._kept[0]].contiguous() if self._starts else state
