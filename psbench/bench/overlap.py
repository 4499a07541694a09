"""What a prediction needs to know of the model and the data: row sizes, and key overlap."""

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
    return [
        _sparse(spec, model, rows) if spec.sparse else _dense(spec)
        for spec in plan.job(entrant, model, plan.settings.seed).tables
    ]


def _dense(spec: TableSpec) -> TableFacts:
    value_bytes = np.dtype(spec.dtype).itemsize
    return TableFacts(
        name=spec.name,
        sparse=False,
        row_bytes=spec.width * value_bytes,
        held_row_bytes=spec.optimizer.for_dense().row_width(spec.width) * value_bytes,
    )


def _sparse(spec: TableSpec, model: Model, rows: Batch) -> TableFacts:
    """Counts after 1, 2, 4, ... rows. The more keys there are, the smaller their least hashes."""
    marks = sorted({2**power for power in range(len(rows).bit_length())} | {len(rows)})
    least, occurrences, counts = np.empty(0, np.uint64), 0, []
    for first, last in pairwise([0, *marks]):
        for start in range(first, last, _CHUNK_ROWS):
            keys = model.keys(rows.slice(start, min(start + _CHUNK_ROWS, last)))[spec.name]
            hashes, occurrences = mix(keys), occurrences + len(keys)
            if len(least) == _KEPT_HASHES:
                hashes = hashes[hashes < least[-1]]
            least = np.union1d(least, hashes)[:_KEPT_HASHES]
        exact = len(least) < _KEPT_HASHES
        counts.append(len(least) if exact else (len(least) - 1) * 2**64 // int(least[-1]))
    value_bytes = np.dtype(spec.dtype).itemsize
    return TableFacts(
        name=spec.name,
        sparse=True,
        row_bytes=spec.width * value_bytes,
        held_row_bytes=round(spec.row_width * value_bytes + _INDEX_ENTRY_BYTES / MAX_LOAD),
        keys_per_sample=occurrences / len(rows),
        samples=marks,
        distinct_keys=counts,
    )
