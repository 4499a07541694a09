import json

import pytest

from helpers import RECORD_1
from psbench.errors import InputError
from psbench.record import Record


def test_the_first_schema_is_read_and_survives_writing(tmp_path):
    record = Record.read(RECORD_1)
    assert record.results[1].repeats[2].curve[-1].samples == 393_216
    assert (record.cluster.network, record.sweep, record.results[3].tuning) == (None, None, [])
    assert record.graph_failure is None
    record.write(tmp_path / "again.json")
    assert Record.read(tmp_path / "again.json") == record


def test_the_first_schema_keeps_its_figures(tmp_path):
    then, record = json.loads(RECORD_1.read_text()), Record.read(RECORD_1)
    record.with_target(then["target_auc"]).write(tmp_path / "again.json")
    now = json.loads((tmp_path / "again.json").read_text())
    for old, new in zip(then["results"], now["results"], strict=True):
        assert (new["score"], new["loss"]) == (old["auc"], old["log_loss"])
        assert "auc" not in new
        assert new["time_to_target_s"] == pytest.approx(old["time_to_target_s"])


def test_the_first_schema_could_hold_a_users_negative_metric(tmp_path):
    warning = "What is shown as AUC is the metric of own:task."
    stored = json.loads(RECORD_1.read_text()) | {"target_auc": -0.97, "warnings": [warning]}
    (tmp_path / "r.json").write_text(json.dumps(stored))
    record = Record.read(tmp_path / "r.json")
    assert record.metric.at(record.target) == "metric -0.9700"


def test_an_earlier_flags_target_is_read_as_the_target(tmp_path):
    stored = json.loads(RECORD_1.read_text())
    stored["config"]["target_auc"] = 0.7
    stored["sweep"] = {"point": {}, "scaling": None, "shared": {"target_auc": 0.7}}
    (tmp_path / "r.json").write_text(json.dumps(stored))
    record = Record.read(tmp_path / "r.json")
    assert (record.config["target"], record.sweep.shared) == (0.7, {"target": 0.7})


def test_a_later_field_is_ignored(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(RECORD_1.read_text()) | {"new": 1}))
    assert Record.read(tmp_path / "r.json") == Record.read(RECORD_1)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda text: text[:900], "cut short"),
        (lambda text: "[1]", "not the record of a run"),
        (lambda text: '{"schema": 1}', "not the record of a run"),
        (lambda text: text.replace('"schema": 1', '"schema": 4'), "Upgrade"),
        (lambda text: text.replace('"ranks": 8', '"ranks": "8"'), "got `str`.*cluster.ranks"),
        (lambda text: text.replace('"ranks": 8,', ""), "missing .*ranks.*cluster"),
        (lambda text: text.replace("0.7279", "NaN"), "Expected `float` .*target"),
        (lambda text: text.replace('"ranks": 8', '"ranks": -8'), ">= 0.*cluster.ranks"),
        (lambda text: text.replace('"repeats": 3', '"repeats": []'), "got `array`.*repeats"),
        (lambda text: text.replace("3.2171060479977314", "0"), "a time or a speed of 0"),
    ],
)
def test_anything_else_is_refused(tmp_path, damage, expected):
    (tmp_path / "r.json").write_text(damage(RECORD_1.read_text()))
    with pytest.raises(InputError, match=expected):
        Record.read(tmp_path / "r.json")
