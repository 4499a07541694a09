import json

import pytest
import typer
from typer.testing import CliRunner

from psbench.cli.reading import data


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(data)

    def run(text, *flags):
        path = tmp_path / "table.csv"
        path.write_text(text, encoding="utf-8")
        return CliRunner().invoke(app, [str(path), *flags], catch_exceptions=False).output

    return run


def test_json_counts_keys_by_slot(run):
    summary = json.loads(run("5,a,a,yes\n2,a,,no\n7,b,a,no\n", "--label", "4", "--json"))
    expected = {"format": "csv", "rows": 3, "positives": 1, "positive_label": "yes"}
    expected |= {"dense_features": 1, "slots": 2, "keys": 5, "unique_keys": 3}
    assert summary.items() >= expected.items()


def test_it_takes_the_flags_that_describe_a_file(run, tmp_path):
    flags = ["--slots", "y,a,b,c:float", "--dense", "a", "--ignore", "b", "--categorical", "c"]
    flags += ["--max-rows", "2", "--cache-dir", str(tmp_path / "cache")]
    output = run("1 0 2 5 6 1 7 1 0.5\n1 1 2 3 4 1 7 1 0.5\nbroken\n", *flags)
    assert "2 dense, 1 categorical" in output
    assert (tmp_path / "cache").is_dir()


def test_the_users_text_is_shown_as_text_within_100_columns(run):
    output = run(f"[red]a[/red],{'long' * 40},label\n\x1b[2J:smile:,{'x' * 200},1\nb,c,0\n")
    assert "[red]a[/red]" in output
    assert "\\x1b[2J:smile:" in output
    assert "\x1b" not in output
    assert "comma-separated, with a header" in output
    assert max(map(len, output.splitlines())) <= 100
