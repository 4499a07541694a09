"""One PyTorch model under psbench and under DistributedDataParallel on gloo, in the same ranks.

mpirun -n 2 python -m mpi4py -m pytest -q --with-mpi tests/benchmarks/test_torch_ddp.py
"""

import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import pytest
import torch
from torch import distributed, nn

from psbench.torch import DistributedOptimizer

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::UserWarning")]
ROUNDS, STEPS = 7, 15
SLOTS, IDS, WIDTH = 26, 100_000, 16


def perceptron(*sizes):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*(layer for pair in layers for layer in pair), nn.Linear(sizes[-1], 1))


def dense(rng):
    """The dense workload's model and batch."""
    torch.manual_seed(0)
    inputs = rng.standard_normal((STEPS, 32, 32), np.float32)
    return perceptron(32, 2048, 1536, 512), torch.from_numpy(inputs), inputs[..., 0] > 0, 0.0005


def sparse(rng):
    """The ctr workload's table, keys and perceptron."""
    torch.manual_seed(0)
    table = nn.Embedding(SLOTS * IDS, WIDTH, sparse=True)
    nn.init.uniform_(table.weight, -0.01, 0.01)
    chances = np.arange(1, IDS + 1) ** -1.1
    ids = rng.choice(IDS, (STEPS, 1024, SLOTS), p=chances / chances.sum())
    model = nn.Sequential(table, nn.Flatten(), perceptron(SLOTS * WIDTH, 64, 32))
    return model, torch.from_numpy(ids + IDS * np.arange(SLOTS)), ids[..., 0] % 2 > 0, 0.01


@pytest.fixture(scope="module")
def gloo(cluster, tmp_path_factory):
    store = cluster.everyone.broadcast(f"file://{tmp_path_factory.mktemp('gloo')}/store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store, rank=cluster.rank, world_size=cluster.size)
    torch.set_num_threads(1)
    yield
    distributed.destroy_process_group()


def trainer(cluster, make, strategy, stack):
    """A function that trains on all batches once more, and returns the seconds and the loss."""
    model, inputs, labels, lr = make(np.random.default_rng(cluster.rank))
    optimizer = torch.optim.Adagrad(model.parameters(), lr, fused=make is dense or None)
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = DistributedOptimizer(optimizer, model, strategy=strategy, threads=1)
        stack.enter_context(optimizer)
    targets = torch.from_numpy(labels).float().unsqueeze(2)

    def timed():
        cluster.everyone.barrier()
        started = time.perf_counter()
        for x, y in zip(inputs, targets, strict=True):
            optimizer.zero_grad()
            (loss := nn.functional.binary_cross_entropy_with_logits(model(x), y)).backward()
            optimizer.step()
        return max(cluster.everyone.allgather(time.perf_counter() - started)), loss.item()

    return timed


@pytest.mark.parametrize(
    ("make", "strategies"), [(dense, ["allreduce"]), (sparse, ["allreduce", "hogwild"])]
)
def test_speed_over_ddp(cluster, gloo, capsys, make, strategies):
    with ExitStack() as stack, capsys.disabled():
        trainers = {name: trainer(cluster, make, name, stack) for name in ["ddp", *strategies]}
        warm_up, *rounds = [{n: run() for n, run in trainers.items()} for _ in range(1 + ROUNDS)]
        assert warm_up["allreduce"][1] == pytest.approx(warm_up["ddp"][1], abs=0.03)
        for name in strategies if cluster.rank == 0 else ():
            ratios = [one["ddp"][0] / one[name][0] for one in rounds]
            print(
                f"\n{make.__name__}: {name} / DDP = {median(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )
