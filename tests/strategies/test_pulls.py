"""Several pulls open at once, under every registered strategy and every way to wrap one."""

from itertools import product

import numpy as np
import pytest

from helpers import bare_job, measured, small_plan
from psbench.bench.checks.tables import add_withheld, assemble
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.spec import Contents, TableSpec
from psbench.tables.store import Store

pytestmark = pytest.mark.mpi
TABLES = [
    TableSpec(name="dense", sparse=False, width=3, dtype="float64"),
    TableSpec(name="rows", sparse=True, width=2, init_scale=1, dtype="float64"),
]
KEYS, STEPS = 40, 12


def with_fetch(kind):
    class Simple(kind):
        def fetch(self, keys, train):
            return super().fetch(keys, train)

    return Simple


def keys_of(worker, number):
    rng = np.random.default_rng([worker, number])
    return rng.integers(KEYS, size=rng.integers(1, 15)).astype(np.uint64) + KEYS * worker


def rows_of(pull):
    values, inverse = pull.wait().rows["rows"]
    return values[inverse]


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("way", ["plain", "fetch", "trainers"])
def test_pulls_may_be_opened_awaited_and_pushed_in_any_order(cluster, backend, name, way):
    """Each worker has keys of its own, and pushes each row's key as its gradient."""
    kind = with_fetch(STRATEGIES[name]) if way == "fetch" else STRATEGIES[name]
    settings = {"ranks_per_trainer": 2 if way == "trainers" else 1, "geo_steps": 3}
    settings["buffer_pushes"] = 1  # so that each push counts whole
    job = bare_job(cluster, backend, name, TABLES, {"dense": np.zeros(3)}, **settings)
    workers = len(job.team.roles.workers)
    sharers = workers if kind.synchronous else job.team.trainer.size if job.team.trainer else 1

    def work(strategy):
        rank = strategy.workers.rank
        rng, waiting, read, opened = np.random.default_rng(rank), [], {}, 0
        for _ in range(STEPS):
            while opened < STEPS and (not waiting or (len(waiting) < 4 and rng.random() < 0.6)):
                waiting.append(strategy.pull({"rows": keys_of(rank, opened)}))
                opened += 1
            for pull in waiting:
                if pull in read:
                    np.testing.assert_array_equal(rows_of(pull), read[pull])
                elif rng.random() < 0.4:
                    read[pull] = rows_of(pull)
            pull = waiting.pop(rng.integers(len(waiting)))
            keys = pull.wait().keys["rows"].astype(float)
            grads = {"rows": np.column_stack([keys, keys]) * sharers}
            strategy.push(grads, pull, samples=1)
            strategy.end_step()
        strategy.flush()
        assert not strategy.open_pulls
        own = strategy.withheld().get("rows", np.empty((3, 0)))
        return list(zip(*map(strategy.workers.gather, own), strict=True))

    withheld, held = run_job(kind, job, work, keep=True)
    tables = assemble(job, held)
    if cluster.rank == 0:
        for parts in withheld:
            add_withheld(tables, {"rows": Contents(*parts)} if len(parts[0]) else {})
        keys, weights, _ = tables["rows"]
        pulls = [np.unique(keys_of(*which)) for which in product(range(workers), range(STEPS))]
        expected, counts = np.unique(np.concatenate(pulls), return_counts=True)
        start = Store.private(job.tables, backend)
        start.pull({"rows": expected}, create=True)
        np.testing.assert_array_equal(keys, expected)
        change = weights - start.contents()["rows"].weights
        np.testing.assert_allclose(change.T, [-1.0 * counts * keys] * 2, atol=1e-6)


@pytest.mark.parametrize("name", [n for n in STRATEGIES if n != "geo"])
def test_opening_pulls_ahead_trains_every_sample_and_changes_no_synchronous_result(
    cluster, backend, monkeypatch, name
):
    """Under geo, a worker learns its next batches only as it ends a step."""

    class Ahead(STRATEGIES[name]):
        def __init__(self, job):
            super().__init__(job)
            self.lookahead = 3

    plan = small_plan(cluster, backend, samples=3000, lr=0.05, threads=1)
    plain = measured(plan, name).curve[-1]
    monkeypatch.setitem(STRATEGIES, name, Ahead)
    ahead = measured(plan, name).curve[-1]
    assert ahead.score > plain.score - 0.05
    assert ahead.loss == plain.loss or not Ahead.synchronous


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_gradient_needs_an_open_training_pull_of_its_table(cluster, backend, name):
    def work(strategy):
        keys, grads = {"rows": np.uint64([1])}, {"rows": np.ones((1, 2))}
        (closed := strategy.pull(keys)).close()
        for pull in (None, closed, strategy.pull(keys, train=False), strategy.pull({})):
            with pytest.raises(ValueError, match="pull"):
                strategy.push(grads, pull, samples=1)

    run_job(STRATEGIES[name], bare_job(cluster, backend, name, TABLES, {"dense": np.ones(3)}), work)


def test_threads_change_no_result_of_small_batches(cluster, backend):
    plans = (small_plan(cluster, backend, samples=3000, threads=count) for count in (1, 3))
    alone, helped = (measured(plan, "single").curve[-1] for plan in plans)
    assert helped.loss == alone.loss
