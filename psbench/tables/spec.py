"""What a table is, apart from where it lives; and what a pull of tables returns."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psbench.tables.bounds import USAGE_WIDTH, Bounds
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import FrameworkOptimizer, Optimizer
from psbench_kernels import Array, ctr_row
from psbench_kernels.buffers import Padded

Kept = TypeVar("Kept")

MEMBER_SHIFT = 40  # the key of a member's row is its id, with the member's place above these bits
NO_PULL = -1  # in place of a pull's id, for rows that no gradient will come back to


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A sparse table has a row of `width` weights for each key; a dense one is a single row."""

    name: str
    sparse: bool
    width: int
    optimizer: Optimizer = Optimizer(name="sgd", lr=1.0)  # noqa: RUF009 (it is frozen)
    init_scale: float = 0.0  # new sparse rows are uniform in ±init_scale
    seed: int = 0
    dtype: str = "float32"
    # Makes a sparse table's columns (show, click, w, x...), and replaces the optimizer and the
    # initial scale.
    ctr: Ctr | None = None
    bounds: Bounds = Bounds()  # noqa: RUF009 (it is frozen)
    # For dense tables of whole tensors: the one server that holds them, a framework's optimizer in
    # place of ours, and how many leading values are no weights but flag the tensors that were used.
    server: int | None = None
    framework_optimizer: Callable[[Array], FrameworkOptimizer] | None = None
    usage_flags: int = 0
    # Whether it holds the last step's mean gradient, for workers that keep the weights themselves.
    mean: bool = False
    # For a sparse table that holds embeddings of fixed sizes: each one's name and number of rows.
    members: tuple[tuple[str, int], ...] = ()
    scale: int = 1  # in a simulated miniature, how many dense weights each stands for

    @property
    def counts(self) -> int:
        """How many leading columns are counts, which must reach the table exactly."""
        return ctr_row.COUNTS if self.ctr else 0

    @property
    def row_width(self) -> int:
        """A sparse row's weights and state together."""
        if self.ctr:
            return self.width + ctr_row.STATE_WIDTH
        return self.optimizer.row_width(self.width)

    @property
    def stored_width(self) -> int:
        """With the columns that say how much a plain row is used."""
        return self.row_width + USAGE_WIDTH * (self.bounds.evicts and not self.ctr)

    @property
    def is_bounded(self) -> bool:
        return self.sparse and bool(self.ctr or self.bounds.any)

    @property
    def row_seed(self) -> np.uint64:
        digest = hashlib.blake2b(f"{self.seed}:{self.name}".encode(), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest, "little"))

    def plain(self, **changes: Any) -> "TableSpec":
        """A table of the same weights, with no state beside them."""
        return replace(
            self, optimizer=TableSpec.optimizer, ctr=None, framework_optimizer=None, **changes
        )


class Rows(NamedTuple):
    """The weights of some keys: key `i` has `values[inverse[i]]`."""

    values: Array
    inverse: Array


class PaddedRows(Rows):
    """On a GPU: `values` has room for more rows than `count_on_device[0]`, which are real."""

    count_on_device: Array

    @classmethod
    def of(cls, values: Array, inverse: Array, count: Array) -> "PaddedRows":
        rows = cls(values, inverse)
        rows.count_on_device = count
        return rows


def counted(array: Array, rows: Rows) -> Array | Padded:
    """An array that has a row for each of these, with their padding if they have any."""
    return Padded(array, rows.count_on_device) if isinstance(rows, PaddedRows) else array


class Params(NamedTuple):
    """Weights by table name. They are borrowed, for as long as `Pull.wait` says."""

    dense: dict[str, Array]
    rows: dict[str, Rows]
    keys: dict[str, Array]  # of each table's `values`


class Push(NamedTuple):
    """Gradients by table name: means over `samples`."""

    grads: Mapping[str, Array]
    samples: int
    lr_scale: float
    steps: int = 1  # how many workers' steps it stands for
    hyperparameters: tuple[float, ...] = ()
    pulls: Mapping[str, int] = {}  # by table, the id of the pull that it belongs to, if not 0


class ByPull(dict[tuple[str, int], Kept]):
    """What is kept for each table and pull id. It is made from the table's name at first use."""

    def __init__(self, make: Callable[[str], Kept]) -> None:
        self._make = make

    def __missing__(self, key: tuple[str, int]) -> Kept:
        return self.setdefault(key, self._make(key[0]))


class Contents(NamedTuple):
    """A host copy of a table or shard, sorted by key. A dense weight's key is its position."""

    keys: Array
    weights: Array
    state: Array
