from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import shrunk
from psbench.tables.backend import reference_backend
from psbench.tables.bounds import Bounds
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import Step
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store


def ctr_store(backend, seed=0, decay=0.98, **ctr):
    spec = TableSpec(name="rows", sparse=True, width=5, seed=seed, ctr=Ctr(**ctr))
    return Store.private([replace(spec, bounds=Bounds(decay=decay))], backend)


def read(store, keys):
    values, inverse = store.pull({"rows": np.array(keys, np.uint64)}, create=False).rows["rows"]
    return values[inverse]


def push(store, sums_by_key, samples=7, lr_scale=1.0):
    """Each key's sums are (shows, clicks), and maybe gradients after them."""
    keys = np.array(list(sums_by_key), np.uint64)
    values, inverse = store.pull({"rows": keys}, create=True).rows["rows"]
    means = np.zeros_like(values)
    for place, sums in zip(inverse, sums_by_key.values(), strict=True):
        means[place, : len(sums)] = np.divide(sums, samples)
    store.update({"rows": means}, Step(1, samples, lr_scale))


def test_means_become_sums_and_a_shrink_decays_the_counts(backend):
    store = ctr_store(backend, init_range=0)
    for sums in [(20, 2, 4, 8, 8), (30, 5, -9, 8, 8), (4, 1, 2, 2, -4)]:
        push(store, {9: sums}, samples=77)
    assert shrunk(store.sparse["rows"]) == 0
    assert read(store, [9])[0] == pytest.approx([52.92, 7.84, -0.0195743, -0.025, 0.05], abs=1e-5)


def test_a_schedule_scales_the_rate_but_not_the_counts(backend):
    store = ctr_store(backend)
    push(store, {1: (20, 2, 4)}, lr_scale=0.5)
    assert read(store, [1])[0] == pytest.approx([20, 2, -0.005, 0, 0])


def test_untouched_rows_are_evicted_as_their_scores_decay(backend):
    store = ctr_store(backend)
    push(store, {1: (8, 0), 2: (9, 0), 3: (1, 1)})
    left = {}
    for shrink in range(1, 14):
        if shrunk(store.sparse["rows"]):
            left[shrink] = store.contents()["rows"].keys.tolist()
    assert left == {1: [2, 3], 6: [3], 12: []}


def test_a_strong_row_is_evicted_after_30_shrinks_without_a_push(backend):
    store = ctr_store(backend)
    push(store, {1: (900, 900), 2: (900, 900)})
    evicted = [shrunk(store.sparse["rows"]) for _ in range(5)]
    push(store, {2: (1, 0)})
    evicted += [shrunk(store.sparse["rows"]) for _ in range(35)]
    assert [shrink for shrink, count in enumerate(evicted, start=1) if count] == [31, 36]


def test_an_embedding_depends_only_on_the_seed_and_the_key(backend):
    early, late, reseeded = ctr_store(backend), ctr_store(backend), ctr_store(backend, seed=1)
    push(late, dict.fromkeys(range(100, 1100), (10, 10)))
    push(late, {7: (9, 9)})
    assert not read(late, [7])[0, 3:].any()
    for store in (early, late, reseeded):
        push(store, {7: (10, 10)})
    np.testing.assert_array_equal(read(late, [7])[0, 3:], read(early, [7])[0, 3:])
    assert (read(reseeded, [7])[0, 3:] != read(early, [7])[0, 3:]).all()
    drawn = read(late, range(100, 1100))[:, 3:]
    assert np.histogram(drawn, bins=4, range=(-1e-4, 1e-4))[0].min() > 440


@given(
    steps=st.lists(st.dictionaries(st.integers(0, 60), st.integers(1, 9)), max_size=6),
    on_reference=st.booleans(),
)
def test_a_shrinking_table_behaves_like_a_dict(backend, steps, on_reference):
    store = ctr_store(reference_backend() if on_reference else backend, decay=0.5)
    clicks = {}
    for step in steps:
        push(store, {key: (count, count) for key, count in step.items()})
        halved = {key: (clicks.get(key, 0) + step.get(key, 0)) / 2 for key in clicks | step}
        clicks = {key: count for key, count in halved.items() if count >= 0.8}
        assert shrunk(store.sparse["rows"]) == len(halved) - len(clicks)
        assert len(store.sparse["rows"]) == len(clicks)
        assert read(store, range(61))[:, 1].tolist() == [clicks.get(key, 0) for key in range(61)]


def test_a_plain_table_does_not_shrink(backend):
    store = Store.private([TableSpec(name="rows", sparse=True, width=2)], backend)
    push(store, {1: (0, 0)})
    assert (shrunk(store.sparse["rows"]), len(store.sparse["rows"])) == (0, 1)


def test_changes_from_elsewhere_keep_a_row_alive_and_outlast_its_embeddings_start(backend):
    store = ctr_store(backend, expire_after=1)
    push(store, {1: (5, 5)})
    for _ in range(3):
        store.readers["rows", 0].add(np.float32([[0, 0, 0, 1, 2]]))
        assert shrunk(store.sparse["rows"]) == 0
    push(store, {1: (9, 9)})
    assert 0 < np.abs(read(store, [1])[0, 3:] - [3, 6]).max() < 2e-4
