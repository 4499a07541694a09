"""The simulator's array module: a part of CuPy, none of which makes the host wait."""

from typing import Any

import numpy as np

from psbench_kernels.cuda.standin import DeviceArray, on_device

ndarray = DeviceArray
float16, float32, float64 = np.float16, np.float32, np.float64
int32, int64, uint8, uint16, uint64 = np.int32, np.int64, np.uint8, np.uint16, np.uint64

arange = on_device(np.arange)
full = on_device(np.full)
ones = on_device(np.ones)
zeros = on_device(np.zeros)
zeros_like = on_device(np.zeros_like)

ascontiguousarray = on_device(np.ascontiguousarray)
concatenate = on_device(np.concatenate)
copyto = on_device(np.copyto)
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
matmul = on_device(np.matmul)
sum = on_device(np.sum)


def empty(shape: int | tuple[int, ...], dtype: Any = float) -> DeviceArray:
    """Allocating gives the device no work. The array holds NaN or a large number, never zeros."""
    memory = np.empty(shape, dtype)
    memory.fill(np.nan if memory.dtype.kind == "f" else 77)
    return DeviceArray(memory)


def empty_like(array: DeviceArray) -> DeviceArray:
    return empty(array.shape, array.dtype)
