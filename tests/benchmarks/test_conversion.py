"""Converting Criteo text into the cache, beside pandas merely reading it."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd

from psbench.data.dataset import Dataset
from psbench.data.prepare import prepared
from psbench.data.source import DataOptions

FEW_ROWS, ROWS, ROUNDS = 100_000, 1_000_000, 3

# A process of its own, whose peak memory is that of one conversion.
CONVERT = """
import re, sys
from psbench.data.source import DataOptions
from psbench.data.prepare import prepared
with prepared(DataOptions(data=sys.argv[1], cache_dir=sys.argv[2])):
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_criteo(path, rows):
    """Counts with a long tail, Zipfian ids from 10 to 10 million a slot, and empty fields."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(rows // FEW_ROWS):
            columns = [map(str, (rng.random(FEW_ROWS) < 0.25).astype(int).tolist())]
            for at in range(39):
                if at < 13:
                    values, form = rng.lognormal(2, 2, FEW_ROWS).astype(int) - 1, "d"
                else:
                    ids = rng.zipf(1.1, FEW_ROWS) % 10 ** (1 + at % 7)
                    values, form = (ids + at) * 2654435761 % 2**32, "08x"
                values[rng.random(FEW_ROWS) < at % 3 / 10] = -2
                columns.append([format(x, form) if x != -2 else "" for x in values.tolist()])
            file.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    return path


def test_conversion_beside_pandas(benchmark, tmp_path, capsys):
    small = write_criteo(tmp_path / "small.tsv", FEW_ROWS)
    large, cache = write_criteo(tmp_path / "large.tsv", ROWS), tmp_path / "cache"
    pandas_times_s, small_times_s = [], []

    def convert(path):
        """All that a first run waits for: checking, converting, shuffling and syncing."""
        with prepared(DataOptions(data=str(path), cache_dir=str(cache))) as folder:
            dataset = Dataset.open(folder)
        return len(dataset.train) + len(dataset.test)

    def others_first():
        """They take their turn just before each round, so that noise meets all alike."""
        shutil.rmtree(cache)
        started = time.perf_counter()
        assert len(pd.read_csv(large, sep="\t", header=None)) == ROWS
        pandas_times_s.append(time.perf_counter() - started)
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
        "time_growth": ours_s / np.median(small_times_s),
        "memory_growth": large_mib / small_mib,
    }
    benchmark.extra_info.update(ratios)
    with capsys.disabled():
        print(
            f"\nconverting {ROWS:,} Criteo rows: {ratios['times_pandas']:.2f} times as fast as "
            f"pandas reads them ({ours_s:.1f} s against {pandas_s:.1f} s)\n"
            f"ten times the rows: {ratios['time_growth']:.1f} times the time, "
            f"{ratios['memory_growth']:.2f} times the memory ({large_mib:.0f} MiB)"
        )
