"""How many keys the data has, and so how much memory a strategy's tables will take."""

from collections import Counter
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from psbench import machine
from psbench.cluster.cards import CARDS
from psbench.cluster.devices import Devices
from psbench.data.batch import Batch
from psbench.data.dataset import release_pages
from psbench.errors import CannotRunError
from psbench.models.base import Model
from psbench.record import TableFacts, Work
from psbench.runtime.loop import in_batches, predict
from psbench.runtime.placement import Placement, Session
from psbench.runtime.plan import Plan
from psbench.strategies.base import Job, Pull
from psbench.strategies.single import Single
from psbench.tables.admission import WAITING_BYTES
from psbench.tables.backend import cpu_backend
from psbench.tables.keys import even_slices
from psbench.tables.sparse import MAX_LOAD
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding
from psbench_kernels import Array
from psbench_kernels.hashing import mix

_KEPT_HASHES = 16_384  # counts are exact up to this, and good to about 0.8% beyond
_CHUNK_ROWS, _MOST_ROWS = 16_384, 2**20
_SPIED_BATCH, _MOST_SPIED_ROWS = 1024, 2**15
INDEX_ENTRY_BYTES = 16
_WAITING = " waiting"  # after a table's name, for its keys that have no row


def keys_held(plan: Plan[Any]) -> dict[str, int]:
    """Collective. By sparse table, how many keys will have a row, and how many wait for one.

    Of a table that shrinks, only the keys between two shrinks and its capacity are sure to stay.
    """
    samples, capacity = plan.settings.samples, plan.settings.capacity
    window = min(samples, plan.settings.shrink_interval or samples)
    keys = _keys_met(plan, window)
    if capacity and window < samples:
        overall = _keys_met(plan, samples)
        for name in (name for name in keys if not name.endswith(_WAITING)):
            keys[name] = max(keys[name], min(overall[name], capacity))
    return keys


def _keys_met(plan: Plan[Any], samples: int) -> dict[str, int]:
    everyone, rows = plan.cluster.everyone, plan.dataset.train
    goal = -(-plan.settings.admit_after // max(samples // len(rows), 1))  # in one epoch
    met = _KeysMet(plan.model(cpu_backend()), copies=goal)
    parts = even_slices(min(len(rows), samples), everyone.size)

    def read() -> None:
        met.add(rows.slice(parts[everyone.rank].start, parts[everyone.rank].stop))
        release_pages()

    everyone.together(read)
    keys = {}
    for name, own in met.least.items():
        merged = reduce(partial(_least, copies=goal), everyone.gather(own), own[:0])
        least, counts = np.unique(merged, return_counts=True)
        keys[name] = _distinct(least) * int((counts == goal).sum()) // max(len(least), 1)
        if goal > 1:
            keys[name + _WAITING] = _distinct(least) - keys[name]
    return everyone.broadcast(keys)


def table_bytes(plan: Plan[Any], placement: Placement, keys: dict[str, int]) -> int:
    """Collective. What the tables need in the fullest machine or GPU, without batches and buffers.

    Raises CannotRunError where that is more than is free.
    """
    cluster, backend = plan.cluster, placement.backend
    job = plan.job(placement, plan.model(backend), plan.settings.seed)
    job = replace(job, initial_rows=None)
    keys = keys | {t.name: sum(rows for _, rows in t.members) for t in job.tables if t.members}

    def size_bytes(spec: TableSpec) -> float:
        waiting = keys.get(spec.name + _WAITING, 0)
        return held_row_bytes(spec) * keys.get(spec.name, 1) + WAITING_BYTES * waiting

    roles, free_bytes = placement.team.roles, backend.free_bytes()
    own_bytes = sum(map(size_bytes, job.tables)) if placement.team.members else 0.0
    if len(roles.workers + roles.servers) > 1:
        held = cluster.everyone.agree(partial(_held, placement, job), CannotRunError)
        own_bytes = sum(own.share * size_bytes(own.spec) for own in held)
    host = cluster.places[cluster.rank].host
    memory = host if backend.on_host else placement.devices.gpu_of[cluster.rank]
    ranks = cluster.everyone.allgather([memory, round(own_bytes), free_bytes])
    if cluster.simulated and placement.devices.gpu_of:  # its tables need room in both
        card = [str(cluster.rank), round(own_bytes * backend.is_gpu)]
        ranks += cluster.everyone.allgather([*card, CARDS[cluster.simulated.gpu].memory_bytes])
    needs: Counter[str] = Counter()
    for name, size, _ in ranks:
        needs[name] += size
    for name, _, free in ranks:
        if needs[name] > free:
            raise CannotRunError(
                f"its tables would take about {needs[name] / 1e6:,.0f} MB of a machine or GPU with "
                f"{free / 1e6:,.0f} MB free. Use a smaller --width, bound them with --capacity, or "
                "shard them over more nodes" + machine.or_address_limit()
            )
    return max(needs.values())


class Held(NamedTuple):
    spec: TableSpec
    share: float  # of the table
    on_gpu: bool


def _held(placement: Placement, job: Job) -> list[Held]:
    """Only the strategy knows who holds what, so it is started, and stopped at once."""
    with Session(placement.kind, job) as session:
        session.run(lambda strategy: None)
        return held_in(session)


def held_in(session: Session) -> list[Held]:
    """This rank's tables."""
    holdings = [Holding(store) for store in (session.strategy.copies if session.strategy else [])]
    sharers = max(map(len, session.job.team.worker_nodes))
    return [
        Held(
            table.spec,
            1 / holding.shards.get(name, (0, 1))[1] / (sharers if holding.shared else 1),
            table.on_gpu,
        )
        for holding in filter(None, [session.holding, *holdings])
        for name, table in holding.store.tables.items()
    ]


def model_facts(plan: Plan[Any]) -> tuple[list[TableFacts], Work]:
    """Collective. They are counted once for a task."""
    if "facts" not in plan.task._learned:
        everyone, plan = plan.cluster.everyone, replace(plan, checking=True, devices=Devices())
        plan = plan.but(compress=None, server_device="auto")
        if plan.cluster.simulated:
            plan = replace(plan, backend=cpu_backend())
        facts = everyone.on_first(partial(_model_facts, plan, plan.place("single", _Spy)))
        plain = everyone.broadcast(msgspec.to_builtins(facts))
        plan.task._learned["facts"] = msgspec.convert(plain, tuple[list[TableFacts], Work])
    return plan.task._learned["facts"]


class _Spy(Single):
    """Notes the keys that are pulled, since a model may find them only as it runs."""

    def keys_of(self, model: Model, batch: Batch) -> list[tuple[str, Array]]:
        self._seen: list[tuple[str, Array]] = []
        predict(self, model, batch, _SPIED_BATCH)
        return self._seen

    def route(self, pull: Pull) -> None:
        self._seen += [(name, self.backend.to_host(own).copy()) for name, own in pull.keys.items()]


def _model_facts(plan: Plan[Any], placement: Placement) -> tuple[list[TableFacts], Work]:
    model, rows = plan.model(), plan.dataset.train
    job = replace(plan.job(placement, model, plan.settings.seed), initial_rows=None)
    sparse = {spec.name for spec in job.tables if spec.sparse}
    must_run = bool(sparse - model.keys(rows.slice(0, 1)).keys())  # to show its keys
    rows = rows.slice(0, min(len(rows), _MOST_SPIED_ROWS if must_run else _MOST_ROWS))
    stops = sorted({2**power for power in range(len(rows).bit_length())} | {len(rows)})
    met, counts = _KeysMet(model, _Spy(job) if must_run else None), dict[str, list[int]]()
    for first, last in pairwise([0, *stops]):
        met.add(rows.slice(first, last))
        for name, least in met.least.items():
            counts.setdefault(name, []).append(_distinct(least))
    tables = [
        TableFacts(
            name=spec.name,
            sparse=spec.sparse,
            row_bytes=spec.width * np.dtype(spec.dtype).itemsize,
            held_row_bytes=round(held_row_bytes(spec)),
            keys_per_sample=met.occurrences[spec.name] / len(rows),
            rows=sum(count for _, count in spec.members) or None,
            samples=stops if spec.sparse else [],
            distinct_keys=counts.get(spec.name, []),
        )
        for spec in job.tables
    ]

    def forward() -> int:
        few = rows.slice(0, min(len(rows), _SPIED_BATCH))
        _Spy(job).keys_of(model, few)
        return len(few)

    return tables, model.counted(Work.of(tables), forward)


def held_row_bytes(spec: TableSpec) -> float:
    """With its state and its share of the index. A dense table is one row."""
    value_bytes = np.dtype(spec.dtype).itemsize
    if spec.sparse:
        return spec.stored_width * value_bytes + INDEX_ENTRY_BYTES / MAX_LOAD
    return spec.optimizer.for_dense().row_width(spec.width) * value_bytes


class _KeysMet:
    """By sparse table: how many keys have occurred, and their least hashes.

    A hash is kept once for each of its first `copies` occurrences.
    """

    def __init__(self, model: Model, spy: _Spy | None = None, copies: int = 1) -> None:
        self._model, self._spy, self._copies = model, spy, copies
        self.occurrences = Counter[str]()
        self.least = {table.name: np.empty(0, np.uint64) for table in model.tables if table.sparse}

    def add(self, rows: Batch) -> None:
        model, spy = self._model, self._spy
        for chunk in in_batches(rows, _CHUNK_ROWS):
            for name, keys in spy.keys_of(model, chunk) if spy else model.keys(chunk).items():
                self.least[name] = _least(self.least[name], mix(keys), self._copies)
                self.occurrences[name] += len(keys)


def _least(kept: Array, hashes: Array, copies: int) -> Array:
    if len(kept) and np.count_nonzero(np.diff(kept)) + 1 == _KEPT_HASHES:
        hashes = hashes[hashes <= kept[-1]]
    distinct, counts = np.unique(np.concatenate((kept, hashes)), return_counts=True)
    return distinct[:_KEPT_HASHES].repeat(np.minimum(counts[:_KEPT_HASHES], copies))


def _distinct(least: Array) -> int:
    """The more keys there are, the smaller their least hashes."""
    return len(least) if len(least) < _KEPT_HASHES else (len(least) - 1) * 2**64 // int(least[-1])
