"""Single LLVM instructions that Numba has no spelling for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_INTEGER_OF = {types.float32: types.int32, types.float64: types.int64}
_FLOAT_OF = {integer: real for real, integer in _INTEGER_OF.items()}


def _typed(result: Any, parameters: tuple[Any, ...], build: Callable[..., Any]) -> tuple[Any, Any]:
    """`build(builder, the result's LLVM type, *arguments)` emits the code."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build(builder, context.get_value_type(result), *arguments)

    return result(*parameters), emit


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """Unlike an array, a pointer is indexed with no test for negative indices, which would stop vectors."""
    return _typed(types.CPointer(element.dtype), (address, element), lambda b, to, value, _: b.inttoptr(value, to))


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, element: Any) -> Any:
    def build(builder: Any, to: Any, *_: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.IntType(element.dtype.bitwidth), size=count.literal_value)
        slot.align = 64
        return builder.bitcast(slot, to)

    return _typed(types.CPointer(element.dtype), (count, element), build)


@intrinsic
def on_heap(_: Any, count: Any, element: Any) -> Any:
    def build(builder: Any, to: Any, size: Any, _: Any) -> Any:
        size = builder.mul(size, size.type(element.dtype.bitwidth // 8))
        return builder.bitcast(_call(builder, "malloc", _BYTES, size), to)

    return _typed(types.CPointer(element.dtype), (types.intp, element), build)


@intrinsic
def release(_: Any, memory: Any) -> Any:
    def build(builder: Any, to: Any, address: Any) -> Any:
        _call(builder, "free", ir.VoidType(), builder.bitcast(address, _BYTES))
        return to(None)

    return _typed(types.none, (memory,), build)


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """Adds one to `counter[0]` atomically, and returns what it was."""
    return _typed(types.int64, (counter,), lambda b, to, address: b.atomic_rmw("add", address, to(1), "monotonic"))


@intrinsic
def where(context: Any, condition: Any, chosen: Any, other: Any) -> Any:
    both = context.unify_types(chosen, other)
    return _typed(both, (types.boolean, both, both), lambda b, _, *values: b.select(*values))


@intrinsic
def accumulate(_: Any, total: Any, term: Any) -> Any:
    """The one addition that may be reordered, so that sums vectorise while other rounding stays as written."""
    return _typed(total, (total, total), lambda b, _, *terms: b.fadd(*terms, flags=("reassoc", "nsz", "contract")))


@intrinsic
def horner(_: Any, x: Any, coefficients: Any) -> Any:
    """A polynomial, highest coefficient first. It is unrolled here: an inner loop would stop vectors."""

    def build(builder: Any, to: Any, value: Any, packed: Any) -> Any:
        result, *rest = cgutils.unpack_tuple(builder, packed)
        for coefficient in rest:
            result = builder.fadd(builder.fmul(result, value), coefficient)
        return result

    return _typed(x, (x, coefficients), build)


@intrinsic
def floor(_: Any, value: Any) -> Any:
    return _typed(value, (value,), lambda b, to, x: _call(b, f"llvm.floor.f{value.bitwidth}", to, x))


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    return _typed(_INTEGER_OF[value], (value,), lambda b, to, x: b.bitcast(x, to))


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return _typed(_FLOAT_OF[bits], (bits,), lambda b, to, x: b.bitcast(x, to))


def _flip_negatives(builder: Any, bits: Any) -> Any:
    sign = builder.ashr(bits, bits.type(bits.type.width - 1))
    return builder.xor(bits, builder.lshr(sign, bits.type(1)))


@intrinsic
def order_key(_: Any, value: Any) -> Any:
    """An integer that sorts as the float does: a maximum of integers vectorises, and one of floats does not."""
    return _typed(_INTEGER_OF[value], (value,), lambda b, to, x: _flip_negatives(b, b.bitcast(x, to)))


@intrinsic
def from_order_key(_: Any, key: Any) -> Any:
    return _typed(_FLOAT_OF[key], (key,), lambda b, to, x: b.bitcast(_flip_negatives(b, x), to))


@intrinsic
def from_float16(_: Any, bits: Any) -> Any:
    return _typed(types.float32, (types.uint16,), lambda b, to, x: b.fpext(b.bitcast(x, ir.HalfType()), to))


@intrinsic
def to_float16(_: Any, value: Any) -> Any:
    return _typed(types.uint16, (types.float32,), lambda b, to, x: b.bitcast(b.fptrunc(x, ir.HalfType()), to))


@intrinsic
def prefetch(_: Any, memory: Any, index: Any) -> Any:
    """Starts loading the cache line of `memory[index]`. It never faults, wherever that is."""

    def build(builder: Any, to: Any, start: Any, position: Any) -> Any:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        address = builder.bitcast(builder.gep(start, [position]), _BYTES)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)
        return to(None)

    return _typed(types.none, (memory, types.intp), build)


def _outputs_scope(builder: Any) -> Any:
    add = builder.module.add_metadata
    return add([add(["outputs", add(["dmmc"])])])


@intrinsic
def gather(_: Any, memory: Any, index: Any) -> Any:
    """`memory[index]`, with the promise that `put` never writes there. LLVM cannot test that, and vectors need it."""

    def build(builder: Any, to: Any, start: Any, position: Any) -> Any:
        value = builder.load(builder.gep(start, [position]))
        value.set_metadata("noalias", _outputs_scope(builder))
        return value

    return _typed(memory.dtype, (memory, types.intp), build)


@intrinsic
def put(_: Any, memory: Any, index: Any, value: Any) -> Any:
    def build(builder: Any, to: Any, start: Any, position: Any, number: Any) -> Any:
        builder.store(number, builder.gep(start, [position])).set_metadata("alias.scope", _outputs_scope(builder))
        return to(None)

    return _typed(types.none, (memory, types.intp, memory.dtype), build)
