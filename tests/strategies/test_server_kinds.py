"""Downpour, GEO, trainer groups and synchronous servers: what sets each apart."""

import numpy as np
import pytest

from helpers import assert_passes, bare_job, measured, sent_bytes, small_plan, step
from psbench.bench.checks.tables import assemble
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.backend import reference_backend
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store

pytestmark = pytest.mark.mpi
KEY = np.array([7], np.uint64)
WITH_SERVERS = [name for name, kind in STRATEGIES.items() if kind.uses_servers]


def test_downpour_has_tables_of_its_own_kinds_and_freezes_those_not_pushed(cluster, backend):
    adagrad = Optimizer(name="adagrad", lr=0.5)
    tables = [
        TableSpec(name="dense", sparse=False, width=5),
        TableSpec(name="frozen dense", sparse=False, width=2),
        TableSpec(name="rows", sparse=True, width=3, optimizer=adagrad),
        TableSpec(name="frozen rows", sparse=True, width=1),
        TableSpec(name="unread", sparse=True, width=2),
    ]
    initial = {"dense": np.zeros(5), "frozen dense": np.ones(2)}
    lists = {
        "push_tables": "dense,rows,unread",
        "pull_tables": "dense,frozen dense,rows,frozen rows",
    }
    job = bare_job(cluster, backend, "downpour", tables, initial, **lists)

    def work(strategy):
        for _ in range(5):
            shapes = {t.name: (1, t.width) if t.sparse else t.width for t in tables}
            grads = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
            params = step(strategy, {table.name: KEY for table in tables if table.sparse}, grads)
            assert not params.rows["unread"].values.any()

    held = assemble(job, run_job(STRATEGIES["downpour"], job, work, keep=True)[1])
    if cluster.rank == 0:
        pushes = 5 * len(job.team.roles.workers)
        by_adagrad = -0.5 * (np.arange(1, pushes + 1) ** -0.5).sum()
        expected = {
            "dense": -pushes,
            "frozen dense": 1,
            "rows": by_adagrad,
            "frozen rows": 0,
            "unread": -pushes,
        }
        for name, weight in expected.items():
            np.testing.assert_allclose(held[name].weights, weight, rtol=1e-5)


def test_downpour_sees_dense_weights_change_only_after_so_many_pushes(cluster, backend):
    tables = [TableSpec(name="dense", sparse=False, width=8)]
    job = bare_job(
        cluster, backend, "downpour", tables, {"dense": np.zeros(8)}, merge_steps=3, pull_every=2
    )

    def work(strategy):
        seen = []
        for _ in range(18 if strategy.workers.rank == 0 else 0):
            params = step(strategy, {}, {"dense": np.ones(8, np.float32)})
            seen.append(-float(params.dense["dense"][0]))
        return seen

    seen, _ = run_job(STRATEGIES["downpour"], job, work)
    if cluster.rank == 0:
        assert set(seen) == {0, 6, 12}
        # A background pull is taken up at once, or a step later.
        assert (seen[:6], seen[7:12], seen[13:]) == ([0] * 6, [6] * 5, [12] * 5)


@pytest.mark.mpi(min_size=2)
def test_a_buffer_makes_one_update_of_any_pushes_weighted_by_samples(cluster, backend):
    """One worker supplies them all, and the flush applies the rest."""
    tables = [TableSpec(name="dense", sparse=False, width=1)]
    options = {"buffer_pushes": 3, "pull_ahead": 0}
    job = bare_job(cluster, backend, "ps-buffered", tables, {"dense": np.zeros(1)}, **options)

    def work(strategy):
        seen = []
        for grad, samples in [(4, 1), (8, 2), (0, 1), (7, 5)] * (strategy.workers.rank == 0):
            params = step(strategy, {}, {"dense": np.float32([grad])}, samples)
            seen.append(-float(params.dense["dense"][0]))
        strategy.flush()
        return [*seen, -float(strategy.pull({}, train=False).wait().dense["dense"][0])]

    seen, _ = run_job(STRATEGIES["ps-buffered"], job, work)
    assert cluster.rank or seen == [0, 0, 0, 5, 12]


@pytest.mark.mpi(min_size=3)
def test_geo_follows_its_worked_example(cluster, backend):
    tables = [
        TableSpec(name="dense", sparse=False, width=1),
        TableSpec(name="rows", sparse=True, width=1),
    ]
    job = bare_job(
        cluster,
        backend,
        "geo",
        tables,
        {"dense": np.ones(1)},
        geo_steps=1,
        servers=cluster.size - 2,
    )

    def weights(pull):  # rows start at 0, and so lie 1 below the dense weight
        params = pull.wait()
        return [params.dense["dense"][0], 1 + params.rows["rows"].values[0, 0]]

    def work(strategy):
        (first := strategy.pull({"rows": KEY})).wait()
        for rank, (change, own, servers) in enumerate([(0.4, 1.4, 1.2), (-0.2, 1.0, 1.1)]):
            strategy.workers.barrier()
            if strategy.workers.rank == rank:
                grad = np.full(1, -change, np.float32)
                strategy.push({"dense": grad, "rows": grad[None]}, first, 1)
                strategy.end_step()
                assert weights(strategy.pull({"rows": KEY})) == pytest.approx([own] * 2)
                assert weights(strategy.pull({"rows": KEY}, train=False)) == pytest.approx(
                    [servers] * 2
                )

    run_job(STRATEGIES["geo"], job, work)


@pytest.mark.parametrize("name", WITH_SERVERS)
@pytest.mark.parametrize("size", [2, 3])
def test_trainer_groups_pass_the_checks_and_learn(cluster, backend, name, size):
    plan = small_plan(cluster, backend, ranks_per_trainer=size, samples=3001, lr=0.05)
    assert_passes(plan, name)
    assert measured(plan, name).curve[-1].score > 0.8


@pytest.mark.mpi(min_size=3)
def test_trainer_groups_cut_the_servers_traffic(cluster, backend):
    if len(cluster.nodes) > 1:
        pytest.skip("a trainer lies within one node")
    plans = [small_plan(cluster, backend, ranks_per_trainer=size, samples=1920) for size in (1, 2)]
    alone, paired = (sum(s.sent_bytes for s in measured(plan, "ps-sync").servers) for plan in plans)
    assert paired / alone == pytest.approx(0.5, abs=0.05)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "name", [name for name, kind in STRATEGIES.items() if kind.sends_gradients]
)
def test_compression_saves_bytes_and_still_learns(cluster, backend, name):
    plain, *compressed = (
        measured(small_plan(cluster, backend, samples=1920, lr=0.05, compress=method), name)
        for method in (None, "fp16", "bf16", "topk:0.1")
    )
    for measurement in compressed:
        assert sent_bytes(measurement) < 0.95 * sent_bytes(plain)
        assert measurement.curve[-1].score > plain.curve[-1].score - 0.05


@pytest.mark.parametrize("name", [n for n in WITH_SERVERS if STRATEGIES[n].synchronous])
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_tables_that_travel_in_pieces_equal_one_process(cluster, backend, name, rule):
    """Large tables beside small ones, of which a step pushes only some."""
    optimizer, widths = Optimizer(name=rule, lr=0.1), {"a": 150_001, "b": 3, "c": 200_000}
    tables = [
        TableSpec(name=table, sparse=False, width=width, optimizer=optimizer, dtype="float64")
        for table, width in widths.items()
    ]
    initial = {table: np.linspace(-1, 1, width) for table, width in widths.items()}
    job = bare_job(cluster, backend, name, tables, initial)
    workers, serial = len(job.team.roles.workers), Store.private(tables, reference_backend())
    serial.set_dense(initial)

    def work(strategy):
        for number, pushed in enumerate(["abc", "c", "ab", "abc"]):
            rng = np.random.default_rng(number)
            grads = {table: rng.normal(size=(workers, widths[table])) for table in pushed}
            own = {table: grad[strategy.workers.rank].copy() for table, grad in grads.items()}
            pull = strategy.pull({})
            for table, weights in pull.wait().dense.items():
                np.testing.assert_allclose(weights, serial.dense[table].weights, atol=1e-8)
            strategy.push(own, pull, samples=1)
            strategy.end_step()
            means = {table: grad.mean(axis=0) for table, grad in grads.items()}
            serial.update(means, serial.next_step(1, 1.0))

    run_job(STRATEGIES[name], job, work)
