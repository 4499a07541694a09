"""Admission, expiry and capacity in one process, against a model made of dicts."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.cuda_twins import device_backend
from helpers import shrunk
from psbench.tables.backend import cpu_backend, reference_backend
from psbench.tables.bounds import Bounds
from psbench.tables.optimizers import RULES, Optimizer, Step
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store

SHRINK = None
KEYS = st.sets(st.integers(0, 25) | st.just(2**64 - 1), min_size=1)


def store_with(backend, optimizer="sgd", init_scale=0, **bounds):
    rule = Optimizer(name=optimizer, lr=1)
    spec = TableSpec(
        name="t",
        sparse=True,
        width=3,
        optimizer=rule,
        init_scale=init_scale,
        bounds=Bounds(**bounds),
    )
    return Store.private([spec], backend)


def step(store, keys):
    """Adds 1 to each key's weights under SGD. Returns the first weight that each had."""
    backend = store.backend
    with backend.graph():
        keys = backend.to_device(np.array(list(keys), np.uint64))
        values, inverse = store.pull({"t": keys}, create=True).rows["t"]
        grads = backend.to_device(np.full(values.shape, -1, np.float32))
        store.update({"t": grads}, Step(1))
    return backend.to_host(values)[backend.to_host(inverse), 0].tolist()


def follows_the_model(backend, events, **bounds):
    store = store_with(backend, decay=0.5, **bounds)
    table, limits = store.sparse["t"], Bounds(**bounds)
    weights, uses, ages, counts, dropped = {}, Counter(), Counter(), Counter(), Counter()
    fresh = set()
    for keys in events:
        if keys is not SHRINK:
            assert step(store, keys) == [weights.get(key, 0) for key in keys]
            for key in keys:
                if key not in weights:
                    counts[key] += 1
                    fresh.add(key)
                    if counts[key] < limits.admit_after:
                        dropped["gradients"] += 1
                        continue
                    del counts[key], uses[key]
                weights[key], ages[key] = weights.get(key, 0) + 1, 0
                uses[key] += 1
            continue
        shrunk(table)
        kept = set(table.keys().tolist())
        ages.update(weights.keys())
        alive = {key for key in weights if ages[key] <= (limits.expire_after or np.inf)}
        assert kept <= alive
        assert len(kept) == min(len(alive), limits.capacity or np.inf)
        assert all(uses[lost] <= uses[key] for lost in alive - kept for key in kept)
        dropped.update(expired=len(weights) - len(alive), evicted=len(alive - kept))
        dropped.update(forgotten=len(counts.keys() - fresh))
        weights = {key: weights[key] for key in kept}
        uses = Counter({key: count / 2 for key, count in uses.items()})
        counts, fresh = Counter({key: counts[key] for key in fresh & counts.keys()}), set()
    keys, values, _ = table.contents()
    assert dict(zip(keys.tolist(), values[:, 0].tolist(), strict=True)) == weights
    census = table.census()
    del census["size_bytes"], census["most_rows"]
    assert census == dropped + Counter(rows=len(weights), waiting=len(counts))
    return dropped


@given(
    events=st.lists(KEYS | st.just(SHRINK), min_size=5, max_size=25),
    admit_after=st.integers(1, 3),
    capacity=st.none() | st.integers(1, 12),
    expire_after=st.none() | st.integers(1, 2),
)
@pytest.mark.parametrize("make_backend", [reference_backend, cpu_backend])
def test_a_bounded_table_follows_the_model(
    make_backend, events, admit_after, capacity, expire_after
):
    bounds = {"admit_after": admit_after, "capacity": capacity, "expire_after": expire_after}
    follows_the_model(make_backend(), events, **bounds)


@pytest.mark.parametrize("admit_after", [1, 2])
@pytest.mark.parametrize(
    "make_backend", [cpu_backend, pytest.param(device_backend, marks=pytest.mark.cuda)]
)
def test_drifting_keys_are_admitted_evicted_and_expired(make_backend, admit_after):
    rng, events = np.random.default_rng(0), []
    for first in range(0, 40, 10):
        events += [set(rng.integers(first, first + 20, 12).tolist()) for _ in range(3)] + [SHRINK]
    bounds = {"admit_after": admit_after, "capacity": 6, "expire_after": 1}
    dropped = follows_the_model(make_backend(), events, **bounds)
    assert len(+dropped) == 2 * admit_after


@pytest.mark.parametrize("optimizer", RULES)
@pytest.mark.parametrize("make_backend", [reference_backend, cpu_backend])
def test_a_capacity_that_is_never_reached_changes_nothing(make_backend, optimizer):
    stores = [store_with(make_backend(), optimizer, 0.1, capacity=most) for most in (None, 9)]
    for store in stores:
        for keys in ([1, 2, 3], [2, 4], [4, 1]):
            step(store, keys)
            shrunk(store.sparse["t"])
    plain, bounded = (next(store.sparse["t"].export(99)) for store in stores)
    np.testing.assert_array_equal(*(rows[np.argsort(keys)] for keys, rows in (plain, bounded)))


def test_a_key_that_was_found_before_its_admission_reads_its_row(backend):
    store = store_with(backend, admit_after=2)
    step(store, [7])
    (reader := store.readers["t", 1]).locate(np.uint64([7]))
    step(store, [7])
    assert reader.located().tolist() == [[1, 1, 1]]


def test_a_waiting_key_takes_under_14_bytes(backend):
    store, keys = store_with(backend, admit_after=3), 200_000
    for _ in range(2):
        for first in range(0, keys, 5000):
            step(store, range(first, first + 5000))
    census = store.sparse["t"].census()
    assert (census["rows"], census["waiting"]) == (0, keys)
    assert census["size_bytes"] < 14 * keys
