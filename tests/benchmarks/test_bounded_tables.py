"""What bounds on a table save and cost, in one process. It takes ten minutes and 6 GB."""

import re
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from helpers import benchmark_plan
from psbench.data.batch import Batch
from psbench.data.generated import WORKLOADS
from psbench.data.metrics import auc
from psbench.runtime import loop
from psbench.runtime.placement import Session
from psbench.strategies import STRATEGIES
from psbench_kernels.hashing import mix

CTR = WORKLOADS["ctr"]
SAMPLES, CHUNK, LIFETIME = 50_003_968, 16_384, 5_000_000
CAPACITY = 1_600_000


def drifting(start, rows):
    """As `ctr`, but each id gives way to a new one, with a new weight, once in a lifetime."""
    rng, power = np.random.default_rng(start), 1 - CTR.skew
    shares = rng.random((rows, CTR.slots), np.float32)
    ranks = (1 + shares * (CTR.ids_per_slot**power - 1)) ** (1 / power)
    ids = mix(ranks.astype(np.uint64) << np.uint64(8) | np.arange(CTR.slots, dtype=np.uint64))
    keys = mix(ids + (start + (ids >> np.uint64(32)) * LIFETIME // 2**32) // LIFETIME)
    weights = keys.astype(np.int8).sum(axis=1) / 74  # each has a deviation of 1
    logits = CTR.key_signal * weights / CTR.slots**0.5 - 1
    return Batch(
        labels=(rng.logistic(size=rows) < logits).astype(np.float32),
        dense=rng.random((rows, CTR.features), np.float32),
        keys=keys.ravel(),
        slots=CTR.slots,
    )


def resident_mb():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def trained(cluster, chunks, **bounds):
    """Its table's census, seconds, memory after each chunk, and AUCs on every tenth beforehand."""
    plan = benchmark_plan(cluster, workload="ctr", **bounds)
    placement, model = plan.place("single", STRATEGIES["single"]), plan.model()
    every, seconds, memory, scores = plan.settings.shrink_interval or np.inf, 0.0, [], []
    with Session(placement.kind, plan.job(placement, model, seed=0)) as session:
        for number, rows in enumerate(chunks(plan)):
            if number % 10 == 0:
                scores.append(auc(rows.labels, loop.predict(session.strategy, model, rows, 1024)))
            began = time.perf_counter()
            loop.train(session.strategy, model, loop.in_batches(rows, CTR.batch_size))
            if (number + 1) * CHUNK // every > number * CHUNK // every:
                session.shrink()
            seconds += (time.perf_counter() - began) * (number > 0)  # the first compiles
            memory.append(resident_mb())
        table, test = session.holding.store.sparse["rows"], plan.dataset.test
        held_out = auc(test.labels, loop.predict(session.strategy, model, test, 1024))
        return table.census(), seconds, memory, scores, held_out


def test_drifting_keys_with_room_for_a_tenth(cluster, capsys):
    def chunks(plan):
        return (drifting(start, CHUNK) for start in range(0, SAMPLES, CHUNK))

    census, seconds, memory, scores, _ = trained(cluster, chunks, capacity=CAPACITY)
    whole, whole_s, whole_memory, whole_scores, _ = trained(cluster, chunks)
    peaks = [part.max() for part in np.array_split(np.array(memory), 5)[1:]]  # the first fills it
    score, whole_score = (fmean(own[len(own) // 2 :]) for own in (scores, whole_scores))
    with capsys.disabled():
        print(
            f"\nat most {census['most_rows']:,} rows for {whole['rows']:,} keys; "
            f"{min(peaks):.0f} to {max(peaks):.0f} MB against {whole_memory[-1]:.0f}; "
            f"{whole_s / seconds:.2f} of the unbounded speed; "
            f"AUC {score:.4f} against {whole_score:.4f}"
        )
    assert census["most_rows"] <= whole["rows"] / 10
    assert max(peaks) <= 1.02 * min(peaks)
    assert whole_s / seconds >= 0.85
    assert score >= whole_score - 0.003


def test_admission_at_three_occurrences(cluster, capsys):
    """Over the workload's own length. In a longer run, more of its keys earn a row."""

    def chunks(plan):
        return loop.in_batches(plan.dataset.train.slice(0, CTR.samples), CHUNK)

    (whole, whole_s, *_, whole_score), (census, seconds, *_, score) = (
        trained(cluster, chunks, admit_after=goal) for goal in (1, 3)
    )
    share = census["size_bytes"] / whole["size_bytes"]
    with capsys.disabled():
        print(
            f"\n{census['rows']:,} rows for {whole['rows']:,} keys; {share:.2f} of "
            f"{whole['size_bytes'] / 1e6:.0f} MB; {whole_s / seconds:.2f} of the speed; "
            f"AUC {score:.4f} against {whole_score:.4f}"
        )
    assert share <= 0.4
