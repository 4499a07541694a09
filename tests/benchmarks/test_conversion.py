"""Converting Criteo text into the cache, beside pandas reading it, and beside other formats."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd

from benchmarks.criteo import FEW_ROWS, write_criteo
from helpers import spread
from psbench.data.dataset import Dataset
from psbench.data.prepare import prepared
from psbench.data.source import DataOptions

ROWS, ROUNDS = 1_000_000, 3

# A process of its own, whose peak memory is that of one conversion.
CONVERT = """
import re, sys
from psbench.data.source import DataOptions
from psbench.data.prepare import prepared
with prepared(DataOptions(data=sys.argv[1], cache_dir=sys.argv[2])):
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_conversion_beside_pandas(benchmark, tmp_path, capsys):
    small = write_criteo(tmp_path / "small.tsv", FEW_ROWS)
    large, cache = write_criteo(tmp_path / "large.tsv", ROWS), tmp_path / "cache"
    pandas_times_s, small_times_s, cpu_s = [], [], {"pandas": [], small: [], large: []}

    def convert(path):
        """All that a first run waits for: checking, converting, shuffling and syncing."""
        started_cpu_s = time.process_time()
        with prepared(DataOptions(data=str(path), cache_dir=str(cache))) as folder:
            dataset = Dataset.open(folder)
        cpu_s[path].append(time.process_time() - started_cpu_s)
        return len(dataset.train) + len(dataset.test)

    def others_first():
        """They take their turn just before each round, so that noise meets all alike."""
        shutil.rmtree(cache)
        started, started_cpu_s = time.perf_counter(), time.process_time()
        assert len(pd.read_csv(large, sep="\t", header=None)) == ROWS
        pandas_times_s.append(time.perf_counter() - started)
        cpu_s["pandas"].append(time.process_time() - started_cpu_s)
        started = time.perf_counter()
        convert(small)
        small_times_s.append(time.perf_counter() - started)
        return (large,), {}

    def peak_mib(path):
        shutil.rmtree(cache)
        command = [sys.executable, "-c", CONVERT, path, cache]
        return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1024

    convert(small)  # compiles
    assert benchmark.pedantic(convert, setup=others_first, rounds=ROUNDS) == ROWS
    ours_s, pandas_s = benchmark.stats["median"], np.median(pandas_times_s)
    small_mib, large_mib = peak_mib(small), peak_mib(large)
    shutil.rmtree(tmp_path)
    ratios = {
        "times_pandas": pandas_s / ours_s,
        "share_of_cpu": np.median(cpu_s[large]) / np.median(cpu_s["pandas"]),
        "time_growth": ours_s / np.median(small_times_s),
        "memory_growth": large_mib / small_mib,
    }
    benchmark.extra_info.update(ratios)
    with capsys.disabled():
        print(
            f"\nconverting {ROWS:,} Criteo rows: {ratios['times_pandas']:.2f} times as fast as "
            f"pandas reads them ({ours_s:.1f} s against {pandas_s:.1f} s), "
            f"with {ratios['share_of_cpu']:.2f} of its CPU time\n"
            f"ten times the rows: {ratios['time_growth']:.1f} times the time, "
            f"{ratios['memory_growth']:.2f} times the memory ({large_mib:.0f} MiB)"
        )


LINES = {
    "csv": lambda y, ids: ",".join([y, *ids]),
    "libsvm": lambda y, ids: " ".join([y, *(f"{own}:1" for own in ids)]),
    "libffm": lambda y, ids: " ".join([y, *(f"{at}:{own}:1" for at, own in enumerate(ids))]),
    "slot:id": lambda y, ids: " ".join([f"click:{y}", *(f"{n}:{i}" for n, i in enumerate(ids))]),
    "multislot": lambda y, ids: " ".join(f"1 {own}" for own in (y, *ids)),
}
OPTIONS = {"csv": {"label": "1", "categorical": "2..27"}, "multislot": {"slots": "y,C1..C26"}}


def test_sparse_text_beside_csv(tmp_path, capsys):
    """Every file holds the same 26 ids a row."""
    rng, cache = np.random.default_rng(0), tmp_path / "cache"
    labels, ids = rng.integers(2, size=3 * FEW_ROWS), rng.zipf(1.1, (3 * FEW_ROWS, 26))
    rows = list(zip(map(str, labels), (ids * 2654435761 % 2**24).astype(str).tolist(), strict=True))
    for name, line in LINES.items():
        (tmp_path / name).write_text("".join(line(*row) + "\n" for row in rows))
    times_s = {name: [] for name in LINES}
    for _ in range(1 + ROUNDS):  # the first compiles
        for name, own in times_s.items():
            options = DataOptions(data=tmp_path / name, cache_dir=cache, **OPTIONS.get(name, {}))
            started = time.perf_counter()
            with prepared(options) as folder:
                own.append(time.perf_counter() - started)
                dataset = Dataset.open(folder)
            assert len(dataset.train.keys) + len(dataset.test.keys) == ids.size
            shutil.rmtree(cache)
    with capsys.disabled():
        print(f"\ncsv: {ids.size / np.median(times_s['csv'][1:]) / 1e6:.1f} million keys/s")
        for name, own in times_s.items():
            print(f"{name}: {spread(np.divide(times_s['csv'], own)[1:])} of that")
