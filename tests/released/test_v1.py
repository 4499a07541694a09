"""What the first release wrote, and programs that were written for it, must go on working.

Never edit the folder v1, and edit this file only for a break that CHANGELOG.md names. It uses only
commands and public names.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

from helpers import invoke, launch, probabilities, saved_tables, strict_json
from psbench.cli import app
from psbench.strategy import (
    STRATEGIES,
    CannotRunError,
    Holding,
    Push,
    Store,
    Strategy,
    check_strategy,
)

V1 = Path(__file__).with_name("v1")
RENAMED = {"auc": "score", "log_loss": "loss", "target_auc": "target"}
RENAMED |= {"validation_auc": "validation_score", "validation_log_loss": "validation_loss"}


def key_paths(tree, path=""):
    if isinstance(tree, list):
        return {found for item in tree for found in key_paths(item, path)}
    if isinstance(tree, dict):
        inner = (key_paths(item, f"{path}/{RENAMED.get(key, key)}") for key, item in tree.items())
        return {path}.union(*inner)
    return {path}


def test_every_flag_is_there_with_its_default():
    commands = typer.main.get_command(app).commands
    for command, flags in strict_json(V1 / "flags.json").items():
        flags.pop("--target-auc", None)
        for renewed in ("--strategies", "--operations"):  # as the changelog says
            flags.pop(renewed, None)
        defaults = {flag.opts[0]: flag.default or None for flag in commands[command].params}
        assert {flag: defaults[flag] for flag in flags} == {f: d or None for f, d in flags.items()}


def test_the_config_file_runs_the_same_job(tmp_path):
    done = launch("--config", V1 / "config.toml", "--out", tmp_path / "r.json", ranks=3, cwd=V1)
    assert done.returncode == 0, done.stderr
    then, now = strict_json(V1 / "record.json"), strict_json(tmp_path / "r.json")
    assert key_paths(then) <= key_paths(now)
    del then["config"]["out"], then["config"]["target_auc"]
    assert {name: now["config"][name] for name in then["config"]} == then["config"]
    for old, new in zip(then["results"][:2], now["results"], strict=False):  # the synchronous
        assert new["loss"] == pytest.approx(old["log_loss"], rel=1e-4)


def test_the_record_opens_and_predicts_in_the_same_form(capsys):
    assert invoke("report", V1 / "record.json") == 0
    assert "downpour" in capsys.readouterr().out
    # One rank cannot have servers, and on so slow a link two do better with them.
    flags = "--nodes", "1,2", "--ranks-per-node", 1, "--latency", "100ms"
    invoke("predict", V1 / "record.json", *flags, "--strategies", "allreduce,ps-ssp", "--json")
    assert key_paths(strict_json(V1 / "predict.json")) <= key_paths(
        json.loads(capsys.readouterr().out)
    )


def test_comm_writes_the_same_form(tmp_path):
    flags = "--sizes", 64, "--repeats", 1, "--device", "cpu", "--out", tmp_path / "c.json"
    assert launch("comm", *flags, ranks=2).returncode == 0
    assert key_paths(strict_json(V1 / "comm.json")) <= key_paths(strict_json(tmp_path / "c.json"))


def test_training_gives_the_same_keys_and_weights_and_the_checkpoint_resumes(tmp_path):
    flags = "--data", V1 / "clicks.csv", "--strategy", "single", "--threads", 1
    same = "--width", 2, "--global-batch", 12, "--epochs", 2, "--optimizer", "sgd"
    invoke("train", *flags, *same, "--lr-schedule", "cosine", "--checkpoint", tmp_path / "new")
    for name, (step, keys, rows) in saved_tables(V1 / "deepfm").items():
        found = saved_tables(tmp_path / "new")[name]
        assert (found[0], found[1].tolist()) == (step, keys.tolist())
        np.testing.assert_allclose(found[2], rows, rtol=1e-3, atol=1e-6)

    shutil.copytree(V1 / "deepfm", tmp_path / "old")
    for model in ("old", "new"):
        out = "--out", tmp_path / f"{model}.csv"
        invoke("infer", "--checkpoint", tmp_path / model, "--data", V1 / "clicks.csv", *out)
    old, new = (probabilities(tmp_path / f"{model}.csv") for model in ("old", "new"))
    shift = json.loads((tmp_path / "new" / "manifest.json").read_text())["training"]["shift"]
    odds = np.divide(old, np.subtract(1, old)) * np.exp(shift)  # only a new training has one
    np.testing.assert_allclose(odds / (1 + odds), new, rtol=1e-4)
    invoke("train", *flags, "--checkpoint", tmp_path / "old", "--resume", "--epochs", 3)
    assert saved_tables(tmp_path / "old")["rows"][0] > saved_tables(V1 / "deepfm")["rows"][0]


@pytest.mark.parametrize(
    ("example", "strategy", "ranks", "workers"),
    [
        ("torch_dlrm.py", "hybrid", 3, 2),
        ("jax_mlp.py", "ps-sync", 2, 1),
        ("spacy_textcat.py", "ps-sync", 3, 2),
    ],
)
def test_an_example_learns(example, strategy, ranks, workers):
    done = launch(strategy, ranks=ranks, program=[V1 / "examples" / example])
    assert (done.returncode, done.stderr) == (0, "")
    _, accuracy, _, count, _ = done.stdout.split()
    assert float(accuracy) > 0.9
    assert int(count) == workers


def test_the_example_model_trains_under_the_example_strategy(tmp_path):
    flags = "--model", "own_model:wide_and_deep", "--data", V1 / "clicks.csv", "--samples", 640
    flags += "--strategies", "own_strategy:AllToAll", "--strategy-options", "wire=float32"
    flags += "--repeats", 1, "--threads", 1, "--out", tmp_path / "r.json"
    done = launch(*flags, ranks=2, cwd=V1 / "examples", env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode == 0, done.stderr
    [result] = strict_json(tmp_path / "r.json")["results"]
    assert result["check"]["passed"]
    assert result["score"] > 0.7


class Alone(Strategy):
    synchronous = True
    defaults = {"most_ranks": 1, "seed": "not the flag"}  # noqa: RUF012

    @classmethod
    def roles(cls, cluster, settings):
        if (settings.servers, settings.staleness, settings.seed) != (None, 3, 0):
            raise CannotRunError("it cannot read the settings")
        return STRATEGIES["single"].roles(cluster, settings)

    def __init__(self, job):
        super().__init__(job)
        assert self.options == {"most_ranks": 2, "seed": "not the flag"}
        self.store = Store.private(job.tables, job.backend)
        self.holding, self.keys = Holding(self.store), {}
        for name, table in self.store.dense.items():
            table.weights[:] = job.initial[name]

    def fetch(self, keys, train):
        params = self.store.pull(keys, create=train)
        self.keys |= params.keys
        return params

    def commit(self, push):
        self.store.apply_mean([(push, self.keys)])
        self.meter.applied(1)


@pytest.mark.mpi
def test_a_strategy_with_fetch_commit_roles_and_options_passes():
    assert "equals one process" in check_strategy(Alone, most_ranks=2)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["allreduce", "ps-sync", "downpour", "heter"])
def test_a_subclass_sees_every_fetch_and_may_rebuild_the_push(name):
    fetches = []

    class Counting(STRATEGIES[name]):
        defaults = {"note": ""}  # noqa: RUF012

        def fetch(self, keys, train):
            fetches.append(train)
            return super().fetch(dict(keys), train)

        def commit(self, push):
            assert fetches
            super().commit(Push(dict(push.grads), push.samples, push.lr_scale))

    assert "learns" in check_strategy(Counting, note="x")
