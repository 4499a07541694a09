"""Passes over a whole text table, in DuckDB.

The SQL names columns by position (`f0`, `f1`, ...), and a user's text is only ever a parameter.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np

from psbench.data.batch import Batch
from psbench.data.fields import is_number, kind_patterns
from psbench.data.keys import hash_fields
from psbench.data.layout import Layout, is_gzip
from psbench.errors import InputError
from psbench_kernels import Array

_FIELDS_PER_BATCH = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Profile:
    rows: int
    short_rows: int
    labels: dict[str, int]  # rows by the label's text
    kinds: dict[int, dict[str, int]]  # for each column asked about, rows by kind of field

    @property
    def notes(self) -> list[str]:
        count = "1 row is" if self.short_rows == 1 else f"{self.short_rows} rows are"
        return [f"{count} short: read as ending in empty fields"] if self.short_rows else []


def profile(layout: Layout, label: int | None, columns: list[int]) -> Profile:
    """Count rows, labels and kinds of field, and refuse rows that do not fit the table."""
    patterns = kind_patterns(layout.decimal_mark)
    histograms = "".join(f", histogram({_kind(column, patterns)})" for column in columns)
    select = (
        "SELECT count(*), count_if(short), bool_or(long), bool_or(multiline), "
        f"histogram({_label(label)}){histograms} FROM rows"
    )
    with _query(layout, select) as result:
        [(rows, short_rows, long, multiline, labels, *kinds)] = result.fetchall()
    if multiline:
        layout.check_quotes()
    if long:
        width = len(layout.names)
        where, row = layout.find(lambda row: len(row) > layout.most_fields or any(row[width:]))
        raise InputError(
            f"{where}: {len(row)} fields, but the table has {width} columns. Remove the extra "
            f"fields, or quote any field that holds {layout.separator!r}."
        )
    return Profile(
        rows=rows,
        short_rows=short_rows,
        labels=labels,
        kinds=dict(zip(columns, kinds, strict=True)),
    )


def is_unique(layout: Layout, column: int) -> bool:
    with _query(layout, f"SELECT count(DISTINCT f{column}) = count(*) FROM rows") as result:
        return result.fetchall()[0][0]


def numbers_the_rows(layout: Layout, column: int) -> bool:
    shifts = f"SELECT try_cast(f{column} AS DOUBLE) - row_number() OVER () AS shift FROM rows"
    select = f"SELECT count(shift) = count(*) AND min(shift) = max(shift) FROM ({shifts})"
    with _query(layout, select) as result:
        return result.fetchall()[0][0]


def read_batches(
    layout: Layout, label: int | None, positives: list[str], dense: list[int], slots: list[int]
) -> Iterator[Batch]:
    # A row's categories leave DuckDB as one string, which NumPy splits and hashes.
    text = "replace(f{}, ',', '.')" if layout.decimal_mark == "," else "f{}"
    number = f"coalesce(try_cast(nullif({text}, '') AS DOUBLE), 'nan'::DOUBLE)"
    numbers = ", ".join(number.format(column) for column in dense)
    texts = "".join(f", f{column}, chr(0)" for column in slots)
    select = (
        f"SELECT list_contains($positives, {_label(label)}), [{numbers}]::DOUBLE[], "
        f"encode(concat(''{texts})) FROM rows"
    )
    with _query(layout, select, positives=positives) as result:
        while rows := result.fetchmany(max(1, _FIELDS_PER_BATCH // len(layout.names))):
            labels, values, fields = zip(*rows, strict=True)
            keys, offsets = hash_fields(b"".join(fields), len(slots))
            if len(offsets) != len(rows) * len(slots) + 1:
                where, _ = layout.find(lambda row: "\0" in "".join(row))
                raise InputError(f"{where}: a field holds a zero byte. Remove it.")
            yield Batch(
                labels=np.array(labels, np.float32),
                dense=_to_float32(layout, dense, np.array(values, np.float64)),
                keys=keys,
                slots=len(slots),
                offsets=offsets,
            )


def _to_float32(layout: Layout, columns: list[int], values: Array) -> Array:
    largest = float(np.finfo(np.float32).max)
    too_large = (np.abs(values) > largest).any(axis=0)
    if too_large.any():
        at = columns[too_large.argmax()]
        where, row = layout.find(
            lambda row: is_number(row[at]) and abs(float(row[at].replace(",", "."))) > largest
        )
        raise InputError(
            f"{where}: {layout.describe(at)} holds {row[at]}, which is too large for a 32-bit "
            "float. Rescale the column, or leave the field empty."
        )
    return values.astype(np.float32)


def _label(column: int | None) -> str:
    return "''" if column is None else f"f{column}"


def _kind(column: int, patterns: dict[str, str]) -> str:
    """`fields.kind_of` in SQL."""
    cases = " ".join(
        f"WHEN regexp_full_match(lower(f{column}), {duckdb.ConstantExpression(pattern)}) "
        f"THEN '{kind}'"
        for kind, pattern in patterns.items()
    )
    # The commonest fields are settled first, without a pattern.
    empty = f"WHEN f{column} = '' THEN 'missing'"
    small = f"WHEN f{column} = try_cast(f{column} AS INTEGER)::VARCHAR THEN 'number'"
    return f"CASE {empty} {small} {cases} ELSE 'word' END"


@contextmanager
def _query(layout: Layout, select: str, **parameters: Any) -> Iterator[duckdb.DuckDBPyConnection]:
    """Run `select` over `rows`: the trimmed fields of every row that is not empty."""
    width = len(layout.names)
    raw = [f"raw{at}" for at in range(layout.most_fields + 1)]  # A spare one shows long rows.
    untabbed = "{}" if layout.separator == "\t" else "replace({}, chr(9), ' ')"
    fields = [f"coalesce(trim({untabbed.format(raw[at])}), '') AS f{at}" for at in range(width)]
    kept = f"raw{min(1, width - 1)} IS NOT NULL" if layout.keeps_empty_rows else "false"
    # Not strict, to take mixed line ends. Only padding is NULL, as no field equals `nullstr`.
    rows = f"""
        SELECT {", ".join(fields)},
            raw{width - 1} IS NULL AS short,
            {raw[-1]} IS NOT NULL OR trim(concat({", ".join(raw[width:])})) <> '' AS long,
            contains(line, chr(10)) OR contains(line, chr(13)) AS multiline
        FROM (
            SELECT *, concat({", ".join(raw)}) AS line
            FROM read_csv(
                $path, auto_detect = false, header = false, columns = $columns, skip = $skip,
                delim = $separator, quote = '"', escape = '"', comment = '', nullstr = chr(1),
                compression = $compression, null_padding = true, strict_mode = false,
                parallel = $parallel
            )
        )
        WHERE regexp_matches(line, '[^\\s\\pZ]') OR {kept}
    """
    with (
        layout.path.open("rb") as file,
        tempfile.TemporaryDirectory(prefix="psbench-") as spill,
        duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": "1GB",
                "temp_directory": spill,
            }
        ) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        parameters |= {
            "path": f"/dev/fd/{file.fileno()}",  # DuckDB would take a name for a glob or a URL.
            "columns": dict.fromkeys(raw, "VARCHAR"),
            # Padding rules out threads where a quoted field may hold a line break.
            "parallel": layout.format == "criteo",
            "skip": layout.skipped_rows,
            "separator": layout.separator,
            "compression": "gzip" if is_gzip(layout.path) else "none",
        }
        try:
            yield connection.execute(f"WITH rows AS ({rows}) {select}", parameters)
        except duckdb.Error as error:
            layout.check_quotes()  # It also explains a wrong encoding and a damaged gzip file.
            cause = str(error).splitlines()[0]
            if "quoted new lines" in str(error):
                cause = "a field holds a line break, which Criteo's layout does not. Remove it."
            raise InputError(f"Cannot read {layout.path}: {cause}") from error
