"""Each check can fail: faults are planted in every registered strategy."""

import math
import weakref
from dataclasses import replace

import pytest

from helpers import placed_or_skip, small_plan
from psbench import machine
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.cluster.codecs import CODECS
from psbench.errors import CannotRunError
from psbench.ps.server import Server
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Job
from psbench.strategies.wrappers import TopK
from psbench.tables.optimizers import Optimizer, Step
from psbench_kernels import reference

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
    verdict = check(plan, placed_or_skip(plan, faulty(STRATEGIES[name], fault)))
    assert not verdict.passed
    assert "table" in verdict.detail


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("name", ["allreduce", "ps-sync", "sharded", "hybrid", "heter"])
def test_ignoring_batch_sizes_fails_the_check(cluster, backend, name):
    plan = small_plan(cluster, backend)
    unweighted = faulty(
        STRATEGIES[name], lambda step, last, grads, samples: (grads, min(samples, 1))
    )
    assert not check(plan, placed_or_skip(plan, unweighted)).passed


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("name", [n for n, kind in STRATEGIES.items() if kind.synchronous])
def test_gradients_that_cancel_do_not_fail_a_correct_strategy(cluster, backend, name):
    """A logistic model starts at zero, so a key's clicks and misses often cancel exactly."""
    plan = small_plan(cluster, backend, model="logistic", batch_size=12)
    verdict = check(plan, placed_or_skip(plan, STRATEGIES[name]))
    assert verdict.passed, verdict.detail


@pytest.mark.mpi(min_size=2)
def test_replicas_that_drift_fail_the_check(cluster, backend):
    class Drifting(STRATEGIES["allreduce"]):
        def flush(self):
            super().flush()
            self.store.dense["dense"].weights[0] *= 1 + 1e-6 * self.workers.rank

    plan = small_plan(cluster, backend)
    assert "replicas differ" in check(plan, placed_or_skip(plan, Drifting)).detail


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("actual_bound", [3, math.inf])
def test_passing_the_staleness_bound_fails_the_check(cluster, backend, actual_bound):
    class Lax(STRATEGIES["ps-ssp"]):
        @classmethod
        def lead_bound(cls, options):
            return actual_bound

    plan = small_plan(cluster, backend, staleness=2)
    assert "where the bound is 2" in check(plan, placed_or_skip(plan, Lax)).detail


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("extra_steps", [1, 100])
def test_keeping_rows_too_long_fails_the_check(cluster, backend, extra_steps):
    class Lax(STRATEGIES["ps-cached"]):
        def __init__(self, job):
            steps = job.options["cache_steps"]
            longer = {**job.options, "cache_steps": steps + extra_steps * (steps == 4)}
            super().__init__(replace(job, options=longer))

    plan = small_plan(cluster, backend)
    assert "where a bound of 4" in check(plan, placed_or_skip(plan, Lax)).detail


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", [n for n, kind in STRATEGIES.items() if kind.sends_gradients])
@pytest.mark.parametrize("method", ["fp16", "bf16", "topk:0.2"])
def test_a_compressed_entry_is_checked_with_its_compression(
    cluster, backend, monkeypatch, name, method
):
    plan = small_plan(cluster, backend, compress=method, model="logistic")
    placement = placed_or_skip(plan, STRATEGIES[name])
    verdict = check(plan, placement)
    assert verdict.passed, verdict.detail
    assert f"{method[:4]} pushes balances" in verdict.detail

    if method.startswith("topk"):  # it forgets what it held back
        split = TopK._split
        monkeypatch.setattr(TopK, "_split", lambda self, g, held: split(self, g, held.copy()))
    else:  # it is four bits coarser
        codec = CODECS[method]
        decode = codec.decode

        def coarse(self, payload, out):
            decode(self, payload, out)
            out *= 1 - 16 * codec.precision

        monkeypatch.setattr(codec, "decode", coarse)
    assert f"ledger under {method[:4]}" in check(plan, placement).detail


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["sharded", "heter", "ps-sync", "ps-cached"])
def test_rows_in_16_bits_are_checked(cluster, backend, monkeypatch, name):
    plan = small_plan(cluster, backend, compress="fp16:rows", model="logistic")
    placement = placed_or_skip(plan, STRATEGIES[name])
    assert "rows arrive within their rounding" in check(plan, placement).detail

    codecs = Job.codecs
    coarse = dict.fromkeys(("narrow", "wide"), CODECS["bf16"]())
    monkeypatch.setattr(
        Job, "codecs", lambda job: codecs(job)._replace(rows=coarse if job.compress else {})
    )
    verdict = check(plan, placement)
    assert not verdict.passed
    assert "rows arrived further off" in verdict.detail


@pytest.mark.parametrize("name", [n for n, kind in STRATEGIES.items() if not kind.synchronous])
def test_a_fault_that_sgd_hides_fails_an_asynchronous_check(cluster, backend, monkeypatch, name):
    """Adam's correction for the step's number is never in the ledger."""
    apply = Optimizer.apply

    def always_first(self, backend, rows, numbers, grads, scale, step):
        step = step if backend.kernels is reference else step._replace(number=1)
        apply(self, backend, rows, numbers, grads, scale, step)

    plan = small_plan(cluster, backend, optimizer="adam")
    placement = placed_or_skip(plan, STRATEGIES[name])
    monkeypatch.setattr(Optimizer, "apply", always_first)
    assert "a lone worker's weights" in check(plan, placement).detail


class ForgetsOthersState(Server):
    """With each push of another worker than the first, the optimizer starts afresh."""

    def update(self, peers):
        if peers[0].rank:
            for table in self.store.dense.values():
                table.planes[1:] = 0
        super().update(peers)


class ReadsBeforeItApplies(Server):
    """A push is applied only when the next one comes, or at the flush."""

    late = None

    def update(self, peers):
        if self.late:
            self.store.dense["dense"].update(*self.late)
        [peer] = peers
        dense = peer.grads.pop("dense", None)
        super().update(peers)
        self.late = dense is not None and (dense.values.copy(), 1.0, Step(1))

    def changed_for(self, peer):
        if self.late and peer.request.flushes:
            self.store.dense["dense"].update(*self.late)
            self.late = None
        return {}


@pytest.mark.mpi(min_size=2)
def test_a_push_that_stands_for_no_step_fails_the_replay(cluster, backend):
    class Padding(STRATEGIES["ps-async"]):
        def commit(self, push):
            super().commit(push)
            super().commit(push._replace(grads={}, steps=0))

    plan = small_plan(cluster, backend)
    assert "do not stand for" in check(plan, placed_or_skip(plan, Padding)).detail


@pytest.mark.mpi(min_size=3)
def test_a_strategy_with_fetch_has_its_reads_checked(cluster, backend):
    class Misreading(STRATEGIES["ps-async"]):
        def fetch(self, keys, train):
            params = super().fetch(keys, train)
            if train and self.workers.rank and "wide" in keys:
                params.rows["wide"].values[0] += 1
            return params

    plan = small_plan(cluster, backend)
    assert "a pull read weights" in check(plan, placed_or_skip(plan, Misreading)).detail


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("server", [ForgetsOthersState, ReadsBeforeItApplies])
def test_a_fault_that_needs_free_running_workers_fails_the_replay(cluster, backend, server):
    class Planted(STRATEGIES["ps-async"]):
        server_class = server

    plan = small_plan(cluster, backend)
    assert check(plan, placed_or_skip(plan, Planted)).detail.startswith("replay, table 'dense'")


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("commits", [0, 2])
def test_the_timed_run_notices_a_lost_or_repeated_push(cluster, backend, name, commits):
    class Miscounting(STRATEGIES[name]):
        def commit(self, push):
            for _ in range(commits if self.meter.tally.pushes_sent == 1 else 1):
                super().commit(push)

    plan = small_plan(cluster, backend)
    measurement = measure(plan, placed_or_skip(plan, Miscounting), plan.model(), [600], repeat=0)
    assert "but applied" in audit(measurement, 600).detail


@pytest.mark.parametrize("looks_before_it_is_full", [0, 3])
def test_running_out_of_shared_memory_is_a_reason(
    cluster, backend, monkeypatch, looks_before_it_is_full
):
    looks = iter([64 * 2**20] * looks_before_it_is_full)
    monkeypatch.setattr(machine, "free_shared_bytes", lambda: next(looks, 2**20))
    plan = small_plan(cluster, backend)
    placement = placed_or_skip(plan, STRATEGIES["hogwild"])
    with pytest.raises(CannotRunError, match=r"need more than \d+ MB of shared memory.*--shm-size"):
        measure(plan, placement, plan.model(), [600], repeat=0)


def test_a_measurement_starts_without_the_tables_of_the_one_before(cluster, backend):
    earlier = []

    class Watched(STRATEGIES["allreduce"]):
        def __init__(self, job):
            assert not any(table() for table in earlier)
            super().__init__(job)
            earlier.append(weakref.ref(self.holding.store.sparse["rows"]))

    plan = small_plan(cluster, backend)
    for repeat in range(2):
        measure(plan, placed_or_skip(plan, Watched), plan.model(), [64], repeat)
    assert len(earlier) == 2
