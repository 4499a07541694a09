"""The plots. Each function draws one on the axes that it is given."""

import io
import textwrap
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from statistics import median
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

from psbench.files import printable
from psbench.predict.buying import Advice
from psbench.record import Record, Result
from psbench.report.advice import titles
from psbench.report.study import Run, Study, outcome
from psbench.report.terminal import PHASES
from psbench.report.verdict import ranking, scope

_COLOURS = {
    "single": "#6b7280",
    "allreduce": "#2563eb",
    "hogwild": "#059669",
    "ps-sync": "#d97706",
    "ps-ssp": "#db2777",
    "ps-async": "#dc2626",
    "downpour": "#7c3aed",
    "geo": "#65a30d",
    "sharded": "#0891b2",
    "hybrid": "#92400e",
    "heter": "#1e3a8a",
    "ps-cached": "#c026d3",
    "ps-buffered": "#ea580c",
}
_OTHER_COLOURS = ("#0f766e", "#a21caf", "#a16207", "#4338ca", "#9f1239")
_PHASE_COLOURS = ("#1e3a8a", "#3b82f6", "#93c5fd", "#5eead4", "#f59e0b")
_BAR = 0.4  # of a row, to leave room for its label
_INK, _FAINT = "#1f2937", "#e5e7eb"
_STYLE: Any = {
    "text.parse_math": False,  # users' text is never a formula
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "psbench",  # the same record gives the same file
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
    "legend.fontsize": 9,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def colour(strategy: str) -> str:
    """The same in every plot and report. Twins and compressed entries share their strategy's."""
    name = strategy.partition("+")[0].partition("#")[0]
    other = _OTHER_COLOURS[zlib.crc32(printable(name).encode()) % len(_OTHER_COLOURS)]
    return _COLOURS.get(name, other)


def svg(draw: Callable[..., None], *arguments: Any) -> str:
    """One plot, small enough to be read on a phone, as an element of a page."""
    with _figure(4.8, 3.6) as figure:
        draw(figure.subplots(), *arguments)
        text = _saved(figure, "svg").decode()
    return text[text.index("<svg") :]


def overview(study: Study, kind: str) -> bytes:
    """The one picture that says the most: a run's race, a sweep's lines, or who wins where."""
    if len(study.runs) > 1 and not (len(study.axes) == 1 and study.series()):
        columns, rows = study.grid()
        with _figure(1.2 + 2.5 * len(columns), 0.9 + 1.15 * len(rows)) as figure:
            _winners(figure.subplots(), columns, rows)
            figure.suptitle("First to the target", fontweight="bold")
            figure.supxlabel(_hardware(study), size=8.5)
            return _saved(figure, kind)
    with _figure(10, 4) as figure:
        left, right = figure.subplots(1, 2)
        record = study.runs[-1].record
        if len(study.runs) == 1:
            race(left, record)
            curves(right, record, "seconds")
            figure.suptitle(printable(f"{record.data.name} {scope(record)}"), wrap=True)
            if study.provenance():
                figure.supxlabel(_hardware(study), size=8.5)
        else:
            axis, _, runs = study.series()[0]
            scaling(left, axis, runs, "time_to_target_s")
            scaling(right, axis, runs, "samples_per_s")
            figure.suptitle(printable(f"{record.data.name}, by {axis.replace('_', ' ')}"))
            figure.supxlabel(_hardware(study), size=8.5)
        return _saved(figure, kind)


def race(axes: Axes, record: Record) -> None:
    """Time to target: a bar at the median, and a dot for each repeat that got there."""
    ranked = ranking(record)
    for place, result in enumerate(ranked):
        times = [r.time_to_target_s for r in result.repeats if r.time_to_target_s]
        shade, seconds = colour(result.strategy), result.time_to_target_s
        if seconds:
            axes.barh(place, seconds, _BAR, color=shade)
            note = f"{seconds:.3g} s"
        else:
            seconds = median(repeat.seconds for repeat in result.repeats)
            axes.barh(place, seconds, _BAR, fill=False, hatch="////", edgecolor=shade)
            note = "missed"
        axes.plot(times, [place] * len(times), "o", ms=4, mfc="white", mec=_INK)
        # Above the bar's end, where no dot can lie.
        lifted: Any = {"textcoords": "offset points", "ha": "center", "va": "bottom", "size": 9}
        axes.annotate(note, (seconds, place - _BAR / 2), (0, 1), **lifted)
    _name_rows(axes, [result.strategy for result in ranked])
    axes.margins(x=0.1)
    axes.set_ylim(len(ranked) - 0.6, -0.7)
    goal = f"seconds to {record.metric.at(record.target)}"
    axes.set_xlabel("no target" if record.target is None else _wrapped(goal, 48))


def curves(axes: Axes, record: Record, against: str) -> None:
    """The score against seconds or samples: the median over the repeats that were still going."""
    seen = []
    for result in _measured(record):
        stops = zip_longest(*(repeat.curve for repeat in result.repeats))
        going = [[point for point in stop if point] for stop in stops]
        marks = [mark for mark in going if 2 * len(mark) >= len(result.repeats)]
        x = [median(getattr(point, against) for point in mark) for mark in marks]
        y = [np.median(np.array([point.score for point in mark], float)) for mark in marks]
        state = " (missed)" if record.target is not None and not result.time_to_target_s else ""
        state = " (diverged)" if result.diverged else state
        if result.check and not result.check.passed:
            state = " (failed its check)"
        _line(axes, x, y, result.strategy, state)
        if state:
            axes.plot(x[-1:], y[-1:], "x", ms=8, mew=2, color=colour(result.strategy))
        seen += [score for score in y[1:] if np.isfinite(score)]
    if record.target is not None:
        axes.axhline(record.target, color=_INK, lw=0.8, ls=":", label="target")
        seen.append(record.target)
    if seen:  # the untrained point would leave the race a sliver of the plot
        span = max(max(seen) - min(seen), 0.01)
        below, above = (0.3, 0.08) if record.metric.higher_is_better else (0.08, 0.3)
        axes.set_ylim(min(seen) - below * span, max(seen) + above * span)
    if against == "samples":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(
        xlabel=against,
        ylabel=_wrapped(f"{record.metric.name} on held-out rows", 32),
        xlim=(0, None),
    )
    _finish(axes)


def phases(axes: Axes, record: Record) -> None:
    results = [r for r in _measured(record) if sum((r.phases_s or {}).values())]
    shares = np.array([[(r.phases_s or {}).get(p, 0) for r in results] for p in PHASES], float)
    shares /= shares.sum(axis=0)
    lefts = shares.cumsum(axis=0) - shares
    for at, (name, shade) in enumerate(zip(PHASES.values(), _PHASE_COLOURS, strict=True)):
        axes.barh(range(len(results)), shares[at], 0.62, lefts[at], color=shade, label=name)
    _name_rows(axes, [result.strategy for result in results])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="of the mean worker's time", xlim=(0, 1))
    _legend_above(axes, len(PHASES))


def staleness(axes: Axes, results: list[Result]) -> None:
    """How old the weights behind each push were."""
    bins = max(len(result.staleness_histogram) for result in results)
    counts = [np.array(result.staleness_histogram) for result in results]
    _side_by_side(axes, results, [own / own.sum() for own in counts], filled=1)
    names = [str(n) if n < 2 else f"{2 ** (n - 1)}-{2**n - 1}" for n in range(bins)]
    axes.set_xticks(range(bins), names, rotation=45 if bins > 7 else 0)
    axes.set(xlabel="updates between a pull and its push", ylabel="of pushes")
    _finish(axes)


def server_load(axes: Axes, results: list[Result]) -> None:
    shares = []
    for result in results:
        run_s = median(repeat.seconds for repeat in result.repeats)
        shares.append([server.busy_s / run_s for server in result.server_loads])
    _side_by_side(axes, results, shares, filled=0.9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="server", ylabel="of the run, busy", ylim=(0, 1))
    _finish(axes)


def scaling(axes: Axes, axis: str, runs: list[Run], figure: str) -> None:
    """`figure` of each strategy along an axis. A cross at the top is a missed target."""
    x = [run.at[axis] for run in runs]
    sound = [{result.strategy: result for result in ranking(run.record)} for run in runs]
    for name in dict.fromkeys(r.strategy for run in runs for r in _measured(run.record)):
        y = np.array([getattr(own.get(name), figure, None) for own in sound], float)
        _line(axes, x, y, name)
        missed = [at for at, v, own in zip(x, y, sound, strict=True) if np.isnan(v) and name in own]
        top: Any = {"transform": axes.get_xaxis_transform(), "in_layout": False}
        axes.plot(missed, [0.97] * len(missed), "x", ms=8, mew=2, color=colour(name), **top)
    if min(x) > 0 and max(x) / min(x) >= 4:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(x, [f"{value:g}" for value in x])
    sweep = runs[0].record.sweep
    kind = (
        f" ({sweep.scaling} scaling)"
        if axis in ("ranks", "nodes") and sweep and sweep.scaling
        else ""
    )
    axes.set_xlabel(printable(axis.replace("_", " ") + kind))
    if figure == "samples_per_s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_ylabel("samples/s" if figure == "samples_per_s" else "seconds to target (×: missed)")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    _finish(axes)


def cost_against_time(axes: Axes, advice: Advice) -> None:
    """A line for each strategy and kind of node, through its numbers of nodes."""
    lifted: Any = {"xytext": (4, 3), "textcoords": "offset points", "size": 8}
    for offers in advice.lines():
        name, gpus = offers[0].prediction.strategy, offers[0].prediction.gpu_bytes
        label = None if name in axes.get_legend_handles_labels()[1] else name
        hours, costs = [offer.hours for offer in offers], [offer.cost or np.nan for offer in offers]
        axes.plot(
            hours, costs, "s-" if gpus else "o-", color=colour(name), lw=1.2, ms=3, label=label
        )
    for named in advice.shortlist():
        if named.cost:
            axes.annotate(str(named.nodes), (named.hours, named.cost), **lifted)
    if (choice := advice.choice) and choice.cost:
        axes.plot(
            *np.outer([choice.hours, choice.cost], choice.doubt), color=_INK, lw=6, alpha=0.15
        )
    if deadline_s := advice.job.deadline_s:
        axes.axvline(deadline_s / 3600, color=_INK, lw=0.8, ls=":", label="deadline")
    axes.set(xscale="log", xlabel="hours to the target, predicted", ylabel=titles(advice)[-2])
    if any(offer.cost for offer in advice.known):
        axes.set_yscale("log")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    _finish(axes)


def _winners(axes: Axes, columns: list[str], rows: dict[str, list[Run | None]]) -> None:
    for y, row in enumerate(rows.values()):
        for x, run in enumerate(row):
            if run is None:
                continue
            leader, title, detail, across = outcome(run.record)
            shade = colour(leader) if leader else "#9ca3af"
            axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, fc=shade, alpha=0.16, lw=0))
            axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.03, 0.92, fc=shade, lw=0))
            size = 12 if len(title) <= 18 else 8.5
            heading = _wrapped(title, 28)
            axes.text(x, y - 0.2, heading, ha="center", va="center", size=size, weight="bold")
            notes = "\n".join(_wrapped(note, 34) for note in (detail, across) if note)
            axes.text(x, y + 0.02, notes, ha="center", va="top", size=8.5)
    axes.set_xticks(range(len(columns)), [_wrapped(column, 24) for column in columns])
    _name_rows(axes, list(rows))
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)


def _hardware(study: Study) -> str:
    """A picture travels without its report, so it carries its scope."""

    def span(fact: str) -> str:
        counts = sorted({getattr(run.record.cluster, fact) for run in study.runs})
        return f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])

    facts = "; ".join(f"{fact}: {span(fact)}" for fact in ("ranks", "cores", "machines"))
    return "\n".join(_wrapped(line, 140) for line in study.provenance() or [facts])


def _measured(record: Record) -> list[Result]:
    return [result for result in record.results if result.repeats]


def _line(axes: Axes, x: Any, y: Any, strategy: str, note: str = "") -> None:
    style = "--" if "+" in strategy or "#" in strategy else "-"
    label = _wrapped(strategy + note, 40)
    axes.plot(x, y, style, marker="o", ms=3, lw=1.6, color=colour(strategy), label=label)


def _side_by_side(axes: Axes, results: list[Result], shares: list[Any], filled: float) -> None:
    """At 0, 1, 2 and so on, a bar for each result."""
    width = 0.8 / len(results)
    for place, (result, heights) in enumerate(zip(results, shares, strict=True)):
        x = np.arange(len(heights)) - 0.4 + (place + 0.5) * width
        shade, name = colour(result.strategy), _wrapped(result.strategy, 40)
        alpha = 1 if result.strategy in _COLOURS else 0.55
        axes.bar(x, heights, width * filled, color=shade, alpha=alpha, label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [_wrapped(name, 20) for name in names])
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, break_on_hyphens=False)


def _finish(axes: Axes) -> None:
    axes.grid(axis="y")
    longest = max(map(len, axes.get_legend_handles_labels()[1]), default=0)
    if longest:
        _legend_above(axes, max(1, 48 // (longest + 4)))


def _legend_above(axes: Axes, columns: int) -> None:
    spacing: Any = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, borderpad=0, **spacing)


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a glyph that only the browser's fonts have
        yield Figure((width, height), layout="constrained")


def _saved(figure: Figure, kind: str) -> bytes:
    stream = io.BytesIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type")) if kind == "svg" else None
    figure.savefig(stream, format=kind, dpi=160, metadata=metadata)
    return stream.getvalue()
