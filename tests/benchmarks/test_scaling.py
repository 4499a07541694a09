"""sharded on 64 simulated ranks at 25 Gbit/s, beside its speed on 8, and beside single."""

import pytest

from helpers import benchmark_plan, spread
from psbench.bench.measure import trial_speed
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.strategies import STRATEGIES

STEPS, ROUNDS = 48, 3


def speed(ranks, each, name="sharded", steps=STEPS):
    def work(cluster):
        plan = benchmark_plan(cluster, samples=steps * 1024 * ranks, eval_rows=1024)
        placement = plan.place(name, STRATEGIES[name])
        trial_speed(plan, placement, 1)
        return trial_speed(plan, placement, steps)

    return simulate(Hardware(nodes=ranks // each, ranks_per_node=each), work)[0]


@pytest.mark.parametrize("each", [1, 4, 8])
def test_sharded_from_8_to_64_ranks(benchmark, capsys, each):
    rounds = []
    benchmark.pedantic(lambda: rounds.append((speed(8, each), speed(64, each))), rounds=ROUNDS)
    assert all(many > few for few, many in rounds)
    shares = spread([many / few / 8 for few, many in rounds])
    with capsys.disabled():
        print(f"\nWith {each} on each node, 64 ranks have {shares} of 8 times the speed of 8.")


def test_sharded_on_64_ranks_beside_single(benchmark, capsys):
    rounds = []

    def on_the_same_samples():
        rounds.append((speed(1, 1, "single", 64 * STEPS), speed(64, 4)))

    benchmark.pedantic(on_the_same_samples, rounds=ROUNDS)
    assert all(many > one for one, many in rounds)
    shares = spread([many / one / 64 for one, many in rounds])
    with capsys.disabled():
        print(f"\n64 ranks on 16 nodes have {shares} of 64 times the speed of single on one core.")
