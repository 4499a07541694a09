"""A framework's dense tensors, packed into a few tables."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from psbench.errors import InputError
from psbench.tables.optimizers import FrameworkOptimizer, Optimizer
from psbench.tables.spec import TableSpec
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
    """One table, on one server. Its gradient starts with a flag for each tensor: not 0 if used.

    Without a server it is a single tensor with no flag, which is cut over all servers.
    """

    def __init__(self, number: int, tensors: list[Tensor], server: int | None) -> None:
        self.name, self.tensors, self.server = f"dense {number}", tensors, server
        self.starts = [0, tensors[0].size]
        if server is not None:
            self.starts = list(
                accumulate(map(_aligned, [len(tensors), *(t.size for t in tensors)]))
            )
        self.flags, self.width = self.starts[0], self.starts[-1]
        self.places = {
            tensor.name: (start, tuple(tensor.shape))
            for tensor, start in zip(tensors, self.starts, strict=False)
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bundle) and vars(self) == vars(other)

    def __hash__(self) -> int:
        """By value, so that what JAX has compiled for one training serves the next."""
        return hash((self.name, self.width))

    def plain_spec(self) -> TableSpec:
        """For our own rules, which need no flags, and let servers cut it anywhere."""
        return TableSpec(
            name=self.name, sparse=False, width=self.width, dtype=self.tensors[0].dtype
        )

    def mean_spec(self) -> TableSpec:
        return replace(self.plain_spec(), mean=True, usage_flags=self.flags)

    def spec(self, rule: "Optimizer | Callable[[Bundle, Array], FrameworkOptimizer]") -> TableSpec:
        spec = replace(self.plain_spec(), server=self.server, usage_flags=self.flags)
        if isinstance(rule, Optimizer):
            return replace(spec, optimizer=rule)
        return replace(spec, framework_optimizer=partial(rule, self))

    def views(self, flat: Array) -> dict[str, Array]:
        if len(flat) != self.width:  # one server's part
            return {self.tensors[0].name: flat}
        return views_at(self.places, flat)

    def zeros(self) -> Array:
        return np.zeros(self.width, self.tensors[0].dtype)

    def packed(self, arrays: Mapping[str, Array]) -> Array:
        flat = self.zeros()
        for name, view in self.views(flat).items():
            view[...] = arrays[name]
        return flat


def views_at(places: Mapping[str, tuple[int, tuple[int, ...]]], flat: Array) -> dict[str, Array]:
    """The tensors with these starts and shapes."""
    return {
        name: flat[start : start + math.prod(shape)].reshape(shape)
        for name, (start, shape) in places.items()
    }


def bundled(
    tensors: Iterable[Tensor],
    servers: int,
    most_values: float = math.inf,
    cut: Collection[str] = (),
) -> list[Bundle]:
    """Each tensor on the least loaded server, and bundles in the order of their last tensors.

    A bundle is closed once it has `most_values`. The tensors named in `cut` go over all servers.
    """
    tensors = list(tensors)
    loads, server_of = [0] * max(servers, 1), dict[str, int]()
    for tensor in sorted(tensors, key=lambda tensor: -tensor.size):
        if tensor.name not in cut:
            server_of[tensor.name] = server = loads.index(min(loads))
            loads[server] += tensor.size
    full: list[list[Tensor]] = []
    filling: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        key = server_of.get(tensor.name), tensor.dtype, tensor.kind
        filling.setdefault(key, []).append(tensor)
        if tensor.name in cut or sum(member.size for member in filling[key]) >= most_values:
            full.append(filling.pop(key))
    places = {tensor.name: place for place, tensor in enumerate(tensors)}
    groups = sorted([*full, *filling.values()], key=lambda group: places[group[-1].name])
    return [Bundle(n, group, server_of.get(group[0].name)) for n, group in enumerate(groups)]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
