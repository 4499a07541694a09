"""One ps-async worker that pulls ahead, beside one that does not. Run it as

scripts/netlab --hosts 2 --bandwidth 6gbit python -m mpi4py -m pytest --with-mpi THIS_FILE

It prints the wire's time beside the arithmetic's. Choose a bandwidth that makes them equal.
"""

from statistics import median

import pytest

from helpers import benchmark_plan, netlab_bytes_per_s, sent_bytes, spread
from psbench.bench.measure import measure, trial
from psbench.cluster.group import Group
from psbench.strategies import STRATEGIES

SAMPLES, ROUNDS = 384 * 1024, 5


@pytest.mark.mpi(min_size=2)
def test_pulling_ahead(benchmark, cluster, capsys, monkeypatch):
    plan = benchmark_plan(cluster, samples=SAMPLES)

    def run(ahead, progress=Group.progress):
        monkeypatch.setattr(Group, "progress", progress)
        own = plan.but(strategy_flags={"pull_ahead": ahead})
        placement = own.place("ps-async", STRATEGIES["ps-async"])
        trial(own, placement, 4)
        return measure(own, placement, own.model(), [SAMPLES], repeat=0)

    rounds = []
    benchmark.pedantic(
        lambda: rounds.append([run(0), run(1), run(1, progress=lambda _: None)]), rounds=ROUNDS
    )
    plain, ahead, _ = rounds[0]
    assert ahead.curve[-1].score == pytest.approx(plain.curve[-1].score, abs=0.002)
    gains = [[runs[0].seconds / runs[side].seconds for runs in rounds] for side in (1, 2)]
    compute_s = median(runs[0].workers[0].wall_s["compute"] for runs in rounds)
    server = ahead.servers[0]
    if cluster.rank == 0:
        with capsys.disabled():
            print(
                f"\nThe wire takes {sent_bytes(plain) / netlab_bytes_per_s() / compute_s:.2f} "
                f"times as long as the arithmetic. Pulling ahead gives {spread(gains[0])} times "
                f"the speed, and {spread(gains[1])} without the thread that keeps MPI moving. Its "
                f"mean staleness is {server.staleness_sum / server.pushes_applied:.2f}, and its "
                f"AUC {ahead.curve[-1].score:.4f} against {plain.curve[-1].score:.4f}."
            )
