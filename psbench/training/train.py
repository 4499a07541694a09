"""One training under one strategy, from the start or from a checkpoint, saving as it goes."""

import math
import time
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psbench import events
from psbench.checkpoint.folder import Manifest, Training, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.preemption import heeded
from psbench.cluster.topology import Cluster
from psbench.data.batch import Batch
from psbench.data.dataset import release_pages
from psbench.data.source import Progress, require_outside
from psbench.errors import DivergedError, InputError
from psbench.metric import Metric
from psbench.models.base import Model
from psbench.runtime import loop, shrinking
from psbench.runtime.checkpointer import Checkpointer, Pause, Position, claim, interval
from psbench.runtime.footprint import keys_held
from psbench.runtime.loop import gathered_logits
from psbench.runtime.placement import Placement, Session
from psbench.runtime.plan import Plan, make_plan
from psbench.runtime.settings import with_known_names
from psbench.runtime.state import ModelState
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import TrainingOptions, TrainSettings, resuming
from psbench.training.resuming import in_session, place_strategy
from psbench.training.schedule import Schedule, TimeLeft, next_stop

_REPORTS = 10  # of progress, in a whole run
# Further reports come by the clock: one once the kernels are compiled, one with the time left, and
# then a few an hour.
_REPORT_AFTER_S = (2.0, 5.0, 600.0)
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
    everyone, folder, manifest = cluster.everyone, Path(given["checkpoint"]), None
    interval("--save-every", given.get("save_every"))
    if everyone.broadcast(events.attempt() > 1):
        given = given | {"resume": True}
    if given.get("resume") and everyone.broadcast(
        everyone.on_first(lambda: has_checkpoint(folder))
    ):
        manifest = resuming.read_manifest(cluster, folder)
        if ":" in (manifest.training.settings.get("model") or ""):
            resuming.require_named_model(folder, manifest.training, given.get("model"))
        settings = _with_known_names(resuming.inherit(manifest.training, given, cluster.size))
        resuming.require_same_model(folder, manifest.training, settings)
    else:
        settings = _with_known_names(TrainSettings.of(**given))

    for data in filter(None, (settings.data, settings.test_data)):
        everyone.on_first(partial(require_outside, data, "--checkpoint", folder))
    with claim(everyone, folder) as token:
        everyone.on_first(lambda: _require_only(folder, manifest))
        if settings.resume and not manifest:
            progress(f"{folder} has no checkpoint yet: starting afresh", 0)
        progress("preparing the data", 0)
        plan = make_plan(cluster, settings)
        if not plan.task._can_be_saved:
            raise InputError(f"to train {settings.model}, give its task an optimizer=.")
        if manifest:
            resuming.require_same_data(folder, manifest.training, plan.dataset)
        for note in plan.dataset.notes + resuming.notes_on_label(plan):
            progress(f"note: {note}", 0)
        start = Training(
            samples=manifest.training.samples if manifest else 0,
            ranks=cluster.size,
            settings=resuming.saved_settings(settings, plan.settings),
            encoding=plan.dataset.encoding,
            data_crc32=plan.dataset.crc32,
        )
        placement = place_strategy(plan, settings.strategy or "")
        resuming.require_memory(plan, placement, keys_held(plan))
        run = _Run(
            plan=plan,
            placement=placement,
            model=plan.model(placement.backend),
            schedule=_schedule(settings, plan.settings.samples or 0, start.samples),
            folder=folder,
            token=token,
            start=start,
            progress=progress,
        )
        # Ranks without a role pass a signal on too.
        with nullcontext() if placement.team.members else heeded():
            return in_session(plan, placement, run.model, folder, manifest, run.to_the_end)


@dataclass(kw_only=True)
class _Run:
    plan: Plan[TrainSettings]
    placement: Placement
    model: Model
    schedule: Schedule
    folder: Path
    token: str
    start: Training
    progress: Progress
    reached: int = 0  # samples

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
        state = ModelState(session.job, session.holding, session.first_on_node, self.model.bundles)
        every_s = interval("--save-every", self.plan.settings.save_every)[1]
        checkpointer = Checkpointer(self.members, self.start, every_s, partial(self._save, state))
        try:
            with checkpointer:
                return self._in_legs(session, checkpointer)
        except DivergedError as error:
            kept = "Nothing is saved"
            if checkpointer.saved.samples:
                kept = f"The checkpoint at {checkpointer.saved.samples:,} samples is kept"
            raise DivergedError(
                f"{self.placement.name} diverged by {self.reached:,} samples: {error}. {kept}. "
                "Lower --lr."
            ) from error

    def _in_legs(self, session: Session, checkpointer: Checkpointer) -> Score | Stopped:
        test, total, settings = self.plan.dataset.test, self.schedule.samples, self.plan.settings
        probe, team = test.slice(0, min(len(test), _PROBE_ROWS)), self.placement.team
        in_step = team.workers if self.placement.kind.synchronous else team.trainer
        intervals = {
            "report": math.ceil(total / _REPORTS),
            "save": interval("--save-every", settings.save_every)[0],
            "shrink": settings.shrink_interval,
        }
        position, time_left = self.start.samples, TimeLeft(total)
        report_after_s = chain(_REPORT_AFTER_S, repeat(_REPORT_AFTER_S[-1]))
        while True:
            stop, due = next_stop(position, total, self.placement.global_batch, intervals)
            pause = checkpointer.next_pause(in_step, time.monotonic() + next(report_after_s))
            reached = session.run(partial(self._advance, position, stop, pause))
            position = self.reached = self.members.broadcast(reached or 0)
            due = due if position == stop else set()
            if position == total and settings.bounds.any:  # or short days would never shrink
                due.add("shrink")
            if "shrink" in due:
                session.shrink()
            score = self._score(session, test if position == total else probe, position)
            decision = checkpointer.decide(Position(position), position == total, "save" in due)
            line = f"{position:,} of {total:,} samples, {score.loss_name} {score.loss:.4f}"
            line += ", shrunk" * ("shrink" in due)
            if decision.finished:
                for name, census in shrinking.census(session.job, session.holding).items():
                    self.progress(f"table {name}: {census}", 1)
            if decision.finished or decision.preempted:
                self.progress(f"{line}, saved", position / total)
                return score if decision.finished else Stopped(position)
            line += ", saving" * decision.saving
            self.progress(line + time_left.at(position), position / total)

    def _advance(self, start: int, stop: int, pause: Pause, strategy: Strategy) -> int:
        """Train up to `stop`, or until the pause. Returns how far all samples are trained."""
        workers, size, done = strategy.workers, self.placement.global_batch, array("q")

        def until_due() -> Iterator[tuple[int, int]]:
            turns = loop.turns(strategy, start, stop, size)
            while not (done and pause.is_due()) and (bounds := next(turns, None)):
                done.extend(bounds)
                yield bounds

        self._train(strategy, start, until_due())
        pause.settle()
        # Asynchronous workers stop one by one, and some may have been dealt a turn already. The
        # batches that they skipped are made up for, to the end of the last update that was begun.
        position = Position(start).merged(workers, done)
        reached = min(stop, position.end + (start - position.end) % size)
        most = self.placement.batch_size
        skipped = [
            (at, min(at + most, gap.stop)) for gap in position.gaps(reached) for at in gap[::most]
        ]
        if skipped:
            self._train(strategy, start, skipped[workers.rank :: workers.size])
        release_pages()
        return reached

    def _train(self, strategy: Strategy, start: int, bounds: Iterable[tuple[int, int]]) -> None:
        size, (bounds, again) = self.placement.global_batch, tee(bounds)
        batches = (self.plan.dataset.samples(*batch, strategy.backend) for batch in bounds)
        updates = (first - (first - start) % size for first, _ in again)
        scales = (self.schedule.lr_scale(update, update + size) for update in updates)
        loop.train(strategy, self.model, batches, scales)

    def _save(self, state: ModelState, at: Training) -> Future[None]:
        registered = {**self.model.registered, "vocabulary": self.plan.dataset.vocabulary}
        states = {name: own.state_dict() for name, own in registered.items() if own}
        is_last = at.samples == self.schedule.samples
        return state.save(self.folder, at, states, self.token, compact=is_last)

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
    return settings


def _require_only(folder: Path, resumed: Manifest | None) -> None:
    """Once the folder is claimed: it holds no checkpoint, or still the one to resume."""
    if has_checkpoint(folder) and Manifest.read(folder) != resumed:
        raise InputError(
            f"{folder} already holds a checkpoint. Add --resume to go on from it, or give "
            "another --checkpoint."
        )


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
