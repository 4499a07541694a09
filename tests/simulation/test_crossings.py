"""Every strategy with every optimizer. A seed adds compression, trainer groups and a label kind."""

import random
from dataclasses import replace

import numpy as np
import pytest

from helpers import random_rows, small_plan
from psbench.bench.checks import check
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.data.dataset import Dataset
from psbench.data.objectives import BINARY, Classes, Number
from psbench.strategies import STRATEGIES
from psbench.tables.optimizers import RULES

LABELS = [(BINARY, 2), (Number(2.0, 1.5), 5), (Classes(("a", "b", "c")), 3)]


@pytest.mark.parametrize("optimizer", RULES)
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_check_passes(backend, monkeypatch, name, optimizer):
    kind, rng = STRATEGIES[name], random.Random(f"{name} {optimizer}")
    objective, values = rng.choice(LABELS)
    monkeypatch.setattr(Dataset, "objective", objective)
    labels = np.float32([rng.randrange(values) for _ in range(200)])
    rows = replace(random_rows(len(labels)), labels=labels)
    settings = {
        "model": rng.choice(["logistic", "fm"]),
        "optimizer": optimizer,
        "sparse_optimizer": rng.choice([None, None, *RULES]),
        "compress": rng.choice([None, "fp16", "bf16:rows", "topk:0.3"]),
        "ranks_per_trainer": rng.randint(1, 2),
        "servers": 1,
        "buffer_pushes": rng.randint(1, 5),
    }

    def work(cluster):
        plan = small_plan(cluster, backend, rows, **settings)
        return check(plan, plan.place(name, kind))

    verdict = simulate(Hardware(nodes=1, ranks_per_node=rng.randint(3, 4)), work)[0]
    assert verdict.passed, f"{settings}, {objective}: {verdict.detail}"
