"""How much of a one-core step of `single` on the ctr workload is inside BLAS."""

import time
from types import SimpleNamespace

import numpy as np
from threadpoolctl import threadpool_limits

from psbench.bench.defaults import with_known_names
from psbench.bench.measure import measure
from psbench.bench.planning import make_plan
from psbench.config import Settings
from psbench.strategies import STRATEGIES
from psbench.strategies.loop import train
from psbench.strategies.session import run_job
from psbench.tables.backend import Backend


def test_share_of_a_step_inside_blas(benchmark, cluster, capsys):
    plan = make_plan(cluster, with_known_names(Settings(device="cpu")))
    entrant, size = plan.entrant("single", STRATEGIES["single"]), plan.settings.batch_size
    blas_times_s, clocked_s = [], []

    def timed_matmul(left, right, out):
        started = time.perf_counter()
        np.matmul(left, right, out=out)
        blas_times_s.append(time.perf_counter() - started)
        return out

    timed = Backend(plan.backend.kernels)
    timed.xp = SimpleNamespace(**vars(np) | {"matmul": timed_matmul})
    model = plan.model(timed)

    def one_training():
        job = plan.job(entrant, model, 0)
        starts = range(0, plan.settings.samples, size)
        batches = (plan.dataset.samples(start, start + size, timed) for start in starts)
        run_job(entrant.kind, job, lambda strategy: train(strategy, model, batches))
        clocked_s.append(sum(job.meter.tally.wall_s.values()))

    warm_up = measure(plan, entrant, model, [8 * size], repeat=0)
    assert warm_up.curve[-1].auc > warm_up.curve[0].auc
    blas_times_s.clear()
    with threadpool_limits(1):
        benchmark.pedantic(one_training, rounds=5)
    benchmark.extra_info["blas_share"] = share = sum(blas_times_s) / sum(clocked_s)
    with capsys.disabled():
        print(f"\nsingle on one core: {share:.0%} of a step inside BLAS")
