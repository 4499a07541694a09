"""What every registered strategy must do, on however many ranks this runs."""

import time

import numpy as np
import pytest

from helpers import assert_passes, bare_job, placed_or_skip, random_rows, small_plan, step
from psbench.bench.checks import audit, check
from psbench.bench.checks.tables import assemble
from psbench.bench.measure import evaluation_stops, measure
from psbench.models import MODELS
from psbench.runtime.loop import turns
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.optimizers import RULES
from psbench.tables.spec import TableSpec

pytestmark = pytest.mark.mpi
SYNCHRONOUS = [name for name, kind in STRATEGIES.items() if kind.synchronous]
ASYNCHRONOUS = [name for name in STRATEGIES if name not in SYNCHRONOUS]


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("servers", [None, 2, 4])
def test_checks_pass_with_any_number_of_servers(cluster, backend, name, servers):
    assert_passes(small_plan(cluster, backend, servers=servers, staleness=servers or 0), name)


@pytest.mark.parametrize("name", SYNCHRONOUS)
@pytest.mark.parametrize("optimizer", RULES)
def test_every_optimizer_equals_serial(cluster, backend, name, optimizer):
    assert_passes(small_plan(cluster, backend, optimizer=optimizer), name)


@pytest.mark.parametrize("name", SYNCHRONOUS)
@pytest.mark.parametrize("model", [model for model in MODELS if model != "mlp"])
def test_models_with_mixed_optimizers_equal_serial(cluster, backend, name, model):
    assert_passes(
        small_plan(cluster, backend, model=model, optimizer="adam", sparse_optimizer="ftrl"), name
    )


@pytest.mark.parametrize("size", [5, 20_001])
def test_summing_by_parts_equals_an_allreduce(cluster, backend, size):
    job = bare_job(cluster, backend, "allreduce", [])
    transport, array = job.transport(job.team.workers), np.arange(size) * (cluster.rank + 1.0)
    transport.one_rank_a_node = True
    transport.start_allreduce(array)()
    assert np.array_equal(array, np.arange(size) * sum(range(cluster.size + 1)))


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("rows", [1001, 3])
def test_unequal_data_ends_with_every_sample_trained_once(cluster, backend, name, rows):
    plan = small_plan(cluster, backend, random_rows(rows), batch_size=100, samples=2 * rows)
    placement = placed_or_skip(plan, STRATEGIES[name])
    measurement = measure(
        plan, placement, plan.model(), evaluation_stops(plan, [placement]), repeat=0
    )
    assert measurement.samples == 2 * rows
    assert audit(measurement, 2 * rows) is None
    assert check(plan, placement).passed


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_learns_and_global_batch_equalises_updates(cluster, backend, name):
    plan = small_plan(cluster, backend, batch_size=None, global_batch=30, samples=3000, lr=0.05)
    placement = placed_or_skip(plan, STRATEGIES[name])
    measurement = measure(plan, placement, plan.model(), [1500, 3000], repeat=0)
    assert measurement.curve[0].score < 0.65 < 0.8 < measurement.curve[-1].score
    updates = max(tally.updates for tally in measurement.workers + measurement.servers)
    kind, workers = placement.kind, len(measurement.workers)
    holds_back = kind.delays_dense or kind.row_bound(placement.options) is not None
    # One more at each flush, for dense sums, for kept rows or for a buffer that is not full.
    more = 2 * workers * holds_back + 2 * (name == "ps-buffered")
    assert 0 <= updates - 3000 // placement.update_batch <= more
    assert 30 <= placement.update_batch < 30 + placement.kind.pushes_per_update(placement.options)


@pytest.mark.parametrize("name", STRATEGIES)
def test_turns_cover_each_sample_once_in_every_leg(cluster, backend, name):
    def work(strategy):
        seen = []
        for start, stop in ((0, 103), (103, 104), (104, 150)):
            for first, last in turns(strategy, start, stop, global_batch=7):
                step(strategy, {}, {})
                seen += range(first, last)
            strategy.flush()
        assert sorted(np.concatenate(strategy.workers.allgather(seen))) == list(range(150))

    run_job(STRATEGIES[name], bare_job(cluster, backend, name, []), work)


@pytest.mark.parametrize("name", [n for n in ASYNCHRONOUS if n != "ps-ssp"])
def test_a_stalled_worker_holds_nobody(cluster, backend, name):
    def work(strategy):
        done, stalled = 0, strategy.workers.rank == 0
        if stalled:
            strategy.workers.barrier()  # until the others have run out of batches
        for _ in turns(strategy, 0, 50, global_batch=1):
            step(strategy, {}, {})
            done += 1
        if not stalled:
            strategy.workers.barrier()
        strategy.flush()
        counts = strategy.workers.allgather(done)
        assert sum(counts) == 50
        assert counts[0] <= 4 or len(counts) == 1  # two handouts, of two turns under geo

    run_job(STRATEGIES[name], bare_job(cluster, backend, name, []), work)


@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_steps_in_parts_and_workers_that_end_early(cluster, backend, name):
    tables = [
        TableSpec(name="dense", sparse=False, width=1),
        TableSpec(name="a", sparse=True, width=2),
        TableSpec(name="b", sparse=True, width=5),
    ]
    job = bare_job(cluster, backend, name, tables, {"dense": np.array([10 + cluster.rank])})

    def work(strategy):
        if strategy.workers.rank == 0:
            time.sleep(0.05)
        for _ in range(strategy.workers.rank + 1):
            for table, width in (("a", 2), ("b", 5)):
                pull = strategy.pull({table: np.array([7], np.uint64)})
                strategy.push({table: np.ones((1, width), np.float32)}, pull, samples=1)
            strategy.push({"dense": np.ones(1, np.float32)}, None, samples=1)
            strategy.end_step()
        strategy.flush()

    tables = assemble(job, run_job(STRATEGIES[name], job, work, keep=True)[1])
    if cluster.rank == 0:
        steps = len(job.team.roles.workers)
        np.testing.assert_allclose(tables["dense"].weights, [[10 - steps]], rtol=1e-6)
        np.testing.assert_allclose(tables["a"].weights, [[-steps] * 2], rtol=1e-6)
        np.testing.assert_allclose(tables["b"].weights, [[-steps] * 5], rtol=1e-6)


@pytest.mark.parametrize("name", STRATEGIES)
def test_bytes_follow_distinct_keys_not_occurrences(cluster, backend, name):
    job = bare_job(cluster, backend, name, [TableSpec(name="rows", sparse=True, width=512)])

    def work(strategy):
        strategy.meter.enter("pull")
        keys = np.tile(np.arange(200, dtype=np.uint64), 50)
        step(strategy, {"rows": keys}, {"rows": np.ones((200, 512), np.float32)})
        strategy.flush()

    run_job(STRATEGIES[name], job, work)
    sent = sum(cluster.everyone.allgather(job.meter.tally.sent_bytes))
    workers, table_bytes = len(job.team.roles.workers), 200 * 512 * 4
    # Each trip takes the rows out once and back once.
    trips = workers if job.team.roles.servers else workers - 1
    if name == "heter":  # in each node as sharded, and then one way to each other node
        nodes = len(cluster.nodes)
        trips = workers - nodes + nodes * (nodes - 1) / 2
    if not STRATEGIES[name].crosses_nodes:
        trips = 0
    assert sent == pytest.approx(2 * trips * table_bytes, rel=0.03, abs=100)


def test_hogwild_loses_no_key_while_all_insert_and_the_index_grows(cluster, backend):
    spec = TableSpec(name="rows", sparse=True, width=4, init_scale=1)
    job = bare_job(cluster, backend, "hogwild", [spec])

    def work(strategy):
        total = 0.0
        for start in range(0, 300_000, 3000):
            pull = strategy.pull({"rows": np.arange(start, start + 3000, dtype=np.uint64)})
            total += float(pull.wait().rows["rows"].values.sum(dtype=np.float64))
            pull.close()
        strategy.flush()
        return total

    total, held = run_job(STRATEGIES["hogwild"], job, work, keep=True)
    np.testing.assert_array_equal(held["rows"].keys, np.arange(300_000))
    assert total == pytest.approx(held["rows"].weights.sum(dtype=np.float64), abs=1e-6)
