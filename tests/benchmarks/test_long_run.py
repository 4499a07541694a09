"""Long trainings: with ranks that are killed or stopped, and with an eye on memory.

Each test launches its own ranks, and takes five to ten minutes.
"""

import contextlib
import os
import random
import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.criteo import write_criteo
from benchmarks.jobs import has_ended, ranks_of, started
from helpers import saved_tables
from psbench.checkpoint.folder import Manifest

FAULTS, FAILURE_EVERY_S, UNBROKEN_S = 50, 60, 180


def seconds_of(process, log, meanwhile=lambda: None, every_s=1e9):
    began = due = time.monotonic()
    while not has_ended(process, (due := due + every_s) - time.monotonic()):
        meanwhile()
    assert process.returncode == 0, log.read_text()
    return time.monotonic() - began


def test_fifty_kills_and_stops_change_no_weight(tmp_path, capsys):
    """It saves so often that many faults land inside a save. A tenth come during a start."""
    rng, log, done = random.Random(0), tmp_path / "log", Counter()
    flags = "--data", write_criteo(tmp_path / "rows", 100_000), "--strategy", "ps-sync"
    flags += "--global-batch", 512, "--epochs", 40, "--optimizer", "adam", "--width", 8
    flags += "--lr-schedule", "cosine", "--timeout", 3, "--checkpoint"
    seconds_of(started(3, *flags, tmp_path / "unbroken", "--timeout", 300, log=log), log)
    job = started(3, *flags, tmp_path / "broken", "--save-every", "0.1s", log=log, restarts=99)
    for attempt in range(FAULTS):
        sign = "preparing" if attempt % 10 == 5 else "saving"
        while sign not in "".join(log.read_text().split("Restart ")[attempt:]):
            assert not has_ended(job, 0.02), log.read_text()
        time.sleep(rng.uniform(0, 0.3))
        fault = rng.choices([signal.SIGKILL, signal.SIGSTOP], [3, 2])[0]
        os.kill(rng.choice(list(ranks_of(job).values())), fault)
        done[fault.name] += 1
    seconds_of(job, log)
    np.testing.assert_equal(saved_tables(tmp_path / "broken"), saved_tables(tmp_path / "unbroken"))
    assert log.read_text().count("Restart ") == FAULTS
    with capsys.disabled():
        print(f"\nafter {dict(done)}, all weights and optimizer state equal the unbroken run's")


def test_speed_with_a_failure_every_minute(tmp_path, capsys):
    """Both go on from one checkpoint. The unbroken run saves only at its end."""
    log, first = tmp_path / "log", tmp_path / "first"
    flags = "--data", write_criteo(tmp_path / "rows", 5_500_000), "--strategy", "sharded"
    flags += "--resume", "--checkpoint"
    seconds_of(started(2, *flags, first, "--epochs", 1, log=log), log)
    table_bytes = sum(piece.size_bytes for piece in Manifest.read(first).pieces)
    times_s = [int(found) for found in re.findall(r"(\d+) s  [\d,]+ of", log.read_text())]
    epoch_s = (times_s[-2] - times_s[0]) * (len(times_s) - 1) / (len(times_s) - 2)
    more = "--epochs", 1 + round(UNBROKEN_S / epoch_s)
    for name in ("unbroken", "broken"):
        shutil.copytree(first, tmp_path / name)
    os.sync()
    unbroken_s = seconds_of(started(2, *flags, tmp_path / "unbroken", *more, log=log), log)
    job = started(2, *flags, tmp_path / "broken", *more, "--save-every", "5s", log=log, restarts=9)

    def kill():
        with contextlib.suppress(KeyError):  # it is just ending
            os.kill(ranks_of(job)[random.randrange(2)], signal.SIGKILL)

    broken_s = seconds_of(job, log, kill, FAILURE_EVERY_S)
    np.testing.assert_equal(saved_tables(tmp_path / "broken"), saved_tables(tmp_path / "unbroken"))
    with capsys.disabled():
        print(
            f"\n{table_bytes / 1e9:.2f} GB, {log.read_text().count('Restart ')} failures: "
            f"{unbroken_s / broken_s:.2f} of the unbroken speed ({broken_s:.0f} s against "
            f"{unbroken_s:.0f} s)"
        )


def test_memory_over_a_hundred_million_samples(tmp_path, capsys):
    """All keys are seen in the first 80,000 samples. It compares the run's fifths."""
    log, readings = tmp_path / "log", []
    flags = "--data", write_criteo(tmp_path / "rows", 100_000), "--strategy", "ps-async"
    flags += "--samples", 10**8, "--save-every", "5s", "--checkpoint", tmp_path / "model"
    job = started(3, *flags, log=log)

    def read():
        with contextlib.suppress(OSError, TypeError, KeyError):  # it is just starting or ending
            ranks = ranks_of(job)
            texts = [Path(f"/proc/{ranks[rank]}/status").read_text() for rank in range(3)]
            readings.append([int(re.search(r"RssAnon:\s*(\d+)", own)[1]) / 1024 for own in texts])

    seconds_of(job, log, read, 1.7)
    fifths = np.array([np.median(own, axis=0) for own in np.array_split(np.array(readings), 5)])
    with capsys.disabled():
        print(f"\n{log.read_text().count('saving')} saves")
        for rank, mib in enumerate(fifths.T):
            print(f"rank {rank}: {mib.round(1)} MiB, a range of {np.ptp(mib) / mib.min():.1%}")
    assert log.read_text().count("saving") >= 5, "too few saves to show a leak in one"
    assert (fifths[-1] < 1.05 * fifths[1]).all()  # the first fifth still compiles and makes rows
