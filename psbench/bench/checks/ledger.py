"""Ledger: with SGD and whole numbers, the weights must end at the start minus all pushes, exactly.

Workers push to the same keys. Where updates may race, each writes only keys of its own, but all
insert the same keys at the same time and read each other's.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from psbench.bench.checks.holdings import Mismatch, assemble, require_same_keys
from psbench.bench.plan import Entrant, Plan
from psbench.strategies.base import Job, Strategy
from psbench.strategies.session import run_job
from psbench.tables.backend import reference_backend
from psbench.tables.spec import Contents, TableSpec
from psbench.tables.store import Store
from psbench_kernels import Array
from psbench_kernels.hashing import DRAW_RANGE

_STEPS, _KEYS_A_STEP = 6, 48
_SHARING_SLACK = 1e-6  # workers that share only 1/N of a change deal in fractions
# At this scale, new rows start as whole numbers.
_TABLES = (
    TableSpec(name="dense", sparse=False, width=37, dtype="float64"),
    TableSpec(name="narrow", sparse=True, width=1, init_scale=DRAW_RANGE, dtype="float64"),
    TableSpec(name="wide", sparse=True, width=9, init_scale=DRAW_RANGE, dtype="float64"),
)
_SPARSE = [spec for spec in _TABLES if spec.sparse]


class Script:
    """What each worker pushes at each step. Every rank can work it out."""

    def __init__(self, workers: int, racy: bool) -> None:
        self._workers, self._racy = workers, racy
        self.keys = np.random.default_rng(0).integers(
            2**64, size=_STEPS * _KEYS_A_STEP, dtype=np.uint64
        )
        self.keys[:2] = 0, 2**64 - 1

    def known(self, step: int) -> Array:
        return self.keys[: (step + 1) * _KEYS_A_STEP]

    def push(self, worker: int, step: int) -> tuple[Array, dict[str, Array]]:
        """Keys, which repeat, and for each table a gradient for each of them."""
        rng = np.random.default_rng([worker, step])
        own = self.known(step)[worker :: self._workers] if self._racy else self.known(step)
        keys = rng.choice(own, _KEYS_A_STEP if len(own) else 0)
        shapes = {t.name: (len(keys), t.width) if t.sparse else (t.width,) for t in _TABLES}
        if self._racy and worker > 0:
            del shapes["dense"]
        return keys, {
            name: rng.integers(1, 4, shape).astype("f8") for name, shape in shapes.items()
        }


def check_ledger(plan: Plan, entrant: Entrant) -> str:
    workers = entrant.team.roles.workers
    script = Script(len(workers), entrant.kind.racy)
    # Short intervals, so that the few steps see several merges and exchanges.
    settings = replace(
        plan.settings, merge_steps=4, geo_steps=4, pull_tables=None, push_tables=None
    )
    job = entrant.job(_TABLES, {"dense": np.arange(_TABLES[0].width)}, settings)
    expected = _expected(job, script, len(workers))
    withheld: list[dict[str, Contents]] = []

    def work(strategy: Strategy) -> list[str]:
        sharers = entrant.team.trainer.size if entrant.team.trainer else 1  # they push their mean
        for step in range(_STEPS):
            strategy.pull(_for_each_table(strategy, script.known(step)))
            keys, grads = script.push(strategy.workers.rank, step)
            _push(strategy, keys, {name: sharers * grad for name, grad in grads.items()})
        strategy.flush()
        withheld.extend(_gathered(strategy))
        return strategy.workers.allgather(_digest(_read(strategy, expected["wide"].keys)))

    readings, held = run_job(entrant.kind, job, work, keep=True)
    actual = assemble(job, held)
    if plan.cluster.rank == workers[0]:
        require_same_keys(actual, expected)
        if set(readings or []) != {
            _digest({name: table.weights for name, table in actual.items()})
        }:
            raise Mismatch("ledger: after a flush, a worker did not read what the tables hold")
        for name, table in expected.items():
            for changes in (part[name] for part in withheld if name in part):
                actual[name].weights[np.searchsorted(table.keys, changes.keys)] += changes.weights
            slack = _SHARING_SLACK if withheld else 0
            if wrong := np.count_nonzero(~(abs(actual[name].weights - table.weights) <= slack)):
                raise Mismatch(
                    f"ledger, table {name!r}: {wrong} weights are not the start minus all pushes"
                )
    balance = "balances with what workers still hold" if withheld else "is exact"
    return f"ledger of {len(workers) * _STEPS} pushes {balance}, with no key lost or doubled"


def _gathered(strategy: Strategy) -> Iterator[dict[str, Contents]]:
    """On the first worker, what each worker withholds of each table."""
    own = strategy.withheld()
    for spec in _TABLES:
        table = own.get(spec.name, Contents(*np.empty((3, 0))))
        for parts in zip(*map(strategy.workers.gather, table), strict=True):
            if len(parts[0]):
                yield {spec.name: Contents(*parts)}


def _push(strategy: Strategy, keys: Array, grads: Mapping[str, Array]) -> None:
    """One step, with a sparse gradient for each occurrence of a key."""
    backend = strategy.backend
    params = strategy.pull(_for_each_table(strategy, keys))
    merged = {name: backend.to_device(grad) for name, grad in grads.items()}
    for name, (values, inverse) in params.rows.items():
        bags = merged[name].reshape(len(keys), 1, values.shape[1])
        merged[name] = backend.xp.zeros(values.shape, values.dtype)
        backend.kernels.merge(bags, inverse, None, None, 1.0, merged[name])
    strategy.push(merged, samples=1)
    strategy.end_step()


def _for_each_table(strategy: Strategy, keys: Array) -> dict[str, Array]:
    return {spec.name: strategy.backend.to_device(keys) for spec in _SPARSE}


def _expected(job: Job, script: Script, workers: int) -> dict[str, Contents]:
    store = Store.private(job.tables, reference_backend())
    store.set_dense(job.initial)
    store.pull({spec.name: script.keys for spec in _SPARSE}, create=True)
    tables = store.contents()
    for worker, step in np.ndindex(workers, _STEPS):
        keys, grads = script.push(worker, step)
        for name, grad in grads.items():
            if name == "dense":
                tables[name].weights[:, 0] -= grad
            else:
                np.subtract.at(tables[name].weights, np.searchsorted(tables[name].keys, keys), grad)
    return tables


def _read(strategy: Strategy, keys: Array) -> dict[str, Array]:
    to_host = strategy.backend.to_host
    params = strategy.pull(_for_each_table(strategy, keys), train=False)
    seen = {name: to_host(rows.values)[to_host(rows.inverse)] for name, rows in params.rows.items()}
    seen["dense"] = to_host(params.dense["dense"]).copy()
    strategy.flush()
    return seen


def _digest(weights: dict[str, Array]) -> str:
    return hashlib.blake2b(
        b"".join(weights[name].tobytes() for name in sorted(weights))
    ).hexdigest()
