"""Row sizes and key overlap, for predictions and estimates of memory."""

from collections import Counter
from itertools import pairwise

import numpy as np

from psbench.bench.plan import Entrant, Plan
from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.record import TableFacts
from psbench.tables.backend import cpu_backend
from psbench.tables.sparse import MAX_LOAD
from psbench.tables.spec import TableSpec
from psbench_kernels.hashing import mix

_KEPT_HASHES = 16_384  # counts are exact up to this, and good to about 0.8% beyond
_CHUNK_ROWS, _MOST_ROWS = 16_384, 2**20
_INDEX_ENTRY_BYTES = 16


def table_facts(plan: Plan, entrant: Entrant) -> list[TableFacts]:
    """Nothing for a user's own model, which may find its keys only as it runs."""
    if plan.task:
        return []
    model, rows = plan.model(cpu_backend()), plan.dataset.train
    rows = rows.slice(0, min(len(rows), _MOST_ROWS))
    marks = sorted({2**power for power in range(len(rows).bit_length())} | {len(rows)})
    occurrences, counts = count_keys(model, rows, marks)
    return [
        TableFacts(
            name=spec.name,
            sparse=spec.sparse,
            row_bytes=spec.width * np.dtype(spec.dtype).itemsize,
            held_row_bytes=round(held_row_bytes(spec)),
            keys_per_sample=occurrences[spec.name] / len(rows),
            samples=marks if spec.sparse else [],
            distinct_keys=counts.get(spec.name, []),
        )
        for spec in plan.job(entrant, model, plan.settings.seed).tables
    ]


def held_row_bytes(spec: TableSpec) -> float:
    """With its state and its share of the index. A dense table is one row."""
    value_bytes = np.dtype(spec.dtype).itemsize
    if spec.sparse:
        return spec.row_width * value_bytes + _INDEX_ENTRY_BYTES / MAX_LOAD
    return spec.optimizer.for_dense().row_width(spec.width) * value_bytes


def count_keys(
    model: Model, rows: Batch, marks: list[int]
) -> tuple[Counter[str], dict[str, list[int]]]:
    """By sparse table: all occurrences, and the distinct keys in so many first rows.

    The more keys there are, the smaller their least hashes.
    """
    least = {table.name: np.empty(0, np.uint64) for table in model.tables if table.sparse}
    occurrences, counts = Counter[str](), {name: list[int]() for name in least}
    for first, last in pairwise([0, *marks]):
        for start in range(first, last, _CHUNK_ROWS):
            for name, keys in model.keys(rows.slice(start, min(start + _CHUNK_ROWS, last))).items():
                hashes = mix(keys)
                if len(least[name]) == _KEPT_HASHES:
                    hashes = hashes[hashes < least[name][-1]]
                least[name] = np.union1d(least[name], hashes)[:_KEPT_HASHES]
                occurrences[name] += len(keys)
        for name, kept in least.items():
            exact = len(kept) < _KEPT_HASHES
            counts[name].append(len(kept) if exact else (len(kept) - 1) * 2**64 // int(kept[-1]))
    return occurrences, counts
