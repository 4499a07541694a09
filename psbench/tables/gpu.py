"""The backend for arrays in a GPU's memory."""

from contextlib import AbstractContextManager
from typing import Any

from psbench.tables.backend import Backend
from psbench_kernels import Array, cuda
from psbench_kernels.buffers import Padded
from psbench_kernels.cuda import device, graphs, padding
from psbench_kernels.cuda.clock import Clock


class GpuBackend(Backend):
    name = "cuda-sim" if device.SIMULATED else "cuda"
    xp = device.xp
    on_host, is_gpu = False, True

    def __init__(self) -> None:
        super().__init__(cuda, fuses=True)
        self.matmul = device.matmul

    def to_device(self, array: Array) -> Array:
        return device.to_device(array)

    def to_host(self, array: Array) -> Array:
        return device.to_host(array)

    def borrow(self, tensor: Any) -> Array:
        return device.from_dlpack(tensor)

    def lend(self, array: Array) -> Any:
        return device.for_dlpack(array)

    def synchronize(self) -> None:
        device.synchronize()

    def clock(self) -> Clock[str | None]:
        return Clock()

    def graph(self) -> AbstractContextManager[None]:
        return graphs.this_thread.queue

    def outside_graph(self) -> AbstractContextManager[None]:
        return graphs.suspended()

    def in_graph(self) -> bool:
        return graphs.this_thread.queue.depth > 0

    def graph_failure(self) -> str | None:
        return graphs.this_thread.queue.failure

    def clear(self, rows: Array | Padded) -> None:
        padding.clear(rows)

    def mark(self, marks: Array, numbers: Array | Padded) -> None:
        padding.mark(marks, numbers)

    def free_bytes(self) -> int:
        return device.free_bytes()

    def extended(self, rows: Array, count: int) -> Array:
        # A GPU backs all that it grants, so here rows are copied as the table grows.
        longer = self.xp.zeros((count + count // 2, rows.shape[1]), rows.dtype)
        longer[: len(rows)] = rows
        return longer
