"""What psbench understood of a table, counted from the batches that training would get."""

from dataclasses import dataclass

import numpy as np

from psbench.data.columns import Column
from psbench.data.conversion import Converted
from psbench.data.header import SEPARATORS
from psbench.data.source import Source


@dataclass(frozen=True, kw_only=True)
class Summary:
    path: str
    files: int
    format: str
    separator: str | None  # of delimited text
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


def summarise(source: Source, converted: Converted) -> Summary:
    positives = keys = 0
    seen = [np.empty(0, np.uint64)]
    for batch in converted.rows.chunks(0, converted.rows.count):
        positives += int(np.count_nonzero(batch.labels))
        keys += len(batch.keys)
        seen.append(np.unique(batch.keys))
        # Merging only when the new keys outnumber the merged ones keeps the work linear.
        if sum(map(len, seen[1:])) > len(seen[0]):
            seen = [np.unique(np.concatenate(seen))]
    encoding = converted.encoding
    return Summary(
        path=source.name,
        files=len(source.files),
        format=encoding.format,
        separator=SEPARATORS.get(encoding.separator),
        header=encoding.header,
        rows=converted.rows.count,
        positives=positives,
        positive_label=converted.positive_label,
        dense_features=sum(map(encoding.width, encoding.positions("dense"))),
        slots=len(encoding.positions("categorical")),
        keys=keys,
        unique_keys=len(np.unique(np.concatenate(seen))),
        columns=converted.columns,
        notes=converted.notes,
    )
