"""A dense model on a slow link: synchronous servers on spare hosts, beside allreduce. Run it as

scripts/netlab --hosts 8 --bandwidth 300mbit python -m mpi4py -m pytest --with-mpi THIS_FILE
"""

from statistics import median

import pytest

from psbench.bench import RunSettings, runner
from psbench.bench.measure import trial
from psbench.cluster.topology import all_workers
from psbench.runtime.plan import make_plan
from psbench.strategies import STRATEGIES

STEPS, ROUNDS = 24, 3  # so many steps that the first pull, which nothing overlaps, counts little


class OnHalf(STRATEGIES["allreduce"]):
    @classmethod
    def roles(cls, cluster, settings):
        return all_workers(cluster.nodes[: len(cluster.nodes) // 2])


@pytest.mark.mpi(min_size=4)
def test_servers_on_as_many_spare_hosts(benchmark, cluster, capsys):
    spare = len(cluster.nodes) // 2
    sizes = {"samples": 8192, "threads": 1, "server_nodes": spare}
    asked = RunSettings.of(workload="dense", device="cpu", **sizes)
    plan = make_plan(cluster, runner.checked(asked, cluster.size))
    sides = [plan.place("ps-sync", STRATEGIES["ps-sync"]), plan.place("allreduce", OnHalf)]
    assert sides[0].global_batch == sides[1].global_batch
    for side in sides:
        trial(plan, side, 1)
    rounds = []
    benchmark.pedantic(lambda: rounds.append([trial(plan, s, STEPS) for s in sides]), rounds=ROUNDS)
    for servers, replicas in rounds:
        assert servers.samples == STEPS * sides[0].global_batch
        assert servers.curve[-1].loss == pytest.approx(replicas.curve[-1].loss, rel=0.02)
    ratios = sorted(replicas.seconds / servers.seconds for servers, replicas in rounds)
    step_s = [median(runs[side].seconds for runs in rounds) / STEPS for side in (0, 1)]
    benchmark.extra_info["ratio"] = median(ratios)
    if cluster.rank == 0:
        with capsys.disabled():
            print(
                f"\nps-sync has {median(ratios):.2f} times the speed of allreduce ({ratios[0]:.2f} "
                f"to {ratios[-1]:.2f}): {step_s[0]:.2f} s a step against {step_s[1]:.2f} s"
            )
