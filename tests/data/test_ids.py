"""Cells with many ids, ids in several spellings, and columns that share their ids."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import psbench
from data.reading import contents, key, open_table, roles, write_parquet
from helpers import invoke, probabilities, saved_tables
from psbench.errors import InputError

WRITERS = {
    "bar": "|".join,
    "semicolon": "; ".join,
    "comma": ",".join,
    "space": " ".join,
    "json": lambda ids: str(ids).replace("'", '"'),
    "python": str,
    "tuple": lambda ids: str(tuple(ids)),
    "numpy": lambda ids: str(np.array(ids)),
}
WORDS = st.lists(st.text("abé7_", min_size=1, max_size=9), max_size=12)


def table_of(*columns, names=("label", "ids"), separator=","):
    text = io.StringIO()
    rows = [(at % 2, *cells) for at, cells in enumerate(zip(*columns, strict=True))]
    csv.writer(text, delimiter=separator).writerows([names, *rows])
    return text.getvalue()


def bags(table):
    return [row[2] for row in contents(table)]


@pytest.mark.parametrize("writer", WRITERS)
@given(lists=st.lists(WORDS, min_size=1, max_size=4))
def test_a_split_cell_is_a_bag_of_its_ids(tmp_path_factory, writer, lists):
    lists, path = [["a", "b"], *lists], tmp_path_factory.mktemp("split") / "t.csv"
    path.write_text(table_of(map(WRITERS[writer], lists)))
    assert bags(open_table(path, split="ids")) == [[[key(0, i) for i in own]] for own in lists]


def test_a_separator_may_be_part_of_an_id(write):
    table = open_table(write(table_of(["['a, b', 'c']", "[3.0, 17]"])), split="ids")
    assert bags(table) == [[[key(0, "a, b"), key(0, "c")]], [[key(0, "3"), key(0, "17")]]]
    table = open_table(write(table_of(["Sci Fi|Paris, TX", "(none]"])), split="ids")
    assert bags(table) == [[[key(0, "Sci Fi"), key(0, "Paris, TX")]], [[key(0, "(none]")]]]


@pytest.mark.parametrize(
    ("cells", "hinted"),
    [
        (["Action|Comedy", "Drama"], True),
        (["[3, 17]", "[]"], True),
        (["New York", "Paris, TX"], False),
    ],
)
def test_a_note_suggests_splitting(write, cells, hinted):
    notes = open_table(write(table_of(cells))).notes
    assert any("--split 2" in note for note in notes) == hinted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "ids"}, "show no separator. Name it"),
        ({"split": "ids:bar", "dense": "ids"}, "named by --dense and by --split"),
        ({"split": "idz"}, "--split idz names none"),
        ({"share": "ids"}, "two columns or more"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(write, options, message):
    with pytest.raises(InputError, match=message):
        open_table(write(table_of(["1", "5"])), **options)


def test_an_id_has_one_key_however_it_was_written(write, tmp_path):
    same = ["17", "17.0", "17.000", "\u202f17\u3000", "\xa017.0"]
    others = ["17.5", "17.10", "v17.0", "1.7.0", "17.", ".0", "170"]
    path = write(table_of(same + others))
    found = bags(open_table(path, categorical="ids"))
    assert found == [[[key(0, text)]] for text in ["17"] * len(same) + others]
    assert bags(open_table(path, categorical="ids", key_version=1))[1] == [[key(0, "17.0")]]
    european = write(table_of(["-17,0", "2,5"], separator=";"))
    assert bags(open_table(european, categorical="ids"))[0] == [[key(0, "-17")]]
    select = "FROM (VALUES (0, 17::DOUBLE), (1, NULL), (1, 17)) AS t(label, shop_id)"
    assert bags(open_table(write_parquet(tmp_path / "p", select)))[0] == [[key(0, "17")]]


def test_columns_that_share_have_the_same_keys_and_ids(write, tmp_path):
    names = "label", "user", "item", "history"
    path = write(table_of("abab" * 2, "abcd" * 2, ["b|c", "a"] * 4, names=names))
    options = {"split": "history", "share": "history+item"}
    first = [[key(0, "a")], [key(1, "a")], [key(1, "b"), key(1, "c")]]
    assert bags(open_table(path, **options))[0] == first
    data = psbench.Data(path, **options)
    assert data.shape.vocabulary_sizes == [3, 5, 5]
    rows = next(data.batches(6))
    shared = np.repeat(np.arange(18) % 3, np.diff([*rows.offsets, len(rows.keys)])) > 0
    pairs = set(zip(rows.keys[shared], rows.ids[rows.ids > 0][shared], strict=True))
    assert len(pairs) == len(dict(pairs)) == len({id_ for _, id_ in pairs}) == 4


@pytest.mark.parametrize("index", [[7, 3, 5], ["Mazda", "Fiat", "Volvo"]])
def test_a_header_one_name_short_stands_over_row_names(write, index):
    frame = pd.DataFrame({"width": [1.5, 2, 2], "label": [0, 1, 1]}, index)
    table = open_table(write(frame.to_csv(index_label=False)))
    assert roles(table) == ["ignored", "dense", "label"]
    assert "row names" in table.notes[0]
    with pytest.raises(InputError, match="Add the missing name"):
        open_table(write(frame.iloc[[0, 1, 1]].to_csv(index_label=False)))


def shops(write, spelling, name):
    ids = np.random.default_rng(0).permutation(200) % 10
    lines = [f"{shop % 2},{spelling.format(shop)},a|b{shop % 3}" for shop in ids]
    return write("\n".join(["label,shop_id,tags", *lines]), name)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_keeps_its_keys_and_unknown_ids_are_noted(write, tmp_path, capsys, version):
    floats, whole, model = (
        shops(write, "{}.0", "floats"),
        shops(write, "{}", "whole"),
        tmp_path / "m",
    )
    flags = "--strategy", "single", "--model", "logistic", "--threads", 1, "--checkpoint", model
    options = "--key-version", version, "--split", "tags", "--test-data", whole
    invoke("train", *flags, "--data", floats, *options)
    warning = "nearly all ids of 'shop_id'"
    assert (warning in capsys.readouterr().err) == (version == 1)
    invoke("train", "--checkpoint", model, "--resume", "--epochs", 2)
    assert len(saved_tables(model)["rows"][1]) == 10 + 4
    capsys.readouterr()
    for path in (floats, whole):
        invoke("infer", "--checkpoint", model, "--data", path, "--out", path.with_suffix(".csv"))
        assert (warning in capsys.readouterr().err) == (version == 1 and path == whole)
    alike = np.array_equal(*(probabilities(own.with_suffix(".csv")) for own in (floats, whole)))
    assert alike == (version == 2)
