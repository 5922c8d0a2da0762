"""Parameters that vary by site. A case is the declaration at one site, where each of them has a single value."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from dmmc.errors import Error
from dmmc.language.symbols import Parameter

Case = dict[Parameter, Parameter]

_MOST_PROBED = 8


class BySite:
    """The parameters of `terms` that hold arrays. `index` has their common shape, and numbers the distinct cases."""

    def __init__(self, *terms: Any) -> None:
        found = {p for term in terms for p in term.atoms(Parameter) if p.array is not None}
        self.parameters = sorted(found, key=lambda parameter: parameter.name)
        try:
            arrays = np.broadcast_arrays(*(parameter.array for parameter in self.parameters), 0.0)
        except ValueError:
            shapes = ", ".join(f"{p.name!r} {list(p.array.shape)}" for p in self.parameters)
            raise Error(f"The shapes of the parameters do not broadcast against each other: {shapes}.") from None
        self._rows, index = np.unique(np.stack(arrays, axis=-1).reshape(-1, len(arrays)), axis=0, return_inverse=True)
        self.index, self.count = index.reshape(arrays[0].shape), len(self._rows)

    def cases(self) -> list[Case]:
        return [self._case(row) for row in self._rows]

    def probes(self) -> list[Case]:
        """Every case if there are few. Otherwise an even spread of them, and those where a parameter is extreme."""
        rows = self._rows[:, :-1]
        chosen = [*np.linspace(0, len(rows) - 1, _MOST_PROBED).round(), *rows.argmin(0), *rows.argmax(0)]
        return [self._case(self._rows[int(row)]) for row in sorted({*chosen, *np.abs(rows).argmin(0)})]

    def _case(self, row: np.ndarray) -> Case:
        return {p: Parameter(p.name, value) for p, value in zip(self.parameters, row, strict=False)}


def at_site(term: sp.Basic, case: Case) -> Any:
    return term.xreplace(case) if case else term
