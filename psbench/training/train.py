"""One training under one strategy, from the start or from a checkpoint, saving as it goes."""

import math
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, cast

import numpy as np

from psbench.checkpoint.folder import Manifest, Training, claimed, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.topology import Cluster
from psbench.data.batch import Batch
from psbench.data.dataset import release_pages
from psbench.data.source import Progress
from psbench.errors import DivergedError, InputError
from psbench.metric import Metric
from psbench.models.base import Model
from psbench.runtime import loop
from psbench.runtime.loop import gathered_logits
from psbench.runtime.placement import Placement, Session
from psbench.runtime.plan import OwnModel, Plan, make_plan
from psbench.runtime.saving import save
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import TrainingOptions, TrainSettings, resuming
from psbench.training.resuming import in_session, place_strategy
from psbench.training.schedule import Schedule, stops

_REPORTS = 10  # of progress, in a whole run
_PROBE_ROWS = 1024  # held-out rows that show, at each stop, that the model still works


@dataclass(frozen=True, kw_only=True)
class Score:
    """On held-out rows."""

    samples: int  # trained on
    rows: int
    metric: Metric
    score: float | None
    loss_name: str
    loss: float


def train(cluster: Cluster, given: dict[str, Any], progress: Progress) -> Score | None:
    """Collective. `given` holds the settings that the user gave. Idle ranks return None."""
    if not given.get("checkpoint"):
        raise InputError("train needs --checkpoint DIR, a folder to save the model in.")
    folder, manifest = Path(given["checkpoint"]), None
    if given.get("resume") and cluster.everyone.broadcast(has_checkpoint(folder)):
        manifest = resuming.read_manifest(cluster, folder)
        if ":" in (manifest.training.settings.get("model") or ""):
            resuming.require_named_model(folder, manifest.training, given.get("model"))
        settings = _with_known_names(resuming.inherit(manifest.training, given, cluster.size))
        resuming.require_same_model(folder, manifest.training, settings)
    else:
        settings = _with_known_names(TrainSettings.of(**given))

    with ExitStack() as claims:
        _claim(cluster, folder, manifest, claims)
        if settings.resume and not manifest:
            progress(f"{folder} has no checkpoint yet: starting afresh", 0)
        progress("preparing the data", 0)
        plan = make_plan(cluster, settings)
        if plan.task and not plan.task.optimizer:
            raise InputError(f"to train {settings.model}, give its task an optimizer=.")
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
        placement = place_strategy(plan, settings.strategy or "")
        run = _Run(
            plan=plan,
            placement=placement,
            model=plan.model(placement.backend),
            schedule=_schedule(settings, plan.settings.samples or 0, start.samples),
            folder=folder,
            start=start,
            progress=progress,
        )
        return in_session(plan, placement, run.model, folder, manifest, run.to_the_end)


@dataclass(frozen=True, kw_only=True)
class _Run:
    plan: Plan[TrainSettings]
    placement: Placement
    model: Model
    schedule: Schedule
    folder: Path
    start: Training
    progress: Progress

    @property
    def members(self) -> Group:
        assert self.placement.team.members is not None
        return self.placement.team.members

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
            "save": self.plan.settings.save_every,
            "shrink": self.plan.settings.shrink_every,
        }
        for stop, due in stops(position, total, self.placement.global_batch, intervals):
            session.run(partial(self._advance, position, stop))
            position, saves = stop, "save" in due or stop == total
            if "shrink" in due:
                self._shrink(session)
            try:
                score = self._score(session, test if stop == total else probe, stop)
                if saves:
                    self._save(session, replace(self.start, samples=stop))
                    saved = stop
            except DivergedError as error:
                kept = (
                    f"The checkpoint at {saved:,} samples is kept" if saved else "Nothing is saved"
                )
                raise DivergedError(
                    f"{self.placement.name} diverged by {stop:,} samples: {error}. {kept}. "
                    "Lower --lr."
                ) from error
            line = f"{stop:,} of {total:,} samples, {score.loss_name} {score.loss:.4f}"
            self.progress(line + ", shrunk" * ("shrink" in due) + ", saved" * saves, stop / total)
        return score

    def _advance(self, start: int, stop: int, strategy: Strategy) -> None:
        size = self.placement.global_batch
        bounds, again = tee(loop.turns(strategy, start, stop, size))
        batches = (self.plan.dataset.samples(*batch, strategy.backend) for batch in bounds)
        updates = (
            first - (first - start) % size for first, _ in again
        )  # alike for all its workers
        scales = (self.schedule.lr_scale(update, update + size) for update in updates)
        loop.train(strategy, self.model, batches, scales)
        release_pages()

    def _save(self, session: Session, at: Training) -> None:
        if self.plan.task:
            resuming.save_own(self.plan, session, cast(OwnModel, self.model), self.folder, at)
        else:
            save(self.members, session.holding, self.folder, at)

    def _shrink(self, session: Session) -> None:
        if session.holding:
            session.holding.shrink(session.first_on_node)
        self.members.barrier()  # others may share the table

    def _score(self, session: Session, rows: Batch, samples: int) -> Score:
        logits = session.run(lambda strategy: gathered_logits(strategy, self.model, rows))
        outputs = np.empty(0) if logits is None else logits  # only the first worker has any
        found = self.members.together(lambda: self.plan.scores(rows, outputs))
        score, loss = self.members.broadcast(found)
        if loss is None:
            raise DivergedError("its predictions are not finite")
        own_loss = self.plan.task and self.plan.task.loss
        return Score(
            samples=samples,
            rows=len(rows),
            metric=self.plan.metric,
            score=score,
            loss_name="loss" if own_loss else self.plan.objective.loss_name,
            loss=loss,
        )


def _with_known_names(settings: TrainSettings) -> TrainSettings:
    if settings.strategy is None:
        lack = f"{settings.checkpoint} has no checkpoint to resume, and " if settings.resume else ""
        raise InputError(f"{lack}train needs --strategy, one of {', '.join(STRATEGIES)}.")
    strategy = STRATEGIES.spelled(settings.strategy)
    settings.require_known_options([STRATEGIES[strategy]])
    settings = replace(settings, strategy=strategy, validation_rows=0)
    settings = with_known_names(settings)
    from_a_file = (settings.data or settings.workload) and not settings.generated
    if from_a_file and not (settings.samples or settings.epochs):
        settings = replace(settings, epochs=1)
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

    cluster.everyone.on_first(claim)
    cluster.everyone.together(try_writing)


def _schedule(settings: TrainingOptions, samples: int, done: int) -> Schedule:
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
