"""A diffusers model as a network, and its scheduler as a process."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dmmc.compiler import compile
from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.processes import rectified_flow, variance_preserving
from dmmc.runtime.model import Model

_PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "velocity"}


def from_diffusers(module: torch.nn.Module, scheduler: Any) -> Denoiser:
    """A diffusers model, such as a `UNet2DModel`, as `net(x, t, **conditioning)`.

    Args:
        module: The model. It is shared, not copied.
        scheduler: The scheduler that it was trained for. Only its noise levels and prediction type are read.
    """
    if not (isinstance(module, torch.nn.Module) and hasattr(scheduler, "config")):
        raise Error(
            f"from_diffusers takes a model and a scheduler, not {type(module).__name__} and "
            f"{type(scheduler).__name__}. For a pipeline, write from_diffusers(pipeline.unet, pipeline.scheduler)."
        )
    config, name = scheduler.config, type(scheduler).__name__
    prediction = config.get("prediction_type", "epsilon")
    if (name.startswith("FlowMatch") or prediction == "flow_prediction") and not config.get("invert_sigmas"):
        return Denoiser(module, _FlowSchedule(config["num_train_timesteps"]))
    has_table = hasattr(scheduler, "alphas_cumprod") and config.get("timestep_type", "discrete") == "discrete"
    if has_table and prediction in _PREDICTIONS and not config.get("use_flow_sigmas"):
        return Denoiser(module, _TabledSchedule(scheduler.alphas_cumprod, _PREDICTIONS[prediction]))
    raise Error(
        f"from_diffusers knows schedulers with discrete betas, which predict {', '.join(_PREDICTIONS)}, and those of "
        f"flow matching. This {name} is neither. Declare its process, and wrap the model in a net(x, t) of your own."
    )


class _FlowSchedule:
    """A shift only moves a sampler's steps: the model's timestep is always the share of noise, scaled."""

    predict, t_min = "flow", None

    def __init__(self, count: int) -> None:
        self._count = count

    def process(self) -> Generator:
        return rectified_flow()

    def timestep(self, t: Tensor) -> Tensor:
        return self._count * t


class _TabledSchedule:
    """Every variance-preserving process is any other on another clock, so one with a linear β serves every table.

    A time and a timestep correspond if they have the same exposure, ∫β dt = −log ᾱ.
    """

    def __init__(self, alphas_cumprod: Any, predict: str) -> None:
        signal = torch.as_tensor(alphas_cumprod).to("cpu", torch.float64, copy=True)
        if len(signal) > 1 and signal[-1] == 0:  # no finite β erases all of the signal
            signal[-1] = signal[-2] / 4
        exposures = -signal.log()
        if not (len(signal) > 1 and exposures[0] > 0 and (exposures.diff() > 0).all() and signal[-1] > 0):
            raise Error("The scheduler's alphas_cumprod must fall strictly from below 1: give it betas in (0, 1).")
        first, last = exposures[[0, -1]].tolist()
        self.predict, self._exposures = predict, exposures.float()
        self._beta_min = min(len(signal) * first, last)
        self._growth = last - self._beta_min  # half of β's slope
        # The model never saw less noise than its first timestep's, so sampling calls it no earlier.
        self.t_min = 2 * first / (self._beta_min + math.sqrt(self._beta_min**2 + 4 * self._growth * first))

    def process(self) -> Generator:
        motion = variance_preserving(self._beta_min, self._beta_min + 2 * self._growth)
        # Pipelines start from pure noise, even where their last timestep keeps some signal.
        noise = torch.distributions.Normal(0.0, 1.0)
        return Generator(motion.space, drift=motion.drift, diffusion=motion.diffusion, reference=noise)

    def timestep(self, t: Tensor) -> Tensor:
        exposure, table = (t * (self._beta_min + self._growth * t)).float(), self._exposures.to(t.device)
        below = torch.bucketize(exposure, table[1:-1])
        return (below + (exposure - table[below]) / (table[below + 1] - table[below])).clamp(0, len(table) - 1)


class Denoiser(torch.nn.Module):
    """Calls `module` at the timestep that has the noise of `process` at time t. It predicts `predict`."""

    def __init__(self, module: torch.nn.Module, schedule: _FlowSchedule | _TabledSchedule) -> None:
        super().__init__()
        self.module, self._schedule, self.training = module, schedule, module.training
        self.predict, self.t_min = schedule.predict, schedule.t_min
        self._whole_steps = getattr(module, "config", {}).get("time_embedding_type") == "learned"

    @property
    def process(self) -> Generator:
        return self._schedule.process()

    def matching_model(self, backend: str = "auto") -> Model:
        """`process`, compiled for this network."""
        return compile(self.process, self.predict, t_min=self.t_min, backend=backend)

    def timestep(self, t: Tensor) -> Tensor:
        """Between two of the scheduler's timesteps it is fractional, unless the model looks them up in a table."""
        timestep = self._schedule.timestep(t)
        return timestep.round().long() if self._whole_steps else timestep

    def forward(self, x: Tensor, t: Tensor, **conditioning: Any) -> Tensor:
        out: Tensor = self.module(x, timestep=self.timestep(t), **conditioning)[0]
        # A model that learns its variance gives that in a second set of channels.
        return out[:, : x.shape[1]] if out.shape[1] == 2 * x.shape[1] else out
