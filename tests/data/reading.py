"""What the tests of data formats share."""

from types import SimpleNamespace

import duckdb
import numpy as np

from psbench.data.conversion import read_table
from psbench.data.source import FileOptions, Source


def write_parquet(path, select):
    duckdb.connect().sql(select).write_parquet(str(path))
    return path


def open_table(path, like=None, **options):
    stored, source = [], Source.at(path, FileOptions(**options))
    table = read_table(source, lambda batches: stored.append([*batches]), like and like.encoding)
    rows = sum(map(len, stored[-1]))
    return SimpleNamespace(**vars(table), batches=lambda: iter(stored[-1]), rows=rows)


def contents(table):
    """Each row as its label, its dense values (None if missing) and its bags."""
    rows = []
    for batch in table.batches():
        assert batch.offsets[0] == 0
        assert len(batch.offsets) == len(batch) * batch.slots + 1
        assert (batch.labels.dtype, batch.dense.dtype) == (np.float32, np.float32)
        assert batch.keys.dtype == np.uint64
        bags = [bag.tolist() for bag in np.split(batch.keys, batch.offsets[1:-1])]
        for row, label in enumerate(batch.labels):
            dense = [None if np.isnan(x) else float(x) for x in batch.dense[row]]
            rows.append((label, dense, bags[row * batch.slots : (row + 1) * batch.slots]))
    return rows


def roles(table):
    return [column.role for column in table.columns]


def key(slot, text):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    data = text.encode()
    state = mix(slot << 32 | len(data))
    for start in range(0, len(data), 8):
        state = mix(state ^ int.from_bytes(data[start : start + 8], "little"))
    return state
