"""Whether a new record is worse than an old one, beyond the noise of their repeats."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean, variance
from typing import Any, NamedTuple

from psbench.bench import RunSettings
from psbench.config import flag
from psbench.errors import InputError
from psbench.record import INCIDENTAL, Record, Result, crossing
from psbench.report.verdict import LEAST_REPEATS, ranking, t_95

_AUC_TOLERANCE = 0.002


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
    return found + [
        f"{name} is an unfinished run."
        for name, record in (("OLD", old), ("NEW", new))
        if not record.complete
    ]


def changes(old: Record, new: Record, tolerance: float) -> list[Change]:
    """`tolerance` is the share by which a speed or a time may worsen and not count."""
    sound = [{result.strategy: result for result in ranking(record)} for record in (old, new)]
    entered = {result.strategy: result for result in new.results}
    if not sound[0].keys() & entered.keys():
        raise InputError(
            "NEW has no strategy that OLD measured. Run both with the same --strategies."
        )
    found: list[Change] = []
    for name in (result.strategy for result in old.results if result.strategy in sound[0]):
        if name in sound[1]:
            found += _of_figures(sound[0][name], sound[1][name], old.target_auc, tolerance)
        elif name in entered:
            found.append(Change(name, "state", "ok", _state(entered[name]), "", "WORSE"))
        else:
            found.append(Change(name, "state", "ok", "not entered", "", "unknown"))
    return found


def _of_figures(
    old: Result, new: Result, target: float | None, tolerance: float
) -> Iterator[Change]:
    speeds = [[repeat.samples_per_s for repeat in result.repeats] for result in (old, new)]
    yield _ratio(old.strategy, "samples/s", speeds, "{:,.0f}", tolerance, better=1)

    # Both are timed to the old target, since each run sets its own. A miss counts as its run.
    reached = [[crossing(r.curve, target) for r in result.repeats] for result in (old, new)]
    if all(reached[0]) and not any(reached[1]):
        judgement = "WORSE" if min(map(len, reached)) >= LEAST_REPEATS else "too few repeats"
        yield Change(old.strategy, "time to target", "reached", "missed", "", judgement)
    elif any(reached[0]):
        times = [
            [(at and at[0]) or r.seconds for at, r in zip(ats, result.repeats, strict=True)]
            for ats, result in zip(reached, (old, new), strict=True)
        ]
        yield _ratio(old.strategy, "time to target", times, "{:.3g} s", tolerance, better=-1)

    aucs = [[r.auc for r in result.repeats if r.auc is not None] for result in (old, new)]
    if all(aucs):
        shift, noise = _shift(*aucs)
        change = f"{shift:+.4f}" + (f" ± {noise:.4f}" if noise < math.inf else "")
        means = [f"{fmean(side):.4f}" for side in aucs]
        judgement = _judged(shift, noise, _AUC_TOLERANCE)
        yield Change(old.strategy, "AUC", means[0], means[1], change, judgement)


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
