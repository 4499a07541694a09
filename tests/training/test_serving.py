"""`psbench.load(...).predict` on raw rows equals `infer` on a file of them."""

import csv
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import psbench
from helpers import VERSION_1, probabilities
from psbench import InputError
from psbench.checkpoint.folder import Manifest
from psbench.models import MODELS

RELEASED = Path(__file__).parent.parent / "released"
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def columns(seed, rows=300, label=(0, 1)):
    """As Python holds them. Later seeds have ids that earlier ones lack."""
    rng = np.random.default_rng(seed)

    def some(values):
        return [None if rng.random() < 0.1 else value for value in values]

    shops = rng.integers(20 + 9 * seed, size=rows).tolist()
    tags = [rng.choice(list("abcdef"), rng.integers(3)).tolist() for _ in range(rows)]
    hours = rng.integers(500, size=rows).tolist()
    return {
        "label": [label[(shop + (rng.random() < 0.2)) % len(label)] for shop in shops],
        "price": some(rng.lognormal(size=rows).round(2).tolist()),
        "shop_id": some(shops),
        "city": some(rng.choice(["Köln", "東京", " Lyon ", "007", "7"], rows).tolist()),
        "member": some((rng.random(rows) < 0.5).tolist()),
        "tags": tags,
        "at": some(datetime(2024, 1, 1) + timedelta(hours=hour) for hour in hours),
    }


def written(desk, name, own):
    spelled = {
        "tags": list(map("|".join, own["tags"])),
        "member": [{True: "true", False: "false"}.get(value) for value in own["member"]],
    }
    return desk.write(name, **own | spelled)


def dicts(own):
    return [dict(zip(own, row, strict=True)) for row in zip(*own.values(), strict=True)]


def trained(desk, into="model", seed=0, **flags):
    path = written(desk, f"{seed}.csv", columns(seed))
    desk.train(path, into, **{"split": "tags", "lr": 0.1} | flags)
    return desk.folder / into


@pytest.mark.parametrize(
    "flags",
    [{"model": name, "lr": 0.02} for name in MODELS]
    + [{"table": "ctr", "embedx_threshold": 1}, {"capacity": 20, "share": "shop_id+city"}],
    ids=str,
)
def test_raw_rows_in_any_form_get_what_infer_writes(desk, flags):
    model, new = psbench.load(trained(desk, **flags), mapped=True), columns(1, rows=60)
    expected = desk.predict(path := written(desk, "new.csv", new))
    assert len(set(expected)) > 50
    with Path(path).open(encoding="utf-8") as file:
        texts = list(csv.DictReader(file))
    shouted = [{name.upper(): row[name] for name in reversed(row)} for row in texts[30:]]
    frames = pd.DataFrame(new), pd.DataFrame(new).convert_dtypes(), pd.read_csv(path)
    for rows in (dicts(new), texts, texts[:30] + shouted, *frames):
        np.testing.assert_allclose(model.predict(rows), expected, **CLOSE)
    np.testing.assert_allclose([*map(model.predict, dicts(new))], expected, **CLOSE)
    assert model.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("kind", "label"), [("number", (10, 20, 45)), ("classes", ("a", "B", "c"))]
)
def test_other_labels(desk, kind, label):
    own = columns(0, rows=1100, label=label)
    desk.train(path := written(desk, "a.csv", own), label_kind=kind, split="tags")
    model = psbench.load(desk.folder / "model")
    names = [f"probability_{name}" for name in model.classes] or ["prediction"]
    expected = np.array([desk.predict(path, column=name) for name in names], float).T.squeeze()
    np.testing.assert_allclose(model.predict(dicts(own)), expected, **CLOSE)


def test_parquet_lists(desk, rng):
    frame = pd.DataFrame(columns(0)).assign(vector=rng.normal(size=(300, 3)).tolist())
    duckdb.from_df(frame).write_parquet(path := str(desk.folder / "a.parquet"))
    desk.train(path, lr=0.1)
    model = psbench.load(desk.folder / "model")
    for rows in (frame, duckdb.read_parquet(path).df()):
        np.testing.assert_allclose(model.predict(rows), desk.predict(path), **CLOSE)
    with pytest.raises(InputError, match=r"'vector' .* needs 3 numbers"):
        model.predict(frame.assign(vector=1.0))


def test_libsvm_features_are_a_dict(desk, rng):
    rows = [{int(n): round(rng.random(), 2) for n in rng.choice(30, 3)} for _ in range(99)]
    lines = (f"{min(row) % 2} " + " ".join(f"{n}:{v}" for n, v in row.items()) for row in rows)
    (path := desk.folder / "a.txt").write_text("\n".join(lines))
    desk.train(str(path), lr=0.1)
    model = psbench.load(desk.folder / "model")
    chances = model.predict([{"features": row} for row in rows])
    np.testing.assert_allclose(chances, desk.predict(str(path)), **CLOSE)
    with pytest.raises(InputError, match="a dict from index to value"):
        model.predict({"features": "3:1 7:1"})


@pytest.mark.parametrize(
    ("folder", "data", "predicted"),
    [
        (VERSION_1 / "model", VERSION_1 / "clicks.csv", VERSION_1 / "predictions.csv"),
        (RELEASED / "v2" / "fm", RELEASED / "v2" / "clicks.csv", RELEASED / "v2" / "fm.csv"),
    ],
)
def test_a_released_checkpoint_is_served_without_mpi(folder, data, predicted):
    program = (
        "import csv, sys, psbench; rows = csv.DictReader(open(sys.argv[2]));"
        "print(psbench.load(sys.argv[1], mapped=True).predict(rows).tolist());"
        "assert 'mpi4py.MPI' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, folder, data], text=True)
    np.testing.assert_allclose(json.loads(printed), probabilities(predicted), **CLOSE)


def test_a_bad_request_names_its_column_and_spoils_nothing(desk):
    model, [row] = psbench.load(trained(desk)), dicts(columns(0, rows=1))
    before = model.predict(row)
    for name, value in [
        *(("price", own) for own in ("1,5", "1_0", "inf", np.inf, 1e39, [1, 2], {}, int)),
        *(("shop_id", own) for own in ([1, 2], 1e18, {"a": 1}, b"x")),
        ("tags", [["a"]]),
        ("at", "01/02/2024"),
    ]:
        with pytest.raises(InputError, match=f"the column '{name}' is"):
            model.predict([row, row | {name: value}])
    del (short := dict(row))["price"]
    for rows in (short, [row, short], pd.DataFrame([short])):
        with pytest.raises(InputError, match=r"lacks columns .*: 'price'"):
            model.predict(rows)
    for rows in ("new.csv", [[1, 2]], None):
        with pytest.raises(InputError, match="a list of those, or a data frame"):
            model.predict(rows)
    assert model.predict(row) == before


def test_requests_that_are_unlike_the_logs_are_named(desk):
    model = psbench.load(trained(desk))
    rows = [row | {"shop_id": f"#{row['shop_id']}", "price": 1e9} for row in dicts(columns(0))]
    with pytest.warns(UserWarning, match="unknown to the model|very large") as caught:
        [model.predict(row) for row in rows]
    assert [str(own.message).split("'")[1] for own in caught] == ["price", "shop_id"]


@pytest.mark.parametrize("mapped", [False, True])
def test_it_takes_up_each_save_of_a_training_and_the_next_day(desk, mapped):
    new = columns(1, rows=50)
    rows, path, seen = dicts(new), written(desk, "new.csv", new), []
    model = psbench.load(trained(desk, "monday"), mapped=mapped)
    assert not model.refresh()

    def serve(doing, done):
        if (desk.folder / "tuesday" / "manifest.json").exists():
            seen.append(model.refresh(desk.folder / "tuesday"))

    trained(desk, "tuesday", 1, init_from=desk.folder / "monday", save_every=32, progress=serve)
    assert sum(seen) > 3
    expected = desk.predict(path, "tuesday")
    shutil.rmtree(desk.folder / "tuesday")
    with pytest.raises(InputError, match="no checkpoint"):
        model.refresh()
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_allclose([*threads.map(model.predict, rows)], expected, **CLOSE)


def test_a_damaged_file_is_refused_by_name(desk):
    folder = trained(desk)
    path = Manifest.read(folder).tables["rows"].pieces[0].path(folder)
    path.write_bytes(content := path.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        psbench.load(folder)
    path.write_bytes(content[:-8])
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        psbench.load(folder, mapped=True)
