"""Prints a kernel as Triton.

What depends on time alone goes into a small kernel of its own, which fills a float64 table of coefficients
with one column per sample. The main kernel works on a tile of rows; if it has column loops, a row's values
have shape [ROWS, 1] and a column's [ROWS, COLUMNS].

Vector loads must be aligned, and a row of an odd length such as 50,257 is not. Its blocks are then `skewed`: they
start at the aligned entry before the row, and all but those at the ends are `whole`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dmmc.emit.printer import Printer, Variant, offset
from dmmc.emit.triton_checks import RankedChecks
from dmmc.emit.triton_tiles import TIME_TILE, VECTOR, power_of_two, tile_of
from dmmc.ir.kernel import Output
from dmmc.ir.nodes import COLUMN, Buffer, Level, Node, operands, ordered
from dmmc.ir.ops import Kind
from dmmc.ir.rounds import MAX_ROUNDS
from dmmc.ir.schedule import Loop, column_nodes

_OWN_NAMES = ("ticket", "skew", "entry", "whole", "worst", "culprit", "sound", "wanted", "found", "fraction", "within")
# The host may hear of a failed check late. Until then a result shows it as NaN, but a state stays safe as an index, and
# nothing that is not finite gets into a network or its gradient, from where it would reach the weights.
_HARMLESS = {"xt": "0.5", "origin": "0.5", "state": "0.5", "noise": "0.0", "gradient": "0.0"}


class TritonPrinter(Printer):
    backend = "triton"
    header = "import triton\nimport triton.language as tl\n\nfrom dmmc.runtime.support import for_triton as lib\n"

    def __init__(self, variant: Variant) -> None:
        self.checks = RankedChecks(variant.kernel)
        super().__init__(replace(variant, kernel=self.checks.kernel))
        self._taken.update(_OWN_NAMES)
        plan = self.plan
        roots = [self.checks.ranks.get(root, root) for root in plan.roots()]
        per_row = [node for node in ordered(roots) if node.level >= Level.ROW]
        used = operands(per_row, roots)
        # The seed is read where it is used: a float64 table cannot hold it.
        self._direct = [
            n
            for n in used
            if n.op == "load" and n.level == Level.CONSTANT == n.data.level and n.args[0].op == "literal"
        ]
        self.coefficients = [
            node for node in used if node.level < Level.ROW and node.op != "literal" and node not in self._direct
        ]
        self.per_sample = any(node.level == Level.SAMPLE for node in self.coefficients)
        self.time_buffers = self._read_by(ordered(self.coefficients))
        read = {*self._read_by(per_row + self._direct), *self.checks.quoted}
        self.main_buffers = [buffer for buffer in self.kernel.buffers() if buffer in read]
        self.main_buffers += [output.buffer for output in plan.outputs]

        self.tile = tile_of(plan, len(self.coefficients))
        self._skewed = self.kernel.columns % VECTOR != 0 and self.kernel.columns > 2 * self.tile.columns > 0
        self._whole = "whole"  # whether the block at hand is known to lie within its row
        self._blocks = -(-(self.kernel.columns + (VECTOR - 1) * self._skewed) // max(1, self.tile.columns))

    def _read_by(self, nodes: list[Node]) -> list[Buffer]:
        read = {node.data for node in nodes if node.op == "load"}
        return [buffer for buffer in self.kernel.buffers() if buffer in read]

    def _is_pairs(self, buffer: Buffer) -> bool:
        """Whether a tile's rows are moved as one stretch of memory and split, rather than as two strided ones."""
        return buffer.level == Level.ROW and buffer.width == 2 and not self.plan.loops

    def define(self, nodes: Sequence[Node]) -> None:
        # A report is made from the rank itself.
        super().define([node for node in nodes if node not in self.checks.ranks])

    def literal(self, number: str, dtype: str, bare: bool) -> str:
        # Triton would round a plain constant to float32.
        if dtype == "float64":
            exact = bare and number.lstrip("-")[0].isdigit() and (float(number) * 256).is_integer()
            return number if exact and abs(float(number)) < 2**16 else f"lib.wide({number})"
        return number if bare or dtype == "float32" else f"tl.full([], {number}, {_type(dtype)})"

    def cast(self, text: str, dtype: str) -> str:
        return f"({text} != 0)" if dtype == "bool" else f"tl.cast({text}, {_type(dtype)})"

    def leaf(self, node: Node) -> str:
        dtype = self.dtype_of(node)
        if node.op == "normal":
            return f"lib.normal({self.value(node.args[0])}, {self.stream(node)}, start, ROWS, {_type(dtype)})"
        if node.op == "uniform":
            return f"lib.uniform({self.value(node.args[0])}, {self.stream(node)}, row).to({_type(dtype)})"
        if node.op != "load":
            return node.op
        buffer, index = node.data, node.args[0]
        position = self.value(index, precedence=4, bare=True)
        if buffer.level > Level.CONSTANT:
            position = offset("sample" if buffer.level == Level.SAMPLE else "row", buffer.width, position)
        address = self.pointers[buffer] + ("" if position == "0" else f" + {position}")
        if index.level == Level.COLUMN:
            mask = ", mask=in_columns, other=0" if buffer.level == Level.CONSTANT else ", mask=wanted, other=0"
        else:
            # A table's index is in range by construction, on padding too.
            mask = ", mask=inside, other=0" if buffer.level > Level.CONSTANT else ""
        text = f"tl.load({address}{mask})"
        if self._skewed and index is COLUMN and (buffer.level, buffer.width) == (Level.ROW, self.kernel.columns):
            text = f"lib.load_columns({self.pointers[buffer]} + entry, wanted, {self._whole})"
        elif self._is_pairs(buffer) and index.op == "literal":
            text = f"lib.load_pairs({self.pointers[buffer]}, start, rows, ROWS)[{index.data}]"
        if self._in_time_kernel and buffer.level == Level.CONSTANT and index.op == "literal":
            text = f"lib.per_row({text}, sample)"
        return text if self.variant.storage(buffer) == dtype else f"{text}.to({_type(dtype)})"

    def print_kernel(self) -> None:
        self._in_time_kernel = True
        if self.coefficients:
            with self.own_names():
                self._print_time_kernel()
        self._in_time_kernel = False
        pointers = [self.pointers[buffer] for buffer in self.main_buffers]
        sizes = ["ROWS: tl.constexpr", "ALIGNED: tl.constexpr"]
        reporting = ["faults_ptr", "flag_ptr", "ticket"]
        parameters = [*pointers, "coefficients_ptr", *reporting, "rows", "sites", "samples", *sizes]
        self.line('@triton.jit(do_not_specialize=["ticket"])')
        with self.function(self.kernel.name, parameters):
            self.line(f'"""{self.kernel.summary}"""')
            self.line("start = tl.program_id(0).to(tl.int64) * ROWS")
            self.line(f"lane = tl.arange(0, ROWS){'[:, None]' if self.plan.loops else ''}")
            self.line("row = start + lane")
            self.line("inside = row < rows")
            if self.per_sample:
                self.line("sample = lib.sample_of(start, lane, sites, samples, ALIGNED)")
            self.define(self._direct)
            for number, node in enumerate(self.coefficients):
                place = f"{number} * samples + sample" if self.per_sample else str(number)
                text = f"tl.load(coefficients_ptr + {place})"
                if node.kind == Kind.BOOL:
                    text = f"lib.per_row({text}, row) != 0"
                text = self.cast(text, "int64") if node.kind == Kind.INT else text
                self.assign(node, text, node.data[0] if node.op == "name" else "v")
            self._print_rows()

    def _print_time_kernel(self) -> None:
        parameters = [*(self.pointers[buffer] for buffer in self.time_buffers), "coefficients_ptr", "samples"]
        self.line("@triton.jit")
        with self.function(f"{self.kernel.name}_coefficients", parameters):
            self.line('"""What depends on time alone, in float64, once per sample."""')
            size = TIME_TILE.rows
            self.line(f"sample = tl.program_id(0).to(tl.int64) * {size} + tl.arange(0, {size})")
            self.line("inside = sample < samples")
            for number, node in enumerate(self.coefficients):
                # Storing each as soon as it is known frees its registers.
                self.define([needed for needed in ordered([node]) if needed.op != "literal"])
                value = self.value(node, "float64")
                self.line(f"tl.store(coefficients_ptr + {number} * samples + sample, {value}, mask=inside)")
        self.lines += ["", ""]

    def _print_rows(self) -> None:
        plan = self.plan
        self.print_rounds("lib.per_row({value}, row)", f"while (turn < {MAX_ROUNDS}) & lib.some({{going}} & inside):")
        self.define(plan.row)
        self._sound = False
        self._require(plan.valid, "inside")
        if not plan.loops:
            for output in plan.outputs:
                self._store_row(output, [self.value(value) for value in output.values])
            return
        self.line(f"live = inside & {'sound & ' * self._sound}{self.value(self.kernel.active, precedence=3)}")
        if self._skewed:
            self.line(f"skew = (start * {self.kernel.columns} % {VECTOR}).to(tl.int32)")
        sound_before = self._sound
        with self.block("if lib.some(live):"):
            self.define(plan.setup)
            for loop in plan.loops:
                self._print_loop(loop)
                self.define(loop.after)
            self._require(plan.valid_after, "live")
            for output in plan.row_outputs():
                pairs = zip(output.values, output.idle_values, strict=True)
                chosen = [f"tl.where(live, {self.value(a)}, {self.value(b, self.dtype_of(a))})" for a, b in pairs]
                self._store_row(output, chosen)
        self._sound = sound_before
        with self.block("else:"):
            for output in plan.outputs:
                if output in plan.row_outputs():
                    self._store_row(output, [self.value(value) for value in output.idle_values])
                else:
                    with self._column_loop():
                        self._print_column_index("block", loads=False)
                        self._store_columns(output, "0.0")

    def _require(self, condition: Node, rows: str) -> None:
        """Puts the tile's first failure on record. `sound` then tells the rows that have had none."""
        if condition.equals(True):
            return
        rank = self.value(self.checks.ranks[condition], "int32")
        self.line(f"fault_rank = tl.where({rows}, {rank}, 0)")
        self.line("worst = tl.max(fault_rank * ROWS + (ROWS - 1 - lane))")
        with self.block("if worst >= ROWS:"):
            self.line("culprit = start + (ROWS - 1 - worst % ROWS)")
            rule = f"{len(self.checks.rules)} - worst // ROWS"
            claim = f"lib.claim(faults_ptr, flag_ptr, ticket, {rule}, culprit)"
            with self.block(f"if {claim}:") if self.checks.quoted else contextlib.nullcontext():
                for buffer, word in self.checks.quoted.items():
                    unit = {Level.ROW: "culprit", Level.SAMPLE: "culprit // sites"}.get(buffer.level)
                    address = self.pointers[buffer] + (f" + {offset(unit, buffer.width, '0')}" if unit else "")
                    self.line(f"lib.quote(faults_ptr + {word}, {address}, {buffer.width})")
            if not self.checks.quoted:
                self.line(claim)
        self.line(f"sound = {'sound & ' * self._sound}(fault_rank == 0)")
        self._sound = True

    def _store_row(self, output: Output, values: list[str]) -> None:
        pointer = self.pointers[output.buffer]
        if self._sound:
            spoilt = _HARMLESS.get(output.buffer.name, 'float("nan")') if output.buffer.kind == Kind.FLOAT else "0"
            values = [f"tl.where(sound, {text}, {spoilt})" for text in values]
        if self._is_pairs(output.buffer):
            self.line(f"lib.store_pairs({pointer}, start, rows, ROWS, {', '.join(values)})")
            return
        for entry, text in enumerate(values):
            if output.buffer.level == Level.CONSTANT:
                self.line(f"lib.store({pointer} + tl.program_id(0), tl.sum(tl.where(inside, {text}, 0.0)), True)")
            else:
                self.line(f"lib.store({pointer} + {offset('row', output.buffer.width, str(entry))}, {text}, inside)")

    def _store_columns(self, output: Output, text: str) -> None:
        pointer = self.pointers[output.buffer]
        if self._skewed:
            self.line(f"lib.store_columns({pointer} + entry, {text}, in_columns, whole)")
        else:
            self.line(f"lib.store({pointer} + row * {self.kernel.columns} + column, {text}, inside & in_columns)")

    @contextlib.contextmanager
    def _column_loop(self) -> Iterator[None]:
        if not self._skewed:
            with self.block(f"for block in range({self._blocks}):"):
                yield
            return
        # The blocks at the ends get a loop of their own, which leaves the main one free of masks.
        inner = self.kernel.columns // self.tile.columns - 1
        with (
            self.block("for whole in tl.static_range(2):"),
            self.block(f"for turn in range({inner} if whole else {self._blocks - inner}):"),
        ):
            self.line(f"block = turn + 1 if whole else turn + {inner} * tl.minimum(turn, 1)")
            yield

    def _print_column_index(self, block: str, loads: bool = True) -> None:
        columns, size = self.kernel.columns, self.tile.columns
        self.line(f"column = {block} * {size} + tl.arange(0, {size})[None, :]")
        if self._skewed:
            self.line(f"entry = start * {columns} // {VECTOR} * {VECTOR} + {block} * {size}")
            self.line("column -= skew")
            self.line(f"in_columns = lib.within(column, {columns}, {self._whole})")
        else:
            self.line(f"in_columns = column < {columns}")
        if loads:
            self.line("wanted = live & in_columns")

    def _print_loop(self, loop: Loop) -> None:
        work, blocks = self.variant.work, power_of_two(self._blocks)
        # Triton 3.6 cannot build a running sum over fewer entries than a program has threads.
        blocks = blocks if blocks == 1 else max(blocks, 64 * self.tile.warps)
        names = {node: self.fresh(f"row_{node.op}") for node in loop.reductions}
        neutral = {"sum": "0.0", "pick": "0.0", "peak": 'float("-inf")'}
        for node, name in names.items():
            width, dtype = (blocks, "float64") if node.op == "pick" else (self.tile.columns, work)
            self.line(f"{name} = tl.full([ROWS, {width}], {neutral[node.op]}, {_type(dtype)})")
        with self._column_loop():
            self._print_column_index("block")
            self.define(column_nodes(loop.roots()))
            for node, name in names.items():
                term = f"tl.where(wanted, {self.value(node.args[0], work)}, {neutral[node.op]})"
                updates = {
                    "sum": f"{name} + {term}",
                    "peak": f"tl.maximum({name}, {term})",
                    "pick": f"lib.record_sum({name}, block, {term})",
                }
                self.line(f"{name} = {updates[node.op]}")
            for store in loop.stores:
                self._store_columns(store, f"tl.where(live, {self.value(store.values[0])}, 0.0)")
        for node, name in names.items():
            if node.op == "pick":
                self._finish_pick(node, name)
            else:
                reduced = f"tl.{'sum' if node.op == 'sum' else 'max'}({name}, 1, keep_dims=True)"
                self.bind(node, self.cast(reduced, self.dtype_of(node)))

    def _finish_pick(self, node: Node, sums: str) -> None:
        """Finds the block from the blocks' sums, then the column within it."""
        self.line(f"found, fraction = lib.search({sums}, {self.value(node.args[1], 'float64')})")
        self._whole = "False"
        if self._skewed:  # the tile is one row, and its first entry must be a scalar
            self.line("found_block = tl.maximum(tl.max(found), 0)")
        self._print_column_index("found_block" if self._skewed else "tl.maximum(found, 0)")
        self.texts = self.texts.new_child()
        self.define(column_nodes([node.args[0]]))
        weights = f"tl.where(wanted, {self.value(node.args[0])}, 0.0).to(tl.float64)"
        self.texts, self._whole = self.texts.parents, "whole"
        self.line(f"within, _ = lib.search({weights}, fraction)")
        picked = f"found * {self.tile.columns} + within{' - skew' * self._skewed}"
        self.bind(node, f"tl.where(found < 0, -1, {picked}).to(tl.int64)")


def _type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"
