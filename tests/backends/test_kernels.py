"""Every backend's kernels against the NumPy reference."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.cuda_twins import OnHostArrays
from psbench.tables.backend import cpu_backend, reference_backend
from psbench_kernels import cpu, reference
from psbench_kernels.reference.deepfm import HIDDEN, TOP

LARGEST_KEY = 2**64 - 1
any_key = st.one_of(
    st.sampled_from([0, 1, 2, 2**63, LARGEST_KEY]), st.integers(0, 9), st.integers(0, LARGEST_KEY)
)
key_lists = st.lists(any_key, max_size=40).map(lambda keys: np.array(keys, np.uint64))
seeds = st.integers(0, 2**32)
widths = st.sampled_from([1, 3, 8, 16, 17, 41])
dtypes = st.sampled_from([np.float32, np.float64])

# Each rule's state columns for a width, and its terms after `scale`.
RULES = {
    "sgd": (lambda width: 0, (0.1,)),
    "momentum": (lambda width: width, (0.1, 0.9)),
    "adagrad": (lambda width: width, (0.1, 1e-8)),
    "rowwise_adagrad": (lambda width: 1, (0.1, 1e-8)),
    "adam": (lambda width: 2 * width, (0.1, 1e-8, 0.1, 0.001)),
    "ftrl": (lambda width: 2 * width, (0.1, 0.5, 0.05, 0.2)),
}

BACKENDS = {"reference": lambda: reference, "cpu": lambda: cpu, "cuda": OnHostArrays}
TUNED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module", params=TUNED)
def tuned(request):
    return BACKENDS[request.param]()


@pytest.fixture(scope="module", params=["reference", *TUNED])
def kernels(request):
    return BACKENDS[request.param]()


def assert_close(actual, expected):
    tolerance = 2e-5 if expected.dtype == np.float32 else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def deduplicated(kernels, keys):
    scratch = np.full(128, 5, np.int32)
    distinct, inverse = np.empty_like(keys), np.empty(len(keys), np.int32)
    count = np.full(1, 77)
    kernels.deduplicate(keys, scratch, distinct, inverse, count)
    return distinct, count, inverse


@pytest.mark.parametrize("name", reference.__all__)
def test_twins_share_name_and_arguments(tuned, name):
    twin = getattr(tuned, name)
    arguments = inspect.signature(getattr(twin, "py_func", twin)).parameters
    assert list(arguments) == list(inspect.signature(getattr(reference, name)).parameters)


@given(keys=key_lists)
def test_deduplicate_lists_each_key_once(kernels, keys):
    distinct, count, inverse = deduplicated(kernels, keys)
    assert sorted(distinct[: count[0]].tolist()) == sorted(set(keys.tolist()))
    assert distinct[inverse].tolist() == keys.tolist()


@given(keys=key_lists, shards=st.integers(1, 7))
def test_split_by_shard_agrees_on_owners(tuned, keys, shards):
    owned = []
    for kernels in (reference, tuned):
        distinct, count, inverse = deduplicated(reference, keys)
        grouped, counts = np.empty_like(distinct), np.full(shards, 9)
        kernels.split_by_shard(distinct, count, inverse, np.full(64, 3, np.int32), grouped, counts)
        assert grouped[inverse].tolist() == keys.tolist()
        owned.append([set(part.tolist()) for part in np.split(grouped, np.cumsum(counts))[:-1]])
    assert owned[0] == owned[1]


def test_small_ids_spread_evenly_over_shards():
    keys, counts = np.arange(9000, dtype=np.uint64), np.zeros(3, np.int64)
    reference.split_by_shard(keys, [9000], np.arange(9000), None, np.empty_like(keys), counts)
    assert counts.min() > 2800


@given(first=key_lists, second=key_lists, width=widths, dtype=dtypes)
def test_rows_are_made_once_and_alike(tuned, first, second, width, dtype):
    weights = []
    for kernels in (reference, tuned):
        index, larger = np.zeros((64, 2), np.uint64), np.zeros((128, 2), np.uint64)
        size, rows = np.zeros(1, np.int64), np.zeros((80, 2 * width), dtype)
        making = (width, np.uint64(LARGEST_KEY - 4), 0.1)
        made, found = np.empty(len(first), np.int64), np.empty(len(second), np.int64)
        kernels.find_or_insert(index, size, rows, first, None, made, *making)
        kernels.reindex(index, larger)

        kernels.find(larger, second, found)
        number_of = dict(zip(first.tolist(), made.tolist(), strict=True))
        assert found.tolist() == [number_of.get(key, -1) for key in second.tolist()]
        before, after = np.ones((2, len(second), width), dtype)
        kernels.gather(rows, found, before)

        kernels.find_or_insert(larger, size, rows, second, None, found, *making)
        kernels.gather(rows, found, after)
        assert size[0] == len({*first.tolist(), *second.tolist()})
        assert {*made.tolist(), *found.tolist()} == set(range(size[0]))
        assert not rows[:, width:].any()
        weights.append((before, after))
    np.testing.assert_array_equal(*weights)


def test_keys_past_the_count_get_no_row(kernels):
    index, rows = np.zeros((8, 2), np.uint64), np.zeros((4, 1), np.float32)
    size, numbers, keys = np.zeros(1, np.int64), np.full(3, 9), np.uint64([5, 6, 7])
    kernels.find_or_insert(index, size, rows, keys, np.array([1]), numbers, 1, np.uint64(0), 0.1)
    assert (size[0], numbers.tolist()) == (1, [0, 9, 9])


def test_initial_weights_are_uniform_and_follow_the_seed():
    keys, drawn = np.arange(2000, dtype=np.uint64), []
    for seed in (1, 2):
        index, rows = np.zeros((4096, 2), np.uint64), np.zeros((2000, 4), np.float32)
        size, numbers = np.zeros(1, np.int64), np.empty(2000, np.int64)
        reference.find_or_insert(index, size, rows, keys, None, numbers, 4, np.uint64(seed), 0.5)
        drawn.append(rows[numbers])
    assert np.histogram(drawn[0], bins=4, range=(-0.5, 0.5))[0].min() > 1850
    correlations = np.corrcoef(np.hstack(drawn).T) - np.eye(8)
    assert np.abs(correlations).max() < 0.1


def random_bags(rng, layout, samples, slots):
    sizes = rng.integers(0, 4, samples * slots)
    offsets = 7 + np.concatenate(([0], np.cumsum(sizes)))
    count = {"one": len(sizes), "even": 3 * len(sizes)}.get(layout, sizes.sum())
    inverse = rng.integers(0, 5, count).astype(np.int32)
    values = rng.normal(size=count).astype(np.float32) if layout == "valued" else None
    return inverse, offsets if layout in ("ragged", "valued") else None, values


def padded(rng, shape, dtype):
    """An array, and a function giving the view of it that models pass: rows with a gap between."""
    columns = int(np.prod(shape[1:]))
    whole = rng.normal(size=(shape[0], columns + 2)).astype(dtype)
    return whole, lambda array: array[:, 1 : columns + 1].reshape(shape)


@pytest.mark.parametrize("layout", ["one", "even", "ragged", "valued"])
@given(seed=seeds, samples=st.integers(0, 5), width=widths, dtype=dtypes)
def test_pool_and_merge(tuned, layout, seed, samples, width, dtype):
    rng = np.random.default_rng(seed)
    bags = random_bags(rng, layout, samples, 3)
    rows, as_rows = padded(rng, (5, width), dtype)
    pooled, as_bags = padded(rng, (samples, 3, width), dtype)
    results = []
    for kernels in (reference, tuned):
        out, merged = pooled.copy(), rows.copy()
        kernels.pool(as_rows(rows), *bags, as_bags(out))
        kernels.merge(as_bags(pooled), *bags, 0.3, as_rows(merged))
        results.append(np.concatenate([out.ravel(), merged.ravel()]))
    assert_close(results[1], results[0])


def test_pool_and_merge_by_hand(kernels):
    bags = np.array([1, 0, 1], np.int32), np.array([4, 6, 6, 7]), np.array([1, 2, 3], np.float32)
    pooled, merged = np.ones((1, 3, 1), np.float32), np.ones((2, 1), np.float32)
    kernels.pool(np.array([[10], [100]], np.float32), *bags, pooled)
    kernels.merge(pooled, *bags, 0.5, merged)
    assert pooled.ravel().tolist() == [120, 0, 300]
    assert merged.ravel().tolist() == [121, 511]


@given(seed=seeds, samples=st.integers(0, 5), slots=st.integers(1, 4), width=widths, dtype=dtypes)
def test_interactions(tuned, seed, samples, slots, width, dtype):
    rng = np.random.default_rng(seed)
    pooled, as_bags = padded(rng, (samples, slots, width), dtype)
    start = rng.normal(size=samples).astype(dtype)
    results = []
    for kernels in (reference, tuned):
        sums, logits, grads = np.ones((samples, width), dtype), start.copy(), 2 * pooled
        kernels.interact(as_bags(pooled), sums, logits)
        kernels.interact_backward(as_bags(pooled), sums, start, as_bags(grads))
        results.append(np.concatenate([sums.ravel(), logits, grads.ravel()]))
    assert_close(results[1], results[0])


@given(seed=seeds, samples=st.integers(0, 5), width=widths, dtype=dtypes)
def test_relu_layers(tuned, seed, samples, width, dtype):
    results = []
    for kernels in (reference, tuned):
        rng = np.random.default_rng(seed)
        outputs, grads = rng.normal(size=(2, samples, width)).astype(dtype)
        outputs[:1, 0] = np.nan  # divergence must stay visible
        kernels.bias_relu(outputs, rng.normal(size=width).astype(dtype))
        kernels.relu_backward(outputs, grads)
        results.append(np.stack([outputs, grads]))
    assert_close(results[1], results[0])


@pytest.mark.parametrize("rule", RULES)
@given(seed=seeds, touched=st.integers(0, 6), width=widths, dtype=dtypes)
def test_optimizer_steps(tuned, rule, seed, touched, width, dtype):
    state_columns, terms = RULES[rule]
    results = []
    for kernels in (reference, tuned):
        rng = np.random.default_rng(seed)
        rows = np.zeros((6, width + state_columns(width)), dtype)
        rows[:, :width] = rng.normal(size=(6, width))
        for _ in range(3):
            grads = rng.normal(size=(touched, width)) * (rng.random((touched, width)) > 0.2)
            numbers = rng.permutation(np.arange(-1, 6))[:touched]
            getattr(kernels, rule)(rows, numbers, grads.astype(dtype), 0.5, *terms)
        results.append(rows)
    assert_close(results[1], results[0])


def deepfm_passes(backend, layout, samples, width, dtype):
    """All that the fused network writes, on this backend."""
    rng, slots, features = np.random.default_rng(0), 3, 2

    def normal(*shape):
        return rng.normal(0, 0.3, shape).astype(dtype)

    inverse, *rest = random_bags(rng, "one" if layout == "by slot" else layout, samples, slots)
    inverse = np.asfortranarray(inverse.reshape(samples, slots)) if layout == "by slot" else inverse
    network = backend.kernels.deepfm.Network(backend, dtype, np.ones(slots), width)
    if not network.suits(*rest):
        return None
    rows, row_grads = normal(5, width + 1), normal(5, width + 1)
    size = (slots * width + features + 1 + TOP) * HIDDEN + 2 * TOP + features + 1
    inputs = (inverse, *rest), normal(samples, features), normal(size)
    network.forward(rows[:, :-1], rows[:, -1:], *inputs)
    network.predict(predicted := normal(samples))
    written = [predicted]
    for labels in (rng.integers(0, 2, samples).astype(np.float32), None):
        outputs = normal(samples), normal(samples), normal(size)
        network.backward(labels, *outputs, row_grads[:, :-1], row_grads[:, -1:])
        written += [*outputs, row_grads.copy()]
    return np.concatenate(written, axis=None)


@pytest.mark.parametrize("layout", ["one", "by slot", "ragged", "valued"])
@pytest.mark.parametrize(("width", "dtype"), [(3, np.float64), (16, np.float32)])
@pytest.mark.parametrize("samples", [0, 1, 37])
def test_the_passes_of_deepfm(layout, samples, width, dtype):
    case = layout, samples, width, dtype
    actual = deepfm_passes(cpu_backend(), *case)
    if actual is None:  # left to the general kernels
        assert layout in ("ragged", "valued")
    else:
        assert_close(actual, deepfm_passes(reference_backend(), *case))
