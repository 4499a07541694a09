"""A user's model keeps its ids and scaling from day to day, and its rows' weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import psbench.jax
import psbench.torch
from helpers import probabilities, quiet
from psbench import Data, InputError
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore:.*unknown .shop_id")]
HERE = "library.test_encodings"


class Shops(torch.nn.Module):
    def __init__(self, shape, sparse=True, spare_rows=0):
        super().__init__()
        self.table = torch.nn.Embedding(shape.vocabulary_sizes[0] + spare_rows, 1, sparse=sparse)
        self.slope = torch.nn.Parameter(torch.zeros(shape.dense_features))
        torch.nn.init.zeros_(self.table.weight)

    def forward(self, batch):
        return self.table(batch.ids).ravel() + batch.dense @ self.slope


def in_torch(shape, sparse=True):
    model = Shops(shape, sparse)
    return psbench.torch.Task(model, optimizer=torch.optim.Adagrad(model.parameters(), 0.3))


def with_a_dense_table(shape):
    return in_torch(shape, sparse=False)


class Mixed(Shops):
    def __init__(self, shape):
        super().__init__(shape)
        self.again = torch.nn.Embedding(shape.vocabulary_sizes[0], 1, sparse=True)
        self.bag, self.dropout = psbench.torch.EmbeddingBag(1), torch.nn.Dropout(0.1)
        self.register_buffer("shift", torch.rand(()) / 10)
        torch.nn.init.normal_(self.again.weight, std=0.1)

    def forward(self, batch):
        more = self.again(batch.ids).ravel() + self.bag(batch.keys, batch.offsets).ravel()
        return super().forward(batch) + self.dropout(more) + self.shift


def mixed(shape):
    model = Mixed(shape)
    return psbench.torch.Task(model, optimizer=torch.optim.Adagrad(model.parameters(), 0.2))


def unweighted(shape):
    return replace(in_torch(shape), loss=torch.nn.BCEWithLogitsLoss())


def in_jax(shape):
    def apply(params, batch):
        return batch.embeddings.sum(axis=(1, 2)) + batch.dense @ params

    return psbench.jax.Task(apply, np.zeros(1), width=1, optimizer=optax.adagrad(0.3))


def from_row(first):
    x, model = np.linspace(-1, 1, 200, dtype="f4")[:, None], torch.nn.Linear(1, 1)
    return psbench.torch.Task(
        model,
        optimizer=torch.optim.SGD(model.parameters(), 1.0),
        train=[(x, x[:, 0] > 0)],
        test=[(x[first:], x[first:, 0] > 0)],
    )


def own_batches():
    return from_row(0)


def other_batches():
    return from_row(150)


@pytest.fixture
def folder(cluster, tmp_path):
    """Each later day has more shops. `w` would undo the sampling of one in four negatives."""
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))
    for day in range(3 * (cluster.rank == 0)):
        rng = np.random.default_rng(day)
        shops, x = rng.integers(20 + 3 * day, size=1000), rng.normal(day, size=1000)
        labels = rng.random(1000) < np.where(shops % 2, 0.9, 0.1)
        rows = map("{:d},{:.2f},{},{}\n".format, labels, x, shops, 4 - 3 * labels)
        (folder / f"{day}.csv").write_text("label,x,shop_id,w\n" + "".join(rows))
    cluster.everyone.barrier()
    return folder


def auc(model, data):
    [(batch, labels)] = psbench.torch.batches(data, 10_000)
    return roc_auc_score(labels, model(batch).detach())


def wrapped(model):
    return psbench.torch.DistributedOptimizer(torch.optim.Adagrad(model.parameters(), 0.3), model)


def fit(model, optimizer, data):
    for batch, labels in optimizer.share(psbench.torch.batches(data, 50)):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("sparse", [True, False])
def test_a_loop_goes_on_with_the_next_day_only_by_its_own_encoding(folder, sparse):
    data = Data(folder / "0.csv", ignore="w")
    with wrapped(model := Shops(data.shape, sparse)) as optimizer:
        fit(model, optimizer, data)
        optimizer.save(folder / "model")
        optimizer.export(folder / "model.safetensors")
        with pytest.raises(InputError, match=r"another encoding .* scaling .* init_from="):
            fit(model, optimizer, Data(folder / "1.csv", ignore="w"))
    assert auc(model, Data(folder / "1.csv", init_from=data, grow=False)) > 0.8
    del optimizer

    data = Data(folder / "1.csv", ignore="w")
    with wrapped(Shops(data.shape, sparse)) as optimizer, pytest.raises(InputError, match="init_"):
        optimizer.load(folder / "model")
    with pytest.raises(InputError, match="another encoding"):
        psbench.torch.load_exported(model, folder / "model.safetensors")

    data = Data(folder / "1.csv", init_from=folder / "model")
    assert data.shape.vocabulary_sizes == [24]
    with wrapped(model := Shops(data.shape, sparse)) as optimizer:
        optimizer.load(folder / "model")
        before = auc(optimizer.export(), data)
        fit(model, optimizer, data)
        optimizer.export(folder / "model.safetensors")
    data = Data(folder / "2.csv", init_from=folder / "model.safetensors", grow=False)
    served = psbench.torch.load_exported(Shops(data.shape, sparse), folder / "model.safetensors")
    Shops(data.shape, sparse).load_state_dict(load_file(folder / "model.safetensors"))
    assert min(before, auc(served, data)) > 0.8


@pytest.mark.parametrize("room", [0, 10**6], ids=["a huge vocabulary", "a small one"])
def test_a_loops_checkpoint_and_export_are_served_raw_rows(folder, monkeypatch, room):
    monkeypatch.setattr("psbench.torch.exporting._MOST_METADATA_BYTES", room)
    data = Data(folder / "0.csv", ignore="w")
    with wrapped(model := Mixed(data.shape)) as optimizer:
        fit(model, optimizer, data)
        optimizer.save(folder / "model")
        plain = optimizer.export(folder / "model.safetensors")
    [(batch, _)] = psbench.torch.batches(Data(folder / "2.csv", init_from=data, grow=False), 1000)
    expected, rows = plain(batch).sigmoid().detach().sort()[0], pd.read_csv(folder / "2.csv")
    for path in (folder / "model", folder / "model.safetensors"):
        np.testing.assert_allclose(np.sort(psbench.load(path, mixed).predict(rows)), expected, 1e-4)
        with pytest.raises(InputError, match="the function that makes its task"):
            psbench.load(path)
        with pytest.raises(InputError, match=r"shift|bag\.rows"):
            psbench.load(path, in_torch)


def test_ids_alone_tell_two_encodings_apart(folder):
    first, second = (Data(folder / f"{day}.csv", ignore="w,x") for day in (0, 1))
    with wrapped(model := Shops(first.shape)) as optimizer:
        fit(model, optimizer, first)
        assert second.shape.vocabulary_sizes == [24]
        with pytest.raises(InputError, match="differ in the ids"):
            fit(model, optimizer, second)


@pytest.mark.parametrize("sparse", [True, False])
def test_a_table_whose_rows_may_have_moved_does_not_grow(folder, sparse):
    data = Data(folder / "0.csv", ignore="w")
    with wrapped(Shops(data.shape, sparse, spare_rows=5)) as optimizer:
        optimizer.save(folder / "model")
    data = Data(folder / "1.csv", init_from=folder / "model")
    model = Shops(data.shape, sparse, spare_rows=5)
    with wrapped(model) as optimizer, pytest.raises(InputError, match=r"table\.weight"):
        optimizer.load(folder / "model")


def test_a_model_without_an_encoding_is_not_fed_other_features(folder):
    with wrapped(model := torch.nn.Linear(1, 1)) as optimizer:
        optimizer.save(folder / "model")
        (path := folder / f"{optimizer.index}.txt").write_text("x,label\n" + "3,0\n,1\n" * 9)
        data = Data(path)
        with pytest.raises(InputError, match="key_version=2"):
            optimizer.load(folder / "model")
        data = Data(path, key_version=2)
        optimizer.load(folder / "model")
    assert data.shape.dense_features == model.in_features


@pytest.mark.parametrize("model", ["deepfm", "in_torch", "with_a_dense_table", "mixed", "in_jax"])
def test_weighted_days_go_on_under_another_strategy(cluster, folder, model):
    named = {"model": f"{HERE}:{model}"} if model != "deepfm" else {"lr": 0.1}
    earlier = {"weight": "w", "global_batch": 48, "sparse_lr": 0.3 if "jax" in model else None}
    for day, strategy in enumerate(["ps-sync" if cluster.size > 1 else "single", "sharded"]):
        given = {"data": str(folder / f"{day}.csv"), "checkpoint": str(folder / f"model{day}")}
        score = train(cluster, given | named | earlier | {"strategy": strategy}, quiet)
        earlier = {"init_from": given["checkpoint"]}
    assert (score.rows, score.score > 0.83) == (1000, True)
    asked = InferSettings(**given, out=str(folder / "p.csv"), model=named.get("model"))
    infer(cluster, asked, quiet)
    labels, *_, weights = np.loadtxt(given["data"], delimiter=",", skiprows=1).T
    chances = probabilities(folder / "p.csv")
    served = psbench.load(given["checkpoint"], named.get("model"), mapped=True)
    np.testing.assert_allclose(served.predict(pd.read_csv(given["data"])), chances, atol=1e-5)
    assert chances @ weights / labels.sum() == pytest.approx(1, abs=0.35)  # unweighted, it is 1.4


def test_a_loss_that_cannot_take_the_weights_is_refused(cluster, folder):
    given = {"data": str(folder / "0.csv"), "checkpoint": str(folder / "model"), "weight": "w"}
    with pytest.raises(InputError, match="need a parameter `weights`"):
        train(cluster, given | {"model": f"{HERE}:unweighted", "strategy": "allreduce"}, quiet)


def test_infer_predicts_the_test_batches_of_a_task(cluster, folder):
    given = {"checkpoint": str(folder / "model"), "model": f"{HERE}:own_batches"}
    train(cluster, given | {"strategy": "allreduce", "epochs": 4}, quiet)
    asked = InferSettings(**given, out=str(folder / "p.csv"))
    assert infer(cluster, asked, quiet) == 200
    chances = probabilities(folder / "p.csv")
    assert chances[0] < 0.4 < 0.6 < chances[-1]
    cluster.everyone.barrier()
    infer(cluster, replace(asked, model=f"{HERE}:other_batches"), quiet)
    np.testing.assert_allclose(probabilities(folder / "p.csv"), chances[150:], rtol=1e-5)
    with pytest.raises(InputError, match="whose test batches are the rows to predict"):
        infer(cluster, replace(asked, data=str(folder / "0.csv")), quiet)
