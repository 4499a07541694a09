"""Training yesterday's model on today's rows, and keeping the best of several epochs."""

import shutil

import numpy as np
import pytest
from scipy.special import logit
from sklearn.metrics import log_loss, roc_auc_score

from helpers import VERSION_1, invoke, saved_tables
from psbench.checkpoint.folder import Manifest
from psbench.errors import InputError


@pytest.fixture
def day(desk):
    def written(number, rows=1000, order=("label", "x", "shop_id")):
        rng = np.random.default_rng(number)
        shops, x = rng.integers(20 + 5 * number, size=rows), rng.normal(number, size=rows)
        labels = rng.logistic(size=rows) < np.where(shops % 2, 2, -2) + x - number
        columns = {"label": labels, "x": x.round(3), "shop_id": shops}
        return desk.write(f"{number}.csv", **{name: columns[name] for name in order}), labels

    return written


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_day_goes_on_from_the_last_and_leaves_it_whole(desk, day):
    desk.train(day(0)[0], "monday", model="fm", optimizer="adam", lr=0.03, batch_size=20)
    before, (path, labels) = files(desk.folder / "monday"), day(1, order=("shop_id", "label", "x"))
    stale = roc_auc_score(labels, desk.predict(path, "monday"))
    score = desk.train(path, "tuesday", init_from=desk.folder / "monday")
    assert files(desk.folder / "monday") == before
    assert (score.rows, score.samples, score.held_out) == (1000, 1000, False)
    assert stale == pytest.approx(score.score, abs=1e-4)
    assert stale < roc_auc_score(labels, desk.predict(path, "tuesday"))
    old, new = (Manifest.read(desk.folder / name) for name in ("monday", "tuesday"))
    assert new.training.encoding == old.training.encoding
    assert (old.tables["rows"].step, new.tables["rows"].step) == (40, 90)
    assert (old.tables["rows"].rows, new.tables["rows"].rows) == (20, 25)


def test_the_same_rows_again_are_a_second_epoch(desk, day):
    flags, (path, _) = {"optimizer": "adam", "batch_size": 20}, day(0)
    desk.train(path, "first", test_data=path, **flags)
    desk.train(path, "second", init_from=desk.folder / "first")
    assert "trained on these very rows" in desk.said
    desk.train(path, "both", test_data=path, epochs=2, **flags)
    np.testing.assert_equal(*(saved_tables(desk.folder / name) for name in ("second", "both")))


def test_a_day_is_scored_as_yesterdays_model_predicts_it(desk, day):
    desk.train(day(0)[0], "monday")
    path, labels = day(1)
    score = desk.train(path, init_from=desk.folder / "monday", save_every=70)
    chances = desk.predict(path, "monday")
    assert score.score == pytest.approx(roc_auc_score(labels, chances), abs=1e-4)
    assert score.loss == pytest.approx(log_loss(labels, chances))
    assert score.others["calibration"] == pytest.approx(chances.mean() / labels.mean())


def test_a_model_predicts_the_weighted_rate_of_its_rows_unless_they_are_few(desk, rng):
    labels, x = rng.random(20_000) < 0.5, rng.normal(size=20_000)
    path = desk.write("a.csv", label=labels, x=x, w=4 - 3 * labels)
    desk.train(path, "monday", weight="w", samples=2048)
    assert desk.predict(path, "monday").mean() == pytest.approx(0.2, abs=0.01)
    few = desk.write("b.csv", label=[True] * 3, x=[1, 2, 3], w=[1] * 3)
    desk.train(few, init_from=desk.folder / "monday")
    assert abs(Manifest.read(desk.folder / "model").training.shift) < 0.03


def test_a_broken_day_resumes_without_yesterday(desk, day):
    def fail(doing, done):
        if done > 0.5 and "samples" in doing:
            raise InputError("lost")

    desk.train(day(0)[0], "monday")
    flags = {"init_from": desk.folder / "monday", "save_every": 150, "resume": True}
    whole = desk.train(path := day(1)[0], "whole", **flags)
    with pytest.raises(InputError, match="lost"):
        desk.train(path, progress=fail, **flags)
    desk.train(path, "early", init_from=desk.folder / "model")
    assert "of its 1,000 samples" in desk.said
    shutil.rmtree(desk.folder / "monday")
    score = desk.train(path, **flags)
    assert (score.rows, score.loss) == (1000, pytest.approx(whole.loss))
    assert desk.train(path, resume=True) == score
    np.testing.assert_equal(
        saved_tables(desk.folder / "model"), saved_tables(desk.folder / "whole")
    )
    with pytest.raises(InputError, match="did not start from"):
        desk.train(path, **flags | {"init_from": desk.folder / "whole"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"price": lambda prices: prices / 60}, "numbers of 'price' are very large or very small"),
        ({"city": np.strings.upper}, "nearly all ids of 'city'"),
        ({"city": lambda own: np.where(own == "a", "á", own)}, "an empty or unknown 'city'"),
        ({"city": np.zeros_like}, "100% of these rows have an empty or unknown 'city'"),
        ({"label": np.logical_not}, "a constant prediction would do better"),
        ({"label": np.zeros_like}, "the label is 'False' in every row"),
    ],
)
def test_a_day_that_is_unlike_the_last_is_named(desk, rng, change, message):
    cities, prices = rng.choice(["a", "b"], 900), rng.lognormal(5, 0.5, 900).round(1)
    columns = {"label": (cities == "a") ^ (rng.random(900) < 0.1), "price": prices, "city": cities}
    desk.train(desk.write("a.csv", **columns, promotion=[""] * 900), "monday", lr=0.1)
    assert "('promotion') is empty, so this model will never read it" in desk.said
    path = desk.write("b.csv", **{n: change.get(n, np.array)(own) for n, own in columns.items()})
    desk.said = ""
    try:
        desk.train(path, init_from=desk.folder / "monday", lr=1e-3)
    except InputError as error:
        desk.said += str(error)
    assert message in desk.said if message else desk.said.count("note:") == 1


def test_an_old_checkpoint_keeps_its_encoding(desk):
    path = desk.write("a.csv", city=["city1", "city2"] * 9, size=["", 1] * 9, label=[1, 0] * 9)
    desk.train(path, init_from=VERSION_1 / "model", lr=1e-30)
    moved = logit(desk.predict(path)) - logit(desk.predict(path, VERSION_1 / "model"))
    np.testing.assert_allclose(
        moved, Manifest.read(desk.folder / "model").training.shift, atol=1e-5
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"width": 3}, "trained with --width 16"),
        ({"categorical": "x"}, "--categorical cannot change"),
        ({"data": None}, "Give the new rows as --data"),
        ({"into": "monday", "resume": False}, "Give another --checkpoint"),
        ({"init_from": "nowhere"}, "no checkpoint in nowhere"),
        ({"weight": "x"}, "takes as a feature"),
    ],
)
def test_what_would_change_the_model_is_refused(desk, day, flags, message):
    desk.train(path := day(0)[0], "monday", label="label")
    given = {"data": path, "init_from": desk.folder / "monday", "label": "label"}
    with pytest.raises(InputError, match=message):
        desk.train(**given | flags)


@pytest.mark.parametrize("legs", [[9], [1, 9]])
def test_the_best_epoch_is_kept_beside_the_last(desk, rng, capsys, legs):
    x = rng.normal(size=1000)
    labels = rng.logistic(size=1000) < x
    noise = {f"n{n}_id": rng.integers(300, size=1000) for n in range(5)}
    path, model = desk.write("a.csv", x=x, label=labels, **noise), desk.folder / "model"
    flags = "--data", path, "--strategy", "single", "--lr", 0.05, "--checkpoint", model, "--resume"
    for epochs in legs:
        invoke("train", *flags, "--epochs", epochs)
    last, best = (
        roc_auc_score(labels[800:], desk.predict(path, name)[800:])
        for name in (model, model / "best")
    )
    said = capsys.readouterr().out
    assert best > last + 0.03
    assert f"did better: AUC {best:.4f}" in said
    assert f"after 800 samples.\nBest checkpoint: {model / 'best'}" in said
    assert desk.said.count("has some that scored better") == 1


def test_the_best_is_the_last_while_epochs_help(desk):
    path = desk.write("a.csv", x=[0.5, 1.5, 3.5] * 90, rating=[1, 2, 4] * 90)
    assert desk.train(path, epochs=2, model="logistic").best is None
    np.testing.assert_equal(*(saved_tables(desk.folder / n) for n in ("model", "model/best")))


def test_a_users_own_copy_named_best_is_not_replaced(desk, day):
    desk.train(path := day(0)[0])
    before = files(shutil.copytree(desk.folder / "model", best := desk.folder / "model" / "best"))
    with pytest.raises(InputError, match="holds another training's"):
        desk.train(path, resume=True, epochs=3)
    assert files(best) == before
