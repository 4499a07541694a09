"""A table of 50 million rows of width 8 with AdaGrad: its peak memory, and its time per key.

The targets are 1.5 times the bytes of keys, weights and state, and twice the time per key at 5
million rows. It needs about 5 GB.
"""

import time

import numpy as np
import pytest

from psbench import machine
from psbench.tables.optimizers import Optimizer, Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench.tables.store import Reader
from psbench_kernels.hashing import mix

SMALL, LARGE, BATCH, STEPS = 5_000_000, 50_000_000, 25_000, 200
SPEC = TableSpec(name="rows", sparse=True, width=8, optimizer=Optimizer(name="adagrad", lr=0.5))
BYTES_A_ROW = 8 + 4 * SPEC.row_width
GRADS = np.ones((BATCH, SPEC.width), np.float32)


def step(reader, ids):
    """Pull and update these ids' rows; returns the seconds that took."""
    keys, started = mix(ids.astype(np.uint64)), time.perf_counter()
    reader.read(keys, create=True)
    reader.update(GRADS, 1.0, Step(1))
    return time.perf_counter() - started


def filled(backend, rows):
    """A table's reader, its peak bytes, and the seconds a new key, growth included."""
    machine.reset_peak_memory()
    before_bytes = machine.peak_memory_bytes()
    table = SparseTable(SPEC, backend)
    reader = Reader(table, backend)
    filling_s = sum(step(reader, np.arange(at, at + BATCH)) for at in range(0, rows, BATCH))
    assert len(table) == rows
    return reader, machine.peak_memory_bytes() - before_bytes, filling_s / rows


def known_key_s(*readers):
    """The tables take turns. Each step takes other rows, spread at random over the whole table."""
    order = np.random.default_rng(0).permutation(STEPS * BATCH).reshape(STEPS, BATCH)
    spreads = {reader: len(reader.table) // order.size for reader in readers}
    times_s = [[step(reader, ids * spread) for reader, spread in spreads.items()] for ids in order]
    for reader, spread in spreads.items():
        twice = reader.read(mix((order[0] * spread).astype(np.uint64)), create=False)
        np.testing.assert_allclose(twice, -0.5 * (1 + 0.5**0.5), rtol=1e-6)
    return np.median(times_s, axis=0) / BATCH


def test_a_large_table_beside_a_small_one(backend, capsys):
    if machine.free_memory_bytes() < 1.5 * LARGE * BYTES_A_ROW:
        pytest.skip("too little free memory")
    step(Reader(SparseTable(SPEC, backend), backend), np.arange(BATCH))  # compiles
    small, _, small_new_s = filled(backend, SMALL)
    large, peak_bytes, large_new_s = filled(backend, LARGE)
    times_s = {"new": (small_new_s, large_new_s), "known": known_key_s(small, large)}
    assert peak_bytes < 1.5 * LARGE * BYTES_A_ROW
    with capsys.disabled():
        print(
            f"\n{LARGE:,} rows: peak {peak_bytes / 1e9:.2f} GB, "
            f"{peak_bytes / (LARGE * BYTES_A_ROW):.2f} times keys, weights and state"
        )
        for kind, (small_s, large_s) in times_s.items():
            print(
                f"a {kind} key: {large_s * 1e9:.0f} ns, "
                f"{large_s / small_s:.2f} times that at {SMALL:,} rows"
            )
