"""Ledger: under SGD, the weights must end at the start minus all pushes.

With whole numbers that holds exactly. Compressed gradients must balance to within their codec's
rounding, counting what workers still hold back, and compressed rows must arrive within it. Workers
push to the same keys. Where updates may race, each writes only keys of its own, but all insert the
same keys at once and read each other's.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from psbench.bench.checks.tables import (
    Mismatch,
    add_withheld,
    assemble,
    for_checking,
    require_same_keys,
)
from psbench.cluster.codecs import CODECS, compression, rounds_rows
from psbench.runtime.loop import held_back
from psbench.runtime.placement import Placement, run_job
from psbench.strategies.base import Job, Pull, Strategy
from psbench.tables.backend import reference_backend
from psbench.tables.spec import Contents, TableSpec
from psbench.tables.store import Store
from psbench_kernels import Array
from psbench_kernels.hashing import DRAW_RANGE

STEPS, _KEYS_A_STEP = 6, 48
_SHARING_SLACK = 1e-6  # workers that share only 1/N of a change deal in fractions
_ROUNDINGS = 2  # a gradient is compressed on its way to its owner, and again in their sum
_FLOAT32_SLACK = 1e-5
_WIDTHS = {"dense": 37, "narrow": 1, "wide": 9}


class Script:
    """What each worker pushes at each step. Every rank can work it out."""

    def __init__(self, workers: int, racy: bool = False, whole: bool = False) -> None:
        self._workers, self._racy, self._whole = workers, racy, whole
        self.initial = {"dense": np.arange(_WIDTHS["dense"]) / (1 if whole else 64)}
        self.keys = np.random.default_rng(0).integers(
            2**64, size=STEPS * _KEYS_A_STEP, dtype=np.uint64
        )
        self.keys[:2] = 0, 2**64 - 1

    def tables(self, dtype: str) -> list[TableSpec]:
        scale = DRAW_RANGE if self._whole else 1  # at the first, new rows start as whole numbers
        return [
            TableSpec(name=name, sparse=name != "dense", width=width, init_scale=scale, dtype=dtype)
            for name, width in _WIDTHS.items()
        ]

    def known(self, step: int) -> Array:
        return self.keys[: (step + 1) * _KEYS_A_STEP]

    def push(self, worker: int, step: int) -> tuple[Array, dict[str, Array]]:
        """Keys, which repeat, and for each table a gradient for each of them."""
        rng = np.random.default_rng([worker, step])
        own = self.known(step)[worker :: self._workers] if self._racy else self.known(step)
        keys = rng.choice(own, _KEYS_A_STEP if len(own) else 0)
        shapes = {
            n: (width,) if n == "dense" else (len(keys), width) for n, width in _WIDTHS.items()
        }
        if self._racy and worker > 0:
            del shapes["dense"]
        grads = {name: rng.uniform(1, 4, shape) for name, shape in shapes.items()}
        return keys, {name: np.floor(grad) if self._whole else grad for name, grad in grads.items()}


def check_ledger(placement: Placement) -> str:
    team, method = placement.team, compression(placement.compress)[0]
    workers = len(team.roles.workers)
    script = Script(workers, placement.kind.racy, whole=not method)
    tables = script.tables("float32" if method else "float64")
    job = for_checking(placement, interval=4).job(tables, script.initial)
    # So many workers' gradients make one push or update, and so many pushes make one update.
    group = team.trainer.size if team.trainer else 1
    sharers = workers if placement.kind.synchronous else group
    buffered = placement.kind.pushes_per_update(job.options)
    withheld: list[dict[str, Contents]] = []

    def work(strategy: Strategy) -> list[tuple[str, bool]]:
        groups = strategy.workers.allgather(group)
        samples = math.lcm(*groups) // group if buffered > 1 else 1  # so that pushes weigh the same
        for step, (pull, grads) in enumerate(scripted_pulls(strategy, script)):
            _read(strategy, script.known(step), train=True)
            scaled = {name: sharers * buffered * grad for name, grad in grads.items()}
            take_step(strategy, pull, scaled, samples)
        if strategy.workers.rank < groups[0]:  # it fills the last update with pushes of nothing
            for _ in range(-STEPS * len((team.leaders or team).roles.workers) % buffered):
                take_step(strategy, _pull(strategy, script.keys[:1], True), {}, samples)
        strategy.flush()
        withheld.extend(_gathered(strategy, 1 / (sharers * buffered) if method else 1))
        exact, alike = _read(strategy, np.unique(script.keys), train=False), True
        if method:
            precision = CODECS[method].precision * rounds_rows(placement.compress)
            trained_on = _read(strategy, np.unique(script.keys), train=True)
            alike = all(np.allclose(trained_on[n], own, precision, 0) for n, own in exact.items())
        strategy.flush()
        return strategy.workers.allgather((_digest(exact), alike))

    readings, held = run_job(placement.kind, job, work, keep=True)
    actual = assemble(job, held)
    if placement.is_first_worker:
        start, expected = _expected(job, script, workers)
        require_same_keys(actual, expected)
        digests, alike = zip(*readings or [], strict=True)
        if set(digests) != {_digest({name: t.weights for name, t in actual.items()})}:
            raise Mismatch("ledger: after a flush, a worker did not read what the tables hold")
        if not all(alike):
            raise Mismatch(f"ledger under {method}: rows arrived further off than their rounding")
        for changes in withheld:
            add_withheld(actual, changes)
        for name, table in expected.items():
            slack = _SHARING_SLACK if withheld or buffered > 1 else 0.0
            if method:
                pushed = start[name].weights - table.weights
                slack += (_ROUNDINGS * CODECS[method].precision + _FLOAT32_SLACK) * pushed
            if wrong := np.count_nonzero(~(abs(actual[name].weights - table.weights) <= slack)):
                raise Mismatch(
                    f"ledger{f' under {method}' if method else ''}, table {name!r}: {wrong} "
                    "weights are not the start minus all pushes"
                )
    balance = "balances to within their rounding" if method else "is exact"
    if buffered > 1 and not method:
        balance = "balances"
    if withheld:
        balance = "balances with what workers still hold"
    pushes = f"{workers * STEPS} {method} pushes" if method else f"{workers * STEPS} pushes"
    rows = "; rows arrive within their rounding" * rounds_rows(placement.compress)
    return f"ledger of {pushes} {balance}, with no key lost or doubled{rows}"


def scripted_pulls(strategy: Strategy, script: Script) -> Iterator[tuple[Pull, dict[str, Array]]]:
    """Each step's pull and gradients. Pulls are opened as far ahead as in a training."""
    pushes = (script.push(strategy.workers.rank, step) for step in range(STEPS))
    return held_back(((_pull(strategy, keys, True), grads) for keys, grads in pushes), strategy)


def take_step(
    strategy: Strategy, pull: Pull, grads: Mapping[str, Array], samples: int = 1
) -> dict[str, Array]:
    """With a sparse gradient for each occurrence of a key. Returns the weights that it read."""
    backend, params, read = strategy.backend, pull.wait(), _weights(strategy, pull)
    dtype = params.dense["dense"].dtype
    merged = {name: backend.to_device(grad.astype(dtype)) for name, grad in grads.items()}
    for name in params.rows.keys() & grads.keys():
        values, inverse = params.rows[name]
        bags = merged[name].reshape(len(inverse), 1, values.shape[1])
        merged[name] = backend.xp.zeros(values.shape, dtype)
        backend.kernels.merge(bags, inverse, None, None, 1.0, merged[name])
    strategy.push(merged, pull, samples)
    strategy.end_step()
    return read


def untrained(job: Job, script: Script) -> Store:
    """The script's tables in one process, on the NumPy reference kernels."""
    store = Store.private(job.tables, reference_backend())
    store.set_dense(script.initial)
    store.pull(dict.fromkeys(store.sparse, script.keys), create=True)
    return store


def _pull(strategy: Strategy, keys: Array, train: bool) -> Pull:
    on_device = strategy.backend.to_device(keys)
    return strategy.pull({name: on_device for name in _WIDTHS if name != "dense"}, train)


def _weights(strategy: Strategy, pull: Pull) -> dict[str, Array]:
    to_host, params = strategy.backend.to_host, pull.wait()
    rows = {name: to_host(own.values)[to_host(own.inverse)] for name, own in params.rows.items()}
    return rows | {"dense": to_host(params.dense["dense"])[:, None].copy()}


def _read(strategy: Strategy, keys: Array, train: bool) -> dict[str, Array]:
    with closing(_pull(strategy, keys, train)) as pull:
        return _weights(strategy, pull)


def _gathered(strategy: Strategy, scale: float) -> Iterator[dict[str, Contents]]:
    """On the first worker, what each worker withholds of each table."""
    own = strategy.withheld()
    for name in _WIDTHS:
        keys, weights, state = own.get(name, np.empty((3, 0)))
        for parts in zip(
            *map(strategy.workers.gather, (keys, scale * weights, state)), strict=True
        ):
            if len(parts[0]):
                yield {name: Contents(*parts)}


def _expected(job: Job, script: Script, workers: int) -> tuple[dict[str, Contents], ...]:
    """The tables before and after all pushes."""
    start = untrained(job, script).contents()
    tables = {name: t._replace(weights=t.weights.astype(np.float64)) for name, t in start.items()}
    for worker, step in np.ndindex(workers, STEPS):
        keys, grads = script.push(worker, step)
        for name, grad in grads.items():
            if name == "dense":
                tables[name].weights[:, 0] -= grad
            else:
                np.subtract.at(tables[name].weights, np.searchsorted(tables[name].keys, keys), grad)
    return start, tables


def _digest(weights: dict[str, Array]) -> str:
    return hashlib.blake2b(
        b"".join(weights[name].tobytes() for name in sorted(weights))
    ).hexdigest()
