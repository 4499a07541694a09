"""The two commands, run as users run them."""

import re

from helpers import launch, probabilities, write_table


def test_train_then_infer_on_other_ranks_then_diverge(tmp_path):
    table, model = write_table(tmp_path / "clicks.csv", 3000), tmp_path / "model"
    config = tmp_path / "train.toml"
    config.write_text('strategy = "ps-async"\nsave-every = 1000\nresume = false\n')
    trained = launch("train", "--config", config, "--data", table, "--checkpoint", model, ranks=3)
    assert trained.returncode == 0, trained.stderr
    [auc] = re.findall(r"AUC ([\d.]+)", trained.stdout)
    assert float(auc) > 0.85
    assert trained.stderr.count("saving") + trained.stderr.count("saved") == 3

    out = tmp_path / "out.csv"
    predicted = launch("infer", "--checkpoint", model, "--data", table, "--out", out)
    assert predicted.returncode == 0, predicted.stderr
    assert out.read_text().startswith("row,probability\n1,")
    assert len(probabilities(out)) == 3000

    good = (model / "manifest.json").read_text()
    more = ("--resume", "--epochs", 2, "--lr", 1e300)
    diverged = launch("train", "--checkpoint", model, *more, ranks=2)
    assert (diverged.returncode, diverged.stderr.count("diverged")) == (1, 1), diverged.stderr
    assert (model / "manifest.json").read_text() == good


def test_each_command_takes_only_its_own_flags():
    for command, foreign in (("run", "--save-every"), ("train", "--repeats"), ("infer", "--lr")):
        done = launch(command, foreign, 1)
        assert done.returncode == 2
        assert re.search(f"No such option.*{foreign}.* See psbench {command} --help", done.stderr)
