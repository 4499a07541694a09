import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psbench.tables.optimizers import RULES, Optimizer, Step
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store

keys_of = st.lists(st.integers(0, 60) | st.integers(2**64 - 3, 2**64 - 1), max_size=50)


def read(store, keys, create=True, name="rows"):
    values, inverse = store.pull({name: np.array(keys, np.uint64)}, create).rows[name]
    return values[inverse]


def sparse_store(backend, name="rows", **spec):
    return Store.private([TableSpec(name=name, sparse=True, **{"width": 3} | spec)], backend)


@given(steps=st.lists(keys_of, max_size=6))
def test_a_table_behaves_like_a_dict(backend, steps):
    store, counts = sparse_store(backend), {}
    for step, keys in enumerate(steps, start=1):
        assert read(store, keys)[:, 0].tolist() == [counts.get(key, 0) for key in keys]
        store.update({"rows": -np.ones((len(set(keys)), 3), np.float32)}, Step(step))
        counts |= {key: counts.get(key, 0) + 1 for key in keys}
    contents = store.contents()["rows"]
    assert dict(zip(contents.keys.tolist(), contents.weights[:, 2], strict=True)) == counts


def test_a_row_starts_the_same_whenever_it_is_made(backend):
    early, late = (sparse_store(backend, init_scale=0.1) for _ in range(2))
    first = read(early, [7])
    read(late, range(100, 50_000))
    assert first.all()
    np.testing.assert_array_equal(read(late, [7]), first)
    assert (read(sparse_store(backend, init_scale=0.1, seed=1), [7]) != first).all()
    assert (read(sparse_store(backend, "other", init_scale=0.1), [7], name="other") != first).all()


def test_reading_without_training_makes_no_rows(backend):
    store = sparse_store(backend, init_scale=0.1)
    assert not read(store, [1, 2], create=False).any()
    assert len(store.sparse["rows"]) == 0


def textbook(name, weights, grads, lr):
    """PyTorch's, FBGEMM's and McMahan's equations, as they are published."""
    first = second = np.zeros_like(weights)
    beta, l1, l2 = 1e-4, 0.3, 0.5
    for step, g in enumerate(grads, start=1):
        if name == "sgd":
            weights = weights - lr * g
        elif name == "momentum":
            first = 0.9 * first + g
            weights = weights - lr * first
        elif name in ("adagrad", "rowwise-adagrad"):
            second = second + (g * g if name == "adagrad" else np.mean(g * g))
            weights = weights - lr * g / (np.sqrt(second) + 1e-8)
        elif name == "adam":
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
            root = np.sqrt(second / (1 - 0.999**step))
            weights = weights - lr * first / (1 - 0.9**step) / (root + 1e-8)
        else:
            sigma = (np.sqrt(second + g * g) - np.sqrt(second)) / lr
            first, second = first + g - sigma * weights, second + g * g
            shrunk = np.where(abs(first) <= l1, 0, first - np.sign(first) * l1)
            weights = -shrunk / ((beta + np.sqrt(second)) / lr + l2)
    return weights


@pytest.mark.parametrize("name", RULES)
def test_optimizers_follow_their_published_equations(backend, name):
    optimizer = Optimizer(name=name, lr=0.1, l1=0.3, l2=0.5)
    specs = [
        TableSpec(
            name=table, sparse=table == "rows", width=11, optimizer=optimizer, dtype="float64"
        )
        for table in ("rows", "dense")
    ]
    store, grads = Store.private(specs, backend), np.random.default_rng(0).normal(size=(5, 11))
    read(store, [4])
    for step, grad in enumerate(grads, start=1):
        read(store, [3])
        store.update({"rows": grad[None], "dense": grad}, Step(step))
    np.testing.assert_allclose(read(store, [3])[0], textbook(name, np.zeros(11), grads, 0.1))
    dense_rule = name.removeprefix("rowwise-")
    np.testing.assert_allclose(
        store.dense["dense"].weights, textbook(dense_rule, np.zeros(11), grads, 0.1)
    )
    assert not read(store, [4]).any()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("lr", "grad"), [(0.0, 0.5), (0.1, 0.0)])
def test_no_rate_or_no_gradient_keeps_the_initial_weights(backend, name, lr, grad):
    store = sparse_store(backend, init_scale=1, optimizer=Optimizer(name=name, lr=lr))
    start = read(store, [1])
    for step in (1, 2):
        store.update({"rows": np.full((1, 3), grad, np.float32)}, Step(step))
    np.testing.assert_allclose(read(store, [1]), start, rtol=1e-5)
