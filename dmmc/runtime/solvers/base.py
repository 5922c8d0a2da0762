"""What a solver is, and the one that every process has."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from dmmc.ir.program import Pace, Program
from dmmc.runtime.network import Network
from dmmc.runtime.stepping import Stepper


class Solver:
    """Takes one batch down a `grid` of times that ends at 0, with one network call at each time but the last.

    That call is at the state and the time that the step starts from, so the parts of a product can share it. Higher
    orders come from what earlier calls returned. A corrector may move the state between two steps.
    """

    follows_grid: ClassVar[bool] = True

    def __init__(self, name: str, stepper: Stepper, grid: list[float], pace: Pace) -> None:
        self.name, self.stepper, self.grid, self.pace = name, stepper, grid, pace

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        """Whether this class is the solver of that name for this process, and converges to its law."""
        raise NotImplementedError

    def count(self, x: Tensor) -> int:
        """The number of steps, from the first state."""
        return len(self.grid) - 1

    def time(self, step: int) -> float | Tensor:
        """The time of the state that this step starts from, once the steps before it are taken."""
        return self.grid[step]

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        raise NotImplementedError


class Euler(Solver):
    """Repeats `Model.step`."""

    @classmethod
    def serves(cls, name: str, program: Program) -> bool:
        return name == "euler"

    def advance(self, network: Network, x: Tensor, step: int, seed: Tensor) -> Tensor:
        return self.stepper.with_network(network, x, self.grid[step], self.grid[step + 1], seed)
