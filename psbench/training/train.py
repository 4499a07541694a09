"""One training under one strategy, from the start or from a checkpoint, saving as it goes."""

import math
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psbench import events
from psbench.checkpoint.folder import Manifest, Training, claimed, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.preemption import heeded, warning
from psbench.cluster.topology import Cluster
from psbench.data.batch import Batch
from psbench.data.dataset import release_pages
from psbench.data.source import Progress
from psbench.errors import DivergedError, InputError
from psbench.metric import Metric
from psbench.models.base import Model
from psbench.runtime import loop
from psbench.runtime.loop import gathered_logits
from psbench.runtime.pausing import Pause, interval
from psbench.runtime.placement import Placement, Session
from psbench.runtime.plan import Plan, make_plan
from psbench.runtime.saving import Finish, save
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import TrainingOptions, TrainSettings, resuming
from psbench.training.resuming import in_session, place_strategy
from psbench.training.schedule import Schedule, left_out, next_stop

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


class Stopped(NamedTuple):
    """By a signal, and saved."""

    samples: int


def train(cluster: Cluster, given: dict[str, Any], progress: Progress) -> Score | Stopped | None:
    """Collective. `given` holds the settings that the user gave. Idle ranks return None."""
    if not given.get("checkpoint"):
        raise InputError("train needs --checkpoint DIR, a folder to save the model in.")
    folder, manifest = Path(given["checkpoint"]), None
    interval("--save-every", given.get("save_every"))
    if cluster.everyone.broadcast(events.attempt() > 1):
        given = given | {"resume": True}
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
        if not plan.task._can_be_saved:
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
        # Ranks without a role pass a signal on too.
        with nullcontext() if placement.team.members else heeded():
            return in_session(plan, placement, run.model, folder, manifest, run.to_the_end)


class _Saves:
    """One at a time is on its way to the disk."""

    def __init__(self, samples: int) -> None:
        self.reached = self.kept = samples  # by the training, and by what is on the disk
        self._under_way: list[tuple[Finish, int]] = []

    def start(self, saving: Callable[[], Finish]) -> None:
        self.finish()
        self._under_way.append((saving(), self.reached))

    def finish(self) -> None:
        while self._under_way:
            finish, samples = self._under_way.pop()
            finish()
            self.kept = samples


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

    def to_the_end(self, session: Session) -> Score | Stopped:
        position, total = self.start.samples, self.schedule.samples
        if position:
            self.progress(f"resuming at {position:,} of {total:,} samples", position / total)
        if position == total:
            return self._score(session, self.plan.dataset.test, position)
        saves = _Saves(position)
        try:
            with heeded():
                return self._in_legs(session, saves)
        except DivergedError as error:
            with suppress(DivergedError):
                saves.finish()
            kept = "Nothing is saved"
            if saves.kept:
                kept = f"The checkpoint at {saves.kept:,} samples is kept"
            raise DivergedError(
                f"{self.placement.name} diverged by {saves.reached:,} samples: {error}. {kept}. "
                "Lower --lr."
            ) from error
        except InputError:
            saves.finish()
            raise

    def _in_legs(self, session: Session, saves: _Saves) -> Score | Stopped:
        test, total, settings = self.plan.dataset.test, self.schedule.samples, self.plan.settings
        probe = test.slice(0, min(len(test), _PROBE_ROWS))
        save_samples, save_s = interval("--save-every", settings.save_every)
        intervals = {
            "report": math.ceil(total / _REPORTS),
            "save": save_samples,
            "shrink": settings.shrink_every,
        }
        position, next_save = self.start.samples, time.monotonic() + save_s
        while True:
            stop, due = next_stop(position, total, self.placement.global_batch, intervals)
            leg = partial(self._advance, position, stop, next_save - time.monotonic())
            reached = self.members.broadcast(session.run(leg))
            assert reached is not None
            position = saves.reached = reached
            if position < stop:
                due = {"save"}
            facts = self.members.allgather([warning.anywhere, time.monotonic() >= next_save])
            warned, overdue = map(any, zip(*facts, strict=True))
            if "shrink" in due:
                self._shrink(session)
            score = self._score(session, test if position == total else probe, position)
            line = f"{position:,} of {total:,} samples, {score.loss_name} {score.loss:.4f}"
            line += ", shrunk" * ("shrink" in due)
            if position == total or warned:
                saves.start(partial(self._save, session, position))
                saves.finish()
                self.progress(f"{line}, saved", position / total)
                return score if position == total else Stopped(position)
            if "save" in due or overdue:
                saves.start(partial(self._save, session, position))
                line, next_save = f"{line}, saving", time.monotonic() + save_s
            self.progress(line, position / total)

    def _advance(self, start: int, stop: int, within_s: float, strategy: Strategy) -> int:
        """Train up to `stop`, or until a save is due. Returns how far all samples are trained."""
        team, size = self.placement.team, self.placement.global_batch
        pause = Pause(team.workers if self.placement.kind.synchronous else team.trainer, within_s)
        done = array("q")  # the bounds of this worker's batches

        def until_due() -> Iterator[tuple[int, int]]:
            turns = loop.turns(strategy, start, stop, size)
            while not (done and pause.is_due()) and (bounds := next(turns, None)):
                done.extend(bounds)
                yield bounds

        self._train(strategy, start, until_due())
        pause.settle()
        # Asynchronous workers stop one by one, and some may have been dealt a turn already.
        parts = strategy.workers.gather(np.array(done, np.int64).reshape(-1, 2))
        skipped = left_out(np.concatenate(parts), start, stop, size) if parts else (0, [])
        reached, gaps = strategy.workers.broadcast(skipped)
        if gaps:
            self._train(strategy, start, gaps[strategy.workers.rank :: strategy.workers.size])
        release_pages()
        return reached

    def _train(self, strategy: Strategy, start: int, bounds: Iterable[tuple[int, int]]) -> None:
        size, (bounds, again) = self.placement.global_batch, tee(bounds)
        batches = (self.plan.dataset.samples(*batch, strategy.backend) for batch in bounds)
        updates = (first - (first - start) % size for first, _ in again)
        scales = (self.schedule.lr_scale(update, update + size) for update in updates)
        loop.train(strategy, self.model, batches, scales)

    def _save(self, session: Session, samples: int) -> Finish:
        at, compact = replace(self.start, samples=samples), samples == self.schedule.samples
        if self.model.bundles or self.model.registered:
            return resuming.save_own(self.plan, session, self.model, self.folder, at, compact)
        return save(self.members, session.holding, self.folder, at, compact=compact)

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
        own_loss = self.plan.task.loss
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
    settings = settings.for_strategies([STRATEGIES[strategy]])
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
