"""What psbench understood of a table, counted from the batches that training would get."""

from dataclasses import dataclass

import numpy as np

from psbench.data.columns import Column
from psbench.data.layout import SEPARATORS
from psbench.data.table import Table


@dataclass(frozen=True, kw_only=True)
class Summary:
    path: str
    format: str
    separator: str
    header: bool
    rows: int
    positives: int
    positive_label: str
    dense_features: int
    slots: int
    keys: int  # occurrences
    unique_keys: int
    columns: list[Column]
    notes: list[str]


def summarise(table: Table) -> Summary:
    rows = positives = keys = 0
    seen = [np.empty(0, np.uint64)]
    for batch in table.batches():
        rows += len(batch)
        positives += int(np.count_nonzero(batch.labels))
        keys += len(batch.keys)
        seen.append(np.unique(batch.keys))
        # Merging only when the new keys outnumber the merged ones keeps the work linear.
        if sum(map(len, seen[1:])) > len(seen[0]):
            seen = [np.unique(np.concatenate(seen))]
    return Summary(
        path=str(table.layout.path),
        format=table.format,
        separator=SEPARATORS[table.layout.separator],
        header=table.layout.header,
        rows=rows,
        positives=positives,
        positive_label=table.positive_texts[0] if table.positive_texts else table.classes[1],
        dense_features=len(table.positions("dense")),
        slots=len(table.positions("categorical")),
        keys=keys,
        unique_keys=len(np.unique(np.concatenate(seen))),
        columns=table.columns,
        notes=table.notes,
    )
