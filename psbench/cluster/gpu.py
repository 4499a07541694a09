"""Whether this rank has a GPU and can use it, and if it cannot, the cause and the remedy."""

import ctypes
import importlib
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from psbench import machine
from psbench.errors import PsbenchError, gist

_STUB_LIBRARY, _NO_DEVICE = 34, 100  # the driver's codes
_ONES, _BIASES = [[1, 1], [1, 1]], [[1, 2], [5, 7]]


class GpuError(PsbenchError):
    """Its text is a cause and a remedy, without the last full stop."""


class Driver(NamedTuple):
    """What NVIDIA's own library says, so it does not depend on any Python package."""

    has_gpu: bool = False
    cuda: int = 0  # the newest major version that it supports
    failure: str | None = None  # a cause and a remedy


def ask_driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _without_library("is not found")
    if (code := library.cuInit(0)) == _STUB_LIBRARY:
        return _without_library("is only the toolkit's stub")
    if code == _NO_DEVICE:
        return Driver()
    if code:
        text = ctypes.c_char_p()
        library.cuGetErrorString(code, ctypes.pointer(text))
        cause = text.value.decode() if text.value else f"error {code}"
        return Driver(
            has_gpu=True,
            failure=f"the NVIDIA driver does not start ({cause}). Check nvidia-smi, and reboot if "
            "the driver was updated",
        )
    count, version = ctypes.c_int(), ctypes.c_int()
    library.cuDeviceGetCount(ctypes.pointer(count))
    library.cuDriverGetVersion(ctypes.pointer(version))
    return Driver(count.value > 0, version.value // 1000)


def _without_library(fault: str) -> Driver:
    if not machine.has_nvidia_device():
        return Driver()
    return Driver(
        has_gpu=True,
        failure=f"libcuda.so.1 {fault}. Put the NVIDIA driver's folder first in LD_LIBRARY_PATH",
    )


def take_gpu(driver: Driver, place: int, share: bool, chosen: int | None) -> int | None:
    """Start to use the GPU of a machine's `place`-th rank, if it gets one. Returns its number."""
    if not is_simulated() and driver.failure:
        raise GpuError(driver.failure)
    if not is_simulated() and not driver.has_gpu:
        raise GpuError("CUDA sees no device. Check nvidia-smi, the driver and CUDA_VISIBLE_DEVICES")
    try:
        if not is_simulated():  # unlike the kernels' count, this says why it finds none
            importlib.import_module("cupy").cuda.runtime.getDeviceCount()
        device = gpu_device()
        number = gpu_for(place, device.device_count(), share) if chosen is None else chosen
        if number is not None:
            device.use_device(number)
            _compute()
    except Exception as error:  # libraries that do not fit each other raise all kinds
        raise GpuError(_explained(error, driver)) from error
    return number


def gpu_for(place: int, gpus: int, share: bool) -> int | None:
    """The GPU of a machine's `place`-th rank. Ranks share only if asked to, or if there is one."""
    return place % gpus if place < gpus or gpus == 1 or share else None


def gpu_device() -> ModuleType:
    """The module that drives GPUs. It takes a second to import."""
    return importlib.import_module("psbench_kernels.cuda.device")


def is_simulated() -> bool:
    import numba  # Commands that train nothing do not pay for it.

    return bool(numba.config.ENABLE_CUDASIM)


def _compute() -> None:
    """CuPy's compiler, cuBLAS and Numba's compiler are each loaded only when first used."""
    from psbench.tables.gpu import GpuBackend

    if not hasattr(np, "row_stack"):  # a cached kernel would hide that none can be compiled
        importlib.import_module("numba.cuda.np.arrayobj")
    backend = GpuBackend()
    ones = backend.xp.ones((2, 2), np.float32)
    backend.kernels.bias_relu(backend.matmul(ones, ones, ones + ones), ones[0])
    backend.synchronize()


def replays_right() -> bool:
    """Try a graph as a step has it: a recorded product, then a kernel whose arguments change."""
    from psbench.tables.gpu import GpuBackend
    from psbench_kernels.cuda import graphs

    backend, recording = GpuBackend(), graphs.Recording()
    ones, biases = (backend.to_device(np.array(own, np.float32)) for own in (_ONES, _BIASES))
    multiply = partial(backend.matmul, ones, ones, ones.copy())
    product, seen = multiply(), []
    for row in range(len(_BIASES)):
        with backend.graph():
            graphs.this_thread.queue.replay(recording, multiply)
            backend.kernels.bias_relu(product, biases[row])
        seen.append((backend.to_host(product)[0] - len(_ONES)).tolist())
    return seen == _BIASES


def _explained(error: BaseException, driver: Driver) -> str:
    while error.__cause__:  # CuPy wraps the real error in a page of advice
        error = error.__cause__
    extra = f"cuda{min(driver.cuda, 13)}" if driver.cuda else "cuda-sim"
    remedy = f"Install psbench's extra {extra}"
    if 0 < driver.cuda < 12:
        return f"the NVIDIA driver supports only CUDA {driver.cuda}. Update it, to CUDA 12 or later"
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed. {remedy}"
    if isinstance(error, AttributeError) and "numpy" in str(error):
        return f'numba-cuda cannot use NumPy {np.__version__}. Run pip install "numpy<2.5"'
    if any(sign in str(error) for sign in ("DevicesUnavailable", "ut of memory")):
        return f"it is full or taken ({gist(error)}). See in nvidia-smi who has it"
    return f"CUDA's libraries fail ({gist(error)}). {remedy}, whose versions fit each other"
