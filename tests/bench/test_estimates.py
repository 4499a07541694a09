"""A long command says how long it will take, and no run takes another's file."""

import re
from datetime import datetime

import pytest

from helpers import write_table
from psbench.bench import RunSettings, runner, sweeping
from psbench.bench.comm import benchmark
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.errors import PsbenchError, duration
from psbench.runtime.settings import Settings

SMALL = {"strategies": "single", "model": "logistic", "threads": 1, "device": "cpu", "repeats": 1}


class EnoughError(PsbenchError):
    pass


def until(pattern):
    """Progress that ends the command with the first such line, or with its first round."""

    def progress(doing, done):
        if re.search(f"{pattern}|round 1|bytes", doing):
            raise EnoughError(doing)

    return progress


@pytest.fixture
def small(tmp_path):
    return SMALL | {"data": str(write_table(tmp_path / "t.csv", 200))}


@pytest.mark.parametrize("simulated", [False, True])
def test_an_endless_run_says_so_before_its_first_round(cluster, tmp_path, small, simulated):
    def work(cluster):
        settings = RunSettings.of(**small, samples=10**12, out=str(tmp_path / "r.json"))
        runner.run(cluster, settings, until("will take"))

    with pytest.raises(PsbenchError, match=r"will take about [\d,]+ days"):
        simulate(Hardware(), work) if simulated else work(cluster)


def test_a_sweep_says_what_is_left_of_it(cluster, tmp_path, small, monkeypatch):
    now_s, lines = [0], []
    monkeypatch.setattr(sweeping, "time", type("Clock", (), {"monotonic": lambda: now_s[-1]}))
    monkeypatch.setattr(sweeping, "_run", lambda *_: now_s.append(now_s[-1] + 3600))
    sweeping.sweep(cluster, small, "seed=1,2,3,4", "strong", tmp_path, lambda x, _: lines.append(x))
    assert lines[1] == "seed 2: point 2 of 4, about 3 hours left"


def test_comm_says_so_before_its_first_trial():
    def work(cluster):
        benchmark(cluster, Settings(device="cpu"), ["allreduce"], [64], 10**6, until("will take"))

    with pytest.raises(PsbenchError, match="will take about 28 hours"):
        simulate(Hardware(ranks_per_node=2), work)


def test_a_duration_has_a_unit_that_suits_it():
    texts = [duration(seconds) for seconds in (1, 90, 7000, 10**6)]
    assert texts == ["1 second", "90 seconds", "117 minutes", "12 days"]


def test_runs_that_start_in_one_second_get_a_file_each():
    started = datetime.now()
    assert len({runner.default_out(started) for _ in range(3)}) == 3
