"""What tells one run of `fit` from another, in plain data that a checkpoint can hold."""

from __future__ import annotations

import hashlib
import importlib.metadata
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dmmc.checking.toy import toy_law
from dmmc.runtime import inputs
from dmmc.runtime.model import Model
from dmmc.runtime.product import ProductModel
from dmmc.training.batches import Data, ProductData

_PROBED_NUMBERS, _PROBED_TIMES = 4096, 16
# On another machine or back end, rounding may tip a few draws over a threshold.
_MOST_TIPPED = 0.002


def of_run(model: Model, net: nn.Module, data: Data | ProductData, weight: Callable[..., Any] | None) -> dict[str, Any]:
    """A function has no value to compare, so `weight` and the process are known by what they do."""
    parts = list(model.parts.values()) if isinstance(model, ProductModel) else [model]
    pairs = list(zip(parts, data.first(), strict=True))
    times = model.horizon * (torch.arange(_PROBED_TIMES, device=inputs.placement(net)[0]) + 0.5) / _PROBED_TIMES
    return {
        "release": importlib.metadata.version("dmmc"),
        "space": [part.site.space for part in parts],
        "predict": model.predict,
        "objective": model.objective,
        "t_min": float(f"{model.t_min:.6g}"),
        "horizon": float(model.horizon),
        "process": torch.cat([_noised_toy(part, x.shape[1:]) for part, x in pairs]),
        "weight": None if weight is None else torch.as_tensor(weight(times)).detach().cpu().double(),
        "net": {name: [*p.shape, str(p.dtype), p.requires_grad] for name, p in net.named_parameters()},
        # A stream need not repeat itself, and its run can be resumed all the same.
        "data": [_digest(x) for _, x in pairs] if data.is_array else None,
    }


def changes(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Each difference, in words."""
    # Another release may draw other noise from the same process.
    is_comparable = saved["release"] == wanted["release"]
    names = [name for name in saved if name != "release" and (name != "process" or is_comparable)]
    return [_described(name, saved[name], wanted[name]) for name in names if not _agree(saved[name], wanted[name])]


def _agree(saved: Any, wanted: Any) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(wanted, Tensor)):
        return type(saved) is type(wanted) and saved == wanted
    if saved.shape != wanted.shape:
        return False
    return float((~saved.isclose(wanted, rtol=1e-4, atol=1e-5, equal_nan=True)).double().mean()) <= _MOST_TIPPED


def _described(name: str, saved: Any, wanted: Any) -> str:
    is_readable = name not in ("process", "weight", "net", "data", "generator")
    return f"its {name} is {saved!r}, not {wanted!r}" if is_readable else f"its {name} differs"


def _noised_toy(model: Model, sample: torch.Size) -> Tensor:
    """Fixed data under fixed noise. The samples are as small as the parameters that vary by site allow."""
    site, generator = model.data_site, torch.Generator().manual_seed(0)
    sites = (sample[:-1] if site.d else sample) if model.program.by_site else ()
    count = max(_PROBED_TIMES, _PROBED_NUMBERS // (math.prod(sites) * (site.d or 1)))
    with torch.device("cpu"):
        x0 = toy_law(site).draw(count * math.prod(sites), generator).unflatten(0, (count, *sites))
        times = model.horizon * (torch.arange(count, dtype=torch.float64) + 0.5) / count
        xt = model.corrupt(x0, times, generator=generator).flatten()
    return xt[:: max(1, len(xt) // _PROBED_NUMBERS)].double()


def _digest(samples: Tensor) -> str:
    content = samples.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{list(samples.shape)} {hashlib.sha256(content.data).hexdigest()}"
