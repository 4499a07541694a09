"""How a PyTorch model's tensors travel, and what it is exported as."""

import gc
import weakref

import pytest
import torch
from torch import nn, optim

import psbench.torch
from library.workers import on_workers, servers
from psbench import InputError
from psbench.strategies import STRATEGIES
from psbench.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi


class Fields(nn.Module):
    def __init__(self, sparse=True, rows=9):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(rows, 1 + n % 2, sparse=sparse) for n in range(6))
        self.top = nn.Linear(9, 1)

    def forward(self, ids):
        rows = [table(ids[:, n // 2]) for n, table in enumerate(self.tables)]
        return self.top(torch.cat([rows[0].mul_(2), *rows[1:]], dim=1)).square().mean()


def batches(count):
    return list(torch.randint(9, (count, 8, 3), generator=torch.Generator().manual_seed(0)))


def train(model, optimizer, own):
    for ids in own:
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()
    return model


def alone(model, steps=4, kind=optim.SGD):
    return train(model, kind(model.parameters(), 0.02), batches(steps)).state_dict()


@pytest.mark.parametrize("declared", [False, True])
def test_all_lookups_share_one_pull(cluster, declared):
    pulls, model = [], Fields()

    class Counting(STRATEGIES["ps-sync" if cluster.size > 1 else "single"]):
        def route(self, pull):
            pulls.extend([pull] * bool(pull.keys))
            super().route(pull)

    def keys(ids):
        return {table: ids[:, n // 2] for n, table in enumerate(model.tables)}

    def program():
        plain = optim.SGD(model.parameters(), 0.02)
        with DistributedOptimizer(
            plain, model, strategy=Counting, keys=keys if declared else None
        ) as worker:
            train(model, worker, batches(4)[: 1 - declared])
            pulls.clear()
            train(model, worker, batches(4)[1 - declared :])
            assert len(pulls) == 3 + declared
        torch.testing.assert_close(model.state_dict(), alone(Fields()))

    on_workers(program)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_keys_may_be_declared_ahead(cluster, strategy):
    def program():
        model = Fields()
        plain = optim.SGD(model.parameters(), 0.02)
        with DistributedOptimizer(plain, model, strategy=strategy, merge_steps=2) as worker:
            train(model, worker, worker.ahead(batches(40), lambda ids: ids))
        if STRATEGIES[strategy].synchronous:
            torch.testing.assert_close(model.state_dict(), alone(Fields(), 40))
        assert model(batches(1)[0]) < Fields()(batches(1)[0]) / 4

    on_workers(program)


def test_a_stock_embedding_travels_as_rows_or_a_note_says_why_not(cluster, recwarn):
    def program(kind):
        model = Fields(sparse=False, rows=2**16)
        with DistributedOptimizer(kind(model.parameters(), 0.02), model) as worker:
            train(model, worker, batches(4))
            as_rows = list(worker.get_state()["rows"])
        torch.testing.assert_close(model.state_dict(), alone(Fields(False, 2**16), kind=kind))
        return len(as_rows)

    assert (program(optim.SGD), len(recwarn)) == (6, 0)
    assert program(optim.AdamW) == 0
    if cluster.rank == 0 and cluster.size > 1:
        assert "travel whole, 2.4 MB a step, because weight decay" in str(recwarn[0].message)


@pytest.mark.mpi(min_size=4)
def test_a_huge_tensor_is_cut_over_the_servers(cluster, monkeypatch):
    monkeypatch.setattr(psbench.torch.link, "BUNDLE_VALUES", 9)
    model, expected, shares = Fields(sparse=False), Fields(sparse=False), []

    class Counting(STRATEGIES["ps-sync"]):
        def __init__(self, job):
            shares.extend(table.server for table in job.tables)
            super().__init__(job)

    def program():
        plain, theirs = (optim.AdamW(own.parameters(), 0.02) for own in (model, expected))
        with DistributedOptimizer(plain, model, strategy=Counting, **servers(cluster)) as worker:
            train(model, worker, batches(2))
            worker.load(worker.get_state())
            train(model, worker, batches(2))
        train(expected, theirs, batches(2) * 2)
        assert None in shares
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        torch.testing.assert_close(plain.state_dict()["state"], theirs.state_dict()["state"])

    on_workers(program)


def test_an_id_outside_a_table_is_named_and_reaches_no_other_table(cluster):
    model = Fields()
    with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
        train(model, worker, batches(1))
        with pytest.raises(IndexError, match=r"9 rows of tables\.2\.weight"):
            model(torch.tensor([[0, 9, 0], [1, 1, 1]]))


class Doubled(psbench.torch.EmbeddingBag):
    def forward(self, keys):
        return 2 * super().forward(keys)


@pytest.mark.parametrize(("kind", "mode"), [(psbench.torch.EmbeddingBag, "sum"), (Doubled, "mean")])
def test_an_export_predicts_the_same_without_a_strategy(cluster, tmp_path, kind, mode):
    path = cluster.everyone.broadcast(str(tmp_path / "model.safetensors"))
    keys, unseen = torch.tensor([[-5, 2**62], [3, 3]]), torch.tensor([[3, 77], [-5, 2**62]])

    def build():
        model = nn.Sequential(kind(2, mode, 1.0), nn.Linear(2, 1))
        model[0].register_forward_hook(lambda _, __, out: out + 1)
        model.register_buffer("halves", torch.ones(2, dtype=torch.bfloat16))
        return model

    def program():
        model = build()
        plain = optim.AdamW(model.parameters(), 0.1)
        with DistributedOptimizer(plain, model, strategy="ps-sync", **servers(cluster)) as worker:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(keys).sum()
            loss.backward()
            worker.step()
            with torch.no_grad():
                expected = model(unseen)
            exported = worker.export(path)
        for served in (exported, psbench.torch.load_exported(build(), path)):
            torch.testing.assert_close(served(unseen), expected)
        with pytest.raises(InputError, match="built in the same way"):
            psbench.torch.load_exported(Fields(), path)

    on_workers(program)


@pytest.mark.parametrize("strategy", ["sharded", "ps-sync"])
def test_trainings_in_a_row_do_not_pile_up_in_memory(strategy):
    models = []

    def program():
        models.append(weakref.ref(model := nn.Embedding(4, 1, sparse=True)))
        with DistributedOptimizer(
            optim.SGD(model.parameters(), 1), model, strategy=strategy
        ) as optimizer:
            model(torch.tensor([1])).sum().backward()
            optimizer.step()

    gc.disable()  # it runs seldom in a real program too
    try:
        for _ in range(4):
            on_workers(program)
    finally:
        gc.enable()
    assert [model() for model in models[:2]] == [None, None]
