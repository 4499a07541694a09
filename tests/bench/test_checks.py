"""Each check can fail: faults are planted in every registered strategy."""

import math
import weakref

import pytest

from helpers import entrant_or_skip, small_plan
from psbench import machine
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.errors import CannotRunError
from psbench.strategies import STRATEGIES

pytestmark = pytest.mark.mpi


def dropped_push(step, is_last_worker, grads, samples):
    if step == 3 and is_last_worker:
        return {name: grad * 0 for name, grad in grads.items()}, samples
    return grads, samples


def push_applied_twice(step, is_last_worker, grads, samples):
    if step == 3 and is_last_worker:
        return {name: grad * 2 for name, grad in grads.items()}, samples
    return grads, samples


def worker_left_out(step, is_last_worker, grads, samples):
    return ({}, 0) if is_last_worker else (grads, samples)


def sum_for_mean(step, is_last_worker, grads, samples):
    return {name: grad * 3 for name, grad in grads.items()}, samples


def faulty(kind, fault):
    class Faulty(kind):
        steps = 0

        def commit(self, push):
            self.steps += 1
            last = self.workers.rank == self.workers.size - 1
            grads, samples = fault(self.steps, last, push.grads, push.samples)
            super().commit(push._replace(grads=grads, samples=samples))

    return Faulty


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("fault", [dropped_push, push_applied_twice, worker_left_out, sum_for_mean])
def test_a_fault_fails_the_check(cluster, backend, name, fault):
    plan = small_plan(cluster, backend)
    verdict = check(plan, entrant_or_skip(plan, faulty(STRATEGIES[name], fault)))
    assert not verdict.passed
    assert "table" in verdict.detail


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("name", ["allreduce", "ps-sync", "sharded", "hybrid", "heter"])
def test_ignoring_batch_sizes_fails_the_check(cluster, backend, name):
    plan = small_plan(cluster, backend)
    unweighted = faulty(
        STRATEGIES[name], lambda step, last, grads, samples: (grads, min(samples, 1))
    )
    assert not check(plan, entrant_or_skip(plan, unweighted)).passed


@pytest.mark.mpi(min_size=2)
def test_replicas_that_drift_fail_the_check(cluster, backend):
    class Drifting(STRATEGIES["allreduce"]):
        def flush(self):
            super().flush()
            self.pull({}).dense["dense"][0] *= 1 + 1e-6 * self.workers.rank

    plan = small_plan(cluster, backend)
    assert "replicas differ" in check(plan, entrant_or_skip(plan, Drifting)).detail


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("actual_bound", [3, math.inf])
def test_passing_the_staleness_bound_fails_the_check(cluster, backend, actual_bound):
    class Lax(STRATEGIES["ps-ssp"]):
        @classmethod
        def lead_bound(cls, settings):
            return actual_bound

    plan = small_plan(cluster, backend, staleness=2)
    assert "where the bound is 2" in check(plan, entrant_or_skip(plan, Lax)).detail


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("commits", [0, 2])
def test_the_timed_run_notices_a_lost_or_repeated_push(cluster, backend, name, commits):
    class Miscounting(STRATEGIES[name]):
        def commit(self, push):
            for _ in range(commits if self.meter.tally.pushes_sent == 1 else 1):
                super().commit(push)

    plan = small_plan(cluster, backend)
    measurement = measure(plan, entrant_or_skip(plan, Miscounting), plan.model(), [600], repeat=0)
    assert "but applied" in audit(measurement, 600).detail


@pytest.mark.parametrize("looks_before_it_is_full", [0, 3])
def test_running_out_of_shared_memory_is_a_reason(
    cluster, backend, monkeypatch, looks_before_it_is_full
):
    looks = iter([64 * 2**20] * looks_before_it_is_full)
    monkeypatch.setattr(machine, "free_shared_bytes", lambda: next(looks, 2**20))
    plan = small_plan(cluster, backend)
    entrant = entrant_or_skip(plan, STRATEGIES["hogwild"])
    with pytest.raises(CannotRunError, match=r"need more than \d+ MB of shared memory.*--shm-size"):
        measure(plan, entrant, plan.model(), [600], repeat=0)


def test_a_measurement_starts_without_the_tables_of_the_one_before(cluster, backend):
    earlier = []

    class Watched(STRATEGIES["allreduce"]):
        def __init__(self, job):
            assert not any(table() for table in earlier)
            super().__init__(job)
            earlier.append(weakref.ref(self.holding.store.sparse["rows"]))

    plan = small_plan(cluster, backend)
    for repeat in range(2):
        measure(plan, entrant_or_skip(plan, Watched), plan.model(), [64], repeat)
    assert len(earlier) == 2
