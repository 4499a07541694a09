"""A loop that is left and taken up again, on however many ranks this runs."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import psbench.torch
from library.workers import on_workers
from psbench import ArrayWorker, InputError
from psbench.strategies import STRATEGIES

pytestmark = pytest.mark.mpi
BATCHES = 41


@pytest.fixture
def folder(cluster, tmp_path):
    return Path(cluster.everyone.broadcast(str(tmp_path)))


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("every", [3, "0.000001s"])
def test_each_batch_counts_once_across_a_restart_on_other_workers(cluster, folder, name, every):
    def program(strategy, steps=None):
        """Each batch makes a row of its own, which only a checkpoint can bring back."""
        with ArrayWorker({"w": np.zeros(1)}, {"rows": 1}, strategy=strategy, lr=1.0) as worker:
            trained = []
            for batch in worker.resumable(range(BATCHES), folder, every):
                worker.step({"rows": (np.array([batch]), np.ones((1, 1)))})
                trained.append(batch)
                if len(trained) == 2 and steps:
                    worker.validate([], None)
                if len(trained) == steps:
                    return worker.workers
            assert worker.get_state()["rows"]["rows"]["keys"].tolist() == [*range(BATCHES)]
            return worker.validate([0], lambda _: ({"batches": len(trained)}, 1)), worker.workers

    first_workers = on_workers(program, name, steps=8)
    counts, workers = program("allreduce")
    assert round(counts["batches"] * workers) == BATCHES - 8 * cluster.everyone.broadcast(
        first_workers
    )
    assert program("allreduce")[0] == {"batches": 0}


@pytest.mark.parametrize("name", ["sharded", "ps-sync"])
def test_a_resumed_pytorch_loop_ends_as_an_unbroken_one(folder, name):
    source = torch.Generator().manual_seed(0)
    batches = [torch.randint(50, (4, 2), generator=source) for _ in range(BATCHES)]

    def program(checkpoint, steps=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(50, 3, sparse=True), torch.nn.Linear(3, 1))
        plain = torch.optim.SGD(model.parameters(), 0.1)
        with psbench.torch.DistributedOptimizer(plain, model, strategy=name) as optimizer:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            optimizer.register("scheduler", scheduler)
            own = optimizer.resumable(lambda n: batches[n:], folder / checkpoint, 2, lambda x: x)
            with pytest.raises(InputError, match="inputs="):
                optimizer.ahead(own, lambda x: x)
            for step, ids in enumerate(own, start=1):
                optimizer.zero_grad()
                model(ids).square().mean().backward()
                optimizer.step()
                scheduler.step()
                if step == steps:
                    break
        return {name: own.numpy() for name, own in model.state_dict().items()}

    on_workers(program, "broken", steps=5)
    np.testing.assert_equal(on_workers(program, "broken"), on_workers(program, "whole"))


def batches_in(folder):
    training = json.loads((folder / "manifest.json").read_text())["training"]
    return training["samples"] + sum(end - first for first, end in training["beyond"])


@pytest.mark.parametrize("name", ["allreduce", "ps-sync", "ps-async"])
def test_a_break_frees_the_signals_and_the_next_call_saves_and_frees_the_folder(folder, name):
    def program():
        handler = signal.getsignal(signal.SIGTERM)
        with ArrayWorker({"w": np.zeros(1)}, strategy=name, lr=1.0) as worker:
            for steps, _ in enumerate(worker.resumable(range(BATCHES), folder)):
                assert signal.getsignal(signal.SIGTERM) != handler
                if steps == 2 + worker.index:  # each at another batch, which it does not train
                    break
                worker.step({"w": np.ones(1)})
                if steps == 0:
                    worker.save(folder)
                    assert batches_in(folder) == worker.workers
            assert signal.getsignal(signal.SIGTERM) == handler
            worker.validate([], None)
            trained = sum(2 + index for index in range(worker.workers))
            assert batches_in(folder) == trained
            assert worker.index or not (folder / ".lock").exists()
            worker.save(folder)
            assert batches_in(folder) == trained

    on_workers(program)


def test_an_exception_in_the_loop_saves_nothing_and_frees_the_folder(tmp_path):
    from mpi4py.MPI import COMM_SELF

    worker = ArrayWorker({"w": np.zeros(1)}, lr=1.0, comm=COMM_SELF)

    def program():
        with worker:
            for batch in worker.resumable(range(BATCHES), tmp_path, 2):
                worker.step({"w": np.full(1, 1 / (5 - batch))})

    with pytest.raises(ZeroDivisionError):
        program()
    worker.close()
    assert (batches_in(tmp_path), (tmp_path / ".lock").exists()) == (4, False)


def test_saving_by_hand_at_each_step_hides_no_step_from_the_loop(tmp_path):
    from mpi4py.MPI import COMM_SELF

    with ArrayWorker({"w": np.zeros(1)}, lr=1.0, comm=COMM_SELF) as worker:
        for batch in worker.resumable(range(4), tmp_path / "loop", 2):
            worker.step({"w": np.ones(1)})
            worker.save(tmp_path / "by hand")  # it waits for the loop's save too
            assert batches_in(tmp_path / "by hand") == batch + 1
            assert batch < 2 or batches_in(tmp_path / "loop") == 2
