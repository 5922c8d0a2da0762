"""The law that sampling starts from: the user's own, or the forward process run from the data's sketch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dmmc.errors import Error
from dmmc.runtime import seeds
from dmmc.runtime.bulk import bulk_inputs, bulk_of
from dmmc.runtime.calibration import Calibration
from dmmc.runtime.dense.launcher import DenseCalls
from dmmc.runtime.launch import Launcher
from dmmc.runtime.layout import Layout

MOST_MEMORY = 0.02
_CPU = torch.device("cpu")
# Sampling error in a measured memory is then about 0.004.
_MEMORY_DRAWS, _MEMORY_BINS = 2**18, 16
_BULK_DRAWS, _BULK_TIMES = 512, np.linspace(0, 1, 13) ** 2


class Reference:
    def __init__(self, launcher: Launcher, law: Distribution | None) -> None:
        self._launcher, self._program, self._site = launcher, launcher.program, launcher.program.site
        self.law, self.calibration = law, Calibration(launcher)
        self._memories: dict[float, float] = {}
        self._bulk: tuple[Any, np.ndarray] | None = None

    @property
    def launcher(self) -> Launcher:
        return self._launcher

    def draw(self, layout: Layout, time: float, seed: Tensor) -> Tensor:
        """States at `time`. `seed` holds three seeds."""
        if self.law is not None:
            return self._from_law(layout, seed[0])
        origin = self.calibration.draw(layout.sites, seed[0], layout.known, layout.mask)
        if origin is None and (memory := self.memory(time)) > MOST_MEMORY:
            raise Error(
                f"At t = {time:g} the process still remembers its start (by {memory:.2g} in total variation, over "
                f"the limit of {MOST_MEMORY}), so its reference law depends on the data. Call "
                "model.calibrate(data), lengthen the horizon, or give the Generator a reference=."
            )
        return self._forward(layout, origin, time, seed)

    def bulk(self, time: float) -> dict[str, float]:
        """The centre and spread of a site's law at `time`, as far as the sketch or the given law tells."""
        sketch, times = self.calibration.sketch(), self._program.pace.times[-1] * _BULK_TIMES
        if self._bulk is None or self._bulk[0] is not sketch:
            layout, seed = self._trial(_BULK_DRAWS), torch.arange(3, device=_CPU)
            origin = self.calibration.draw(layout.sites, seed[0])
            if origin is None and self.law is not None:
                clouds = [self._from_law(layout, seed[0])] * len(times)
            else:
                clouds = [self._forward(layout, origin, float(at), seed, "auto") for at in times]
            table = torch.stack([torch.stack(bulk_of(cloud.view(_BULK_DRAWS, -1))) for cloud in clouds]).numpy()
            table[:, 1] = np.hypot(table[:, 1], origin is None)  # unseen data is taken to have unit size
            self._bulk = sketch, table
        centre, spread = ([np.interp(time, times, row) for row in part.T] for part in self._bulk[1].swapaxes(0, 1))
        return bulk_inputs(map(float, centre), map(float, spread))

    def _trial(self, count: int) -> Layout:
        return Layout((count, *[self._site.d] * bool(self._site.d)), (count,), _CPU, torch.float64)  # type: ignore[arg-type]

    def _from_law(self, layout: Layout, seed: Tensor) -> Tensor:
        assert self.law is not None
        site, per_site = self._site, self.law.batch_shape + self.law.event_shape != ()
        x = seeds.sample_from(self.law, layout.sites if per_site else layout.shape, seed).reshape(layout.shape)
        if site.period:
            x = x % site.period
        inside = (x >= 0) & (x < site.states) & (x % 1 == 0) if site.states else x > site.lower
        if site.is_bounded:
            inside = (x >= site.lower) & (x <= site.upper)
        if site.simplex:
            inside = inside.all(-1) & ((x.sum(-1) - 1).abs() < 1e-4)
        if not inside.all():
            raise Error(f"reference drew {x[~inside][0].tolist()}, outside {site.space}. Give a law on that space.")
        return layout.with_known(x.to(layout.dtype).to(layout.device))

    def _forward(
        self, layout: Layout, origin: Tensor | None, time: float, seed: Tensor, backend: str | None = None
    ) -> Tensor:
        """The forward process from `origin`, which is in the sketch's coordinate. None is the neutral start."""
        informed, layouts = float(origin is not None), {"xt": (layout.shape, layout.dtype)}
        origin = torch.zeros(layout.shape, device=layout.device) if origin is None else origin.reshape(layout.shape)
        given = {"origin": origin.to(layout.dtype), "informed": informed, "x0": layout.known, "mask": layout.mask}
        given |= {"t": time, "seed": seed[1]}
        if "start" in self._program.kernels:
            return self._launcher("start", layout.sites, layout.device, given, layouts, backend)["xt"]
        x0 = self._launcher("origin", layout.sites, layout.device, given, layouts, backend)["xt"]
        given = {"x0": x0, "mask": layout.mask, "t": time, "seed": seed[2]}
        return self._launcher("corrupt", layout.sites, layout.device, given, layouts, backend)["xt"]

    def memory(self, time: float) -> float:
        """The total variation between the uncalibrated reference and the law from a start near the neutral one."""
        if self.law is not None:
            return self._measured_memory(time)
        if self._program.memory:
            return float(np.interp(time, self._program.pace.times, self._program.memory))
        if time not in self._memories:
            stages = self._launcher.stages
            dense = stages.law() if isinstance(stages, DenseCalls) else None
            self._memories[time] = dense.memory(time) if dense else self._measured_memory(time)
        return self._memories[time]

    def _far_starts(self) -> list[Any]:
        site = self._site
        if site.states:
            return [
                state
                for state in (0, 1, *[site.states // 2, site.states - 1] * (not site.moves))
                if state not in site.reserved
            ]
        if site.simplex:
            return list(np.eye(site.d or 1))
        if site.period:
            return [site.period * share for share in (0, 0.3, 0.55, 0.8)]
        return [site.lower, site.upper] if site.is_bounded else [1 / math.e, math.e] if site.is_orthant else [-1.0, 1.0]

    def _measured_memory(self, time: float) -> float:
        """By histograms of each coordinate, whose bins have equal mass under the reference."""
        layout, seed = self._trial(_MEMORY_DRAWS), torch.arange(3, device=_CPU)
        layout = layout._replace(dtype=torch.int64 if self._site.states else torch.float32)
        drawn = self._forward(layout, None, time, seed, "auto") if self.law is None else self._from_law(layout, seed[0])
        reference = drawn.view(_MEMORY_DRAWS, -1).numpy()
        edges = np.quantile(reference, np.arange(1, _MEMORY_BINS) / _MEMORY_BINS, axis=0).T

        def histograms(points: np.ndarray) -> np.ndarray:
            bins = (np.searchsorted(cuts, column) for cuts, column in zip(edges, points.T, strict=True))
            return np.array([np.bincount(found, minlength=_MEMORY_BINS) for found in bins]) / len(points)

        worst, expected = 0.0, histograms(reference)
        for start in self._far_starts():
            given = {
                "x0": torch.tensor(start, dtype=layout.dtype, device=_CPU).expand(layout.shape).contiguous(),
                "t": time,
                "seed": seed[2],
            }
            xt = self._launcher("corrupt", layout.sites, _CPU, given, {"xt": (layout.shape, layout.dtype)}, "auto")[
                "xt"
            ]
            distances = np.abs(histograms(xt.view(_MEMORY_DRAWS, -1).numpy()) - expected).sum(axis=1) / 2
            worst = max(worst, float(distances.max()))
            if worst > MOST_MEMORY:
                break
        return worst
