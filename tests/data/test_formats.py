"""Parquet, LIBSVM, libffm and Paddle's formats."""

import gzip
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.reading import contents, key, open_table, roles, write_parquet
from psbench.errors import InputError

BIG = "18446744073709551615"
PADDLE_ROWS = [
    (1, [0.5, -2], [[key(0, "007"), key(0, "7")], [key(1, "0")]]),
    (0, [None, None], [[], [key(1, BIG)]]),
    (0, [3, 4], [[key(0, "0")], []]),
]
# For each format: its text, its options, and its rows.
SAMPLES = {
    "libsvm": (
        f"# made up\n+1 qid:72048431380967004 0:1 09:1e-1 {BIG}:2 # a note\n-1\n-1.0 9:1\n",
        {},
        [
            (1, [], [[key(0, "0"), key(0, "9"), key(0, BIG)]]),
            (0, [], [[]]),
            (0, [], [[key(0, "9")]]),
        ],
    ),
    "libffm": (
        "1 10:5:1 2:5:1 10:6:0.5\n0 2:5:1\n",
        {},
        [
            (1, [], [[key(0, "5")], [key(1, "5"), key(1, "6")]]),
            (0, [], [[key(0, "5")], []]),
        ],
    ),
    "slot:id": (
        f"target:0 x:0.5 a:007 x:-2 a:7 label:1\nlabel:0 target:{BIG}\na:0 x:3 x:4 label:0\n",
        {},
        PADDLE_ROWS,
    ),
    "id:slot": (
        f"1:1 0.5:5 -2:5 007:2 7:2 0:3\n0:1 {BIG}:3\n0:1 3:5 4:5 0:2\n",
        {},
        PADDLE_ROWS,
    ),
    "multislot": (
        f"1 1 2 0.5 -2 2 007 7 1 0\n1 0 0 0 1 {BIG}\n1 0 2 3 4 1 0 0\n",
        {"slots": "click, x:float, C1..C2"},
        PADDLE_ROWS,
    ),
}
SAVED_AS = {
    "plain": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").rstrip(),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", "\t\n"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("format", SAMPLES)
def test_sparse_text_is_recognised_and_read(write, format, saved_as):
    text, options, expected = SAMPLES[format]
    table = open_table(write(SAVED_AS[saved_as](text)), **options)
    assert (table.encoding.format, contents(table)) == (format, expected)


def test_a_key_keeps_its_value_and_large_ones_are_noted(write):
    table = open_table(write("1 1:5:-2 0:6:0.5\n0 0:5:4000\n"))
    assert next(table.batches()).values.tolist() == [0.5, -2, 4000]
    assert "4000" in table.notes[0]


def test_a_table_of_clock_times_is_not_libsvm(write):
    assert open_table(write("label\tat\n1\t12:30\n0\t9:15\n")).encoding.format == "tsv"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"1 1:1\n\n0 {2**64}:1\n", {}, "line 3: the index .* 64 bits"),
        ("1 1:1\n0 2:nan\n", {}, "line 2: '2:nan' is not index:value"),
        ("1 1:1\n0 2:1e39\n", {}, "line 2: .* too large"),
        ("1 1:1\n0,1 2:1\n", {}, "line 2: the label is '0,1'"),
        ("1 1:1\n0 2:1\n0 2:1\n1 2:1\n3 2:1\n", {}, "line 5: the label.* is '3'"),
        ("1 1:1\n0 2:1\n2:1 3:1\n", {}, "line 3: the label.* is empty"),
        ("1 1:1\n0 2:1\n", {"dense": "features"}, "drop --dense"),
        ("1 0:1:1\n0 0:2:1\n0 0:2\n", {}, "line 3: '0:2' is not field:index:value"),
        ("label:1 a:1\nlabel:0 a:2\nlabel:0 a\n", {}, "line 3: 'a' is not slot:id"),
        ("label:1 a:1\nlabel:0 label:1 a:2\n", {}, "line 2: the label.* several values"),
        ("label:1 x:0.5 x:1\nlabel:0 x:2\n", {}, "line 2: slot 'x' is dense and holds 1 values"),
        ("label:1 a:1\nlabel:0 a:2\0\n", {}, "line 2: a field holds a zero byte"),
        ("1:2 3:4\n2:1 4:3\n", {}, "Give --format slot:id or"),
        ("1 1 1 5\n1 0 1 6\n", {}, "--slots"),
        ("1 1 1 5\n1 0 2 6\n", {"slots": "y,a"}, "line 2: slot 2 starts with '2'"),
        ("1 1 1 5\n1 0\n", {"slots": "y,a"}, "line 2: it holds 1 slots"),
        ("1 1 1 0.5\n", {"slots": "y,a"}, "line 1: .* lacks a:float"),
        ("1 1 1 5\n", {"slots": "y,a:13"}, "--slots has 'a:13'"),
    ],
)
def test_broken_sparse_text_is_refused_with_its_line(write, text, options, message):
    with pytest.raises(InputError, match=message):
        list(open_table(write(text), **options).batches())


def test_a_test_file_keeps_the_slots_of_training(write):
    train = open_table(write("label:1 a:5 c:5\nlabel:0 c:6\n", "train"))
    test = open_table(write("label:0 b:1 c:5\n"), like=train)
    assert contents(test) == [(0, [], [[], [key(1, "5")]])]
    assert test.notes == ["slots that training did not have are left out: b"]


def test_parquet_keeps_ids_as_text_and_lists_as_bags(tmp_path, write):
    select = f"""
        FROM (VALUES
            ('p', true, [0.5, -2], ['007', NULL, '7'], 0::UBIGINT, {{'a': 1}}),
            ('q', false, NULL, NULL, {BIG}, NULL),
            ('r', false, [3, 4], [' 0'], NULL, NULL)
        ) AS rows(id, label, x, "a'); --", b, nested)
    """
    write(b"not this one", "t1.parquet")
    table = open_table(write_parquet(tmp_path / "t[1].parquet", select))
    assert contents(table) == PADDLE_ROWS
    assert "'nested' is left out" in table.notes[0]
    with pytest.raises(InputError, match="held lists in training"):
        open_table(write("id,label,x,a'); --,b,nested\np,true,1,[7],0,\n"), like=table)


def test_parquet_text_is_categorical_and_a_bad_row_is_named(tmp_path):
    select = "SELECT i % 2 AS y, (i % 3)::VARCHAR AS code, i % 3 / 2 AS x FROM range(9) AS t(i)"
    write_parquet(tmp_path / "a", select)
    assert roles(open_table(tmp_path)) == ["label", "categorical", "dense"]
    write_parquet(tmp_path / "b", select.replace("i % 2", "i % 3"))
    assert open_table(tmp_path, max_rows=11).rows == 11
    with pytest.raises(InputError, match=r"b, row 3: the label.* is '2'"):
        open_table(tmp_path)
    write_parquet(tmp_path / "b", "SELECT 1 AS y, 'a' || chr(0) AS code, 2 AS x")
    with pytest.raises(InputError, match="b, row 1: a field holds a zero byte"):
        open_table(tmp_path)
    write_parquet(tmp_path / "b", "SELECT 1 AS y, 2 AS x, '3' AS code")
    with pytest.raises(InputError, match="b has other columns"):
        open_table(tmp_path)


INDICES = st.integers(0, 2**64 - 1)
FEATURES = st.tuples(st.integers(0, 2), INDICES, st.floats(-1e30, 1e30))


@given(
    rows=st.lists(st.lists(FEATURES, max_size=5), max_size=9),
    form=st.sampled_from(["{!r}", "{:.3f}", "{:+E}", "{:.20f}"]),
    space=st.sampled_from([" ", "\t", "  ", "\xa0"]),
    block=st.integers(1, 300),
)
def test_libffm_is_read_as_python_reads_it(tmp_path_factory, rows, form, space, block):
    rows, path = (
        [[(0, 1, 0.5), (1, 1, 1), (2, 1, 1)], [], *rows],
        tmp_path_factory.mktemp("t") / "t",
    )
    words = [[f"{f}:{i}:{form.format(v)}" for f, i, v in row] for row in rows]
    path.write_text("\n".join(space.join([str(at % 2), *own]) for at, own in enumerate(words)))
    with mock.patch("psbench.data.text._BLOCK_CHARACTERS", block):
        table = open_table(path, format="libffm")
    expected = [[[key(s, str(i)) for f, i, _ in row if f == s] for s in range(3)] for row in rows]
    assert [row[2] for row in contents(table)] == expected
    weights = [float(form.format(v)) for row in rows for _, _, v in sorted(row, key=lambda e: e[0])]
    found = np.concatenate([batch.values for batch in table.batches()])
    np.testing.assert_array_equal(found, np.float32(weights))
