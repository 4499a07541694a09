"""A host table, with the rows that the next steps need copied to a device."""

from psbench.tables.backend import Backend, Buffer, cpu_backend
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.store import Reader
from psbench_kernels import Array


class PassTable:
    def __init__(self, home: SparseTable, backend: Backend) -> None:
        self._backend, self._spec, host = backend, home.spec, cpu_backend()
        self._home, self._peeker = Reader(home, host), Reader(home, host)
        self._device = SparseTable(home.spec, backend)
        self._built, self._stepper = Reader(self._device, backend), Reader(self._device, backend)
        self._row_width = home.spec.row_width
        self._host_rows, self._device_rows = (
            Buffer(host, home.spec.dtype),
            Buffer(backend, home.spec.dtype),
        )
        self._changed = False

    def build(self, keys: Array) -> None:
        """End the pass before, and bring these distinct keys' rows to the device, with state."""
        self.write_back()
        self._home.locate(self._backend.to_host(keys))
        rows = self._host_rows.empty(len(keys), self._row_width)
        self._home.table.read(self._home.numbers, rows)
        self._device.clear()
        self._built.locate(keys)
        self._device.write(self._built.numbers, self._backend.to_device(rows))

    def write_back(self) -> None:
        if self._changed:
            rows = self._device_rows.empty(len(self._built.numbers), self._row_width)
            self._device.read(self._built.numbers, rows)
            self._home.table.write(self._home.numbers, self._backend.to_host(rows))
            self._changed = False

    def read(self, keys: Array) -> Array:
        """The weights of keys in this pass."""
        return self._stepper.read(keys, create=False)

    def peek(self, keys: Array) -> Array:
        """The weights of any keys, from the host."""
        self.write_back()
        return self._backend.to_device(self._peeker.read(self._backend.to_host(keys), create=False))

    def update(self, keys: Array, grads: Array, step: Step) -> None:
        self._stepper.locate(keys, create=False)
        self._stepper.update(grads, 1.0, step)
        self._changed = True
