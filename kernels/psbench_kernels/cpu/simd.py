"""Explicit vectors for Numba.

LLVM's vectoriser wants 32 floats a pass, so it leaves a row of 16 or 17 scalar. Here a pointer
indexed by a `Span` gives a `Vector`, which has the arithmetic of a float. Scalars that meet a
vector take its precision. LLVM maps vectors to whatever registers the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from psbench_kernels.cpu.jit import inlined

LANES, _HALF = 16, 8


class Span(types.Type):  # type: ignore[misc]
    """A position, and the `lanes - 1` that follow it."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Span({lanes})")


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


register_model(Span)(lambda manager, span: models.PrimitiveModel(manager, span, ir.IntType(64)))
register_model(Vector)(
    lambda manager, vector: models.PrimitiveModel(
        manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes)
    )
)


def across_row(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(at, *args)` into `run(width, *args)`, which covers every position of a row."""
    compiled = inlined(body)

    def run(width: int, *args: Any) -> None:
        # Usual widths take no loop at all: LLVM unrolls each, at a cost that a short row feels.
        at = width - width % LANES
        if at == LANES:
            compiled(span(0, LANES), *args)
        elif at:
            for start in range(0, at, LANES):
                compiled(span(start, LANES), *args)
        if width - at >= _HALF:
            compiled(span(at, _HALF), *args)
            at += _HALF
        if width - at == 1:
            compiled(span(at, 1), *args)
        elif width > at:
            for position in range(at, width):
                compiled(span(position, 1), *args)

    # Closures of one name would share a symbol, and the linker would keep only the first.
    run.__qualname__ = f"across_row.{body.__module__}.{body.__name__}"
    return inlined(run)


@intrinsic(prefer_literal=True)
def span(typing: Any, position: Any, lanes: Any) -> Any:
    return Span(lanes.literal_value)(types.int64, lanes), lambda c, b, signature, args: args[0]


@intrinsic
def span_like(typing: Any, lanes: Any) -> Any:
    """From position 0, as long as a tuple. Its length is part of its type, so it is a constant."""
    return Span(len(lanes))(lanes), lambda *_: ir.IntType(64)(0)


@intrinsic
def zeros(typing: Any, pointer: Any, at: Any) -> Any:
    """A vector like `pointer[at]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return Vector(pointer.dtype, at.lanes)(pointer, at), generate


@intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """`vector * factor + addend`, in one instruction where the processor has it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = _as_vector(context, builder, args[1], factor, vector)
        return _call(builder, "fmuladd", args[0], factors, args[2])

    return vector(vector, factor, addend), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector's lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = context.get_constant(vector.dtype, -0.0)
        return _call(builder, "vector.reduce.fadd", zero, args[0], fastmath=("reassoc",))

    return vector.dtype(vector), generate


def _call(builder: Any, name: str, *args: Any, **flags: Any) -> Any:
    vector = args[-1].type
    kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, kind, full_name)
    return builder.call(function, args, **flags)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, vector.dtype)
    blank = context.get_value_type(vector)(None)
    first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, vector.lanes)(None))


def _elementwise(function: Any, emit: Callable[..., Any], *operands: tuple[Any, ...]) -> None:
    """Define `function` for a vector followed by these kinds of operand."""

    def result_type(first: Any, second: Any = None) -> Any:
        return first if isinstance(first, Vector) else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *p, signature.args[0]) for p in pairs))

    type_callable(function)(lambda context: result_type)
    for others in operands:
        lower_builtin(function, Vector, *others)(generate)


_BINARY: dict[tuple[Any, ...], Callable[..., Any]] = {
    (operator.add, operator.iadd): ir.IRBuilder.fadd,
    (operator.sub, operator.isub): ir.IRBuilder.fsub,
    (operator.mul,): ir.IRBuilder.fmul,
    (operator.truediv,): ir.IRBuilder.fdiv,
    (operator.eq,): lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("==", a, b), a.type),
    (min,): lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a),
    (max,): lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a),
}
for _functions, _emit in _BINARY.items():
    for _function in _functions:
        _elementwise(_function, _emit, (Vector,), (types.Number,))
_elementwise(math.sqrt, lambda builder, a: _call(builder, "sqrt", a), ())


@type_callable(operator.add)
def _type_moved_span(context: Any) -> Any:
    return lambda span, offset: span if isinstance(span, Span) else None


@lower_builtin(operator.add, Span, types.Integer)
def _move_span(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.add(*args)


@type_callable(operator.getitem)
def _type_load(context: Any) -> Any:
    return lambda pointer, at: Vector(pointer.dtype, at.lanes) if isinstance(at, Span) else None


@lower_builtin(operator.getitem, types.CPointer, Span)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    return builder.load(
        builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer()), align=4
    )


@type_callable(operator.setitem)
def _type_store(context: Any) -> Any:
    return lambda pointer, at, value: types.void if isinstance(at, Span) else None


@lower_builtin(operator.setitem, types.CPointer, Span, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pointer, at, kind = signature.args
    value = _as_vector(context, builder, args[2], kind, Vector(pointer.dtype, at.lanes))
    target = builder.bitcast(builder.gep(args[0], [args[1]]), value.type.as_pointer())
    builder.store(value, target, align=4)
