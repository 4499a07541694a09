"""Compression through the device code: on a GPU, or in the simulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from backends.cuda_twins import usable_device
from psbench.cluster.codecs import CODECS
from psbench.cluster.devices import choose_devices
from psbench.cluster.meter import Meter
from psbench.cluster.transport import Transfers, Transport
from psbench.runtime.placement import place, run_job
from psbench.runtime.settings import Settings
from psbench.strategies import STRATEGIES
from psbench.tables.spec import TableSpec

pytestmark = [pytest.mark.mpi, pytest.mark.cuda]


@pytest.fixture
def devices(cluster):
    usable_device()
    return choose_devices(cluster, Settings(device="cuda", share_gpus="on"))


@pytest.fixture
def crossing(monkeypatch):
    """The size of each copy that the transport makes between host and device."""
    device, sizes = usable_device(), []

    def counted(copy, source, target):
        sizes.append(source.nbytes)
        copy(source, target)

    for name in ("start_copy_to_host", "copy_to_device"):
        monkeypatch.setattr(device, name, partial(counted, getattr(device, name)))
    return sizes


@pytest.mark.parametrize("method", CODECS)
@pytest.mark.parametrize("direct", [False, True], ids=["staged", "direct"])
def test_gradients_arrive_as_on_cpus_and_only_payloads_cross(
    cluster, backend, devices, crossing, method, direct
):
    if direct and not (usable_device().SIMULATED or devices.mpi_says_aware):
        pytest.skip("this MPI is not CUDA-aware")
    rng, group = np.random.default_rng(cluster.rank), cluster.everyone
    rows = (rng.normal(size=(12, 7)) * (rng.random((12, 7)) < 0.2)).astype(np.float32)

    def run(backend, transport):
        """Rows with counts and then plain keys go round a ring, and a flat array is summed."""
        sent = backend.to_device(rows), backend.to_device(np.arange(1))
        got, total = [backend.xp.empty_like(array) for array in sent], sent[0].ravel().copy()
        transfers = Transfers()
        crossing.clear()
        for ours, theirs, codec in zip(sent, got, (CODECS[method](2), None), strict=True):
            transport.send(ours, (group.rank + 1) % group.size, transfers, codec)
            transport.receive(theirs, (group.rank - 1) % group.size, transfers, codec)
        transport.wait(transfers, "the neighbour")
        transport.start_allreduce(total, CODECS[method]())()
        return [backend.to_host(array) for array in (*got, total)], transport.meter.tally.sent_bytes

    expected = run(backend, Transport(group, Meter()))
    on_gpu = devices.backend(cluster.rank)
    transport = replace(devices, direct=direct).transport(group, Meter(), on_gpu, False)
    np.testing.assert_equal(run(on_gpu, transport), expected)
    assert max(crossing, default=0) <= (8 if direct else 0.7 * rows.nbytes)


def test_a_push_is_thinned_on_the_device(cluster, devices):
    if cluster.size == 1:
        pytest.skip("needs a server")
    backend, sent = devices.backend(cluster.rank), []
    tables = [
        TableSpec(name="dense", sparse=False, width=3, usage_flags=1),
        TableSpec(name="rows", sparse=True, width=2),
    ]

    class Watched(STRATEGIES["ps-async"]):
        def commit(self, push):
            sent.append(np.concatenate([backend.to_host(g).ravel() for g in push.grads.values()]))
            super().commit(push)

    def work(strategy):
        for dense, row in ([1, 1, -2], [4, 2]), ([1, 0, 0], [0, 0]):
            (pull := strategy.pull({"rows": backend.to_device(np.uint64([5]))})).wait()
            grads = {"dense": np.float32(dense), "rows": np.float32([row])}
            strategy.push({name: backend.to_device(g) for name, g in grads.items()}, pull, 1)
            strategy.end_step()
        np.testing.assert_allclose(sent, [[1, 0, -2, 4, 0], [1, 1, 0, 0, 2]], rtol=1e-5)

    settings = Settings(compress="topk:0.5")
    placement = place(cluster, settings, "watched", Watched, devices, backend)
    run_job(Watched, placement.job(tables, {"dense": np.zeros(3)}), work)


@pytest.mark.parametrize("name", ["allreduce", "ps-sync"])
def test_a_mean_table_holds_the_workers_mean_on_the_device(cluster, devices, name):
    kind, backend = STRATEGIES[name], devices.backend(cluster.rank)
    if kind.uses_servers and cluster.size == 1:
        pytest.skip("needs a server")

    def work(strategy):
        samples = np.arange(1, strategy.workers.size + 1)
        for factor in (1, -3):
            own = int(samples[strategy.workers.rank])
            strategy.push({"dense": backend.to_device(np.float32([own, factor]))}, None, own)
            strategy.end_step()
            mean = backend.to_host(strategy.pull_dense().wait().dense["dense"])
            np.testing.assert_allclose(mean, [samples @ samples / samples.sum(), factor], 1e-6)

    tables = [TableSpec(name="dense", sparse=False, width=2, mean=True)]
    placement = place(cluster, Settings(), name, kind, devices, backend)
    run_job(placement.kind, placement.job(tables, {"dense": np.zeros(2)}), work)
