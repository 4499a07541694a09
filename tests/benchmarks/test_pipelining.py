"""One ps-async worker that pulls ahead, beside one that does not. Run it as

scripts/netlab --hosts 2 --bandwidth 8gbit python -m mpi4py -m pytest --with-mpi THIS_FILE

It prints the wire's time beside the arithmetic's. Choose a bandwidth that makes them equal.
"""

import time
from contextlib import suppress
from statistics import median

import pytest
import torch

import psbench.torch
from benchmarks import test_many_tables
from helpers import benchmark_plan, netlab_bytes_per_s, sent_bytes, spread
from psbench import ServerDone
from psbench.bench.measure import measure, trial
from psbench.strategies import STRATEGIES

SAMPLES, ROUNDS = 384 * 1024, 5


@pytest.mark.mpi(min_size=2)
def test_pulling_ahead(benchmark, cluster, capsys):
    plan = benchmark_plan(cluster, samples=SAMPLES)

    def run(ahead):
        own = plan.but(pull_ahead=ahead)
        placement = own.place("ps-async", STRATEGIES["ps-async"])
        trial(own, placement, 4)
        return measure(own, placement, own.model(), [SAMPLES], repeat=0)

    rounds = []
    benchmark.pedantic(lambda: rounds.append([run(0), run(1)]), rounds=ROUNDS)
    plain, ahead = rounds[0]
    assert ahead.curve[-1].score == pytest.approx(plain.curve[-1].score, abs=0.002)
    gains = [runs[0].seconds / runs[1].seconds for runs in rounds]
    compute_s = median(runs[0].workers[0].wall_s["compute"] for runs in rounds)
    server = ahead.servers[0]
    if cluster.rank == 0:
        with capsys.disabled():
            print(
                f"\nThe wire takes {sent_bytes(plain) / netlab_bytes_per_s() / compute_s:.2f} "
                f"times as long as the arithmetic. Pulling ahead gives {spread(gains)} times "
                f"the speed. Its "
                f"mean staleness is {server.staleness_sum / server.pushes_applied:.2f}, and its "
                f"AUC {ahead.curve[-1].score:.4f} against {plain.curve[-1].score:.4f}."
            )


@pytest.mark.mpi(min_size=2)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["ps-async", "ps-sync"])
def test_the_librarys_one_line(cluster, capsys, name):
    def seconds(ahead):
        made, own_s, last = test_many_tables.task(), 0.0, 0.0
        model, batches = made.module, test_many_tables.batches()[:128]
        with (
            suppress(ServerDone),
            psbench.torch.DistributedOptimizer(
                made.optimizer, model, strategy=name, threads=1
            ) as ours,
        ):
            for step, (x, y) in enumerate(
                ours.ahead(batches, lambda b: b[0]) if ahead else batches
            ):
                if step == test_many_tables.WARM_UP:
                    started = time.perf_counter()
                ours.zero_grad()
                loss = torch.nn.functional.binary_cross_entropy_with_logits(model(x), y)
                loss.backward()
                ours.step()
            own_s, last = time.perf_counter() - started, loss.item()
        losses[ahead] = max(cluster.everyone.allgather(last))
        return max(cluster.everyone.allgather(own_s))

    losses = {}
    gains = spread([seconds(ahead=False) / seconds(ahead=True) for _ in range(ROUNDS)])
    assert losses[False] < 0.69 / 3  # the label follows from one id, and chance is 0.69
    assert losses[True] == pytest.approx(losses[False], rel=0 if name == "ps-sync" else 0.2)
    if cluster.rank == 0:
        with capsys.disabled():
            print(f"\nUnder {name}, a PyTorch loop with `ahead` has {gains} times the speed.")
