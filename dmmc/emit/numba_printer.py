"""Prints a kernel as one Numba function, written so that LLVM vectorises its inner loops.

Every thread runs the same function, which claims spans of rows from a shared job until none are left,
and works through each a chunk at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dmmc.emit.printer import ATOM, Printer, Variant, offset
from dmmc.ir.kernel import Output
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, operands, ordered
from dmmc.ir.ops import Kind
from dmmc.ir.rounds import MAX_ROUNDS, Rounds
from dmmc.ir.schedule import Loop, at_level, column_nodes, worth_keeping
from dmmc.ir.unroll import unrolled

# A job is an array of 64-bit words: these, then one per buffer that is read, then one per output.
JOB_FIELDS = ("next_span", "faults", "rows", "sites", "chunk", "span")
MAX_CHUNK = 1024
# Sums run in working precision within a block of columns, and in float64 across blocks.
_BLOCK = 256
# A pick searches one block a column at a time, which in a short row would be most of the work.
_SHORT_ROW, _SHORT_BLOCK = 2048, 32
_FEW_COLUMNS = 8
_PREFETCH_DISTANCE = 2048
_TYPES = {"float32": "f32", "float64": "f64", "int32": "i32", "int64": "i64"}
_HALVES = ("float16", "bfloat16")


class NumbaPrinter(Printer):
    backend = "numba"
    header = (
        "import math\n\n"
        "from numba import float32 as f32, float64 as f64, int32 as i32, int64 as i64\n\n"
        "from dmmc.runtime.support import for_numba as lib\n"
    )

    def __init__(self, variant: Variant) -> None:
        if 0 < variant.kernel.columns <= _FEW_COLUMNS:
            variant = replace(variant, kernel=unrolled(variant.kernel))
        super().__init__(variant)
        columns = self.kernel.columns
        self._picks = any(node.op == "pick" for loop in self.plan.loops for node in loop.reductions)
        self._size = _SHORT_BLOCK if self._picks and columns <= _SHORT_ROW else _BLOCK
        self._blocks = -(-columns // self._size)
        self._column_loop = f"for column in range(block * {self._size}, min({columns}, (block + 1) * {self._size})):"
        self._kept = {node: self.fresh("kept") for node in worth_keeping(self.plan.loops)}
        self._filled: frozenset[Node] = frozenset()
        self._fetched: set[Buffer] = set()

    def literal(self, number: str, dtype: str, bare: bool) -> str:
        number = {'float("inf")': "math.inf", 'float("-inf")': "-math.inf", 'float("nan")': "math.nan"}.get(
            number, number
        )
        return self.cast(number, dtype) if dtype in ("float32", "int32") else number

    def cast(self, text: str, dtype: str) -> str:
        return f"({text} != 0)" if dtype == "bool" else f"{_TYPES[dtype]}({text})"

    def leaf(self, node: Node) -> str:
        if node.op in ("normal", "uniform"):
            return f"{node.op}_{node.data}[row - start]"
        if node.op == "carried":
            text = f"{node.data}_by_row[row - start]"
            return self.cast(text, "bool") if node.kind == Kind.BOOL else text
        if node.op != "load":
            return "i32(column)" if node.op == "column" else "row"
        buffer, index = (
            node.data,
            "column" if node.args[0].op == "column" else self.value(node.args[0], "int64", 4),
        )
        text = self.pointers[buffer]
        if buffer.level > Level.CONSTANT:
            by_sample = buffer.level == Level.SAMPLE and not self.variant.per_row
            index = offset("sample" if by_sample else "row", buffer.width, index)
        elif buffer.data is None:
            return text
        text = f"{text}[{index}]" if node.args[0].op in ("literal", "column") else f"lib.gather({text}, {index})"
        storage = self.variant.storage(buffer)
        if storage in _HALVES:
            text, storage = f"lib.from_{storage}({text})", "float32"
        return text if storage == self.dtype_of(node) != "bool" else self.cast(text, self.dtype_of(node))

    def print_kernel(self) -> None:
        plan = self.plan
        with self.block(f"def {self.kernel.name}(job):"):
            self.line(f'"""{self.kernel.summary}"""')
            self._unpack_job()
            self.define(plan.constant)
            for node in self.kernel.rounds.variables if self.kernel.rounds else ():
                self.line(f"{node.data}_by_row = lib.on_stack({MAX_CHUNK}, {_TYPES.get(self.dtype_of(node), 'i32')})")
            for node in _randoms(plan.roots()):
                self.line(f"{node.op}_{node.data} = lib.on_stack({MAX_CHUNK}, {_TYPES[self.dtype_of(node)]})")
            scratch = self._allocate_scratch()
            self.line("valid = True")
            self.line("start = span * lib.claim(job)")
            with self.block("while start < rows:"):
                self.line("stop = min(start + chunk, rows)")
                if self.kernel.rounds:
                    self._print_rounds(self.kernel.rounds)
                self._print_chunk()
                self.line("start = stop if stop % span else span * lib.claim(job)")
            for name in scratch:
                self.line(f"lib.release({name})")
            with self.block("if not valid:"):
                self.line(f"job[{JOB_FIELDS.index('faults')}] = 1")

    def _unpack_job(self) -> None:
        self.line("rows, sites, chunk, span = job[2], job[3], job[4], job[5]")
        for slot, (buffer, name) in enumerate(self.pointers.items(), start=len(JOB_FIELDS)):
            storage = self.variant.storage(buffer)
            is_output = any(output.buffer == buffer for output in self.plan.outputs)
            if buffer.level == Level.CONSTANT and buffer.data is None and not is_output:
                word = f"job[{slot}]"
                self.line(f"{name} = {f'lib.from_bits({word})' if buffer.kind == Kind.FLOAT else word}")
            else:
                element = _TYPES.get(storage) or f"lib.{'uint16' if storage in _HALVES else storage}"
                self.line(f"{name} = lib.pointer(job[{slot}], {element})")

    def _allocate_scratch(self) -> list[str]:
        arrays = dict.fromkeys(self._kept.values(), (self.kernel.columns, _TYPES[self.variant.work]))
        if self._picks:
            arrays |= {"block_sums": (self._blocks, "f64"), "block_weights": (self._size, "f64")}
        for name, (size, dtype) in arrays.items():
            self.line(f"{name} = lib.on_heap({size}, {dtype})")
        return list(arrays)

    @contextlib.contextmanager
    def _each_row(self, roots: Sequence[Node]) -> Iterator[None]:
        """A loop over the chunk's rows, with the random numbers and the samples' values that `roots` need."""
        for node in _randoms(roots):
            name = f"{node.op}_{node.data}"
            self.line(f"lib.fill_{node.op}({name}, {self.value(node.args[0])}, {self.stream(node)}, start, stop)")
        per_sample = at_level(roots, Level.SAMPLE)
        if self.variant.per_row or not per_sample:
            with self.block("for row in range(start, stop):"):
                self.define(per_sample)
                yield
            return
        with self.block("for sample in range(start // sites, (stop - 1) // sites + 1):"):
            self.define(per_sample)
            with self.block("for row in range(max(start, sample * sites), min(stop, (sample + 1) * sites)):"):
                yield

    def _print_rounds(self, rounds: Rounds) -> None:
        """A chunk's rows take each round together, so that it vectorises. Those that are done stand still."""

        def update(values: tuple[Node, ...]) -> None:
            self.line("busy = False")
            with self._each_row(values):
                self.define(at_level(values, Level.ROW))
                for variable, value in zip(rounds.variables, values, strict=True):
                    self.line(f"{variable.data}_by_row[row - start] = {self.value(value, self.dtype_of(variable))}")
                self.line(f"busy |= {self.value(values[-1])}")

        update(rounds.first)
        with self.round(f"while busy and turn < {MAX_ROUNDS}:"):
            update(rounds.updated)

    def _print_chunk(self) -> None:
        plan = self.plan
        totals = [output.buffer for output in plan.outputs if output.buffer.level == Level.CONSTANT]
        for buffer in totals:
            self.line(f"{buffer.name}_so_far = {self.literal('0.0', self.dtype(Kind.FLOAT, Level.ROW), False)}")
        with self._each_row(plan.final_roots()):
            self._print_row()
        for buffer in totals:
            self.line(f"{self.pointers[buffer]}[start // chunk] = {buffer.name}_so_far")

    def _print_row(self) -> None:
        plan = self.plan
        self.define(plan.row)
        self._require(plan.valid)
        if not plan.loops:
            for output in plan.outputs:
                self._store(output, output.values)
            return
        with self.block(f"if {self.value(self.kernel.active)}:"):
            self.define(plan.setup)
            for loop in plan.loops:
                self._print_loop(loop)
                self.define(loop.after)
            self._require(plan.valid_after)
            for output in plan.row_outputs():
                self._store(output, output.values)
        with self.block("else:"):
            for output in plan.outputs:
                if output in plan.row_outputs():
                    self._store(output, output.idle_values)
                else:
                    with self.block(f"for column in range({self.kernel.columns}):"):
                        self._store(output, output.idle_values, "column")

    def _require(self, condition: Node) -> None:
        if not condition.equals(True):
            self.line(f"valid &= {self.value(condition)}")

    def _store(self, output: Output, values: tuple[Node, ...], column: str = "") -> None:
        buffer, storage = output.buffer, self.variant.storage(output.buffer)
        for entry, node in enumerate(values):
            if buffer.level == Level.CONSTANT:
                term = self.value(node, self.dtype(Kind.FLOAT, Level.ROW))
                self.line(f"{buffer.name}_so_far = lib.accumulate({buffer.name}_so_far, {term})")
                continue
            text = f"lib.to_{storage}({self.value(node, 'float32')})" if storage in _HALVES else self.value(node)
            self.line(f"lib.put({self.pointers[buffer]}, {offset('row', buffer.width, column or str(entry))}, {text})")

    def _print_columns(self, roots: list[Node], false: list[Node]) -> list[Node]:
        """Computes `roots` for one column, where the tests in `false` are known to fail."""
        nodes = column_nodes(roots, self._filled | frozenset(false))
        for node in operands(nodes, roots):
            if node in self._filled:
                self.texts[node] = f"{self._kept[node]}[column]", ATOM
        self.texts.update(dict.fromkeys(false, ("False", ATOM)))
        self.define(nodes)
        return nodes

    def _print_loop(self, loop: Loop) -> None:
        work = _TYPES[self.variant.work]
        names = {node: self.fresh(f"row_{node.op}") for node in loop.reductions}
        sums = [node for node in names if node.op != "peak"]
        for node, name in names.items():
            if node.op != "pick":
                self.line(f"{name} = {'0.0' if node.op == 'sum' else f'lib.order_key({work}(-math.inf))'}")
        nodes = column_nodes(loop.roots(), self._filled)
        with self.block(f"for block in range({self._blocks}):"):
            self._prefetch([n.data for n in nodes if n.op == "load"] + [store.buffer for store in loop.stores])
            for node in sums:
                self.line(f"{names[node]}_part = {work}(0.0)")
            # Few blocks hold one of the row's own states, and the others need not test for them.
            tests = [n for n in nodes if n.op == "eq" and n.args[0] is COLUMN and n.args[1].level < Level.COLUMN]
            if tests and self._blocks > len(tests):
                hits = " or ".join(
                    f"{self.value(test.args[1], precedence=4)} // {self._size} == block" for test in tests
                )
                with self.block(f"if {hits}:"):
                    self._print_block(loop, names, [])
                with self.block("else:"):
                    self._print_block(loop, names, tests)
            else:
                self._print_block(loop, names, [])
            for node in sums:
                name = names[node]
                self.line(f"{name} += {name}_part" if node.op == "sum" else f"block_sums[block] = {name}_part")
        self._filled |= self._kept.keys() & nodes
        for node, name in names.items():
            if node.op == "pick":
                self._finish_pick(node, name)
            else:
                total = name if node in sums else f"lib.from_order_key({name})"
                self.bind(node, self.cast(total, self.dtype_of(node)))

    def _prefetch(self, buffers: list[Buffer]) -> None:
        """Long arithmetic between loads leaves the processor too few in flight to keep memory busy."""
        for buffer in dict.fromkeys(buffers):
            if buffer.level == Level.ROW and buffer not in self._fetched:
                self._fetched.add(buffer)
                ahead = f"row * {self.kernel.columns} + block * {self._size} + {_PREFETCH_DISTANCE}"
                step = 512 // int(self.variant.storage(buffer)[-2:])
                with self.block(f"for column in range(0, {min(self._size, self.kernel.columns)}, {step}):"):
                    self.line(f"lib.prefetch({self.pointers[buffer]}, {ahead} + column)")

    def _print_block(self, loop: Loop, names: dict[Node, str], false: list[Node]) -> None:
        with self.block(self._column_loop):
            for node in self._print_columns(loop.roots(), false):
                if node in self._kept:
                    self.line(f"{self._kept[node]}[column] = {self.value(node)}")
            for node, name in names.items():
                term = self.value(node.args[0], self.variant.work)
                if node.op == "peak":
                    self.line(f"{name} = max({name}, lib.order_key({term}))")
                else:
                    self.line(f"{name}_part = lib.accumulate({name}_part, {term})")
            for store in loop.stores:
                self._store(store, store.values, "column")

    def _finish_pick(self, node: Node, name: str) -> None:
        """Finds the block from the blocks' sums, then the column within it."""
        fraction = self.value(node.args[1], "float64")
        self.line(f"found, fraction = lib.search(block_sums, {self._blocks}, {fraction})")
        self.line("block = max(found, 0)")
        with self.block(self._column_loop):
            self._print_columns([node.args[0]], [])
            self.line(f"block_weights[column - block * {self._size}] = {self.value(node.args[0])}")
        count = f"min({self._size}, {self.kernel.columns} - block * {self._size})"
        self.line(f"within, _ = lib.search(block_weights, {count}, fraction)")
        self.line(f"{name} = block * {self._size} + within if found >= 0 else -1")
        self.texts[node] = name, ATOM


def _randoms(roots: Sequence[Node]) -> list[Node]:
    return [node for node in ordered(roots) if node.op in ("normal", "uniform")]
