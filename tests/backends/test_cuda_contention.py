"""The CUDA twins on batches that span many blocks, a third of which is one key.

Only a GPU runs blocks at once. The simulator takes the same cases small, which checks the tests.
"""

import numpy as np
import pytest

from backends.cuda_twins import OnHostArrays, skewed_keys
from backends.test_kernels import RULES
from psbench_kernels import reference

pytestmark = pytest.mark.cuda


@pytest.fixture
def twins():
    return OnHostArrays()


@pytest.fixture
def count(twins):
    return 300 if twins.device.SIMULATED else 3_000_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def power_of_two_above(number):
    return 1 << int(number).bit_length()


def test_deduplicate_and_split(twins, count, rng):
    keys, scratch = skewed_keys(rng, count), np.zeros(power_of_two_above(2 * count), np.int32)
    distinct, grouped, inverse = np.zeros_like(keys), np.zeros_like(keys), np.zeros(count, np.int32)
    found, counts, expected = np.zeros(1, np.int64), np.zeros(7, np.int64), np.zeros(7, np.int64)
    twins.deduplicate(keys, scratch, distinct, inverse, found)
    assert found[0] == len(np.unique(keys))
    assert np.array_equal(distinct[inverse], keys)

    twins.split_by_shard(distinct, found, inverse, scratch, grouped, counts)
    assert np.array_equal(grouped[inverse], keys)
    regrouped = np.zeros_like(keys)  # the reference keeps the order within a shard
    reference.split_by_shard(grouped, found, inverse, scratch, regrouped, expected)
    assert np.array_equal(regrouped, grouped)
    assert np.array_equal(counts, expected)


def test_too_many_shards_are_refused(twins):
    keys, places = np.zeros(1, np.uint64), np.zeros(1, np.int32)
    with pytest.raises(ValueError, match="4096 shards at most"):
        twins.split_by_shard(keys, np.array([1]), places, places, keys, np.zeros(5000, np.int64))


def test_racing_inserts_make_each_row_once(twins, count, rng):
    keys = skewed_keys(rng, count)
    distinct = len(np.unique(keys))
    weights = []
    for kernels in (reference, twins):
        index = np.zeros((power_of_two_above(1.1 * distinct), 2), np.uint64)
        size, rows = np.zeros(1, np.int64), np.zeros((distinct, 5), np.float32)
        numbers, found = np.zeros((2, count), np.int64)
        kernels.find_or_insert(index, size, rows, keys, None, numbers, 3, np.uint64(7), 0.1)
        assert size[0] == distinct == np.count_nonzero(index[:, 1])

        larger, pulled = np.zeros((2 * len(index), 2), np.uint64), np.ones((count, 3), np.float32)
        kernels.reindex(index, larger)
        kernels.find(larger, keys, found)
        assert np.array_equal(found, numbers)
        kernels.gather(rows, found, pulled)
        weights.append(pulled)
    assert np.array_equal(*weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 17, 300])
def test_merge_loses_no_gradient(twins, count, rng, width, dtype):
    count //= -(-width // 17)
    _, inverse = np.unique(skewed_keys(rng, count), return_inverse=True)
    # Small whole numbers sum exactly in any order.
    grads = rng.integers(-2, 3, (count, 1, width), np.int8).astype(dtype)
    expected, merged = np.ones((2, inverse.max() + 1, width), dtype)
    np.add.at(expected, inverse, grads[:, 0])
    twins.merge(grads, inverse.astype(np.int32), None, None, 1.0, merged)
    assert np.array_equal(merged, expected)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["one long row", "many short rows"])
def test_steps_cover_every_weight(twins, count, rng, rule, shape):
    touched, width = (1, count + 1) if shape == "one long row" else (count // 2 + 1, 2)
    state_columns, terms = RULES[rule]
    numbers, grads = rng.permutation(touched), rng.normal(size=(touched, width))
    expected = rng.uniform(0.5, 1, (touched, width + state_columns(width)))
    rows = expected.copy()
    getattr(reference, rule)(expected, numbers, grads, 0.5, *terms)
    getattr(twins, rule)(rows, numbers, grads, 0.5, *terms)
    np.testing.assert_allclose(rows, expected, rtol=1e-10, atol=1e-12)
