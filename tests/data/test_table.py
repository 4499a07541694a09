import csv
import gzip
import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.reading import contents, key, open_table, roles
from psbench.errors import InputError

CLEAN = "price,city,label\n1.5,Paris,1\n,Rome,0\n-3,,0\n20,Paris,1\n"
# Longer than the rows that are read to find the layout.
LONG = "x,city,label\n" + "".join(f"{i % 7},c{i % 3},{i % 2}\n" for i in range(1500))


def criteo_rows():
    rng = random.Random(0)
    return [
        [str(row % 2), *(str(rng.randrange(-1, 99)) for _ in range(13)), "09929967"]
        + [f"{rng.getrandbits(32):08x}" for _ in range(23)]
        + (["", ""] if row % 3 else ["12345678", "12345e78"])
        for row in range(6)
    ]


def test_keys_never_change(write):
    table = open_table(write("label,a,b\n1,a,a\n0,68fd1e64,Zürich Hauptbahnhof\n"))
    assert next(table.batches()).keys.tolist() == [
        0x5DBBFF6B1A8295B9,
        0xF6689A484F0CDEB8,
        0xB9FECB496E8C146F,
        0xE8F53688EE598C42,
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2).rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", "::"),
        CLEAN.replace(",", "\x01"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n") + "  ",
        CLEAN.replace("label", " LABEL ").replace("Paris", '"Paris"'),
        CLEAN.replace("\n,", "\nNA,").replace(",1\n", ",Yes\n").replace(",0\n", ",NO\n"),
        "Clicks by city\nSource,survey\n\n" + CLEAN,
        'price,city,label\n"1",1.5,Paris,1\n"2",,Rome,0\n"4",-3,,0\n"7",20,Paris,1\n',
        ",price,city,label\n2,1.5,Paris,+1\n0,,Rome,-1\n3,-3,,-1\n1,20,Paris,1.0\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(write, content):
    paris, rome = [key(0, "Paris")], [key(0, "Rome")]
    expected = [(1, [1.5], [paris]), (0, [None], [rome]), (0, [-3], [[]]), (1, [20], [paris])]
    assert contents(open_table(write(content))) == expected


def test_names_are_never_globs_or_sql(write):
    write(LONG, "it's 1.csv")
    table = open_table(write(CLEAN.replace("city", '"a\'); --"""'), "it's [1]*.csv"))
    assert (table.rows, table.columns[1].name) == (4, "a'); --\"")


def test_criteo_as_published_stripped_and_saved_by_pandas(write):
    rows = criteo_rows()
    plain = open_table(write("".join("\t".join(row) + "\n" for row in rows), "plain"))
    assert (plain.encoding.format, plain.notes) == ("criteo", [])
    assert roles(plain) == ["label"] + ["dense"] * 13 + ["categorical"] * 26

    ragged = open_table(write("".join("\t".join(row).rstrip() + "\n" for row in rows), "ragged"))
    assert contents(ragged) == contents(plain)
    assert ragged.notes == ["4 rows are short: read as ending in empty fields"]

    header = ["Id", *(column.name for column in plain.columns)]
    saved = [header, *([str(100 + at), *row] for at, row in enumerate(rows))]
    assert contents(open_table(write("\n".join(map(",".join, saved))))) == contents(plain)


@pytest.mark.parametrize("options", [{}, {"format": "criteo"}, {"label": "1"}])
def test_criteo_without_labels_is_refused(write, options):
    with pytest.raises(InputError, match="has no label"):
        open_table(write("\n".join("\t".join(row[1:]) for row in criteo_rows())), **options)


def test_avazu_has_only_categories(write):
    text = "id,click,hour,C1,site_id\n9,0,14102100,1005,7\n9,1,14102101,-1,8\n"
    assert roles(open_table(write(text))) == ["ignored", "label"] + ["categorical"] * 3


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("x", "5 -2.5 1e-05 1.5E3", "dense"),
        ("x", "5 NA ? null", "dense"),
        ("x", "7 007 8 8", "categorical"),
        ("x", "100000 1e5 8 8", "categorical"),
        ("x", "18446744073709551615 1 2 2", "categorical"),
        ("x", "1 2 few many", "categorical"),
        ("user_id", "5 9 2 4", "categorical"),
        ("id", "5 9 2 2", "categorical"),
        ("ID", "5 9 2 4", "ignored"),
        ("x", "1 2 3 4", "ignored"),
        ("x", "NA NA NA NA", "ignored"),
    ],
)
def test_the_role_of_a_column(write, name, values, role):
    rows = "".join(f"{at % 2},a,{value}\n" for at, value in enumerate(values.split()))
    assert roles(open_table(write(f"label,other,{name}\n{rows}")))[2] == role


def test_roles_are_decided_on_the_whole_file(write):
    table = open_table(write(LONG + "007,c0,1\n"))
    assert roles(table) == ["categorical", "categorical", "label"]
    assert "'x'" in table.notes[0]


@pytest.mark.parametrize(
    ("text", "label", "labels", "dense", "slots"),
    [
        ("x,y\n1,0\n2,1\n3,1\n", None, [0, 1, 1], 1, 0),
        ("0.5,1\n7,0\n2,0\n", "2", [1, 0, 0], 1, 0),
        ("colour,Bought\nred,no\nred,yes\nblue,yes\n", "bought", [0, 1, 1], 0, 1),
        ("red,no\nblue,yes\ngreen,yes\n", "2", [0, 1, 1], 0, 1),
        ("39, a, >50K\n50, b, <=50K\n38, a, >50K\n", "3", [1, 0, 1], 1, 1),
        ("x,class\n4,ham\n2,spam\n9,ham\n", None, [0, 1, 0], 1, 0),
        ("x,y,click\n4,0.5,1\n2,3,0\n9,1,0\n", None, [1, 0, 0], 2, 0),
    ],
)
def test_small_tables(write, text, label, labels, dense, slots):
    rows = contents(open_table(write(text), label=label))
    assert [row[0] for row in rows] == labels
    assert (len(rows[0][1]), len(rows[0][2])) == (dense, slots)


REFUSALS = {
    r"line 1502: the label.*is '2'": LONG + "1,c0,2\n",
    r"line 1503: the label.*is empty": LONG + "\n1,c0,\n",
    r"line 1502: column 1 \('x'\) is numeric, but holds 'inf'": LONG + "inf,c0,1\n",
    r"line 3: .* holds 'oops'": CLEAN.replace("\n,", "\noops,"),
    r"line 2: .* holds '1,234'": 'x,label\n"1,234",0\n"5,000",1\n',
    r"line 1502: .* too large": LONG + "1e+300,c0,1\n",
    r"line 1503: 6 fields": LONG + ",,,,, \n,,,,7,\n",
    r"line 1502: 5 fields": LONG + "1,c0,1,,7\n",
    r"line 1502: a field opens a quote": LONG + '1,"c0, c1,1\n2,c1,0\n',
    r"line 3: a field opens a quote": 'label,a\n0,x\n1,"y\nz\n1,"w\n0,v\n',
    r"line 2: .* zero byte": CLEAN.replace("Paris", "Pa\0ris"),
    r"(?s)--label.*column 1: 'f', 'm'.*column 3: '0', '1'": "m,5,0\nf,6,1\nm,9,1\n",
    "'1' in every row": "x,label\n5,1\n7,1\n",
    "2 names but the rows have 3": "x,label\n5,a,1\n5,b,0\n",
    "no features": "id,label\n5,1\n2,0\n",
    "no rows": "x,label\n",
    "is empty": "\n",
    "only one column": "1 5 7\n0 2 3\n",
    "not UTF-8": (LONG * 2).encode() + "1,Zürich,0\n".encode("latin-1"),
    "Cannot read": gzip.compress((LONG * 2).encode())[:-20],
    "Parquet": b"PAR1\x15\x04",
    r"line 4: a field opens a quote": 'label,a,b\n0,x,p\n1,y,q\n1,"z,r',
    r"line 3: .* 1.748, which may be a decimal or 1748": "x,label\n950,0\n1.748,1\n",
    r"line 2: .* 1.748, which may be": "x;label\n1.748;0\n12.500;1\n",
    r"line 3: .* holds '1.748'": "x;label\n0,5;0\n1.748;1\n",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_with_its_cause(write, message):
    with pytest.raises(InputError, match=message):
        list(open_table(write(REFUSALS[message])).batches())


def test_bad_arguments(write, tmp_path):
    for path, options, message in [
        (tmp_path / "absent", {}, "no file"),
        (write(CLEAN), {"label": "4"}, "none of 3 columns"),
        (write(CLEAN), {"format": "excel"}, "unknown format"),
        (write(CLEAN), {"format": "criteo"}, "not in Criteo's layout"),
    ]:
        with pytest.raises(InputError, match=message):
            open_table(path, **options)


def test_a_second_file_takes_the_first_one_s_roles_and_classes(write):
    train = open_table(write("x,code,kind\n5,007,ham\n2,8,spam\n9,8,ham\n", "train"), label="kind")
    test = open_table(write("X;code;kind\n1;8;spam\n2;9;spam\n"), like=train)
    assert contents(test) == [(1, [1], [[key(0, "8")]]), (1, [2], [[key(0, "9")]])]
    moved = open_table(write("kind,new,code,x\nspam,a,8,1\nspam,b,9,2\n"), like=train)
    assert contents(moved) == contents(test)
    assert any("left out: column 2 ('new')" in note for note in moved.notes)
    for text, message in [
        ("x,kind\n1,spam\n", "lacks columns .* 'code'"),
        ("x,code,kind\n1,8,eggs\n", "'eggs'"),
        ("x,code,kind\nmany,8,ham\n", "'many'"),
    ]:
        with pytest.raises(InputError, match=message):
            open_table(write(text), like=train)


def test_flags_override_the_rule(write):
    path = write("a,b,c1,c2,n,label\n5,007,1,p,950,0\n2,8,2,q,1.748,1\n")
    table = open_table(path, categorical="A", dense="2, n", ignore="c1..c2")
    assert contents(table) == [
        (0, [7, 950], [[key(0, "5")]]),
        (1, [8, pytest.approx(1.748)], [[key(0, "2")]]),
    ]
    for options, message in [
        ({"dense": "z"}, r"--dense z names none .*\(a, b, "),
        ({"dense": "a", "ignore": "1"}, "named by --dense and by --ignore"),
        ({"ignore": "label"}, "is the label, but is named by --ignore"),
        ({"dense": "c2"}, "line 2: .* holds 'p'"),
    ]:
        with pytest.raises(InputError, match=message):
            open_table(path, **options)


@pytest.mark.parametrize(("other", "noted"), [("0.125", False), ("1200", False), ("2.500", True)])
def test_three_decimals_are_decimals_unless_they_may_be_thousands(write, other, noted):
    table = open_table(write(f"x,label\n1.748,0\n{other},1\n"))
    assert contents(table)[0][1] == [pytest.approx(1.748)]
    assert bool(table.notes) == noted


@pytest.mark.parametrize("city", ["b", '"b"'])
def test_max_rows_stops_before_a_broken_row(write, city):
    path = write(f'label,city\n0,a\n\n , \n1,{city}\n1,c,d\n1,"e\n')
    assert [row[0] for row in contents(open_table(path, max_rows=2))] == [0, 1]


def test_rows_and_lines_are_right_across_blocks(write, monkeypatch):
    text = "label,note\n" + '0,"two\nlines"\n1,plain\n\n' * 9
    expected = contents(open_table(write(text)))
    monkeypatch.setattr("psbench.data.text._BLOCK_CHARACTERS", 3)
    assert contents(open_table(write(text))) == expected
    with pytest.raises(InputError, match="line 38: 3 fields"):
        open_table(write(text + "0,a,b\n"))


@pytest.mark.parametrize(
    ("top", "bottom"),
    [
        ("0,5\n1,7\n", "0,007\n"),  # turns out categorical
        ("0,\n1,\n", "0,5\n"),  # turns out to hold values
        ("0,5\n1,1e+99\n", "0,007\n"),  # not too large after all
        ("0,5\n0,7\n", "1,5\n"),  # one class at first
        ("ham,5\nham,7\nspam,5\n", "spam,5\n" * 4),  # the other class turns out rarer
    ],
)
def test_later_blocks_overrule_the_first(write, monkeypatch, top, bottom):
    path = write("label,x\n" + top * 2 + bottom)
    whole = open_table(path)
    monkeypatch.setattr("psbench.data.text._BLOCK_CHARACTERS", len(top * 2) - 1)
    in_blocks = open_table(path)
    assert len(list(in_blocks.batches())) > 1
    assert (contents(in_blocks), in_blocks.columns) == (contents(whole), whole.columns)


@pytest.mark.parametrize(
    ("row", "message"),
    [(",5", "label.* is empty"), ("2,5", "is '2'"), ("0,oops", "'oops'"), ("0,1e+99", "too large")],
)
def test_a_bad_row_after_the_first_block_is_refused(write, monkeypatch, row, message):
    monkeypatch.setattr("psbench.data.text._BLOCK_CHARACTERS", 15)
    with pytest.raises(InputError, match=f"line 7: .*{message}"):
        open_table(write("label,x\n" + "0,5\n1,7\n" * 2 + f"\n{row}\n0,5\n1,7\n"))


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('"a"b', "ab"),
        ('"a" "b"', 'a "b"'),
        ('   "a,b"', "a,b"),
        ('a"b', 'a"b'),
        ('"a,""b"""', 'a,"b"'),
        ("\xa0a\t", "a"),
        ("\u3000a", "a"),
        ("\ufeffa", "\ufeffa"),
    ],
)
def test_a_field_is_unquoted_and_trimmed(write, written, text):
    rows = contents(open_table(write(f"a,label\n{written},1\np,0\n")))
    assert rows[0] == (1, [], [[key(0, text)]])


def test_a_line_may_be_megabytes_long(write):
    assert open_table(write(LONG + f"1,{'c' * 3_000_000},0\n")).rows == 1501


def test_a_folder_or_a_pattern_is_its_files_in_order(write, tmp_path):
    write(",x,label\n0,9,0\n1,4,1\n", "day_10.csv")
    write(gzip.compress(b"Title\n,X,label\r\n0,5,1\r\n1,7,0\r\n"), "day_2.csv.gz")
    for name in ("_SUCCESS", ".day_2.crc"):
        write("no table", name)
    for path in (tmp_path, tmp_path / "day_*"):
        assert contents(open_table(path)) == [
            (1, [5], []),
            (0, [7], []),
            (0, [9], []),
            (1, [4], []),
        ]
    assert open_table(tmp_path, max_rows=3).rows == 3
    write(",label,x\n0,1,0\n", "day_11.csv")
    with pytest.raises(InputError, match=r"day_11\.csv does not start with the header"):
        open_table(tmp_path)


def test_a_large_file_comes_in_several_batches_in_order(write):
    values = np.random.default_rng(0).integers(1000, size=200_000)
    table = open_table(write("x,y\n" + "".join(f"{x},{x % 2}\n" for x in values)))
    batches = list(table.batches())
    assert len(batches) > 1
    np.testing.assert_array_equal(np.concatenate([batch.dense[:, 0] for batch in batches]), values)


words = st.text("ab,;|\"'#é漢 \n", max_size=20).map(lambda text: f"w{text}w") | st.just("")
numbers = st.floats(-1e6, 1e6, width=32) | st.none()


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    rows=st.lists(st.tuples(st.integers(0, 1), numbers, words, words), max_size=8),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator, quoting):
    rows = [(0, 0.5, "p", "q"), (1, 0.5, "q", "p"), *rows]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("label", *"xab"), *rows])
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(text.getvalue().encode())
    assert contents(open_table(path)) == [
        (label, [x], [[key(slot, word)] if word else [] for slot, word in enumerate(texts)])
        for label, x, *texts in rows
    ]
