"""What `learn` found, for the terminal."""

from psbench.files import printable
from psbench.record import Record, crossing
from psbench.report.terminal import console, ruled, say

_SHARES = (16, 4, 1)  # the targets are one worker's scores after one such part of its run


def print_learning(record: Record) -> None:
    metric, alone = record.metric, record.results[0].repeats[0].curve
    end = max(alone, key=lambda point: metric.merit(point.validation_score)).samples
    points = (next(p for p in alone if p.samples * part >= end) for part in _SHARES)
    targets = sorted({point.score for point in points}, key=metric.merit)
    table = ruled("run", "batch", "staleness", "lr", *(printable(metric.at(t)) for t in targets))
    for column in table.columns[1:]:
        column.justify = "right"
    for result in filter(lambda result: result.repeats, record.results):
        reached = (crossing(result.repeats[0].curve, target, metric) for target in targets)
        cells = (f"{at[1]:,.0f}" if at else "not reached" for at in reached)
        staleness = f"{(result.staleness or {})['mean']:.0f}"
        table.add_row(
            result.strategy, f"{result.global_batch:,}", staleness, f"{result.lr:.2g}", *cells
        )
    say("Samples to reach each score, at the learning rate that was best on validation rows:")
    console().print(table, "")
    say("Next: give this record to psbench predict, with a record of a run for the speeds.")
    console().print(printable(f"Record: {record.config['out']}"), soft_wrap=True)
    say(*(f"Warning: {warning}" for warning in record.warnings), stderr=True)
