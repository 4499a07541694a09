"""PyTorch under every strategy, against PyTorch alone."""

import copy

import pytest
import torch
from torch import nn, optim

import psbench.torch
from library.workers import SYNCHRONOUS, on_workers, own_rows, servers
from psbench import InputError
from psbench.strategies import STRATEGIES
from psbench.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi
STEPS = 5


class Model(nn.Module):
    """It has sparse, tied, frozen and unused parameters, and one that only some rows use."""

    def __init__(self, sparse, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = nn.Embedding(10, 4, padding_idx=0, sparse=sparse)
        self.bags = nn.EmbeddingBag(9, 4, mode="mean", sparse=sparse)
        self.first, self.tied, self.frozen, self.unused, self.rare = (
            nn.Linear(4, 4) for _ in "12345"
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.rand(4))
        self.double()

    def forward(self, ids):
        x = self.words(ids[:, 0]) + self.words(ids[:, 1]) + self.bags(ids[:, 1:] % 9)
        x = self.frozen(self.tied(self.first(x).tanh())) * self.scale
        if (rare := ids[:, 2] == 9).any():
            x = x + self.rare(x) * rare[:, None]
        return (x.sum(dim=1) - ids[:, 1]).square().mean()


def batch(step):
    ids = torch.randint(9 + step % 2, (12, 3), generator=torch.Generator().manual_seed(step))
    ids[:2, :2] = 0  # the first worker may see nothing but padding
    return ids


def dense_part(model):
    return [p for name, p in model.named_parameters() if not name.startswith(("words", "bags"))]


def two_groups(model):
    return [
        {"params": list(model.parameters())[:3], "lr": 0.02},
        {"params": list(model.parameters())[3:]},
    ]


# By name: whether embeddings are sparse, and the optimizers.
SETUPS = {
    "sgd": (True, lambda m: [optim.SGD(two_groups(m), lr=0.01)]),
    "adagrad": (True, lambda m: [optim.Adagrad(two_groups(m), lr=0.1)]),
    "adam": (
        True,
        lambda m: [
            optim.Adam(dense_part(m), 0.01),
            optim.SparseAdam([m.words.weight, m.bags.weight], 0.02),
        ],
    ),
    "adamw": (False, lambda m: [optim.AdamW(two_groups(m), 0.01, amsgrad=True)]),
    "nesterov": (False, lambda m: [optim.SGD(two_groups(m), 0.01, 0.9, 0, 0.1, nesterov=True)]),
    "rmsprop": (False, lambda m: [optim.RMSprop(two_groups(m), 0.01, momentum=0.5, centered=True)]),
}


def schedulers(setup, optimizers):
    if setup in ("adamw", "nesterov"):  # it changes momentum too
        return [optim.lr_scheduler.OneCycleLR(o, 0.02, total_steps=2 * STEPS) for o in optimizers]
    return [optim.lr_scheduler.StepLR(o, 2, 0.5) for o in optimizers]


def alone(setup, steps=range(STEPS), clip_norm=None):
    model = Model(SETUPS[setup][0])
    optimizers = SETUPS[setup][1](model)
    schedules = schedulers(setup, optimizers)
    for step in steps:
        model.zero_grad()
        model(batch(step)).backward()
        if clip_norm:
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            norm = torch.cat([grad.to_dense().ravel() for grad in grads]).norm()
            for grad in grads:
                grad *= min(1, clip_norm / (norm.item() + 1e-6))
        with torch.sparse.check_sparse_tensor_invariants(False):
            for stepper in (*optimizers, *schedules):
                stepper.step()
    return model, optimizers


def wrapped(cluster, setup, strategy, **keywords):
    first = cluster.rank == 0
    model = Model(SETUPS[setup][0], seed=0 if first else cluster.rank)
    optimizers = SETUPS[setup][1](model)
    schedules = schedulers(setup, optimizers)
    worker = DistributedOptimizer(
        optimizers, model, strategy=strategy, **servers(cluster), **keywords
    )
    if setup == "rmsprop":  # a scheduler may also be made for the wrapper
        schedules = schedulers(setup, [worker])
    for number, schedule in enumerate(schedules):
        worker.register(f"schedule {number}", schedule)
    return model, worker, schedules


def train(model, worker, schedules, steps, passes=1):
    for step in steps:
        ids = batch(step)[own_rows(worker, step)]
        worker.zero_grad()
        worker.samples = len(ids)
        for _ in range(passes if len(ids) else 0):
            (model(ids) / passes).backward()
        worker.step()
        for schedule in schedules:
            schedule.step()


def distributed(cluster, setup, strategy, passes=1, **keywords):
    model, worker, schedules = wrapped(
        cluster, setup, strategy, backward_passes_per_step=passes, **keywords
    )
    with worker:
        train(model, worker, schedules, range(STEPS), passes)
    return model, worker


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
@pytest.mark.parametrize("setup", SETUPS)
def test_it_equals_one_process(cluster, setup, strategy):
    if done := on_workers(distributed, cluster, setup, strategy):
        assert_same(done[0], alone(setup)[0])
        assert not done[0].words.weight[0].any()


@pytest.mark.parametrize("strategy", ["single", "allreduce", "ps-sync", "sharded", "hybrid"])
@pytest.mark.parametrize("overlap", [True, False])
def test_accumulation_and_clipping_equal_one_process(cluster, strategy, overlap):
    if done := on_workers(distributed, cluster, "sgd", strategy, 2, clip_norm=0.5, overlap=overlap):
        assert_same(done[0], alone("sgd", clip_norm=0.5)[0])


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_many_bundles_leave_before_the_step(cluster, strategy, monkeypatch):
    monkeypatch.setattr(psbench.torch.link, "BUNDLE_VALUES", 1)
    kind, sent = STRATEGIES[strategy], []

    class Watched(kind):
        def start_push(self, name, grads, samples):
            sent.append(name)
            super().start_push(name, grads, samples)

    def program():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        seen, inputs = [], torch.ones(3, requires_grad=True)
        inputs.register_hook(lambda _: seen.append(len(sent)))
        with DistributedOptimizer(
            optim.SGD(model.parameters(), 0.1), model, strategy=Watched
        ) as worker:
            for _ in range(2):  # the first shows that each gradient arrives once
                model(inputs).sum().backward()
                worker.step()
        assert (seen[0], seen[1] >= 4 + 2, len(sent)) == (0, True, 8)

    on_workers(program)


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync", "sharded"])
def test_state_dicts_hold_the_servers_state_and_load_again(cluster, strategy):
    def program():
        model, worker, schedules = wrapped(cluster, "adagrad", strategy)
        with worker:
            train(model, worker, schedules, range(3))
            weights = {name: value.clone() for name, value in model.state_dict().items()}
            state, schedule = worker.state_dict(), schedules[0].state_dict()
            train(model, worker, schedules, [7, 8])
            model.load_state_dict(weights)
            worker.load_state_dict(state)
            schedules[0].load_state_dict(schedule)
            train(model, worker, schedules, range(3, STEPS))
        assert_same(model, alone("adagrad")[0])
        expected = alone("adagrad", range(3))[1][0].state_dict()
        for number in (0, 1, 2):
            torch.testing.assert_close(
                state["state"][number]["sum"], expected["state"][number]["sum"]
            )

    on_workers(program)


@pytest.mark.parametrize(("first", "second"), [("ps-sync", "allreduce"), ("sharded", "ps-sync")])
def test_a_checkpoint_goes_on_under_another_strategy(cluster, tmp_path, first, second):
    folder = cluster.everyone.broadcast(str(tmp_path))

    def part(strategy, steps):
        model, worker, schedules = wrapped(cluster, "adam", strategy)
        with worker:
            if steps.start:
                worker.load(folder)
            train(model, worker, schedules, steps)
            worker.save(folder)
        return model

    on_workers(part, first, range(3))
    if model := on_workers(part, second, range(3, STEPS)):
        assert_same(model, alone("adam")[0])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_unbounded_keys_learn_though_workers_end_early(cluster, strategy):
    keys = torch.tensor([0, -1, 2**62, 5])
    targets = torch.tensor([[1.0], [-1.0], [0.5], [0.0]])

    def program():
        torch.manual_seed(0)
        model = nn.Sequential(psbench.torch.EmbeddingBag(3), nn.Linear(3, 1))
        plain = optim.Adagrad(model.parameters(), 0.1)
        with DistributedOptimizer(
            plain, model, strategy=strategy, geo_steps=2, merge_steps=2
        ) as worker:
            for _ in range(120 if worker.index == 0 else 7 * worker.index):
                worker.zero_grad()
                (model(keys) - targets).square().mean().backward()
                worker.step()

            def score(rows):
                return {
                    "loss": (model(keys[rows]) - targets[rows]).square().mean(),
                    "rows": len(rows),
                }, len(rows)

            metrics = worker.validate(worker.share([[0], [1, 2, 3]]), score)
            with torch.no_grad():
                assert not model[0](torch.tensor([77])).any()
            assert worker.get_state()["rows"]["0.rows"]["keys"].tolist() == [0, 5, 2**62, 2**64 - 1]
        assert metrics == {"loss": pytest.approx(0, abs=0.03), "rows": 2.5}

    on_workers(program)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_our_embedding_bag_equals_pytorchs(cluster, mode):
    keys, offsets = torch.tensor([3, 1, 1, 0, 2]), torch.tensor([0, 0, 3])
    weights = torch.arange(5.0) if mode == "sum" else None

    def program():
        ours, theirs = psbench.torch.EmbeddingBag(2, mode, 1.0), nn.EmbeddingBag(4, 2, mode=mode)
        worker = DistributedOptimizer(optim.SGD(ours.parameters(), 0.1), ours, strategy="ps-sync")
        theirs.weight.data = ours(torch.arange(4)).detach()
        for table, optimizer in ((ours, worker), (theirs, optim.SGD(theirs.parameters(), 0.1))):
            (
                table(keys, offsets, weights).square().sum() + table(keys[:4].view(2, 2)).sum()
            ).backward()
            optimizer.step()
        with worker:
            torch.testing.assert_close(ours(torch.arange(4)), theirs.weight)
            with pytest.warns(UserWarning, match="save"):
                ours.state_dict()

    on_workers(program)


def linear(width=2, **keywords):
    return nn.Sequential(nn.Linear(2, width, **keywords))


@pytest.mark.parametrize(
    ("model", "kind", "keywords", "named"),
    [
        (linear(), optim.LBFGS, {"strategy": "hogwild"}, "LBFGS"),
        (linear(dtype=torch.half), optim.SGD, {}, "0.weight is float16"),
        (linear(), optim.RMSprop, {"strategy": "hogwild"}, "RMSprop"),
        (linear(), lambda p: optim.Adam(p, amsgrad=True), {"strategy": "hogwild"}, "amsgrad"),
        (linear(), optim.SGD, {"strategy": "ps-synk"}, "Did you mean ps-sync"),
        (linear(), optim.SGD, {"server": 2}, "Did you mean servers"),
        (nn.Embedding(3, 2, sparse=True, max_norm=1), optim.SGD, {}, "max_norm"),
        (psbench.torch.EmbeddingBag(2), optim.RMSprop, {}, "RMSprop"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(cluster, model, kind, keywords, named):
    with pytest.raises(InputError, match=named if len(cluster.nodes) == 1 else None):
        DistributedOptimizer(kind(model.parameters()), model, **keywords)


@pytest.mark.mpi(min_size=2)
def test_disagreement_names_the_parameter_or_the_call(cluster):
    model = linear(2 + (cluster.rank == 1))
    with pytest.raises(
        InputError, match=r"0.weight is \(2, 2\).* on rank 0, but \(3, 2\).* on rank 1"
    ):
        DistributedOptimizer(optim.SGD(model.parameters()), model, strategy="ps-sync")
    model = linear()
    with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
        call = worker.close if worker.index else worker.get_state
        with pytest.raises(
            InputError, match=r"worker 0 called get_state\(\) where worker 1 called close"
        ):
            call()


def test_a_copy_of_the_model_is_free_and_a_converted_model_is_refused(cluster):
    def program():
        model = linear()
        with DistributedOptimizer(optim.SGD(model.parameters()), model) as worker:
            if worker.index == 0:
                copy.deepcopy(model).load_state_dict(model.state_dict())
            model.double()
            with pytest.raises(InputError, match="was replaced"):
                worker.step()
            model.float()  # or closing would be refused as well

    on_workers(program)
