"""Pausing, saving in the background and resuming, in many orders of events."""

import random

import numpy as np
import pytest

from helpers import VERSION_1, quiet, saved_tables
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.data.dataset import Dataset
from psbench.strategies import STRATEGIES
from psbench.training.train import train

SAMPLES, SCHEDULES = 60, 2


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_sample_is_trained_once_and_synchronous_weights_are_those_of_an_unbroken_run(
    tmp_path, monkeypatch, name
):
    seen, samples = [], Dataset.samples
    monkeypatch.setattr(Dataset, "samples", lambda *a: seen.extend(range(*a[1:3])) or samples(*a))
    given = {"strategy": name, "data": str(VERSION_1 / "clicks.csv"), "model": "logistic"}
    given |= {"global_batch": 4, "resume": True, "device": "cpu", "pass_steps": 2}

    def trained(folder, seed, **more):
        hardware = Hardware(nodes=1, ranks_per_node=3, schedule=seed)
        simulate(hardware, lambda own: train(own, given | more | {"checkpoint": folder}, quiet))
        return saved_tables(folder)

    unbroken = STRATEGIES[name].synchronous and trained(tmp_path / "once", 0, samples=SAMPLES)
    for seed in range(SCHEDULES):
        seen.clear()
        for stop in (4 * random.Random(seed).randrange(1, SAMPLES // 4), SAMPLES):
            every = "0.000001s" if seed % 2 else 12
            tables = trained(tmp_path / str(seed), seed, samples=stop, save_every=every)
        assert sorted(seen) == [*range(SAMPLES)], f"schedule {seed}"
        if unbroken:
            np.testing.assert_equal(tables, unbroken)
