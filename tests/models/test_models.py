import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import random_rows
from psbench.data.batch import Batch
from psbench.data.objectives import BINARY, Classes, Number
from psbench.models import MODELS
from psbench.models.base import Design
from psbench.models.slots import Slots
from psbench.tables.backend import reference_backend
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import Step
from psbench.tables.store import Store

LAYOUTS = {
    "one key a slot": random_rows(6, ragged=False),
    "bags": random_rows(9).slice(2, 8),
    "bags with values": replace(
        random_rows(6), values=np.linspace(-1, 2, len(random_rows(6).keys), dtype=np.float32)
    ),
    "weights": replace(random_rows(6, ragged=False), weights=np.float32([0, 1, 4, 0.5, 1, 2])),
    "no keys": random_rows(6, slots=0),
    "no features": random_rows(6, features=0),
    "one slot": random_rows(6, slots=1),
}

OBJECTIVES = {"plain": BINARY, "number": Number(0.3, 2), "classes": Classes(("a", "b", "c"))}
TABLES = {"plain": None, "ctr": Ctr(), "ctr without cvm": Ctr(cvm=False)}


def prepared(name, batch, backend, dtype="float64", ctr=None, objective=BINARY):
    model = MODELS[name](Design(batch, backend, dtype, 3, ctr, objective))
    store = Store.private([replace(table, init_scale=0.5) for table in model.tables], backend)
    store.set_dense(model.initial_weights(seed=0))
    return model, store


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in MODELS for kind in OBJECTIVES] + [("deepfm", "ctr"), ("dlrm", "ctr")],
)
def test_gradients_match_finite_differences(name, kind, layout):
    batch, rng = LAYOUTS[layout], np.random.default_rng(0)
    own = {"ctr": TABLES.get(kind), "objective": OBJECTIVES.get(kind, BINARY)}
    model, store = prepared(name, batch, reference_backend(), **own)
    params = store.pull(model.keys(batch), create=True)
    weights = params.dense | {table: rows.values for table, rows in params.rows.items()}
    for array in weights.values():
        array += rng.normal(0, 0.02, array.shape)  # off the kinks that zero biases make
    grads = {table: grad.copy() for table, grad in model.gradients(params, batch)[1].items()}
    assert grads.keys() == weights.keys()
    for spec in model.tables:
        table, array = spec.name, weights[spec.name]
        nudge, losses = rng.normal(0, 1e-8, array.shape), []
        nudge[..., : spec.counts] = 0  # their columns carry no gradient
        for sign in (1, -2):
            array += sign * nudge
            losses.append(float(model.gradients(params, batch)[0]))
        array += nudge
        assert (losses[0] - losses[1]) / 2 == pytest.approx(
            (grads[table] * nudge).sum(),
            rel=1e-4,
            abs=5e-16,  # the rounding of a loss near 1
        )


@given(
    rows=st.sampled_from([1, 5, 70, 1024, 2100]),
    ids=st.sampled_from([1, 40, 10**6]),
    shape=st.sampled_from(
        [(3, "plain", "float64"), (3, "ctr", "float64"), (16, "plain", "float32")]
    ),
    gaps=st.booleans(),
)
def test_fused_deepfm_equals_the_numpy_reference(backend, rows, ids, shape, gaps):
    batch, (width, kind, dtype) = random_rows(rows + 1, ragged=False, ids=ids), shape
    if gaps:
        kept = np.random.default_rng(rows).random(len(batch.keys)) < 0.7
        batch = replace(batch, keys=batch.keys[kept], offsets=np.cumsum([0, *kept]))
    batch = batch.slice(1, rows + 1)
    fused, plain = (
        MODELS["deepfm"](Design(batch, b, dtype, width, TABLES[kind]))
        for b in (backend, reference_backend())
    )
    assert type(fused) is not type(plain)
    store = Store.private(plain.tables, reference_backend())
    params, rng = store.pull(plain.keys(batch), create=True), np.random.default_rng(0)
    for array in (params.dense["dense"], params.rows["rows"].values):
        array[:] = rng.normal(0, 0.1, array.shape)
    expected_loss, expected = plain.gradients(params, batch)
    # Each model has its own order of keys, and the reference's distinct ones are sorted.
    inverse = np.searchsorted(params.keys["rows"], fused.keys(batch)["rows"]).astype(np.int32)
    params.rows["rows"] = params.rows["rows"]._replace(inverse=inverse)
    loss, grads = fused.gradients(params, batch)
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
    for name, grad in expected.items():
        # In float32, rounding may tip a ReLU over.
        assert np.linalg.norm(grads[name] - grad) <= np.finfo(
            dtype
        ).eps ** 0.5 * 10 * np.linalg.norm(grad)


@pytest.mark.parametrize("width", [1, 3, 16, 41])
@pytest.mark.parametrize("slots", [0, 1, 9])
def test_fused_dlrm_equals_the_numpy_reference(backend, width, slots):
    batch = random_rows(70, slots=slots)
    fused, plain = (
        MODELS["dlrm"](Design(batch, own, "float64", width))
        for own in (backend, reference_backend())
    )
    store = Store.private([replace(t, init_scale=0.5) for t in plain.tables], reference_backend())
    store.set_dense(plain.initial_weights(seed=0))
    params = store.pull(plain.keys(batch), create=True)
    (loss, grads), (expected_loss, expected) = (m.gradients(params, batch) for m in (fused, plain))
    assert float(loss) == pytest.approx(float(expected_loss))
    for name, grad in expected.items():
        np.testing.assert_allclose(grads[name], grad, atol=1e-12)


@pytest.mark.parametrize("kind", ["plain", "ctr"])
@pytest.mark.parametrize("name", MODELS)
def test_an_empty_batch_has_zero_gradients(backend, name, kind):
    batch = random_rows(5).slice(2, 2)
    model, store = prepared(name, batch, backend, "float32", TABLES[kind])
    loss, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
    assert float(loss) == 0
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("name", ["logistic", "fm", "deepfm"])
def test_a_steady_step_allocates_no_arrays(backend, name):
    batch = random_rows(40_000)
    model, store = prepared(name, batch, backend, "float32")

    def step():
        store.update(model.gradients(store.pull(model.keys(batch), create=True), batch)[1], Step(1))

    step()
    tracemalloc.start()
    step()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < batch.labels.nbytes / 2  # NumPy's fixed casting buffers, and views


def one_key(labels):
    samples = len(labels)
    return Batch(
        labels=np.float32(labels),
        dense=np.zeros((samples, 0), np.float32),
        keys=np.zeros(samples, np.uint64),
        slots=1,
    )


def test_cvm_of_54_shows_and_8_clicks(backend):
    batch = one_key([1] * 8 + [0] * 46)
    model, store = prepared("fm", batch, backend, "float32", Ctr())
    _, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
    store.update(grads, Step(1, len(batch)))
    slots = Slots(Design(batch, backend, "float32", 3, Ctr()), linear=True)
    pooled, features, logits = (np.zeros(shape, "f4") for shape in [(54, 1, 3), (54, 2), 54])
    slots.forward(store.pull(model.keys(batch), create=False), batch, pooled, features, logits)
    assert features[0] == pytest.approx([4.007333, -1.810109], abs=1e-5)


def test_counts_stay_exact_in_a_large_batch_of_one_key(backend):
    batch = one_key(np.arange(300_007) % 3 == 0)
    model, store = prepared("logistic", batch, backend, "float32", Ctr())
    _, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
    store.update(grads, Step(1, len(batch)))
    assert store.contents()["rows"].weights[0, :2].tolist() == [300_007, 100_003]


@pytest.mark.parametrize("kind", ["ctr", "ctr without cvm"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_sees_the_counts_only_with_cvm(backend, name, kind):
    batch = LAYOUTS["bags"]
    model, store = prepared(name, batch, backend, "float32", TABLES[kind])
    params = store.pull(model.keys(batch), create=True)
    params.dense["dense"] += 0.01
    before = model.logits(params, batch).copy()
    params.rows["rows"].values[:, :2] = 9, 2
    assert (model.logits(params, batch) != before).any() == TABLES[kind].cvm
