import pytest

from helpers import invoke, launch, strict_json
from psbench.errors import InputError

# The first rank spoils the first value of every array that it sends, whatever the operation.
FAULTY = """
from psbench.cli import main
from psbench.cluster.launch import start_mpi

if start_mpi().rank == 0:
    from psbench.cluster.transport import Transport

    def spoiling(method):
        def spoiled(self, array, *more):
            array[:1] = -1
            return method(self, array, *more)
        return spoiled

    def spoiled_exchange(self, lane, exchange=Transport.exchange):
        lane.outgoing.array[:1] = -1
        exchange(self, lane)

    Transport.exchange = spoiled_exchange
    def spoiled_scatter(self, array, parts, *more, scatter=Transport.scatter):
        array[[part.start for part in parts if part.stop > part.start]] = -1
        scatter(self, array, parts, *more)

    Transport.scatter = spoiled_scatter
    Transport.start_allreduce = spoiling(Transport.start_allreduce)
main()
"""


def test_exactly_the_spoiled_values_are_counted(tmp_path):
    flags = "--sizes", "4KB", "--repeats", 2, "--servers", 2, "--out", tmp_path / "c.json"
    done = launch("comm", *flags, "--device", "cpu", ranks=3, program=("-c", FAULTY))
    assert done.returncode == 1, done.stderr
    results = strict_json(tmp_path / "c.json")["results"]
    # One for each of two shards and each direction; in a collective, one on each rank.
    assert {result["operation"]: result["wrong_values"] for result in results} == {
        "push": 2,
        "pull": 2,
        "push+pull": 4,
        "allreduce": 3,
        "allgather": 3,
        "alltoall": 1,  # only one rank gets that part
    }
    assert [len(result["trials_s"]) for result in results] == [3, 2, 3, 2, 2, 2]
    assert "15 values arrived wrong" in done.stderr


@pytest.mark.parametrize("sizes", ["", "0", "4XB", "0.5", "5GiB"])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="--sizes has"):
        invoke("comm", "--sizes", sizes)
