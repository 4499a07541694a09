"""The strategies through the device code: on a GPU, or in the simulator."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

from backends.cuda_twins import usable_device
from helpers import assert_passes, measured, placed_or_skip, random_rows, small_plan, step
from psbench.cluster.devices import choose_devices
from psbench.cluster.group import Group, Waiter
from psbench.cluster.meter import Meter
from psbench.cluster.transport import Lane, Parts, Transfers
from psbench.errors import CannotRunError, PsbenchError
from psbench.models import MODELS
from psbench.runtime.loop import train
from psbench.runtime.placement import run_job
from psbench.runtime.settings import Settings
from psbench.strategies import STRATEGIES
from psbench.tables.spec import TableSpec

pytestmark = [pytest.mark.mpi, pytest.mark.cuda]


@pytest.fixture(params=["staged", "direct"])
def devices(request, cluster):
    device = usable_device()
    chosen = choose_devices(cluster, Settings(device="cuda", share_gpus="on"))
    if request.param == "direct" and not (device.SIMULATED or chosen.mpi_says_aware):
        pytest.skip("this MPI is not CUDA-aware")
    return replace(chosen, direct=request.param == "direct")


def tiny_plan(cluster, devices, **settings):
    settings = {"model": "fm", "batch_size": 4, "samples": 32, "width": 2, "lr": 0.1} | settings
    plan = small_plan(cluster, devices.backend(cluster.rank), random_rows(40), devices, **settings)
    resident = plan.dataset.train.on(plan.backend)
    return replace(plan, dataset=replace(plan.dataset, test=random_rows(12), resident=resident))


def skip_on_several_gpus(cluster):
    if len(set(cluster.everyone.allgather(usable_device().bus_id()))) > 1:
        pytest.skip("hogwild needs its workers on one GPU")


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_passes_its_check_and_trains(cluster, backend, devices, name):
    plan = tiny_plan(cluster, devices)
    if name == "hogwild":
        skip_on_several_gpus(cluster)
    assert_passes(plan, name)
    loss = measured(plan, name).curve[-1].loss
    if STRATEGIES[name].synchronous:
        on_cpu = replace(plan, backend=backend, devices=type(devices)())
        assert loss == pytest.approx(measured(on_cpu, name).curve[-1].loss, rel=1e-3)


@pytest.mark.parametrize("name", ["single", "heter", "ps-sync"])
def test_bounded_tables_pass_their_check(cluster, devices, name):
    if devices.direct:
        pytest.skip("they send nothing of their own")
    assert_passes(tiny_plan(cluster, devices, admit_after=2, capacity=9), name)


@pytest.mark.parametrize(
    "settings",
    [
        {"server_device": "cpu"},
        {"ranks_per_trainer": 2},
        {"compress": "fp16"},
        {"compress": "topk:1"},
    ],
    ids=str,
)
def test_servers_on_the_cpu_groups_and_compression_change_nothing(cluster, devices, settings):
    plain, changed = (measured(tiny_plan(cluster, devices, **s), "hybrid") for s in ({}, settings))
    assert changed.curve[-1].loss == pytest.approx(plain.curve[-1].loss, rel=1e-2)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "mlp"])
@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_a_steady_step_of_single_is_one_graph_and_never_waits(cluster, devices, model):
    if devices.kind != "cuda-sim":
        pytest.skip("only the simulator counts waits")
    stream, plan = usable_device().stream, tiny_plan(cluster, devices, model=model)
    placement, trained = placed_or_skip(plan, STRATEGIES["single"]), plan.model()
    waits, launches = [], []

    def batches():
        for _ in range(8):
            waits.append(stream.synchronisations)
            launches.append(stream.launches + stream.replays + stream.products + stream.operations)
            yield plan.dataset.samples(0, 2, plan.backend)

    def work(strategy):
        step(strategy, {"rows": plan.backend.to_device(np.zeros(400, np.uint64))}, {})  # makes room
        train(strategy, trained, batches())
        assert waits[1] == waits[-1]
        assert launches[-1] - launches[-2] == 1

    meter = Meter(0, plan.backend.clock())
    run_job(placement.kind, replace(plan.job(placement, trained, seed=0), meter=meter), work)


@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_a_phase_is_charged_for_the_work_that_it_queued(cluster, devices, monkeypatch):
    if devices.kind != "cuda-sim":
        pytest.skip("only the simulator's clock can be set")
    stream, plan = usable_device().stream, tiny_plan(cluster, devices, model="logistic")
    monkeypatch.setattr(stream, "now_s", lambda: stream.kernels)  # a kernel takes a second
    [tally] = measured(plan, "single").workers
    by_step = {phase: tally.wall_s[phase] / tally.pushes_sent for phase in ("compute", "update")}
    # Two kernels stage the batch, one pools, and four merge. Two tables are updated.
    assert by_step == pytest.approx({"compute": 7, "update": 2})
    assert tally.wall_s["push"] == pytest.approx(0, abs=1e-6)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["allreduce", "heter"])
@pytest.mark.parametrize("devices", ["direct"], indirect=True)
def test_no_device_array_meets_a_non_blocking_collective(cluster, devices, name):
    class Strict(MPI.Intracomm):
        def Iallreduce(self, *args):
            pytest.fail("Open MPI crashes on this")

        Ibcast = Iallreduce

    plan = tiny_plan(cluster, devices)
    placement = placed_or_skip(plan, STRATEGIES[name])
    polling = Group(
        Strict(placement.team.workers.comm), replace(placement.team.workers.waiter, spin=False)
    )
    placement, model = (
        replace(placement, team=replace(placement.team, workers=polling)),
        plan.model(),
    )
    job, batch = plan.job(placement, model, seed=0), plan.dataset.samples(0, 4, plan.backend)
    run_job(placement.kind, job, lambda strategy: train(strategy, model, [batch]))
    assert job.meter.tally.updates == 1


@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_pinned_buffers_are_reused(cluster, devices, monkeypatch):
    device, backend, made = usable_device(), devices.backend(cluster.rank), []
    allocate = device.empty_pinned
    monkeypatch.setattr(device, "empty_pinned", lambda size: made.append(size) or allocate(size))
    transport, transfers = devices.transport(cluster.everyone, Meter(), backend, False), Transfers()
    for value in range(9):
        sent, received = backend.xp.full(100, value), backend.xp.zeros(100, np.int64)
        transport.receive(received, cluster.rank, transfers)
        transport.send(sent, cluster.rank, transfers)
        transport.wait(transfers, "itself")
    assert backend.to_host(received).tolist() == [8] * 100
    assert len(made) == 4  # one pair is in use while the other is uploaded


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize(("name", "most"), [("ps-sync", 3), ("ps-async", 3), ("allreduce", 4)])
def test_a_worker_waits_for_the_device_a_few_times_however_many_peers(cluster, devices, name, most):
    if devices.kind != "cuda-sim":
        pytest.skip("only the simulator counts waits")
    stream, waits = usable_device().stream, []
    plan = tiny_plan(cluster, devices, servers=cluster.size - 1)
    placement, model = placed_or_skip(plan, STRATEGIES[name]), plan.model()

    def batches():
        for _ in range(5):
            waits.append(stream.synchronisations)
            yield plan.dataset.samples(0, 2, plan.backend)

    def work(strategy):
        step(strategy, {"rows": plan.backend.to_device(np.arange(9, dtype=np.uint64))}, {})
        train(strategy, model, batches())
        assert 0 < np.median(np.diff(waits)) <= most

    run_job(placement.kind, plan.job(placement, model, seed=0), work)


def hogwild_job(cluster, devices):
    """With two tables, so that a worker can hold a lease on one while the other has to grow."""
    skip_on_several_gpus(cluster)
    plan = tiny_plan(cluster, devices)
    tables = [TableSpec(name=name, sparse=True, width=1, init_scale=1) for name in "ab"]
    placement = placed_or_skip(plan, STRATEGIES["hogwild"])
    return placement.kind, placement.job(tables, {})


def pull_range(strategy, start, stop):
    keys = strategy.backend.xp.arange(start, stop, dtype=np.uint64)
    with strategy.backend.graph():
        (pull := strategy.pull({"a": keys, "b": keys[::2]})).wait()
        pull.close()


@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_hogwild_loses_no_key_as_it_grows_and_then_seldom_waits(cluster, devices):
    device, waits = usable_device(), []

    def work(strategy):
        for start in range(0, 400, 20):
            pull_range(strategy, start, start + 20)
        strategy.flush()
        for _ in range(24):
            waits.append(device.SIMULATED and device.stream.synchronisations)
            pull_range(strategy, 0, 4)

    _, held = run_job(*hogwild_job(cluster, devices), work, keep=True)
    np.testing.assert_array_equal(held["a"].keys, np.arange(400))
    np.testing.assert_array_equal(held["b"].keys, np.arange(0, 400, 2))
    assert np.count_nonzero(np.diff(waits)) <= len(waits) / 4


@pytest.mark.parametrize("fault", ["no sharing", "two GPUs", "too little memory"])
@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_where_hogwild_cannot_run_every_worker_has_the_reason(cluster, devices, monkeypatch, fault):
    if fault == "two GPUs" and cluster.size == 1:
        pytest.skip("needs two ranks")
    name, faulty, reason = {
        "no sharing": ("shared_block", mock.Mock(side_effect=OSError("refused")), "refused"),
        "two GPUs": ("bus_id", lambda: "another", "must share one GPU"),
        "too little memory": ("free_bytes", lambda: 3000, "needs more than"),
    }[fault]
    job = hogwild_job(cluster, devices)
    if cluster.rank == (0 if fault == "too little memory" else cluster.size - 1):
        monkeypatch.setattr(usable_device(), name, faulty)
    with pytest.raises(CannotRunError, match=reason):
        run_job(*job, lambda strategy: [pull_range(strategy, 0, n) for n in (2, 100)])


class NcclOverMpi:
    """NCCL's calls as CuPy declares them, carried out by MPI on the simulator's memory."""

    def __init__(self, comm):
        self.comm, self.requests, self.calls = comm, [], set()

    def memory(self, call, address, count, kind):
        self.calls.add(call)
        return np.frombuffer(
            (ctypes.c_char * (count * kind().itemsize)).from_address(address), kind
        )

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        sent = self.memory("allReduce", sendbuf, count, datatype).copy()
        self.comm.Allreduce(sent, self.memory("allReduce", recvbuf, count, datatype), op)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self.comm.Bcast(self.memory("broadcast", recvbuff, count, datatype), root)

    def send(self, sendbuf, count, datatype, peer, stream):
        self.requests.append(self.comm.Isend(self.memory("send", sendbuf, count, datatype), peer))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self.requests.append(self.comm.Irecv(self.memory("recv", recvbuf, count, datatype), peer))

    def library(self):
        return SimpleNamespace(
            NCCL_UINT8=np.uint8,
            NCCL_FLOAT32=np.float32,
            NCCL_FLOAT64=np.float64,
            NCCL_SUM=MPI.SUM,
            get_unique_id=lambda: b"id",
            NcclCommunicator=lambda ndev, commId, rank: self,
            groupStart=self.requests.clear,
            groupEnd=lambda: MPI.Request.Waitall(self.requests),
        )


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_collectives_by_nccl_equal_serial(cluster, devices, monkeypatch):
    if devices.kind != "cuda-sim":
        pytest.skip("real NCCL is used wherever it can be")
    from psbench.cluster import nccl

    stand_in = NcclOverMpi(cluster.everyone.comm.Dup())
    monkeypatch.setattr(nccl, "library", stand_in.library)
    assert_passes(tiny_plan(cluster, replace(devices, nccl=True)), "sharded")
    assert {"allReduce", "broadcast"} < stand_in.calls


@pytest.mark.parametrize("call", ["allreduce", "broadcast", "exchange"])
@pytest.mark.parametrize("devices", ["staged"], indirect=True)
def test_a_collective_that_nccl_never_ends_times_out(cluster, devices, monkeypatch, call):
    from psbench.cluster import nccl

    monkeypatch.setattr(nccl, "library", lambda: mock.Mock(get_unique_id=lambda: b"id"))
    waiter = Waiter(roll_call=mock.Mock(silent_ranks=lambda: [1]), timeout_s=0)
    transport = nccl.NcclTransport(
        Group(MPI.COMM_SELF, cluster.everyone.waiter), Meter(), None, False
    )
    monkeypatch.setattr(transport, "_waiter", waiter)
    monkeypatch.setattr(usable_device(), "is_idle", lambda: False)
    array = usable_device().xp.zeros(4)
    calls = {
        "allreduce": lambda: transport.start_allreduce(array),
        "broadcast": lambda: transport.broadcast(array),
        "exchange": lambda: transport.exchange(Lane(*[Parts.to_all(array, 1)] * 2)),
    }
    with pytest.raises(PsbenchError, match="rank 1 stopped answering"):
        calls[call]()


def test_nccl_is_not_loaded_for_collectives_by_mpi(cluster, monkeypatch):
    usable_device()
    from psbench.cluster import nccl

    monkeypatch.setattr(nccl, "library", lambda: pytest.fail("NCCL was loaded"))
    assert not choose_devices(cluster, Settings(device="cuda", collectives="mpi")).nccl
