"""How far predictions were from measurements, as `scripts/predict-check` last found."""

import json
from importlib.resources import files
from typing import Any


def measured_error() -> dict[str, Any]:
    """The check's summary, without its single runs."""
    return json.loads(files(__package__).joinpath("measured_error.json").read_text())["summary"]


def in_words(error: dict[str, Any]) -> str:
    return (
        f"On {error['runs']} runs of {', '.join(error['strategies'])} on up to "
        f"{error['most_hosts']} simulated hosts, predicted speeds were off by "
        f"{error['median_error']:.0%} (median) and {error['worst_error']:.0%} (worst), and named "
        f"the fastest in {error['winners_named']} of {error['cases']} cases."
    )
