"""The record's parts, and the table that is made from a record."""

import platform
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import datetime
from importlib.metadata import version
from statistics import median
from typing import Any

import foreign
from job import BATCH, LR, Setting
from outcome import Outcome
from sides import SAMPLES, Row

from psbench import machine

SCHEMA = 1
Json = dict[str, Any]


@dataclass
class Entry:
    title: str
    setting: Setting
    trials: list[Json] = field(default_factory=list)
    rounds: list[Outcome] = field(default_factory=list)
    stopped: str | None = None


def facts(started: datetime, best_auc: dict[str, float | None]) -> Json:
    launcher = subprocess.check_output(["mpirun", "--version"], text=True).splitlines()[:2]
    own = {name: version(name) for name in ("psbench", "numpy", "numba", "mpi4py")}
    own |= {"python": platform.python_version(), "mpirun": " ".join(" ".join(launcher).split())}
    return {
        "peers_schema": SCHEMA,
        "started": started.isoformat(timespec="seconds"),
        "elapsed_s": round((datetime.now().astimezone() - started).total_seconds()),
        "processor": machine.processor_name(),
        "cores": len(machine.allowed_cores()),
        "versions": {"psbench": own} | foreign.versions,
        "work": {"samples": SAMPLES, "batch_size": BATCH, "lr": LR, "best_aucs": best_auc},
    }


def ratios(row: Row, entries: dict[str, Entry]) -> Json:
    """Each pairs the two sides of one round."""
    pairs = zip(entries[row.ours].rounds, entries[row.other].rounds, strict=False)
    found = [getattr(ours, row.quantity) / getattr(other, row.quantity) for ours, other in pairs]
    spread = {"median": median(found), "least": min(found), "most": max(found)} if found else {}
    return asdict(row) | {"ratios": found} | spread


def table(record: Json) -> str:
    lines = [
        ["psbench", "Beside", "Aim", "Median", "Range", "Speeds", "AUC", "Settings"],
        ["---"] * 8,
    ]
    for row in record["rows"].values():
        sides = [record["sides"][row[name]] for name in ("ours", "other")]
        cells = [*(side["title"] for side in sides), str(row["aim"] or "")]
        if reasons := [side["stopped"] for side in sides if side["stopped"]]:
            lines.append([*cells, "stopped", "", "", "", reasons[0].replace("|", "/")])
            continue
        missed = "**" if row["median"] < (row["aim"] or 0) else ""
        cells += [
            f"{missed}{row['median']:.2f}{missed}",
            f"{row['least']:.2f} to {row['most']:.2f}",
            " / ".join(_speed(side, row["quantity"]) for side in sides),
            " / ".join(map(_accuracy, sides)),
            " / ".join(map(_setting, sides)),
        ]
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _speed(side: Json, quantity: str) -> str:
    value = median(outcome[quantity] for outcome in side["rounds"])
    return f"{value / 1e9:.1f} GB/s" if quantity == "bytes_per_s" else f"{round(value, -3):,.0f}"


def _accuracy(side: Json) -> str:
    for name, form in (("auc", "{:.4f}"), ("norm", "norm {:.2f}")):
        if None not in (values := [outcome[name] for outcome in side["rounds"]]):
            return form.format(median(values))
    return "none"


def _setting(side: Json) -> str:
    return ", ".join(
        name.replace("_", " ") if value is True else f"{name} {value}"
        for name, value in side["setting"].items()
        if value is not False
    )
