"""Where to spend effort in time: the law of training times, and the spacing of sampling steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from dmmc.errors import Error
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import ROW, SEED, Buffer, Level, named, table
from dmmc.ir.ops import Kind
from dmmc.ir.program import Dial
from dmmc.schemes.common import row_output

_QUANTILES = 256
# Networks see float32 times, which must stay clear of a horizon where rates blow up.
_LAST_SINGULAR_FRACTION = 1 - 2.0**-20
# Below this share of signal, a noise or ratio prediction says too little about the data to step with.
FAINTEST_SIGNAL = 1e-4


def mesh(end_time: float, singular: bool) -> np.ndarray:
    """Times that resolve both ends of the range."""
    fractions = np.concatenate([np.geomspace(1e-14, 0.02, 600), np.linspace(0.02, 0.98, 961)])
    fractions = np.concatenate([fractions, 1 - np.geomspace(0.02, 1 - _LAST_SINGULAR_FRACTION, 240)])
    return end_time * np.unique(fractions if singular else np.append(fractions, 1))


def first_time(times: np.ndarray, reached: np.ndarray, t_min: float | None) -> float:
    """`t_min`, or by default the first of `times` at which the noise is `reached`, to two digits."""
    if t_min is None:
        time = times[reached.argmax()]
        return float(f"{time:.2g}" if time < times[-1] / 2 else time)
    if not 0 <= t_min < times[-1]:
        raise Error(f"t_min must lie between 0 and the horizon, {times[-1]:.4g}, not at {t_min}.")
    return t_min


def dial(
    times: np.ndarray, readings: np.ndarray, first: float = np.inf, informed: float = np.inf, information: Any = ()
) -> Dial:
    """The clock with these `readings`. Before the first time it runs as a root, which a noise's deviation does.

    It gains no more than `first` there, since the noise may set in late.
    """
    rates = np.maximum(np.gradient(readings, times, edge_order=2 if len(times) > 2 else 1), 1e-12 / times[-1])
    shares = np.append(0, np.geomspace(1e-12, 1, 400)[:-1])
    early = np.maximum(shares, shares[1])
    if len(information):
        information = np.minimum.accumulate(np.append(information[0] / early, information))
    span = min(times[0], first / (2 * rates[0]))
    times, rates = np.append(times[0] - span + span * shares, times), np.append(rates[0] / np.sqrt(early), rates)
    return Dial(tuple(times.tolist()), tuple(rates.tolist()), informed, tuple(map(float, information)))


def time_kernel(times: np.ndarray, effort: np.ndarray, t_min: float) -> Kernel:
    """Draws times with density ∝ d`effort`/dt on [t_min, T], one in each of `count` equal strata.

    The inverse distribution function is piecewise linear, so its slope is the exact importance weight. A share
    of uniform times keeps the weights bounded where the effort is flat.
    """
    nodes = np.append(t_min, times[times > t_min])
    share = np.interp(nodes, times, np.maximum.accumulate(effort))
    share = 0.9 * (share - share[0]) / max(share[-1] - share[0], 1e-300) + 0.1 * (nodes - t_min) / (nodes[-1] - t_min)
    quantiles = table("quantiles", np.interp(np.linspace(0, share[-1], _QUANTILES + 1), share, nodes))

    # One uniform offset, the seed's leading bits, turns all the strata: each sample's time has the full law.
    turned = SEED * 2.0**-63 + 1 + ROW / Buffer("count", Kind.FLOAT, Level.CONSTANT)[0]
    level = named("level", turned - fn.floor(turned))
    index = named("index", fn.truncate(_QUANTILES * level))
    width = named("width", quantiles[index + 1] - quantiles[index])
    # Measuring from the upper end keeps t above 0 even where t_min is 0.
    time = quantiles[index + 1] - (_QUANTILES * level - index) * width
    outputs = (
        row_output("t", (time,)),
        row_output("weight", (_QUANTILES * width,)),
        row_output("level", (level,)),
    )
    return Kernel("times", "Stratified training times and their importance weights.", outputs, wide_rows=True)
