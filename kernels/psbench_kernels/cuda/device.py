"""All that a program needs from a GPU besides kernels, alike on a GPU and in the simulator.

`xp` is CuPy, or with NUMBA_ENABLE_CUDASIM=1 a stand-in, whose `stream` counts launches and waits.
"""

import importlib
import os
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda import graphs
from psbench_kernels.cuda.jit import SIMULATED as SIMULATED

if SIMULATED:
    from psbench_kernels.cuda.simulator.stream import UnsynchronisedError, stream

xp: Any = importlib.import_module("psbench_kernels.cuda.simulator.xp" if SIMULATED else "cupy")
matmul = (xp if SIMULATED else importlib.import_module("psbench_kernels.cuda.blas")).matmul


def device_count() -> int:
    """How many GPUs this process can use: 0 if there is none, or no driver fit for CuPy."""
    if SIMULATED:
        return 1
    try:
        return xp.cuda.runtime.getDeviceCount()
    except xp.cuda.runtime.CUDARuntimeError:
        return 0


def use_device(number: int) -> None:
    """Choose this thread's GPU. Call it before allocating."""
    if not 0 <= number < device_count():
        raise ValueError(f"There is no GPU {number}: this process sees {device_count()}.")
    if not SIMULATED:
        xp.cuda.Device(number).use()


def device_name() -> str:
    if SIMULATED:
        return "Numba's CUDA simulator"
    return xp.cuda.runtime.getDeviceProperties(xp.cuda.runtime.getDevice())["name"].decode()


def bus_id() -> str:
    """Tells a machine's GPUs apart, however each process numbers them."""
    return "simulated" if SIMULATED else xp.cuda.Device().pci_bus_id


def address(array: Any) -> int:
    """Of a contiguous array, for a library that queues its own work on `stream_handle()`."""
    return array.memory.ctypes.data if SIMULATED else array.data.ptr


def widened(array: Any, length: int) -> Any:
    """The same memory, as if it had this many rows. Those past its own must not be touched."""
    shape = length, *array.shape[1:]
    if SIMULATED:
        return xp.ndarray(np.lib.stride_tricks.as_strided(array.memory, shape))
    return xp.ndarray(shape, array.dtype, array.data, array.strides)


def stream_handle() -> int:
    graphs.flush()
    return 0 if SIMULATED else xp.cuda.get_current_stream().ptr


def free_bytes() -> int:
    """The memory that new arrays can take, which includes what CuPy holds for reuse."""
    if SIMULATED:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return xp.cuda.runtime.memGetInfo()[0] + xp.get_default_memory_pool().free_bytes()


def synchronize() -> None:
    """Wait for all kernels, array operations and copies issued so far."""
    graphs.flush()
    if SIMULATED:
        stream.busy = False
        stream.wait()
    else:
        xp.cuda.get_current_stream().synchronize()


def is_idle() -> bool:
    """Whether all that was issued is done. Asking until it is makes a wait that can time out."""
    graphs.flush()
    if SIMULATED:
        synchronize()
    return SIMULATED or xp.cuda.get_current_stream().done


def shared_block(nbytes: int, handle: str | None = None) -> Any:
    """New zeroed memory that this GPU's other processes can open, or with its `handle` theirs.

    The block has `handle`, `array(shape, dtype)` and `close()`, which its maker calls last.
    Raises OSError where the host does not allow it.
    """
    if SIMULATED:
        from psbench_kernels.cuda.simulator import ipc

        return ipc.SharedBlock(max(nbytes, 1), handle)
    from psbench_kernels.cuda import gpu

    return gpu.SharedBlock(nbytes, handle)


def release_unused() -> None:
    """Give the memory that CuPy holds for reuse back to the GPU's other processes."""
    if not SIMULATED:
        xp.get_default_memory_pool().free_all_blocks()


def is_device_array(array: object) -> bool:
    return isinstance(array, xp.ndarray)


def empty_pinned(nbytes: int) -> Array:
    """Bytes on the host that the device can copy directly. Slow to allocate, so reuse them."""
    if SIMULATED or nbytes == 0:
        return np.empty(nbytes, np.uint8)
    return np.ndarray(nbytes, np.uint8, xp.cuda.alloc_pinned_memory(nbytes))


def to_device(host: Array) -> Any:
    """A new contiguous device array. `host` may be changed at once."""
    # CuPy's `array` would stage it through pinned memory of the same size, and keep that.
    host = np.asarray(host, order="C")
    array = xp.empty(host.shape, host.dtype)
    copy_to_device(host, array)
    synchronize()
    return array


def to_host(array: Any) -> Array:
    """A new contiguous host array. Waits for the device."""
    _require_device_array(array)
    graphs.flush()
    if not SIMULATED:
        return array.get()
    stream.wait()
    return array.memory.copy()


def start_copy_to_host(array: Any, pinned_out: Array) -> None:
    """Between contiguous arrays of one dtype, or to uint8. It is whole after the next wait."""
    _require_same_bytes(array, pinned_out)
    graphs.flush()
    if SIMULATED:
        stream.download(_bytes(array.memory), _bytes(pinned_out))
    elif array.size:
        _bytes(array).get(out=_bytes(pinned_out), blocking=False)


def copy_to_device(host: Array, out: Any) -> None:
    """Queue a copy between contiguous arrays of one dtype, or from uint8.

    `host` must stay alive and unchanged until the host next waits for the device.
    """
    _require_same_bytes(out, host)
    graphs.flush()
    if SIMULATED:
        stream.uploads.append((host, host.tobytes()))
        stream.operations += stream.submit(lambda: np.copyto(_bytes(out.memory), _bytes(host)))
    elif out.size:
        _bytes(out).set(_bytes(host))


def from_dlpack(tensor: Any) -> Any:
    """Another library's device memory, shared. In the simulator, that is host memory."""
    return xp.ndarray(np.from_dlpack(tensor)) if SIMULATED else xp.from_dlpack(tensor)


def for_dlpack(array: Any) -> Any:
    """What another library's `from_dlpack` takes, to share this array."""
    return array.memory if SIMULATED else array


def mpi_buffer(array: Any) -> Any:
    """What a CUDA-aware MPI sends from or receives into. MPI never waits: `synchronize` first."""
    _require_device_array(array)
    if not array.flags.c_contiguous:
        raise ValueError("MPI needs a contiguous array.")
    if not SIMULATED:
        return array
    if stream.busy:
        raise UnsynchronisedError("The device may still be working. Call synchronize() before MPI.")
    return array.memory


def _require_device_array(array: object) -> None:
    if not is_device_array(array):
        raise TypeError(f"Expected a device array, not {type(array)}.")


def _require_same_bytes(array: Any, host: Array) -> None:
    _require_device_array(array)
    if not isinstance(host, np.ndarray):
        raise TypeError(f"Expected a NumPy array, not {type(host)}.")
    if not (array.flags.c_contiguous and host.flags.c_contiguous):
        raise ValueError("Copies between host and device need contiguous arrays.")
    if array.dtype != host.dtype and np.uint8 not in (array.dtype, host.dtype):
        raise TypeError(f"The device array is {array.dtype}, but the host array {host.dtype}.")
    if array.nbytes != host.nbytes:
        raise ValueError(f"The device array has {array.nbytes} bytes, the host's {host.nbytes}.")


def _bytes(array: Any) -> Any:
    return array.ravel().view(np.uint8)
