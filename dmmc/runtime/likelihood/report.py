"""What `Model.error_budget` returns: its figures, their table and their plot."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

_MEANINGS = {
    "truncation": "sampling starts from the reference, not from the noised data",
    "estimation": "the network is not exact",
    "numerical": "each step holds the network's output fixed",
    "total": "KL(data ‖ samples)",
}


class Figure(float):
    """Nats per sample, with a `standard_error`, and a `kind` that says whether it is a bound or an estimate."""

    standard_error: float
    kind: str

    def __new__(cls, value: float, standard_error: float = 0.0, kind: str = "") -> Figure:
        figure = super().__new__(cls, value)
        figure.standard_error, figure.kind = standard_error, kind
        return figure


@dataclass(frozen=True, repr=False, eq=False)
class ErrorBudget:
    """The three terms that bound KL(data ‖ samples) for solver="euler". Print it for a table.

    Attributes:
        times: The sampler's falling times.
        by_step: [steps, 2]: the likelihood bound's share of each step, and what the step adds to it.
        entropy: The data's, if it was given. If not, `estimation` and `total` include it.
        tail_index: Set if the data has heavy tails and the reference is Gaussian.
    """

    truncation: Figure
    estimation: Figure
    numerical: Figure
    total: Figure
    times: np.ndarray
    by_step: np.ndarray
    entropy: float | None
    tail_index: float | None

    @property
    def notes(self) -> list[str]:
        notes = ["A bound holds on average: allow for its standard error."]
        if not self.total.kind.startswith("upper bound"):
            notes.append("This process's steps have no known density, so the numerical term is a first-order estimate.")
        if self.entropy is None:
            notes.append("Without entropy=, estimation and total are up to a constant. Their differences are exact.")
        if self.tail_index is not None:
            notes.append(
                f"The data has heavy tails, with an index near {self.tail_index:.2g}, and the reference is Gaussian. "
                "Below 2 the variance is infinite, and so is the true truncation error at every horizon, whatever a "
                "finite batch shows. Use the α-stable process, dmmc.processes.alpha_stable()."
            )
        return notes

    def __repr__(self) -> str:
        figures = {name: getattr(self, name) for name in _MEANINGS}
        width = max(len(figure.kind) for figure in figures.values())
        lines = [f'Error budget of {len(self.by_step)} steps of solver="euler", in nats per sample']
        lines += [
            f"  {name:<10} {figure:>10.4g} ± {figure.standard_error:<8.2g} {figure.kind:<{width}}  {_MEANINGS[name]}"
            for name, figure in figures.items()
        ]
        return "\n".join(lines + [textwrap.fill(note, 110) for note in self.notes])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def plot(self) -> Any:
        """A matplotlib figure of how the terms add up as sampling runs from the horizon to 0."""
        from matplotlib.figure import Figure as Canvas

        canvas = Canvas(figsize=(9, 3.4), layout="constrained")
        sums = np.vstack([np.zeros(2), self.by_step.cumsum(0)])
        # The entropy is spread over time in a way that is not known, so only the end of this curve is an error.
        bound = sums[:, 0] - sums[-1, 0] + self.estimation + (self.entropy or 0.0)
        left, right = canvas.subplots(1, 2, sharex=True)
        left.plot(self.times, bound, label="estimation + entropy")
        if self.entropy is not None:
            left.axhline(self.entropy, color="grey", linestyle=":", label="entropy")
        right.plot(self.times, self.truncation + sums[:, 1], color="C1", label="truncation + numerical")
        right.axhline(self.truncation, color="grey", linestyle=":", label="truncation")
        for axes in (left, right):
            axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(self.times[-2])))
            axes.set(xlabel="time t, as sampling runs", ylabel="nats per sample so far", xlim=(self.times[0], 0))
            axes.legend()
        return canvas
