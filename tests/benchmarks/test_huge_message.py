"""Messages and collectives of more than 2 GiB. It needs two ranks and about 12 GB:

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


@pytest.mark.mpi(min_size=2)
def test_more_than_two_gibibytes_are_gathered_and_broadcast(cluster):
    group = cluster.everyone
    if min(group.allgather(cpu_backend().free_bytes())) < 12 * 2**30:
        pytest.skip("it needs 12 GiB of free memory")
    array = np.arange(2**28 + 9 if group.rank == 1 else 3)
    sums = [(len(part), int(part[::1000].sum()), part[-1]) for part in group.gather(array)]
    array = group.broadcast_array(array, 1)
    assert (len(array), array[-1]) == (2**28 + 9, 2**28 + 8)
    if group.rank == 0:
        assert sums[:2] == [(3, 0, 2), (len(array), int(array[::1000].sum()), array[-1])]
