"""A source's rows in binary and in file order, converted once and then found in the cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from psbench.data.cache import cached
from psbench.data.columns import Column
from psbench.data.encoding import Encoding
from psbench.data.source import Source
from psbench.data.store import StoredRows, write_rows
from psbench.data.table import open_table


@dataclass(frozen=True, kw_only=True)
class Converted:
    rows: StoredRows  # dense values are raw, and NaN where missing
    encoding: Encoding  # without a scaling
    columns: list[Column]
    positive_label: str
    notes: list[str]


@contextmanager
def converted(
    source: Source, cache_dir: str | None, like: Encoding | None = None
) -> Iterator[Converted]:
    def write(folder: Path) -> None:
        table = open_table(source, like)
        write_rows(folder / "rows", table.batches(), lasting=True)
        facts = {
            "encoding": asdict(table.encoding),
            "columns": [asdict(column) for column in table.columns],
            "positive_label": (*table.positive_texts, table.classes[1])[0],
            "notes": table.notes,
        }
        (folder / "facts.json").write_text(json.dumps(facts))

    kind = "test" if like else "rows"
    with cached(cache_dir, kind, [source], like and asdict(like), write) as folder:
        facts = json.loads((folder / "facts.json").read_text())
        yield Converted(
            rows=StoredRows(folder / "rows"),
            encoding=Encoding(**facts["encoding"]),
            columns=[Column(**column) for column in facts["columns"]],
            positive_label=facts["positive_label"],
            notes=facts["notes"],
        )
