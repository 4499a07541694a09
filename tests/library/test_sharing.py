"""`share` and `resumable` train every row once an epoch, whatever each worker's seeds."""

import json
import random
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset, random_split

from library.workers import on_workers
from psbench import ArrayWorker, InputError
from psbench.strategies import STRATEGIES
from psbench.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi
ROWS = 203


class Rows(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.loaded.append(row)
        return row


class Shuffling:
    """Batches in the order that one of the global generators gives."""

    def __init__(self, permutation):
        self.permutation = permutation

    def __iter__(self):
        yield from torch.tensor(self.permutation()).split(4)


SOURCES = {
    "loader": lambda: DataLoader(Rows(), 4, shuffle=True),
    "its own generator": lambda: DataLoader(
        Rows(), 4, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(32))
    ),
    "numpy": lambda: Shuffling(lambda: np.random.permutation(ROWS)),  # noqa: NPY002
    "random": lambda: Shuffling(lambda: random.sample(range(ROWS), ROWS)),
}


def wrapped(strategy, **options):
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    plain = optim.SGD(model.parameters(), 1e-6)
    return model, DistributedOptimizer(plain, model, strategy=strategy, geo_steps=3, **options)


def trained(model, worker, batches, delay_s=0):
    rows = []
    for batch in batches:
        worker.zero_grad()
        model(batch[:, None].float()).mean().backward()
        worker.step()
        rows += batch.tolist() if worker.samples else []
        time.sleep(delay_s)
    return rows


def everyones(worker, own):
    found = worker.validate([0], lambda _: ({f"{worker.index} {own}": 0}, 1))
    return [json.loads(name.partition(" ")[2]) for name in sorted(found)]


@pytest.mark.parametrize(
    ("strategy", "source"),
    [*((name, "loader") for name in STRATEGIES), *(("allreduce", name) for name in [*SOURCES][1:])],
)
def test_every_row_is_trained_once_an_epoch_in_a_new_order(cluster, strategy, source):
    def program():
        torch.manual_seed(cluster.rank)
        model, worker = wrapped(strategy)
        with worker:
            shared = worker.share(batches := SOURCES[source]())
            epochs = [trained(model, worker, shared) for _ in range(3)]
            for epoch in zip(*everyones(worker, epochs), strict=True):
                assert sorted(row for own in epoch for row in own) == [*range(ROWS)]
        assert epochs[0] != epochs[1] != epochs[2]
        if isinstance(batches, DataLoader):
            assert len(shared.dataset.loaded) <= sum(map(len, epochs)) + 3 * 4

    on_workers(program)


def test_a_loaders_processes_load_each_row_once_and_save_nothing(cluster, tmp_path):
    folder = cluster.everyone.broadcast(str(tmp_path))
    model, worker = wrapped("allreduce")
    with worker:
        loader = DataLoader(torch.arange(ROWS), 8, shuffle=True, num_workers=1, prefetch_factor=3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("warnings.warn", lambda *_, **__: None)  # of forking beside threads
            rows = everyones(worker, trained(model, worker, worker.resumable(loader, folder)))
    assert sorted(row for own in rows for row in own) == [*range(ROWS)]


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_all_workers_make_as_many_steps_and_a_list_of_a_share_is_even(strategy):
    def program():
        model, worker = wrapped(strategy)
        with worker:
            schedule = optim.lr_scheduler.ExponentialLR(worker, 0.9)
            shared = worker.share(torch.arange(26).split(2))
            for _ in range(2):
                for batch in shared:
                    trained(model, worker, [batch])
                    schedule.step()
            assert schedule.last_epoch == 2 * len(shared) == 2 * -(-13 // worker.workers)
            assert list(worker.share(range(13))) == [*range(worker.index, 13, worker.workers)]

    on_workers(program)


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize(
    "strategy", [n for n, kind in STRATEGIES.items() if kind.turns_rise and not kind.synchronous]
)
@pytest.mark.parametrize("resumable", [False, True])
def test_a_worker_that_stalls_leaves_its_batches_to_others(cluster, tmp_path, strategy, resumable):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))

    def program():
        options = {"staleness": 200, "merge_steps": 2}
        with ArrayWorker({"w": np.zeros(1)}, strategy=strategy, lr=1.0, **options) as worker:
            own = []
            for batch in (
                worker.resumable(range(90), folder) if resumable else worker.share(range(90))
            ):
                worker.step({"w": np.ones(1)})
                own.append(batch)
                if batch == 89 or len(own) == 60:
                    (folder.parent / f"{folder.name} done").touch()
                while worker.index == 0 and len(own) == 2 and time.monotonic() < deadline:
                    if (folder.parent / f"{folder.name} done").exists():
                        break
                    time.sleep(0.01)
            shares = everyones(worker, own)
        assert sorted(batch for own in shares for batch in own) == [*range(90)]
        assert len(shares[0]) < 90 / worker.workers / 1.5

    deadline = time.monotonic() + 5
    on_workers(program)


@pytest.mark.parametrize("evenly", [False, True])
def test_a_loop_that_validates_by_steps_keeps_working_under_an_asynchronous_strategy(evenly):
    def program():
        with ArrayWorker({"w": np.zeros(1)}, strategy="ps-async", lr=1.0) as worker:
            own = []
            for _ in range(2):
                for batch in worker.share(range(60), evenly=evenly):
                    worker.step({"w": np.ones(1)})
                    own.append(batch)
                    if len(own) in (4, 9):
                        worker.validate(worker.share(range(5)), lambda _: ({}, 0))
            shares = everyones(worker, own)
        assert sorted(batch for own in shares for batch in own) == sorted([*range(60)] * 2)
        assert not evenly or len(own) == 120 // worker.workers

    on_workers(program)


def test_a_loop_that_stops_after_the_length_of_its_share_misses_no_batch():
    def program():
        with ArrayWorker({"w": np.zeros(1)}, strategy="ps-async", lr=1.0) as worker:
            shared, own = worker.share(range(60)), []
            for batch in islice(shared, len(shared)):
                worker.step({"w": np.ones(1)})
                own.append(batch)
                time.sleep(0.005 * worker.index)
        assert own == [*range(worker.index, 60, worker.workers)]

    on_workers(program)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "batches",
    [
        lambda rank: random.Random(rank).sample(range(50), 50),
        lambda rank: iter(torch.rand(9, 2, generator=torch.Generator().manual_seed(rank))),
        lambda rank: DataLoader(Rows(), 4, sampler=DistributedSampler(Rows(), 9, rank)),
        lambda rank: DataLoader(TensorDataset(torch.arange(50).roll(rank)), 4),
        lambda rank: DataLoader(
            random_split(Rows(), [0.8, 0.2], torch.Generator().manual_seed(rank))[0], 4
        ),
    ],
)
def test_batches_that_differ_between_workers_are_refused(cluster, batches):
    with wrapped("allreduce")[1] as worker, pytest.raises(InputError, match="different batches"):
        list(worker.share(batches(cluster.rank)))


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_a_shuffled_training_with_dropout_resumes_exactly(cluster, tmp_path, strategy):
    folder = Path(cluster.everyone.broadcast(str(tmp_path)))

    def program(name, seed, steps=None):
        torch.manual_seed(seed + cluster.rank)
        model, worker = wrapped(strategy)
        with worker:
            loader = DataLoader(Rows(), 16, shuffle=True)
            for step, batch in enumerate(worker.resumable(loader, folder / name, 4, epochs=3), 1):
                trained(model, worker, [batch])
                if step == steps:
                    break
        return {name: own.numpy() for name, own in model.state_dict().items()}

    on_workers(program, "broken", 0, steps=7)
    np.testing.assert_equal(on_workers(program, "broken", 50), on_workers(program, "whole", 0))
