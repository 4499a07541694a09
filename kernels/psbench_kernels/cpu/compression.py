"""Gradients in fewer bytes. Numba has no 16-bit floats on CPUs, so they are held as uint16."""

import functools
import platform
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel
from psbench_kernels.reference import compression as reference
from psbench_kernels.reference.compression import fp16_shift, is_listed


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


@functools.cache
def _converts_halves() -> bool:
    """Without an instruction for it, LLVM calls a library that Numba has not linked."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    features = numba.config.CPU_FEATURES  # the user's choice, or else None
    if features is None and numba.config.ENABLE_AVX and platform.machine() == "x86_64":
        features = binding.get_host_cpu_features().flatten()
    return "+f16c" in (features or "").split(",")


def encode_fp16(values: Array, scratch: Array, payload: Array) -> None:
    if not _converts_halves():
        reference.encode_fp16(values, scratch, payload)
        return
    payload[:4].view(np.int32)[0] = shift = fp16_shift(values)
    _to_fp16(values, 2.0**shift, payload[4 : 4 + 2 * len(values)].view(np.uint16))


@kernel
def _to_fp16(values: Array, scale: float, out: Array) -> None:
    for i in range(len(values)):
        out[i] = _half_bits(values[i] * np.float32(scale))


def decode_fp16(payload: Array, out: Array) -> None:
    if not _converts_halves():
        reference.decode_fp16(payload, out)
        return
    shift = int(payload[:4].view(np.int32)[0])
    _from_fp16(payload[4 : 4 + 2 * len(out)].view(np.uint16), 2.0**-shift, out)


@kernel
def _from_fp16(halves: Array, scale: float, out: Array) -> None:
    for i in range(len(halves)):
        out[i] = _half_value(halves[i]) * np.float32(scale)


def encode_bf16(values: Array, payload: Array) -> None:
    _to_bf16(values.view(np.uint32), payload[: 2 * len(values)].view(np.uint16))


@kernel
def _to_bf16(bits: Array, out: Array) -> None:
    for i in range(len(bits)):
        word = np.int64(bits[i])
        is_nan = word & 0x7FFFFFFF > 0x7F800000  # rounding could make it infinite, or zero
        out[i] = 0x7FC0 if is_nan else (word + 0x7FFF + ((word >> 16) & 1)) >> 16


def decode_bf16(payload: Array, out: Array) -> None:
    _from_bf16(payload[: 2 * len(out)].view(np.uint16), out.view(np.uint32))


@kernel
def _from_bf16(halves: Array, bits: Array) -> None:
    for i in range(len(halves)):
        bits[i] = np.uint32(halves[i]) << 16


def encode_nonzeros(values: Array, scratch: Array, payload: Array) -> None:
    marks = values != 0
    payload[:8].view(np.int64)[0] = count = int(np.count_nonzero(marks))
    kept, where = payload[8 : 8 + 4 * count].view(np.float32), payload[8 + 4 * count :]
    if is_listed(count, len(values)):
        positions = np.flatnonzero(marks)
        kept[:], where[: 4 * count].view(np.uint32)[:] = values[positions], positions
    else:
        _pack(values, kept)
        where[: (len(values) + 7) // 8] = np.packbits(marks)


@kernel
def _pack(values: Array, kept: Array) -> None:
    i = at = np.uint64(0)
    while at < len(kept):  # without a branch on the value: the next one overwrites a zero
        kept[at] = values[i]
        at += np.uint64(values[i] != 0)
        i += np.uint64(1)


def decode_nonzeros(payload: Array, scratch: Array, out: Array) -> None:
    count = int(payload[:8].view(np.int64)[0])
    kept, where = payload[8 : 8 + 4 * count].view(np.float32), payload[8 + 4 * count :]
    out.fill(0)
    if is_listed(count, len(out)):
        out[where[: 4 * count].view(np.uint32)] = kept
    else:
        out[np.flatnonzero(np.unpackbits(where, count=len(out)).view(bool))] = kept


def keep_largest(grads: Array, held: Array, count: int, sizes: Array, scratch: Array) -> None:
    _add_to_held(grads, held, sizes.view(np.float32).reshape(grads.shape))
    sizes.partition(len(sizes) - count)  # the bits of sizes have their order, with NaN last
    _split_held(grads, held, sizes.view(np.float32)[len(sizes) - count])


@kernel
def _add_to_held(grads: Array, held: Array, sizes: Array) -> None:
    for i in range(grads.shape[0]):
        for column in range(grads.shape[1]):
            held[i, column] = total = held[i, column] + grads[i, column]
            sizes[i, column] = abs(total)


@kernel
def _split_held(grads: Array, held: Array, least: np.float32) -> None:
    for i in range(grads.shape[0]):
        for column in range(grads.shape[1]):
            total = held[i, column]
            waits = abs(total) < least
            grads[i, column] = np.float32(0) if waits else total
            held[i, column] = total if waits else np.float32(0)
