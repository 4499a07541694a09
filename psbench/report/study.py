"""Several records, and what tells them apart."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from psbench.errors import InputError
from psbench.record import INCIDENTAL, Record
from psbench.report.verdict import counted, leaders, margin, ranking, winners


class Outcome(NamedTuple):
    """A run in a few words."""

    leader: str | None
    title: str
    detail: str
    across: str = ""  # the best that can span nodes, where the winner cannot


class Run(NamedTuple):
    record: Record
    at: dict[str, Any]  # its value on each of the study's axes

    def label(self, axes: Iterable[str] | None = None) -> str:
        """Its place on these axes; by default, on all."""
        names = list(self.at if axes is None else axes)
        if len(names) > 1 and "straggler" in names and self.at["straggler"] is None:
            names.remove("straggler")
        return ", ".join(_word(name, self.at[name]) for name in names)


class Study:
    def __init__(self, records: Sequence[Record]) -> None:
        facts = [_facts(record) | {"run": n} for n, record in enumerate(records, start=1)]
        # An axis is a fact that tells apart some records which the axes before it do not.
        self.axes: list[str] = []
        for name in dict.fromkeys(name for own in facts for name in own):
            if _distinct(facts, [*self.axes, name]) > _distinct(facts, self.axes):
                self.axes.append(name)
        runs = [
            Run(record, {axis: own.get(axis) for axis in self.axes})
            for record, own in zip(records, facts, strict=True)
        ]
        self.runs = sorted(runs, key=lambda run: [_order(value) for value in run.at.values()])

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Study":
        """A folder stands for the .json files in it."""
        files = []
        for path in paths:
            found = sorted(path.glob("*.json")) if path.is_dir() else [path]
            if not found:
                raise InputError(
                    f"{path} holds no .json record. Give the folder of a run or sweep."
                )
            files += found
        return cls([Record.read(file) for file in dict.fromkeys(files)])

    def grid(self) -> tuple[list[str], dict[str, list[Run | None]]]:
        """The columns' names, and the runs of each row. With several axes the first makes rows."""
        down = self.axes[:1] if len(self.axes) > 1 else []
        across = self.axes[len(down) :]
        in_order = sorted(self.runs, key=lambda run: [_order(run.at[axis]) for axis in across])
        columns = list(dict.fromkeys(run.label(across) for run in in_order))
        rows: dict[str, list[Run | None]] = {}
        for run in self.runs:
            row = rows.setdefault(run.label(down), [None] * len(columns))
            row[columns.index(run.label(across))] = run
        return columns, rows

    def series(self) -> list[tuple[str, str, list[Run]]]:
        """Runs that differ on one numeric axis alone: that axis, what they share, and the runs."""
        found = []
        for axis in self.axes:
            groups: dict[str, list[Run]] = {}
            for run in self.runs:
                if axis != "run" and type(run.at[axis]) in (int, float):
                    groups.setdefault(run.label(a for a in self.axes if a != axis), []).append(run)
            found += [(axis, shared, runs) for shared, runs in groups.items() if len(runs) > 1]
        return found

    def verdict(self) -> str:
        """Of several runs: who wins how many."""
        counts = Counter[str]()
        for best in (winners(run.record) for run in self.runs):
            name = f"{best[0].strategy} wins" if len(best) == 1 else "a tie in"
            counts[name if best else "no winner is named in"] += 1
        ordered = sorted(counts, key=lambda name: (not name.endswith("wins"), -counts[name]))
        parts = [f"{name} {counts[name]}" for name in ordered]
        return f"Of {counted(len(self.runs), 'run')}, {'; '.join(parts)}."


def outcome(record: Record) -> Outcome:
    best, ranked = winners(record), ranking(record)
    if not best:
        fastest = max(ranked, key=lambda result: result.samples_per_s or 0, default=None)
        return Outcome(None, "no winner", f"most samples/s: {fastest.strategy}" if fastest else "")
    title, detail = " = ".join(r.strategy for r in best), f"{best[0].time_to_target_s:.3g} s"
    if len(best) > 1:
        detail += ", a tie"
    elif len(ranked) > 1 and ranked[1].time_to_target_s:
        detail += f", {margin(best[0], ranked[1])[0]:.1f}× as soon as the next"
    across, able = "", leaders([result for result in ranked if result.crosses_nodes])
    if able and not any(result.crosses_nodes for result in best):
        across = f"across nodes: {' = '.join(r.strategy for r in able)}"
    return Outcome(best[0].strategy, title, detail, across)


def _facts(record: Record) -> dict[str, Any]:
    """In the order in which they are tried as axes. What was asked comes before what follows."""
    cluster, config = record.cluster, record.config
    usual = "shared memory" if cluster.nodes == 1 else f"{cluster.nodes} nodes"
    facts = {"data": record.data.name} | (record.sweep.point if record.sweep else {})
    facts |= {"data": record.data.name, "network": cluster.network or usual}
    facts["straggler"] = config.get("straggler")
    facts |= {"ranks": cluster.ranks, "device": cluster.device}
    return facts | {k: v for k, v in config.items() if k not in facts and k not in INCIDENTAL}


def _distinct(facts: list[dict[str, Any]], names: list[str]) -> int:
    return len({tuple(repr(own.get(name)) for name in names) for own in facts})


def _order(value: Any) -> tuple[int, float, str]:
    if value in (None, "shared memory"):
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, str(value))


def _word(axis: str, value: Any) -> str:
    if axis in ("data", "network"):
        return str(value)
    if axis == "ranks":
        return counted(value, "rank")
    if axis == "straggler" and value is None:
        return "no straggler"
    return f"{axis.replace('_', ' ')} {'default' if value is None else value}"
