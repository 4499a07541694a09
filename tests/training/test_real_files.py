"""Files as they really come must give a sound model under the defaults."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import psbench
from data.reading import open_table, roles, write_parquet
from psbench.errors import InputError

START_S, DAY_S = 1_700_000_000, 86_400


def test_a_missing_or_absurd_number_does_not_make_the_model_certain(desk, rng):
    years, x = rng.integers(2019, 2025, 2000), rng.normal(size=2000)
    labels = rng.normal(size=2000) < x + (years - 2021.5) / 4
    desk.train(desk.write("a.csv", year=years, x=x, label=labels), epochs=2)
    blank, tiny, huge = desk.predict(desk.write("b.csv", year=["", 21, 1e9], x=[0] * 3))
    assert blank == pytest.approx(0.5, abs=0.1)
    assert 0.05 < tiny < blank < huge < 0.95


def test_a_model_learns_that_a_number_was_missing(desk, rng):
    labels = rng.integers(2, size=1000)
    incomes = np.where(labels * rng.integers(2, size=1000), "", rng.integers(900, 999, 1000))
    desk.train(desk.write("a.csv", income=incomes, label=labels), epochs=3)
    blank, usual = desk.predict(desk.write("b.csv", income=["NA", 950]))
    assert (blank > 0.8, usual < 0.45) == (True, True)


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("time", int),
        ("created_at", lambda seconds: seconds * 1000),
        ("t", int),
        ("when", lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat()),
    ],
)
def test_predictions_stay_sound_a_month_after_the_log(desk, rng, name, spell):
    def columns(seconds):
        return {name: [*map(spell, seconds.tolist())], "kind": ["a", "b"] * (len(seconds) // 2)}

    labels = rng.random(6000) < np.tile([0.2, 0.8], 3000)
    desk.train(desk.write("a.csv", **columns(START_S + 10 * np.arange(6000)), y=labels), epochs=2)
    later = desk.predict(desk.write("b.csv", **columns(START_S + np.array([30, 31]) * DAY_S)))
    assert later == pytest.approx([0.2, 0.8], abs=0.15)


def test_a_parquet_timestamp_gives_the_hour_of_the_day(desk):
    hours = "SELECT TIMESTAMP '2024-01-01' + INTERVAL (n * 47) MINUTE AS seen FROM range(2000) t(n)"
    path = write_parquet(desk.folder / "a", f"SELECT seen, hour(seen) < 12 AS label FROM ({hours})")
    assert roles(open_table(path)) == ["time", "label"]
    assert desk.train(str(path), epochs=2).score > 0.95
    morning, evening = desk.predict(desk.write("b.csv", seen=["2024-04-01 06:00", 1711994400]))
    assert morning > 0.7 > 0.3 > evening


@pytest.mark.parametrize(("kind", "classes"), [("binary", 2), ("classes", 5), ("number", 5)])
def test_a_file_sorted_by_label_trains_as_well_as_a_shuffled_one(desk, rng, kind, classes):
    labels, scores = np.repeat(np.arange(classes), 2000 // classes), []
    hints = np.where(rng.random(2000) < 0.8, labels, rng.integers(classes, size=2000))
    for name, order in ("sorted", np.arange(2000)), ("mixed", rng.permutation(2000)):
        path = desk.write(f"{name}.csv", hint_id=hints[order], label=labels[order])
        scores.append(desk.train(path, name, label_kind=kind, lr=0.05).score)
    assert scores[0] == pytest.approx(scores[1], rel=0.15)
    assert desk.said.count("sorted by their label") == 1


def test_a_log_is_scored_on_its_end(desk, rng):
    labels = rng.random(1000) < np.linspace(0.05, 0.5, 1000)
    data = psbench.Data(desk.write("a.csv", x=rng.normal(size=1000), label=labels))
    assert next(data.batches(1000, "test")).labels.tolist() == labels[800:].tolist()


@pytest.mark.parametrize(("flags", "positive"), [({}, "left"), ({"positive": "Stayed"}, "stayed")])
def test_train_and_infer_name_the_positive_class(desk, rng, flags, positive):
    labels = np.where(rng.random(400) < 0.3, "left", "stayed")
    desk.train(path := desk.write("a.csv", x=rng.normal(size=400), label=labels), epochs=5, **flags)
    assert desk.predict(path).mean() == pytest.approx(np.mean(labels == positive), abs=0.1)
    assert desk.said.count(f"probability of {positive!r}") == 2


def test_classes_stay_apart_and_keep_their_spelling(desk):
    names = ["250.1", "250.10", "007", "7", "US", "us", "東京\u3000都", "10\xa0km", "ab\u200cc"]
    path = desk.write("a.csv", word_id=[*range(9)] * 60, label=names * 60)
    desk.train(path, label_kind="classes", epochs=4, lr=0.1)
    assert desk.predict(path, column="class") == names * 60


@pytest.mark.parametrize("spell", [lambda y, x: y * 50 + x, lambda y, x: np.where(y, "p", "q")])
def test_a_column_that_gives_the_label_away_is_named(desk, rng, spell):
    labels, x = rng.integers(2, size=500), rng.random(500)
    path = desk.write("a.csv", useful=x + labels / 2, refund=spell(labels, x), label=labels)
    desk.train(path)
    assert "'refund' alone gives the label away" in desk.said
    assert "useful" not in desk.said
    with pytest.warns(UserWarning, match="'refund' alone"):
        psbench.Data(path)


@pytest.mark.parametrize("top", ["", "user,item\n", "0,1\n"])
def test_a_header_that_training_lacked_shifts_no_row(desk, rng, top):
    pairs = rng.integers(2, 30, (300, 2))
    (train := desk.folder / "a.csv").write_text("".join(f"{u},{i},{i % 5}\n" for u, i in pairs))
    desk.train(str(train), label="3", label_kind="number", categorical="1,2")
    (new := desk.folder / "b.csv").write_text(top + "".join(f"{u},{i}\n" for u, i in pairs))
    if top == "0,1\n":
        with pytest.raises(InputError, match="may be a header"):
            desk.predict(new)
    else:
        np.testing.assert_array_equal(desk.predict(new), desk.predict(train))


@pytest.mark.parametrize("data", ["logs", "logs/*", "l*"])
def test_a_checkpoint_among_the_data_is_refused_at_the_start(desk, data):
    (desk.folder / "logs").mkdir()
    desk.write("logs/day_1.csv", x=[1, 5] * 20, label=[0, 1] * 20)
    with pytest.raises(InputError, match="is among the data"):
        desk.train(str(desk.folder / data), "logs/model")
    assert not (desk.folder / "logs" / "model").exists()
    desk.train(str(desk.folder / "logs/*.csv"), "logs/model")


def test_none_is_the_default_of_a_keyword(desk, monkeypatch):
    monkeypatch.chdir(desk.folder)
    psbench.Data(desk.write("a.csv", x=[1, 5] * 20, label=[0, 1] * 20), cache_dir=None, label=None)
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_a_title_shifts_no_prediction_and_empty_rows_are_counted(desk):
    rows = "".join(f"{n % 7}.5,{n % 3},city{n % 4},{n % 2}\n" for n in range(50))
    paths = [desk.folder / name for name in ("plain.csv", "titled.csv")]
    for path, text in zip(paths, (rows, f"Sales,,,\n,,,\n{rows},,,\n"), strict=True):
        path.write_text(text)
    desk.train(str(paths[0]), label="4")
    plain, titled = (desk.predict(str(path)) for path in paths)
    np.testing.assert_allclose(titled[:-1], plain, rtol=1e-5)
    assert "rows of empty fields get predictions too: here 1" in desk.said
