"""The simulator's device array: like CuPy's, but it raises where a GPU would fail or stall."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from psbench_kernels import Array


class HostAccessError(TypeError):
    """Host and device memory met without an explicit copy."""


class UnsynchronisedError(RuntimeError):
    """Memory was used while the device might still have been working on it."""


@dataclass
class Stream:
    """What has been asked of the simulated device. Tests read the counts."""

    launches: int = 0  # of kernels
    operations: int = 0  # on arrays, and copies to the device
    synchronisations: int = 0  # times that the host waited, blocking copies included
    busy: bool = False  # whether work was issued since the last `device.synchronize()`
    uploads: list[tuple[Array, bytes]] = field(default_factory=list)  # sources, and what they held
    downloads: list[tuple[Array, Array]] = field(default_factory=list)  # targets, and their bytes

    def issue(self) -> None:
        self.operations += 1
        self.busy = True

    def download(self, source: Array, target: Array) -> None:
        """Between arrays of bytes. Until the next wait, the target reads as NaN or -1."""
        self.downloads.append((target, source.copy()))
        target.fill(0xFF)
        self.busy = True

    def wait(self) -> None:
        self.synchronisations += 1
        downloads, self.downloads = self.downloads, []
        for target, held in downloads:
            target[:] = held
        uploads, self.uploads = self.uploads, []
        if any(source.tobytes() != held for source, held in uploads):
            raise UnsynchronisedError(
                "A host array changed while it was being copied to the device. "
                "Call synchronize() before reusing it."
            )


stream = Stream()


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a NumPy function into an operation that takes and gives device arrays."""

    def operation(*args: Any, **options: Any) -> Any:
        result = function(*_unwrap(args), **{k: _unwrap(v) for k, v in options.items()})
        stream.issue()
        if (out := options.get("out")) is not None:
            return out[0] if isinstance(out, tuple) else out
        # As in CuPy, a single number is an array too.
        return None if result is None else DeviceArray(np.asarray(result))

    return operation


def _unwrap(value: Any) -> Any:
    if isinstance(value, DeviceArray):
        return value.memory
    if isinstance(value, np.ndarray):
        raise HostAccessError("A NumPy array met a device array. Copy it with to_device().")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value


def _view_or_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that gives the device work only when it has to copy."""

    def call(self: "DeviceArray", *args: Any) -> "DeviceArray":
        result = np.asarray(method(self.memory, *_unwrap(args)))
        if result.size and not np.may_share_memory(result, self.memory):
            stream.issue()
        return DeviceArray(result)

    return call


def _select(memory: Array, index: Any) -> Array:
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, np.ndarray) and part.dtype == bool for part in parts):
        raise HostAccessError("A boolean mask makes the host wait for the size of the result.")
    # With an ellipsis, NumPy gives a view even of a single element.
    return memory[parts if any(part is ... for part in parts) else (*parts, ...)]


def _metadata(name: str) -> Any:
    return property(lambda self: getattr(self.memory, name))


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, memory: Array) -> None:
        self.memory = memory  # for the simulator alone

    dtype, shape, strides, ndim = map(_metadata, ("dtype", "shape", "strides", "ndim"))
    size, itemsize, nbytes, flags = map(_metadata, ("size", "itemsize", "nbytes", "flags"))

    __getitem__ = _view_or_copy(_select)
    reshape = _view_or_copy(np.ndarray.reshape)
    ravel = _view_or_copy(np.ndarray.ravel)
    view = _view_or_copy(np.ndarray.view)
    transpose = _view_or_copy(np.ndarray.transpose)
    T = property(transpose)

    astype = on_device(np.ndarray.astype)
    copy = on_device(np.ndarray.copy)
    dot = on_device(np.ndarray.dot)
    fill = on_device(np.ndarray.fill)
    max = on_device(np.ndarray.max)
    mean = on_device(np.ndarray.mean)
    min = on_device(np.ndarray.min)
    sum = on_device(np.ndarray.sum)

    def __len__(self) -> int:
        return len(self.memory)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, tuple | list):
            raise HostAccessError("A sequence was assigned to a device array. Use to_device().")
        self.memory[_unwrap(index)] = _unwrap(value)
        stream.issue()

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return on_device(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        from psbench_kernels.cuda import standin_xp  # it imports this module

        if not hasattr(standin_xp, function.__name__):
            return NotImplemented
        return getattr(standin_xp, function.__name__)(*args, **options)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise HostAccessError("The host read a device array. Copy it with to_host().")

    __array__ = __buffer__ = __iter__ = item = tolist = _refuse
    __bool__ = __complex__ = __float__ = __index__ = __int__ = _refuse
