"""Numbers and many classes as labels: from a file to a verdict, a model and predictions."""

import csv

import numpy as np
import pytest

from helpers import invoke, strict_json
from psbench.errors import InputError
from psbench.models import MODELS

COLOURS = np.array(["red", "Green", "=blue"])
RUN = ("--strategies", "single", "--threads", 1, "--repeats", 1, "--html", "none")


def table(path, kind, rows=1500, separator=","):
    rng = np.random.default_rng(0)
    users, sizes = rng.integers(0, 12, rows), rng.normal(size=rows)
    labels = COLOURS[users % 3]
    if kind == "number":  # far from 0 and 1, as watch times are
        labels = np.round(5000 + 300 * (users % 4) + 100 * sizes + rng.normal(0, 20, rows), 1)
    lines = [(y, f"{x:.3f}", f"u{u}") for y, x, u in zip(labels, sizes, users, strict=True)]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("outcome", "size", "user"), *lines])
    return ("--data", path, "--label", "outcome", "--label-kind", kind), labels


def predicted(folder, flags, *more):
    model = "--checkpoint", folder / "model"
    invoke("train", *flags, *model, "--strategy", "single", "--batch-size", 32, *more)
    invoke("infer", *model, "--data", flags[1], "--out", folder / "out.csv")
    with (folder / "out.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"mlp"}))
def test_a_number_is_predicted_in_its_own_unit(tmp_path, capsys, model):
    flags, labels = table(tmp_path / "t.csv", "number")
    rows = predicted(tmp_path, flags, "--model", model, "--epochs", 6, "--lr", 0.1)
    errors = np.array([float(row["prediction"]) for row in rows]) - labels
    held_out = np.mean(errors[1200:] ** 2) ** 0.5
    assert held_out < 0.3 * labels.std()
    said = capsys.readouterr().out.partition("RMSE ")[2].partition(",")[0]
    assert float(said) == pytest.approx(held_out, rel=1e-3)


@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"mlp"}))
def test_each_class_gets_a_probability_under_its_own_name(tmp_path, model):
    flags, labels = table(tmp_path / "t.csv", "classes", separator=";")
    rows = predicted(tmp_path, flags, "--model", model, "--epochs", 3, "--lr", 0.1)
    assert [row["class"].removeprefix("'") for row in rows] == labels.tolist()
    assert "=blue" not in {row["class"] for row in rows}  # a spreadsheet would run it
    assert sum(float(rows[0][f"probability_{name}"]) for name in COLOURS) == pytest.approx(1, 1e-4)


def test_a_verdict_in_rmse_races_downwards(tmp_path, capsys):
    flags, _ = table(tmp_path / "t.csv", "number")
    out = tmp_path / "r.json"
    assert invoke("run", *flags, *RUN, "--repeats", 3, "--target", 150, "--out", out) == 0
    record, said = strict_json(out), capsys.readouterr().out
    assert record["metric"] == {"name": "RMSE", "higher_is_better": False, "own": False}
    assert record["target"] == 150
    *_, before, last = record["results"][0]["repeats"][0]["curve"]
    assert before["score"] > 150 >= last["score"]
    assert "reaches RMSE 150 first" in said
    assert "AUC" not in said
    page = tmp_path / "r.html"
    invoke("report", out, "--target", 250, "--html", page)
    assert "seconds to RMSE 250" in page.read_text()
    assert "AUC" not in page.read_text().replace("AUC.", "")
    with pytest.raises(InputError, match="stopped at RMSE 150"):
        invoke("report", out, "--target", 5)


@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [
        ("number", ["--target", 900], "no better than chance.*Give a lower one"),
        ("classes", ["--target", 0.2], "no better than chance.*Give a higher one"),
        ("classes", ["--target", 90], "accuracy is at most 1"),
        ("classes", ["--target", "nan"], "is not a number"),
        ("classes", ["--table", "ctr"], "need a binary label"),
        ("classes", ["--label-kind", "number"], "outcome"),
        ("classes", ["--label-kind", "binary"], "give --label-kind number or classes"),
    ],
)
def test_what_does_not_suit_the_label_is_refused(tmp_path, kind, more, expected):
    flags, _ = table(tmp_path / "t.csv", kind)
    with pytest.raises(InputError, match=expected):
        invoke("run", *flags, *RUN, "--out", tmp_path / "r.json", *more)


def ratings_with(tmp_path, line, text):
    lines = ["user,rating", *(f"u{row % 7},{1 + row % 9 / 2}" for row in range(90))]
    lines.insert(line - 1, text)
    (path := tmp_path / "ratings.csv").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("line", "text", "expected"),
    [
        (40, "u1,", "line 40: the label.* is missing"),
        (40, "u1,-", "line 40: the label.* is missing"),
        (40, "u1,N/A", "line 40: the label.* is missing"),
        (92, "Total,270", "line 92: the label.* is 270, the sum of all rows above"),
    ],
)
def test_a_row_without_a_number_of_its_own_is_named(tmp_path, line, text, expected):
    with pytest.raises(InputError, match=expected):
        invoke("data", ratings_with(tmp_path, line, text))


@pytest.mark.parametrize(("line", "text"), [(92, "u1,280"), (40, "u1,270")])
def test_a_large_number_is_not_taken_for_a_total(tmp_path, line, text):
    assert not invoke("data", ratings_with(tmp_path, line, text))
