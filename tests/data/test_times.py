import re
from datetime import datetime, timedelta

import pytest

from data.reading import contents, open_table, roles
from psbench.errors import InputError

MOMENTS = [datetime(2024, 1, 1) + timedelta(minutes=371 * step) for step in range(200)]
SPELLINGS = [
    "%Y/%m/%d %H:%M",
    "%Y.%m.%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.000Z",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M:%S",
    "%d-%m-%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%m/%d/%y %H:%M",
    "%d-%b-%y %H:%M",
    "%d %B %Y %H:%M",
    "%b %d, %Y, %I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S GMT",
]


def table_of(texts):
    return "label,at\n" + "".join(f'{row % 2},"{text}"\n' for row, text in enumerate(texts))


def spelled(spelling, moments=MOMENTS):
    return table_of(format(moment, spelling) for moment in moments)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("padded", [True, False])
def test_every_spelling_of_a_time_gives_the_same_features(write, spelling, padded):
    clean, text = open_table(write(table_of(MOMENTS))), spelled(spelling)
    table = open_table(write(text if padded else re.sub(r'(?<=["/ ])0(?=\d)', "", text.lower())))
    assert roles(table) == ["label", "time"]
    assert contents(table) == contents(clean)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("options", [{}, {"time": "at"}])
def test_the_last_row_may_show_the_order_and_later_files_keep_it(write, spelling, options):
    days = [datetime(2024, 1, 2)] * 70_000 + [datetime(2024, 1, 13)]
    clean = contents(open_table(write(table_of(days[-3:]))))
    table = open_table(write(spelled(spelling, days)), **options)
    assert contents(table)[-3:] == clean
    assert contents(open_table(write(spelled(spelling, days[:2])), like=table)) == clean[:2]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/01/2024", "01/02/2024"], "line 3: .* may be 2024-01-02 or 2024-02-01"),
        (["15/01/24", "16/01/24"], "line 2: .* may be 2015-01-24 or 2024-01-15"),
        (["13/01/2024", "01/14/2024"], "line 3: .* not in the other dates' order"),
        ([*MOMENTS[:20], "0000-00-00"], "line 22: .* holds '0000-00-00'"),
    ],
)
def test_a_date_without_one_reading_is_refused(write, texts, message):
    with pytest.raises(InputError, match=message):
        open_table(write(table_of(texts)))
    assert roles(open_table(write(table_of(texts)), categorical="at")) == ["label", "categorical"]


@pytest.mark.parametrize(
    "texts", [["16.1.2", "15.7.1"], ["1.2.11", "1.2.10"], ["1 2 10", "3 4 11"], ["555-12-3456"] * 2]
)
def test_versions_lists_and_phone_numbers_are_no_dates(write, texts):
    assert roles(open_table(write(table_of(texts)))) == ["label", "categorical"]
