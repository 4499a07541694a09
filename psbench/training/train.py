"""One training under one strategy, from the start or from a checkpoint, saving as it goes."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from psbench.bench import defaults
from psbench.bench.measure import gathered_logits
from psbench.bench.plan import Entrant, Plan
from psbench.bench.planning import make_plan
from psbench.bench.runner import Progress
from psbench.checkpoint.folder import claimed, has_checkpoint
from psbench.checkpoint.manifest import Manifest, Training
from psbench.cluster.group import Group
from psbench.cluster.topology import Cluster
from psbench.config import TrainSettings, choose
from psbench.data.batch import Batch
from psbench.data.metrics import auc, log_loss
from psbench.data.store import release_pages
from psbench.errors import DivergedError, InputError
from psbench.models.base import Model
from psbench.strategies import STRATEGIES, loop
from psbench.strategies.base import Strategy
from psbench.strategies.session import Session
from psbench.training import resuming
from psbench.training.frame import enter, in_session, is_first_on_node
from psbench.training.saving import save
from psbench.training.schedule import DECAYS, Schedule, Scheduled
from psbench.training.stops import stops

_REPORTS = 10  # of progress, in a whole run
_PROBE_ROWS = 1024  # held-out rows that show, at each stop, that the model still works


@dataclass(frozen=True, kw_only=True)
class Score:
    """On held-out rows."""

    samples: int  # trained on
    rows: int
    auc: float | None
    log_loss: float | None


def train(cluster: Cluster, given: dict[str, Any], progress: Progress) -> Score | None:
    """Collective. `given` holds the settings that the user gave. Idle ranks return None."""
    if not given.get("checkpoint"):
        raise InputError("train needs --checkpoint DIR, a folder to save the model in.")
    folder, manifest = Path(given["checkpoint"]), None
    if given.get("resume") and cluster.everyone.broadcast(has_checkpoint(folder)):
        manifest = resuming.read_manifest(cluster, folder)
        settings = _with_known_names(resuming.inherit(manifest.training, given, cluster.size))
        resuming.require_same_model(folder, manifest.training, settings)
    else:
        settings = _with_known_names(TrainSettings(**given))

    with ExitStack() as claims:
        _claim(cluster, folder, manifest, claims)
        if settings.resume and not manifest:
            progress(f"{folder} has no checkpoint yet: starting afresh", 0)
        progress("preparing the data", 0)
        plan = make_plan(cluster, settings)
        if manifest:
            resuming.require_same_data(folder, manifest.training, plan.dataset)
        for note in plan.dataset.notes:
            progress(f"note: {note}", 0)
        start = Training(
            samples=manifest.training.samples if manifest else 0,
            ranks=cluster.size,
            settings=resuming.saved_settings(settings, plan.settings),
            encoding=plan.dataset.encoding,
            data_crc32=plan.dataset.crc32,
        )
        entrant = enter(plan, settings.strategies)
        run = _Run(
            plan=plan,
            entrant=entrant,
            model=plan.model(entrant.backend),
            schedule=_schedule(settings, plan.settings.samples or 0, start.samples),
            save_every=settings.save_every,
            shrink_every=settings.shrink_every,
            folder=folder,
            start=start,
            progress=progress,
        )
        return in_session(plan, entrant, run.model, folder, manifest, run.to_the_end)


@dataclass(frozen=True, kw_only=True)
class _Run:
    plan: Plan
    entrant: Entrant
    model: Model
    schedule: Schedule
    save_every: int | None
    shrink_every: int | None
    folder: Path
    start: Training
    progress: Progress

    @property
    def members(self) -> Group:
        assert self.entrant.team.members is not None
        return self.entrant.team.members

    def to_the_end(self, session: Session) -> Score:
        test, total = self.plan.dataset.test, self.schedule.samples
        probe = test.slice(0, min(len(test), _PROBE_ROWS))
        position = saved = self.start.samples
        if position:
            self.progress(f"resuming at {position:,} of {total:,} samples", position / total)
        if position == total:
            return self._score(session, test, position)
        intervals = {
            "report": math.ceil(total / _REPORTS),
            "save": self.save_every,
            "shrink": self.shrink_every,
        }
        for stop, due in stops(position, total, self.entrant.global_batch, intervals):
            session.run(partial(self._advance, position, stop))
            position, saves = stop, "save" in due or stop == total
            if "shrink" in due:
                self._shrink(session)
            try:
                score = self._score(session, test if stop == total else probe, stop)
                if saves:
                    training = replace(self.start, samples=stop)
                    save(self.members, session.holding, self.folder, training)
                    saved = stop
            except DivergedError as error:
                kept = (
                    f"The checkpoint at {saved:,} samples is kept" if saved else "Nothing is saved"
                )
                raise DivergedError(
                    f"{self.entrant.name} diverged by {stop:,} samples: {error}. {kept}. "
                    "Lower --lr."
                ) from error
            line = f"{stop:,} of {total:,} samples, log loss {score.log_loss:.4f}"
            self.progress(line + ", shrunk" * ("shrink" in due) + ", saved" * saves, stop / total)
        return score

    def _advance(self, start: int, stop: int, strategy: Strategy) -> None:
        size, model = self.entrant.global_batch, Scheduled(self.model, strategy)

        def batches() -> Iterator[Batch]:
            for first, last in loop.turns(strategy, start, stop, size):
                update = first - (first - start) % size  # the same for all who share in it
                model.lr_scales.append(self.schedule.lr_scale(update, update + size))
                yield self.plan.dataset.samples(first, last, strategy.backend)

        loop.train(strategy, model, batches())
        release_pages()

    def _shrink(self, session: Session) -> None:
        if session.holding:
            session.holding.shrink(is_first_on_node(self.plan.cluster))
        self.members.barrier()  # others may share the table

    def _score(self, session: Session, rows: Batch, samples: int) -> Score:
        logits = session.run(lambda strategy: gathered_logits(strategy, self.model, rows))
        scores = None
        if self.members.rank == 0 and logits is not None and np.isfinite(logits).all():
            scores = auc(rows.labels, logits), log_loss(rows.labels, logits)
        if not (scores := self.members.broadcast(scores)):
            raise DivergedError("its predictions are not finite")
        return Score(samples=samples, rows=len(rows), auc=scores[0], log_loss=scores[1])


def _with_known_names(settings: TrainSettings) -> TrainSettings:
    if settings.strategy is None:
        lack = f"{settings.checkpoint} has no checkpoint to resume, and " if settings.resume else ""
        raise InputError(f"{lack}train needs --strategy, one of {', '.join(STRATEGIES)}.")
    strategy = STRATEGIES.spelled(settings.strategy)
    if ":" in (settings.model or ""):
        raise InputError("train takes the built-in models. Train yours with the library's wrapper.")
    settings = replace(
        settings,
        strategy=strategy,
        strategies=strategy,
        lr_schedule=choose("schedule", settings.lr_schedule, DECAYS),
        validation_rows=0,
    )
    if settings.data and not (settings.samples or settings.epochs):
        settings = replace(settings, epochs=1)
    settings = defaults.with_known_names(settings)
    if settings.shrink_every and settings.table != "ctr":
        raise InputError("--shrink-every evicts CTR rows: add --table ctr, or drop it.")
    return settings


def _claim(cluster: Cluster, folder: Path, manifest: Manifest | None, claims: ExitStack) -> None:
    """Collective. Finds out now, and not at the first save, that the folder will do."""

    def claim() -> None:
        claims.enter_context(claimed(folder))
        if has_checkpoint(folder) and not manifest:
            raise InputError(
                f"{folder} already holds a checkpoint. Add --resume to go on from it, or give "
                "another --checkpoint."
            )

    def try_writing() -> None:
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"rank {cluster.rank} cannot write in {folder}: {error.strerror}. Give "
                "--checkpoint a folder that every rank can write in."
            ) from error

    cluster.everyone.together(lambda: claim() if cluster.rank == 0 else None)
    cluster.everyone.together(try_writing)


def _schedule(settings: TrainSettings, samples: int, done: int) -> Schedule:
    if done > samples:
        raise InputError(
            f"the checkpoint in {settings.checkpoint} is at {done:,} samples, past this run's "
            f"{samples:,}. --samples and --epochs count from the first start: raise yours."
        )
    if settings.warmup_samples > samples:
        raise InputError(
            f"--warmup-samples {settings.warmup_samples} is more than the run's {samples:,} "
            "samples. Lower it."
        )
    return Schedule(
        decay=settings.lr_schedule, warmup_samples=settings.warmup_samples, samples=samples
    )
