"""What a simulation takes: its wall time beside the work that it simulates, and its memory."""

import resource
import time

import pytest

from psbench.bench import RunSettings, runner
from psbench.bench.checks import audit
from psbench.bench.measure import measure, trial
from psbench.cluster.clock import clock
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.runtime.plan import make_plan
from psbench.strategies import STRATEGIES


@pytest.mark.parametrize(
    ("name", "nodes", "steps"),
    [
        ("sharded", 2, 48),
        ("ps-async", 2, 48),
        ("sharded", 16, 16),
        ("ps-async", 16, 16),
        ("sharded", 64, 8),  # last, since the peak memory never falls
    ],
)
def test_wall_time_and_memory(benchmark, capsys, name, nodes, steps):
    samples = 4 * nodes * 1024 * steps

    def work(cluster):
        asked = RunSettings.of(device="cpu", samples=samples, eval_rows=1024)
        plan = make_plan(cluster, runner.checked(asked, cluster.size))
        placement = plan.place(name, STRATEGIES[name])
        trial(plan, placement, 1)
        cluster.everyone.barrier()
        wall_s, cpu_s = time.perf_counter(), clock.cpu_s()
        assert audit(measure(plan, placement, plan.model(), [samples], 0), samples) is None
        return time.perf_counter() - wall_s, clock.cpu_s() - cpu_s

    ranks = benchmark.pedantic(simulate, (Hardware(nodes=nodes, ranks_per_node=4), work))
    wall_s, cpu_s = max(wall for wall, _ in ranks), sum(cpu for _, cpu in ranks)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    assert peak_gb < 1.5 + 0.02 * 4 * nodes  # the interpreter and the data, and 20 MB a rank
    benchmark.extra_info |= {"wall_to_cpu": wall_s / cpu_s, "peak_gb": peak_gb}
    with capsys.disabled():
        print(
            f"\n{name} on {4 * nodes} ranks: {wall_s:.1f} s, {wall_s / cpu_s:.2f} times its ranks' "
            f"CPU time; {peak_gb:.1f} GB at the peak so far"
        )
