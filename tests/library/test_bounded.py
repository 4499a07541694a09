"""Bounded tables in a user's own loop."""

import numpy as np
import pytest
import torch
from torch import nn, optim

from library.workers import SYNCHRONOUS, on_workers, servers
from psbench import ArrayWorker
from psbench.torch import DistributedOptimizer, EmbeddingBag

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_arrays_admit_evict_and_expire_across_a_save(cluster, tmp_path, strategy):
    folder, keys = cluster.everyone.broadcast(str(tmp_path)), np.arange(6)
    bounds = {"admit_after": 2, "capacity": 3, "expire_after": 1} | servers(cluster)

    def program():
        given = {"w": np.ones(1)}, {"t": 1}
        with ArrayWorker(*given, strategy=strategy, lr=1, init_scale=0, **bounds) as worker:

            def step(own):  # all workers have the key, which is still one occurrence
                worker.step({"t": (own, -np.ones((len(own), 1)))})

            step(keys)
            worker.save(folder)
            worker.load(folder)
            for count in (5, 3):
                step(keys[:count])
            assert worker.rows("t", keys, train=False).ravel() == pytest.approx([2, 2, 2, 1, 1, 0])
            first = worker.shrink()["t"]
            step(keys[:1])
            second = worker.shrink()["t"]
            assert worker.rows("t", keys, train=False).ravel() == pytest.approx([3, 0, 0, 0, 0, 0])
        assert (first.rows, first.waiting, first.evicted) == (3, 1, 2)
        assert (second.rows, second.waiting, second.expired, second.forgotten) == (1, 0, 2, 1)

    on_workers(program)


@pytest.mark.parametrize("strategy", ["sharded", "ps-sync", "ps-async"])
def test_a_shrink_misleads_no_lookup_that_was_made_ahead(cluster, strategy):
    """Keys 0 to 39 come once, and the rest at every step, so that a shrink moves their rows."""
    batches = [torch.arange(40 * (step > 0), 44)[None] for step in range(6)]

    def program():
        model = nn.Sequential(EmbeddingBag(1, init_scale=0))
        options = {"strategy": strategy, "capacity": 4} | servers(cluster)
        with DistributedOptimizer(optim.SGD(model.parameters(), 1), model, **options) as worker:
            for step, keys in enumerate(worker.ahead(batches, inputs=lambda keys: keys)):
                worker.zero_grad()
                (-model(keys).sum()).backward()
                worker.step()
                if step == 2:
                    assert worker.shrink()["0.rows"].evicted == 40
            rows = worker.get_state()["rows"]["0.rows"]
            assert rows["keys"].tolist() == [40, 41, 42, 43]
            updates = 6 * (1 if strategy in SYNCHRONOUS else worker.workers)
            assert rows["values"].ravel() == pytest.approx([updates] * 4)

    on_workers(program)
