"""float32 to and from the two 16-bit formats, held as uint16. Arrays are flat and contiguous."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel


@intrinsic
def _half_bits(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


@intrinsic
def _half_value(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@kernel
def to_fp16(values: Array, scale: float, out: Array) -> None:
    for i in range(len(values)):
        out[i] = _half_bits(values[i] * np.float32(scale))


@kernel
def from_fp16(halves: Array, scale: float, out: Array) -> None:
    for i in range(len(halves)):
        out[i] = _half_value(halves[i]) * np.float32(scale)


@kernel
def to_bf16(bits: Array, out: Array) -> None:
    """From float32s viewed as uint32, rounding to nearest and ties to even."""
    for i in range(len(bits)):
        word = np.int64(bits[i])
        is_nan = word & 0x7FFFFFFF > 0x7F800000  # rounding could make it infinite, or zero
        out[i] = 0x7FC0 if is_nan else (word + 0x7FFF + ((word >> 16) & 1)) >> 16


@kernel
def from_bf16(halves: Array, bits: Array) -> None:
    for i in range(len(halves)):
        bits[i] = np.uint32(halves[i]) << 16
