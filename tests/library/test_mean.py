"""After `backward()`, `.grad` is the workers' mean, and the user's own optimizer steps."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.utils.data import DataLoader

import psbench.torch
from library.workers import SYNCHRONOUS, on_workers, servers
from psbench import ArrayWorker, InputError
from psbench.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi


class Net(nn.Module):
    def __init__(self, rows=20, sparse=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(rows, 4, sparse=sparse), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 1)
        self.double()

    def forward(self, ids):
        return (self.head(self.norm(self.table(ids)).tanh())[:, 0] - ids / 10).square().mean()


def batch(step, index=None):
    """Of one worker, or of these."""
    ids = torch.randint(20, (8, 5), generator=torch.Generator().manual_seed(step))
    return ids[index].ravel()


def fit(model, optimizer, batches):
    for ids in batches:
        optimizer.zero_grad()
        if len(ids):
            model(ids).backward()
            model.head.weight.grad.clamp_(-0.1, 0.1)
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_workers_that_skip_steps_or_end_early_catch_up(cluster, strategy):
    def present(step, workers):
        return [own for own in range(workers) if step < 3 + 2 * own and (step, own) != (1, 0)] or [
            0
        ]

    def program():
        model, plain = Net(), Net()
        own = optim.Adagrad(model.parameters(), 0.1, eps=1e-4)
        theirs = optim.Adagrad(plain.parameters(), 0.1, eps=1e-4)
        with DistributedOptimizer(own, model, strategy=strategy, **servers(cluster)) as worker:
            index, workers = worker.index, worker.workers
            for _ in range(2):
                steps = range(3 + 2 * index)
                fit(
                    model,
                    worker,
                    (batch(s, [index] * (index in present(s, workers))) for s in steps),
                )
                worker.validate([], None)
                fit(plain, theirs, (batch(s, present(s, workers)) for s in range(1 + 2 * workers)))
        assert_same(model, plain)
        torch.testing.assert_close(own.state_dict()["state"], theirs.state_dict()["state"])

    on_workers(program)


@pytest.mark.parametrize("sparse", [True, False])
def test_the_gradient_of_rows_reads_as_that_of_one_process(sparse, monkeypatch):
    monkeypatch.setattr(psbench.torch.describing, "LARGE_VALUES", 60)
    model, plain = Net(sparse=sparse), Net(sparse=sparse)
    with DistributedOptimizer(optim.SGD(model.parameters()), model, strategy="sharded") as worker:
        assert model.table.weight.grad is None
        for step in range(2):
            model(batch(step, worker.index)).backward()
            plain(batch(step, slice(worker.workers))).backward()
            ours, theirs = model.table.weight.grad, plain.table.weight.grad.to_dense()
            assert (ours.is_sparse, ours.shape) == (sparse, (20, 4))
            torch.testing.assert_close(ours.norm(), theirs.norm())
            if worker.index == 0:  # as for a log
                torch.testing.assert_close(ours.to_dense(), theirs)
        worker.zero_grad()
        with pytest.raises(InputError, match="clone"):
            ours.sum()
        assert list(worker.get_state()["rows"]) == ["table.weight"]


def test_an_optimizer_that_calls_its_closure_again_gets_the_mean_loss():
    def trained(model, optimizer, index):
        def closure():
            optimizer.zero_grad()
            (loss := model(batch(0, index))).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    model, plain = Net(sparse=False), Net(sparse=False)
    own, theirs = (
        optim.LBFGS(m.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        for m in (model, plain)
    )
    with DistributedOptimizer(own, model) as worker:
        losses = trained(model, worker, worker.index)
    assert losses == pytest.approx(trained(plain, theirs, slice(worker.workers)))
    assert_same(model, plain)


def test_two_wrappers_of_one_model_share_a_loader():
    def trained(model, optimizers, loader):
        for ids in loader:
            model.zero_grad()
            model(ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
        return model

    def optimizers(model):
        rest = [*model.norm.parameters(), *model.head.parameters()]
        return optim.SGD(model.table.parameters(), 0.1), optim.Adam(rest, 0.1)

    model, plain, ids = Net(sparse=False), Net(sparse=False), batch(0)[:26]
    first, second = (DistributedOptimizer(own, model) for own in optimizers(model))
    with first, second:
        loader = first.share(DataLoader(ids, 12 // first.workers))
        trained(model, [first, second], loader)
    assert_same(model, trained(plain, optimizers(plain), DataLoader(ids, 12)))


@pytest.mark.mpi(min_size=2)
def test_what_workers_do_unlike_is_refused_by_name():
    model = Net(sparse=False)
    with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
        model(batch(0, worker.index)).backward()
        worker.samples = 5
        with pytest.raises(InputError, match="Set it before"):
            worker.step()
        worker.zero_grad()
        model.head.bias.data += worker.index
        with pytest.raises(InputError, match=r"head\.bias differs between the workers"):
            worker.validate([], None)
        with pytest.raises(InputError, match="worker 0 reached norm"):
            (model.head.bias.sum() if worker.index else model(batch(0, 0))).backward()
        worker.zero_grad()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", [Prodigy, AdamWScheduleFree, optim.LBFGS])
def test_an_optimizer_that_servers_cannot_copy_is_refused(kind):
    model = Net(sparse=False)
    with pytest.raises(InputError, match=f"a copy of {kind.__name__}"):
        DistributedOptimizer(kind(model.parameters()), model, strategy="ps-async")


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.Adafactor, optim.RAdam, Lion])
def test_a_lone_asynchronous_worker_equals_one_process(cluster, kind, monkeypatch):
    monkeypatch.setattr(psbench.torch.link, "BUNDLE_VALUES", 8)

    def trained(model, optimizer):
        fit(model, optimizer, [batch(step) for step in range(3)])
        if kind is optim.SGD:
            optimizer.param_groups[0] |= {"nesterov": True, "momentum": 0.5}
        return fit(model, optimizer, [batch(step) for step in range(3)])

    def program():
        model, plain = Net(sparse=False), Net(sparse=False)
        options = {"strategy": "ps-async", "pull_ahead": 0, **servers(cluster)}
        with DistributedOptimizer(kind(model.parameters(), 0.01), model, **options) as worker:
            if worker.index == 0:
                trained(model, worker)
        assert_same(model, trained(plain, kind(plain.parameters(), 0.01)))

    on_workers(program)


def test_a_rule_for_rows_that_fails_its_trial_is_not_used(monkeypatch):
    monkeypatch.setattr(optim.SGD, "step", lambda self: None)  # as if PyTorch had changed it
    model = Net()
    with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
        assert not worker.get_state()["rows"]


@pytest.mark.filterwarnings("ignore:table.weight travel whole")
def test_a_table_under_the_weakest_decay_travels_whole(monkeypatch):
    monkeypatch.setattr(psbench.torch.describing, "LARGE_VALUES", 60)
    model = Net(sparse=False)
    with DistributedOptimizer(optim.SGD(model.parameters(), weight_decay=1e-8), model) as worker:
        assert not worker.get_state()["rows"]


def test_a_step_after_closing_is_refused():
    model = Net(sparse=False)
    (worker := DistributedOptimizer(optim.SGD(model.parameters()), model)).close()
    with pytest.raises(InputError, match="closed"):
        fit(model, worker, [batch(0, worker.index)])


class Counting(nn.Module):
    """It has every kind of state beside its parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.calls = nn.Linear(2, 1), 0
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("unsaved", torch.zeros(1), persistent=False)
        self.register_buffer("graph", torch.eye(2).to_sparse())

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.kept = self.layer(self.graph @ x)
        if self.training:
            self.calls, self.seen = self.calls + 1, torch.cat([self.seen, x])
            self.first, self.unsaved = x if self.first is None else self.first, self.unsaved + 1
        return self.kept + self.calls + self.seen.sum() + self.unsaved + self.first.sum()


@pytest.mark.parametrize("kind", [Prodigy, optim.Adam])
def test_all_of_a_model_survives_saving_and_export(cluster, tmp_path, kind):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))

    def part(steps, strategy):
        model = Counting()
        with DistributedOptimizer(kind(model.parameters()), model, strategy=strategy) as worker:
            if steps.start:
                worker.load(folder / "saved")
            for step in steps:
                worker.zero_grad()
                model(torch.full((2,), step + 1.0)).square().backward()
                worker.step()
            worker.save(folder / "saved")
            return worker.export(folder / "model.safetensors")(torch.ones(2))

    expected = part(range(5), "allreduce")
    on_workers(part, range(2), "ps-sync")
    torch.testing.assert_close(part(range(2, 5), "sharded"), expected)
    served = psbench.torch.load_exported(Counting(), folder / "model.safetensors")
    torch.testing.assert_close(served(torch.ones(2)), expected)


@pytest.mark.parametrize("rows", [15, 30])
def test_a_checkpoint_of_another_shape_is_refused_and_nothing_is_lost(cluster, tmp_path, rows):
    folder, saved, model = cluster.everyone.broadcast(str(tmp_path)), Net(), Net(rows)
    with DistributedOptimizer(optim.SGD(saved.parameters()), saved) as worker:
        worker.save(folder)
        state = worker.get_state()
    before = copy.deepcopy(model)
    with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
        for source in (folder, state):
            with pytest.raises(InputError, match=rf"table\.weight has 20 rows .* but {rows} here"):
                worker.load(source)
    assert_same(model, before)
    saved.norm.running_mean = torch.zeros(rows)
    worker = DistributedOptimizer(optim.SGD(saved.parameters()), saved)
    with worker, pytest.raises(InputError, match=r"norm\.running_mean is \(4,\)"):
        worker.load(folder)


def test_a_weight_whose_gradient_is_left_out_stays_on_any_number_of_servers(cluster):
    def program():
        weights, options = {"a": np.zeros(1), "b": np.zeros(1)}, {"strategy": "ps-sync", "lr": 1.0}
        with ArrayWorker(weights, optimizer="momentum", **options) as worker:
            worker.step({"a": np.ones(1), "b": np.ones(1)})
            worker.step({"a": np.ones(1)})
        assert worker.weights["b"] == -1

    on_workers(program)


@pytest.mark.filterwarnings("ignore")  # of what the compiler leaves out
def test_a_compiled_model_in_trainer_groups_equals_one_process():
    def program():
        model, plain, options = Net(), Net(), {"strategy": "ps-sync", "ranks_per_trainer": 2}
        with DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model, **options) as worker:
            own = [batch(step, worker.index) for step in range(3)]
            fit(torch.compile(model, backend="eager"), worker, own)
        whole = [batch(step, slice(worker.workers)) for step in range(3)]
        assert_same(model, fit(plain, optim.SGD(plain.parameters(), 0.1), whole))

    on_workers(program)


@pytest.mark.parametrize("strategy", ["ps-async", "hogwild"])
def test_an_asynchronous_loop_may_scale_clip_and_thaw(cluster, tmp_path, strategy):
    folder = cluster.everyone.broadcast(str(tmp_path))

    def program():
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        before, loader = model(batch(0)).item(), DataLoader(torch.arange(400) % 20, 8, shuffle=True)
        plain = optim.Adagrad(model.parameters(), 0.2)
        model.head.requires_grad_(False)
        with DistributedOptimizer(plain, model, strategy=strategy) as worker:
            model.head.requires_grad_(True)
            for ids in worker.resumable(loader, folder, 20, lambda ids: ids, epochs=2):
                model.zero_grad()
                scaler.scale(model(ids)).backward()
                scaler.unscale_(worker)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(worker)
                scaler.update()
        assert model(batch(0)).item() < before / 3

    on_workers(program)


@pytest.mark.mpi(min_size=2)
def test_a_step_hook_cannot_change_weights_on_asynchronous_servers():
    def program():
        model = Net(sparse=False)
        with DistributedOptimizer(optim.SGD(model.parameters()), model, strategy="ps-async") as own:
            own.register_step_post_hook(lambda *_: model.head.weight.data.zero_())
            with pytest.raises(InputError, match=r"step hook changed head\.weight"):
                fit(model, own, [batch(0)])

    on_workers(program)
