"""What a step of the default model asks of a GPU, as the simulator counts it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from backends.cuda_twins import device_backend, usable_device
from helpers import random_rows
from psbench.models import MODELS
from psbench.models.base import Design
from psbench.tables.backend import reference_backend
from psbench.tables.optimizers import Optimizer, Step
from psbench.tables.sparse import SparseTable
from psbench.tables.store import Store
from psbench_kernels import cpu

pytestmark = pytest.mark.cuda

# The default run on a GPU.
STEPS, BATCH, SLOTS, IDS_A_SLOT, WIDTH = 384, 16_384, 26, 100_000, 16


@pytest.fixture
def stream():
    if not usable_device().SIMULATED:
        pytest.skip("only the simulator counts")
    return usable_device().stream


@pytest.mark.parametrize("weights", [None, np.float32([1, 0, 4, 2, 0.5])])
def test_the_default_model_on_a_device_equals_the_reference(weights):
    rows, results = replace(random_rows(5), weights=weights), []
    for backend in (device_backend(), reference_backend()):
        model, batch = MODELS["deepfm"](Design(rows, backend, "float64", 3)), rows.on(backend)
        store = Store.private(model.tables, backend)
        store.set_dense(model.initial_weights(seed=0))
        loss, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
        loss = float(loss)
        store.update(grads, Step(1))
        logits = model.logits(store.pull(model.keys(batch), create=False), batch)
        results.append([loss, *backend.to_host(logits)])
    np.testing.assert_allclose(*results, rtol=1e-10)


def test_the_default_run_waits_in_one_step_of_twenty_at_most(stream, monkeypatch):
    """The simulator is too slow for its keys, so the CPU's twins fill the device's index."""

    def on_cpu(kernel):
        return lambda *args: kernel(*(getattr(arg, "memory", arg) for arg in args))

    backend, rng = device_backend(), np.random.default_rng(0)
    [_, spec] = MODELS["deepfm"](
        Design(random_rows(1, slots=SLOTS), backend, "float32", WIDTH)
    ).tables
    backend.kernels = SimpleNamespace(
        find_or_insert=on_cpu(cpu.find_or_insert), reindex=on_cpu(cpu.reindex)
    )
    monkeypatch.setattr(backend, "free_bytes", lambda: 40 * 10**9)  # the smallest A100
    table = SparseTable(replace(spec, optimizer=Optimizer(name="adagrad", lr=1)), backend)
    keys, numbers = (backend.xp.empty(BATCH * SLOTS, dtype) for dtype in ("u8", "i8"))
    count, waiting_steps = backend.xp.full(1, BATCH), 0
    for _ in range(STEPS):
        keys.memory[:BATCH] = rng.integers(SLOTS * IDS_A_SLOT, size=BATCH)
        before = stream.synchronisations
        table.find_or_insert(keys, numbers, count)
        waiting_steps += stream.synchronisations > before
    assert len(table) > 0.9 * SLOTS * IDS_A_SLOT
    assert waiting_steps <= STEPS / 20
