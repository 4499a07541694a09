"""The row cache on every backend's kernels."""

from collections import Counter

import numpy as np
import pytest

from backends.cuda_twins import device_backend, skewed_keys
from psbench.tables.backend import cpu_backend, reference_backend
from psbench.tables.cache import RowCache
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels.reference.cache import MOST_USES

BACKENDS = {"reference": reference_backend, "cpu": cpu_backend, "cuda": device_backend}
TUNED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SPEC = TableSpec(name="rows", sparse=True, width=2)


class User:
    """A fetched row holds its key and the step at which it was asked for."""

    def __init__(self, backend, capacity, bound):
        self.backend = backend = BACKENDS[backend]()
        self.cache = RowCache(SPEC, backend, capacity * RowCache.row_bytes(SPEC), bound)

    def pull(self, keys, pull=0, ahead=0):
        backend = self.backend
        lookup = self.cache.look_up(backend.to_device(np.uint64(keys)), pull, ahead)
        missed = backend.to_host(lookup.missed_keys)
        fetched = np.float32([[key, lookup.step] for key in missed[::-1]]).reshape(-1, 2)
        inverse = np.arange(len(missed), dtype=np.int32)[::-1].copy()
        self.cache.fill(lookup, Rows(backend.to_device(fetched), backend.to_device(inverse)))
        return lookup

    def read(self, lookup):
        values, inverse = map(self.backend.to_host, lookup.rows)
        return values[inverse].tolist()

    def push(self, lookup):
        """A gradient of 1 for each key. Returns the sums that leave."""
        grads = self.backend.xp.ones((len(lookup.keys), 2), np.float32)
        return self.sums(*self.cache.commit(lookup, grads))

    def sums(self, keys, sums):
        total = Counter()
        for key, row in zip(*map(self.backend.to_host, (keys, sums)), strict=True):
            assert row[0] == row[1]
            total[int(key)] += int(row[0])
        return total


def history(user, ahead, seed):
    """For each step its keys, what it read and what left; and what was left in the end."""
    rng, opened, steps = np.random.default_rng(seed), [], []
    for number in range(14):
        keys = (rng.zipf(1.5, rng.integers(70)) % 24).tolist()
        opened.append((keys, user.pull(keys, number % (ahead + 1), len(opened))))
        if len(opened) > ahead:
            keys, lookup = opened.pop(0)
            steps.append((keys, user.read(lookup), user.push(lookup)))
    return steps, user.sums(*user.cache.drain())


@pytest.mark.parametrize("backend", TUNED)
@pytest.mark.parametrize(("ahead", "bound"), [(0, 4), (1, 5), (2, 2)])
def test_a_roomy_cache_reads_and_lets_out_what_the_reference_does(backend, ahead, bound):
    ours, expected = (history(User(b, 40, bound), ahead, seed=0) for b in (backend, "reference"))
    assert ours == expected


@pytest.mark.parametrize("backend", ["reference", *TUNED])
@pytest.mark.parametrize(("capacity", "ahead"), [(1, 0), (5, 1), (13, 0)])
def test_a_full_cache_loses_no_gradient_and_keeps_no_row_too_long(backend, capacity, ahead):
    steps, drained = history(User(backend, capacity, bound=4), ahead, seed=1)
    inside = Counter()
    for number, (keys, rows, left) in enumerate(steps):
        assert [key for key, _ in rows] == keys
        assert all(number - fetched < 4 for _, fetched in rows)
        inside.update(set(keys))
        inside.subtract(left)
        assert min(inside.values(), default=0) >= 0
        assert len(+inside) <= capacity
    assert +inside == drained


@pytest.mark.parametrize("backend", ["reference", *TUNED])
def test_a_row_leaves_when_it_is_overused_displaced_or_old(backend):
    user = User(backend, capacity=3, bound=5)
    assert user.push(user.pull([1] * MOST_USES + [2] * (MOST_USES - 2))) == {1: 1}
    assert user.push(user.pull([2, 3])) == {}
    assert user.push(user.pull([2, 4])) == {2: 3}
    assert user.push(user.pull([3, 5])) == {}
    assert user.push(user.pull([6])) == {3: 2}
    assert user.sums(*user.cache.commit(None, None)) == {}
    assert user.read(user.pull([4, 5], pull=1, ahead=1)) == [[4, 6], [5, 3]]
    assert user.sums(*user.cache.commit(None, None)) == {4: 1}


@pytest.mark.parametrize("backend", TUNED)
def test_batches_that_span_many_blocks_read_their_rows_and_lose_no_gradient(backend):
    backend, rng = BACKENDS[backend](), np.random.default_rng(0)
    count, to_host = 60 if backend.name == "cuda-sim" else 300_000, backend.to_host
    cache = RowCache(SPEC, backend, count // 5 * RowCache.row_bytes(SPEC), bound=3)

    def rows_of(keys):
        return np.float32([keys % 997 + 1, keys % 991 + 1]).T.copy()

    pushed, left, hits = [], [], 0
    for _ in range(5):
        keys = skewed_keys(rng, count)
        lookup = cache.look_up(backend.to_device(keys), pull=0, ahead=0)
        distinct, missed = to_host(lookup.keys).copy(), to_host(lookup.missed_keys)
        in_order = backend.xp.arange(len(missed), dtype=np.int32)
        cache.fill(lookup, Rows(backend.to_device(rows_of(missed)), in_order))
        values, inverse = map(to_host, lookup.rows)
        np.testing.assert_array_equal(values[inverse], rows_of(keys))
        hits += len(distinct) - len(missed)
        pushed.append((distinct, rows_of(distinct)))
        left.append(tuple(map(to_host, cache.commit(lookup, backend.to_device(rows_of(distinct))))))
    left.append(tuple(map(to_host, cache.drain())))

    def totals(parts):
        keys, rows = map(np.concatenate, zip(*parts, strict=True))
        distinct, inverse = np.unique(keys, return_inverse=True)
        return distinct, [np.bincount(inverse, column) for column in rows.T]

    np.testing.assert_equal(totals(left), totals(pushed))
    assert hits > count // 5
