"""Reading Parquet, with DuckDB."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from psbench.data.cells import CELLS_PER_BLOCK, Cells, zero_byte
from psbench.data.reader import Reader
from psbench.data.source import Source
from psbench.data.text import sample_of
from psbench.errors import InputError

_LISTS, _NESTED = ("list", "array"), ("struct", "map", "union", "variant")
_FRACTIONS, _TEXTS = ("float", "double", "decimal"), ("varchar", "blob", "uuid", "enum")
_FILE = "read_parquet($path)"


def open_parquet(source: Source, trained: Sequence[str] | None) -> Reader:
    with _opened(sample_of(source.files)) as query:
        names, lists, kinds = _columns(query)
    more = source.partitions(names, trained)
    reader = _Parquet(
        source=source, format="parquet", names=names + more, partitions=more, lists=lists
    )
    for at, (is_list, kind) in enumerate(zip(lists, kinds, strict=True)):
        if kind in _NESTED + _LISTS:
            reader.declared[at] = "ignored", "a nested type"
            reader.notes.append(
                f"column {names[at]!r} is left out: flatten it to make it a feature"
            )
        elif is_list and kind in _FRACTIONS:
            reader.declared[at] = "dense", "lists of fractions"
        elif kind.startswith(("timestamp", "date")) and not is_list and source.options.version > 2:
            reader.declared[at] = "time", "stored as a time"
        elif is_list or kind in _TEXTS:
            reader.declared[at] = "categorical", "lists of ids" if is_list else "stored as text"
    _ = reader.head  # refuses files that have no rows
    return reader


@dataclass(kw_only=True)
class _Parquet(Reader):
    lists: list[bool]  # whether each column of the files holds them

    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        width, more, done = len(self.names), self.from_folders(path), 0
        with _opened(path) as query:
            names, lists, kinds = _columns(query)
            if (names, lists) != (self.names[: len(self.lists)], self.lists):
                raise InputError(
                    f"{path} has other columns than {self.path}. Give every file the same columns "
                    "in the same order, or leave this one out with a pattern."
                )
            [(total,)] = query(f"SELECT count(*) FROM {_FILE}").fetchall()
            result = query(f"SELECT {_selection(lists, kinds)} FROM {_FILE}")
            while done < most_rows and (
                rows := result.fetchmany(min(most_rows - done, CELLS_PER_BLOCK // width + 1))
            ):
                texts, *lengths = zip(*rows, strict=True)
                texts = tuple(text + more for text in texts) if more else texts
                sizes = np.ones((len(rows), width), np.int64)
                sizes[:, np.flatnonzero(lists)] = (
                    np.array(lengths, np.int64).reshape(-1, len(rows)).T
                )
                lines, done = done + 1 + np.arange(len(rows)), done + len(rows)
                if len(broken := lines[sizes.sum(axis=1) != [text.count(0) for text in texts]]):
                    raise zero_byte(f"{path}, row {broken[0]}")
                yield Cells(
                    path=path,
                    lines=lines,
                    width=width,
                    data=b"".join(texts),
                    offsets=np.append(0, sizes.cumsum()),
                    share_read=done / total,
                    unit="row",
                )


def _selection(lists: list[bool], kinds: list[str]) -> str:
    """A row as one string, which Python fetches far faster than its values, and lists' lengths."""
    texts, lengths = [], []
    for at, (is_list, kind) in enumerate(zip(lists, kinds, strict=True), start=1):
        ended = "trim({}), chr(0)" if kind == "varchar" else "{}::VARCHAR, chr(0)"
        if is_list:
            values = f"list_transform(#{at}, lambda x: concat({ended.format('x')}))"
            texts.append(f"array_to_string({values}, '')")
            lengths.append(f"coalesce(len(#{at}), 0)")
        else:
            texts.append(ended.format(f"#{at}"))
    return ", ".join([f"encode(concat({', '.join(texts)}))", *lengths])


def _columns(query: Any) -> tuple[list[str], list[bool], list[str]]:
    """The names, whether each column holds lists, and the type of its values."""
    names, types, *_ = zip(*query(f"SELECT * FROM {_FILE} LIMIT 0").description, strict=True)
    kinds = [kind.children[0][1].id if kind.id in _LISTS else kind.id for kind in types]
    return [name.strip() for name in names], [kind.id in _LISTS for kind in types], kinds


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A function that runs SQL on this file."""
    try:
        with path.open("rb") as file, _database().cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            cursor.execute("SET TimeZone = 'UTC'")  # A time's key is the same on every machine.
            # DuckDB would take a name for a glob or a URL.
            yield lambda sql: cursor.execute(sql, {"path": f"/dev/fd/{file.fileno()}"})
    except (duckdb.Error, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot read {path} as Parquet: {cause}") from error


@cache
def _database() -> Any:
    """It is offline. Our SQL names columns by position; a user's text is only a parameter."""
    offline = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    return duckdb.connect(config={"threads": 1, "enable_external_file_cache": False, **offline})
