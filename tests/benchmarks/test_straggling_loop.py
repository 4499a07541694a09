"""A user's loop under ps-async with one slow worker of three, beside the benchmark's same case.

mpirun -n 4 python -m mpi4py -m pytest -q --with-mpi tests/benchmarks/test_straggling_loop.py
"""

import time
from contextlib import suppress

import pytest
from torch import nn

import psbench.torch
from benchmarks.test_many_tables import BATCH, batches, one_epoch, report, task
from psbench import ServerDone
from psbench.bench.runner import run

pytestmark = [pytest.mark.mpi(min_size=4), pytest.mark.filterwarnings("ignore::UserWarning")]
ROUNDS, SLOWER = 5, 4


def loop_speed(cluster, evenly):
    made, seconds = task(), 0.0
    model, options = made.module, {"strategy": "ps-async", "servers": 1, "threads": 1}
    with (
        suppress(ServerDone),
        psbench.torch.DistributedOptimizer(made.optimizer, model, **options) as optimizer,
    ):
        optimizer.validate([], None)  # all start together
        started = time.perf_counter()
        for x, y in optimizer.ahead(optimizer.share(batches(), evenly=evenly), lambda own: own[0]):
            began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
            time.sleep((SLOWER - 1) * (time.perf_counter() - began) * (cluster.rank == 0))
            optimizer.step()
        seconds = time.perf_counter() - started
    return len(batches()) * BATCH / max(cluster.everyone.allgather(seconds))


def test_a_slow_worker_costs_a_loop_what_it_costs_the_benchmark(cluster, capsys, tmp_path):
    settings = one_epoch(
        cluster, tmp_path, strategies="ps-async", straggler=f"0:{SLOWER}", servers=1
    )
    ratios = {False: [], True: []}
    for _ in range(ROUNDS):
        [result] = run(cluster, settings, lambda *_: None).results
        assert result.check.passed
        for evenly, own in ratios.items():
            own.append(loop_speed(cluster, evenly) / result.samples_per_s)
    for evenly, own in ratios.items():
        report(cluster, capsys, f"own loop with evenly={evenly} / benchmark", own)
