"""Reading Parquet into cells, with DuckDB.

The SQL names columns by position, and a user's text is only ever a parameter.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from psbench.data.cells import Cells, zero_byte
from psbench.data.layout import HEAD_ROWS, Decision, Layout
from psbench.data.source import Source
from psbench.errors import InputError

_CELLS_PER_BLOCK = 1 << 17
_LISTS, _NESTED = ("list", "array"), ("struct", "map", "union", "variant")
_FRACTIONS, _TEXTS = ("float", "double", "decimal"), ("varchar", "blob", "uuid", "enum")
_FILE = "read_parquet($path)"


def read_layout(source: Source) -> Layout:
    path = source.files[0]
    with _opened(path) as query:
        names, types = _columns(query)
    declared: dict[int, Decision] = {}
    notes = []
    for at, (is_list, kind) in enumerate(types):
        if kind in _NESTED + _LISTS:
            declared[at] = "ignored", "a nested type"
            notes.append(f"column {names[at]!r} is left out: flatten it to make it a feature")
        elif is_list and kind in _FRACTIONS:
            declared[at] = "dense", "lists of fractions"
        elif is_list or kind in _TEXTS:
            declared[at] = "categorical", "lists of ids" if is_list else "stored as text"
    read_file = partial(_read, path, names, [is_list for is_list, _ in types])
    head_rows = min(HEAD_ROWS, source.options.max_rows or HEAD_ROWS)
    firsts = (cells for file in source.files for cells in read_file(file, head_rows))
    if (first := next(firsts, None)) is None:
        raise InputError(f"{path} has no rows.")
    return Layout(
        source=source,
        format="parquet",
        names=names,
        head=first.head(HEAD_ROWS),
        read_file=read_file,
        declared=declared,
        notes=notes,
    )


def _read(
    first_file: Path, names: list[str], lists: list[bool], path: Path, most_rows: int
) -> Iterator[Cells]:
    width, done = len(names), 0
    with _opened(path) as query:
        own_names, types = _columns(query)
        if (own_names, [is_list for is_list, _ in types]) != (names, lists):
            raise InputError(
                f"{path} has other columns than {first_file}. Give every file the same columns in "
                "the same order, or leave this one out with a pattern."
            )
        [(total,)] = query(f"SELECT count(*) FROM {_FILE}").fetchall()
        result = query(f"SELECT {_selection(types)} FROM {_FILE}")
        while done < most_rows and (
            rows := result.fetchmany(min(most_rows - done, _CELLS_PER_BLOCK // width + 1))
        ):
            texts, *lengths = zip(*rows, strict=True)
            sizes = np.ones((len(rows), width), np.int64)
            sizes[:, lists] = np.array(lengths, np.int64).reshape(-1, len(rows)).T
            lines, done = done + 1 + np.arange(len(rows)), done + len(rows)
            for line in lines[sizes.sum(axis=1) != [text.count(0) for text in texts]][:1]:
                raise zero_byte(f"{path}, row {line}")
            yield Cells.of(
                path,
                lines,
                width,
                data=b"".join(texts),
                owners=np.repeat(np.arange(sizes.size), sizes.ravel()),
                share_read=done / total,
                unit="row",
            )


def _selection(types: list[tuple[bool, str]]) -> str:
    """A row as one string, which Python fetches far faster than its values, and lists' lengths."""
    texts, lengths = [], []
    for at, (is_list, kind) in enumerate(types, start=1):
        ended = "trim({}), chr(0)" if kind == "varchar" else "{}::VARCHAR, chr(0)"
        if is_list:
            values = f"list_transform(#{at}, lambda x: concat({ended.format('x')}))"
            texts.append(f"array_to_string({values}, '')")
            lengths.append(f"coalesce(len(#{at}), 0)")
        else:
            texts.append(ended.format(f"#{at}"))
    return ", ".join([f"encode(concat({', '.join(texts)}))", *lengths])


def _columns(query: Any) -> tuple[list[str], list[tuple[bool, str]]]:
    """The names, and for each whether it holds lists and the type of its values."""
    columns = query(f"SELECT * FROM {_FILE} LIMIT 0").description
    types = [
        (True, kind.children[0][1].id) if kind.id in _LISTS else (False, kind.id)
        for _, kind, *_ in columns
    ]
    return [name.strip() for name, *_ in columns], types


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A function that runs SQL on this file."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        with (
            path.open("rb") as file,
            duckdb.connect(config={**offline, "enable_external_file_cache": False}) as connection,
        ):
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET TimeZone = 'UTC'")  # A time's key is the same on every machine.
            # DuckDB would take a name for a glob or a URL.
            yield lambda sql: connection.execute(sql, {"path": f"/dev/fd/{file.fileno()}"})
    except (duckdb.Error, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot read {path} as Parquet: {cause}") from error
