import json

import pytest

from helpers import RECORD_1
from psbench.errors import InputError
from psbench.record import Record


def test_the_first_schema_is_read_and_survives_writing(tmp_path):
    record = Record.read(RECORD_1)
    assert record.results[1].repeats[2].curve[-1].samples == 393_216
    assert (record.cluster.network, record.sweep, record.results[3].tuning) == (None, None, [])
    record.write(tmp_path / "again.json")
    assert Record.read(tmp_path / "again.json") == record


def test_a_later_field_is_ignored(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(RECORD_1.read_text()) | {"new": 1}))
    assert Record.read(tmp_path / "r.json") == Record.read(RECORD_1)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda text: text[:900], "cut short"),
        (lambda text: "[1]", "not the record of a run"),
        (lambda text: '{"schema": 1}', "not the record of a run"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "Upgrade"),
        (lambda text: text.replace('"ranks": 8', '"ranks": "8"'), "cluster.ranks cannot be '8'"),
        (lambda text: text.replace('"ranks": 8,', ""), "cluster has no ranks"),
        (lambda text: text.replace("0.7279", "NaN"), "target_auc cannot be nan"),
        (lambda text: text.replace("3.2171060479977314", "0"), "a time or a speed of 0"),
    ],
)
def test_anything_else_is_refused(tmp_path, damage, expected):
    (tmp_path / "r.json").write_text(damage(RECORD_1.read_text()))
    with pytest.raises(InputError, match=expected):
        Record.read(tmp_path / "r.json")
