import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from helpers import random_rows
from psbench.models import MODELS
from psbench.tables.backend import reference_backend
from psbench.tables.optimizers import Step
from psbench.tables.store import Store

LAYOUTS = {
    "one key a slot": random_rows(6, ragged=False),
    "bags": random_rows(9).slice(2, 8),
    "bags with values": replace(
        random_rows(6), values=np.linspace(-1, 2, len(random_rows(6).keys), dtype=np.float32)
    ),
    "no keys": random_rows(6, slots=0),
    "no features": random_rows(6, features=0),
    "one slot": random_rows(6, slots=1),
}


def prepared(name, batch, backend, dtype="float64"):
    model = MODELS[name](batch, backend, dtype, 3)
    store = Store.private([replace(table, init_scale=0.5) for table in model.tables], backend)
    store.set_dense(model.initial_weights(seed=0))
    return model, store


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_finite_differences(name, layout):
    batch, rng = LAYOUTS[layout], np.random.default_rng(0)
    model, store = prepared(name, batch, reference_backend())
    params = store.pull(model.keys(batch), create=True)
    weights = params.dense | {table: rows.values for table, rows in params.rows.items()}
    for array in weights.values():
        array += rng.normal(0, 0.02, array.shape)  # off the kinks that zero biases make
    grads = {table: grad.copy() for table, grad in model.gradients(params, batch)[1].items()}
    assert grads.keys() == weights.keys()
    for table, array in weights.items():
        nudge, losses = rng.normal(0, 1e-8, array.shape), []
        for sign in (1, -2):
            array += sign * nudge
            losses.append(model.gradients(params, batch)[0])
        array += nudge
        assert (losses[0] - losses[1]) / 2 == pytest.approx(
            (grads[table] * nudge).sum(), rel=1e-4, abs=0
        )


@pytest.mark.parametrize("name", MODELS)
def test_an_empty_batch_has_zero_gradients(backend, name):
    batch = random_rows(5).slice(2, 2)
    model, store = prepared(name, batch, backend, "float32")
    loss, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
    assert loss == 0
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
