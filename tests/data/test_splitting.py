"""From files to rows: quotes, separators, parts and folders, and the limits on a row."""

import csv
import gzip
import io
from contextlib import closing
from unittest import mock

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from data.reading import contents, key, open_table, roles
from psbench.data.conversion import converted, read_as_trained
from psbench.data.source import Source
from psbench.data.splitting import Shape, Splitter
from psbench.errors import InputError


def split(path, separator, width):
    """Each row's line and fields."""
    rows = []
    with closing(Splitter(path, separator)) as splitter:
        while cells := splitter.cells(Shape(width, width, keeps_empty_rows=True), 3):
            fields = np.array(cells.data.decode().split("\0")[:-1], object).reshape(-1, width)
            rows += zip(cells.lines.tolist(), fields.tolist(), strict=True)
    return rows


def predicted_on(path, table):
    stored = []
    read_as_trained(Source.at(path), stored.extend, table.encoding, labelled=False)
    return [row[1:] for row in contents(mock.Mock(batches=lambda: stored))]


def joined(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@settings(max_examples=100)
@given(
    rows=st.lists(st.tuples(st.integers(0, 1), *[st.text('ab,\t"é \n', max_size=9)] * 2)),
    separator=st.sampled_from(",\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.integers(1, 99),
)
def test_rows_are_split_as_by_python(tmp_path_factory, rows, separator, quoting, block):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "split.csv"
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
    path.write_text(text.getvalue())
    reader = csv.reader(io.StringIO(text.getvalue()), delimiter=separator, skipinitialspace=True)
    expected = [(reader.line_num - "".join(row).count("\n"), row) for row in reader]
    with mock.patch("psbench.data.text._BLOCK_CHARACTERS", block):
        assert split(path, separator, 3) == expected


@pytest.mark.parametrize("labels", [(0, 1), ("ham", "spam")])
@pytest.mark.parametrize("separator", ["\t", ",", "::"])
@pytest.mark.parametrize(
    "strays",
    [
        {100: '"Best lamp', 400: 'lamp 12"'},
        {1200: '"Best lamp', 1205: 'lamp 12"'},
        {3: '"'},
        {7: '"Best', 8: '"Good', 900: 'a 12" lamp'},
    ],
)
def test_stray_quotes_swallow_no_rows(write, monkeypatch, strays, separator, labels):
    monkeypatch.setattr("psbench.data.text._BLOCK_CHARACTERS", 999)
    titles = [strays.get(at, f"lamp {at % 17}") for at in range(1300)]
    rows = [(labels[at % 3 == 0], title, f"s{at}") for at, title in enumerate(titles)]
    table = open_table(write(joined([("label", "title", "shop"), *rows], separator)))
    assert [row[2][0] for row in contents(table)] == [[key(0, title)] for title in titles]
    [note] = table.notes
    assert note.startswith("stray quotes")
    assert note.endswith(f"line {min(strays) + 2}")


@pytest.mark.parametrize(
    "text", ['1\t"a\tb"\n0\tc\td\n', '1\t"a\tb\n0\tc\td"\n', '1\tp\tq\n0\tc\t"d\n']
)
def test_few_tabs_are_evidence_enough(write, text):
    expected = [line.split("\t") for line in text.splitlines()]
    assert [fields for _, fields in split(write(text), "\t", 3)] == expected


@pytest.mark.parametrize(
    ("separator", "cell"),
    [
        (",", "Price:\n1,000 dollars"),
        (",", "Verse" + "\nOh, yes" * 9),
        ("\t", "def f():" + "\n\tpass" * 9),
    ],
)
def test_a_quoted_field_whose_lines_only_resemble_rows_stays_whole(write, separator, cell):
    table = open_table(write(joined([("label", "text"), (1, f'"{cell}"'), (0, "b")], separator)))
    assert [row[2] for row in contents(table)] == [[[key(0, cell)]], [[key(0, "b")]]]
    assert "line breaks" in table.notes[0]


def test_movielens_needs_no_flag_unless_its_rows_say_otherwise(write):
    rows = [(1 + n // 5, n * 7 % 9, 1 + n * 3 % 5, 978_000_000 + n * n) for n in range(30)]
    table = open_table(path := write(joined(rows, "::")))
    assert roles(table) == ["categorical", "categorical", "label", "time"]
    assert [row[0] for row in contents(table)] == [row[2] for row in rows]
    assert predicted_on(path, table) == [row[1:] for row in contents(table)]
    with pytest.raises(InputError, match="Give --label"):
        open_table(write(joined([*rows, (1, 2, 350, 4)], "::")))
    assert open_table(write("1,fe80::1\n0,::2\n"), label="1").encoding.separator == ","


@pytest.mark.parametrize(
    "line",
    [
        "1 |user u1 u2 |item i1:0.5",
        "-1 2.0 'tag|f height:1.5 red",
        "0 | 1:0.5 7:2",
        "1 | red big",
        "|a x |b y",
        "__label__good fine, thanks",
    ],
)
def test_text_that_would_pass_for_a_table_is_refused_by_name(write, line):
    with pytest.raises(InputError, match="fastText" if "__" in line else "Vowpal Wabbit"):
        open_table(write(f"{line}\n" * 3), label="1")


@pytest.mark.parametrize(
    "text",
    [
        "1|New York|2020-01-01 12:30\n0|Los Angeles|2020-01-02 12:30\n",
        "1 | New York | a b\n0 | Los Angeles | c d\n",
        "y | city\n1 | New York\n0 | Los Angeles\n",
        "1,a |b c\n0,d |e f\n",
    ],
)
def test_a_table_with_bars_is_still_a_table(write, text):
    assert open_table(write(text), label="1").rows == 2


@pytest.mark.parametrize(
    ("header", "row", "names"),
    [
        ("id,label,x", "r{n},{m},{y},{x}", ["", "id", "label", "x"]),
        ("id,label,x", "r{n},{y},{m},{x}", ["id", "label", "x", ""]),
        ("x,label", "{x},{y},{m}", ["x", "label", ""]),
        ("id,label,x", "r{n},{y},{y},{x}", None),
        ("id,label,x", "r{n},{m},{m},{x}", None),
    ],
)
def test_the_label_shows_which_name_a_header_lacks(write, header, row, names):
    rows = [row.format(n=n, m=n % 5, y=n % 2, x=n % 3 / 2) for n in range(20)]
    path = write("\n".join([header, *rows]))
    if names:
        assert (table := open_table(path)).encoding.names == names
        assert predicted_on(path, table) == [row[1:] for row in contents(table)]
    else:
        with pytest.raises(InputError, match="Add the missing name"):
            open_table(path)


@pytest.mark.parametrize("empty", ["{top}", "\n", "\ufeff", gzip.compress(b"", mtime=0)])
@pytest.mark.parametrize(
    ("top", "row"), [("label,a\n", "{},v{}\n"), ("Title\nlabel,a\n", "{},v{}\n"), ("", "{} {}:1\n")]
)
def test_parts_without_rows_change_nothing(write, tmp_path, top, row, empty):
    rows = [row.format(n % 2, n % 7) for n in range(30)]
    whole = open_table(write(top + "".join(rows), "whole"))
    empty = empty.format(top=top + "\n") if isinstance(empty, str) else empty
    for at, text in enumerate([empty, top + rows[0], empty, top + "".join(rows[1:]), empty]):
        write(text, f"part-{at}")
    assert contents(open_table(tmp_path / "part-*")) == contents(whole)
    assert len(predicted_on(tmp_path / "part-*", whole)) == len(rows)


ROWS = """
    SELECT n % 2 AS label, 's' || n % 7 AS shop, ['de', 'a b/é=', NULL][1 + n % 3] AS country,
        n % 5 * 10 AS size FROM range(60) AS rows(n)
"""


@pytest.mark.parametrize("by", ["country, size", "size", "label"])
@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_folders_hold_columns(tmp_path, format, by):
    flat, parts = tmp_path / "flat", tmp_path / "run=1" / "parts"
    parts.parent.mkdir()
    order = f"SELECT * EXCLUDE ({by}), {by} FROM ({ROWS})"
    duckdb.sql(f"COPY ({order}) TO '{flat}' (FORMAT {format})")
    duckdb.sql(f"COPY ({order}) TO '{parts}' (FORMAT {format}, PARTITION_BY ({by}))")
    table, whole = open_table(parts), open_table(flat)
    assert table.encoding.names == whole.encoding.names
    assert sorted(contents(table)) == sorted(contents(whole))
    assert contents(open_table(flat, like=table)) == contents(whole)
    rows = predicted_on(min(parts.iterdir()), table)
    assert rows == [row[1:] for row in contents(table)[: len(rows)]]
    if by != "label":
        assert len(open_table(parts, key_version=2).columns) == 3 - by.count(",")


def test_folders_add_to_files_without_a_header_and_the_cache_sees_them(write, tmp_path):
    for land in ("de", "fr"):
        (tmp_path / "rows" / f"land={land}").mkdir(parents=True)
        write("1,a,5\n0,b,7\n", f"rows/land={land}/0")
    table = open_table(tmp_path / "rows", label="1")
    expected = [row[1:] for row in contents(table)]
    assert expected[3] == ([7], [[key(0, "b")], [key(1, "fr")]])
    assert predicted_on(tmp_path / "rows", table) == expected
    assert predicted_on(write("a,5\nb,7\n", "rows/land=fr/_new"), table) == expected[2:]

    for old, new in (("fr", "it"), ("it", "pl")):
        (tmp_path / "rows" / f"land={old}").rename(tmp_path / "rows" / f"land={new}")
        with converted(Source.at(tmp_path / "rows"), tmp_path / "c", table.encoding) as (_, rows):
            assert rows.read([(3, 4)]).keys[-1] == key(1, new)


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_cell_may_hold_many_thousands_of_ids(write, quote):
    cell = quote + "|".join(f"{n:016x}" for n in range(10_000)) + quote
    table = open_table(write(f"label,history\n0,{cell}\n1,{cell}\n"), split="history")
    assert [len(row[2][0]) for row in contents(table)] == [10_000] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,ab," * 999, "line 1 has over 999 characters"),
        ("y,a\n" + "0,b\n" * 1500 + "1," + "c" * 998, "line 1502 has over 999"),
        ("0 1:1\n" * 1500 + "1" + " 2:1" * 999 + "\n0 1:1\n", "line 1501 has over 999"),
        ('y,a\n0,b\n1,"c\n' + "more\n" * 999 + '"\n', "line 3: a field opens a quote"),
    ],
)
def test_a_row_has_a_longest_size(write, monkeypatch, text, message):
    monkeypatch.setattr("psbench.data.text._BLOCK_CHARACTERS", 99)
    monkeypatch.setattr("psbench.data.splitting._CONTEXT_BYTES", 99)
    for module in ("text", "splitting"):
        monkeypatch.setattr(f"psbench.data.{module}.LONGEST_ROW", 999)
    with pytest.raises(InputError, match=message):
        open_table(write(text))
    assert open_table(write("y,a\n0,b\n1," + "c" * 997, "longest")).rows == 2


def test_a_table_has_a_largest_width(write):
    with pytest.raises(InputError, match="line 1: 100,001 fields"):
        open_table(write("1," * 100_000))


@pytest.mark.parametrize("format", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("row", ["{},v{}\n", "{} {}:1\n"])
def test_compressed_text_is_known_by_its_content_and_read_whole(write, tmp_path, row, format):
    halves = ["".join(row.format(n % 2, n * n) for n in range(at, at + 999)) for at in (0, 999)]
    halves[0] = "label,a\n" * ("," in row) + halves[0]
    for half in halves:  # two streams, as parallel compressors write them
        with xopen(tmp_path / "packed.csv", "at", format=format, threads=0) as file:
            file.write(half)
    plain = write("".join(halves), f"plain.{format}")
    assert contents(open_table(tmp_path / "packed.csv")) == contents(open_table(plain))
    packed = (tmp_path / "packed.csv").read_bytes()
    for broken in (packed[:-20], packed[:30] + bytes(30) + packed[60:]):
        with pytest.raises(InputError, match=r"Cannot read|not UTF-8"):
            open_table(write(broken))
