"""Which files infer reads, and that no column or row is ever shifted."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from data.reading import write_parquet
from helpers import VERSION_1, probabilities, quiet
from psbench import machine
from psbench.errors import InputError
from psbench.runtime import saving
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train

ROWS = [line.split(",") for line in (VERSION_1 / "clicks.csv").read_text().splitlines()[1:]]
EXPECTED = probabilities(VERSION_1 / "predictions.csv")


@pytest.fixture
def predict(cluster, tmp_path):
    def predicted(lines, checkpoint=VERSION_1 / "model", out="out.csv"):
        data = tmp_path / "rows.csv"
        data.write_text("\n".join(lines) + "\n")
        infer(cluster, InferSettings(checkpoint=checkpoint, data=data, out=tmp_path / out), quiet)
        return probabilities(tmp_path / out)

    return predicted


@pytest.fixture
def fit(cluster, tmp_path):
    def fitted(lines, **flags):
        (tmp_path / "train.txt").write_text("\n".join(lines) + "\n")
        given = {"strategy": "single", "data": str(tmp_path / "train.txt"), "epochs": 3}
        return train(cluster, given | flags | {"checkpoint": tmp_path / "model"}, quiet)

    return fitted


@pytest.mark.parametrize(
    ("top", "row"),
    [
        (["size,city"], "{1},{2}"),
        (["label,size,city"], "0,{1},{2}"),
        (["label,size,city"], "?,{1},{2}"),
        (["Exported today", "", "City\tnote\tSize"], "{2}\thello\t{1}"),
        ([], "{0},{1},{2}"),
        ([], "{1},{2}"),
        ([], "{1},{2},"),
    ],
)
def test_any_form_of_the_same_rows_gets_the_same_predictions(predict, top, row):
    lines = top + [row.format(*fields) for fields in ROWS]
    np.testing.assert_allclose(predict(lines), EXPECTED, rtol=1e-5)


def test_a_row_is_scaled_as_in_training_and_an_empty_one_keeps_its_place(predict):
    empty, known, unknown = predict(["size,city", ",", "", ",".join(ROWS[7][1:]), "0,nowhere"])
    assert known == pytest.approx(EXPECTED[7], rel=1e-5)
    assert empty == pytest.approx(unknown)


def test_criteo_without_its_label_shifts_no_column(fit, predict, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        [*map(str, rng.integers(0, 9, 13)), *(f"{i:07x}a" for i in rng.integers(0, 5, 26))]
        for _ in range(300)
    ]
    labels = [int(row[13] < "0000002a") for row in rows]
    rows[0][0] = rows[1][-1] = ""
    labelled = ["\t".join([str(label), *row]) for label, row in zip(labels, rows, strict=True)]
    score = fit(labelled)
    chances = predict(map("\t".join, rows), tmp_path / "model")
    np.testing.assert_array_equal(chances, predict(labelled, tmp_path / "model"))
    assert roc_auc_score(labels[240:], chances[240:]) == pytest.approx(score.score)


# For each format: a model, flags, a line's label, and the rest of the line.
SPARSE = {
    "libsvm": ("dlrm", {}, "{y} ", "{a}:1 9:0.5"),
    "libffm": ("fm", {}, "{y} ", "0:{a}:1 3:9:0.5"),
    "slot:id": ("deepfm", {}, "click:{y} ", "dense:1 dense:{b} a:{a} a:7"),
    "id:slot": ("logistic", {"format": "id:slot", "label": "1"}, "{y}:1 ", "{a}:2 {b}:3"),
    "multislot": ("deepfm", {"slots": "y,x:float,a"}, "1 {y} ", "2 0.5 {b} 2 {a} 7"),
}


@pytest.mark.parametrize("format", SPARSE)
def test_sparse_text_is_predicted_as_it_was_scored(fit, predict, tmp_path, format):
    model, flags, label, rest = SPARSE[format]
    rows = [
        {"y": a % 2, "a": a, "b": b} for a, b in np.random.default_rng(0).integers(6, size=(300, 2))
    ]
    score = fit([(label + rest).format(**row) for row in rows], model=model, **flags)
    chances = predict([rest.format(**row) for row in rows[240:]], tmp_path / "model")
    labelled = predict([(label + rest).format(**row) for row in rows], tmp_path / "model")
    np.testing.assert_allclose(chances, labelled[240:], rtol=1e-5)
    assert roc_auc_score([row["y"] for row in rows[240:]], chances) == score.score == 1


def test_a_folder_of_parquet_is_predicted_by_column_name(cluster, tmp_path):
    (tmp_path / "parts").mkdir()
    for name, rows in (("9", "LIMIT 30"), ("10", "OFFSET 30")):
        select = f"SELECT city, size FROM '{VERSION_1}/clicks.csv' {rows}"
        write_parquet(tmp_path / "parts" / name, select)
    asked = InferSettings(
        checkpoint=VERSION_1 / "model", data=tmp_path / "parts", out=tmp_path / "out.csv"
    )
    infer(cluster, asked, quiet)
    np.testing.assert_allclose(probabilities(asked.out), EXPECTED, rtol=1e-5)


def test_one_feature_without_a_label_is_one_column(fit, predict, tmp_path):
    fit(["label,city", *(f"{label},{city}" for label, _, city in ROWS)])
    odd, _, even = predict(["city", "city1", '""', "city2"], tmp_path / "model")
    assert odd > even


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["label,size,town", "1,2,a"], "lacks columns .* 'city'"),
        (["a,b,c", "1,2,a"], "lacks columns"),
        (["1,2,a,b"], "has 4 columns, but the model was trained on 3"),
        (["size,city", "2,a", "big,a"], "line 3: column 1 .* holds 'big'"),
        (["size,city"], "no rows"),
    ],
)
def test_rows_that_do_not_fit_are_refused_and_the_old_output_stays(
    predict, tmp_path, lines, message
):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(InputError, match=message):
        predict(lines)
    assert (tmp_path / "out.csv").read_text() == "old"


def test_it_never_writes_over_its_input(predict, tmp_path):
    (tmp_path / "link.csv").symlink_to("rows.csv")
    for out in ("rows.csv", "link.csv"):
        with pytest.raises(InputError, match="is the file to predict"):
            predict(["size,city", "1,a"], out=out)


def test_a_folder_without_a_checkpoint_is_refused(predict, tmp_path):
    with pytest.raises(InputError, match="there is no checkpoint in"):
        predict(["size,city", "1,a"], tmp_path)


def test_a_checkpoint_that_is_replaced_while_it_loads_is_loaded_anew(
    fit, predict, tmp_path, monkeypatch
):
    lines, model = (VERSION_1 / "clicks.csv").read_text().splitlines(), tmp_path / "model"
    fit(lines)
    older = shutil.copytree(model, tmp_path / "older")
    fit(lines, resume=True, epochs=4)
    expected, read_table = predict(lines, model), saving.read_table
    assert not np.allclose(predict(lines, older), expected)

    def read_after_a_save(folder, saved, *rest):
        if saved.shape.sparse and model.exists():  # the dense table has been read by now
            shutil.rmtree(older)
            model.rename(older)
        read_table(folder, saved, *rest)

    monkeypatch.setattr(saving, "read_table", read_after_a_save)
    np.testing.assert_array_equal(predict(lines, older), expected)


def test_tables_that_cannot_fit_are_refused_before_loading(predict, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 100)
    with pytest.raises(InputError, match="its tables would take"):
        predict(["size,city", "1,city1"])


def test_it_says_how_long_the_rest_will_take(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("psbench.training.infer._ROWS_A_ROUND", 10)
    monkeypatch.setattr("psbench.data.source.LONG_S", 1e-9)
    lines, data = [], VERSION_1 / "clicks.csv"
    asked = InferSettings(checkpoint=VERSION_1 / "model", data=data, out=tmp_path / "out.csv")
    infer(cluster, asked, lambda doing, done: lines.append(doing))
    assert any(line.startswith("20 of 100 rows, about") for line in lines)
