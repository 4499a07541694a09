"""The CUDA twins behind the interface of the others, so that one test serves all."""

import functools

import numpy as np
import pytest


def usable_device():
    """The `device` module; skips the test if there is neither a GPU nor the simulator."""
    device = pytest.importorskip("psbench_kernels.cuda.device", exc_type=ImportError)
    if not device.device_count():
        pytest.skip("needs a GPU, or NUMBA_ENABLE_CUDASIM=1")
    return device


def device_backend():
    usable_device()
    from psbench.tables.gpu import GpuBackend

    return GpuBackend()


def skewed_keys(rng, count):
    """A third is one key; the others repeat a few times each, and include 0."""
    keys = rng.integers(0, count // 4 + 1, count, np.uint64) * np.uint64(0x2545F4914F6CDD1D)
    keys[rng.random(count) < 1 / 3] = 42
    keys[::50] = 0
    return keys


class OnHostArrays:
    """Each twin, with its NumPy arguments copied to the device and back."""

    def __init__(self):
        self.device = usable_device()

    def __getattr__(self, name):
        from psbench_kernels import cuda

        twin = getattr(cuda, name)

        @functools.wraps(twin)
        def call(*args):
            moved = [self._to_device(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            twin(*moved)
            for arg, copy in zip(args, moved, strict=True):
                if isinstance(arg, np.ndarray):
                    arg[...] = self.device.to_host(copy)

        return call

    def _to_device(self, array):
        """A slice of a longer buffer; and if the array has gaps, so has the slice."""
        gap = 0 if array.flags.c_contiguous else 1
        shape = [length + gap for length in array.shape]
        shape[0] += 2
        inside = (slice(1, 1 + len(array)), *(slice(length) for length in array.shape[1:]))
        buffer = np.full(shape, 99, array.dtype)
        buffer[inside] = array
        return self.device.to_device(buffer)[inside]
