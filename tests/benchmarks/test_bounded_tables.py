"""What bounds on a table save and cost, in one process. It takes ten minutes and 6 GB."""

import re
import time
from contextlib import ExitStack
from pathlib import Path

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
BOUNDS = {"capacity": 1_450_000, "shrink_every": 500_000}  # new rows need room between shrinks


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


class Training:
    """Trainings take turns chunk by chunk, so that a busy machine slows them alike."""

    def __init__(self, stack, cluster, **bounds):
        self.plan = plan = benchmark_plan(cluster, workload="ctr", **bounds)
        placement, self.model = plan.place("single", STRATEGIES["single"]), plan.model()
        job = plan.job(placement, self.model, seed=0)
        self.session = stack.enter_context(Session(placement.kind, job))
        self.seconds = []  # of each chunk

    def add(self, rows):
        every, done = self.plan.settings.shrink_interval or np.inf, len(self.seconds) * CHUNK
        began = time.perf_counter()
        loop.train(self.session.strategy, self.model, loop.in_batches(rows, CTR.batch_size))
        if (done + CHUNK) // every > done // every:
            self.session.shrink()
        self.seconds.append((time.perf_counter() - began) * (done > 0))  # the first compiles

    def auc(self, rows):
        return auc(rows.labels, loop.predict(self.session.strategy, self.model, rows, 1024))

    def census(self):
        return self.session.holding.store.sparse["rows"].census()


def test_drifting_keys_with_room_for_a_tenth(cluster, capsys):
    """The bounded training's memory is the whole process's, less the other's table."""
    with ExitStack() as stack:
        bounded, whole = both = [Training(stack, cluster, **own) for own in (BOUNDS, {})]
        scores, memory = [], []
        for start in range(0, SAMPLES, CHUNK):
            rows = drifting(start, CHUNK)
            if 2 * start > SAMPLES and start // CHUNK % 10 == 0:
                scores.append([own.auc(rows) for own in both])
            for own in both:
                own.add(rows)
            memory.append(resident_mb() - (whole_mb := whole.census()["size_bytes"] / 1e6))
        most_rows, keys = bounded.census()["most_rows"], whole.census()["rows"]
    peaks = [part.max() for part in np.array_split(memory, 5)[1:]]  # the first fifth fills it
    speed, (score, whole_score) = sum(whole.seconds) / sum(bounded.seconds), np.mean(scores, 0)
    with capsys.disabled():
        print(
            f"\nat most {most_rows:,} rows for {keys:,} keys; "
            f"{min(peaks):.0f} to {max(peaks):.0f} MB against {whole_mb:,.0f} for the other table; "
            f"{speed:.2f} of the unbounded speed; AUC {score:.4f} against {whole_score:.4f}"
        )
    assert most_rows <= keys / 10
    assert max(peaks) <= 1.02 * min(peaks)
    assert speed >= 0.85
    assert score >= whole_score - 0.003


def test_admission_at_three_occurrences(cluster, capsys):
    """Over the workload's own length. In a longer run, more of its keys earn a row."""
    with ExitStack() as stack:
        both = [Training(stack, cluster, admit_after=goal) for goal in (3, 1)]
        dataset = both[0].plan.dataset
        for rows in loop.in_batches(dataset.train.slice(0, CTR.samples), CHUNK):
            for own in both:
                own.add(rows)
        census, whole = (own.census() for own in both)
        score, whole_score = (own.auc(dataset.test) for own in both)
    share = census["size_bytes"] / whole["size_bytes"]
    with capsys.disabled():
        print(
            f"\n{census['rows']:,} rows for {whole['rows']:,} keys; {share:.2f} of "
            f"{whole['size_bytes'] / 1e6:.0f} MB; "
            f"{sum(both[1].seconds) / sum(both[0].seconds):.2f} of the speed; "
            f"AUC {score:.4f} against {whole_score:.4f}"
        )
    assert share <= 0.4
