"""Each strategy on a link that limits it: how busy it keeps the busiest direction. Run it as

scripts/netlab --hosts 4 --bandwidth 200mbit python -m mpi4py -m pytest --with-mpi THIS_FILE
"""

from pathlib import Path

import numpy as np
import pytest

from helpers import benchmark_plan, netlab_bytes_per_s
from psbench.bench import measure
from psbench.strategies import STRATEGIES

STEPS = 48


def link_bytes():
    counters = Path("/sys/class/net/eth0/statistics")
    return np.array([int((counters / f"{way}_bytes").read_text()) for way in ("rx", "tx")])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", [n for n, kind in STRATEGIES.items() if kind.crosses_nodes])
def test_share_of_the_link(benchmark, cluster, capsys, name):
    plan = benchmark_plan(cluster, samples=STEPS * 1024 * cluster.size)
    placement = plan.place(name, STRATEGIES[name])
    measure.trial(plan, placement, 2)
    before = link_bytes()
    run = benchmark.pedantic(measure.trial, (plan, placement, STEPS))
    busiest = max(cluster.everyone.allgather(int((link_bytes() - before).max())))
    share = busiest / netlab_bytes_per_s() / run.seconds
    assert share < 1.05  # or the link is not what it is said to be
    if cluster.rank == 0:
        with capsys.disabled():
            speed = run.samples / run.seconds
            print(f"\n{name}: {share:.2f} of the link's limit, at {speed:,.0f} samples/s")
