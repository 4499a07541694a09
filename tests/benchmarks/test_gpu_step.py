"""How much of a step of `single` on a GPU is Python, at the GPU's default batch."""

import time

import pytest

from kernels.cuda_twins import usable_device
from psbench.bench.defaults import with_known_names
from psbench.bench.planning import make_plan
from psbench.config import Settings
from psbench.strategies import STRATEGIES
from psbench.strategies.loop import train
from psbench.strategies.session import run_job

pytestmark = pytest.mark.cuda


def test_share_of_a_step_in_python(benchmark, cluster, capsys):
    device = usable_device()
    size = (
        {"batch_size": 2, "samples": 8, "model": "fm"} if device.SIMULATED else {"samples": 2**20}
    )
    plan = make_plan(cluster, with_known_names(Settings(device="cuda", **size)))
    entrant, model = plan.entrant("single", STRATEGIES["single"]), plan.model()
    batch_size, issuing_s = entrant.batch_size, []

    def one_step(strategy):
        """The device is idle at first, so the host's time is that of issuing the work."""
        start = len(issuing_s) * batch_size
        started = time.perf_counter()
        yield plan.dataset.samples(start, start + batch_size, plan.backend)
        issuing_s.append(time.perf_counter() - started)

    def work(strategy):
        rounds = 2 if device.SIMULATED else 40
        benchmark.pedantic(
            lambda: train(strategy, model, one_step(strategy)), rounds=rounds, warmup_rounds=2
        )
        assert strategy.holding.store.is_finite()

    run_job(entrant.kind, plan.job(entrant, model, seed=0), work)
    share = sorted(issuing_s)[len(issuing_s) // 2] / benchmark.stats["median"]
    benchmark.extra_info["python_share"] = share
    with capsys.disabled():
        print(f"\nsingle on {device.device_name()}: Python is busy for {share:.0%} of a step")
