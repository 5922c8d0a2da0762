"""The rotation that the probability flow gives Gaussian data, in the frame where that data is white.

Coupled coordinates have one. The flow's kernel reads it from a table, so that it is exact at any length of step.
"""

from __future__ import annotations

import itertools

import numpy as np

from dmmc.ir.matrix import Matrix
from dmmc.ir.nodes import Node
from dmmc.ir.program import TYPICAL_SCALE
from dmmc.laws.tabulation import Tabulation
from dmmc.lower.functions import interpolated

_NODES = 4096


def _spin(numbers: Tabulation, times: np.ndarray) -> np.ndarray:
    """The antisymmetric Ω in U′ = ΩU."""
    functions = (numbers.signal, numbers.covariance, numbers.slope, numbers.noise)
    signal, covariance, slope, noise = (numbers.at(function, times) for function in functions)
    frame = np.linalg.cholesky(covariance + TYPICAL_SCALE**2 * signal @ signal.swapaxes(1, 2))
    whiten = np.linalg.inv(frame)
    upper = np.triu(whiten @ (slope @ frame + noise @ whiten.swapaxes(1, 2) / 2), 1)
    return np.asarray(upper - upper.swapaxes(1, 2))


def turned(numbers: Tabulation, times: np.ndarray) -> np.ndarray:
    """The angle that it has gone through by each time."""
    speeds = np.linalg.norm(_spin(numbers, (times[1:] + times[:-1]) / 2), axis=(1, 2)) / np.sqrt(2)
    return np.append(0, np.cumsum(np.diff(times) * speeds))


class Turning:
    def __init__(self, numbers: Tabulation, times: np.ndarray) -> None:
        effort = turned(numbers, times) + 8 * np.sqrt(times / times[-1])
        self._times = np.interp(np.linspace(effort[0], effort[-1], _NODES), effort, times)
        halves = _spin(numbers, (self._times[1:] + self._times[:-1]) / 2) * np.diff(self._times)[:, None, None] / 2
        identity = np.eye(numbers.flow.size)
        steps = np.linalg.solve(identity - halves, identity + halves)  # Cayley's form is exactly a rotation
        self._turns = np.array(list(itertools.accumulate(steps, lambda turn, step: step @ turn, initial=identity)))

    def at(self, time: Node) -> Matrix:
        size = self._turns.shape[-1]
        near = Matrix(size, lambda i, j: interpolated(time, self._times, self._turns[:, i, j]))
        # Between nodes it is a little short of a rotation, which would shrink the state at every step.
        return (near + (near @ (Matrix.identity(size) - near.T @ near)).map(lambda entry: 0.5 * entry)).named("turn")
