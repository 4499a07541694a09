"""Measures psbench beside its peers and its limits, writes a record, and prints a table."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import ours
from export import EXPORTS
from job import Job
from outcome import Stopped
from sides import ROWS, SAMPLES, SIDES

import report
from psbench.errors import InputError
from psbench.files import replacing, require_writable
from report import Entry


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/peers/run", description=__doc__)
    parser.add_argument("--only", help=f"rows, with commas between: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    default = Path(f"results/peers-{datetime.now():%Y%m%d-%H%M%S}.json")
    parser.add_argument("--out", type=Path, default=default, help="the record's .json file")
    given = parser.parse_args()
    given.only = list(ROWS) if given.only is None else given.only.split(",")
    if unknown := set(given.only) - ROWS.keys():
        parser.error(f"unknown row {unknown.pop()!r}. Choose from {', '.join(ROWS)}.")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("the comparison needs two cores.")
    try:
        require_writable("--out", given.out, ".json")
    except InputError as error:
        parser.error(str(error))
    return given


@contextmanager
def attempt(doing: str, entry: Entry) -> Iterator[None]:
    print(f"{datetime.now():%H:%M:%S} {doing}", file=sys.stderr)
    try:
        yield
    except Stopped as error:
        entry.stopped = str(error)
        print(f"stopped: {error}", file=sys.stderr)


def choose_setting(name: str, entry: Entry, folder: Path) -> None:
    side = SIDES[name]
    if len(side.candidates) > 1:
        with attempt(f"{name}: trying {len(side.candidates)} settings", entry):
            outcomes = side.measure(
                Job(folder / side.workload, side.trial_samples, 0), side.candidates
            )
            entry.trials = [
                {"setting": setting, "samples_per_s": outcome.samples_per_s}
                for setting, outcome in zip(side.candidates, outcomes, strict=True)
            ]
            entry.setting = max(entry.trials, key=lambda t: t["samples_per_s"])["setting"]


def main() -> None:
    given, started = arguments(), datetime.now().astimezone()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # every side inherits these
    rows = {name: row for name, row in ROWS.items() if name in given.only}
    names = [name for row in rows.values() for name in (row.ours, row.other)]
    entries = {name: Entry(SIDES[name].title, SIDES[name].candidates[0]) for name in names}
    with tempfile.TemporaryDirectory(prefix="peers-") as temporary, ours.launches:
        folder = Path(temporary)
        best_auc = {
            workload: EXPORTS[workload](folder / workload, SAMPLES).best_auc
            for workload in sorted({SIDES[name].workload for name in names})
        }
        for name, entry in entries.items():
            choose_setting(name, entry, folder)
        for seed in range(given.rounds):
            for name, entry in entries.items():
                if not entry.stopped:
                    with attempt(f"{name}: round {seed + 1} of {given.rounds}", entry):
                        job = Job(folder / SIDES[name].workload, SAMPLES, seed)
                        entry.rounds += SIDES[name].measure(job, [entry.setting])
            record = report.facts(started, best_auc) | {
                "complete": seed + 1 == given.rounds,
                "sides": {name: asdict(entry) for name, entry in entries.items()},
                "rows": {name: report.ratios(row, entries) for name, row in rows.items()},
            }
            with replacing(given.out) as file:
                file.write(json.dumps(record, indent=1, allow_nan=False) + "\n")
    print(report.table(record))
    print(f"The record is {given.out}.", file=sys.stderr)
    sys.exit(any(entry.stopped for entry in entries.values()))


main()
