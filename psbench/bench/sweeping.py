"""One run for each point of a grid of settings, into one folder."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from psbench import events
from psbench.bench import RunSettings, runner
from psbench.bench.recording import network_label
from psbench.cluster.hardware import KEYS, hardware_of, number_or_text, with_keys
from psbench.cluster.simulated import simulate
from psbench.cluster.topology import Cluster
from psbench.config import choose, flag, listed, value_of
from psbench.data.source import Progress, quiet, time_left
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.record import INCIDENTAL, CutShortError, Record, Sweep
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import overlay

Values = dict[str, Any]  # of settings, by name
_OPTIONS = RunSettings.declared()
_MOST_POINTS = 10_000


class _Point(NamedTuple):
    """One point of the sweep."""

    sweep: Sweep
    ranks: int
    settings: RunSettings
    path: Path


def axes_of(text: str, ranks: int, simulated: bool = False) -> dict[str, list[Any]]:
    """From NAME=VALUE,VALUE,NAME=VALUE. Without any, the ranks double up to all of them.

    If they are `simulated`, their nodes do that, and `ranks` counts those.
    """
    kinds = {name: declared.kind for name, declared in _OPTIONS.items()} | {"ranks": int}
    kinds |= dict.fromkeys(KEYS, number_or_text)
    axes: dict[str, list[Any]] = {}
    name = None
    for item in listed(text):
        if "=" in item:
            name, _, item = item.partition("=")
            name = choose("axis", name.replace("-", "_"), [k for k in kinds if k not in INCIDENTAL])
            if name in axes:
                raise InputError(f"--over names {name} twice. Give all its values at once.")
            axes[name] = []
        if name is None:
            raise InputError(f"--over {text} must be NAME=VALUE,VALUE, such as ranks=2,4,8.")
        if (value := _value(name, kinds[name], item)) not in axes[name]:
            axes[name].append(value)
    if "simulate" in axes or (simulated and "ranks" in axes):
        raise InputError("to vary a simulation, name its keys: --over nodes=2,4,8, for example.")
    if not simulated and (keys := axes.keys() & KEYS):
        raise InputError(f"--over {min(keys)} varies a simulated cluster: add --simulate.")
    if not all(count and 1 <= count <= ranks for count in axes.get("ranks", [])):
        raise InputError(f"--over ranks must be from 1 to {ranks}. For more, raise mpirun -n.")
    if prod(map(len, axes.values())) > _MOST_POINTS:
        raise InputError(f"--over makes more than {_MOST_POINTS:,} points. Give fewer values.")
    doubling = sorted({2**power for power in range(1, ranks.bit_length())} | {ranks})
    return axes or {"nodes" if simulated else "ranks": doubling}


def _value(name: str, kind: Any, text: str) -> Any:
    if text == "none" and name in _OPTIONS and _OPTIONS[name].default is None:
        return None
    if name == "strategies":
        return text.replace("+", ",")
    return value_of(kind, text, f"--over gives {name} {text!r}")


def sweep(
    cluster: Cluster, given: Values, over: str, scaling: str, folder: Path, progress: Progress
) -> list[Path]:
    """Collective. Runs the points that the folder lacks, and returns every point's file."""
    everyone = cluster.everyone
    points = list(_points(given, over, scaling, folder, cluster.size))
    finished = everyone.broadcast(everyone.on_first(lambda: _finished(folder, points))) or []
    parts: dict[int, Cluster | None] = {cluster.size: cluster}
    for ranks in sorted({at.ranks for at in points if not at.settings.hardware} - {cluster.size}):
        group = everyone.subgroup(range(ranks), everyone.waiter)
        parts[ranks] = Cluster.of(group.comm, everyone.waiter.timeout_s) if group else None
    largest = max(points, key=lambda at: at.ranks)

    def on_ranks_of(at: _Point, work: Callable[[Cluster], Any]) -> Any:
        """The first rank's outcome. The ranks outside sleep, for as long as it takes."""
        if hardware := at.settings.hardware:
            return simulate(hardware, work, at.settings.timeout)[0]
        part = parts[at.ranks]
        return everyone.broadcast(everyone.together(lambda: part and work(part)))

    started, measured = time.monotonic(), 0
    to_measure = sum(at.path.name not in finished for at in points)
    for number, at in enumerate(points):
        where = ", ".join(f"{name} {value}" for name, value in at.sweep.point.items())

        def told(doing: str, done: float, number: int = number, where: str = where) -> None:
            progress(f"{where}: {doing}", (number + done) / len(points))

        if at.path.name in finished:
            told("already measured", 1)
            continue
        left = time_left(time.monotonic() - started, measured / to_measure)
        told(f"point {measured + 1} of {to_measure}{left}", 0)
        settings, measured = at.settings, measured + 1
        if at.sweep.scaling:
            told("sizing the job", 0)
            sizes = on_ranks_of(largest, partial(_sizes, settings))
            if at.sweep.scaling == "weak":
                sizes["samples"] = max(1, sizes["samples"] * at.ranks // largest.ranks)
                sizes["cap"] = settings.cap  # work for each rank is fixed, unless a race is asked
            settings = replace(settings, epochs=None, **sizes)
        on_ranks_of(at, partial(_run, settings, told, at.sweep))
        gc.collect()
    return [at.path for at in points]


def _points(given: Values, over: str, scaling: str, folder: Path, ranks: int) -> Iterator[_Point]:
    hardware = hardware_of(given.get("simulate"))
    axes = axes_of(over, hardware.nodes if hardware else ranks, bool(hardware))
    scales = bool(axes.keys() & {"ranks", "nodes", "ranks_per_node"})
    scaling = choose("--scaling", scaling, ["strong", "weak"])
    if scaling == "weak" and not scales:
        raise InputError(
            "--scaling weak needs ranks as an axis: add --over ranks=2,4,8, or in a "
            "simulation nodes=2,4,8."
        )
    if both := axes.keys() & given.keys():
        raise InputError(f"{flag(min(both))} is both set and an axis of --over. Drop one.")
    shared = {
        name: value
        for name, value in given.items()
        if name not in INCIDENTAL and value != _OPTIONS[name].default
    } | {
        "axes": sorted(axes),
        "ranks": max(axes.get("ranks", [ranks])),
        "scaling": scaling,
        "network": network_label(),
    }
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        own = {name: value for name, value in point.items() if name in _OPTIONS}
        if hardware:
            keys = {name: value for name, value in point.items() if name in KEYS}
            own["simulate"] = with_keys(given["simulate"], keys)
        named = (f"{name}={quote(str(point[name]), safe='')}" for name in sorted(point))
        path = folder / f"{','.join(named)}.json"
        settings = replace(RunSettings.of(**overlay(given, own)), out=str(path), html="none")
        at = Sweep(point=point, scaling=scaling if scales else None, shared=shared)
        own_ranks = settings.hardware.ranks if settings.hardware else point.get("ranks", ranks)
        yield _Point(at, own_ranks, runner.checked(settings, own_ranks), path)


def _finished(folder: Path, points: list[_Point]) -> list[str]:
    """The names of the folder's complete records. All must belong to this sweep."""
    require_writable("--out", points[0].path, ".json")
    finished, ours = [], points[0].sweep.shared
    for path in sorted(folder.glob("*.json")):
        try:
            record = Record.read(path)
        except CutShortError:
            if any(path == at.path for at in points):
                continue
            raise
        if record.sweep is None:
            raise InputError(
                f"{folder} holds {path.name}, which no sweep made. Give another --out."
            )
        theirs = record.sweep.shared
        if changes := [
            f"{name} was {theirs.get(name, 'the default')} and is {ours.get(name, 'the default')}"
            for name in sorted(ours.keys() | theirs.keys())
            if ours.get(name) != theirs.get(name)
        ]:
            raise InputError(
                f"{folder} holds a sweep with other settings: {'; '.join(changes)}. Repeat that "
                "sweep's command to resume it, or give another --out."
            )
        if record.complete:
            finished.append(path.name)
    return finished


def _sizes(settings: RunSettings, part: Cluster) -> Values:
    """The defaults that depend on the rank count. Those of the largest hold for every count."""
    settled = make_plan(part, settings).settings
    names = "samples", "cap", "batch_size", "validation_rows"
    return {name: getattr(settled, name) for name in names}


def _run(settings: RunSettings, progress: Progress, at: Sweep, part: Cluster) -> None:
    record = runner.run(part, settings, quiet if part.rank else progress, at)
    runner.require_saved(part, record)
    if part.rank == 0:
        events.tell(events.SAVED)
