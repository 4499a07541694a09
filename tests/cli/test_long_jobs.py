"""Jobs that lose a rank, are preempted, or would once have hung. Each is a real launch."""

import re
import sys
import time

import numpy as np
import pytest

from helpers import VERSION_1, launch, saved_tables, strict_json, the_message

# At its nth step, a rank does one thing in each attempt.
PLANTED = """
import os, signal, sys, time
from psbench.cli import main
from psbench.ps.server import Server
from psbench.strategies.base import Strategy

attempt, rank = int(os.environ.get("PSBENCH_ATTEMPT", 1)), int(os.environ["PMI_RANK"])
def planted(method, steps=[]):
    def call(*arguments):
        steps.append(1)
        if len(steps) == 12:
            {fault}
        time.sleep(0.03)
        return method(*arguments)
    return call
Strategy.end_step, Server.update = planted(Strategy.end_step), planted(Server.update)
main()
"""
TRAIN = "train", "--data", VERSION_1 / "clicks.csv", "--model", "fm", "--global-batch", 8
TRAIN += "--epochs", 6, "--strategy", "ps-sync", "--threads", 1, "--checkpoint", "model"
SUPERVISE = sys.executable, "-m", "psbench", "supervise"
ARRAYS = """
import os, signal, sys, time
import numpy as np
import psbench

rank = int(os.environ.get("PMI_RANK", 0))
def wrapped(strategy, **options):
    tables = {"w": np.zeros(2)}, {"rows": 1}
    return psbench.ArrayWorker(*tables, strategy=strategy, lr=1.0, **options)
"""


def planted(folder, fault, *flags, **how):
    program = "-c", PLANTED.format(fault=fault)
    return launch(*TRAIN, *flags, **{"ranks": 3} | how, cwd=folder, program=program)


def script(folder, text, ranks=3, **how):
    return launch("", ranks=ranks, cwd=folder, program=("-c", ARRAYS + text), **how)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert launch(*TRAIN, ranks=3, cwd=folder).returncode == 0
    return saved_tables(folder / "model")


def test_a_training_outlives_a_kill_a_stop_and_a_preemption(tmp_path, unbroken):
    faults = {(1, 1): "SIGKILL", (2, 0): "SIGSTOP", (3, 2): "SIGUSR1"}
    fault = f"if name := {faults}.get((attempt, rank)): os.kill(os.getpid(), getattr(signal, name))"
    done = planted(tmp_path, fault, "--save-every", 40, "--timeout", 3, prefix=SUPERVISE)
    assert done.returncode == 75, done.stderr
    assert re.findall("Restart (.)|(rank . stopped)|(by a signal)", done.stderr) == [
        ("1", "", ""),
        ("", "rank 0 stopped", ""),
        ("2", "", ""),
        ("", "", "by a signal"),
    ]
    assert "event" not in done.stderr
    assert launch(*TRAIN, "--resume", ranks=3, cwd=tmp_path).returncode == 0
    np.testing.assert_equal(saved_tables(tmp_path / "model"), unbroken)


@pytest.mark.parametrize(
    ("program", "exit_code", "counts"),
    [
        ("raise psbench.InputError('wrong')", 1, [8]),
        ("raise KeyError(os.getpid())", 1, [8, 8]),
        ("sys.exit(1)", 1, [8, 8, 6, 6]),
        ("sys.argv[1] == '8' and os.kill(os.getpid(), 9)", 0, [8, 8, 6]),
        ("os.kill(os.getpid(), 9)", 137, [8, 8, 6, 6, 6]),
    ],
)
def test_what_is_tried_again_and_on_how_many_ranks(program, exit_code, counts):
    program = f"import os, sys, psbench; print(sys.argv[1], flush=True); {program}"
    flags = "--restarts", 4, "--ranks", "8,6", "--", sys.executable, "-c", program, "{ranks}"
    done = launch("supervise", *flags)
    assert (done.returncode, [*map(int, done.stdout.split())]) == (exit_code, counts), done.stderr


@pytest.mark.parametrize("logger", ["tee log >&2", "true"], ids=["tee", "one that has ended"])
def test_restarts_end_what_the_job_left_and_spare_the_logger(tmp_path, logger):
    job = (
        "sleep 200 & echo $PSBENCH_ATTEMPT; echo a line >&2; [ $PSBENCH_ATTEMPT = 3 ] || kill -9 $$"
    )
    logged = "bash", "-c", f'exec "$@" 2> >({logger})', "bash"
    started = time.monotonic()
    done = launch("supervise", "sh", "-c", job, prefix=logged, cwd=tmp_path)
    assert time.monotonic() - started < 150  # a sleep that lived would hold the pipe open
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "3"])
    if logger != "true":
        assert (tmp_path / "log").read_text().count("a line") == 3


def test_a_job_that_freezes_as_a_whole_is_started_again():
    program = "import os; os.environ['PSBENCH_ATTEMPT'] == '1' and os.system('sleep 200')"
    done = launch("supervise", "--silence", "5s", sys.executable, "-c", program)
    assert (done.returncode, "no sign of life for 5 s" in done.stderr) == (0, True)


def test_a_script_saves_on_a_signal_and_goes_on_from_there(tmp_path):
    text = """
with wrapped("ps-async") as worker:
    for batch in worker.resumable(range(300), "model"):
        worker.step({"w": np.ones(2)})
        time.sleep(0.01)
        if batch == 9:
            os.kill(int(os.environ.get("SUPERVISOR", os.getpid())), signal.SIGTERM)
print(worker.weights["w"][0])
"""
    # As Intel's mpirun does, the shell passes on no signal.
    shells = f'exec {" ".join(SUPERVISE)} sh -c \'"$@" | cat\' sh "$@"'
    supervised = "bash", "-c", f"export SUPERVISOR=$$; {shells}", "bash"
    done = script(tmp_path, text, prefix=supervised)
    assert "stopped by a signal" in the_message(done, 75)
    assert script(tmp_path, text, ranks=2).stdout == "-300.0\n"


def test_a_script_that_breaks_and_never_closes_is_saved_at_its_end(tmp_path):
    """That save starts threads, so this fails if Python drops the private hook that allows it."""
    text = """
worker = wrapped("ps-sync")
for batch in worker.resumable(range(300), "model"):
    worker.step({"w": np.ones(2)})
    if batch >= 4:
        break
"""
    done = script(tmp_path, text, ranks=2)
    assert (done.returncode, done.stderr) == (0, "")
    assert strict_json(tmp_path / "model" / "manifest.json")["training"]["samples"] == 5


def test_servers_serve_later_wrappers_and_those_beside_the_first(tmp_path):
    text = """
import torch, psbench.torch

def trained(wrap):
    torch.manual_seed(0)
    table, top = torch.nn.Embedding(9, 2, sparse=True), torch.nn.Linear(2, 1)
    first = wrap(torch.optim.SGD(table.parameters(), 0.1), table)
    second = wrap(torch.optim.RMSprop(top.parameters(), 0.1), top)
    for step in range(4):
        first.zero_grad(), second.zero_grad()
        top(table(torch.tensor([step, 8]))).square().sum().backward()
        first.step(), second.step()
    for own in (first, second):
        getattr(own, "close", list)()
    return torch.cat([table.weight.ravel(), top.weight.ravel()])

for strategy in ("ps-sync", "allreduce", "hybrid"):
    wrap = lambda *both: psbench.torch.DistributedOptimizer(*both, strategy=strategy)
    torch.testing.assert_close(trained(wrap), trained(lambda own, model: own))
with wrapped("ps-async") as worker:
    worker.step({"rows": (np.array([5]), np.ones((1, 1)))})
    worker.save("model")
    worker.load("model")
    print(round(worker.rows("rows", np.array([5])).item()), end="")
"""
    done = script(tmp_path, text)
    assert (done.returncode, done.stdout, done.stderr) == (0, "-2-2", "")


@pytest.mark.parametrize(
    ("text", "ranks", "cause"),
    [
        ("assert rank != 1\nwrapped('ps-sync')", 3, "rank 1 failed before the training began"),
        (
            "wrapped('allreduce').close()\nrank or wrapped('allreduce')",
            2,
            "rank 1 ended its program",
        ),
        (  # with a core each, they wait in a blocking call
            "worker = wrapped('allreduce', timeout=3)\n"
            "from psbench.cluster.transport import Transport as T\n"
            "if rank: T.start_allreduce = lambda *_: lambda: time.sleep(99)\n"
            "worker.step({'w': np.ones(2)})",
            2,
            "for an allreduce, and rank 1 stopped answering",
        ),
        (  # the others would wait patiently, as for a rank that reads a large file
            "worker = wrapped('allreduce', timeout=1)\n"
            "import psbench.checkpoint.lock as lock\n"
            "lock.held = lambda _: os.kill(os.getpid(), signal.SIGSTOP)\n"
            "worker.save('model')",
            2,
            "rank 0 stopped answering",
        ),
    ],
    ids=["before wrapping", "early exit", "blocking collective", "frozen"],
)
def test_a_script_that_would_hang_ends_with_the_cause(tmp_path, text, ranks, cause):
    done = script(tmp_path, text, ranks)
    assert done.returncode not in (0, 255)
    assert cause in done.stderr


def test_an_exit_in_a_model_file_on_one_rank_ends_all(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, sys, time\nos.environ['PMI_RANK'] == '1' and sys.exit(0)\ntime.sleep(99)"
    )
    done = launch("--model", "mine:task", ranks=2, cwd=tmp_path)
    assert "mine.py, line 2 called sys.exit(0)" in the_message(done, 1)


def test_without_threads_in_mpi_it_saves_and_heeds_signals_all_the_same(tmp_path, unbroken):
    env, fault = {"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "rank or os.kill(os.getpid(), 15)"
    assert "by a signal" in the_message(planted(tmp_path, fault, "--save-every", 40, env=env), 75)
    assert launch(*TRAIN, "--resume", ranks=3, cwd=tmp_path, env=env).returncode == 0
    np.testing.assert_equal(saved_tables(tmp_path / "model"), unbroken)
