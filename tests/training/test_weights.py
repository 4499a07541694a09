"""Rows that count unequally, and scores within groups."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import psbench
from helpers import invoke, saved_tables, strict_json
from psbench.errors import InputError


@pytest.fixture
def clicks(rng):
    users, x = rng.integers(8, size=12_000), rng.normal(size=12_000)
    return users, x, (rng.logistic(size=12_000) < users / 3 + x - 3.5).astype(int)


@pytest.mark.parametrize("format", ["csv", "libsvm"])
def test_weights_undo_the_sampling_of_negatives(desk, rng, clicks, format):
    def write(name, rows, weights):
        users, x, labels = (own[rows] for own in clicks)
        if format == "csv":
            return desk.write(name, user_id=users, x=x, label=labels, **weights)
        ends = [f":{w}" * (w > 1) for w in np.asarray(weights.get("w", labels)).tolist()]
        lines = map("{}{} {}:1 9:{:.3f}\n".format, labels, ends, users + 1, x)
        (desk.folder / name).write_text("".join(lines))
        return str(desk.folder / name)

    kept = (clicks[2] == 1) | (rng.random(12_000) < 0.25)
    sampled, whole = write("a", kept, {"w": 4 - 3 * clicks[2][kept]}), write("b", slice(None), {})
    flags = {"weight": "w"} if format == "csv" else {}
    desk.train(sampled, test_data=whole, epochs=4, lr=0.05, lr_schedule="linear", **flags)
    assert desk.predict(whole).mean() / clicks[2].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", ["binary", "number", "classes"])
def test_a_weight_of_two_is_the_row_twice(desk, rng, kind):
    columns = {"x_id": rng.integers(5, size=60), "label": np.arange(60) % 2}
    weights = np.repeat(rng.integers(4, size=30), 2)
    twice = desk.write("b.csv", **{name: own.repeat(weights) for name, own in columns.items()})
    flags = {"optimizer": "sgd", "lr": 0.5, "epochs": 3, "label_kind": kind, "model": "logistic"}
    once = desk.write("a.csv", **columns, w=weights)
    first = desk.train(once, "a", test_data=once, weight="w", global_batch=60, **flags)
    second = desk.train(twice, "b", test_data=twice, global_batch=int(weights.sum()), **flags)
    assert (first.score, first.loss) == pytest.approx((second.score, second.loss), rel=1e-5)
    for name, (_, _, rows) in saved_tables(desk.folder / "a").items():
        np.testing.assert_allclose(rows, saved_tables(desk.folder / "b")[name][2], atol=1e-6)


@pytest.mark.parametrize("bad", ["", "-1", "heavy"])
def test_a_bad_weight_is_refused_with_its_line(desk, bad):
    path = desk.write("a.csv", x=[3, 1, 7], label=[0, 1, 0], w=[1, bad, 2])
    with pytest.raises(InputError, match="line 3: the weight"):
        desk.train(path, weight="w")


def test_a_users_batches_have_the_weights_and_the_shape_has_names(desk):
    columns = {"age": [30, "", 50] * 10, "city": ["a", "b", "b"] * 10, "label": [0, 1, 1] * 10}
    data = psbench.Data(desk.write("a.csv", **columns, w=[4, 1, 1] * 10), weight="w")
    [batch] = data.batches(100)
    np.testing.assert_allclose(batch.weights, np.where(batch.labels, 0.5, 2))
    assert (data.shape.dense_names, data.shape.slot_names) == (("age", "age"), ("city",))


def test_a_group_makes_the_metric_the_auc_within_it(desk, clicks):
    users, x, labels = (own[:4000] for own in clicks)
    path = desk.write("a.csv", user_id=users, x=x, label=labels)
    score = desk.train(path, group="user_id")
    chances, held = desk.predict(path), [(users == n) & (np.arange(4000) >= 3200) for n in range(8)]
    aucs = [roc_auc_score(labels[own], chances[own]) for own in held]
    assert score.score == pytest.approx(np.average(aucs, weights=[own.sum() for own in held]))

    flags = "--strategies", "single", "--repeats", 1, "--samples", 3000, "--html", "none"
    out = desk.folder / "r.json"
    assert not invoke("run", "--data", path, "--group", "user_id", *flags, "--out", out)
    assert strict_json(out)["metric"]["name"] == "group AUC"
