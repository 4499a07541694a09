"""A framework's parameters as tables: dense tensors packed into a few, and sparse ones that take
any number of lookups in a step and give one gradient."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Buffer, cpu_backend
from psbench.tables.keys import slices
from psbench.tables.optimizers import FrameworkOptimizer, Optimizer
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels import Array

_ALIGNMENT = 16  # values


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: Hashable = None  # only tensors of one kind share a table

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise InputError(f"{self.name} is {self.dtype}: convert it to float32 or float64.")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Bundle:
    """One table. Its gradient starts with a flag for each tensor: not zero if it was used."""

    def __init__(self, number: int, tensors: list[Tensor], server: int) -> None:
        self.name, self.tensors, self.server = f"dense {number}", tensors, server
        self._starts = [_aligned(len(tensors))]
        for tensor in tensors:
            self._starts.append(self._starts[-1] + _aligned(tensor.size))

    def plain_spec(self) -> TableSpec:
        """For our own rules, which need no flags, and let servers cut it anywhere."""
        width, dtype = self._starts[-1], self.tensors[0].dtype
        return TableSpec(name=self.name, sparse=False, width=width, dtype=dtype)

    def spec(self, rule: "Optimizer | Callable[[Bundle, Array], FrameworkOptimizer]") -> TableSpec:
        spec = replace(self.plain_spec(), server=self.server, usage_flags=self._starts[0])
        if isinstance(rule, Optimizer):
            return replace(spec, optimizer=rule)
        return replace(spec, framework_optimizer=partial(rule, self))

    def views(self, flat: Array) -> dict[str, Array]:
        return {
            tensor.name: flat[start : start + tensor.size].reshape(tensor.shape)
            for tensor, start in zip(self.tensors, self._starts, strict=False)
        }

    def zeros(self) -> Array:
        return np.zeros(self._starts[-1], self.tensors[0].dtype)

    def packed(self, arrays: Mapping[str, Array]) -> Array:
        flat = self.zeros()
        for name, view in self.views(flat).items():
            view[...] = arrays[name]
        return flat


def bundled(tensors: Iterable[Tensor], servers: int, most_values: float = math.inf) -> list[Bundle]:
    """Each tensor on the least loaded server, and bundles in the order of their last tensors.

    A bundle is closed once it has `most_values`.
    """
    tensors = list(tensors)
    loads, servers_of = [0] * max(servers, 1), {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.size):
        servers_of[tensor.name] = server = loads.index(min(loads))
        loads[server] += tensor.size
    full: list[list[Tensor]] = []
    filling: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        key = servers_of[tensor.name], tensor.dtype, tensor.kind
        filling.setdefault(key, []).append(tensor)
        if sum(member.size for member in filling[key]) >= most_values:
            full.append(filling.pop(key))
    places = {tensor.name: place for place, tensor in enumerate(tensors)}
    groups = sorted([*full, *filling.values()], key=lambda group: places[group[-1].name])
    return [Bundle(number, group, servers_of[group[0].name]) for number, group in enumerate(groups)]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Bags(NamedTuple):
    keys: Array
    grads: Array
    offsets: Array | None
    weights: Array | None


class Lookup:
    def __init__(self, name: str, width: int, dtype: str, init_scale: float) -> None:
        self.name, self.width, self.dtype, self._init_scale = name, width, dtype, init_scale
        self._kernels, self._sums = cpu_backend().kernels, Buffer(cpu_backend(), dtype)
        self._strategy: Strategy | None = None
        self._pull: Pull | None = None
        self.pending: list[_Bags] = []
        self.distinct = np.empty(0, np.uint64)  # the keys of the last read's values

    def spec(self, optimizer: Optimizer) -> TableSpec:
        return TableSpec(
            name=self.name,
            sparse=True,
            width=self.width,
            dtype=self.dtype,
            init_scale=self._init_scale,
            optimizer=optimizer,
        )

    def attach(self, strategy: Strategy | None) -> None:
        self.release()
        self._strategy = strategy

    def read(self, keys: Array, train: bool) -> Rows:
        """The rows last until the next read. `keys` must not change before the step ends."""
        if self._strategy is None:
            raise InputError("this training is closed. Do that before close().")
        self.release()
        self._strategy.meter.switch("pull")
        self._pull = self._strategy.pull({self.name: keys}, train)
        params = self._pull.wait()
        self._strategy.meter.switch("compute")
        self.distinct = params.keys[self.name]
        return params.rows[self.name]

    def release(self) -> None:
        if self._pull:
            self._pull.close()
        self._pull = None

    def add(
        self, keys: Array, grads: Array, offsets: Array | None = None, weights: Array | None = None
    ) -> None:
        """Note the gradient of each bag of these keys."""
        grads = np.ascontiguousarray(grads, self.dtype).reshape(-1, 1, self.width)
        self.pending.append(_Bags(keys, grads, offsets, weights))

    def push(self, samples: int) -> None:
        """Hand over the sum of all that was added, if anything was."""
        pending, self.pending = self.pending, []
        if not pending:
            return
        keys = pending[0].keys if len(pending) == 1 else np.concatenate([p.keys for p in pending])
        pull = self._pull
        if not (pull and pull.open and pull.train and np.array_equal(pull.keys[self.name], keys)):
            self.read(keys, train=True)
        assert self._strategy is not None
        assert self._pull is not None
        values, inverse = self._pull.wait().rows[self.name]
        sums = self._sums.zeros(*values.shape)
        for bags, part in zip(pending, slices([len(p.keys) for p in pending]), strict=True):
            self._kernels.merge(bags.grads, inverse[part], bags.offsets, bags.weights, 1.0, sums)
        self._strategy.push({self.name: sums}, self._pull, samples)
