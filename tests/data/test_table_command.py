import json

import pytest
import typer
from typer.testing import CliRunner

from psbench.cli.data import data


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


def test_the_users_text_is_shown_as_text_within_100_columns(run):
    output = run(f"[red]a[/red],{'long' * 40},label\n\x1b[2J:smile:,{'x' * 200},1\nb,c,0\n")
    assert "[red]a[/red]" in output
    assert "\\x1b[2J:smile:" in output
    assert "\x1b" not in output
    assert "comma-separated, with a header" in output
    assert max(map(len, output.splitlines())) <= 100
