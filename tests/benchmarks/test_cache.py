"""ps-cached beside ps-async, over 4 million samples, with a fifth of the rows cached. Run it as

scripts/netlab --hosts 4 --bandwidth 500mbit python -m mpi4py -m pytest --with-mpi THIS_FILE
"""

import pytest

from helpers import sent_bytes
from psbench.bench import RunSettings, runner
from psbench.bench.measure import measure, trial
from psbench.record import crossing
from psbench.runtime.plan import make_plan
from psbench.strategies import STRATEGIES
from psbench.tables.cache import RowCache

SAMPLES, STOPS, AUC_TOLERANCE = 2**22, 4, 0.002


@pytest.mark.mpi(min_size=2)
def test_bytes_and_time_to_target(benchmark, cluster, capsys):
    asked = RunSettings.of(device="cpu", samples=SAMPLES, threads=1, cache_steps=128)
    plan = make_plan(cluster, runner.checked(asked, cluster.size))
    [spec] = [table for table in plan.model().tables if table.sparse]
    rows = len(set(plan.dataset.train.keys.ravel().tolist())) if cluster.rank == 0 else 0
    cache_mb = cluster.everyone.broadcast(rows // 5 * RowCache.row_bytes(spec) // 10**6)
    plan = plan.but(cache_mb=cache_mb)
    stops, runs = [SAMPLES * stop // STOPS for stop in range(1, STOPS + 1)], []

    def both():
        for name in ("ps-cached", "ps-async"):
            placement = plan.place(name, STRATEGIES[name])
            trial(plan, placement, 2)
            runs.append(measure(plan, placement, plan.model(), stops, repeat=0))

    benchmark.pedantic(both)
    cached, plain = runs
    target = plain.curve[-1].score - AUC_TOLERANCE
    reached = [crossing(run.curve, target, plan.metric) for run in runs]
    assert all(reached), [run.curve[-1].score for run in runs]
    if cluster.rank == 0:
        with capsys.disabled():
            print(
                f"\nWith {cache_mb} MB for {rows:,} rows, ps-cached has "
                f"{sent_bytes(plain) / sent_bytes(cached):.2f} times the samples for each byte, "
                f"and reaches AUC {target:.4f} {reached[1][0] / reached[0][0]:.2f} times as soon. "
                f"They end at {cached.curve[-1].score:.4f} and {plain.curve[-1].score:.4f}."
            )
