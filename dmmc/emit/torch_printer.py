"""Prints a kernel as plain, differentiable PyTorch: the readable reference, which runs on any device.

Values have shape [batch, sites, 1], or less where they broadcast. Columns are visited for the active rows
alone, a chunk at a time, which bounds the memory.
"""

from __future__ import annotations

from dmmc.emit.printer import ATOM, Printer
from dmmc.ir.nodes import COLUMN, Level, Node, operands, ordered
from dmmc.ir.rounds import MAX_ROUNDS
from dmmc.ir.schedule import column_nodes


class TorchPrinter(Printer):
    backend = "torch"
    header = "import torch\n\nfrom dmmc.runtime.support import for_torch as lib\n"

    def literal(self, number: str, dtype: str, bare: bool) -> str:
        return number if bare else f"grid.constant({number}, torch.{dtype})"

    def cast(self, text: str, dtype: str) -> str:
        return f"{text if text.isidentifier() else f'({text})'}.to(torch.{dtype})"

    def leaf(self, node: Node) -> str:
        dtype = self.dtype_of(node)
        if node.op in ("normal", "uniform"):
            return f"lib.{node.op}({self.value(node.args[0])}, {self.stream(node)}, grid, torch.{dtype})"
        if node.op != "load":
            return "grid.row()" if node.op == "row" else f"grid.column({self.kernel.columns})"
        buffer, index = node.data, node.args[0]
        text = self.pointers[buffer]
        if buffer.level == Level.CONSTANT:
            text += "" if buffer.data is None else f"[{self.value(index, 'int64', bare=True)}]"
        elif index is COLUMN:
            text = f"grid.select({text}, chunk)"
        elif index.op == "literal":
            text += "" if buffer.width == 1 else f"[..., {index.data}, None]"
        else:
            text = f"grid.gather({text}, {self.value(index)})"
        return text if self.variant.storage(buffer) == dtype else f"{text}.to(torch.{dtype})"

    def print_kernel(self) -> None:
        plan = self.plan
        inputs = [self.pointers[buffer] for buffer in self.kernel.buffers()]
        with self.function(self.kernel.name, ["grid", *inputs]):
            self.line(f'"""{self.kernel.summary}"""')
            self.define(plan.constant + plan.sample)
            self.print_rounds("grid.spread({value})", f"while turn < {MAX_ROUNDS} and {{going}}.any():")
            self.define(plan.row + plan.setup)
            self.line(f"valid = {self.value(plan.valid, precedence=ATOM)}.all()")
            results = []
            for output in plan.outputs:
                buffer, name = output.buffer, self.pointers[output.buffer]
                summed = buffer.level == Level.CONSTANT
                values = ", ".join(map(self.value, output.idle_values if plan.loops else output.values))
                dtype = self.variant.storage(buffer)
                self.line(f"{name} = grid.result([{values}], {buffer.width}, torch.{dtype})")
                results.append(f"{name}.sum()" if summed else name)
            if plan.loops:
                self._print_active_rows()
            self.line(f"return {', '.join(['valid', *results])}")

    def _print_active_rows(self) -> None:
        plan = self.plan
        late = [plan.valid_after, *(value for output in plan.outputs for value in output.values)]
        inside = ordered(late, stop=lambda node: node in self.texts or node.op == "literal")
        with self.block(f"for chunk in grid.chunks({self.value(self.kernel.active)}, {self.kernel.columns}):"):
            for node in operands(inside, late):
                if node in self.texts and node.level > Level.CONSTANT:
                    stem = node.data[0] if node.op == "name" else "v"
                    self.assign(node, f"grid.select({self.value(node)}, chunk)", stem)
            for loop in plan.loops:
                self.define(column_nodes(loop.roots(), frozenset(self.texts)))
                for node in loop.reductions:
                    body = self.value(node.args[0])
                    if node.op == "pick":
                        self.bind(node, f"lib.pick({body}, {self.value(node.args[1])})")
                    else:
                        self.bind(node, f"lib.row_{node.op}({body}, torch.{self.dtype_of(node)})")
                self.define(loop.after)
            if not plan.valid_after.equals(True):
                self.line(f"valid = valid & {self.value(plan.valid_after, precedence=ATOM)}.all()")
            for output in plan.outputs:
                (value,) = output.values
                self.line(f"grid.put({self.pointers[output.buffer]}, chunk, {self.value(value)})")
