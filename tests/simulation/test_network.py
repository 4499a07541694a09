"""What the simulated hardware charges. Cores are so fast here that only the wire counts."""

import numpy as np
import pytest

from psbench.cluster.clock import clock
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.errors import InputError, PsbenchError

SIZE = 1_000_000  # a second at 8 Mbit/s


def arrival_s(text, routes, size=SIZE):
    """When the last of these messages is there."""

    def work(cluster):
        comm, rank = cluster.everyone.comm, cluster.rank
        got = {a: np.zeros(size, np.uint8) for a, b in routes if b == rank}
        posts = [comm.Irecv(buffer, source) for source, buffer in got.items()]
        posts += [comm.Isend(np.full(size, rank, np.uint8), b) for a, b in routes if a == rank]
        for post in posts:
            post.Wait()
        assert all((buffer == source).all() for source, buffer in got.items())
        return clock.now_s()

    return max(simulate(Hardware.parse(f"bandwidth=8mbit,speed=1000,{text}"), work))


@pytest.mark.parametrize(
    ("text", "routes", "expected_s"),
    [
        ("nodes=2", [(0, 1)], 1),
        ("nodes=2,latency=500ms", [(0, 1)], 1.5),
        ("nodes=2", [(0, 1), (1, 0)], 1),  # full duplex
        ("nodes=3", [(0, 2), (1, 2)], 2),  # the receiver's link
        ("nodes=3", [(0, 1), (0, 2)], 2),  # the sender's
        ("nodes=4", [(0, 1), (2, 3)], 1),
        ("nodes=4,switch=4mbit", [(0, 1), (2, 3)], 4),
        ("nodes=2,ranks-per-node=2", [(0, 2), (1, 3)], 2),
        ("nodes=1,spare-nodes=1", [(0, 1)], 1),
        ("ranks-per-node=2", [(0, 1)], 0),
    ],
)
def test_messages_take_the_textbook_time(text, routes, expected_s):
    assert arrival_s(text, routes) == pytest.approx(expected_s, rel=0.07, abs=0.02)


def test_a_rank_can_await_any_call_of_its_second_thread():
    def work(cluster):
        thread = cluster.everyone.helper()
        calls = [thread.submit(lambda: clock.sleep(1)) for _ in range(3)]
        return [call.result() or round(clock.now_s()) for call in calls]

    assert simulate(Hardware(), work) == [[1, 2, 3]]


def test_jitter_delays_by_at_most_its_value():
    assert 0.05 < arrival_s("nodes=2,jitter=1000ms", [(0, 1)], size=1) < 1.02


def test_an_allreduce_sums_and_sends_the_array_nearly_twice():
    def work(cluster):
        own, total = np.full(SIZE // 8, cluster.rank + 1.0), np.empty(SIZE // 8)
        cluster.everyone.comm.Allreduce(own, total)
        return set(total[::999]), clock.now_s()

    for total, at_s in simulate(Hardware(nodes=8, bandwidth=8e6, speed=1000), work):
        assert (total, at_s) == ({36}, pytest.approx(2 * 7 / 8, rel=0.02))


def test_work_is_charged_by_the_speed_and_the_cores():
    def work(cluster):
        cluster.everyone.barrier()
        began_s, cpu_s = clock.now_s(), clock.cpu_s()
        sum(range(200_000))
        cpu_s = clock.cpu_s() - cpu_s
        cluster.everyone.barrier()
        return began_s, clock.now_s(), cpu_s

    began, ended, cpu = np.transpose(simulate(Hardware(ranks_per_node=4, speed=0.001), work))
    assert cpu.min() > 0.1  # no machine adds so many numbers in 0.1 ms
    assert cpu.max() <= ended.max() - began.min() < cpu.sum()
    began, ended, cpu = np.transpose(simulate(Hardware(ranks_per_node=4, shared_cores=1), work))
    assert ended.max() - began.min() >= 0.999 * cpu.sum()


def receives_from_nobody(cluster):
    cluster.everyone.comm.Recv(bytearray(1), 1 - cluster.rank)


def disagrees(cluster):
    comm = cluster.everyone.comm
    comm.Barrier() if cluster.rank else comm.Bcast(bytearray(1))


def fails_alone(cluster):
    cluster.everyone.comm.allgather(1 / (1 - cluster.rank))


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (receives_from_nobody, "deadlock, and wait: rank 0, 1"),
        (disagrees, "different collectives: Barrier and Bcast"),
        (fails_alone, "(?s)simulated rank 1 failed: .*ZeroDivisionError"),
        (lambda cluster: cluster.everyone.comm.Scan(1), "comm.Scan, which is not simulated"),
    ],
)
def test_a_mistake_is_named_and_does_not_hang(work, expected):
    with pytest.raises(PsbenchError, match=expected):
        simulate(Hardware(nodes=2), work)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("16", "Give KEY=VALUE"),
        ("node=16", "Did you mean nodes?"),
        ("nodes=2,Nodes=3", "twice"),
        ("nodes=0", "nodes has '0'"),
        ("bandwidth=25", "such as 10mbit"),
        ("bandwidth=0gbit", "above 0"),
        ("speed=nan", "Give a factor"),
        ("gpu=a100", "add gpus-per-node"),
        ("gpus-per-node=4,ranks-per-node=2", "needs a rank"),
        ("profile=p.json,latency=1us", "drop yours"),
        ("nodes=600,ranks-per-node=2", "at most 1,024"),
    ],
)
def test_bad_hardware_is_refused(text, expected):
    with pytest.raises(InputError, match=expected):
        simulate(Hardware.parse(text), print)
