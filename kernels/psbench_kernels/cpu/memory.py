"""Raw pointers, prefetching and atomics for kernels, as portable LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from psbench_kernels.cpu.jit import inlined

AHEAD = 32  # how many keys ahead to prefetch: about one memory latency of work
_CACHE_LINE_BYTES = 64


@intrinsic
def address(typing: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`. Indexing it skips Numba's test for negative indices."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = context.make_array(array)(context, builder, args[0])
        position = context.cast(builder, args[1], index, types.intp)
        offset = builder.mul(position, builder.extract_value(fields.strides, 0))
        start = builder.bitcast(fields.data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [offset]), fields.data.type)

    return types.CPointer(array.dtype)(array, index), generate


@intrinsic
def advance(typing: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep, data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(
            function, [builder.bitcast(args[0], cgutils.voidptr_t), for_reading, keep, data]
        )

    return types.void(pointer), generate


@intrinsic
def _per_line(typing: Any, pointer: Any) -> Any:
    """A constant. With an array's `itemsize`, each row would cost a division."""
    count = _CACHE_LINE_BYTES * 8 // pointer.dtype.bitwidth
    return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, count)


@inlined
def prefetch_row(rows: Any, number: int, columns: int) -> None:
    """Prefetch a row's first cache lines. The processor follows a longer row by itself."""
    row = address(rows, number)
    prefetch(row)
    if columns > 2:
        prefetch(advance(row, min(_per_line(row), columns - 1)))
        prefetch(advance(row, min(2 * _per_line(row), columns - 1)))


@intrinsic
def load_acquire(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return pointer.dtype(pointer), generate


@intrinsic
def store_release(typing: Any, pointer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, pointer.dtype), generate


@intrinsic
def fetch_add(typing: Any, pointer: Any, amount: Any) -> Any:
    """Add atomically; returns the value before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "seq_cst")

    return pointer.dtype(pointer, pointer.dtype), generate


@intrinsic
def swap_if(typing: Any, pointer: Any, expected: Any, new: Any) -> Any:
    """Compare and swap; returns whether it swapped."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst", "seq_cst"), 1)

    return types.boolean(pointer, pointer.dtype, pointer.dtype), generate


@intrinsic
def yield_core(typing: Any) -> Any:
    """Let another thread run, if one is waiting for this core."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(cgutils.int32_t, [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.void(), generate
