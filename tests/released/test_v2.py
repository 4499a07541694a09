"""What the second release wrote must open whole, and programs that follow its manual must work.

Never edit this file or the folder v2 beside it. It uses only commands and public names.
"""

import csv
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import psbench.torch
from helpers import invoke, launch, probabilities, saved_tables, strict_json
from released.test_v1 import key_paths

V2 = Path(__file__).with_name("v2")
DATA = "--data", V2 / "clicks.csv"
ALONE = "--strategy", "single", "--threads", 1


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.syspath_prepend(V2)
    return import_module("programs")


def without_auc(paths):
    """Records and CSV files repeated the score and the target under older names."""
    return {path for path in paths if "auc" not in path and "log_loss" not in path}


def test_the_config_file_runs_the_same_job(tmp_path):
    done = launch("--config", V2 / "config.toml", "--out", tmp_path / "r.json", ranks=3, cwd=V2)
    assert done.returncode == 0, done.stderr
    then, now = strict_json(V2 / "record.json"), strict_json(tmp_path / "r.json")
    assert [r["strategy"] for r in now["results"]] == [r["strategy"] for r in then["results"]]
    for old, new in zip(then["results"][:2], now["results"], strict=False):  # the synchronous
        assert new["loss"] == pytest.approx(old["loss"], rel=1e-4)


def test_the_record_gives_the_same_table_and_the_same_form_of_prediction(tmp_path, capsys):
    assert invoke("report", V2 / "record.json", "--csv", tmp_path / "report.csv") == 0
    then, now = (
        [*csv.DictReader((folder / "report.csv").read_text().splitlines())]
        for folder in (V2, tmp_path)
    )
    for old, new in zip(then, now, strict=True):
        for column in without_auc(old) - {"record"}:
            assert new[column] == old[column], column
    capsys.readouterr()
    invoke("predict", V2 / "record.json", "--nodes", 1, "--samples", "1e6", "--json")
    predicted = json.loads(capsys.readouterr().out)
    assert without_auc(key_paths(strict_json(V2 / "predict.json"))) <= key_paths(predicted)


def test_comm_writes_the_same_form(tmp_path):
    flags = "--sizes", 64, "--repeats", 1, "--device", "cpu", "--out", tmp_path / "c.json"
    assert launch("comm", *flags, ranks=2).returncode == 0
    assert key_paths(strict_json(V2 / "comm.json")) <= key_paths(strict_json(tmp_path / "c.json"))


def test_training_gives_the_same_keys_and_weights(tmp_path):
    same = "--model", "fm", "--width", 2, "--optimizer", "adam", "--global-batch", 12
    invoke("train", *DATA, *ALONE, *same, "--epochs", 2, "--checkpoint", tmp_path)
    for name, (step, keys, rows) in saved_tables(V2 / "fm").items():
        found = saved_tables(tmp_path)[name]
        assert (found[0], found[1].tolist()) == (step, keys.tolist())
        np.testing.assert_allclose(found[2], rows, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("name", "model"), [("fm", ()), ("task", ("--model", "programs:task"))])
@pytest.mark.usefixtures("programs")
def test_a_checkpoint_predicts_as_it_did_and_resumes_as_if_unbroken(tmp_path, name, model):
    def predicted(folder):
        invoke("infer", "--checkpoint", folder, *model, *DATA, "--out", tmp_path / "p.csv")
        return probabilities(tmp_path / "p.csv")

    old = shutil.copytree(V2 / name, tmp_path / "old")
    np.testing.assert_allclose(predicted(old), probabilities(V2 / f"{name}.csv"), rtol=1e-5)
    flags = "train", *DATA, *ALONE, *model, "--epochs", 3
    invoke(*flags, "--checkpoint", old, "--resume")
    same = model or ("--model", "fm", "--width", 2, "--optimizer", "adam")
    invoke(*flags, *same, "--global-batch", 12, "--checkpoint", tmp_path / "new")
    np.testing.assert_allclose(predicted(old), predicted(tmp_path / "new"), rtol=1e-4)


def test_a_loop_over_arrays_has_all_its_state_and_goes_on_from_its_position(programs, tmp_path):
    folder = shutil.copytree(V2 / "arrays", tmp_path / "arrays")
    taken, state = programs.arrays(folder, programs.BATCHES)
    assert (taken, state["updates"], state["registered"]["counter"]) == ([], 4, {"steps": 4})
    np.testing.assert_equal(programs.flat(state), load_file(V2 / "arrays-state.safetensors"))
    assert programs.arrays(folder, programs.BATCHES + 2)[0] == [8, 9]


def test_a_pytorch_loop_has_all_its_state_and_its_export_loads(programs, tmp_path):
    stored = load_file(V2 / "pytorch-state.safetensors")
    outputs = stored.pop("outputs")
    folder = shutil.copytree(V2 / "pytorch", tmp_path / "pytorch")
    plain, state = programs.pytorch(folder, programs.BATCHES, tmp_path / "export.safetensors")
    assert state["registered"]["scheduler"]["last_epoch"] == 4
    np.testing.assert_equal(programs.flat(state), stored)
    old, new = (load_file(place / "export.safetensors") for place in (V2, tmp_path))
    np.testing.assert_equal({name: new[name] for name in old}, old)
    for model in (plain, psbench.torch.load_exported(programs.Net(), V2 / "export.safetensors")):
        np.testing.assert_allclose(model(torch.arange(12)).detach(), outputs, rtol=1e-6)
