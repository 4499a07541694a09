"""The order of a loop's batches, which all workers must have alike.

Batches are drawn with the first worker's random numbers, apart from those that the model draws.
"""

import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

_LOOKED_AT = 16  # items of a long list


class Generator(NamedTuple):
    """A source of random numbers. Its states can be compared and stored."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def generators(of_torch: Iterable[Any] = ()) -> list[Generator]:
    """The global ones, and then these."""

    def numpys() -> tuple[Any, ...]:
        name, keys, *rest = np.random.get_state()  # noqa: NPY002
        return name, keys.tobytes(), *rest  # type: ignore[attr-defined]

    def set_numpys(state: Any) -> None:
        name, keys, place, has_normal, normal = state
        keys = np.frombuffer(keys, np.uint32)
        np.random.set_state((name, keys, place, has_normal, normal))  # noqa: NPY002

    def torchs(own: Any) -> Generator:
        return Generator(
            lambda: own.get_state().numpy().tobytes(),
            lambda state: own.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )

    torch: Any = sys.modules.get("torch")
    more = map(torchs, [torch.default_generator, *of_torch] if torch else [])
    return [Generator(random.getstate, random.setstate), Generator(numpys, set_numpys), *more]


class GlobalStates:
    """This worker's, also on its GPU."""

    @staticmethod
    def get() -> list[Any]:
        return [own.get() for own in GlobalStates._all()]

    @staticmethod
    def set(states: Sequence[Any]) -> None:
        for own, state in zip(GlobalStates._all(), states, strict=False):
            own.set(state)

    @staticmethod
    def _all() -> list[Generator]:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        on_gpu = cuda and cuda.is_initialized()
        return generators(
            [cuda.default_generators[cuda.current_device()]] if cuda and on_gpu else []
        )


class Order:
    def __init__(self, own: Sequence[Generator], states: Sequence[Any]) -> None:
        self._generators, self._states = own[: len(states)], list(states)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """A generator that nothing else has drawn from goes on from here, as in one process."""
        aside = []
        for generator, state in zip(self._generators, self._states, strict=False):
            if (own := generator.get()) != state:
                aside.append((generator, own))
                generator.set(state)
        try:
            yield
        finally:
            self._states = [generator.get() for generator in self._generators]
            for generator, own in aside:
                generator.set(own)


def fingerprint(item: Any) -> int:
    """Of the numbers and text in it."""
    if isinstance(item, str | bytes | int | float):
        return zlib.crc32(repr(item).encode())
    if isinstance(item, Mapping):
        item = [item[key] for key in sorted(item, key=str)]
    if isinstance(item, list | tuple | range):
        some = item[:: len(item) // _LOOKED_AT + 1]
        return zlib.crc32(repr([len(item), *map(fingerprint, some)]).encode())
    if hasattr(item, "detach"):
        item = item.detach().to_dense().cpu().reshape(-1)
        item = (item.float() if item.is_floating_point() else item).numpy()
    if hasattr(item, "__array__") and not hasattr(item, "__cuda_array_interface__"):
        array = np.asarray(item)
        return fingerprint(array.tolist()) if array.dtype.hasobject else zlib.crc32(array.tobytes())
    if isinstance(text := getattr(item, "text", None), str):  # as spaCy's examples have
        return fingerprint(text)
    fields = getattr(item, "__dict__", {}).values()
    return fingerprint([own for own in fields if hasattr(own, "__array__") or type(own) is dict])
