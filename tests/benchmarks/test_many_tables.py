"""A PyTorch DeepFM with 52 tables: beside plain PyTorch, DDP, and itself in the benchmark.

mpirun -n 2 python -m mpi4py -m pytest -q --with-mpi tests/benchmarks/test_many_tables.py

Each side trains a fresh model in turn, round after round, and ratios are taken within a round.
"""

import time
from contextlib import suppress
from functools import cache
from statistics import median

import numpy as np
import pytest
import torch
from torch import nn

import psbench.torch
from benchmarks.test_torch_ddp import IDS, SLOTS, WIDTH, gloo, perceptron  # noqa: F401
from psbench import ServerDone
from psbench.bench import RunSettings
from psbench.bench.runner import run

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::UserWarning")]
ROUNDS, BATCH, WARM_UP = 3, 1024, 4
SPANNING = ["allreduce", "sharded", "ps-sync", "ps-async"]


class DeepFm(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = (
            nn.ModuleList(
                nn.Embedding(IDS, width, sparse=True, _weight=torch.rand(IDS, width) / 100)
                for _ in range(SLOTS)
            )
            for width in (1, WIDTH)
        )
        self.top = perceptron(SLOTS * WIDTH, 64, 32)

    def forward(self, ids):
        wide, deep = (
            torch.stack([table(ids[:, slot]) for slot, table in enumerate(tables)], dim=1)
            for tables in (self.wide, self.deep)
        )
        pairs = (deep.sum(dim=1).square() - deep.square().sum(dim=1)).sum(dim=1) / 2
        return wide.sum(dim=(1, 2)) + pairs + self.top(deep.flatten(1))[:, 0]


@cache
def batches():
    chances = np.arange(1, IDS + 1) ** -1.1
    ids = np.random.default_rng(0).choice(IDS, (256, BATCH, SLOTS), p=chances / chances.sum())
    return [(x, (x[:, 0] % 2).float()) for x in torch.from_numpy(ids)]


def task():
    torch.manual_seed(0)
    optimizer = torch.optim.Adagrad((model := DeepFm()).parameters(), 0.01)
    return psbench.torch.Task(model, optimizer=optimizer, train=batches(), test=batches()[:1])


def speed(model, optimizer, own):
    """This rank's samples/s."""
    for step, (x, y) in enumerate(own):
        if step == WARM_UP:
            started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    return (len(own) - WARM_UP) * BATCH / (time.perf_counter() - started)


def side(cluster, name):
    made, own = task(), 0.0
    model, optimizer = made.module, made.optimizer
    torch.set_num_threads(2 if name == "plain, two threads" else 1)
    if name.startswith("plain"):
        own = 0.0 if cluster.rank else speed(model, optimizer, batches()[:36])
    elif name == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        own = speed(model, optimizer, batches()[cluster.rank :: cluster.size][:20])
    else:
        with (
            suppress(ServerDone),
            psbench.torch.DistributedOptimizer(optimizer, model, strategy=name, threads=1) as ours,
        ):
            own = speed(model, ours, list(ours.share(batches()))[: 256 // ours.workers])
    return sum(cluster.everyone.allgather(own))


def report(cluster, capsys, what, ratios):
    with capsys.disabled():
        if cluster.rank == 0:
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"\n{what} = {median(ratios):.2f} ({spread})", flush=True)


def test_speed_over_pytorch(cluster, gloo, capsys):  # noqa: F811
    names = ["plain", "plain, two threads", "ddp", *SPANNING]
    rounds = [{name: side(cluster, name) for name in names} for _ in range(ROUNDS)]
    assert all(all(one.values()) for one in rounds)
    for name in SPANNING:
        report(cluster, capsys, f"{name} / DDP", [one[name] / one["ddp"] for one in rounds])
    ratios = [one["ps-sync"] / max(one["plain"], one["plain, two threads"]) for one in rounds]
    report(cluster, capsys, "ps-sync / one plain process", ratios)


def one_epoch(cluster, folder, **options):
    return RunSettings.of(
        model="benchmarks.test_many_tables:task",
        epochs=1,
        batch_size=BATCH,
        validation_rows=0,
        repeats=1,
        threads=1,
        out=cluster.everyone.broadcast(str(folder / "record.json")),
        **options,
    )


@pytest.mark.parametrize("strategy", ["sharded", "ps-sync"])
def test_the_benchmark_measures_the_users_loop(cluster, capsys, tmp_path, strategy):
    settings = one_epoch(cluster, tmp_path, strategies=strategy)
    ratios = []
    for _ in range(ROUNDS):
        [result] = run(cluster, settings, lambda *_: None).results
        assert result.check.passed
        ratios.append(result.samples_per_s / side(cluster, strategy))
    report(cluster, capsys, f"{strategy}: benchmark / own loop", ratios)
