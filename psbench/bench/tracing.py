"""Every rank's timeline, in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from psbench.bench.results import Standing
from psbench.cluster.meter import PHASES
from psbench.files import replacing

_MOST_SPANS = 1_000_000  # in a file: about 80 MB


def spans_per_rank(ranks: int, strategies: int) -> int:
    return max(1, _MOST_SPANS // (ranks * strategies))


def write_trace(path: Path, standings: list[Standing], most_spans: int) -> None:
    """Each strategy is a process and each rank a thread. All start at 0, to lie side by side."""
    with replacing(path) as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[')
        for number, event in enumerate(_events(standings, most_spans)):
            file.write(("," if number else "") + json.dumps(event, separators=(",", ":")) + "\n")
        file.write("]}\n")


def _events(standings: list[Standing], most_spans: int) -> Iterator[dict[str, Any]]:
    for process, standing in enumerate(standings, start=1):
        if not (standing.entrant and standing.measurements):
            continue
        timelines = standing.measurements[0].timelines
        origin_s = min(spans[0, 1] for spans in timelines if len(spans))
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": standing.name}}
        for rank, spans in enumerate(timelines):
            if not len(spans):
                continue
            role = "server" if rank in standing.entrant.team.roles.servers else "worker"
            name = f"rank {rank}: {role}" + (" (cut short)" if len(spans) == most_spans else "")
            # Perfetto takes a thread's number to be unique among all processes.
            thread = {"pid": process, "tid": process * 100_000 + rank}
            yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": name}}
            # Whole microseconds from the same ends, or rounding would make neighbours overlap.
            ends_us = ((spans[:, 1:] - origin_s) * 1e6).astype(int).tolist()
            for phase, (start, end) in zip(spans[:, 0], ends_us, strict=True):
                yield {
                    "ph": "X",
                    "name": PHASES[int(phase)],
                    **thread,
                    "ts": start,
                    "dur": end - start,
                }
