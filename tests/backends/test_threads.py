"""Threads share the work of the CPU's kernels, and get what one thread would."""

import threading
import time

import numpy as np
import pytest

from psbench.data.batch import Batch
from psbench.models import MODELS
from psbench.models.base import Design
from psbench.tables.backend import cpu_backend
from psbench.tables.optimizers import RULES, Optimizer, Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store
from psbench_kernels.cpu import threads

SAMPLES, SLOTS = 1500, 10  # enough for three threads, and more than one tile


def rows_with(keys, rng):
    sizes = {"gaps": rng.random(SAMPLES * SLOTS) < 0.9, "bags": rng.integers(0, 3, SAMPLES * SLOTS)}
    sizes = sizes.get(keys, np.ones(SAMPLES * SLOTS)).astype(int)
    slots = np.repeat(np.tile(np.arange(SLOTS), SAMPLES), sizes)
    ids = rng.integers(0, 4000, len(slots)) + (keys != "shared") * slots * 4000
    return Batch(
        labels=rng.integers(0, 2, SAMPLES).astype(np.float32),
        dense=rng.normal(size=(SAMPLES, 2)).astype(np.float32),
        keys=ids.astype(np.uint64),
        slots=SLOTS,
        offsets=None if (sizes == 1).all() else np.concatenate(([0], np.cumsum(sizes))),
    )


@pytest.mark.parametrize("keys", ["own", "shared", "gaps", "bags"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_same_gradients(name, keys):
    backend, batch, found = cpu_backend(), rows_with(keys, np.random.default_rng(0)), []
    for count in (1, 3, 3):
        model = MODELS[name](Design(batch, backend, "float32", 16))
        store = Store.private(model.tables, backend)
        store.set_dense(model.initial_weights(0))
        with threads.limited_to(count):
            found.append(model.gradients(store.pull(model.keys(batch), create=True), batch)[1])
    np.testing.assert_equal(*found[1:])
    for table, alone in found[0].items():  # sums round as the threads cut them
        np.testing.assert_allclose(found[1][table], alone, rtol=0, atol=1e-5 * np.abs(alone).max())


@pytest.mark.parametrize("rule", RULES)
def test_an_update_is_the_same(rule):
    optimizer, rng, found = Optimizer(name=rule, lr=0.1), np.random.default_rng(0), []
    tables = [
        TableSpec(name="dense", sparse=False, width=200_003, optimizer=optimizer),
        TableSpec(name="rows", sparse=True, width=17, init_scale=1, optimizer=optimizer),
    ]
    keys = rng.permutation(12_001).astype(np.uint64)
    grads = {"dense": rng.random(200_003, "f4"), "rows": rng.random((len(keys), 17), "f4")}
    for count in (1, 3):
        store = Store.private(tables, cpu_backend())
        with threads.limited_to(count):
            for step in (1, 2):
                store.pull({"rows": keys}, create=True)
                store.update(grads, Step(step))
        found.append(store.contents())
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("ids", [3, 5_000, 10**9])
def test_threads_that_meet_at_new_keys_make_one_row_for_each(ids):
    spec = TableSpec(name="rows", sparse=True, width=3, init_scale=1)
    batches, found = np.random.default_rng(0).integers(0, ids, (6, 30_000), np.uint64), []
    for count in (1, 3):
        table, numbers = SparseTable(spec, cpu_backend()), np.empty(batches.shape, np.int64)
        with threads.limited_to(count):
            for keys, own in zip(batches, numbers, strict=True):
                table.find_or_insert(keys, own)
        assert len(table) == len(np.unique(batches))
        np.testing.assert_array_equal(table.keys()[numbers], batches)
        found.append(table.contents())
    np.testing.assert_equal(*found)


def test_a_long_row_is_merged_alike():
    grads, out = np.random.default_rng(0).random((1, 1, 200_003), "f4"), np.ones((1, 200_003), "f4")
    with threads.limited_to(3):
        cpu_backend().kernels.merge(grads, np.zeros(1, np.int32), None, None, 2.0, out)
    np.testing.assert_array_equal(out, 1 + 2 * grads[0])


def test_tasks_run_side_by_side_and_a_failure_reaches_the_caller():
    meeting = threading.Barrier(3, timeout=60)
    with threads.limited_to(3):
        threads.together([meeting.wait] * 3)
        with pytest.raises(ZeroDivisionError):
            threads.together([int, lambda: 1 / 0])
        time.sleep(0.05)  # so that helpers have stopped polling, and must be woken
        threads.together([meeting.wait] * 3)
