"""Simulated GPUs, and a site's own profile."""

import json

import numpy as np
import pytest

from helpers import invoke
from psbench.cluster.clock import clock
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.errors import InputError
from psbench.record import Record

SIZE = 1_000_000


def summing_s(text):
    def work(cluster):
        cluster.everyone.comm.Allreduce(None, np.zeros(SIZE, np.uint8))
        return clock.now_s()

    return max(simulate(Hardware.parse(text), work))


def test_a_profile_carries_a_sites_links_and_collectives_to_more_nodes(tmp_path):
    links, path = "bandwidth=80mbit,latency=1ms", tmp_path / "site.json"
    flags = "--operations", "allreduce,alltoall", "--sizes", "64,1MB", "--repeats", 1, "--out", path
    invoke("comm", "--simulate", f"nodes=2,{links}", *flags)
    site = json.loads(path.read_text())
    assert site["link"] == pytest.approx({"bits_per_s": 80e6, "latency_s": 1e-3}, rel=0.1)
    assert not any(result["wrong_values"] for result in site["results"])
    usual_s = summing_s(f"nodes=4,{links}")
    assert summing_s(f"nodes=4,profile={path}") == pytest.approx(usual_s, rel=0.1)
    for result in site["results"]:
        result["mpi_seconds"] *= 3
    path.write_text(json.dumps(site))
    assert summing_s(f"nodes=4,profile={path}") == pytest.approx(3 * usual_s, rel=0.1)
    path.write_text(json.dumps(site | {"link": None}))
    with pytest.raises(InputError, match="has timed no link"):
        summing_s(f"nodes=4,profile={path}")


def test_simulated_gpus_train_rightly_in_the_time_of_their_step(tmp_path):
    flags = (
        "--samples",
        512,
        "--batch-size",
        32,
        "--repeats",
        1,
        "--eval-rows",
        64,
        "--html",
        "none",
    )
    nodes = "nodes=2,ranks-per-node=2,gpus-per-node=1,gpu=t4,step=500ms"
    more = "--strategies", "sharded,ps-sync", "--out", tmp_path / "r.json"
    invoke("run", "--simulate", nodes, *flags, *more)
    record = Record.read(tmp_path / "r.json")
    assert (record.cluster.gpus, record.cluster.collectives) == (2, "nccl")
    assert any("data sheet of the t4" in warning for warning in record.warnings)
    for result in record.results:
        assert (result.workers, result.check.passed) == (2, True)
        assert result.samples_per_s == pytest.approx(2 * 32 / 0.5, rel=0.03)
