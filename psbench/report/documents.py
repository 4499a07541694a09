"""A study as one HTML page, as Markdown, and as CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from psbench.errors import InputError
from psbench.files import as_cell, printable
from psbench.predict.buying import Advice
from psbench.report import advice as words
from psbench.report import terminal, verdict
from psbench.report.study import Study, outcome

_MOST_DRAWN = 24  # runs, and series, that get plots; a page of more would be slow to make and open
_PLAIN_COLUMNS = (
    *("strategy", "workers", "servers", "skipped", "diverged", "lr", "sparse_lr", "global_batch"),
    *("updates", "samples", "samples_per_s", "score", "loss", "time_to_target_s"),
    *("bytes_per_sample", "exchange_s", "straggling_s"),
)


def html(study: Study) -> str:
    return _page("report.html", study=study, most_drawn=_MOST_DRAWN)


def advice_page(advice: Advice) -> str:
    return _page("advice.html", advice=advice, words=words)


def _page(template: str, **values: Any) -> str:
    from psbench.report import figures  # only a page pays for importing matplotlib

    def plot(name: str, *arguments: Any) -> Markup:
        return Markup(figures.svg(getattr(figures, name), *arguments))  # matplotlib escapes text

    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    return _rendered(template, shown, plot=plot, colour=figures.colour, **values)


def markdown(study: Study) -> str:
    def escaped(value: Any) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(str(value)))

    return _rendered("report.md", escaped, study=study)


def spreadsheet(study: Study) -> str:
    """A row for each strategy of each run."""
    rows = []
    for run in study.runs:
        record, cluster = run.record, run.record.cluster
        best = verdict.winners(record)
        causes = {found.strategy: found.cause for found in verdict.bottlenecks(record)}
        shared = {
            "started": record.started,
            "data": record.data.name,
            "ranks": cluster.ranks,
            "nodes": cluster.nodes,
            "network": cluster.network,
            "straggler": record.config.get("straggler"),
        }
        # An axis such as `servers` or `lr` is what was asked; the column of that name is what ran.
        shared |= {f"axis_{axis}": value for axis, value in run.at.items() if axis not in shared}
        for result in record.results:
            row = shared | {name: getattr(result, name) for name in _PLAIN_COLUMNS}
            row |= {f"{phase}_s": (result.phases_s or {}).get(phase) for phase in terminal.PHASES}
            row |= {
                "repeats": len(result.repeats),
                "staleness_mean": (result.staleness or {}).get("mean"),
                "check_passed": result.check and result.check.passed,
                "wins": result in best,
                "bottleneck": causes.get(result.strategy),
                "outcome": verdict.standing(record, best) if result in best else None,
                "metric": record.metric.name,
                "higher_is_better": record.metric.higher_is_better,
                "target": record.target,
                "steady_samples_per_s": result.steady_samples_per_s,
                "crosses_nodes": result.crosses_nodes,
                "simulated": cluster.simulated,
                "simulated_core_each_s": result.core_each and result.core_each.time_to_target_s,
                "simulation_error": record.simulation_error and record.simulation_error.median,
            }
            rows.append({_inert(name): _inert(value) for name, value in row.items()})
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]) if rows else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def save(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another file.") from error
    print(f"Report: {printable(str(path))}", flush=True)


def save_page(study: Study, path: Path | str) -> None:
    if path != "none":
        save(Path(path), html(study).encode())


def _inert(value: Any) -> Any:
    return as_cell(value) if isinstance(value, str) else value


def _rendered(template: str, finalize: Callable[[Any], Any], **extras: Any) -> str:
    environment = Environment(
        loader=PackageLoader("psbench.report"),
        autoescape=template.endswith(".html"),
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"terminal": terminal, "verdict": verdict, "outcome": outcome} | extras
    return environment.get_template(template).render()
