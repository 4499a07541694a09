"""A message and an allreduce of more than 2 GiB. It needs two ranks and about 7 GB:

mpirun -n 2 python -m mpi4py -m pytest --with-mpi tests/benchmarks/test_huge_message.py
"""

import numpy as np
import pytest

from psbench.cluster.meter import Meter
from psbench.cluster.transport import Transfers, Transport
from psbench.tables.backend import cpu_backend


@pytest.mark.mpi(min_size=2)
def test_more_than_two_gibibytes_arrive_whole(cluster):
    if min(cluster.everyone.allgather(cpu_backend().free_bytes())) < 8 * 2**30:
        pytest.skip("it needs 8 GiB of free memory")
    transport, transfers = Transport(cluster.everyone, Meter()), Transfers()
    array = np.full(2**31 + 2**20, cluster.rank + 1, np.uint8)
    array[-1] = 7
    if cluster.rank == 0:
        transport.send(array, 1, transfers)
    elif cluster.rank == 1:
        array[-1] = 0
        transport.receive(array, 0, transfers)
    transport.wait(transfers, "the message")
    transport.start_allreduce(array)()
    assert array[:-1].min() == array[:-1].max() == sum(range(cluster.size + 1)) - 1
    assert array[-1] == 7 * cluster.size
