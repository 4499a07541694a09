"""The user's own models and strategies, in the benchmark."""

from importlib.metadata import EntryPoint
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import psbench.jax
import psbench.strategies
import psbench.torch
from helpers import write_table
from psbench import InputError
from psbench.bench import RunSettings
from psbench.bench.runner import run
from psbench.strategy import STRATEGIES, check_strategy

pytestmark = pytest.mark.mpi
HERE = "library.test_own_code"


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


class Hashed(torch.nn.Module):
    """Dropout and batch norm make its gradient depend on more than each row."""

    def __init__(self, shape):
        super().__init__()
        self.table = torch.nn.EmbeddingBag(101, 4, mode="sum", sparse=True)
        self.top = torch.nn.Sequential(
            torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1)
        )

    def forward(self, batch):
        return self.top(self.table((batch.keys % 101).view(-1, 1))) + batch.dense


def hashed(shape):
    torch.manual_seed(0)
    return psbench.torch.Task(Hashed(shape))


def in_jax(shape):
    def apply(params, batch):
        return batch.embeddings.sum(axis=1) @ params["rows"] + batch.dense @ params["dense"]

    return psbench.jax.Task(
        apply, {"rows": np.ones(2), "dense": np.zeros(shape.dense_features)}, width=2
    )


def jax_regression():
    x = np.random.default_rng(0).normal(size=(11, 30, 2))
    batches = list(zip(x, x @ [1.0, -2.0], strict=True))
    return psbench.jax.Task(
        lambda w, x: x @ w,
        np.zeros(2),
        loss=lambda outputs, targets: jax.numpy.mean((outputs - targets) ** 2),
        metric=lambda outputs, targets: -np.abs(outputs - targets).mean(),
        train=batches[:9],
        test=batches[9:],
    )


def compared(cluster, tmp_path, **settings):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    if settings.pop("from_file", True):
        cluster.everyone.together(lambda: cluster.rank or write_table(folder / "t.csv", 500))
        settings["data"] = str(folder / "t.csv")
    small = {
        "samples": 4096,
        "global_batch": 64,
        "repeats": 1,
        "lr": 0.2,
        "threads": 1,
        "html": "none",
    }
    return run(
        cluster, RunSettings.of(**small | settings, out=str(folder / "r.json")), lambda *_: None
    )


@pytest.mark.parametrize(
    ("model", "strategies", "from_file", "least"),
    [
        ("own_model:wide_and_deep", "all", True, 0.8),
        (f"{HERE}:hashed", "single,sharded,ps-async", True, 0.8),
        ("own_model:spirals", "single,ps-sync", False, 0.5),
        (f"{HERE}:in_jax", "single,ps-sync", True, 0.8),
        (f"{HERE}:jax_regression", "allreduce", False, -0.2),
    ],
)
def test_a_users_model_is_checked_and_learns(
    cluster, tmp_path, model, strategies, from_file, least
):
    record = compared(
        cluster,
        tmp_path,
        model=model,
        strategies=strategies,
        from_file=from_file,
        lr=0.2 if least < 0 else 0.05,
        samples=16384 if least < 0 else 4096,
    )
    measured = [result for result in record.results if not result.skipped]
    assert [(r.strategy, r.check.detail) for r in measured if not r.check.passed] == []
    assert min(result.auc for result in measured) > least
    assert record.target_auc > least - 0.3
    assert any("the metric of" in warning for warning in record.warnings) != from_file


def test_a_strategy_comes_by_class_or_entry_point_with_its_options(cluster, tmp_path, monkeypatch):
    entry = EntryPoint("gossip", "own_strategy:AllToAll", "psbench.strategies")
    monkeypatch.setattr(
        psbench.strategies, "entry_points", lambda group: [entry] * (group == entry.group)
    )
    names = "own_strategy:AllToAll,gossip"
    record = compared(cluster, tmp_path, strategies=names, strategy_options="wire=float32")
    assert [(r.strategy, r.check.passed) for r in record.results] == [
        (n, True) for n in names.split(",")
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategies": "own_strategy:Nothing"}, "cannot load the strategy own_strategy:Nothing"),
        ({"strategies": "own_strategy:Store"}, "subclass"),
        ({"strategy_options": "wire=1"}, "no chosen strategy has the option 'wire'"),
        ({"model": "nowhere.py:model"}, "without .py"),
        ({"model": "builtins:repr"}, "returned a str"),
        ({"model": "own_model:spirals"}, "drop --data"),
    ],
)
def test_a_wrong_reference_is_explained(cluster, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        compared(cluster, tmp_path, **settings)


def test_the_conformance_test_passes_a_right_strategy_and_fails_wrong_ones():
    assert "equals one process" in check_strategy("own_strategy:AllToAll")
    with pytest.raises(AssertionError, match="off by"):
        check_strategy("own_strategy:AllToAll", wire="int8")

    class Forgetful(STRATEGIES["allreduce"]):
        synchronous = False

        def commit(self, push):
            super().commit(push._replace(grads={}))

    with pytest.raises(AssertionError, match="ledger"):
        check_strategy(Forgetful)
