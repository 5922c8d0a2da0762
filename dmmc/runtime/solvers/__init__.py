"""The solvers of the backward process, and the choice among them. A new one is a file, and an entry here."""

from __future__ import annotations

from typing import Any

from dmmc.errors import Error
from dmmc.ir.program import Program
from dmmc.runtime.solvers.base import Euler, Solver
from dmmc.runtime.solvers.chains import CountsMultistep, FiniteMultistep, Leap
from dmmc.runtime.solvers.diffusions import Exponential, Flow, Splitting
from dmmc.runtime.solvers.jumps import JumpSplitting
from dmmc.runtime.solvers.masking import Confidence, FirstHitting

_OF_CHAINS = (Leap, CountsMultistep, FiniteMultistep, FirstHitting, Confidence)
_SOLVERS: tuple[type[Solver], ...] = (Euler, *_OF_CHAINS, Exponential, Splitting, JumpSplitting, Flow)
_NO_FLOW = "a probability flow misses the law if this process jumps, and is not derived for a wide, dense drift"
# Each name, and why a process may lack it.
_NAMES = {
    "euler": "",
    "multistep": "it is not derived for this kind of process",
    "multistep3": "it needs a narrow Gaussian law whose drift couples no coordinates, and shrinks them at like speeds",
    "trapezoidal": "it is not derived for this kind of process",
    "ode": _NO_FLOW,
    "ode1": _NO_FLOW,
    "ode2": _NO_FLOW,
    "leap": "it leaps over the jumps of a chain",
    "first_hitting": "it needs masking, with predict='data'",
    "confidence": "it needs masking, with predict='data'",
}


def available(program: Program) -> list[str]:
    return [name for name in _NAMES if any(solver.serves(name, program) for solver in _SOLVERS)]


def chosen(name: Any, program: Program) -> type[Solver]:
    for solver in _SOLVERS if isinstance(name, str) else ():
        if solver.serves(name, program):
            return solver
    reason = _NAMES[name] if isinstance(name, str) and name in _NAMES else "there is none of that name"
    raise Error(f"solver={name!r} does not apply: {reason}. Use one of {', '.join(available(program))}.")
