"""Gradients and rows in fewer bytes.

A codec turns a float32 array into a payload of bytes, and back. It works where both lie, on the
host or on a GPU, and the payload is the same in either place.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from psbench.config import choose
from psbench.errors import InputError
from psbench.importing import Lazy
from psbench_kernels import Array
from psbench_kernels.reference.compression import SCRATCH, is_listed

_cpu, _cuda = Lazy("psbench_kernels.cpu"), Lazy("psbench_kernels.cuda")
_device = Lazy("psbench_kernels.cuda.device")


def _kernels_for(array: Array) -> Lazy:
    return _cpu if isinstance(array, np.ndarray) else _cuda


def _scratch_beside(array: Array) -> Array:
    """A new one each time, since two threads may use a codec at once."""
    return (np if isinstance(array, np.ndarray) else _device.xp).empty(SCRATCH, np.int64)


class Codec(ABC):
    """The first `counts` columns of a two-axis array are counts, and travel exactly."""

    precision = 0.0  # the most by which a value is rounded, as a share of itself
    _header_bytes, _most_value_bits = 0, 16

    def __init__(self, counts: int = 0) -> None:
        self._counts = counts

    def most_bytes(self, array: Array) -> int:
        head, values = self._layout(array)
        return head + self._header_bytes + math.ceil(values * self._most_value_bits / 8)

    def size_field(self, array: Array, payload: Array) -> Array:
        """The part of an array's payload on which its size depends. It may be empty."""
        return payload[:0]

    def filled_bytes(self, array: Array, size_field: Array) -> int:
        """The size of an array's payload. That field must be on the host, unless it is empty."""
        return self.most_bytes(array)

    def encode(self, array: Array, payload: Array) -> None:
        """`payload` (uint8) has room for `most_bytes`."""
        head, _ = self._layout(array)
        if head:
            payload[:head].view(np.float32).reshape(-1, self._counts)[:] = array[:, : self._counts]
        self._encode(array[..., self._counts :].ravel(), payload[head:])

    def decode(self, payload: Array, out: Array) -> None:
        head, _ = self._layout(out)
        values = out[..., self._counts :].ravel()  # a copy only if there are counts
        self._decode(payload[head:], values)
        if head:
            out[:, : self._counts] = payload[:head].view(np.float32).reshape(len(out), -1)
            out[:, self._counts :] = values.reshape(len(out), -1)

    def _layout(self, array: Array) -> tuple[int, int]:
        """The bytes of its counts, which come first, and how many other values it has."""
        exact = len(array) * self._counts
        return 4 * exact, array.size - exact

    @abstractmethod
    def _encode(self, values: Array, payload: Array) -> None: ...

    @abstractmethod
    def _decode(self, payload: Array, out: Array) -> None: ...


class Fp16(Codec):
    """Each message is scaled to fit, since mean gradients lie below what fp16 can hold."""

    precision = 2**-11
    _header_bytes = 4

    def _encode(self, values: Array, payload: Array) -> None:
        _kernels_for(values).encode_fp16(values, _scratch_beside(values), payload)

    def _decode(self, payload: Array, out: Array) -> None:
        _kernels_for(out).decode_fp16(payload, out)


class Bf16(Codec):
    precision = 2**-8

    def _encode(self, values: Array, payload: Array) -> None:
        _kernels_for(values).encode_bf16(values, payload)

    def _decode(self, payload: Array, out: Array) -> None:
        _kernels_for(out).decode_bf16(payload, out)


class NonZeros(Codec):
    """Lossless: how many values are not zero, those values, and their positions or a bitmap."""

    _header_bytes, _most_value_bits = 8, 32 + 1

    def size_field(self, array: Array, payload: Array) -> Array:
        head, _ = self._layout(array)
        return payload[head : head + self._header_bytes]

    def filled_bytes(self, array: Array, size_field: Array) -> int:
        (head, values), count = self._layout(array), int(size_field.view(np.int64)[0])
        where_bytes = 4 * count if is_listed(count, values) else math.ceil(values / 8)
        return head + self._header_bytes + 4 * count + where_bytes

    def _encode(self, values: Array, payload: Array) -> None:
        _kernels_for(values).encode_nonzeros(values, _scratch_beside(values), payload)

    def _decode(self, payload: Array, out: Array) -> None:
        _kernels_for(out).decode_nonzeros(payload, _scratch_beside(out), out)


CODECS: dict[str, type[Codec]] = {"fp16": Fp16, "bf16": Bf16, "topk": NonZeros}


class Codecs(NamedTuple):
    """By table, for what is compressed."""

    grads: Mapping[str, Codec] = {}
    rows: Mapping[str, Codec] = {}  # of training pulls; all others get what the tables hold


def rounds_rows(text: str | None) -> bool:
    return (text or "").endswith(":rows")


def compression(text: str | None) -> tuple[str | None, float | None]:
    """The method, and for top-k the share that is sent."""
    if text is None:
        return None, None
    method, colon, share = text.partition(":")
    method = choose("compression", method, CODECS)
    if method != "topk" and (not colon or share == "rows"):
        return method, None
    is_share = re.fullmatch(r"\d*\.?\d+(e-\d+)?", share) and 0 < float(share) <= 1
    if method != "topk" or not is_share:
        raise InputError(
            f"--compress {text} must be fp16, bf16, fp16:rows, bf16:rows, or topk:R with R above 0 "
            "and up to 1."
        )
    return method, float(share)
