"""`predict="potential"` and the density-free objectives, for laws that have a transition density of their own.

A diffusion's score is the potential's gradient. A chain's ratios are its differences: sampling takes them all, and
training takes a few at random.
"""

from __future__ import annotations

from dataclasses import replace

from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import Dice, Node, lift
from dmmc.ir.program import Program
from dmmc.language.generator import Generator
from dmmc.language.symbols import t
from dmmc.laws.sampled import SampledLaw
from dmmc.schemes.common import MASK, Clock, row_output
from dmmc.schemes.discrete import X0, XT
from dmmc.schemes.dynamics import Dynamics, Values
from dmmc.schemes.motion import motion_loss
from dmmc.schemes.weighted import jump_loss
from dmmc.schemes.wide import density_free


def adapted(program: Program, generator: Generator, predict: str, objective: str, proposals: int) -> Program:
    """`program` takes scores or log ratios. The result has the kernels that `predict` and `objective` add."""
    added: list[Kernel] = []
    if program.site.states and predict == "potential":
        added = [_state_proposals(generator, program, objective), jump_loss(objective)]
    elif objective != "incoming" and program.coupling is not None:
        added = [density_free(program)]
    elif objective != "incoming":
        added = [motion_loss(Dynamics(SampledLaw(generator), program.site))]
    kernels = program.kernels | {kernel.name: kernel for kernel in added}
    return replace(program, predict=predict, objective=objective, proposals=proposals, kernels=kernels)


def _state_proposals(generator: Generator, program: Program, objective: str) -> Kernel:
    """A count's two neighbours, or two states: each is x₀, where most of an early loss lies, half of the time."""
    space, n, dice = generator.space, program.site.states, Dice()
    time = Clock(program.horizon, program.horizon * (1 - 2.0**-30)).t

    def rate(source: Node, target: Node) -> Node:
        value = Values({space.x: source, space.y: target, t: time}, None)(generator.jump)
        return fn.where(fn.equal(source, target), 0.0, value)

    if program.site.moves:
        targets, chances = [fn.maximum(XT - 1, 0), XT + 1], [lift(1.0)] * 2
    else:
        targets = [fn.where(dice.uniform() < 0.5, X0, fn.minimum(fn.truncate(n * dice.uniform()), n - 1)) for _ in "ab"]
        # A given x₀ would bias the forms that ignore it, were it not weighed out here like any other choice.
        chances = [fn.where(fn.equal(y, X0), 1 + 1 / n, 1 / n) for y in targets]
    outgoing = [rate(XT, y) / chance for y, chance in zip(targets, chances, strict=True)]
    incoming = [rate(y, XT) / chance for y, chance in zip(targets, chances, strict=True)]
    for side, (a, b) in enumerate(zip(outgoing, incoming, strict=True) if objective == "logistic" else ()):
        # A jump that has no way back would teach the logistic loss nothing.
        outgoing[side], incoming[side] = (fn.where(a * b > 0, own, 0.5 * (a + b)) for own in (a, b))
    outputs = (
        row_output("targets", tuple(targets), (XT, XT)),
        row_output("outgoing", tuple(outgoing)),
        row_output("incoming", tuple(incoming)),
    )
    return Kernel("propose", "A pair of proposed jumps, and their weights.", outputs, (), MASK, wide_rows=True)
