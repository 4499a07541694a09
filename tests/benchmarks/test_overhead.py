"""What metering and tracing cost: the same trainings with neither, with one and with both.

Run it in one process for `single`, and under mpirun for the other strategies too.
"""

import math
from statistics import fmean, median

import pytest

from helpers import placed_or_skip
from psbench.bench import RunSettings, measure
from psbench.cluster.meter import Meter
from psbench.evidence import student_radius
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES

ROUNDS = 30


class NoMeter(Meter):
    def enter(self, phase):
        pass

    def switch(self, phase):
        pass

    def sent(self, size_bytes):
        pass

    def applied(self, pushes, staleness=0, updates=1):
        pass


def ratio_interval(numerators, denominators):
    """The geometric mean of paired ratios, and the ends of its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=True)]
    half = student_radius(logs)
    return [math.exp(fmean(logs) + shift) for shift in (0, -half, half)]


@pytest.mark.parametrize("name", ["single", "allreduce", "ps-async"])
def test_cost_of_metering_and_tracing(benchmark, cluster, monkeypatch, capsys, name):
    settings = with_known_names(RunSettings.of(device="cpu", samples=131_072, threads=1))
    plan = make_plan(cluster, settings)
    placement, model = placed_or_skip(plan, STRATEGIES[name]), plan.model()
    ways = {"bare": (NoMeter, 0), "metering": (Meter, 0), "tracing": (Meter, 100_000)}
    seconds = {way: [] for way in ways}

    def one_round():
        first = len(seconds["bare"]) % len(ways)  # each takes its turn at going first
        for way in [*ways][first:] + [*ways][:first]:
            meter, spans = ways[way]
            monkeypatch.setattr(measure, "Meter", meter)
            run = measure.measure(plan, placement, model, [settings.samples], 0, spans)
            assert any(run.workers[0].wall_s.values()) == (way != "bare")
            assert bool(run.timelines) == (way == "tracing" and cluster.rank == 0)
            seconds[way].append(run.seconds)

    measure.measure(plan, placement, model, [settings.samples], 0)  # compiles
    benchmark.pedantic(one_round, rounds=ROUNDS)
    for way in ("metering", "tracing") if cluster.rank == 0 else ():
        cost, low, high = (1 - 1 / ratio for ratio in ratio_interval(seconds[way], seconds["bare"]))
        benchmark.extra_info[f"{way}_cost"] = cost
        with capsys.disabled():
            print(
                f"\n{name}: {way} costs {cost:.1%} of throughput (95% interval {low:.1%} to "
                f"{high:.1%}; {len(seconds[way])} rounds of {median(seconds['bare']):.2f} s)"
            )
