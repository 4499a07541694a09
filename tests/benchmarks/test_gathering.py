"""`state_dict` and `close` for an nn.Embedding of 5 million rows, beside one copy of it all.

mpirun -n 2 python -m mpi4py -m pytest -q --with-mpi tests/benchmarks/test_gathering.py
"""

import time
from contextlib import suppress

import pytest
import torch

from psbench import ServerDone, machine
from psbench.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi(min_size=2)
ROWS, WIDTH = 5_000_000, 16
SIZE_BYTES = 2 * ROWS * WIDTH * 4  # weights, and Adagrad's sums


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@pytest.mark.parametrize("strategy", ["ps-sync", "sharded"])
def test_speed_and_memory_over_one_copy(cluster, capsys, strategy):
    machine.reset_peak_memory()
    before, speeds = machine.peak_memory_bytes(), {}
    torch.manual_seed(0)
    table = torch.nn.Embedding(ROWS, WIDTH, sparse=True)
    plain, first = torch.optim.Adagrad(table.parameters(), 0.1), table.weight[:2].detach().clone()
    torch.set_num_threads(1)
    copy_s = seconds(lambda: [table.weight.clone(), plain.state[table.weight]["sum"].clone()])
    with suppress(ServerDone):
        optimizer = DistributedOptimizer(plain, table, strategy=strategy, threads=1)
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
        speeds["state_dict"] = copy_s / seconds(optimizer.state_dict)
        speeds["close"] = copy_s / seconds(optimizer.close)
        torch.testing.assert_close(table.weight[:2], first - torch.tensor([[0], [0.1]]))
    peaks = cluster.everyone.allgather((machine.peak_memory_bytes() - before) / SIZE_BYTES)
    with capsys.disabled():
        if cluster.rank == 0:
            found = ", ".join(f"{name} {ratio:.2f}" for name, ratio in speeds.items())
            print(f"\n{strategy}: {found} of a copy's speed; peak {max(peaks):.2f} times the size")
