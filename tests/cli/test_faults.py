"""A rank that fails, dies, hangs or is interrupted."""

import contextlib
import re
import time
from pathlib import Path

import pytest

from helpers import launch, strict_json, the_message, write_table

PLANTED = """
import os, signal, time
from psbench.cli import main
from psbench.strategies import STRATEGIES

class Planted(STRATEGIES["{strategy}"]):
    def __init__(self, job):
        super().__init__(job)
        self.second_round = job.tables[0].seed == 1

    def commit(self, push):
        {fault}
        super().commit(push)

STRATEGIES["planted"] = Planted
main()
"""
LATE = "if self.second_round and self.workers.rank == 1:"


def with_fault(folder, fault, *flags, strategy="ps-sync"):
    table = write_table(folder / "table.csv", 500)
    flags = (
        "--data",
        table,
        "--strategies",
        "planted,single",
        "--epochs",
        2,
        "--repeats",
        2,
        *flags,
    )
    program = ("-c", PLANTED.format(fault=fault, strategy=strategy))
    done = launch(*flags, "--out", "r.json", ranks=3, cwd=folder, program=program)
    record = folder / "r.json"
    return done, strict_json(record)["results"] if record.exists() else None


def survivors(folder):
    """Processes whose command names the folder."""
    for _ in range(50):
        found = []
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [command] * (bytes(folder) in command.read_bytes())
        if not found:
            break
        time.sleep(0.1)
    return found


@pytest.mark.parametrize("where", ["self.workers.rank == 1", "True"])
def test_an_exception_ends_all_ranks_with_one_message(tmp_path, where):
    done, _ = with_fault(tmp_path, f"if {where}: raise KeyError('boom')")
    assert re.search(r"rank \d failed: KeyError: 'boom'", the_message(done, 1))


@pytest.fixture(scope="module")
def failed_check(tmp_path_factory):
    return with_fault(tmp_path_factory.mktemp("check"), "push.grads.get('dense', [0])[0] += 1")


def test_a_failed_check_is_shown_and_is_an_exit_code(failed_check):
    done, results = failed_check
    assert done.returncode == 1
    assert re.search(r"^planted .* FAILED$", done.stdout, re.MULTILINE)
    assert [result["check"]["passed"] for result in results] == [False, True]


def test_an_infinite_gradient_is_divergence_of_that_strategy_alone(tmp_path):
    done, results = with_fault(
        tmp_path, f"{LATE} push.grads['rows'][0] = float('inf')", "--compress", "fp16"
    )
    assert done.returncode == 0, done.stderr
    assert [result["diverged"] for result in results] == [True, True, False]


def test_a_killed_rank_ends_the_job_and_leaves_nothing(tmp_path):
    before = set(Path("/dev/shm").glob("*"))
    done, results = with_fault(
        tmp_path, f"{LATE} os.kill(os.getpid(), signal.SIGKILL)", strategy="hogwild"
    )
    assert done.returncode != 0
    assert [len(result["repeats"]) for result in results] == [1, 1]
    assert not survivors(tmp_path)
    assert set(Path("/dev/shm").glob("*")) <= before


@pytest.mark.usefixtures("failed_check")  # it compiles, which may take longer than the timeout
def test_a_rank_that_stops_answering_is_named(tmp_path):
    done, _ = with_fault(tmp_path, f"{LATE} os.kill(os.getpid(), signal.SIGSTOP)", "--timeout", 8)
    assert re.search(r"waited \d+ s for .+, and rank 1 stopped answering", the_message(done, 1))
    assert not survivors(tmp_path)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_keeps_what_had_finished(tmp_path, name):
    done, results = with_fault(
        tmp_path, f"{LATE} os.kill(os.getpid(), signal.{name}); time.sleep(9)"
    )
    assert "interrupted" in the_message(done, 130)
    assert [len(result["repeats"]) for result in results] == [1, 1]
