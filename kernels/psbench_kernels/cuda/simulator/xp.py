"""A part of CuPy that raises where a GPU would fail or stall, and counts the work it is given."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from psbench_kernels import Array
from psbench_kernels.cuda.simulator.stream import stream


class HostAccessError(TypeError):
    """Host and device memory met without an explicit copy."""


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a NumPy function into an operation that takes and gives device arrays."""

    def operation(*args: Any, **options: Any) -> Any:
        work = partial(function, *_unwrap(args), **{k: _unwrap(v) for k, v in options.items()})
        if (out := options.get("out")) is None:
            return _new_array(work)
        stream.operations += stream.submit(work)
        return out[0] if isinstance(out, tuple) else out

    return operation


def in_place(function: Callable[..., Any]) -> Callable[..., None]:
    def operation(*args: Any) -> None:
        stream.operations += stream.submit(partial(function, *_unwrap(args)))

    return operation


def _new_array(work: Callable[[], Any]) -> "DeviceArray":
    """As in CuPy, a single number is an array too. A replay fills the same memory again."""
    with np.errstate(all="ignore"):  # what is captured may see memory that is not yet written
        memory = np.asarray(work())
    refill = lambda: np.copyto(memory, work())  # noqa: E731
    stream.operations += stream.submit(refill if stream.capture is not None else lambda: None)
    return DeviceArray(memory)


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
        work = partial(method, self.memory, *_unwrap(args))
        result = np.asarray(work())
        if result.size and not np.may_share_memory(result, self.memory):
            return _new_array(work)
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
    fill = in_place(np.ndarray.fill)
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
        in_place(np.ndarray.__setitem__)(self, index, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        wrapper = in_place if method == "at" else on_device
        return wrapper(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in globals():
            return NotImplemented
        return globals()[function.__name__](*args, **options)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise HostAccessError("The host read a device array. Copy it with to_host().")

    __array__ = __buffer__ = __iter__ = item = tolist = _refuse
    __bool__ = __complex__ = __float__ = __index__ = __int__ = _refuse


ndarray = DeviceArray
float16, float32, float64 = np.float16, np.float32, np.float64
int32, int64, uint8, uint16, uint64 = np.int32, np.int64, np.uint8, np.uint16, np.uint64

arange = on_device(np.arange)
full = on_device(np.full)
ones = on_device(np.ones)
zeros = on_device(np.zeros)
zeros_like = on_device(np.zeros_like)

broadcast_to = _view_or_copy(np.broadcast_to)
ascontiguousarray = on_device(np.ascontiguousarray)
concatenate = on_device(np.concatenate)
copyto = in_place(np.copyto)
take = on_device(np.take)

abs = on_device(np.abs)
add = on_device(np.add)
clip = on_device(np.clip)
divide = on_device(np.divide)
exp = on_device(np.exp)
greater = on_device(np.greater)
log = on_device(np.log)
log1p = on_device(np.log1p)
logaddexp = on_device(np.logaddexp)
maximum = on_device(np.maximum)
minimum = on_device(np.minimum)
multiply = on_device(np.multiply)
negative = on_device(np.negative)
sqrt = on_device(np.sqrt)
subtract = on_device(np.subtract)
tanh = on_device(np.tanh)

cumsum = on_device(np.cumsum)
dot = on_device(np.dot)
searchsorted = on_device(np.searchsorted)
sum = on_device(np.sum)


def matmul(first: DeviceArray, second: DeviceArray, out: DeviceArray) -> DeviceArray:
    """Stands for `cuda.blas.matmul`."""
    stream.products += stream.submit(partial(np.matmul, *_unwrap((first, second, out))))
    return out


def empty(shape: int | tuple[int, ...], dtype: Any = float) -> DeviceArray:
    """Allocating gives the device no work. The array holds NaN or a large number, never zeros."""
    memory = np.empty(shape, dtype)
    memory.fill(np.nan if memory.dtype.kind == "f" else 77)
    return DeviceArray(memory)


def empty_like(array: DeviceArray, dtype: Any = None, shape: Any = None) -> DeviceArray:
    return empty(array.shape if shape is None else shape, dtype or array.dtype)
