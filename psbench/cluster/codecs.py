"""Gradients in fewer bytes. A codec turns a float32 host array into a payload, and back."""

import math
import re
from abc import ABC, abstractmethod

import numpy as np

from psbench.config import choose
from psbench.errors import InputError
from psbench.importing import Lazy
from psbench_kernels import Array

halves = Lazy("psbench_kernels.cpu.halves")


class Codec(ABC):
    """The first `counts` columns of a two-axis array are counts, and travel exactly."""

    precision = 0.0  # the most by which a value is rounded, as a share of itself
    _header_bytes, _most_value_bits = 0, 16

    def __init__(self, counts: int = 0) -> None:
        self._counts = counts

    def most_bytes(self, array: Array) -> int:
        exact = len(array) * self._counts
        return 4 * exact + self._most_bytes(array.size - exact)

    def encode(self, array: Array, payload: Array) -> Array:
        """The part of `payload` (uint8) that was filled."""
        head = 4 * len(array) * self._counts
        if head:
            payload[:head].view(np.float32).reshape(-1, self._counts)[:] = array[:, : self._counts]
        return payload[: head + self._encode(array[..., self._counts :].ravel(), payload[head:])]

    def decode(self, payload: Array, out: Array) -> None:
        head = 4 * len(out) * self._counts
        values = out[..., self._counts :].ravel()  # a copy only if there are counts
        self._decode(payload[head:], values)
        if head:
            out[:, : self._counts] = payload[:head].view(np.float32).reshape(len(out), -1)
            out[:, self._counts :] = values.reshape(len(out), -1)

    def _most_bytes(self, values: int) -> int:
        return self._header_bytes + math.ceil(values * self._most_value_bits / 8)

    @abstractmethod
    def _encode(self, values: Array, payload: Array) -> int: ...

    @abstractmethod
    def _decode(self, payload: Array, out: Array) -> None: ...


class Fp16(Codec):
    """Each message is scaled to fit, since mean gradients lie below what fp16 can hold."""

    precision = 2**-11
    _header_bytes = 4

    def _encode(self, values: Array, payload: Array) -> int:
        _, exponent = math.frexp(max(values.max(initial=0), -values.min(initial=0)))
        payload[:4].view(np.int32)[0] = shift = min(15 - exponent, 126)
        halves.to_fp16(values, 2.0**shift, payload[4 : 4 + 2 * len(values)].view(np.uint16))
        return self._most_bytes(len(values))

    def _decode(self, payload: Array, out: Array) -> None:
        shift = int(payload[:4].view(np.int32)[0])
        halves.from_fp16(payload[4 : 4 + 2 * len(out)].view(np.uint16), 2.0**-shift, out)


class Bf16(Codec):
    precision = 2**-8

    def _encode(self, values: Array, payload: Array) -> int:
        halves.to_bf16(values.view(np.uint32), payload[: 2 * len(values)].view(np.uint16))
        return self._most_bytes(len(values))

    def _decode(self, payload: Array, out: Array) -> None:
        halves.from_bf16(payload[: 2 * len(out)].view(np.uint16), out.view(np.uint32))


class NonZeros(Codec):
    """Lossless: how many values are not zero, those values, and their positions or a bitmap."""

    _header_bytes, _most_value_bits = 8, 32 + 1

    def _encode(self, values: Array, payload: Array) -> int:
        kept = values != 0
        positions = np.flatnonzero(kept)
        listed = self._is_listed(len(positions), len(values))
        where = positions.astype(np.uint32) if listed else np.packbits(kept)
        count = np.array([len(positions)])
        parts = [part.view(np.uint8) for part in (count, values[positions], where)]
        return len(np.concatenate(parts, out=payload[: sum(map(len, parts))]))

    def _decode(self, payload: Array, out: Array) -> None:
        count = int(payload[:8].view(np.int64)[0])
        values, where = payload[8 : 8 + 4 * count].view(np.float32), payload[8 + 4 * count :]
        out.fill(0)
        if self._is_listed(count, len(out)):
            out[where[: 4 * count].view(np.uint32)] = values
        else:
            out[np.flatnonzero(np.unpackbits(where, count=len(out)))] = values

    @staticmethod
    def _is_listed(count: int, values: int) -> bool:
        return 32 * count < values < 2**32


CODECS: dict[str, type[Codec]] = {"fp16": Fp16, "bf16": Bf16, "topk": NonZeros}


def compression(text: str | None) -> tuple[str | None, float | None]:
    """The method, and for top-k the share that is sent."""
    if text is None:
        return None, None
    method, colon, share = text.partition(":")
    method = choose("compression", method, CODECS)
    if method != "topk" and not colon:
        return method, None
    is_share = re.fullmatch(r"\d*\.?\d+(e-\d+)?", share) and 0 < float(share) <= 1
    if method != "topk" or not is_share:
        raise InputError(
            f"--compress {text} must be fp16, bf16, or topk:R with R above 0 and up to 1."
        )
    return method, float(share)
