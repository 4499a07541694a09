"""The user's own models and strategies, in the benchmark."""

import shlex
import time
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch

import psbench.jax
import psbench.strategies
import psbench.torch
from helpers import benchmark_plan, measured, write_table
from psbench import InputError
from psbench.bench import RunSettings
from psbench.bench.runner import run
from psbench.cluster.launch import MPI
from psbench.importing import imported
from psbench.strategy import STRATEGIES, check_strategy
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train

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


def stock(shape):
    """It takes plain ids, gives chances, and has an optimizer that hogwild cannot run."""
    torch.manual_seed(0)
    table = torch.nn.Embedding(max(shape.vocabulary_sizes), 4, sparse=True)
    top = torch.nn.Linear(4 * shape.slots, 1)
    return psbench.torch.Task(
        torch.nn.Sequential(table, torch.nn.Flatten(), top, torch.nn.Sigmoid()),
        inputs=lambda batch: batch.ids,
        loss=lambda chances, labels: torch.nn.functional.binary_cross_entropy(
            chances[:, 0], labels
        ),
        optimizer=[
            torch.optim.SparseAdam(table.parameters(), 0.05),
            torch.optim.RMSprop(top.parameters(), 0.01),
        ],
    )


def in_jax_with_optax(shape):
    return replace(in_jax(shape), optimizer=optax.adam(0.05))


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
        "simulate": "none",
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
    ran = [result for result in record.results if not result.skipped]
    assert [(r.strategy, r.check.detail) for r in ran if not r.check.passed] == []
    assert min(result.score for result in ran) > least
    assert record.target > least - 0.3
    assert record.metric.own != from_file


@pytest.mark.parametrize("model", ["stock", "in_jax"])
def test_a_users_model_gets_a_round_with_a_core_each(cluster, tmp_path, model):
    given = {"model": f"{HERE}:{model}", "strategies": "ps-sync", "samples": 512, "lr": 0.05}
    [result] = compared(cluster, tmp_path, simulate=None, **given).results
    assert bool(result.core_each) == cluster.oversubscribed
    assert (result.core_each or result).score == pytest.approx(result.score, abs=1e-3)


PAUSE_S = 0.005


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        time.sleep(PAUSE_S)
        return rows.clone()

    @staticmethod
    def backward(context, grads):
        time.sleep(PAUSE_S)
        return grads


class Pausing(torch.nn.Module):
    """It pauses after a foreseen lookup, after another, and after its dense gradients are whole."""

    def __init__(self):
        super().__init__()
        self.foreseen, self.hashed = (torch.nn.Embedding(101, 1, sparse=True) for _ in range(2))
        self.top = torch.nn.Linear(1, 1)

    def forward(self, batch):
        rows = Slow.apply(self.foreseen(batch.ids[:, 0]))
        return self.top(Slow.apply(rows + self.hashed(batch.keys % 101)))


def pausing(shape):
    assert shape.vocabulary_sizes
    torch.manual_seed(0)
    return psbench.torch.Task(Pausing())


@pytest.mark.parametrize("name", ["allreduce", "sharded", "ps-sync", "ps-async", "heter"])
def test_a_users_arithmetic_is_booked_to_compute(cluster, tmp_path, name):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    cluster.everyone.together(lambda: cluster.rank or write_table(folder / "t.csv", 500))
    small = {"samples": 192, "batch_size": 8}
    plan = benchmark_plan(cluster, model=f"{HERE}:pausing", data=str(folder / "t.csv"), **small)
    for worker in measured(plan, name).workers:
        assert worker.wall_s["compute"] >= 4 * PAUSE_S * worker.pushes_sent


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
    assert [result.options for result in record.results] == [{"wire": "float32"}] * 2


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


@pytest.mark.parametrize(
    ("model", "strategy"), [("two_towers:task", "heter"), (f"{HERE}:stock", "ps-sync")]
)
def test_a_model_goes_from_a_verdict_through_training_to_an_export(
    cluster, tmp_path, model, strategy
):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    record = compared(cluster, tmp_path, model=model, strategies=f"hogwild,{strategy}", lr=None)
    assert record.own_optimizer
    assert [r.check.detail for r in record.results if not r.skipped and not r.check.passed] == []
    command, call = record.results[1].recipe
    assert f"strategy={strategy!r}" in call
    words = shlex.split(command.partition(" train ")[2])
    given = {flag[2:].replace("-", "_"): own for flag, own in zip(*[iter(words)] * 2, strict=True)}
    given |= {name: int(own) for name, own in given.items() if own.isdigit()}
    given |= {"checkpoint": str(folder / "model"), "lr": float(given["lr"])}
    train(cluster, given | {"samples": 2048}, lambda *_: None)
    score = train(cluster, given | {"resume": True}, lambda *_: None)
    if model.endswith("stock"):  # it draws no random numbers
        assert score.score == pytest.approx(record.results[1].repeats[0].curve[-1].score, abs=1e-3)

    data, make = psbench.Data(folder / "t.csv"), imported("model", model)
    made = make(data.shape)
    with psbench.torch.DistributedOptimizer(made.optimizer, made.module) as optimizer:
        optimizer.load(folder / "model")
        optimizer.export(folder / "model.safetensors")
    served = psbench.torch.load_exported(make(data.shape).module, folder / "model.safetensors")
    batch, labels = next(psbench.torch.batches(data, 1024, "test"))
    outputs = served(made.inputs(batch) if made.inputs else batch)
    assert made.loss(outputs, labels).item() == pytest.approx(score.loss, rel=1e-4)

    asked = InferSettings(
        checkpoint=str(folder / "model"), data=str(folder / "t.csv"), out=str(folder / "p.csv")
    )
    with pytest.raises(InputError, match=f"--model {model}"):
        infer(cluster, asked, lambda *_: None)
    if model.endswith("stock"):
        infer(cluster, replace(asked, model=model), lambda *_: None)
        written = np.loadtxt(folder / "p.csv", delimiter=",", skiprows=1)[:, 1]
        expected = served(made.inputs(batch)).detach().numpy().ravel()
        assert all(np.isclose(written, one, atol=1e-5).any() for one in expected)
    else:
        with pytest.raises(InputError, match="no output for each row"):
            infer(cluster, replace(asked, model=model), lambda *_: None)


def test_a_jax_model_trains_with_its_own_optimizer(cluster, tmp_path):
    model = f"{HERE}:in_jax_with_optax"
    record = compared(cluster, tmp_path, model=model, strategies="hogwild,ps-sync", lr=None)
    assert "shared memory" in record.results[0].skipped
    assert record.results[1].check.passed
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    given = {"model": model, "data": str(folder / "t.csv"), "checkpoint": str(folder / "model")}
    given |= {"strategy": "ps-sync", "global_batch": 64}
    train(cluster, given | {"samples": 2048}, lambda *_: None)
    score = train(cluster, given | {"samples": 4096, "resume": True}, lambda *_: None)
    assert score.score == pytest.approx(record.results[1].repeats[0].curve[-1].score, abs=1e-3)


def test_a_check_of_a_users_model_can_fail(cluster, tmp_path):
    record = compared(cluster, tmp_path, model="two_towers:task", strategies=f"{HERE}:Halving")
    assert "off by" in record.results[0].check.detail


class Halving(STRATEGIES["allreduce"]):
    def commit(self, push):
        super().commit(push._replace(lr_scale=0.5))


class TwoTasks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.top = torch.nn.Embedding(30, 4, sparse=True), torch.nn.Linear(5, 3)
        self.norm = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout(0))

    def forward(self, x):
        out = self.top(self.norm(torch.cat([self.users(x["user"]), x["more"]["price"]], dim=1)))
        return {"click": out[:, 0], "kind": out[:, 1:]}


def two_tasks():
    """Its weights differ between ranks."""
    torch.manual_seed(MPI.COMM_WORLD.rank)
    rng, functional = np.random.default_rng(0), torch.nn.functional
    users, prices = rng.integers(30, size=600), rng.normal(size=(600, 1))
    batches = [
        (
            {"user": users[rows], "more": {"price": prices[rows]}},
            {"click": users[rows] % 2 * 1.0, "kind": (prices[rows, 0] > 0) * 1},
        )
        for rows in (np.s_[:250], np.s_[250:500], np.s_[500:])
    ]
    return psbench.torch.Task(
        model := TwoTasks(),
        optimizer=torch.optim.Adagrad(model.parameters(), 0.3),
        loss=lambda out, y: (
            functional.binary_cross_entropy_with_logits(out["click"], y["click"])
            + functional.cross_entropy(out["kind"], y["kind"])
        ),
        metric=lambda out, y: np.mean(
            ((out["click"] > 0) == y["click"]) & (out["kind"].argmax(1) == y["kind"])
        ),
        train=batches[:2],
        test=batches[2:],
    )


def with_dropout():
    (task := two_tasks()).module.norm[1].p = 0.3
    return task


def trained(cluster, folder, model, strategy, *samples):
    """Its score, and what it saved."""
    given = {"model": f"{HERE}:{model}", "checkpoint": str(folder), "global_batch": 50}
    given |= {"strategy": strategy}
    for own in samples:
        score = train(cluster, given | {"samples": own, "resume": True}, lambda *_: None)
    made = two_tasks()
    with psbench.torch.DistributedOptimizer(made.optimizer, made.module) as optimizer:
        optimizer.load(folder)
    [(x, y)] = torch.utils._pytree.tree_map(torch.from_numpy, made.test)
    x["more"]["price"] = x["more"]["price"].float()
    score, loss = cluster.everyone.broadcast(score and (score.score, score.loss))
    assert made.loss(made.module.eval()(x), y).item() == pytest.approx(loss, rel=1e-4)
    return score, made.module.state_dict()


def test_a_model_with_dicts_and_batch_norm_trains_as_in_one_process(cluster, tmp_path):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    (score, alone), (_, together), _ = (
        trained(cluster, folder / name, "two_tasks", name, 1000)
        for name in ("single", "allreduce", "hogwild")
    )
    assert score > 0.9
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-3)


def test_a_model_with_dropout_resumes_exactly(cluster, tmp_path):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    whole, broken = (
        trained(cluster, folder / name, "with_dropout", "sharded", *samples)[1]
        for name, samples in (("whole", [600]), ("broken", [250, 600]))
    )
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)


def test_outputs_that_do_not_suit_the_label_are_named():
    task = psbench.torch.Task(torch.nn.Linear(1, 3))
    with pytest.raises(InputError, match=r"outputs are \(5, 3\), but this label needs \(5,\)"):
        task._loss(torch.zeros(5, 3), torch.zeros(5))
