"""Every strategy under hundreds of orders of its messages, each of which a seed decides."""

import gc
import os
import random
from dataclasses import replace

import pytest

from helpers import random_rows, small_plan
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.cluster.windows import Windows
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Turn

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))
# The checks take five times as long as a training and its audit.
CHECK_EVERY = int(os.environ.get("CHECK_EVERY", "10"))
SHAPES = [(1, 2), (1, 3), (3, 1), (2, 2), (1, 5), (2, 3), (4, 2)]  # nodes, and ranks on each


def pushing_early(kind):
    class Early(kind):
        def __init__(self, job):
            super().__init__(replace(job, overlap=True))

    return Early


def trained(backend, kind, seed, checks=False):
    """Its measurement and its verdict, with ranks, options and uneven data chosen by the seed."""
    rng = random.Random(seed)
    shapes = [shape for shape in SHAPES if kind.crosses_nodes or shape[0] == 1]
    nodes, per_node = rng.choices(shapes, [1 / (a * b) ** 2 for a, b in shapes])[0]
    samples, servers = rng.randint(1, 40 * nodes * per_node), rng.randint(1, nodes * per_node // 2)
    options = {"samples": samples, "servers": servers, "staleness": rng.randint(0, 2)}
    options |= {"pull_ahead": rng.randint(0, 3), "buffer_pushes": rng.randint(1, 4)}
    options |= {"compress": rng.choice([None, None, "fp16:rows", "topk:0.3"])}
    options |= {"ranks_per_trainer": rng.choice([1, 1, 2])}
    kind = pushing_early(kind) if rng.random() < 0.3 else kind
    rows = random_rows(rng.randint(1, 99), seed)

    def work(cluster):
        plan = small_plan(cluster, backend, model="logistic", **options)
        placement = plan.place(kind.__name__, kind)
        verdict = check(plan, placement) if checks else None
        plan = small_plan(cluster, backend, rows, model="logistic", **options)
        measurement = measure(plan, placement, plan.model(), [samples], repeat=0)
        return measurement, audit(measurement, samples) or verdict

    gc.freeze()  # each measurement collects
    return simulate(Hardware(nodes=nodes, ranks_per_node=per_node, schedule=seed), work)[0]


@pytest.mark.parametrize("name", STRATEGIES)
def test_no_schedule_makes_a_deadlock_or_fails_a_check(backend, name):
    for seed in range(SCHEDULES):
        _, verdict = trained(backend, STRATEGIES[name], seed, checks=seed % CHECK_EVERY == 0)
        assert verdict is None or verdict.passed, f"schedule {seed}: {verdict.detail}"


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_schedule_repeats_exactly(backend, name):
    first, other, again = (trained(backend, STRATEGIES[name], seed)[0] for seed in (2, 3, 2))
    assert first.curve == again.curve != other.curve
    assert first.workers == again.workers


def test_a_planted_race_is_found_by_some_schedules_only(backend):
    class Racy(STRATEGIES["hogwild"]):
        """It deals out batches with a read and a later write, and not in one atomic step."""

        def __init__(self, job):
            super().__init__(job)
            self.dealt = Windows(self.workers).counters(1)

        def next_turn(self):
            turn = int(self.dealt[0])
            self.meter.switch("wait")
            self.dealt[0] = turn + 1
            return Turn(turn)

    found = {seed: trained(backend, Racy, seed)[1] for seed in range(30)}
    failed = [seed for seed, verdict in found.items() if verdict]
    assert 0 < len(failed) < len(found)
    assert "trained on" in found[failed[0]].detail
    assert trained(backend, Racy, failed[0])[1] == found[failed[0]]
