"""A kernel: what to compute for each row, and what must hold there."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from dmmc.ir.functions import where
from dmmc.ir.nodes import Buffer, Dice, Level, Node, lift, literal, make, ordered, rewrite
from dmmc.ir.ops import Kind
from dmmc.ir.rounds import Rounds

FAULT = "fault"
# Whether the launch writes float64. It is known when a kernel is specialised.
DOUBLE = Buffer("double", Kind.BOOL, Level.CONSTANT)[0]
_ALWAYS = lift(True)


@dataclass(frozen=True, eq=False)
class Output:
    """One value per entry of a row, or a single one that varies with the column.

    Rows that are not active get `idle`, which is zero if left out. In a `CONSTANT` buffer the rows' values
    are summed.
    """

    buffer: Buffer
    values: tuple[Node, ...]
    idle: tuple[Node, ...] = ()

    @property
    def idle_values(self) -> tuple[Node, ...]:
        return self.idle or (literal(0, self.buffer.kind),) * len(self.values)


@dataclass(frozen=True, eq=False)
class Check:
    """A rule that the input called `subject` must keep. `message` may quote it as {value} {place}."""

    holds: Node
    subject: str
    message: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """Rows that are not `active` skip their column loops, and the checks that depend on those.

    Values that are the same across a sample are computed in float64, and so are those of a row if
    `wide_rows`. The rest use the launch's working precision. A kernel has columns or `rounds`, not both.
    """

    name: str
    summary: str
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...] = ()
    active: Node = _ALWAYS
    columns: int = 0
    wide_rows: bool = False
    rounds: Rounds | None = None

    def roots(self) -> list[Node]:
        values = [value for output in self.outputs for value in output.values + output.idle]
        return [*(check.holds for check in self.checks), self.active, *values, *self.round_roots()]

    def round_roots(self) -> list[Node]:
        return self.rounds.roots() if self.rounds else []

    def buffers(self) -> list[Buffer]:
        """The inputs and tables that are read."""
        loaded = dict.fromkeys(node.data for node in ordered(self.roots()) if node.op == "load")
        return sorted(loaded, key=lambda buffer: (buffer.data is not None, -buffer.level, buffer.name))

    def mapped(self, image: Callable[[Node], Any]) -> Kernel:
        return replace(
            self,
            outputs=tuple(
                Output(out.buffer, tuple(map(image, out.values)), tuple(map(image, out.idle))) for out in self.outputs
            ),
            checks=tuple(replace(check, holds=image(check.holds)) for check in self.checks),
            active=image(self.active),
            rounds=self.rounds and self.rounds.mapped(image),
        )

    def specialised(
        self, outputs: Collection[str], given: Collection[str], shared: Collection[str], double: bool = False
    ) -> Kernel:
        """The kernel for one kind of launch.

        It writes `outputs` alone, inputs that are not `given` take their defaults, and `shared` ones have one
        value for the whole batch.
        """

        def rule(node: Node) -> Node:
            if node is DOUBLE:
                return lift(double)
            if node.op != "load" or node.data.data is not None:
                return node
            if node.data.name not in given and node.data.default is not None:
                return literal(node.data.default, node.kind)
            return replace(node.data, level=Level.CONSTANT)[node.args[0]] if node.data.name in shared else node

        kernel = replace(self, outputs=tuple(out for out in self.outputs if out.buffer.name in outputs))
        kernel = kernel.mapped(rewrite(kernel.roots(), rule).__getitem__)
        if kernel.active.equals(True):
            return replace(kernel, outputs=tuple(replace(output, idle=()) for output in kernel.outputs))
        return kernel

    def diagnosis(self) -> Kernel:
        """A kernel whose output `FAULT` is, for each row, 1 + the index of the first check that fails."""
        codes = []
        for idle in (False, True):
            code = lift(0)
            for number, check in reversed(list(enumerate(self.checks, start=1))):
                if not (idle and needs_columns(check.holds)):
                    code = where(check.holds, code, number)
            codes.append((code,))
        return replace(self, outputs=(Output(Buffer(FAULT, Kind.INT, Level.ROW), *codes),), checks=())

    def __reduce__(self) -> tuple[Any, ...]:
        # Nodes are listed flat: the graph is too deep for pickle, and they must be interned again.
        numbers = {node: number for number, node in enumerate(ordered(self.roots()))}
        nodes = [(n.op, [numbers[arg] for arg in n.args], n.data, n.kind, n.level) for n in numbers]
        return _restored, (nodes, vars(self.mapped(numbers.__getitem__)))


def _restored(parts: list[Any], fields: dict[str, Any]) -> Kernel:
    nodes: Any = []
    for op, args, *rest in parts:
        nodes.append(make(op, tuple(nodes[number] for number in args), *rest))
    return Kernel(**fields).mapped(nodes.__getitem__)


def needs_columns(value: Node) -> bool:
    return any(node.level == Level.COLUMN for node in ordered([value]))


UNIFORMS = Kernel(
    "uniforms", "A number in (0, 1) per row.", (Output(Buffer("values", Kind.FLOAT, Level.ROW), (Dice().uniform(),)),)
)
