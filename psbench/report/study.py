"""Several records: what tells them apart, and whether a new one is worse beyond their noise."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from psbench.bench import RunSettings
from psbench.config import flag
from psbench.errors import InputError, counted
from psbench.evidence import LEAST_REPEATS, t_95
from psbench.metric import Metric
from psbench.record import INCIDENTAL, Record, Result, crossing
from psbench.report.verdict import across_nodes, judge, ranking, standing, winners

_SCORE_TOLERANCE = 0.002  # of a score above 1, that share of it
_MOST_COLUMNS = 4
_JOINTS = {"ahead": "", "equal": " = ", "undecided": " or "}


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
        # An axis is a fact that tells apart some records which the axes before it do not. A slow
        # rank is named in any case, or its effect would be put down to those.
        self.axes: list[str] = []
        for name in dict.fromkeys(name for own in facts for name in own):
            before = [] if name == "straggler" else self.axes
            if _distinct(facts, [*before, name]) > _distinct(facts, before):
                self.axes.append(name)
        runs = [
            Run(record, {axis: own.get(axis) for axis in self.axes})
            for record, own in zip(records, facts, strict=True)
        ]
        self.runs = sorted(runs, key=lambda run: [_order(value) for value in run.at.values()])

    @classmethod
    def read(cls, paths: Sequence[Path], target: float | None = None) -> "Study":
        """A folder stands for the .json files in it. A target decides each record again."""
        files = []
        for path in paths:
            found = sorted(path.glob("*.json")) if path.is_dir() else [path]
            if not found:
                raise InputError(
                    f"{path} holds no .json record. Give the folder of a run or sweep."
                )
            files += found
        records = [Record.read(file) for file in dict.fromkeys(files)]
        if target is None:
            return cls(records)
        if len({record.metric for record in records}) > 1:
            raise InputError("--target needs records of one metric. Report each metric's apart.")
        return cls([record.with_target(target) for record in records])

    def grid(self) -> tuple[list[str], dict[str, list[Run | None]]]:
        """The columns' names, and the runs of each row.

        With several axes the first makes the rows, or the columns if the map would be too wide.
        """
        down = self.axes[:1] if len(self.axes) > 1 else []
        across = self.axes[len(down) :]
        if down and len(self._labels(across)) > max(_MOST_COLUMNS, len(self._labels(down))):
            down, across = across, down
        columns = self._labels(across)
        rows: dict[str, list[Run | None]] = {n: [None] * len(columns) for n in self._labels(down)}
        for run in self.runs:
            rows[run.label(down)][columns.index(run.label(across))] = run
        return columns, rows

    def _labels(self, axes: list[str]) -> list[str]:
        in_order = sorted(self.runs, key=lambda run: [_order(run.at[axis]) for axis in axes])
        return list(dict.fromkeys(run.label(axes) for run in in_order))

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

    def provenance(self) -> list[str]:
        """Which runs are simulated, if any are, and how far that can be trusted."""
        simulated = [run.record for run in self.runs if run.record.cluster.simulated]
        if not simulated:
            return []
        which = "All runs are simulated."
        if len(simulated) < len(self.runs):
            which = "The runs that say so are simulated, and the others measured."
        return [f"{which} {simulated[-1].simulation_error or ''}".strip()]

    def verdict(self) -> str:
        """Of several runs: who wins how many."""
        counts = Counter[str]()
        for record in (run.record for run in self.runs):
            if len(best := winners(record)) > 1:
                counts[f"the leaders are {standing(record, best)} in"] += 1
            else:
                counts[f"{best[0].strategy} wins" if best else "no winner is named in"] += 1
        ordered = sorted(counts, key=lambda name: (not name.endswith("wins"), -counts[name]))
        parts = [f"{name} {counts[name]}" for name in ordered]
        return f"Of {counted(len(self.runs), 'run')}, {'; '.join(parts)}."


def outcome(record: Record) -> Outcome:
    best, ranked = winners(record), ranking(record)
    note = " (simulated)" if record.cluster.simulated else ""
    if not best:
        fastest = max(ranked, key=lambda result: result.samples_per_s or 0, default=None)
        return Outcome(
            None, "no winner", f"most samples/s: {fastest.strategy}{note}" if fastest else ""
        )
    detail, rivals = f"{best[0].time_to_target_s:.3g} s", [r for r in ranked if r is not best[0]]
    if len(best) > 1:
        detail += f", {standing(record, best)}"
    elif rivals and rivals[0].time_to_target_s:
        ratio = judge(record).margin(best[0], rivals[0]).ratio
        detail += f", {ratio:.{1 if ratio >= 1.1 else 2}f}× as soon as the next"
    across = ""
    if (able := across_nodes(record)) and not any(result.crosses_nodes for result in best):
        across = f"across nodes: {_joined(record, able)}"
    return Outcome(best[0].strategy, _joined(record, best), detail + note, across)


def _joined(record: Record, leaders: list[Result]) -> str:
    return _JOINTS[standing(record, leaders)].join(result.strategy for result in leaders)


def _facts(record: Record) -> dict[str, Any]:
    """In the order in which they are tried as axes. What was asked comes before what follows."""
    cluster, config = record.cluster, record.config
    usual = "shared memory" if cluster.nodes == 1 else f"{cluster.nodes} nodes"
    facts = {"data": record.data.name} | (record.sweep.point if record.sweep else {})
    facts |= {"data": record.data.name, "ranks": cluster.ranks, "network": cluster.network or usual}
    facts |= {"straggler": config.get("straggler"), "device": cluster.device}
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
    if axis in ("ranks", "nodes") and type(value) is int:
        return counted(value, axis[:-1])
    if axis == "straggler" and value is None:
        return "no straggler"
    return f"{axis.replace('_', ' ')} {'default' if value is None else value}"


class Change(NamedTuple):
    strategy: str
    figure: str
    old: str
    new: str
    change: str
    judgement: str

    @property
    def regressed(self) -> bool:
        return self.judgement == "WORSE"


def differences(old: Record, new: Record) -> list[str]:
    """What, beside the code, could explain a change."""
    found, sides = [], [_circumstances(old), _circumstances(new)]
    for topic in sides[0]:
        before, after = (side[topic] for side in sides)
        if changed := [
            f"{name} {before.get(name)} -> {after.get(name)}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]:
            found.append(f"The {topic} differ: {'; '.join(changed)}.")
    for name, record in (("OLD", old), ("NEW", new)):
        if not record.complete:
            found.append(f"{name} is an unfinished run.")
        if record.cluster.simulated:
            found.append(f"{name} is simulated. {record.simulation_error or ''}".strip())
    return found


def changes(old: Record, new: Record, tolerance: float) -> list[Change]:
    """`tolerance` is the share by which a speed or a time may worsen and not count."""
    sound = [{result.strategy: result for result in ranking(record)} for record in (old, new)]
    entered = {result.strategy: result for result in new.results}
    if not sound[0].keys() & entered.keys():
        raise InputError(
            "NEW has no strategy that OLD measured. Run both with the same --strategies."
        )
    if not (old.metric == new.metric or (old.metric.own and new.metric.own)):
        raise InputError(
            f"OLD is scored by {old.metric.name} and NEW by {new.metric.name}. Compare like jobs."
        )
    # Both are timed to the old target, unless the new runs ended before it.
    metric, raced = new.metric, old.raced or new.raced
    target = min(old.target, new.target, key=metric.merit) if new.raced else old.target
    found: list[Change] = []
    for name in (result.strategy for result in old.results if result.strategy in sound[0]):
        if name in sound[1]:
            found += _of_times(sound[0][name], sound[1][name], target, metric, tolerance)
            if not raced:  # a race ends at the target, whatever it could have reached
                found += _of_scores(sound[0][name], sound[1][name], metric)
        elif name in entered:
            found.append(Change(name, "state", "ok", _state(entered[name]), "", "WORSE"))
        else:
            found.append(Change(name, "state", "ok", "not entered", "", "unknown"))
    if old.raced and new.raced and old.target is not None and new.target is not None:
        found.append(_of_targets(old.target, new.target, metric))
    return found


def _of_targets(old: float, new: float, metric: Metric) -> Change:
    """One pilot set each, so their noise is unknown."""
    texts = metric.text(old), metric.text(new), f"{new - old:+.4f}"
    return Change("all", f"target {metric.name}", *texts, "not judged")


def _of_times(
    old: Result, new: Result, target: float | None, metric: Metric, tolerance: float
) -> Iterator[Change]:
    speeds = [[repeat.samples_per_s for repeat in result.repeats] for result in (old, new)]
    yield _ratio(old.strategy, "samples/s", speeds, "{:,.0f}", tolerance, better=1)

    # A miss counts as its whole run.
    reached = [[crossing(r.curve, target, metric) for r in result.repeats] for result in (old, new)]
    if all(reached[0]) and not any(reached[1]):
        judgement = "WORSE" if min(map(len, reached)) >= LEAST_REPEATS else "too few repeats"
        yield Change(old.strategy, "time to target", "reached", "missed", "", judgement)
    elif any(reached[0]):
        times = [
            [(at and at[0]) or r.seconds for at, r in zip(ats, result.repeats, strict=True)]
            for ats, result in zip(reached, (old, new), strict=True)
        ]
        yield _ratio(old.strategy, "time to target", times, "{:.3g} s", tolerance, better=-1)


def _of_scores(old: Result, new: Result, metric: Metric) -> Iterator[Change]:
    scores = [[r.score for r in result.repeats if r.score is not None] for result in (old, new)]
    if all(scores):
        shift, noise = _shift(*scores)
        change = f"{round(shift, 4) + 0.0:+.4f}" + (f" ± {noise:.4f}" if noise < math.inf else "")
        means = [fmean(side) for side in scores]
        judgement = _judged(metric.merit(shift), noise, _SCORE_TOLERANCE * max(1, abs(means[0])))
        before, after = map(metric.text, means)
        yield Change(old.strategy, metric.name, before, after, change, judgement)


def _ratio(
    strategy: str, figure: str, sides: list[list[float]], shape: str, tolerance: float, better: int
) -> Change:
    logs = [[math.log(value) for value in side] for side in sides]
    shift, noise = _shift(*logs)
    change = f"{math.expm1(shift):+.0%}"
    if noise < math.inf:
        change += f" ({math.expm1(shift - noise):+.0%} to {math.expm1(shift + noise):+.0%})"
    old, new = (shape.format(math.exp(fmean(side))) for side in logs)
    judgement = _judged(better * shift, noise, math.log1p(tolerance))
    return Change(strategy, figure, old, new, change, judgement)


def _shift(old: list[float], new: list[float]) -> tuple[float, float]:
    """The change in the mean, and half of Welch's 95% interval. Two runs' repeats are not pairs."""
    shift = fmean(new) - fmean(old)
    if min(len(old), len(new)) < LEAST_REPEATS:
        return shift, math.inf
    errors = [(variance(side) / len(side), len(side) - 1) for side in (old, new)]
    total = sum(error for error, _ in errors)
    if not total:
        return shift, 0.0
    freedom = 1 / sum((error / total) ** 2 / own for error, own in errors)
    return shift, t_95(freedom) * math.sqrt(total)


def _judged(gain: float, noise: float, tolerance: float) -> str:
    if noise == math.inf:
        return "too few repeats"
    if abs(gain) <= max(noise, tolerance):
        return "within noise"
    return "better" if gain > 0 else "WORSE"


def _state(result: Result) -> str:
    if result.check and not result.check.passed:
        return "failed its check"
    return "diverged" if result.diverged else "skipped" if result.skipped else "not run"


def _circumstances(record: Record) -> dict[str, dict[str, Any]]:
    # A setting that is newer than a record had its default there.
    settings = RunSettings().flat() | record.config
    machine = asdict(record.cluster)
    return {
        "settings": {flag(name): v for name, v in settings.items() if name not in INCIDENTAL},
        "data": {name: v for name, v in asdict(record.data).items() if name != "best_auc"},
        "versions": machine.pop("versions"),
        "machines": machine,
    }
