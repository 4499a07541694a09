"""Predicting a file's rows with a checkpoint, under any strategy."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from psbench.checkpoint.folder import Training
from psbench.cluster.topology import Cluster
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset, release_pages
from psbench.data.prepare import prepared_unseen
from psbench.data.source import Progress, Source, find_files
from psbench.errors import DivergedError, InputError, PsbenchError
from psbench.files import as_cell, printable, replacing, require_writable
from psbench.models.base import Model
from psbench.models.task import brings_batches
from psbench.runtime.loop import gathered_logits, in_batches, predict
from psbench.runtime.placement import Placement
from psbench.runtime.plan import Plan, make_plan, share_dataset
from psbench.runtime.saving import read_manifest
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import InferSettings, TrainSettings, resuming
from psbench.training.resuming import in_session, place_strategy
from psbench.training.schedule import TimeLeft
from psbench_kernels import Array

_ROWS_A_ROUND = 2**16  # of each worker; a round's predictions are written before the next begins
_NOT_GIVEN = ("out", "ranks_per_trainer")  # no setting of a training, and no flag of infer
_RUNS_ANYWHERE = "allreduce"


def infer(cluster: Cluster, asked: InferSettings, progress: Progress) -> int:
    """Collective. Writes the predictions, and returns how many."""
    if not (asked.checkpoint and asked.out):
        raise InputError("infer needs --checkpoint DIR, --data PATH and --out FILE.csv.")
    folder, out = Path(asked.checkpoint), Path(asked.out)
    named = asked.strategy and STRATEGIES.spelled(asked.strategy)
    manifest = read_manifest(cluster.everyone, folder)
    saved = manifest.training
    _require_fitting_rows(folder, saved, asked)
    cluster.everyone.on_first(lambda: _check_out(out, asked.data))
    given: dict[str, Any] = {
        name: value for name, value in vars(asked).items() if value and name not in _NOT_GIVEN
    }
    settings = with_known_names(resuming.inherit(saved, given, cluster.size, ["eval_rows"]))

    progress("preparing the data", 0)
    dataset = _prepared(cluster, folder, saved, asked) if asked.data else None
    plan = make_plan(cluster, replace(settings, samples=None, epochs=1, validation_rows=0), dataset)
    rows = plan.dataset.train if dataset else plan.dataset.test
    notes = resuming.notes_on_weights(cluster, folder, saved) + resuming.notes_on_label(plan)
    for note in (dataset.notes if dataset else []) + notes:
        progress(f"note: {note}", 0)
    trained = saved.settings["strategy"]
    placement = place_strategy(plan, named) if named else _as_trained(plan, trained, progress)
    resuming.require_memory(plan, placement, manifest.sparse_rows)
    model = plan.model(placement.backend)

    def work(strategy: Strategy) -> None:
        predict(strategy, model, rows.slice(0, min(2, len(rows))), 2)
        if plan.task._scored_by_batch:
            raise InputError(
                f"{asked.model} gives no output for each row by itself. Export it, and call the "
                "part that you need."
            )
        for note in resuming.notes_on_keys(plan, model, strategy) if dataset else []:
            progress(f"note: {note}", 0)
        from psbench_kernels.cpu.threads import limited_to  # Numba takes a while to import

        # How BLAS rounds may depend on its threads, and so on the number of ranks.
        with threadpool_limits(1), limited_to(1):
            rounds = _rounds(strategy, model, rows)
            if strategy.workers.rank == 0:
                _write(out, rounds, len(rows), plan, progress)
            else:
                for _ in rounds:
                    pass

    progress(f"loading the checkpoint under {placement.name}", 0)
    in_session(plan, placement, model, folder, manifest, lambda session: session.run(work))
    return len(rows)


def _require_fitting_rows(folder: Path, saved: Training, asked: InferSettings) -> None:
    """A task with batches of its own predicts its test batches, so any such task may be named."""
    problem = None
    if not saved.settings:
        problem = "in a program's own loop. Load it there, with its wrapper's load()"
    elif saved.encoding:
        resuming.require_named_model(folder, saved, asked.model)
        problem = None if asked.data else "on a file. Give the rows to predict as --data"
    elif saved.settings.get("workload"):
        problem = "on a generated workload, whose keys no file has. Train with --data"
    elif asked.data or not (asked.model and ":" in asked.model and brings_batches(asked.model)):
        problem = (
            f"on the batches of {saved.settings['model']}. In place of --data, give as --model a "
            "task with the same model, whose test batches are the rows to predict"
        )
    if problem:
        raise InputError(f"the checkpoint in {folder} was trained {problem}.")


def _prepared(cluster: Cluster, folder: Path, saved: Training, asked: InferSettings) -> Dataset:
    data, encoding = asked.data, saved.encoding
    assert data
    assert encoding
    dataset = share_dataset(
        cluster,
        data,
        lambda bar: prepared_unseen(Source.at(data, progress=bar), encoding, asked.cache_dir),
    )
    dataset = replace(dataset, encoding=encoding)
    return resuming.with_saved_vocabulary(cluster, folder, saved, dataset, grow=False)


def _as_trained(plan: Plan[TrainSettings], name: str, progress: Progress) -> Placement:
    try:
        return place_strategy(plan, name)
    except InputError as error:
        progress(f"note: {error} Using {_RUNS_ANYWHERE}.", 0)
        return place_strategy(plan, _RUNS_ANYWHERE)


def _rounds(strategy: Strategy, model: Model, rows: Batch) -> Iterator[Array]:
    """Collective. The first worker gets all logits, in order."""
    for part in in_batches(rows, strategy.workers.size * _ROWS_A_ROUND):
        yield gathered_logits(strategy, model, part) + np.float32(model.shift)
        release_pages()


def _write(
    out: Path, rounds: Iterator[Array], rows: int, plan: Plan[Any], progress: Progress
) -> None:
    """The outputs of a model with a loss of its own need not be logits, and stay as they are."""
    done, raw = 0, plan.task.loss
    time_left = TimeLeft(rows)
    try:
        with replacing(out) as file:
            writer = csv.writer(file, lineterminator="\n")
            for outputs in rounds:
                outputs = outputs.reshape(len(outputs), -1).astype(np.float64)
                if not (finite := np.isfinite(outputs).all(axis=1)).all():
                    raise DivergedError(
                        f"the model's output for row {done + finite.argmin() + 1} is not finite."
                    )
                if raw:
                    columns = {f"output_{n}": own for n, own in enumerate(outputs.T, start=1)}
                else:
                    columns = plan.objective.predictions(outputs.reshape(-1, *plan.objective.shape))
                if not done:
                    writer.writerow(["row", *map(printable, columns)])
                numbers = range(done + 1, done + 1 + len(outputs))
                writer.writerows(zip(numbers, *map(_cells, columns.values()), strict=True))
                done += len(outputs)
                progress(f"{done:,} of {rows:,} rows{time_left.at(done)}", done / rows)
    except OSError as error:
        raise PsbenchError(f"cannot write {out}: {error.strerror}.") from error


def _cells(column: Array) -> Iterator[str]:
    return map(as_cell if column.dtype == object else "{:.9g}".format, column.tolist())


def _check_out(out: Path, data: str | None) -> None:
    require_writable("--out", out, ".csv")
    if data and out.exists() and any(map(out.samefile, find_files(data))):
        raise InputError(f"--out {out} is the file to predict, or among them. Give another --out.")
