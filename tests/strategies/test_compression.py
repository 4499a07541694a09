import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import bare_job, step
from psbench.bench.checks.tables import assemble
from psbench.cluster import transport
from psbench.cluster.codecs import CODECS
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.spec import TableSpec

TOLERANCES = {"fp16": 2**-11, "bf16": 2**-8, "topk": 0}


def round_trip(codec, array):
    payload, out = np.empty(codec.most_bytes(array), np.uint8), np.full_like(array, 9)
    codec.encode(array, payload)
    codec.decode(payload[: codec.filled_bytes(array, codec.size_field(array, payload))], out)
    return out


@pytest.mark.parametrize("method", CODECS)
@given(
    seed=st.integers(0, 99),
    rows=st.integers(1, 70),
    size=st.sampled_from([1e-30, 1e-7, 1, 1e5, 1e30]),
    share=st.sampled_from([0, 0.01, 0.5, 1]),
    counts=st.sampled_from([0, 2]),
)
def test_codecs_keep_their_precision_at_any_size_and_counts_exactly(
    method, seed, rows, size, share, counts
):
    rng = np.random.default_rng(seed)
    array = (size * rng.uniform(0.01, 1, (rows, 5)) * rng.choice([-1, 1], (rows, 5))).astype("f4")
    array *= rng.random(array.shape) < share
    out = round_trip(CODECS[method](counts), array)
    np.testing.assert_allclose(out, array, rtol=TOLERANCES[method])
    np.testing.assert_array_equal(out[:, :counts], array[:, :counts])


@pytest.mark.parametrize("method", CODECS)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_non_finite_gradient_stays_so(method, bad):
    assert not np.isfinite(round_trip(CODECS[method](), np.array([1, bad], np.float32))[1])


@pytest.mark.mpi
def test_top_k_sends_the_largest_and_loses_nothing(cluster, backend):
    tables = [
        TableSpec(name="dense", sparse=False, width=4),
        TableSpec(name="rows", sparse=True, width=4, init_scale=1),
    ]
    job = bare_job(
        cluster, backend, "allreduce", tables, {"dense": np.zeros(4)}, compress="topk:.25"
    )
    sent = []

    class Watched(STRATEGIES["allreduce"]):
        def commit(self, push):
            assert push.grads["rows"].ravel().tolist() == push.grads["dense"].tolist()
            sent.append(push.grads["dense"].tolist())
            super().commit(push)

    def work(strategy):
        for values in ([1, -4, 2, 3], [0] * 4, [0] * 4, [0] * 4):
            grads = {"dense": np.float32(values), "rows": np.float32([values])}
            step(strategy, {"rows": np.uint64([5])}, grads)

    run_job(Watched, job, work)
    assert sent == [[0, -4, 0, 0], [0, 0, 0, 3], [0, 0, 2, 0], [1, 0, 0, 0]]


@pytest.mark.mpi
@pytest.mark.parametrize("name", [name for name, kind in STRATEGIES.items() if kind.synchronous])
@pytest.mark.parametrize("method", [None, "fp16", "topk:1"])
def test_messages_in_pieces_give_the_mean_and_identical_replicas(
    cluster, backend, monkeypatch, name, method
):
    monkeypatch.setattr(transport, "PIECE_BYTES", 100)
    tables = [
        TableSpec(name="dense", sparse=False, width=90),
        TableSpec(name="rows", sparse=True, width=3),
    ]
    job = bare_job(cluster, backend, name, tables, {"dense": np.zeros(90)}, compress=method)
    grads = np.random.default_rng(0).uniform(1, 2, (len(job.team.roles.workers), 90)).astype("f4")

    def work(strategy):
        own = grads[strategy.workers.rank]
        pull = strategy.pull({"rows": np.arange(30, dtype=np.uint64)})
        keys = pull.wait().keys["rows"]
        strategy.push({"dense": own.copy(), "rows": own.reshape(30, 3)[keys]}, pull, 1)
        strategy.end_step()

    for table in assemble(job, run_job(STRATEGIES[name], job, work, keep=True)[1]).values():
        np.testing.assert_allclose(
            -table.weights.ravel(), grads.mean(axis=0), rtol=2e-3 if method == "fp16" else 1e-6
        )
