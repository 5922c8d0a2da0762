"""What the printers share: types, variable names, and expressions that read as a person would write them."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from dmmc.ir.kernel import Kernel
from dmmc.ir.nodes import POLYNOMIAL_TERMS, Buffer, Level, Node, ordered
from dmmc.ir.ops import OPS, Kind
from dmmc.ir.rounds import STREAMS_PER_ROUND
from dmmc.ir.schedule import Schedule, at_level, schedule

ATOM = 9  # the precedence of a name or a call
_INLINE_WIDTH = 56
_LINE_WIDTH = 100
_FIXED_NAMES = (
    "row",
    "rows",
    "sites",
    "sample",
    "column",
    "start",
    "stop",
    "block",
    "valid",
    "lib",
    "job",
    "math",
    "turn",
    "busy",
    "lane",
    "inside",
    "live",
    "chunk",
    "span",
    "grid",
)


@dataclass(frozen=True)
class Variant:
    """A specialised kernel with its element types, named as torch names them.

    `dtypes` covers inputs and outputs; `work` is the working precision. With `per_row`, the inputs that
    belong to a sample are given once per row, which suits samples of a few sites.
    """

    kernel: Kernel
    dtypes: Mapping[str, str]
    work: str
    per_row: bool = False

    def storage(self, buffer: Buffer) -> str:
        return "float64" if buffer.data is not None else self.dtypes[buffer.name]


class Printer:
    """Collects the lines of one kernel. A back end supplies the spellings and the loops."""

    backend: ClassVar[str]
    header: ClassVar[str]

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.kernel = variant.kernel
        self.plan: Schedule = schedule(variant.kernel)
        self.lines: list[str] = []
        self._indent = 0
        self._in_round = False
        self._taken = Counter(_FIXED_NAMES)
        self.texts: ChainMap[Node, tuple[str, int]] = ChainMap()
        buffers = [*self.kernel.buffers(), *(output.buffer for output in self.kernel.outputs)]
        self.pointers = {buffer: self.fresh(f"{buffer.name}_ptr") for buffer in buffers}
        roots = self.plan.roots()
        self._users: dict[Node, list[Node | None]] = {node: [] for node in ordered(roots)}
        for node in self._users:
            for arg in node.args:
                self._users[arg].append(node)
        for root in roots:
            self._users[root].append(None)

    def source(self) -> str:
        """The kernel's functions, without the module's `header`."""
        self.print_kernel()
        return "\n".join(self.lines) + "\n"

    def print_kernel(self) -> None:
        raise NotImplementedError

    def literal(self, number: str, dtype: str, bare: bool) -> str:
        """A number of this type. Beside an operator and a typed operand, it is `bare`."""
        raise NotImplementedError

    def cast(self, text: str, dtype: str) -> str:
        raise NotImplementedError

    def leaf(self, node: Node) -> str:
        """A load, an index or a random number, of type `dtype_of(node)`."""
        raise NotImplementedError

    def line(self, text: str = "") -> None:
        self.lines.append("    " * self._indent + text if text else "")

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """An indented block, whose variables are forgotten at its end."""
        self.line(opening)
        self._indent += 1
        self.texts = self.texts.new_child()
        yield
        self.texts = self.texts.parents
        self._indent -= 1

    def function(self, name: str, parameters: list[str]) -> contextlib.AbstractContextManager[None]:
        listed = ", ".join(parameters)
        if len(name) + len(listed) > _LINE_WIDTH:
            listed = "".join(f"\n    {parameter}," for parameter in parameters) + "\n"
        return self.block(f"def {name}({listed}):")

    @contextlib.contextmanager
    def own_names(self) -> Iterator[None]:
        """Names taken within are free again afterward."""
        taken = self._taken.copy()
        yield
        self._taken = taken

    def fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        count = self._taken[stem]
        if stem == "v":
            return f"v{count}"
        return stem if count == 1 else self.fresh(f"{stem}_{count}")

    def dtype(self, kind: Kind, level: Level) -> str:
        if kind == Kind.BOOL:
            return "bool"
        if kind == Kind.INT:
            return "int32" if level == Level.COLUMN else "int64"
        wide = level < Level.ROW or (level == Level.ROW and self.kernel.wide_rows)
        return "float64" if wide else self.variant.work

    def dtype_of(self, node: Node) -> str:
        return self.dtype(node.kind, node.level)

    def value(self, node: Node, dtype: str | None = None, precedence: int = 0, bare: bool = False) -> str:
        """`node` as an operand of type `dtype`, in brackets if it binds more loosely than `precedence`."""
        dtype = dtype or self.dtype_of(node)
        if node.op == "literal":
            return self.literal(_number(node.data, dtype), dtype, bare)
        text, binding = self.texts[node]
        if dtype != self.dtype_of(node):
            return self.cast(text, dtype)
        return text if binding >= precedence else f"({text})"

    def assign(self, node: Node, text: str, stem: str = "v", comment: str = "") -> None:
        name = self.fresh(stem)
        self.line(f"{name} = {text}" + (f"  # {comment}" if comment else ""))
        self.texts[node] = name, ATOM

    def bind(self, node: Node, call: str) -> None:
        """As `assign`, but a value that is about to be named needs no variable before that."""
        users = self._users[node]
        if len(users) == 1 and users[0] is not None and users[0].op == "name":
            self.texts[node] = call, ATOM
        else:
            self.assign(node, call)

    def define(self, nodes: Sequence[Node]) -> None:
        """Computes `nodes` here. One that is short and used once, by another of them, needs no variable."""
        here = set(nodes)
        for node in nodes:
            if node in self.texts:
                continue
            users = self._users[node]
            if node.op == "name":
                self.assign(node, self.value(node.args[0]), *node.data)
                continue
            text, precedence = self._expression(node)
            user = users[0] if len(users) == 1 and users[0] in here else None
            short = len(text) <= _INLINE_WIDTH and node.op not in ("load", "carried")
            if text.isidentifier() or (user is not None and (short or user.op == "name")):
                self.texts[node] = text, precedence
            else:
                self.assign(node, text, node.data.name if node.op == "load" else "v")

    def stream(self, node: Node) -> str:
        return f"{node.data} + {STREAMS_PER_ROUND} * turn" if self._in_round else str(node.data)

    @contextlib.contextmanager
    def round(self, opening: str) -> Iterator[None]:
        self.line("turn = 0")
        with self.block(opening):
            self.line("turn += 1")
            self._in_round = True
            yield
            self._in_round = False

    def print_rounds(self, spread: str, opening: str) -> None:
        """For back ends whose variables hold many rows. `spread` makes a first value so, and `opening` the loop."""
        if (rounds := self.kernel.rounds) is None:
            return
        self.define(at_level(rounds.first, Level.ROW))
        for variable, first in zip(rounds.variables, rounds.first, strict=True):
            dtype = self.dtype_of(variable)
            self.assign(variable, spread.format(value=self.cast(self.value(first, dtype), dtype)), variable.data)
        names = [self.value(variable) for variable in rounds.variables]
        with self.round(opening.format(going=names[-1])):
            self.define(at_level(rounds.updated, Level.ROW))
            self.line(f"{', '.join(names)} = {', '.join(map(self.value, rounds.updated))}")

    def _expression(self, node: Node) -> tuple[str, int]:
        if node.op == "load" and len(node.args) == 2:
            start, x = map(self.value, node.args)
            return f"lib.polynomial({self.pointers[node.data]}, {start}, {x}, {POLYNOMIAL_TERMS})", ATOM
        if node.op not in OPS:
            return self.leaf(node), ATOM
        op = OPS[node.op]
        kind = Kind.FLOAT if op.kind == Kind.FLOAT else Kind(max(arg.kind.value for arg in node.args))
        operands = []
        for position, arg in enumerate(node.args):
            dtype = "bool" if arg.kind == Kind.BOOL else self.dtype(kind, node.level)
            # Brackets on the right keep the order of rounding, and comparisons must not chain.
            tighter = 0 if op.precedence is None else op.precedence + (position > 0 or op.precedence in (0, 5))
            operands.append(self.value(arg, dtype, tighter, bare=op.precedence is not None))
        return getattr(op, self.backend).format(*operands), ATOM if op.precedence is None else op.precedence


def _number(number: float, dtype: str) -> str:
    if not dtype.startswith("float"):
        return repr(bool(number) if dtype == "bool" else int(number))
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


def offset(base: str, width: int, index: str) -> str:
    """The position of entry `index` of the `base`-th group of `width` entries."""
    start = base if width == 1 else f"{base} * {width}"
    return start if index == "0" else f"{start} + {index}"
