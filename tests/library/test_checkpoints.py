"""What each framework's servers write is the state that its wrapper has."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
import torch
from thinc.api import Adam, Linear

import psbench.jax
import psbench.thinc
import psbench.torch
from library.workers import on_workers, servers

pytestmark = pytest.mark.mpi


def with_torch(**options):
    model = torch.nn.Linear(1025, 1024)  # so large that its weight is split over the servers
    worker = psbench.torch.DistributedOptimizer(
        torch.optim.Adam(model.parameters()), model, **options
    )
    model(torch.rand(1025)).square().sum().backward()
    worker.step()
    return worker


def with_jax(**options):
    params = {"a": np.ones((2, 3), "f"), "b": np.ones((), "f")}
    worker = psbench.jax.DistributedOptimizer(optax.adam(0.1), params, **options)
    worker.step(
        {
            name: np.float32(np.random.default_rng().random(own.shape))
            for name, own in params.items()
        }
    )
    return worker


def with_thinc(**options):
    model = Linear(2, 3).initialize()
    worker = psbench.thinc.DistributedOptimizer(Adam(), model, **options)
    worker((model.id, "b"), model.get_param("b"), np.random.default_rng().random(2, "f"))
    return worker


@pytest.mark.parametrize("stepped", [with_torch, with_jax, with_thinc])
def test_servers_write_their_own_part_and_replicas_load_it_all(cluster, tmp_path, stepped):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))

    def saved():
        with stepped(strategy="ps-async", **servers(cluster)) as worker:
            worker.save(folder)
            return worker.get_state()

    before = on_workers(saved)
    with stepped(strategy="allreduce") as worker:
        worker.load(folder)
        after = worker.get_state()
    if before:
        assert before["optimizer"]
        for part in ("weights", "optimizer", "updates"):
            np.testing.assert_equal(after[part], before[part])
    tables = json.loads((folder / "manifest.json").read_text())["tables"].values()
    shards = {piece["shard"] for table in tables for piece in table["pieces"]}
    assert len(shards) == servers(cluster).get("servers", 1)


@pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, complex, "U2", "M8[s]", ">f4", "f4,i8"])
def test_a_registered_array_of_any_type_comes_back(dtype):
    kept = {"array": np.ones((2, 1), int).astype(dtype)}
    thing = SimpleNamespace(state_dict=lambda: dict(kept), load_state_dict=kept.update)
    before = kept["array"]
    with psbench.ArrayWorker({"w": np.zeros(1)}, lr=1.0) as worker:
        worker.register("thing", thing)
        state = worker.get_state()
        kept.clear()
        worker.load(state)
    np.testing.assert_array_equal(kept["array"], before, strict=True)
