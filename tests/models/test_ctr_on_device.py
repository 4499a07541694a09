"""Models and CTR tables on device arrays, against the same source on the host."""

from dataclasses import replace

import numpy as np
import pytest

from backends.cuda_twins import device_backend
from helpers import random_rows, shrunk
from psbench.models import MODELS
from psbench.models.base import Design
from psbench.tables.backend import reference_backend
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import Step
from psbench.tables.store import Store

pytestmark = pytest.mark.cuda


def trained(name, backend):
    rows = random_rows(8, ids=12)
    model = MODELS[name](Design(rows, backend, "float64", 2, Ctr(embedx_threshold=0.15)))
    store = Store.private(model.tables, backend)
    store.set_dense(model.initial_weights(seed=0))
    arrays = {part: getattr(rows, part) for part in ("labels", "dense", "keys", "offsets")}
    batch = replace(rows, **{part: backend.to_device(array) for part, array in arrays.items()})
    evicted = []
    for step in (1, 2, 3):
        _, grads = model.gradients(store.pull(model.keys(batch), create=True), batch)
        store.update(grads, Step(step, len(batch)))
        evicted.append(shrunk(store.sparse["rows"]))
    return evicted, store.contents()


@pytest.mark.parametrize("name", ["deepfm", "dlrm"])
def test_training_and_shrinking_on_a_device_equal_the_host(name):
    evicted, tables = trained(name, device_backend())
    expected_evicted, expected = trained(name, reference_backend())
    assert evicted == expected_evicted
    assert min(evicted) > 0
    assert expected["rows"].weights[:, 3:].any()
    for table, contents in expected.items():
        for actual, wanted in zip(tables[table], contents, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-10)
